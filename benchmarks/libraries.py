"""Each library's estimator, at its defaults or like for like, and the input form that it needs.

A library is imported only when it is asked for.
"""

from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd

from datasets import Table

# Library: its module, and its estimators' names without "Classifier" or "Regressor".
ESTIMATORS = {
    "xgboost": ("xgboost", "XGB"),
    "lightgbm": ("lightgbm", "LGBM"),
    "catboost": ("catboost", "CatBoost"),
    "sklearn_hgb": ("sklearn.ensemble", "HistGradientBoosting"),
    "bonsai": ("bonsai", "Bonsai"),
    "hessboost": ("hessboost.sklearn", "Hessboost"),
    "gbtrees": ("gbtrees", "GBTrees"),
}
TIMED_ONLY = ["bonsai", "hessboost"]  # the fastest peers, which are compared like for like only
LIBRARIES = [library for library in ESTIMATORS if library not in TIMED_ONLY]
PEERS = [library for library in LIBRARIES if library != "gbtrees"]


@dataclass(frozen=True)
class Trees:
    """The size of an ensemble: level-wise to `depth`, or leaf-wise to `leaves`.

    Libraries that bound a leaf by its Hessians, not its rows, get `hessian_of_a_row` for each.
    """

    rounds: int
    depth: int | None = None
    leaves: int | None = None
    leaf_rows: int = 1
    hessian_of_a_row: float = 1e-3


def make_model(library: str, table: Table, threads: int, seed: int = 0, **settings: Any) -> Any:
    """Return an unfitted estimator for a prepared `table`, at its defaults but for `settings`."""
    module, prefix = ESTIMATORS[library]
    kind = "Regressor" if table.task == "regression" else "Classifier"
    running: dict[str, dict[str, Any]] = {
        "xgboost": {"n_jobs": threads, "enable_categorical": True},
        "lightgbm": {"n_jobs": threads, "verbose": -1},
        "catboost": {
            "thread_count": threads,
            "verbose": False,
            "allow_writing_files": False,
            "cat_features": _text_columns(table.X) or None,
        },
        "sklearn_hgb": {},  # its threads are set from outside, by threadpoolctl
        "bonsai": {"n_threads": threads},
        "hessboost": {"n_jobs": threads},
        "gbtrees": {"n_jobs": threads},
    }
    estimator = getattr(import_module(module), prefix + kind)
    seeded = {"random_seed" if library == "bonsai" else "random_state": seed}
    return estimator(**{**seeded, **running[library], **settings})


def like_for_like(library: str, trees: Trees) -> dict[str, Any]:
    """Settings for the same job: rate 0.1, 255 bins, L2 of 1, no sampling."""
    settings: dict[str, dict[str, Any]] = {
        "xgboost": {
            "n_estimators": trees.rounds,
            "tree_method": "hist",
            "grow_policy": "lossguide" if trees.leaves else "depthwise",
            "max_depth": trees.depth or 0,
            "max_leaves": trees.leaves or 0,
            "max_bin": 255,
            "reg_lambda": 1.0,
            "min_child_weight": trees.leaf_rows * trees.hessian_of_a_row,
        },
        "lightgbm": {
            "n_estimators": trees.rounds,
            "max_depth": trees.depth or -1,
            "num_leaves": trees.leaves or 2 ** (trees.depth or 0),
            "max_bin": 255,
            "reg_lambda": 1.0,
            "min_child_samples": trees.leaf_rows,
        },
        "catboost": {
            "iterations": trees.rounds,
            # Symmetric trees are its fastest, though weaker than the others' at the same depth.
            "grow_policy": "Lossguide" if trees.leaves else "SymmetricTree",
            "depth": trees.depth or 16,
            "max_leaves": trees.leaves,
            "border_count": 254,
            "l2_leaf_reg": 1.0,
            "boosting_type": "Plain",
            "bootstrap_type": "No",
            "random_strength": 0,
            "leaf_estimation_iterations": 1,
            "max_ctr_complexity": 1,
        },
        "sklearn_hgb": {
            "max_iter": trees.rounds,
            "max_depth": trees.depth,
            "max_leaf_nodes": trees.leaves,
            "max_bins": 255,
            "l2_regularization": 1.0,
            "min_samples_leaf": trees.leaf_rows,
            "early_stopping": False,
        },
        "bonsai": {
            "n_iters": trees.rounds,
            "grower": "leafwise" if trees.leaves else "depthwise",
            "max_depth": trees.depth or 63,
            "max_leaves": trees.leaves or 2 ** (trees.depth or 0),
            "max_bin": 255,
            "params": {"tree.min_data_in_leaf": trees.leaf_rows, "tree.min_child_hess": 1e-3},
        },
        "gbtrees": {
            "preset": "plain",
            "n_estimators": trees.rounds,
            "max_depth": trees.depth,
            "max_leaf_nodes": trees.leaves,
            "max_bins": 255,
            "l2_regularization": 1.0,
            "min_samples_leaf": trees.leaf_rows,
        },
    }
    settings["hessboost"] = settings["xgboost"]
    return {"learning_rate": 0.1, **settings[library]}


def prepare(library: str, table: Table) -> Table:
    """Declare categories and number the classes as a peer needs. gbtrees gets the raw table."""
    if library == "gbtrees":
        return table
    X, y = table.X, table.y
    if columns := _text_columns(X):
        X = X.assign(**{column: _categories(library, X[column]) for column in columns})
    if table.task != "regression" and y.dtype.kind != "i":
        y = np.unique(y, return_inverse=True)[1]
    return replace(table, X=X, y=y)


def _text_columns(X: Any) -> list[str]:
    if not isinstance(X, pd.DataFrame):
        return []
    return list(X.select_dtypes(exclude=["number", "bool", "datetime"]).columns)


def _categories(library: str, column: pd.Series) -> pd.Series:
    column = column.astype("category")
    too_many_for_hgb = library == "sklearn_hgb" and len(column.cat.categories) > 255
    # CatBoost refuses blank categories, so it gets codes, in which a blank is -1.
    if library == "catboost":
        return column.cat.codes.astype("category")
    return column.cat.codes if too_many_for_hgb else column
