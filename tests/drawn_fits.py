"""Hypothesis strategies for whole fits, and the model that the naive booster gives for one."""

from unittest.mock import patch

import numpy as np
from hypothesis import strategies as st
from naive_rows import NaiveRows
from sample_tasks import task
from sklearn.base import clone

from gbtrees.backends import threads

POINTWISE = (
    *("squared_error", "absolute_error", "huber", "poisson", "gamma", "tweedie", "aft"),
    *("binary", "multiclass", "multilabel", "quantiles", "targets"),
)

_OPTIONS = st.fixed_dictionaries(
    {
        "n_estimators": st.integers(2, 4),
        "learning_rate": st.sampled_from([0.1, 0.7]),
        "max_depth": st.integers(1, 5),
        "random_state": st.integers(0, 2**32 - 1),
    },
    optional={
        "grow_policy": st.sampled_from(["leafwise", "oblivious", "mixed"]),
        "max_leaf_nodes": st.integers(2, 12),
        "min_samples_leaf": st.integers(1, 12),
        "l1_regularization": st.floats(0, 2),
        "l2_regularization": st.floats(0.01, 10),
        "leaf_update": st.just("newton"),
        "subsample": st.floats(0.3, 1),
        "max_features": st.floats(0.2, 1),
        "max_bins": st.integers(2, 255),
        "n_bags": st.integers(1, 2),
        "n_jobs": st.integers(1, 3),
        "interaction_cst": st.just([[0, 1], [1, 2, 3]]),
    },
)


@st.composite
def fits(draw, kinds=POINTWISE):
    """An unfitted estimator, and the arguments of its `fit`."""
    kind, n_rows = draw(st.sampled_from(kinds)), draw(st.integers(40, 300))
    seed = draw(st.integers(0, 1000))
    model, X, y, more = task(kind, n_rows, seed, **draw(_OPTIONS))
    rng = np.random.default_rng(seed)
    if draw(st.booleans()):
        more["sample_weight"] = rng.exponential(size=n_rows) * (rng.random(n_rows) < 0.9)
    if kind != "multiclass" and draw(st.booleans()):
        more["offset"] = rng.normal(size=n_rows)
    return model, {"X": X, "y": y, **more}


def fit_naively(model, arguments):
    with patch.object(threads, "ThreadRows", side_effect=NaiveRows) as naive:
        fitted = clone(model).fit(**arguments)
    assert naive.called
    return fitted
