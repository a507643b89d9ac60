"""Time gbtrees on one and two one-thread Dask workers, and its peers on two."""

import argparse
import os
import shlex
import shutil
import sys

import psutil

from benchmarks.cluster import sections
from benchmarks.report import describe_machine, print_machine

PEERS = ["xgboost", "lightgbm"]
SECTIONS = ["traffic", "speed", "memory"]


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    add = parser.add_argument
    add("--rows", type=int, default=5_000_000, help="of 28 columns (default: 5,000,000)")
    add("--rounds", type=int, default=100, help="trees of depth 6 (default: 100)")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="give none to leave them out")
    add("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    add("--any-interface", action="store_true", help="let the peers listen beyond loopback")
    options = parser.parse_args(arguments)
    if options.rows < 1000 or options.rounds < 1:
        parser.error("--rows must be at least 1000, and --rounds at least 1")
    return options


def confine_to_loopback(arguments: list[str]) -> None:
    """Start again with no network but loopback: the peers' workers listen on every interface."""
    interfaces = psutil.net_if_stats().values()
    if all("loopback" in interface.flags for interface in interfaces if interface.isup):
        return
    if not (shutil.which("unshare") and shutil.which("ip")):
        sys.exit("Confining the peers needs unshare and ip. Else pass --any-interface, or --peers.")
    command = shlex.join([sys.executable, "-m", "benchmarks.cluster", *arguments])
    os.execvp("unshare", ["unshare", "-rn", "sh", "-c", f"ip link set lo up && exec {command}"])


def main(arguments: list[str]) -> None:
    options = parse_arguments(arguments)
    peers = options.peers if "speed" in options.only else []
    if peers and not options.any_interface:
        confine_to_loopback(arguments)
    print_machine(describe_machine([*peers, "gbtrees"], threads=1))
    with sections.two_warm_workers(options.rows) as data:
        if "traffic" in options.only:
            sections.traffic(data)
        if "memory" in options.only:
            sections.memory(data)
        if "speed" in options.only:
            sections.speed(data, options.rounds, peers)


if __name__ == "__main__":
    main(sys.argv[1:])
