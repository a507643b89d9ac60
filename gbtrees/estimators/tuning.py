"""A model in model selection: its search space, and the way to it through its wrappers.

The wrappers are scikit-learn's Pipeline and TransformedTargetRegressor.
"""

import copy
from typing import Any

from scipy import stats
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline

from gbtrees.estimators.base import GBTrees
from gbtrees.model.parameters import AUTO


def search_space(model: Any) -> dict[str, Any]:
    """Return sound `param_distributions` for `RandomizedSearchCV`.

    Only parameters that are still "auto" are included, so whatever is set on `model` stays fixed.
    The number of rounds is searched only if the model does not stop early. For a Pipeline, the
    names carry the prefix of its last step.

    Parameters
    ----------
    model : a gbtrees estimator, alone or in a Pipeline

    Returns
    -------
    A dict of SciPy distributions and lists, by parameter.

    Examples
    --------
    >>> import gbtrees
    >>> space = gbtrees.search_space(gbtrees.GBTreesRegressor(max_depth=4))
    >>> "learning_rate" in space, "max_depth" in space
    (True, False)
    """
    estimator = final_step(model)
    stops = estimator.early_stopping
    if stops == AUTO:
        stops = estimator.preset != "plain"
    space = {
        "learning_rate": stats.loguniform(0.02, 0.2),
        "max_depth": stats.randint(3, 9),
        "min_samples_leaf": [1, 1, 5, 20, 50],
        "l2_regularization": stats.loguniform(0.3, 300),
        "max_features": stats.uniform(0.15, 0.85),
        "subsample": stats.uniform(0.6, 0.4),
    }
    if not stops:
        space["n_estimators"] = stats.randint(100, 1001)
    prefix = prefix_of(model)
    return {prefix + name: space[name] for name in space if getattr(estimator, name) == AUTO}


def suggest(trial: Any, model: Any) -> dict[str, Any]:
    """Have an Optuna trial choose a value for each parameter of `search_space`.

    The trial records the values themselves, so ``model.set_params(**study.best_params)`` works.

    Parameters
    ----------
    trial : optuna.Trial
    model : as for `search_space`

    Returns
    -------
    A dict of values, by parameter.
    """
    settings = {}
    for name, options in search_space(model).items():
        if isinstance(options, list):
            settings[name] = trial.suggest_categorical(name, sorted(set(options)))
        elif isinstance(options.dist, stats.rv_discrete):
            settings[name] = trial.suggest_int(name, *map(int, options.support()))
        else:
            is_logarithmic = options.dist.name == "loguniform"
            low, high = map(float, options.support())
            settings[name] = trial.suggest_float(name, low, high, log=is_logarithmic)
    return settings


def _layers(model: Any) -> list[Any]:
    """Return `model`, what it wraps, and so on down to the gbtrees estimator."""
    if isinstance(model, GBTrees):
        return [model]
    if isinstance(model, Pipeline):
        return [model, *_layers(model.steps[-1][1])]
    if isinstance(model, TransformedTargetRegressor):
        return [model, *_layers(getattr(model, "regressor_", model.regressor))]
    raise TypeError(
        "model must be a gbtrees estimator, alone or at the end of a Pipeline or in a "
        f"TransformedTargetRegressor, not {model!r}."
    )


def final_step(model: Any) -> GBTrees:
    return _layers(model)[-1]


def prefix_of(model: Any) -> str:
    """Return the prefix by which the arguments of `fit` reach the final step."""
    pipelines = [layer for layer in _layers(model) if isinstance(layer, Pipeline)]
    return "".join(f"{pipeline.steps[-1][0]}__" for pipeline in pipelines)


def transforms_target(model: Any) -> bool:
    return any(isinstance(layer, TransformedTargetRegressor) for layer in _layers(model))


def as_final_step_sees(model: Any, X: Any) -> Any:
    """Return `X` after the transformers of a fitted `model`."""
    for layer in _layers(model):
        if X is not None and isinstance(layer, Pipeline) and len(layer) > 1:
            X = layer[:-1].transform(X)
    return X


def bound_to(model: Any, **arguments: Any) -> Any:
    """Return a stand-in for `model` that knows its rows' `offset` and `groups`.

    Scorers and wrappers pass neither on.
    """
    known = {name: values for name, values in arguments.items() if values is not None}
    bound = copy.copy(model)
    if isinstance(model, Pipeline):
        name, last_step = model.steps[-1]
        bound.steps = [*model.steps[:-1], (name, bound_to(last_step, **known))]
    elif isinstance(model, TransformedTargetRegressor):
        bound.regressor_ = bound_to(model.regressor_, **known)
    elif known:
        bound._scored_rows = lambda given: model._scored_rows(given._replace(**known))
        bound._prediction_settings = lambda: model._prediction_settings()._replace(
            offset=known.get("offset")
        )
    return bound
