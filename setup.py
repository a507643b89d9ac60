"""Builds the extension module that holds the compiled kernels. All else is in pyproject.toml.

If that fails for any reason, such as a missing C compiler or a Numba that has changed, the install
goes on, and Numba compiles each kernel when it is first used.
An editable install compiles for this processor alone, unless GBTREES_BUILD_ALL is set.
GBTREES_BUILD_CACHE names a folder in which builds share their object files.
"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# One module serves every Python from 3.11 on, except that a free-threaded one needs its own.
HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildKernels(build_ext):
    """Compiles the kernels with Numba, and links them into the extension."""

    def build_extension(self, extension: Extension) -> None:
        try:
            self._check_compiler()
            self._add_kernels(extension)
        except (OSError, subprocess.CalledProcessError) as error:
            # Of all errors, setuptools forgives an optional extension only the compiler's.
            raise CompileError(f"{error} Numba will compile the kernels on first use.") from error
        # setuptools does not know that the objects may have changed.
        self.force = self.compiler.force = True
        super().build_extension(extension)

    def _check_compiler(self) -> None:
        """Fail at once without a C compiler or Python's headers, not after minutes of Numba."""
        source = Path(self.build_temp, "probe.c")
        source.parent.mkdir(parents=True, exist_ok=True)
        source.write_text("#include <Python.h>\n")
        self.compiler.compile([str(source)], output_dir=self.build_temp)

    def _add_kernels(self, extension: Extension) -> None:
        folder = Path(os.environ.get("GBTREES_BUILD_CACHE") or self.build_temp).resolve()
        command = [sys.executable, "-m", "gbtrees.ops.runtime.jit.build", str(folder)]
        is_native = self.editable_mode and "GBTREES_BUILD_ALL" not in os.environ
        subprocess.run([*command, "--native"] if is_native else command, check=True)
        symbols = re.findall(r"KERNEL\((\w+)\)", (folder / "kernels.h").read_text())
        # The linker reads the objects' names from a file: Windows allows no command so long.
        listing = Path(self.build_temp, "objects.txt")
        is_msvc = self.compiler.compiler_type == "msvc"
        names = "".join(f'"{folder.as_posix()}/{symbol}.o"\n' for symbol in symbols)
        listing.write_text(names, encoding="utf-16" if is_msvc else None)
        extension.extra_objects = [f"@{listing}"]
        extension.include_dirs = [numpy.get_include(), str(folder)]


setup(
    ext_modules=[
        Extension(
            "gbtrees.ops.runtime._shipped",
            ["gbtrees/ops/runtime/shipped.c"],
            depends=["gbtrees/ops/runtime/x86_level.h"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if HAS_STABLE_ABI else [],
            libraries=[] if sys.platform == "win32" else ["m"],
            py_limited_api=HAS_STABLE_ABI,
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if HAS_STABLE_ABI else {},
)
