"""Fit and predict with an installed gbtrees, having checked what the install holds.

With --without-kernels, the install must have no compiled module, so that Numba takes its place.
"""

import subprocess
import sys
from functools import partial
from importlib.metadata import files
from pathlib import Path

import numpy as np
import pandas as pd

import gbtrees
from gbtrees.ops.runtime import kernels

package = Path(gbtrees.__file__).parent
assert package.is_relative_to(sys.prefix), f"gbtrees was imported from {package}"
assert (package / "py.typed").exists()
assert all(file.parts[0].startswith(("gbtrees", "..")) for file in files("gbtrees"))

random = np.random.default_rng(0)
X = pd.DataFrame({"size": random.normal(size=600), "colour": random.choice(["red", "blue"], 600)})
y = (X["size"] > 0) & (X["colour"] == "red")
X.loc[::50, "size"] = np.nan

model = gbtrees.GBTreesClassifier(random_state=0).fit(X[:400], y[:400])
accuracy = np.mean(model.predict(X[400:]) == y[400:])
assert accuracy > 0.9, accuracy
print(f"Fitted and predicted with accuracy {accuracy:.3f}")
if "--without-kernels" in sys.argv:
    assert not list(package.rglob("_shipped*")), "the kernels were built after all"
    sys.exit()
assert "numba" not in sys.modules, "a kernel had to be compiled"

# The code for each instruction set that this processor runs gives the same bits.
code, expected = kernels.shipped_code(), model.predict_proba(X)
for name in code.instruction_sets():
    code.instruction_sets = partial(list, [name])
    for kernel in kernels.all_kernels():
        vars(kernel).pop("shipped", None)
        assert kernel.shipped, f"{kernel.name} is not shipped for {name}"
    assert np.array_equal(model.fit(X[:400], y[:400]).predict_proba(X), expected), name

model.save("model.gbt")
serve = """import sys, gbtrees
assert gbtrees.load_predictor("model.gbt").predict({"size": 2.0, "colour": "red"})[0]
assert not {"sklearn", "pandas", "scipy", "numba"} & sys.modules.keys()"""
subprocess.run([sys.executable, "-I", "-c", serve], check=True)
