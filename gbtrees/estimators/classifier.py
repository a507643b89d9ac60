"""Gradient-boosted trees for classes."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

import numpy as np
from sklearn.base import ClassifierMixin

from gbtrees.data.table import Table
from gbtrees.data.targets import learn_labels, read_labels
from gbtrees.estimators.base import GBTrees
from gbtrees.estimators.intervals import Sets
from gbtrees.estimators.parameters import DESCRIPTION, estimator
from gbtrees.estimators.state import Fitted
from gbtrees.estimators.targets import Labels, Target
from gbtrees.losses.classification import probabilities
from gbtrees.ops.buckets import Array
from gbtrees.training.dataset import Dataset


@estimator
class GBTreesClassifier(Sets, ClassifierMixin, GBTrees):
    __doc__ = f"""Gradient-boosted trees for two or more classes, with labels of any type.

    With more than two classes, each leaf holds a logit for every class.

    Parameters
    ----------
    loss : {{"log_loss"}}, default="log_loss"
    class_weight : dict, "balanced" or None, default=None
        A factor on the weight of each class's rows, held-out ones too.{DESCRIPTION}"""

    _KIND: ClassVar[str] = "GBTreesClassifier"
    _LOSSES: ClassVar[tuple[str, ...]] = ("log_loss",)

    loss: str = "log_loss"
    class_weight: Mapping[Any, float] | Literal["balanced"] | None = None

    @property
    def classes_(self) -> Array:
        """The labels, sorted."""
        return _classes(self._fitted)

    def predict(self, X: Any) -> Array:
        """The most probable label of each row of `X`, which may be a dict or a list of dicts."""
        fitted = self._fitted
        return _labels(self._raw(X, fitted), fitted)

    def predict_proba(self, X: Any) -> Array:
        """The probability of each of `classes_`, with shape (n_rows, n_classes)."""
        return probabilities(self._raw(X, self._fitted))

    def decision_function(self, X: Any) -> Array:
        """The logits: of shape (n_rows,) for two classes, else (n_rows, n_classes)."""
        return _decisions(self._raw(X, self._fitted))

    def staged_predict(self, X: Any) -> Iterator[Array]:
        """`predict` after each round."""
        fitted = self._fitted
        return (_labels(raw, fitted) for raw in self._staged_raw(X, fitted))

    def staged_predict_proba(self, X: Any) -> Iterator[Array]:
        """`predict_proba` after each round."""
        return map(probabilities, self._staged_raw(X, self._fitted))

    def staged_decision_function(self, X: Any) -> Iterator[Array]:
        """`decision_function` after each round."""
        return map(_decisions, self._staged_raw(X, self._fitted))

    def _read_target(
        self, table: Table, y: Any, weights: Array | None, previous: Fitted | None
    ) -> tuple[Dataset, Target]:
        if previous is None:
            classes, codes = learn_labels(y, table.n_rows)
        else:
            classes = _classes(previous)
            codes = read_labels(y, classes, table.n_rows, "y")
        labels = Labels(classes, codes, weights, self.class_weight)
        return labels.weighted(table, codes, weights), labels


def _classes(fitted: Fitted) -> Array:
    assert fitted.classes is not None
    return fitted.classes


def _labels(raw: Array, fitted: Fitted) -> Array:
    return _classes(fitted)[
        raw.argmax(axis=1) if raw.shape[1] > 1 else (raw[:, 0] > 0).astype(np.intp)
    ]


def _decisions(raw: Array) -> Array:
    return raw if raw.shape[1] > 1 else raw[:, 0]
