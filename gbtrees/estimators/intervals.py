"""Prediction intervals and sets, and the calibration that fits and updates leave for them."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gbtrees.data.accepts import BOOLEAN, FRACTION, check
from gbtrees.data.row_order import require_same_order
from gbtrees.estimators.arguments import offsets_of
from gbtrees.estimators.base import GBTrees
from gbtrees.estimators.placement import predict_logits
from gbtrees.estimators.state import Fitted
from gbtrees.estimators.subjects import in_memory
from gbtrees.losses.outputs import outputs
from gbtrees.ops.buckets import Array
from gbtrees.training.conformal import SetScores
from gbtrees.training.conformal_spread import arrays_under
from gbtrees.training.dataset import Dataset
from gbtrees.training.held_out import HeldOut
from gbtrees.training.margins import Margins, calibrate_margins
from gbtrees.training.record import Fit
from gbtrees.training.sliced import Sliced

_PREFIX = "calibration/"
_READ: WeakKeyDictionary[Fit, Any] = WeakKeyDictionary()  # reading one takes milliseconds


class _Calibrated(GBTrees):
    def _learn_extras(
        self, fitted: Fitted, rows: Sliced, held_out: HeldOut | None, n_threads: int
    ) -> dict[str, Array]:
        if held_out is None or (predictions := _finite_predictions(held_out, fitted)) is None:
            return {}
        data = held_out.data.recoded(fitted.fit.model.features.schema)  # which marks every id
        return _prefixed(self._calibrate(fitted, data, predictions, n_threads).to_arrays())

    def _follow_extras(
        self, before: Fitted, after: Fitted, batch: HeldOut, n_threads: int
    ) -> Mapping[str, Array]:
        if not before.extras or (predictions := _finite_predictions(batch, before)) is None:
            return before.extras
        _READ[after.fit], arrays = self._recalibrate(before, batch.data, predictions, n_threads)
        return {**before.extras, **_prefixed(arrays)}

    @classmethod
    def _check_extras(cls, fitted: Fitted) -> None:
        try:
            if fitted.extras:
                cls._calibration(fitted)
        except KeyError as error:
            raise ValueError(f"its calibration lacks {error}") from error
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"in its calibration, {error}") from error

    @classmethod
    def _calibration(cls, fitted: Fitted) -> Any:
        if fitted.fit not in _READ:
            _READ[fitted.fit] = cls._read_calibration(fitted)
        return _READ[fitted.fit]

    @staticmethod
    def _calibrate(fitted: Fitted, data: Dataset, predictions: Array, n_threads: int) -> Any:
        raise NotImplementedError

    @classmethod
    def _recalibrate(
        cls, fitted: Fitted, data: Dataset, predictions: Array, n_threads: int
    ) -> tuple[Any, dict[str, Array]]:
        """Return the calibration after a stream's new rows, and the arrays that changed."""
        raise NotImplementedError

    @staticmethod
    def _read_calibration(fitted: Fitted) -> Any:
        """What `_calibrate` returned, rebuilt from its stored arrays and checked."""
        raise NotImplementedError


class Intervals(_Calibrated):
    def predict_interval(self, X: Any, coverage: float = 0.9, *, offset: Any = None) -> Array:
        """Lower and upper bounds on each row's target, wider where errors tend to be larger.

        They hold the targets of about `coverage` of the rows that are like those held out in `fit`,
        or like the latest of a stream, among low and high predictions alike. The shape is
        (n_rows, 2), or (n_rows, n_outputs, 2) for several targets.
        """
        fitted, coverage = self._fitted, check("coverage", coverage, FRACTION)
        margins, model = self._calibration(fitted), fitted.fit.model
        table = self._read(in_memory(X), fitted)
        require_same_order(X=X, offset=offset)
        offsets = offsets_of(offset, table.n_rows, len(model.link.base), fitted.output)
        centres = _predictions(model.link.raw(predict_logits(self, model, table), offsets), fitted)
        bounds = margins.intervals(table, centres, coverage, self._count_threads())
        return bounds[:, 0] if bounds.shape[1] == 1 else bounds

    @staticmethod
    def _calibrate(fitted: Fitted, data: Dataset, predictions: Array, n_threads: int) -> Margins:
        merits = fitted.fit.model.column_gains()
        return calibrate_margins(data, predictions, merits, fitted.fit.seed, n_threads)

    @classmethod
    def _recalibrate(
        cls, fitted: Fitted, data: Dataset, predictions: Array, n_threads: int
    ) -> tuple[Margins, dict[str, Array]]:
        margins = cls._calibration(fitted).updated(data, predictions, n_threads)
        return margins, margins.to_arrays(with_spread=False)

    @staticmethod
    def _read_calibration(fitted: Fitted) -> Margins:
        model = fitted.fit.model
        n_outputs = 1 if fitted.output == "sorted" else len(model.link.base)
        return Margins.from_arrays(_stored(fitted), model.features.schema, n_outputs)


class Sets(_Calibrated):
    def predict_set(
        self,
        X: Any,
        coverage: float = 0.9,
        *,
        allow_empty: bool = True,
        by_class: bool = False,
        offset: Any = None,
    ) -> Array:
        """Which of `classes_` each row may have: booleans of shape (n_rows, n_classes).

        The sets hold the true class, or all the true labels, of about `coverage` of the rows that
        are like those held out in `fit`, or like the latest of a stream. With ``by_class=True``
        that is so among the rows of each class or label, however rare, and the sets are larger.

        A model that is more accurate than `coverage` leaves the sets of its least sure rows empty.
        With ``allow_empty=False`` they get their likeliest class, and the coverage is then at least
        the accuracy.
        """
        fitted, coverage = self._fitted, check("coverage", coverage, FRACTION)
        scores = self._calibration(fitted)
        probabilities = _predictions(self._raw(in_memory(X), fitted, offset), fitted)
        sets = scores.sets(probabilities, coverage, check("by_class", by_class, BOOLEAN))
        if not check("allow_empty", allow_empty, BOOLEAN):
            sets[np.arange(len(sets)), probabilities.argmax(axis=1)] = True
        return sets

    @staticmethod
    def _calibrate(fitted: Fitted, data: Dataset, predictions: Array, n_threads: int) -> SetScores:
        return SetScores.of(predictions, data.y)

    @classmethod
    def _recalibrate(
        cls, fitted: Fitted, data: Dataset, predictions: Array, n_threads: int
    ) -> tuple[SetScores, dict[str, Array]]:
        scores = cls._calibration(fitted).updated(predictions, data.y)
        return scores, scores.to_arrays()

    @staticmethod
    def _read_calibration(fitted: Fitted) -> SetScores:
        assert fitted.classes is not None
        return SetScores.from_arrays(_stored(fitted), len(fitted.classes))


def _prefixed(arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {_PREFIX + name: array for name, array in arrays.items()}


def _stored(fitted: Fitted) -> dict[str, Array]:
    if arrays := arrays_under(fitted.extras, _PREFIX):
        return arrays
    raise ValueError(
        "Intervals and sets are calibrated on rows that fit held out, and this model has no "
        'calibration. Nothing is held out under preset="plain", with early_stopping=False, or '
        "below 10 rows. Fit with early_stopping=True, or pass X_val and y_val."
    )


def _finite_predictions(rows: HeldOut, fitted: Fitted) -> Array | None:
    if not len(rows.data):
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        predictions = _predictions(rows.raw, fitted)
    return predictions if np.isfinite(predictions).all() else None


def _predictions(raw: Array, fitted: Fitted) -> Array:
    """A column for each target or class. Several quantiles give their middle one."""
    if fitted.output == "sorted":
        return np.median(raw, axis=1, keepdims=True)
    return outputs(raw, fitted.output).reshape(len(raw), -1)
