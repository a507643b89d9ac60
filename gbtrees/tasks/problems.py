"""The four kinds of problem: the losses of each, and how its parameters and `y` make a target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gbtrees.data.accepts import (
    FRACTION,
    PENALTY,
    POSITIVE,
    Accepts,
    check,
    integer,
    is_listing,
    number,
    one_of,
)
from gbtrees.data.inputs.merging import end_to_end
from gbtrees.data.inputs.targets import column_names, has_columns, learn_labels, read_labels
from gbtrees.data.slices import PerSlice, extremes_over
from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.base import Loss
from gbtrees.tasks.losses.classification import LogLoss, MultilabelLogLoss, ShareLogLoss
from gbtrees.tasks.losses.custom import CUSTOM, Custom
from gbtrees.tasks.losses.ranking import MAX_GRADE, LambdaMart
from gbtrees.tasks.losses.regression import (
    AbsoluteError,
    Huber,
    LogError,
    PercentageError,
    Quantile,
    SquaredError,
)
from gbtrees.tasks.losses.survival import AcceleratedFailureTime, Cox
from gbtrees.tasks.losses.tweedie import Tweedie
from gbtrees.tasks.targets import Columns, Labels, Target, Times, check_classes, check_labels_repeat
from gbtrees.tasks.task import Task

Values = Mapping[str, Any]  # an estimator's parameters, by name

_WITHOUT_SETTINGS: dict[str, Callable[[], Loss]] = {
    loss.name: loss
    for loss in (SquaredError, AbsoluteError, LogError, PercentageError, ShareLogLoss)
}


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


class Problem(ABC):
    """One kind of problem, which one estimator solves."""

    name: ClassVar[str]
    estimator: ClassVar[str]  # the name of its class, which a model file stores
    losses: ClassVar[dict[str, tuple[str, ...]]]  # and the outputs that each may have
    has_vector_leaves: ClassVar[bool] = True
    needs_groups: ClassVar[bool] = False

    def loss_name(self, loss: Any) -> str:
        """Return the name of the parameter `loss`, after checking it."""
        if isinstance(loss, str) and loss == CUSTOM in self.losses:
            raise ValueError("A model file holds no code. Set loss to your function again.")
        accepts = one_of(*(name for name in self.losses if name != CUSTOM))
        accepts = accepts | Accepts(callable, "a function") if CUSTOM in self.losses else accepts
        return CUSTOM if callable(check("loss", loss, accepts)) else str(loss)

    def allows(self, task: Task) -> bool:
        """Return whether a model of `task` can be one of this problem."""
        is_too_wide = task.n_logits > 1 and not self.has_vector_leaves
        return not is_too_wide and task.output in self.losses[task.loss]

    @abstractmethod
    def read_target(
        self, values: Values, y: RawTarget, previous: Task | None = None, classes: Any = None
    ) -> tuple[Target, PerSlice[Array]]:
        """Return how to read targets like `y`, and `y` so read.

        `previous` is the task of a model that goes on training, and `classes` are those that the
        user has listed.
        """


class Regression(Problem):
    name, estimator = "regression", "GBTreesRegressor"
    losses: ClassVar[dict[str, tuple[str, ...]]] = {
        **dict.fromkeys(("squared_error", "absolute_error", "huber", CUSTOM), ("identity",)),
        "quantile": ("identity", "sorted"),
        **dict.fromkeys(("poisson", "gamma", "tweedie", "mape"), ("exp",)),
        "rmsle": ("expm1",),
        "log_loss": ("share",),
    }

    def read_target(
        self, values: Values, y: RawTarget, previous: Task | None = None, classes: Any = None
    ) -> tuple[Target, PerSlice[Array]]:
        target = replace(self._target(values), names=y.names(previous))
        return target, y.read(target)

    def _target(self, values: Values) -> Target:
        if (name := self.loss_name(values["loss"])) == CUSTOM:
            return Columns(Custom(values["loss"], SquaredError()))
        if name == "quantile":
            quantile = _read_quantiles(values["quantile"])
            return Columns(Quantile(quantile), {"quantile": quantile})
        if name == "huber":
            delta = check("huber_delta", values["huber_delta"], POSITIVE | one_of("auto"))
            return Columns(Huber(None if delta == "auto" else delta), {"huber_delta": delta})
        if name == "tweedie":
            accepts = number(lambda x: 1 <= x <= 2, "from 1 to 2")
            power = check("tweedie_power", values["tweedie_power"], accepts)
            return Columns(Tweedie(name, power), {"tweedie_power": power})
        if name in ("poisson", "gamma"):
            return Columns(Tweedie(name, 1 if name == "poisson" else 2))
        return Columns(_WITHOUT_SETTINGS[name]())


class Classification(Problem):
    name, estimator = "classification", "GBTreesClassifier"
    losses: ClassVar[dict[str, tuple[str, ...]]] = dict.fromkeys(
        ("log_loss", CUSTOM), ("sigmoid", "softmax")
    )

    def read_target(
        self, values: Values, y: RawTarget, previous: Task | None = None, classes: Any = None
    ) -> tuple[Target, PerSlice[Array]]:
        is_custom = self.loss_name(values["loss"]) == CUSTOM

        def chosen(loss: Loss) -> Loss:
            return Custom(values["loss"], loss) if is_custom else loss

        if y.parts.collect(has_columns)[0] if previous is None else previous.is_multilabel:
            if values["class_weight"] is not None:
                raise ValueError(
                    "class_weight does not apply to a multilabel y. Use sample_weight."
                )
            target = Columns(chosen(loss := MultilabelLogLoss()), names=y.names(previous))
            flags = y.read(target)
            y.map(flags, loss.check, "y")
            return replace(target, classes=np.arange(flags.collect(loss.n_logits)[0])), flags
        if (classes := _known_classes(classes, previous)) is None:
            classes, codes = _learn_classes(y)
        else:
            codes = y.map(y.parts, read_labels, classes, y.sizes, "y")
        check_classes(classes)
        return Labels(chosen(LogLoss(len(classes))), classes=classes), codes


class Ranking(Problem):
    name, estimator = "ranking", "GBTreesRanker"
    losses: ClassVar[dict[str, tuple[str, ...]]] = {"lambdamart": ("identity",)}
    has_vector_leaves, needs_groups = False, True

    def loss(self, values: Values, previous: Task | None) -> LambdaMart:
        """Return the loss. Where `gain` is "auto", a fitted model keeps the one that it has."""
        self.loss_name(values["loss"])
        if is_listing(gain := values["gain"]):
            gain = [float(check("Each gain", value, PENALTY)) for value in gain]
        elif check("gain", gain, one_of("auto", "exponential", "linear")) == "auto":
            gain = (previous or Task()).settings.get("gain", "exponential")
        return LambdaMart(check("ndcg_at", values["ndcg_at"], integer(1) | one_of(None)), gain)

    def read_target(
        self, values: Values, y: RawTarget, previous: Task | None = None, classes: Any = None
    ) -> tuple[Target, PerSlice[Array]]:
        loss = self.loss(values, previous)
        relevance = y.read(Target(loss))
        is_open = previous is None and isinstance(values["gain"], str) and values["gain"] == "auto"
        if is_open and extremes_over(relevance)[1] > MAX_GRADE:
            loss = LambdaMart(loss.cutoff, "linear")
        return Target(loss, {} if loss.gain == "exponential" else {"gain": loss.gain}), relevance


class Survival(Problem):
    name, estimator = "survival", "GBTreesSurvival"
    losses: ClassVar[dict[str, tuple[str, ...]]] = {"cox": ("identity",), "aft": ("exp",)}
    has_vector_leaves = False

    def read_target(
        self, values: Values, y: RawTarget, previous: Task | None = None, classes: Any = None
    ) -> tuple[Target, PerSlice[Array]]:
        is_cox = self.loss_name(values["loss"]) == "cox"
        target = Times(Cox() if is_cox else AcceleratedFailureTime())
        return target, y.read(target)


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
    own, codes = learned.collect(lambda pair: pair[0]), learned.map(lambda pair: pair[1])
    classes = own[0]
    if len(own) > 1:
        classes, places = learn_labels(end_to_end(own), sum(map(len, own)))
        moves = codes.each(np.split(places, np.cumsum([*map(len, own)])[:-1]))
        codes = codes.map(lambda old, move: move[old], moves)
    check_labels_repeat(classes, sum(y.sizes.collect(int)))
    return classes, codes


def _read_quantiles(given: Any) -> float | list[float]:
    if not is_listing(given):
        return check("quantile", given, FRACTION)
    quantiles = [check("Each quantile", value, FRACTION) for value in given]
    if not quantiles or quantiles != sorted(set(quantiles)):
        raise ValueError(f"quantile must list one or more, each above the last; found {given!r}.")
    return quantiles
