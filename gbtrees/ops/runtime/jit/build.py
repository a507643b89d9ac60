"""Compiling every kernel to object files, which `setup.py` links with `shipped.c`.

    python -m gbtrees.ops.runtime.jit.build FOLDER [--native]

Numba turns each signature into LLVM's language once. That is then optimised for each instruction
set, with the same arithmetic as Numba would use. What is already in FOLDER is not made again.
With --native, only this processor's instruction set is made.
"""

import logging
import multiprocessing
import os
import platform
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from operator import attrgetter
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding, ir

from gbtrees.ops.runtime.jit.compiler import argument_types, as_inlined
from gbtrees.ops.runtime.kernels import Kernel, all_kernels

X86 = "x86-64-v2", "x86-64-v3", "x86-64-v4"  # with SSE 4.2, with AVX2, and with AVX-512
_ENTRY = "entry"
_MOST_PROCESSES = 8


def build(folder: Path, instruction_sets: Sequence[str]) -> None:
    """Write an object file for each signature and instruction set, and list them in kernels.h."""
    folder.mkdir(parents=True, exist_ok=True)
    jobs = [
        (kernel, number, instruction_set)
        # By name, since the kernels of a module share the functions that they inline.
        for kernel in sorted(all_kernels(), key=attrgetter("name"))
        for number in range(len(kernel.signatures))
        for instruction_set in instruction_sets
    ]
    missing = [job for job in jobs if not _object_path(folder, *job).exists()]
    os.environ["NUMBA_OPT"] = "0"  # in the workers
    n_processes = min(os.cpu_count() or 1, _MOST_PROCESSES)
    with ProcessPoolExecutor(n_processes, multiprocessing.get_context("spawn")) as pool:
        wanted = dict.fromkeys(job[:2] for job in missing)
        sources = {job: pool.submit(source_of, *job) for job in wanted}
        written = [pool.submit(_write, folder, *job, sources[job[:2]].result()) for job in missing]
        for future in written:
            future.result()
    lines = (f"KERNEL({kernel.symbol(number, name)})\n" for kernel, number, name in jobs)
    (folder / "kernels.h").write_text("".join(lines))


def source_of(kernel: Kernel, number: int) -> str:
    """Return one signature in LLVM's language, behind the entry point that `shipped.c` calls."""
    logging.getLogger("gbtrees").setLevel(logging.ERROR)  # compiling is no news here
    signature = kernel.signatures[number]
    results = [numba.int64 if code == "i" else numba.float64 for code in signature.results]
    returned = numba.types.Tuple(results) if results[1:] else (results or [numba.none])[0]
    dispatcher, arguments = as_inlined(kernel.function), argument_types(signature)
    dispatcher.compile(returned(*arguments))
    compiled = dispatcher.overloads[arguments]
    inner = binding.parse_assembly(str(compiled.library._get_module_for_linking()))
    kind = compiled.target_context.call_conv.get_function_type(returned, arguments)
    module = binding.parse_assembly(str(_entry_point(kind, compiled.fndesc.mangled_name, inner)))
    module.link_in(inner)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != _ENTRY:
            value.linkage = "internal"
    return str(module)


def _entry_point(kind: Any, name: str, inner: Any) -> ir.Module:
    """Return ``int entry(int64 *arguments, int64 *results)``.

    Numba's function takes a place for its results, one for an exception, and then its arguments
    taken apart into scalars. Each of those has a word to itself in `arguments`.
    """
    module, words = ir.Module(), ir.IntType(64).as_pointer()
    module.triple, module.data_layout = inner.triple, inner.data_layout
    entry = ir.Function(module, ir.FunctionType(kind.return_type, [words, words]), _ENTRY)
    builder, (arguments, results) = ir.IRBuilder(entry.append_basic_block()), entry.args
    values = [builder.bitcast(results, kind.args[0]), builder.alloca(kind.args[1].pointee)]
    for i, scalar in enumerate(kind.args[2:]):
        word = builder.gep(arguments, [ir.IntType(32)(i)])
        values.append(builder.load(builder.bitcast(word, scalar.as_pointer())))
    builder.ret(builder.call(ir.Function(module, kind, name), values))
    return module


def machine_for(instruction_set: str, triple: str | None = None) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(triple or binding.get_process_triple())
    return target.create_target_machine(instruction_set, opt=3, reloc="pic", codemodel="small")


def optimised(source: str, machine: Any) -> Any:
    """Return the module of `source_of`, ready for `machine` to emit."""
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False  # as in Numba
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def _write(folder: Path, kernel: Kernel, number: int, instruction_set: str, source: str) -> None:
    machine = machine_for(instruction_set)
    module = optimised(source, machine)
    needed = [value.name for value in module.functions if value.is_declaration]
    if foreign := [name for name in needed if name.startswith(("numba", "NRT", "Py"))]:
        raise RuntimeError(f"{kernel.name} calls {foreign}, which only Numba has.")
    module.get_function(_ENTRY).name = kernel.symbol(number, instruction_set)
    path = _object_path(folder, kernel, number, instruction_set)
    (draft := path.with_suffix(f".{os.getpid()}")).write_bytes(machine.emit_object(module))
    draft.replace(path)


def _object_path(folder: Path, kernel: Kernel, number: int, instruction_set: str) -> Path:
    return folder / f"{kernel.symbol(number, instruction_set)}.o"


def _instruction_sets(is_native: bool) -> Sequence[str]:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return ["generic"]
    features = binding.get_host_cpu_features()
    return [X86[features["avx2"] + features["avx512vl"]]] if is_native else X86


if __name__ == "__main__":
    build(Path(sys.argv[1]), _instruction_sets("--native" in sys.argv))
