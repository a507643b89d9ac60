"""Distributions to search over."""

from typing import Any

from scipy import stats

from gbtrees.estimators.wrappers import final_step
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
    prefix, estimator = final_step(model)
    stops = (
        estimator.preset != "plain"
        if estimator.early_stopping == AUTO
        else estimator.early_stopping
    )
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
    return {prefix + name: one for name, one in space.items() if getattr(estimator, name) == AUTO}
