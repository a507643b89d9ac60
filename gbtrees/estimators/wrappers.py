"""Reaching an estimator inside scikit-learn's Pipeline and TransformedTargetRegressor."""

import copy
from typing import Any

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline

from gbtrees.estimators.base import GBTrees
from gbtrees.ops.arrays import Array


def _inner(model: Any) -> Any:
    if isinstance(model, Pipeline):
        return model.steps[-1][1]
    if isinstance(model, TransformedTargetRegressor):
        return getattr(model, "regressor_", model.regressor)
    raise TypeError(
        "model must be a gbtrees estimator, alone or at the end of a Pipeline or in a "
        f"TransformedTargetRegressor, not {model!r}."
    )


def final_step(model: Any) -> tuple[str, GBTrees]:
    """Return the gbtrees estimator, and the prefix by which the arguments of `fit` reach it."""
    if isinstance(model, GBTrees):
        return "", model
    prefix, estimator = final_step(_inner(model))
    return f"{model.steps[-1][0]}__{prefix}" if isinstance(model, Pipeline) else prefix, estimator


def transforms_target(model: Any) -> bool:
    if isinstance(model, GBTrees):
        return False
    return isinstance(model, TransformedTargetRegressor) or transforms_target(_inner(model))


def as_final_step_sees(model: Any, X: Any) -> Any:
    """Return `X` after the transformers of a fitted `model`."""
    if isinstance(model, GBTrees) or X is None:
        return X
    has_steps = isinstance(model, Pipeline) and len(model) > 1
    return as_final_step_sees(_inner(model), model[:-1].transform(X) if has_steps else X)


def bound_to(model: Any, offset: Any, groups: Array | None = None) -> Any:
    """Return a stand-in for `model` that knows its rows' offsets and groups, as scorers pass
    neither.
    """
    bound = copy.copy(model)
    if isinstance(model, Pipeline):
        bound.steps = [
            *model.steps[:-1],
            (model.steps[-1][0], bound_to(_inner(model), offset, groups)),
        ]
    elif isinstance(model, TransformedTargetRegressor):
        bound.regressor_ = bound_to(_inner(model), offset, groups)
    elif offset is not None or groups is not None:
        known = {
            name: one for name, one in (("offset", offset), ("groups", groups)) if one is not None
        }
        bound._scored_rows = lambda given: model._scored_rows(given._replace(**known))
        bound._raw = lambda X, own, asked=None: model._raw(X, own, known.get("offset", asked))
    return bound


def predict_all(model: Any, X: Any, classes: Array | None) -> Array:
    """Predictions, or a probability for each of `classes`: 0 for one that the model lacks."""
    if classes is None:
        return model.predict(X)
    known = model.predict_proba(X)
    probabilities = np.zeros((len(known), len(classes)))
    probabilities[:, classes.searchsorted(model.classes_)] = known
    return probabilities
