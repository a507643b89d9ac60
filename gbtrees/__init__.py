"""Gradient-boosted trees that fit a raw data frame, fast and with no tuning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gbtrees import embedding, mlflow, ops
    from gbtrees.backends.dask.spec import ClusterSpec
    from gbtrees.estimators.classifier import GBTreesClassifier
    from gbtrees.estimators.cross_fit import CrossFit, cross_fit
    from gbtrees.estimators.importing import import_model
    from gbtrees.estimators.loading import load
    from gbtrees.estimators.ranker import GBTreesRanker
    from gbtrees.estimators.regressor import GBTreesRegressor
    from gbtrees.estimators.selection import Selection, select_features
    from gbtrees.estimators.survival import GBTreesSurvival
    from gbtrees.estimators.tuning import search_space, suggest
    from gbtrees.explain.shap.values import ShapValues
    from gbtrees.interop.importers.parameters import import_params
    from gbtrees.ops.runtime.kernels import warm_up
    from gbtrees.ops.trees.ensemble import TreeEnsemble
    from gbtrees.serving import Predictor, load_predictor
    from gbtrees.tasks.distribution import Distribution

__version__ = "0.2.0"

__all__ = [
    "ClusterSpec",
    "CrossFit",
    "Distribution",
    "GBTreesClassifier",
    "GBTreesRanker",
    "GBTreesRegressor",
    "GBTreesSurvival",
    "Predictor",
    "Selection",
    "ShapValues",
    "TreeEnsemble",
    "cross_fit",
    "embedding",
    "import_model",
    "import_params",
    "load",
    "load_predictor",
    "mlflow",
    "ops",
    "search_space",
    "select_features",
    "suggest",
    "warm_up",
]

# Each name is imported when it is first used. Those that are not here are modules.
_HOMES = {
    "ClusterSpec": "backends.dask.spec",
    "CrossFit": "estimators.cross_fit",
    "Distribution": "tasks.distribution",
    "GBTreesClassifier": "estimators.classifier",
    "GBTreesRanker": "estimators.ranker",
    "GBTreesRegressor": "estimators.regressor",
    "GBTreesSurvival": "estimators.survival",
    "Predictor": "serving",
    "Selection": "estimators.selection",
    "ShapValues": "explain.shap.values",
    "TreeEnsemble": "ops.trees.ensemble",
    "cross_fit": "estimators.cross_fit",
    "import_model": "estimators.importing",
    "import_params": "interop.importers.parameters",
    "load": "estimators.loading",
    "load_predictor": "serving",
    "search_space": "estimators.tuning",
    "select_features": "estimators.selection",
    "suggest": "estimators.tuning",
    "warm_up": "ops.runtime.kernels",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'gbtrees' has no attribute {name!r}")
    module = importlib.import_module(f"gbtrees.{_HOMES.get(name, name)}")
    return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)


def __dir__() -> list[str]:
    """The subpackages are internal, so completion does not offer them."""
    return [*__all__, "__version__"]
