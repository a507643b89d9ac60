"""What each device holds, and how a function becomes a program that all of them run.

Arrays with an item per row keep the rows on their last axis, which a TPU lays along its lanes, and
are split between the devices on that axis. No array has a 64-bit type, as TPUs have none.
"""

import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gbtrees.ops.arrays import Array

DeviceArray = Any

AXIS = "devices"
SHARED = PartitionSpec()  # every device has all of it
SPLIT = PartitionSpec(AXIS)  # on the first axis
BY_ROW = PartitionSpec(None, AXIS)  # [plane, row]

# Collectives deadlock if two threads' programs reach the devices in different orders.
_LAUNCHING = threading.Lock()


def static() -> Any:
    """Return a dataclass field that is compiled into a program, not passed to it."""
    return field(metadata={"static": True})


class Slots(NamedTuple):
    """The state of proximal Adagrad for some rows of a table: float32 ``[row, dimension]``."""

    parameters: DeviceArray
    accumulators: DeviceArray


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeviceState:
    """One device's share of the loop, as a program sees it. The host sees all shares at once."""

    id: DeviceArray  # int32 [1]: the device's place in `devices`
    devices: tuple[Any, ...] = static()
    mixed_precision: bool = static()
    platform: str = static()  # "cpu", "gpu" or "tpu", each of which sums in its own way
    model: Any = None  # a `gbtrees.backends.jax.walk.Replica`
    optimizer: Slots | None = None

    @property
    def has_matrix_unit(self) -> bool:
        return self.platform == "tpu"

    @property
    def unrolls(self) -> bool:
        """Whether a short loop is written out. An accelerator launches a kernel for each turn."""
        return self.platform != "cpu"

    def sharding(self, spec: PartitionSpec) -> NamedSharding:
        return NamedSharding(Mesh(np.array(self.devices), (AXIS,)), spec)

    def add_shares(self, array: DeviceArray) -> DeviceArray:
        """In a program: return the sum of every device's `array`."""
        return array if len(self.devices) == 1 else lax.psum(array, AXIS)

    def share(self, arrays: Any) -> Any:
        """Give every device a copy."""
        return jax.device_put(arrays, self.sharding(SHARED))

    def join(self, blocks: Sequence[Array | DeviceArray], spec: PartitionSpec) -> DeviceArray:
        """Return the array of which each device holds its own of `blocks`, all of one shape."""
        shape = list(blocks[0].shape)
        shape[len(spec) - 1] *= len(blocks)
        placed = jax.device_put(list(blocks), list(self.devices))
        return jax.make_array_from_single_device_arrays(tuple(shape), self.sharding(spec), placed)


def new_state(mixed_precision: bool = False, devices: Sequence[Any] | None = None) -> DeviceState:
    """Return a state with no model yet, by default on every device that JAX sees."""
    devices = read_devices(jax.devices() if devices is None else devices)
    state = DeviceState(None, devices, mixed_precision, devices[0].platform)
    ids = np.arange(len(devices), dtype=np.int32)
    return replace(state, id=state.join(list(ids[:, None]), SPLIT))


def read_devices(given: Sequence[Any]) -> tuple[Any, ...]:
    devices = tuple(given) if isinstance(given, Sequence | np.ndarray) else ()
    are_devices = all(isinstance(device, jax.Device) for device in devices)
    if not (devices and are_devices and len(set(devices)) == len(devices)):
        raise ValueError(
            f"devices must list at least one of jax.devices(), and none twice; found {given!r}."
        )
    if any(device.process_index != jax.process_index() for device in devices):
        raise ValueError(
            f"gbtrees cannot use devices on several hosts, and JAX runs on {jax.process_count()}."
        )
    return devices


class DeviceProgram:
    """`function`, run by every device on its share of the arguments.

    It takes a `DeviceState`, then arrays that are split as `takes` says. It is compiled once for
    each set of shapes and of keyword-only arguments.
    """

    def __init__(self, function: Callable[..., Any], takes: tuple[Any, ...], gives: Any) -> None:
        def mapped(state: DeviceState, *arrays: Any, **options: Any) -> Any:
            mesh = state.sharding(SHARED).mesh
            specs = self.specs(state)
            local = partial(function, **options)
            return jax.shard_map(
                local, mesh=mesh, in_specs=specs, out_specs=gives, check_vma=False
            )(state, *arrays)

        self.name = mapped.__name__ = function.__name__
        self.compiled = jax.jit(mapped, static_argnames=inspect.getfullargspec(function).kwonlyargs)
        self._takes = takes

    def specs(self, state: DeviceState) -> tuple[Any, ...]:
        """Return how the state and each other argument are split."""
        return replace(state, id=SPLIT, model=SHARED, optimizer=SPLIT), *self._takes

    def __call__(self, state: DeviceState, *arrays: Any, **options: Any) -> Any:
        # The user's own mesh and rules of promotion are for the user's own programs.
        with (
            _LAUNCHING,
            jax.set_mesh(state.sharding(SHARED).mesh),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            return self.compiled(state, *arrays, **options)


def program(*takes: Any, gives: Any) -> Callable[[Callable[..., Any]], DeviceProgram]:
    return partial(DeviceProgram, takes=takes, gives=gives)
