"""Outputs: how a model's raw predictions become those that users see, and what they mean.

A raw prediction is ``[n_rows, n_logits]``. A loss names its output, and a model file stores that
output's `name`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gbtrees.data.accepts import FRACTION, check
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.ops.arrays import Array, Array2
from gbtrees.ops.runtime.kernels import kernel
from gbtrees.tasks.distribution import Distribution

PROBABILITY = "probability"


@dataclass(frozen=True)
class Output(ABC):
    """A link, and the meaning of what it gives. It has no state, so two of a class are equal."""

    name: ClassVar[str]
    raw_name: ClassVar[str] = "prediction"  # before the link, in whose units SHAP values are
    predicted_name: ClassVar[str] = "prediction"
    estimates_y: ClassVar[bool] = True  # a row's prediction can be compared with its target
    is_probability: ClassVar[bool] = False  # of a class, or a share: it lies from 0 to 1
    has_classes: ClassVar[bool] = False
    picks_one_class: ClassVar[bool] = False  # the logits compete, one for each class
    is_logarithmic: ClassVar[bool] = False  # errors grow with the prediction
    takes_exposure: ClassVar[bool] = False  # an offset of log(k) multiplies the prediction by k
    sorts_logits: ClassVar[bool] = False  # they are rising quantiles of one target
    parameter_names: ClassVar[tuple[str, ...]] = ()  # if each logit is one of a distribution's

    @property
    def has_link(self) -> bool:
        return self.raw_name != self.predicted_name

    @abstractmethod
    def inverse_link(self, raw: Array) -> Array:
        """Return a column for each target, quantile or class."""

    def express(self, ops: Expressions, raw: Expression, n_logits: int) -> Expression:
        """Return `inverse_link` for an exporter."""
        raise ValueError(f"The output {self.name!r} has no formula that can be exported.")

    def predictions(self, raw: Array, classes: Any) -> Array:
        """Return what `predict` gives: numbers, or the most probable of the `classes`."""
        return squeezed(self.inverse_link(raw))

    def centres(self, raw: Array) -> Array:
        """Return a column for each target or class, around which intervals and sets are built."""
        return self.inverse_link(raw)

    def n_targets(self, n_logits: int) -> int:
        """Return how many columns of a numeric `y`, or of an offset, the logits stand for."""
        return n_logits

    def distribution(self, raw: Array) -> Distribution:
        """Return that of each row's target. An output with `parameter_names` defines this."""
        raise NotImplementedError

    def main_logit(self, n_logits: int) -> int:
        """Return the logit that stands for them all, where only one can be used."""
        return n_logits // 2

    def offset_shares(self) -> Array | None:
        """Return how much of one offset each logit takes, unless all take the whole."""
        return None

    def fits(self, n_logits: int, n_classes: int, settings: Mapping[str, Any]) -> bool:
        """Return whether a model can have these logits, classes (or 0) and settings of its loss."""
        return n_classes == 0


class Identity(Output):
    """The raw prediction itself."""

    name = "identity"

    def inverse_link(self, raw: Array) -> Array:
        return raw

    def express(self, ops: Expressions, raw: Expression, n_logits: int) -> Expression:
        return raw


class Exp(Output):
    """A log link."""

    name = "exp"
    raw_name = "log prediction"
    is_logarithmic = True
    takes_exposure = True

    def inverse_link(self, raw: Array) -> Array:
        with np.errstate(under="ignore"):
            return np.exp(raw)

    def express(self, ops: Expressions, raw: Expression, n_logits: int) -> Expression:
        return raw.exp()


class Expm1(Output):
    """A log link for targets that may be 0. It never predicts less."""

    name = "expm1"
    raw_name = "log(1 + prediction)"
    is_logarithmic = True

    def inverse_link(self, raw: Array) -> Array:
        return np.expm1(raw.clip(0))

    def express(self, ops: Expressions, raw: Expression, n_logits: int) -> Expression:
        return raw.maximum(0).exp() - 1


class SortedQuantiles(Output):
    """Several quantiles of one target. Sorting them never raises their summed loss."""

    name = "sorted"
    sorts_logits = True

    def inverse_link(self, raw: Array) -> Array:
        return np.sort(raw, axis=1)

    def express(self, ops: Expressions, raw: Expression, n_logits: int) -> Expression:
        return raw.sort(n_logits)

    def predictions(self, raw: Array, classes: Any) -> Array:
        return self.inverse_link(raw)  # a list of one quantile still gives a column

    def centres(self, raw: Array) -> Array:
        return np.median(raw, axis=1, keepdims=True)

    def n_targets(self, n_logits: int) -> int:
        return 1

    def fits(self, n_logits: int, n_classes: int, settings: Mapping[str, Any]) -> bool:
        quantiles = [check("a quantile", value, FRACTION) for value in settings["quantile"]]
        return n_classes == 0 and len(quantiles) == n_logits


class Share(Output):
    """A logit link for targets from 0 to 1."""

    name = "share"
    raw_name = "log-odds"
    is_probability = True

    def inverse_link(self, raw: Array) -> Array:
        return _sigmoid(raw)

    def express(self, ops: Expressions, raw: Expression, n_logits: int) -> Expression:
        return _express_sigmoid(raw)


class Sigmoid(Output):
    """One logit for two classes, or a logit for each of several labels."""

    name = "sigmoid"
    raw_name = "log-odds"
    predicted_name = PROBABILITY
    is_probability = True
    has_classes = True

    def inverse_link(self, raw: Array) -> Array:
        return _sigmoid(raw) if raw.shape[1] > 1 else _both_classes(raw)

    def express(self, ops: Expressions, raw: Expression, n_logits: int) -> Expression:
        return _express_sigmoid(raw) if n_logits > 1 else ops.concatenate([raw * 0, raw]).softmax()

    def predictions(self, raw: Array, classes: Any) -> Array:
        is_likely = (raw > 0).astype(np.int64)
        return is_likely if raw.shape[1] > 1 else classes[is_likely[:, 0]]

    def fits(self, n_logits: int, n_classes: int, settings: Mapping[str, Any]) -> bool:
        return n_classes == max(n_logits, 2)


class Softmax(Output):
    """A logit for each of three or more classes."""

    name = "softmax"
    raw_name = "logit"
    predicted_name = PROBABILITY
    is_probability = True
    has_classes = True
    picks_one_class = True

    def inverse_link(self, raw: Array) -> Array:
        with np.errstate(under="ignore"):
            odds = np.exp(raw - raw.max(axis=1, keepdims=True))
            odds /= odds.sum(axis=1, keepdims=True)
        return odds

    def express(self, ops: Expressions, raw: Expression, n_logits: int) -> Expression:
        return raw.softmax()

    def predictions(self, raw: Array, classes: Any) -> Array:
        return classes[raw.argmax(axis=1)]

    def fits(self, n_logits: int, n_classes: int, settings: Mapping[str, Any]) -> bool:
        return n_classes == n_logits > 2


def squeezed(columns: Array) -> Array:
    """Return a single column as a vector, and several as they are."""
    return columns if columns.shape[1] > 1 else columns[:, 0]


@kernel
def _two_probabilities(raw: Array2[np.float64], both: Array2[np.float64]) -> None:
    for row in range(len(raw)):
        odds = np.exp(-abs(raw[row, 0]))
        likelier = np.uintp(raw[row, 0] > 0)
        both[row, likelier] = larger = 1 / (1 + odds)
        both[row, likelier ^ np.uintp(1)] = odds * larger


def _express_sigmoid(raw: Expression) -> Expression:
    """Runtimes approximate their own operator, and small probabilities would lose their digits."""
    return 1 / ((-raw).exp() + 1)


def _both_classes(raw: Array) -> Array:
    both = np.empty((len(raw), 2))
    _two_probabilities(np.ascontiguousarray(raw, np.float64), both)
    return both


def _sigmoid(raw: Array) -> Array:
    return np.ascontiguousarray(_both_classes(raw.reshape(-1, 1))[:, 1]).reshape(raw.shape)
