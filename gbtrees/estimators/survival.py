"""Gradient-boosted trees for the time until an event."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from sklearn.utils import Tags

from gbtrees.backends.cluster.partitions import computed
from gbtrees.data.targets import read_numbers, read_survival, read_weights
from gbtrees.estimators.arguments import Given
from gbtrees.estimators.numeric import PredictsNumbers
from gbtrees.estimators.parameters import DESCRIPTION, estimator
from gbtrees.estimators.state import Fitted
from gbtrees.estimators.targets import Target, Times
from gbtrees.losses import survival
from gbtrees.losses.survival import EVENT
from gbtrees.ops.buckets import Array
from gbtrees.training.conformal_spread import arrays_under
from gbtrees.training.held_out import HeldOut
from gbtrees.training.sliced import Sliced
from gbtrees.training.survival_curves import CoxCurves, LogNormalCurves

_PREFIX = "survival/"
_CURVES: dict[str, Any] = {"cox": CoxCurves, "aft": LogNormalCurves}
_BASELINE_ROWS = 50_000


@estimator
class GBTreesSurvival(PredictsNumbers):
    __doc__ = f"""Gradient-boosted trees for right-censored times.

    `y` has scikit-survival's form: records of whether the event was seen, then the time. A frame or
    an array with those two columns works too. For "cox", `predict` gives the log of the hazard
    ratio, so higher is sooner; for "aft", the median time.

    Parameters
    ----------
    loss : {{"cox", "aft"}}, default="cox"
        Proportional hazards, or log-normal accelerated failure time.{DESCRIPTION}"""

    _KIND: ClassVar[str] = "GBTreesSurvival"
    _LOSSES: ClassVar[dict[str, tuple[str, ...]]] = {"cox": ("identity",), "aft": ("exp",)}
    _HAS_VECTOR_LEAVES: ClassVar[bool] = False

    loss: str = "cox"

    def predict_survival(self, X: Any, times: Any, *, offset: Any = None) -> Array:
        """The chance that each row outlasts each of `times`, with shape (n_rows, n_times)."""
        fitted, times = self._fitted, np.atleast_1d(times)
        raw, times = self._raw(X, fitted, offset), read_numbers(times, len(times), "times")
        return _curves(fitted).survival(raw[:, 0], times)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Harrell's concordance index."""
        self._check_scored(Given(X, y, sample_weight, offset=offset))
        fitted = self._fitted
        X, y, sample_weight, offset = computed(X, y, sample_weight, offset)
        risks = self._raw(X, fitted, offset)[:, 0] * (1 if fitted.loss == "cox" else -1)
        weights = read_weights(sample_weight, len(risks))
        return survival.concordance(read_survival(y, len(risks)), risks, weights)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _read_target(
        self, y: Any, n_rows: int, weights: Array | None, previous: Fitted | None, classes: Any
    ) -> tuple[Target, Array]:
        is_cox = self._loss_name() == "cox"
        target = Times(survival.Cox() if is_cox else survival.AcceleratedFailureTime())
        return target, target.read(y, n_rows, "y")

    def _learn_extras(
        self, fitted: Fitted, rows: Sliced, held_out: HeldOut | None, n_threads: int
    ) -> dict[str, Array]:
        """The baseline of the survival curves: from held-out rows if they have enough events."""
        if held_out is None or held_out.data.y[:, EVENT].sum() < 100:
            model = fitted.fit.model
            data = rows.sample(_BASELINE_ROWS, fitted.fit.seed).gather()
            data = data if data.weights is None else data.take(np.flatnonzero(data.weights))
            logits = model.predictor.logits(data.table, n_threads)
            held_out = HeldOut(data, model.link.raw(logits, data.offsets))
        data, raw = held_out[:2]
        weights = np.ones(len(data)) if data.weights is None else data.weights.astype(np.float64)
        return _prefixed(_CURVES[fitted.loss].of(data.y, raw[:, 0], weights / weights.mean()))

    def _follow_extras(
        self, before: Fitted, after: Fitted, batch: HeldOut, n_threads: int
    ) -> Mapping[str, Array]:
        if not before.extras:
            return {}
        data, raw = batch[:2]
        weights = np.ones(len(data)) if data.weights is None else data.weights
        return _prefixed(
            _curves(before).updated(data.y, raw[:, 0], weights / before.fit.mean_weight)
        )

    @classmethod
    def _check_extras(cls, fitted: Fitted) -> None:
        if fitted.extras:
            _curves(fitted)


def _curves(fitted: Fitted) -> Any:
    if not fitted.extras:
        raise ValueError("This model is from an unfinished fit, so it has no baseline yet.")
    return _CURVES[fitted.loss].from_arrays(arrays_under(fitted.extras, _PREFIX))


def _prefixed(curves: Any) -> dict[str, Array]:
    return {_PREFIX + name: array for name, array in curves.to_arrays().items()}
