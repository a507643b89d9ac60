"""Runs the kernel of histograms.cu inside a JAX program, on an NVIDIA GPU.

XLA has no way to add in a block's shared memory. CuPy compiles the kernel for each set of sizes,
and launches it on XLA's own stream and buffers.
"""

from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from gbtrees.backends.jax.wide import HALF_BITS
from gbtrees.ops.buckets import LANES
from gbtrees.ops.grow.gradients import SHARD_ROWS

_N_THREADS = 1024
_ROWS_AT_ONCE = 4  # of one thread
_MOST_TILE_FEATURES = 8  # a thread keeps their buckets in registers, as it does the planes' terms
_MOST_TILE_PLANES = 9
_FEWEST_TILE_ROWS = _N_THREADS * _ROWS_AT_ONCE
_BLOCKS_PER_PROCESSOR = 2  # rows are cut finer until there are so many
_CELL_BYTES = 4
_IN_GRAPH = False


class Sizes(NamedTuple):
    """What one launch sums. Rows, features and cells include their padding."""

    n_rows: int
    n_features: int
    n_groups: int
    n_planes: int
    n_buckets: int
    n_cells: int
    n_parts: int
    term_bytes: int


class Tiling(NamedTuple):
    """What one block sums."""

    rows: int
    features: int
    groups: int
    planes: int


class Chip(NamedTuple):
    """What a GPU offers."""

    n_processors: int
    shared_bytes: int  # of one block


def add_up(devices: tuple[Any, ...], sizes: Sizes, *arrays: jax.Array) -> jax.Array:
    """In a program: return ``[part, group, plane, cell]`` from the kernel's other arguments."""
    shape = sizes.n_parts, sizes.n_groups, sizes.n_planes, sizes.n_cells
    call = buffer_callback(
        _compile(devices, sizes),
        jax.ShapeDtypeStruct(shape, jnp.int32),
        input_output_aliases={0: 0},
        command_buffer_compatible=_IN_GRAPH,
    )
    sums: jax.Array = call(jnp.zeros(shape, jnp.int32), *arrays)
    return sums


def choose_tiling(sizes: Sizes, chip: Chip) -> Tiling:
    """Fill the shared memory with planes, then groups, then features: each saves less reading."""
    room = chip.shared_bytes // (_CELL_BYTES * sizes.n_buckets)
    planes = _even_share(sizes.n_planes, most=min(room, _MOST_TILE_PLANES))
    groups = _even_share(sizes.n_groups, most=room // planes)
    features = min(room // (planes * groups), _MOST_TILE_FEATURES, sizes.n_features)
    features = 1 << features.bit_length() - 1  # divides the usual numbers of features
    tiling = Tiling(min(sizes.n_rows, SHARD_ROWS), features, groups, planes)
    fewest_blocks = _BLOCKS_PER_PROCESSOR * chip.n_processors
    while tiling.rows > _FEWEST_TILE_ROWS and count_blocks(sizes, tiling) < fewest_blocks:
        tiling = tiling._replace(rows=tiling.rows // 2)
    return tiling


def count_blocks(sizes: Sizes, tiling: Tiling) -> int:
    return int(np.prod(_count_tiles(sizes, tiling)))


def write_source(sizes: Sizes, tiling: Tiling) -> str:
    """Return histograms.cu, under the definitions that it needs."""
    constants = {
        **{name.upper(): size for name, size in sizes._asdict().items()},
        **{f"TILE_{name.upper()}": size for name, size in tiling._asdict().items()},
        "LANES": LANES,
        "HALF_BITS": HALF_BITS,
        "N_THREADS": _N_THREADS,
        "ROWS_AT_ONCE": _ROWS_AT_ONCE,
    }
    counts = _count_tiles(sizes, tiling)
    constants["FEATURE_TILES"] = counts.features
    constants["GROUP_TILES"] = counts.groups
    constants["PLANE_TILES"] = counts.planes
    lines = [f"constexpr int {name} = {value};" for name, value in constants.items()]
    lines.append(f"using Term = {'signed char' if sizes.term_bytes == 1 else 'short'};")
    lines.append(files(__package__).joinpath("histograms.cu").read_text(encoding="utf-8"))
    return "\n".join(lines)


def _even_share(total: int, most: int) -> int:
    """Return the size of the fewest tiles of at most `most`, made as small as they can be."""
    n_tiles = -(-total // most)
    return -(-total // n_tiles)


def _count_tiles(sizes: Sizes, tiling: Tiling) -> Tiling:
    totals = sizes.n_rows, sizes.n_features, sizes.n_groups, sizes.n_planes
    return Tiling(*(-(-total // size) for total, size in zip(totals, tiling, strict=True)))


@cache
def _compile(devices: tuple[Any, ...], sizes: Sizes) -> Callable[..., None]:
    """Return what launches the kernel for these sizes, as `buffer_callback` calls it."""
    import cupy

    gpus = [cupy.cuda.Device(device.local_hardware_id) for device in devices]
    chip = Chip(
        n_processors=gpus[0].attributes["MultiProcessorCount"],
        shared_bytes=min(gpu.attributes["MaxSharedMemoryPerBlockOptin"] for gpu in gpus),
    )
    tiling = choose_tiling(sizes, chip)
    n_bytes = _CELL_BYTES * sizes.n_buckets * tiling.features * tiling.groups * tiling.planes
    n_blocks = count_blocks(sizes, tiling)
    kernel = cupy.RawKernel(write_source(sizes, tiling), "add_up", options=("--std=c++17",))
    for gpu in gpus:
        with gpu:  # this loads the kernel too, which a running program could not wait for
            kernel.max_dynamic_shared_size_bytes = n_bytes

    def launch(context: Any, sums: Any, _zeros: Any, *arrays: Any) -> None:
        addresses = tuple(np.uintp(x.__cuda_array_interface__["data"][0]) for x in (*arrays, sums))
        with cupy.cuda.Stream.from_external(_Stream(context.stream)):
            kernel((n_blocks,), (_N_THREADS,), addresses, shared_mem=n_bytes)

    return launch


class _Stream(NamedTuple):
    """XLA's stream, in the protocol by which CUDA libraries share one."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle
