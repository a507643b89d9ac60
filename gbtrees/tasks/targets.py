"""Targets: a loss, together with how `y` is read for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from gbtrees.data.inputs.targets import read_columns, read_labels, read_numbers, read_survival
from gbtrees.data.limits import check_class_count
from gbtrees.data.slices import PerSlice, totals_over
from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.base import Loss
from gbtrees.tasks.losses.survival import EVENT, TIME
from gbtrees.tasks.task import Task

_FEW_CLASSES = 100  # so few are quick to fit, whatever they are


@dataclass(frozen=True)
class Target:
    """One number for each row."""

    loss: Loss
    settings: dict[str, Any] = field(default_factory=dict)  # the parameters that shape the loss
    classes: Array | None = None
    names: Sequence[str] = ()  # of several columns

    def read(self, y: Any, n_rows: int, name: str) -> Array:
        """Return `y`, which errors call `name`, as numbers or class codes."""
        return read_numbers(y, n_rows, name)

    def task(self, n_logits: int) -> Task:
        """Return what a model that is trained for this target predicts."""
        roles = {"target": list(self.names)} if self.names else {}
        return Task(self.loss.name, self.loss.output, n_logits, self.classes, self.settings, roles)

    def as_given(self, y: Array) -> Any:
        """Return what `read` returned, in the form that the user's own code takes."""
        return y


class Columns(Target):
    """One or more numbers for each row."""

    def read(self, y: Any, n_rows: int, name: str) -> Array:
        return read_columns(y, n_rows, name, self.names)


def mean_over_targets(
    metric: Callable[..., Any], y: Array, predictions: Array, weights: Array | None
) -> float:
    """Return a scikit-learn metric, taking each target on the rows that have it."""
    if y.shape != predictions.shape or not np.isnan(y).any():
        return float(metric(y, predictions, sample_weight=weights))
    scores = [
        metric(own[rows], found[rows], sample_weight=None if weights is None else weights[rows])
        for own, found, rows in zip(y.T, predictions.T, ~np.isnan(y.T), strict=True)
        if rows.any()
    ]
    return float(np.mean(scores))


class Times(Target):
    def read(self, y: Any, n_rows: int, name: str) -> Array:
        return read_survival(y, n_rows, name)

    def as_given(self, y: Array) -> Any:
        records = np.empty(len(y), [("event", bool), ("time", np.float64)])
        records["event"], records["time"] = y[:, EVENT], y[:, TIME]
        return records


@dataclass(frozen=True)
class Labels(Target):
    classes: Array = field(kw_only=True)
    class_weights: Array | None = field(kw_only=True, default=None)

    def read(self, y: Any, n_rows: int, name: str) -> Array:
        return read_labels(y, self.classes, n_rows, name)

    def with_class_weights(
        self, choice: Any, codes: PerSlice[Array], weights: PerSlice[Array] | None, kept: Any
    ) -> "Labels":
        """`kept` is the setting of a model that goes on training: a batch is too few to balance."""
        if not (isinstance(choice, str) and choice == "balanced"):
            factors = None if choice is None else _listed_weights(choice, self.classes)
            return replace(self, class_weights=factors)
        factors = _balancing(codes, weights, len(self.classes)) if kept is None else np.array(kept)
        return replace(self, settings={"class_weight": factors.tolist()}, class_weights=factors)

    def weighted(self, y: Array, weights: Array | None) -> Array:
        """Return the rows' weights times those of their classes."""
        assert self.class_weights is not None
        return self.class_weights[y] * (1 if weights is None else weights)

    def as_given(self, y: Array) -> Any:
        return self.classes[y]


def check_classes(classes: Array) -> None:
    if len(classes) < 2:
        raise ValueError(f"y has only one class, {classes.tolist()[0]!r}; a classifier needs 2.")
    check_class_count(len(classes))


def check_labels_repeat(classes: Array, n_rows: int) -> None:
    """A quantity in whole numbers, or an id, could pass for classes and take hours to fit."""
    n_classes = len(classes)
    if n_classes > max(_FEW_CLASSES, n_rows / 2):
        raise ValueError(
            f"y has {n_classes:,} classes in {n_rows:,} rows. With over {_FEW_CLASSES} classes, a "
            "classifier needs two rows for each on average. If y is a quantity, use "
            "GBTreesRegressor."
        )


def _balancing(codes: PerSlice[Array], weights: PerSlice[Array] | None, n_classes: int) -> Array:
    """A class with no rows yet counts as the rarest."""
    totals = totals_over(codes, weights, n_classes)
    return totals.sum() / np.count_nonzero(totals) / totals.clip(totals[totals > 0].min())


def _listed_weights(choice: Any, classes: Array) -> Array:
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
