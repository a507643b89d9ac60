"""Runs histograms.cu on the processor, compiled as C++, with one thread in each block.

That checks its tiles and its arithmetic. Only a real GPU checks that threads wait for each other.
"""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from gbtrees.backends.jax import cuda

CHIP = cuda.Chip(n_processors=4, shared_bytes=12_000)  # so small that every axis has several tiles

_BEFORE = """
#include <algorithm>
using std::min;
#define __device__ static
#define __global__
#define __shared__ thread_local
#define __launch_bounds__(n)
#define __syncthreads()
#define atomicAdd(cell, term) (*(cell) += (term))
static thread_local struct { int x; } blockIdx, threadIdx{0}, blockDim{1};
"""
_AFTER = """
thread_local int tile_sums[TILE_CELLS];
extern "C" void launch(int n_blocks, const unsigned char* buckets, const Term* planes,
                       const int* groups, const int* count, const int* starts, int* sums) {
    for (blockIdx.x = 0; blockIdx.x < n_blocks; blockIdx.x++)
        add_up(buckets, planes, groups, count, starts, sums);
}
"""


@cache
def compile_kernel(devices, sizes):
    """Takes the place of `cuda._compile`."""
    tiling = cuda.choose_tiling(sizes, CHIP)
    source = _BEFORE + cuda.write_source(sizes, tiling) + _AFTER
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.so")
        command = ["c++", "-std=c++17", "-O1", "-shared", "-fPIC", "-x", "c++", "-", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)
        library = ctypes.CDLL(path)

    def launch(context, sums, zeros, *arrays):
        addresses = [ctypes.c_void_p(np.asarray(x).ctypes.data) for x in (*arrays, sums)]
        library.launch(cuda.count_blocks(sizes, tiling), *addresses)

    return launch
