"""Builds the extension module that holds the compiled kernels. All else is in pyproject.toml.

Without a C compiler the install goes on, and Numba compiles each kernel when it is first used.
An editable install compiles for this processor alone, unless GBTREES_BUILD_ALL is set.
GBTREES_BUILD_CACHE names a folder in which builds share their object files.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildKernels(build_ext):
    def build_extension(self, extension: Extension) -> None:
        folder = Path(os.environ.get("GBTREES_BUILD_CACHE") or self.build_temp).resolve()
        command = [sys.executable, "-m", "gbtrees.ops.runtime.jit.build", str(folder)]
        is_native = self.editable_mode and "GBTREES_BUILD_ALL" not in os.environ
        subprocess.run([*command, "--native"] if is_native else command, check=True)
        symbols = re.findall(r"KERNEL\((\w+)\)", (folder / "kernels.h").read_text())
        extension.extra_objects = [str(folder / f"{symbol}.o") for symbol in symbols]
        extension.include_dirs = [numpy.get_include(), str(folder)]
        self.force = True  # setuptools does not know that the objects may have changed
        super().build_extension(extension)


setup(
    ext_modules=[
        Extension(
            "gbtrees.ops.runtime._shipped",
            ["gbtrees/ops/runtime/shipped.c"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            libraries=[] if sys.platform == "win32" else ["m"],
            py_limited_api=True,
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
