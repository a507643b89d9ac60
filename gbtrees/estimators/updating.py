"""The methods that change a fitted model: `partial_fit` and `compress`."""

import copy
import os
import threading
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from sklearn.base import is_classifier

from gbtrees.backends.cluster.partitions import computed
from gbtrees.data.accepts import FRACTION, PENALTY, check, integer
from gbtrees.data.relevelling import features_with_levels, opened, unseen_levels, with_levels
from gbtrees.estimators.arguments import Given
from gbtrees.estimators.callbacks import with_callbacks
from gbtrees.estimators.cores import count_threads
from gbtrees.estimators.fitting import fit_estimator, read_rows
from gbtrees.estimators.foreign_names import naming_ours
from gbtrees.estimators.placement import run_update
from gbtrees.estimators.state import Fitted
from gbtrees.estimators.targets import Target
from gbtrees.training.admission import admit
from gbtrees.training.compression import compress
from gbtrees.training.dataset import Dataset
from gbtrees.training.new_levels import add_level_stumps
from gbtrees.training.online import update

# Two threads that update one estimator take turns, so that neither's rows are lost.
_LOCKS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_LOCKS.clear)


class Updating:
    @naming_ours
    @with_callbacks
    def partial_fit(
        self: Any,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        offset: Any = None,
        n_new_trees: int = 0,
        pace: float = 1.0,
    ) -> Any:
        """Learn from new rows, with none of the old. An unfitted estimator is fitted.

        The leaves take Adagrad steps from their stored accumulators, and new category levels are
        learned. The model changes in one step, or not at all.

        Parameters
        ----------
        X, y, sample_weight, groups, offset : as for `fit`
        classes : array-like, optional
            Every label of a classifier, if its first rows may lack some.
        n_new_trees : int, default=0
            Trees to grow on these rows afterwards, for a pattern that no old tree can express.
        pace : float, default=1.0
            A factor on the size of the steps. More follows a drift sooner, but is noisier.
        """
        n_new_trees = check("n_new_trees", n_new_trees, integer(0))
        if classes is not None and not is_classifier(self):
            raise ValueError("classes is only for a classifier. Pass sample_weight by name.")
        pace, given = check("pace", pace, PENALTY), Given(X, y, sample_weight, groups, offset)
        with _LOCKS.setdefault(self, threading.RLock()):
            if not self.__sklearn_is_fitted__():
                fit_estimator(self, given, Given(None, None, suffix="_val"), classes)
                return self
            old, given = self._fitted, Given(*computed(*given))
            fitted, data, target = _read_with_new_levels(self, given, old, classes)
            model = add_level_stumps(fitted.fit.model, old.fit.model.features.schema, data)
            start, how = replace(fitted.fit, model=model), (count_threads(self.n_jobs), pace)
            record = run_update(
                self, lambda backend: update(start, data, target.loss, backend, *how, n_new_trees)
            )
            self._fitted_state = fitted._replace(fit=record)
        return self

    def compress(
        self: Any,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        offset: Any = None,
        size: float = 0.5,
    ) -> Any:
        """Shrink the model in place, keeping its predictions on rows like these as well as it can.

        Parameters
        ----------
        X, y, sample_weight, groups, offset : as for `fit`
            The training rows will do. The more there are, the less is lost.
        size : float, default=0.5
            The share of the nodes to keep, at most.
        """
        size, given = check("size", size, FRACTION), Given(X, y, sample_weight, groups, offset)
        with _LOCKS.setdefault(self, threading.RLock()):
            fitted = self._fitted
            data, target, _ = read_rows(self, given, fitted)
            record = compress(fitted.fit, data, target.loss, size, count_threads(self.n_jobs))
            self._fitted_state = fitted._replace(fit=record)
        return self


def _read_with_new_levels(
    estimator: Any, given: Given, fitted: Fitted, classes: Any
) -> tuple[Fitted, Dataset, Target]:
    """Return the state with the new levels that it admits, and the rows to train it on."""
    reader, model = copy.copy(estimator), fitted.fit.model
    reader.on_unseen = "ignore"
    schema = model.features.schema
    data, target, _ = read_rows(reader, given, fitted, classes, opened(schema))
    X, keep = estimator._with_groups(given).X, None if data.weights is None else data.weights > 0
    if not (new_levels := unseen_levels(X, data.table, keep)):
        return fitted, data.recoded(schema), target
    table = reader._read_as(X, with_levels(data.table.schema, new_levels))
    admitted, data, waiting = admit(replace(data, table=table), new_levels, fitted.waiting)
    features = features_with_levels(model.features, admitted)
    record = replace(fitted.fit, model=model.with_features(features))
    return fitted._replace(fit=record, waiting=waiting), data.recoded(features.schema), target
