"""Fit and predict with an installed gbtrees, having checked what the install holds."""

import sys
from importlib.metadata import files
from pathlib import Path

import numpy as np
import pandas as pd

import gbtrees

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
