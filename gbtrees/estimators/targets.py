"""How each kind of estimator reads its target, in fit and for validation."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Protocol

import numpy as np

from gbtrees.data.table import Table
from gbtrees.data.targets import read_labels, read_numbers
from gbtrees.losses.base import Loss
from gbtrees.losses.classification import LogLoss
from gbtrees.losses.regression import SquaredError
from gbtrees.ops.buckets import Array
from gbtrees.training.dataset import Dataset

MAX_CLASSES = 10_000


class Target(Protocol):
    loss: Loss
    classes: Array | None

    def dataset(self, table: Table, y: Any, weights: Array | None, name: str) -> Dataset:
        """Rows with the target `y`, which errors call `name`."""


class Numbers:
    loss: Loss = SquaredError()
    classes: Array | None = None

    def dataset(self, table: Table, y: Any, weights: Array | None, name: str) -> Dataset:
        return Dataset(table, read_numbers(y, table.n_rows, name), weights)


class Labels:
    """Classes and their weights, from the training rows' `codes` and `weights`."""

    def __init__(
        self, classes: Array, codes: Array, weights: Array | None, class_weight: Any
    ) -> None:
        if len(classes) < 2:
            raise ValueError(
                f"y has only one class, {classes.tolist()[0]!r}; a classifier needs 2."
            )
        if len(classes) > MAX_CLASSES:
            raise ValueError(
                f"y has {len(classes)} classes, more than the limit of {MAX_CLASSES}. If it is a "
                "quantity, use GBTreesRegressor."
            )
        self.loss: Loss = LogLoss(len(classes))
        self.classes: Array | None = classes
        self._classes = classes
        self._class_weights = _class_weights(class_weight, classes, codes, weights)

    def dataset(self, table: Table, y: Any, weights: Array | None, name: str) -> Dataset:
        return self.weighted(table, read_labels(y, self._classes, table.n_rows, name), weights)

    def weighted(self, table: Table, codes: Array, weights: Array | None) -> Dataset:
        if self._class_weights is not None:
            weights = self._class_weights[codes] * (1 if weights is None else weights)
            if not weights.any():
                raise ValueError("class_weight leaves every row with a weight of zero.")
        return Dataset(table, codes, weights)


def _class_weights(
    choice: Any, classes: Array, codes: Array, weights: Array | None
) -> Array | None:
    if choice is None:
        return None
    if isinstance(choice, str) and choice == "balanced":
        totals = np.bincount(
            codes, None if weights is None else weights / weights.max(), len(classes)
        )
        return totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, np.inf)
    if not isinstance(choice, Mapping):
        raise ValueError(f"class_weight must be a dict, 'balanced' or None; found {choice!r}.")
    for label, weight in choice.items():
        if not (isinstance(weight, Real) and 0 <= float(weight) < np.inf):
            raise ValueError(
                f"class_weight[{label!r}] must be a finite number >= 0, not {weight!r}."
            )
    unweighted = [label for label in classes if label not in choice]
    # A fold may lack a class, so a stray key is a mistake only if some class also has no weight.
    if unweighted and len(classes) - len(unweighted) < len(choice):
        stray = [label for label in choice if label not in set(classes)]
        raise ValueError(f"class_weight names {stray}, but the classes are {classes.tolist()}.")
    return np.array([choice.get(label, 1.0) for label in classes], np.float64)
