"""A private network with a delay, between processes in network namespaces of their own.

It needs no privileges, and no netem in the kernel: each host has a TUN device, and a thread passes
packets between those. Nothing on it can reach another network. Linux only.
"""

import fcntl
import os
import select
import shlex
import socket
import struct
import subprocess
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_MTU = 9000


def is_allowed() -> bool:
    """Return whether this user may make namespaces and TUN devices."""
    trial = "unshare -rn ip tuntap add name trial mode tun"
    return subprocess.run(trial, shell=True, capture_output=True).returncode == 0


def host_of(number: int) -> str:
    return f"10.77.0.{number + 1}"


class DelayedNetwork:
    """This process, which must be under ``unshare -rn``, is host 0. `delay` is each way."""

    def __init__(self, n_hosts: int, delay: float) -> None:
        self._devices = {socket.inet_aton(host_of(i)): _device(i) for i in range(n_hosts)}
        self._delay = delay
        subprocess.run(_set_up(0), shell=True, check=True)
        threading.Thread(target=self._pass_packets, daemon=True).start()

    def start(self, number: int, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        """Run `command` as a host."""
        script = f"echo; read _; {_set_up(number)} && exec {shlex.join(command)} >&2"
        options |= {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        process = subprocess.Popen(["unshare", "-n", "sh", "-c", script], **options)
        assert process.stdin is not None and process.stdout is not None
        process.stdout.readline()  # it has its namespace
        subprocess.run(
            ["ip", "link", "set", f"host{number}", "netns", str(process.pid)], check=True
        )
        process.stdin.write(b"\n")
        return process

    def _pass_packets(self) -> None:
        waiting: deque[tuple[float, bytes]] = deque()
        try:
            while True:
                pause = max(waiting[0][0] - time.monotonic(), 0) if waiting else None
                for device in select.select(list(self._devices.values()), [], [], pause)[0]:
                    waiting.append((time.monotonic() + self._delay, os.read(device, _MTU)))
                while waiting and waiting[0][0] <= time.monotonic():
                    self._deliver(waiting.popleft()[1])
        except OSError:
            return  # a host has ended, and its device with it

    def _deliver(self, packet: bytes) -> None:
        if (device := self._devices.get(packet[16:20])) is not None:  # IPv4's destination
            with suppress(OSError):  # the host is not up yet
                os.write(device, packet)


def _device(number: int) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    request = struct.pack("16sH22x", f"host{number}".encode(), _TUN_WITHOUT_HEADER)
    fcntl.ioctl(device, _TUNSETIFF, request)
    return device


def _set_up(number: int) -> str:
    return (
        f"ip link set lo up && ip address add {host_of(number)}/24 dev host{number} "
        f"&& ip link set host{number} mtu {_MTU} up"
    )
