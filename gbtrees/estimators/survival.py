"""Gradient-boosted trees for the time until an event."""

from typing import Any, ClassVar

import numpy as np
from scipy import special
from sklearn.utils import Tags

from gbtrees.backends.cluster.partitions import computed
from gbtrees.data.targets import read_numbers, read_survival, read_weights
from gbtrees.estimators.arguments import Given
from gbtrees.estimators.numeric import PredictsNumbers
from gbtrees.estimators.parameters import DESCRIPTION, estimator
from gbtrees.estimators.state import Fitted
from gbtrees.estimators.targets import Target, Times
from gbtrees.losses import survival
from gbtrees.losses.survival import EVENT, TIME
from gbtrees.model.storage import take
from gbtrees.ops.buckets import Array
from gbtrees.training.held_out import HeldOut
from gbtrees.training.sliced import Sliced

_TIMES, _HAZARDS, _WIDTH = (f"survival/{name}" for name in ("times", "hazards", "width"))
_CENTER = "survival/center"  # the raw prediction that the hazards are for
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
        extras = fitted.extras
        if not {_WIDTH, _HAZARDS} & extras.keys():
            raise ValueError("This model is from an unfinished fit, so it has no baseline yet.")
        with np.errstate(divide="ignore", over="ignore"):
            if fitted.loss == "aft":
                return special.ndtr((raw - np.log(times.clip(0))) / extras[_WIDTH])
            hazards = np.append(0, extras[_HAZARDS])[extras[_TIMES].searchsorted(times, "right")]
            return np.exp(-np.exp(np.log(hazards) + raw - extras[_CENTER]))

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
        if held_out is not None and held_out.data.y[:, EVENT].sum() >= 100:
            data, raw = held_out.data, held_out.raw[:, 0]
        else:
            model = fitted.fit.model
            data = rows.sample(_BASELINE_ROWS, fitted.fit.seed).gather()
            data = data if data.weights is None else data.take(np.flatnonzero(data.weights))
            logits = model.predictor.logits(data.table, n_threads)
            raw = model.link.raw(logits, data.offsets)[:, 0]
        if fitted.loss == "cox":
            center = np.median(raw, keepdims=True)
            times, hazards = survival.cumulative_hazard(data.y, raw - center, data.weights)
            return {_TIMES: times, _HAZARDS: hazards, _CENTER: center}
        errors = np.log(data.y[:, TIME]) - raw
        width = survival.fit_censored_normal(errors, data.y[:, EVENT], data.weights)[1]
        return {_WIDTH: np.array([width])}

    @classmethod
    def _check_extras(cls, fitted: Fitted) -> None:
        if not fitted.extras:
            return
        if fitted.loss == "aft":
            is_sound = 0 < take(fitted.extras, _WIDTH, "float64", (1,))[0] < np.inf
        else:
            times = take(fitted.extras, _TIMES, "float64", (None,))
            both = np.pad([times, take(fitted.extras, _HAZARDS, "float64", times.shape)], (1, 0))
            center = take(fitted.extras, _CENTER, "float64", (1,))
            is_sound = (both[:, 1:] >= both[:, :-1]).all() and np.isfinite(center[0])
        if not is_sound:
            raise ValueError("its survival baseline is negative or out of order")
