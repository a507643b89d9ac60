"""What a cluster consists of, as plain data, and how it fails. Nothing here needs Dask."""

import re
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from gbtrees.data.accepts import check, integer
from gbtrees.ops.runtime.modules import public

CUSTOM = "CUSTOM"


class _Tier(NamedTuple):
    """The processes of a scale tier."""

    workers: int
    parameter_servers: int
    machine_type: str


_TIERS = {
    "BASIC": _Tier(1, 0, "n1-standard-1"),
    "STANDARD_1": _Tier(1, 1, "n1-standard-4"),
    "PREMIUM_1": _Tier(1, 4, "n1-standard-4"),
    CUSTOM: _Tier(1, 0, "n1-standard-4"),  # what is not given
}

_MEBIBYTES_PER_CORE = {
    "n1": {"standard": 3840, "highmem": 6656, "highcpu": 921},
    **{
        family: {"standard": 4096, "highmem": 8192, "highcpu": 1024}
        for family in ("n2", "n2d", "e2")
    },
    "c2": {"standard": 4096},
}
_LEGACY_TYPES = {  # Cloud ML Engine's own names
    "standard": "n1-standard-4",
    "large_model": "n1-highmem-8",
    "complex_model_s": "n1-highcpu-8",
    "complex_model_m": "n1-highcpu-16",
    "complex_model_l": "n1-highcpu-32",
}
_COUNTS = {"workers": 1, "parameter_servers": 0}  # the least of each
_MOST_PROCESSES = 4096  # of each
_TYPES = ("master_type", "worker_type", "parameter_server_type")


class Machine(NamedTuple):
    """The size of one process."""

    n_threads: int
    mebibytes: int


class ClusterLayout(NamedTuple):
    """What a `ClusterSpec` comes to."""

    n_workers: int
    n_servers: int
    master: Machine
    worker: Machine
    server: Machine


def _machine_of(machine_type: str, name: str) -> Machine:
    """Return the size of a Compute Engine machine type, which errors call `name`."""
    text = _LEGACY_TYPES.get(machine_type, machine_type)
    if custom := re.fullmatch(r"(?:\w+-)?custom-([1-9]\d*)-([1-9]\d*)", text):
        return Machine(int(custom[1]), int(custom[2]))
    named = re.fullmatch(r"(\w+)-(\w+)-([1-9]\d*)", text)
    if named and (per_core := _MEBIBYTES_PER_CORE.get(named[1], {}).get(named[2])):
        return Machine(int(named[3]), int(named[3]) * per_core)
    raise ValueError(
        f"{name} must be like 'n1-standard-4', 'n1-highmem-8' or 'n1-highcpu-16' (of the families "
        f"{', '.join(_MEBIBYTES_PER_CORE)}), or 'custom-CORES-MEBIBYTES'; found {machine_type!r}."
    )


@public
@dataclass(frozen=True)
class ClusterSpec:
    """The Dask cluster that an estimator trains on.

    Parameters
    ----------
    scale_tier : {"BASIC", "STANDARD_1", "PREMIUM_1", "CUSTOM"}, default="BASIC"
        One worker with no parameter server, with one, or with four; or the counts given.
    workers, parameter_servers : int, optional
        For "CUSTOM" only. If not given, there is no server, and 1 worker or all of a running
        scheduler's.
    address : str, optional
        A running Dask scheduler. The tier still says how many of its workers are used. Without
        one, processes start on this machine for each fit.
    master_type, worker_type, parameter_server_type : str, optional
        For "CUSTOM" only. A machine type sets the threads and memory of a process, as far as its
        host has them. "n1-standard-4" if not given.
    image : str, optional
        The container image of a Kubernetes manifest.
    """

    scale_tier: str = "BASIC"
    _: KW_ONLY
    workers: int | None = None
    parameter_servers: int | None = None
    address: str | None = None
    master_type: str | None = None
    worker_type: str | None = None
    parameter_server_type: str | None = None
    image: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.scale_tier, str) or self.scale_tier not in _TIERS:
            raise ValueError(
                f"scale_tier must be one of {', '.join(_TIERS)}; found {self.scale_tier!r}."
            )
        given = [name for name in (*_COUNTS, *_TYPES) if getattr(self, name) is not None]
        if given and self.scale_tier != CUSTOM:
            raise ValueError(
                f"The scale tier {self.scale_tier} fixes the number and the type of its machines. "
                f"To set {' and '.join(given)}, use the scale tier CUSTOM."
            )
        for name, least in _COUNTS.items():
            if (count := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(name, count, integer(least, _MOST_PROCESSES)))
        for name in ("address", "image", *_TYPES):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, str) and value.strip()):
                raise ValueError(f"{name} must be text that is not empty; found {value!r}.")
            if value is not None and name in _TYPES:
                _machine_of(value, name)


def layout_of(spec: ClusterSpec) -> ClusterLayout:
    tier = _TIERS[spec.scale_tier]
    return ClusterLayout(
        spec.workers or tier.workers,
        spec.parameter_servers or tier.parameter_servers,
        *(_machine_of(getattr(spec, name) or tier.machine_type, name) for name in _TYPES),
    )


class LostError(RuntimeError):
    """A process has gone, and with it whatever it kept. Another attempt may succeed."""


class ClusterError(RuntimeError):
    """The cluster, or the data on it, has failed for good."""
