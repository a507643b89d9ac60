"""The parameters that shape a model, and the values that each accepts."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from gbtrees.data.accepts import BOOLEAN, FRACTION, PENALTY, check, integer, number, one_of
from gbtrees.training.grower import MAX_LEAVES, POLICIES

AUTO = "auto"
MAX_OBLIVIOUS_DEPTH = 10  # a whole level's histograms are held at once


@dataclass(frozen=True)
class Parameters:
    """Each may be `AUTO` until `gbtrees.training.recipe.resolve` has seen the data."""

    preset: str
    n_estimators: Any
    learning_rate: Any
    max_depth: Any
    max_leaf_nodes: Any
    grow_policy: Any
    min_samples_leaf: Any
    min_child_weight: Any
    min_split_gain: Any
    l1_regularization: Any
    l2_regularization: Any
    leaf_update: Any
    subsample: Any
    max_features: Any
    colsample_bytree: Any
    max_bins: Any
    derived_features: Any
    n_bags: Any
    early_stopping: Any
    validation_fraction: Any
    n_iter_no_change: Any


_SHARE = number(lambda x: 0 < x <= 1, "above 0 and at most 1")

_ACCEPTED = {
    name: accepts | one_of(AUTO)
    for name, accepts in {
        "preset": one_of("plain"),
        "n_estimators": integer(1),
        "learning_rate": number(lambda x: 1e-30 <= x <= 1e30, "from 1e-30 to 1e30"),
        "max_depth": integer(1) | one_of(None),
        "max_leaf_nodes": integer(2, MAX_LEAVES) | one_of(None),
        "grow_policy": one_of(*POLICIES, "mixed"),
        "min_samples_leaf": integer(1),
        "min_child_weight": PENALTY,
        "min_split_gain": PENALTY,
        "l1_regularization": PENALTY,
        "l2_regularization": PENALTY,
        "leaf_update": one_of("adagrad", "newton"),
        "subsample": _SHARE,
        "max_features": _SHARE,
        "colsample_bytree": _SHARE,
        "max_bins": integer(2, 255),
        "derived_features": BOOLEAN,
        "n_bags": integer(1, 1000),
        "early_stopping": BOOLEAN,
        "validation_fraction": FRACTION,
        "n_iter_no_change": integer(1),
    }.items()
}


def read_parameters(values: Mapping[str, Any]) -> Parameters:
    names = (field.name for field in fields(Parameters))
    return Parameters(**{name: check(name, values[name], _ACCEPTED[name]) for name in names})
