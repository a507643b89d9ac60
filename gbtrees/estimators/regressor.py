"""Gradient-boosted trees for a quantity."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import d2_pinball_score, r2_score
from sklearn.utils import Tags

from gbtrees.backends.cluster.partitions import computed
from gbtrees.data.accepts import FRACTION, POSITIVE, check, is_listing, number, one_of
from gbtrees.data.targets import read_columns, read_weights
from gbtrees.estimators.arguments import Given
from gbtrees.estimators.intervals import Intervals
from gbtrees.estimators.numeric import PredictsNumbers
from gbtrees.estimators.parameters import DESCRIPTION, Auto, estimator
from gbtrees.estimators.state import Fitted
from gbtrees.estimators.targets import Columns, Target, mean_over_targets, names_of
from gbtrees.losses.base import Loss
from gbtrees.losses.classification import ShareLogLoss
from gbtrees.losses.custom import CUSTOM, Custom
from gbtrees.losses.regression import (
    AbsoluteError,
    Huber,
    LogError,
    PercentageError,
    Quantile,
    SquaredError,
)
from gbtrees.losses.tweedie import Tweedie
from gbtrees.ops.buckets import Array
from gbtrees.training.parameters import AUTO

_WITHOUT_SETTINGS: dict[str, Callable[[], Loss]] = {
    loss.name: loss
    for loss in (SquaredError, AbsoluteError, LogError, PercentageError, ShareLogLoss)
}


@estimator
class GBTreesRegressor(Intervals, RegressorMixin, PredictsNumbers):
    __doc__ = f"""Gradient-boosted trees for a numeric target of any scale, or for several at once.

    Parameters
    ----------
    loss : str or callable, default="squared_error"
        "squared_error", "absolute_error", "huber" or "quantile"; "poisson", "gamma" or "tweedie",
        which have a log link; "rmsle" or "mape" for relative errors; "log_loss" for shares and soft
        labels from 0 to 1; or a function from ``(y, predictions)`` to gradients and Hessians.
    quantile : float or rising list of floats, default=0.5
        For "quantile". A list gives a column of predictions for each, and they never cross.
    huber_delta : float, default="auto"
        For "huber": the error at which it turns linear. "auto" is the median distance of the target
        from its median.
    tweedie_power : float, default=1.5
        For "tweedie": from 1 (Poisson) to 2 (gamma).{DESCRIPTION}"""

    _KIND: ClassVar[str] = "GBTreesRegressor"
    _LOSSES: ClassVar[dict[str, tuple[str, ...]]] = {
        **dict.fromkeys(("squared_error", "absolute_error", "huber", CUSTOM), ("identity",)),
        "quantile": ("identity", "sorted"),
        **dict.fromkeys(("poisson", "gamma", "tweedie", "mape"), ("exp",)),
        "rmsle": ("expm1",),
        "log_loss": ("share",),
    }

    loss: str | Callable[[Array, Array], Any] = "squared_error"
    quantile: float | Sequence[float] = 0.5
    huber_delta: float | Auto = "auto"
    tweedie_power: float = 1.5

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """R²; for several quantiles, the mean share of their pinball loss that is explained."""
        self._check_scored(Given(X, y, sample_weight, offset=offset))
        predictions, y, sample_weight = computed(self.predict(X, offset=offset), y, sample_weight)
        y = read_columns(y, len(predictions), "y", self._fitted.target_names)
        sample_weight = read_weights(sample_weight, len(y))
        if self._fitted.output != "sorted":
            return mean_over_targets(r2_score, y, predictions, sample_weight)
        columns = zip(predictions.T, self._fitted.settings["quantile"], strict=True)
        shares = [d2_pinball_score(y, p, sample_weight=sample_weight, alpha=q) for p, q in columns]
        return float(np.mean(shares))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss in (
            "poisson",
            "gamma",
            "tweedie",
            "mape",
            "rmsle",
        )
        return tags

    def _read_target(
        self, y: Any, n_rows: int, weights: Array | None, previous: Fitted | None, classes: Any
    ) -> tuple[Target, Array]:
        target = replace(self._target(self._loss_name()), names=names_of(y, previous))
        return target, target.read(y, n_rows, "y")

    def _target(self, name: str) -> Target:
        if callable(self.loss):
            return Columns(Custom(self.loss, SquaredError()))
        if name == "quantile":
            quantile = _read_quantiles(self.quantile)
            return Columns(Quantile(quantile), {"quantile": quantile})
        if name == "huber":
            delta = check("huber_delta", self.huber_delta, POSITIVE | one_of(AUTO))
            return Columns(Huber(None if delta == AUTO else delta), {"huber_delta": delta})
        if name == "tweedie":
            accepts = number(lambda x: 1 <= x <= 2, "from 1 to 2")
            power = check("tweedie_power", self.tweedie_power, accepts)
            return Columns(Tweedie(name, power), {"tweedie_power": power})
        if name in ("poisson", "gamma"):
            return Columns(Tweedie(name, 1 if name == "poisson" else 2))
        return Columns(_WITHOUT_SETTINGS[name]())


def _read_quantiles(given: Any) -> float | list[float]:
    if not is_listing(given):
        return check("quantile", given, FRACTION)
    quantiles = [check("Each quantile", value, FRACTION) for value in given]
    if not quantiles or quantiles != sorted(set(quantiles)):
        raise ValueError(f"quantile must list one or more, each above the last; found {given!r}.")
    return quantiles
