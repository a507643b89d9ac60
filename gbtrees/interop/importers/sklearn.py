"""scikit-learn's HistGradientBoosting models. It has no public view of their trees."""

from typing import Any

import numpy as np
import pandas as pd

from gbtrees.interop.importers.foreign import Foreign, Forest, LevelSplit, refuse, set_bits
from gbtrees.interop.importers.parameters import of_model
from gbtrees.ops.arrays import Array

LIBRARY = "scikit-learn"


def from_object(model: Any, X: Any) -> Foreign:
    if not isinstance(model.loss, str):
        raise refuse(LIBRARY, "its loss is an object, whose link is not known")
    classes = getattr(model, "classes_", None)
    estimator, parameters = of_model(model.get_params(), LIBRARY, classes)
    columns = np.arange(model.n_features_in_)
    categories = {}
    if model.is_categorical_ is not None:  # it trains with those columns first
        columns = np.argsort(~model.is_categorical_, kind="stable")
        encoder = model._preprocessor.named_transformers_["encoder"]
        for j, levels in zip(columns.tolist(), encoder.categories_, strict=False):
            categories[j] = dict(enumerate(levels[~pd.isna(levels)].tolist()))
    names = getattr(model, "feature_names_in_", None)
    trees = [_tree(x, k, columns) for round_ in model._predictors for k, x in enumerate(round_)]
    return Foreign(
        library=LIBRARY,
        estimator=estimator,
        parameters=parameters,
        n_columns=len(columns),
        names=None if names is None else names.tolist(),
        categories=categories,
        trees=Forest.joined(trees, LIBRARY),
        base=model._baseline_prediction.ravel(),
        classes=classes,
    )


def _tree(predictor: Any, output: int, columns: Array) -> Forest:
    nodes = predictor.nodes
    level_splits = {}
    is_leaf = nodes["is_leaf"].astype(bool)
    for node in np.flatnonzero(nodes["is_categorical"] & ~is_leaf).tolist():
        codes = set_bits(predictor.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
        unseen_left = bool(nodes["missing_go_to_left"][node])
        level_splits[node] = LevelSplit(codes, listed_left=True, unseen_left=unseen_left)
    return Forest(
        sizes=np.array([len(nodes)]),
        outputs=np.array([output]),
        left=np.where(is_leaf, -1, nodes["left"].astype(np.int64)),
        right=nodes["right"],
        columns=columns[nodes["feature_idx"]],
        thresholds=nodes["num_threshold"],
        blanks_left=nodes["missing_go_to_left"],
        values=(nodes["value"] * is_leaf)[:, None],
        covers=nodes["count"],
        gains=nodes["gain"],
        level_splits=level_splits,
    )
