"""Time gbtrees beside other boosting libraries, and print Markdown tables."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.libraries import ESTIMATORS
from benchmarks.report import describe_machine, print_machine
from benchmarks.speed import fit, interfaces, predict, scaling, startup
from benchmarks.speed.session import Session
from benchmarks.speed.workloads import SHAPES, WORKLOADS

SECTIONS = ["fit", "predict", "interfaces", "start-up", "scaling"]


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--suite", type=Path, help="folder of real tables, for multiclass and real-frame")
    add("--only", nargs="+", choices=[*SECTIONS, "shapes", *WORKLOADS], default=SECTIONS)
    add("--libraries", nargs="+", choices=ESTIMATORS, default=ESTIMATORS)
    add("--slow-peers", action="store_true", help="also run the fits left out to save time")
    add("--repeats", type=int, default=1, help="the median is reported (default: 1)")
    add("--threads", type=int, default=2, help="default: 2")
    add("--scale", type=float, default=1.0, help="share of the rows and rounds, for a trial run")
    add("--output", type=Path, help="folder for speed.json and the chart speed.png")
    options = parser.parse_args(arguments)
    if min(options.repeats, options.threads, options.scale) <= 0:
        parser.error("--repeats, --threads and --scale must be above 0")
    if options.suite and not (options.suite / "index.csv").exists():
        parser.error(f"{options.suite} is not a suite: it has no index.csv")
    return options


def run_sections(session: Session, only: list[str]) -> dict[str, pd.DataFrame]:
    results = {}
    if "shapes" in only:
        only = [*only, *SHAPES]
    if workloads := [name for name in WORKLOADS if name in only or "fit" in only]:
        results["fit"] = fit.run(session, workloads)
    if "predict" in only:
        results["predict"] = predict.run(session)
    if "interfaces" in only and "gbtrees" in session.libraries:
        results["interfaces"] = interfaces.run(session)
    if "start-up" in only and {"gbtrees", "lightgbm"} & set(session.libraries):
        results["start-up"] = startup.run(session)
    if "scaling" in only and "gbtrees" in session.libraries:
        results["scaling"] = scaling.run(session)
    return results


def save(results: dict[str, pd.DataFrame], machine: dict[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tables = {name: json.loads(frame.to_json(orient="records")) for name, frame in results.items()}
    (folder / "speed.json").write_text(json.dumps({"machine": machine, **tables}, indent=1) + "\n")
    if "fit" in results:
        from benchmarks.speed.chart import save_chart  # only this needs matplotlib

        caption = f"{machine['processor']}, {machine['threads']} threads, bucketizing included"
        save_chart(results["fit"], caption, folder / "speed.png")


def main(arguments: list[str] | None = None) -> None:
    options = parse_arguments(arguments)
    libraries = [library for library in ESTIMATORS if library in options.libraries]
    machine = describe_machine(libraries, options.threads)
    machine |= {"repeats": options.repeats, "scale": options.scale}
    print_machine(machine)
    with tempfile.TemporaryDirectory() as scratch:
        session = Session(
            libraries=libraries,
            threads=options.threads,
            repeats=options.repeats,
            scale=options.scale,
            slow_peers=options.slow_peers,
            suite=options.suite,
            scratch=Path(scratch),
        )
        results = run_sections(session, options.only)
    if options.output:
        save(results, machine, options.output)


if __name__ == "__main__":
    main()
