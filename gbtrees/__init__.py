"""Gradient-boosted trees that fit a raw data frame, fast and with no tuning."""

from gbtrees import ops
from gbtrees.estimators.classifier import GBTreesClassifier
from gbtrees.estimators.loading import load
from gbtrees.estimators.regressor import GBTreesRegressor
from gbtrees.estimators.warming import warm_up
from gbtrees.ops.ensemble import TreeEnsemble

__version__ = "0.1.0"

__all__ = ["GBTreesClassifier", "GBTreesRegressor", "TreeEnsemble", "load", "ops", "warm_up"]

# Pickles name a class by its module, so they must name one that never moves.
for _public in (GBTreesClassifier, GBTreesRegressor, TreeEnsemble):
    _public.__module__ = __name__
