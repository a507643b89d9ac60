"""Compiling ahead of need."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from gbtrees.estimators.classifier import GBTreesClassifier
from gbtrees.estimators.ranker import GBTreesRanker
from gbtrees.estimators.regressor import GBTreesRegressor
from gbtrees.estimators.survival import GBTreesSurvival
from gbtrees.ops.grow.gradients import SHARD_ROWS


def warm_up() -> None:
    """Compile and cache the kernels that the estimators use, such as in a container build.

    The cache is specific to the processor, and is kept beside the package unless NUMBA_CACHE_DIR
    names another folder. A later process then starts without compiling.
    """
    generator = np.random.default_rng(0)
    for n_rows in (500, SHARD_ROWS + 1):  # a large table has wider histograms
        X = generator.normal(size=(n_rows, 3))
        y = X[:, 0] * X[:, 1] + X[:, 2]
        frame = pd.DataFrame(X, columns=["a", "b", "c"]).assign(d=np.arange(n_rows) % 20)
        tables = [(frame, ["d"]), (sparse.csr_array(X * (X > 2)), "auto")]
        for table, categories in tables:
            options: dict[str, Any] = {
                "n_estimators": 2,
                "early_stopping": False,
                "min_samples_leaf": 2,
            }
            options["categorical_features"] = categories
            options["derived_features"] = n_rows == 500 and table is frame
            for model, target in (
                (GBTreesRegressor(**options), y),
                (GBTreesClassifier(**options), y > 0),
                (GBTreesClassifier(**options), np.digitize(y, np.linspace(-2, 2, 9))),
            ):
                model.fit(table, target).predict(table)
                getattr(model, "predict_proba", model.predict)(table[:1])
    # Ridge scores are kept only where they pay, as they do on a linear target.
    X = generator.normal(size=(500, 8))
    y = X.sum(axis=1)
    model = GBTreesRegressor(n_estimators=2, monotonic_cst={0: 1}).fit(X, y)
    model.partial_fit(X, y).compress(X, y).shap_values(X[:1])
    for loss in ("huber", "quantile", "poisson"):
        GBTreesRegressor(preset="plain", n_estimators=1, loss=loss).fit(X, abs(y))
    for loss in ("cox", "aft"):
        GBTreesSurvival(preset="plain", n_estimators=1, loss=loss).fit(X, np.c_[y > 0, abs(y)])
    GBTreesRanker(preset="plain", n_estimators=1).fit(X, y > 0, groups=np.arange(500) // 10)
