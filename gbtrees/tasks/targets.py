"""The four kinds of problem, and how each makes a target of an estimator's parameters and `y`.

A `Target` is a loss, together with how `y` is read for it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gbtrees.data.accepts import Accepts, check, check_class_count, one_of
from gbtrees.data.inputs.reading import end_to_end
from gbtrees.data.inputs.targets import (
    column_names,
    declared_order,
    has_columns,
    learn_labels,
    read_columns,
    read_labels,
    read_numbers,
    read_survival,
)
from gbtrees.data.slices import PerSlice, extremes_over, totals_over
from gbtrees.ops.arrays import Array
from gbtrees.tasks.kappa import KAPPA
from gbtrees.tasks.losses import LOSSES
from gbtrees.tasks.losses.base import Loss
from gbtrees.tasks.losses.custom import CUSTOM
from gbtrees.tasks.losses.ranking import MAX_GRADE
from gbtrees.tasks.losses.survival import EVENT, TIME
from gbtrees.tasks.task import Task

Values = Mapping[str, Any]  # an estimator's parameters, by name

_FEW_CLASSES = 100  # so few are quick to fit, whatever they are


@dataclass(frozen=True)
class Target:
    """One number for each row."""

    loss: Loss
    classes: Array | None = None
    names: Sequence[str] = ()  # of several columns
    learned_settings: dict[str, Any] = field(default_factory=dict)  # stored with the loss's own
    ranks: Array | None = None  # of the classes, if their order is needed

    def read(self, y: Any, n_rows: int, name: str) -> Array:
        """Return `y`, which errors call `name`, as numbers or class codes."""
        return read_numbers(y, n_rows, name)

    def task(self, n_logits: int) -> Task:
        """Return what a model that is trained for this target predicts."""
        roles = {"target": list(self.names)} if self.names else {}
        settings = {**self.loss.settings, **self.learned_settings}
        return Task(self.loss.name, self.loss.output, n_logits, self.classes, settings, roles)

    def as_given(self, y: Array) -> Any:
        """Return what `read` returned, in the form that the user's own code takes."""
        return y


class Columns(Target):
    """One or more numbers for each row."""

    def read(self, y: Any, n_rows: int, name: str) -> Array:
        return read_columns(y, n_rows, name, self.names)


class Times(Target):
    """A time for each row, and whether its event was seen."""

    def read(self, y: Any, n_rows: int, name: str) -> Array:
        return read_survival(y, n_rows, name)

    def as_given(self, y: Array) -> Any:
        records = np.empty(len(y), [("event", bool), ("time", np.float64)])
        records["event"] = y[:, EVENT]
        records["time"] = y[:, TIME]
        return records


@dataclass(frozen=True)
class Labels(Target):
    """One of the `classes` for each row."""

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
        settings = {"class_weight": factors.tolist()}
        return replace(self, learned_settings=settings, class_weights=factors)

    def weighted(self, y: Array, weights: Array | None) -> Array:
        """Return the rows' weights times those of their classes."""
        assert self.class_weights is not None
        return self.class_weights[y] * (1 if weights is None else weights)

    def as_given(self, y: Array) -> Any:
        return self.classes[y]


class RawTarget(NamedTuple):
    """The user's `y` in parts, with their numbers of rows."""

    parts: PerSlice[Any]
    sizes: PerSlice[int]
    map: Callable[..., PerSlice[Any]]  # as `PerSlice.map`, but its errors count rows over all parts

    @staticmethod
    def of(y: Any, n_rows: int) -> "RawTarget":
        """Return a `y` that is in one part."""
        return RawTarget(PerSlice.of(y), PerSlice.of(n_rows), PerSlice.map)

    def read(self, target: Target, name: str = "y") -> PerSlice[Array]:
        return self.map(self.parts, target.read, self.sizes, name)

    def names(self, previous: Task | None) -> Sequence[str]:
        """Return the names of several targets, which a fitted model has settled."""
        return self.parts.collect(column_names)[0] if previous is None else previous.target_names


class Problem:
    """One kind of problem, which one estimator solves."""

    name: ClassVar[str]
    estimator: ClassVar[str]  # the name of its class, which a model file stores
    target_class: ClassVar[type[Target]] = Target
    has_vector_leaves: ClassVar[bool] = True

    @property
    def losses(self) -> dict[str, type[Loss]]:
        return {loss.name: loss for loss in LOSSES if loss.problem == self.name}

    def make_loss(self, values: Values, previous: Task | None = None) -> Loss:
        """Return the loss that the parameters ask for, after checking them."""
        losses = self.losses
        asked = values["loss"]
        accepts = one_of(*(name for name in losses if name != CUSTOM))
        if CUSTOM in losses:
            if isinstance(asked, str) and asked == CUSTOM:
                raise ValueError("A model file holds no code. Set loss to your function again.")
            accepts |= Accepts(callable, "a function")
        check("loss", asked, accepts)
        return losses[CUSTOM if callable(asked) else asked].from_parameters(values)

    def allows(self, task: Task) -> bool:
        """Return whether a model of `task` can be one of this problem."""
        is_too_wide = task.n_logits > 1 and not self.has_vector_leaves
        return task.loss_class.problem == self.name and not is_too_wide

    def read_target(
        self, values: Values, y: RawTarget, previous: Task | None = None, classes: Any = None
    ) -> tuple[Target, PerSlice[Array]]:
        """Return how to read targets like `y`, and `y` so read.

        `previous` is the task of a model that goes on training, and `classes` are those that the
        user has listed.
        """
        names = y.names(previous) if self.has_vector_leaves else ()
        target = self.target_class(self.make_loss(values, previous), names=names)
        return target, y.read(target)


class Regression(Problem):
    """Predicting one or more quantities."""

    name = "regression"
    estimator = "GBTreesRegressor"
    target_class = Columns


class Survival(Problem):
    """Predicting the time until an event."""

    name = "survival"
    estimator = "GBTreesSurvival"
    target_class = Times
    has_vector_leaves = False


class Ranking(Problem):
    """Ordering the rows of each query. A gain of "auto" is settled by the first fit."""

    name = "ranking"
    estimator = "GBTreesRanker"
    has_vector_leaves = False

    def make_loss(self, values: Values, previous: Task | None = None) -> Loss:
        if previous is not None and _has_auto_gain(values):
            values = {**values, **previous.settings}
        return super().make_loss(values)

    def read_target(
        self, values: Values, y: RawTarget, previous: Task | None = None, classes: Any = None
    ) -> tuple[Target, PerSlice[Array]]:
        target, relevance = super().read_target(values, y, previous)
        if previous is None and _has_auto_gain(values) and extremes_over(relevance)[1] > MAX_GRADE:
            target = Target(self.make_loss({**values, "gain": "linear"}))
        return target, relevance


class Classification(Problem):
    """Predicting a class, or several labels."""

    name = "classification"
    estimator = "GBTreesClassifier"

    def read_target(
        self, values: Values, y: RawTarget, previous: Task | None = None, classes: Any = None
    ) -> tuple[Target, PerSlice[Array]]:
        loss = self.make_loss(values)
        if y.parts.collect(has_columns)[0] if previous is None else previous.is_multilabel:
            if values["class_weight"] is not None:
                raise ValueError(
                    "class_weight does not apply to a multilabel y. Use sample_weight."
                )
            if values["scoring"] == KAPPA:
                raise ValueError('scoring="kappa" takes one column of labels, but y has several.')
            target = Columns(loss.for_multilabel(), names=y.names(previous))
            flags = y.read(target)
            n_labels = flags.collect(target.loss.n_logits)[0]
            return replace(target, classes=np.arange(n_labels)), flags
        listed = classes
        classes = _known_classes(listed, previous)
        if classes is None:
            classes, codes = _learn_classes(y)
        else:
            codes = y.map(y.parts, read_labels, classes, y.sizes, "y")
        if len(classes) < 2:
            label = classes.tolist()[0]
            raise ValueError(f"y has only one class, {label!r}; a classifier needs 2.")
        check_class_count(len(classes))
        ranks = None
        if loss.needs_order or values["scoring"] == KAPPA:
            ranks = _read_ranks(classes, y, listed, previous)
            loss = self.make_loss({**values, "ranks": ranks.tolist()})
        return Labels(loss.for_classes(len(classes)), classes=classes, ranks=ranks), codes


def _has_auto_gain(values: Values) -> bool:
    return isinstance(values["gain"], str) and values["gain"] == "auto"


def _known_classes(listed: Any, previous: Task | None) -> Array | None:
    classes = None if listed is None else learn_labels(listed, len(listed))[0]
    if previous is None or previous.classes is None:
        return classes
    if classes is not None and not np.array_equal(classes, previous.classes):
        raise ValueError(
            f"classes={classes.tolist()} is not the same as on the first call, "
            f"{previous.classes.tolist()}."
        )
    return previous.classes


def _learn_classes(y: RawTarget) -> tuple[Array, PerSlice[Array]]:
    """Return the sorted classes of all the parts, and each row's place among them."""
    learned = y.map(y.parts, learn_labels, y.sizes)
    classes_by_part = learned.collect(lambda pair: pair[0])
    codes = learned.map(lambda pair: pair[1])
    classes = classes_by_part[0]
    if len(classes_by_part) > 1:
        ends = np.cumsum([*map(len, classes_by_part)])
        classes, places = learn_labels(end_to_end(classes_by_part), int(ends[-1]))
        places_by_part = codes.each(np.split(places, ends[:-1]))
        codes = codes.map(lambda part_codes, part_places: part_places[part_codes], places_by_part)
    # A quantity in whole numbers, or an id, could pass for classes and take hours to fit.
    n_rows = sum(y.sizes.collect(int))
    if len(classes) > max(_FEW_CLASSES, n_rows / 2):
        raise ValueError(
            f"y has {len(classes):,} classes in {n_rows:,} rows. With over {_FEW_CLASSES} classes, "
            "a classifier needs two rows for each on average. If y is a quantity, use "
            "GBTreesRegressor."
        )
    return classes, codes


def _read_ranks(classes: Array, y: RawTarget, listed: Any, previous: Task | None) -> Array:
    if previous is not None and previous.ranks is not None:
        return previous.ranks
    orders = y.parts.collect(declared_order, y.sizes)
    if listed is not None:
        orders.append(declared_order(listed, len(listed)))
    return rank_classes(classes, max(filter(None, orders), key=len, default=None))


def rank_classes(classes: Array, order: Sequence[Any] | None) -> Array:
    """Return each class's place in the `order` of a category, or else in that of the numbers."""
    if order is not None:
        places = read_labels(classes, np.array(order, object), len(classes), "y")
        return places.argsort().argsort()
    if any(isinstance(label, str) for label in classes):
        raise ValueError(
            f'loss="ordinal" and scoring="kappa" need the order of the classes, but y holds text, '
            f"such as {str(classes[0])!r}. Make it numbers, or an ordered category: "
            "pandas.Categorical(y, categories=[lowest, ..., highest], ordered=True). The command "
            "takes --class-order."
        )
    return np.arange(len(classes))


def _balancing(codes: PerSlice[Array], weights: PerSlice[Array] | None, n_classes: int) -> Array:
    """A class with no rows yet counts as the rarest."""
    totals = totals_over(codes, weights, n_classes)
    return totals.sum() / np.count_nonzero(totals) / totals.clip(totals[totals > 0].min())


def _listed_weights(choice: Any, classes: Array) -> Array:
    if isinstance(choice, list | tuple) and len(choice) == len(classes):
        choice = dict(zip(classes, choice, strict=True))
    if not isinstance(choice, Mapping):
        raise ValueError(
            f"class_weight must be a dict, a list of {len(classes)} weights, 'balanced' or None; "
            f"found {choice!r}."
        )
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
