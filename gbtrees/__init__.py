"""Gradient-boosted trees that fit a raw data frame, fast and with no tuning."""

from gbtrees import embedding, mlflow, ops
from gbtrees.backends.dask.spec import ClusterSpec
from gbtrees.estimators.classifier import GBTreesClassifier
from gbtrees.estimators.cross_fitting import cross_fit
from gbtrees.estimators.fold_models import CrossFit
from gbtrees.estimators.importing import import_model
from gbtrees.estimators.loading import load
from gbtrees.estimators.precompile import warm_up
from gbtrees.estimators.ranker import GBTreesRanker
from gbtrees.estimators.regressor import GBTreesRegressor
from gbtrees.estimators.survival import GBTreesSurvival
from gbtrees.estimators.tuning import search_space
from gbtrees.explain.shap.values import ShapValues
from gbtrees.interop.importers.parameters import import_params
from gbtrees.ops.trees.ensemble import TreeEnsemble

__version__ = "0.1.0"

__all__ = [
    "ClusterSpec",
    "CrossFit",
    "GBTreesClassifier",
    "GBTreesRanker",
    "GBTreesRegressor",
    "GBTreesSurvival",
    "ShapValues",
    "TreeEnsemble",
    "cross_fit",
    "embedding",
    "import_model",
    "import_params",
    "load",
    "mlflow",
    "ops",
    "search_space",
    "warm_up",
]


def __dir__() -> list[str]:
    """The subpackages are internal, so completion does not offer them."""
    return [*__all__, "__version__"]


# Pickles name a class by its module, so they must name one that never moves.
for _public in map(globals().get, __all__):
    if isinstance(_public, type):
        _public.__module__ = __name__
