"""Write a small model of trees and a network: ``python tests/model/make_best_fixture.py``.

Never rewrite that of a released version.
"""

import json

import numpy as np
from make_fixture import FIXTURES

import gbtrees
from gbtrees.model.file.container import VERSION


def smooth_rows():
    X = np.sin(np.arange(1200).reshape(400, 3) ** 2.0).round(3)
    return X, np.sin(2 * X.sum(axis=1)).round(3)


if __name__ == "__main__":
    X, y = smooth_rows()
    options = {"n_estimators": 5, "max_depth": 2, "max_bins": 16, "n_bags": 2}
    model = gbtrees.GBTreesRegressor(variants=[{}, {"hidden_units": 16}], **options).fit(X, y)
    model.save(path := FIXTURES / f"v{VERSION}" / "best.gbt")
    path.with_suffix(".json").write_text(json.dumps(model.predict(X[::20]).tolist()) + "\n")
