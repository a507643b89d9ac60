"""Compiling every kernel to object files, which `setup.py` links with `shipped.c`.

    python -m gbtrees.ops.runtime.jit.build FOLDER [--native | --triple TRIPLE]

Numba turns each signature into LLVM's language once. That is then optimised for each instruction
set, with the same arithmetic as Numba would use. What is already in FOLDER is not made again.
"""

import argparse
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import joblib
from llvmlite import binding

from gbtrees.ops.runtime.jit.compiler import ENTRY, source_of
from gbtrees.ops.runtime.kernels import Kernel, all_kernels
from gbtrees.ops.runtime.memory import memory_limit

X86 = "x86-64-v2", "x86-64-v3", "x86-64-v4"  # with SSE 4.2, with AVX2, and with AVX-512
_MOST_PROCESSES = 8
_BYTES_PER_PROCESS = 700 << 20
_BYTES_BESIDE_WORKERS = 400 << 20  # for this process, and for the installer that started it


class ObjectFile(NamedTuple):
    """The machine code of one of a kernel's signatures, for one instruction set."""

    kernel: Kernel
    number: int
    instruction_set: str

    @property
    def symbol(self) -> str:
        return self.kernel.symbol(self.number, self.instruction_set)

    def path_in(self, folder: Path) -> Path:
        return folder / f"{self.symbol}.o"


def build(folder: Path, instruction_sets: Sequence[str], triple: str) -> None:
    """Write an object file for each signature and instruction set, and list them in kernels.h."""
    folder.mkdir(parents=True, exist_ok=True)
    files = [
        ObjectFile(kernel, number, instruction_set)
        # By name, since the kernels of a module share the functions that they inline.
        for kernel in sorted(all_kernels(), key=attrgetter("name"))
        for number in range(len(kernel.signatures))
        for instruction_set in instruction_sets
    ]
    try:
        _write_missing(folder, files, triple, n_processes=count_processes())
    except BrokenProcessPool:
        # A worker was killed, most likely for memory that others hold or whose limit is hidden.
        _write_missing(folder, files, triple, n_processes=1)
    (folder / "kernels.h").write_text("".join(f"KERNEL({file.symbol})\n" for file in files))


def count_processes() -> int:
    """Return as many as the cores and the memory of this machine or container allow."""
    affordable = (memory_limit() - _BYTES_BESIDE_WORKERS) / _BYTES_PER_PROCESS
    return max(int(min(joblib.cpu_count(), affordable, _MOST_PROCESSES)), 1)


def machine_for(instruction_set: str, triple: str) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(triple)
    # Left alone, LLVM would vectorise loops with only half of each AVX-512 register.
    features = "-prefer-256-bit" if instruction_set == X86[-1] else ""
    return target.create_target_machine(
        instruction_set, features, opt=3, reloc="pic", codemodel="small"
    )


def optimised(source: str, machine: Any) -> Any:
    """Return the module of `source_of`, ready for `machine` to emit."""
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False  # as in Numba
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def _write_missing(folder: Path, files: list[ObjectFile], triple: str, n_processes: int) -> None:
    missing = [file for file in files if not file.path_in(folder).exists()]
    os.environ["NUMBA_OPT"] = "0"  # in the workers
    pool = ProcessPoolExecutor(n_processes, multiprocessing.get_context("spawn"))
    try:
        signatures = dict.fromkeys((file.kernel, file.number) for file in missing)
        sources = {signature: pool.submit(source_of, *signature) for signature in signatures}
        written = [
            pool.submit(_write, folder, file, triple, sources[file.kernel, file.number].result())
            for file in missing
        ]
        for future in written:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)  # after one failure, the rest would be wasted


def _write(folder: Path, file: ObjectFile, triple: str, source: str) -> None:
    machine = machine_for(file.instruction_set, triple)
    module = optimised(source, machine)
    needed = [value.name for value in module.functions if value.is_declaration]
    if foreign := [name for name in needed if name.startswith(("numba", "NRT", "Py"))]:
        raise RuntimeError(f"{file.kernel.name} calls {foreign}, which only Numba has.")
    module.get_function(ENTRY).name = file.symbol
    path = file.path_in(folder)
    (draft := path.with_suffix(f".{os.getpid()}")).write_bytes(machine.emit_object(module))
    draft.replace(path)


def _instruction_sets(triple: str, is_native: bool) -> Sequence[str]:
    if not triple.startswith("x86_64"):
        return ["generic"]
    if not is_native:
        return X86
    features = binding.get_host_cpu_features()
    return [X86[features["avx2"] + features["avx512vl"]]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--native", action="store_true", help="for this processor alone")
    target.add_argument("--triple", default=binding.get_process_triple(), help="of another system")
    options = parser.parse_args()
    build(options.folder, _instruction_sets(options.triple, options.native), options.triple)


if __name__ == "__main__":
    main()
