"""Prediction intervals and sets, and the calibration that fits and updates leave for them.

A model with a forecast has two calibrations. Rows past its training period get the one that comes
from forward validation.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gbtrees.data.accepts import BOOLEAN, FRACTION, check
from gbtrees.data.row_order import require_same_order
from gbtrees.data.table import Table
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
from gbtrees.training.widening import Widening

_PAST, _FUTURE = "calibration/", "calibration/future/"  # the prefixes of their arrays
_READ: WeakKeyDictionary[Fit, Any] = WeakKeyDictionary()  # reading one takes milliseconds


class _Forecasts(NamedTuple):
    """The margins of a forecast, and how they widen."""

    margins: Margins
    widening: Widening


class _Calibrated(GBTrees):
    def _learn_extras(
        self, fitted: Fitted, rows: Sliced, held_out: HeldOut | None, n_threads: int
    ) -> dict[str, Array]:
        extras: dict[str, Array] = {}
        for prefix, own in ((_PAST, held_out), (_FUTURE, held_out and held_out.future)):
            if own is None or (predictions := _finite_predictions(own, fitted)) is None:
                break
            data = own.data.recoded(fitted.fit.model.features.schema)  # which marks every id
            arrays = self._calibrate(fitted, data, predictions, own.horizons, n_threads)
            extras |= _prefixed(prefix, arrays)
        return extras

    def _follow_extras(
        self, before: Fitted, after: Fitted, batch: HeldOut, n_threads: int
    ) -> Mapping[str, Array]:
        if not before.extras or (predictions := _finite_predictions(batch, before)) is None:
            return before.extras
        calibrations, extras = dict(self._calibrations(before)), dict(before.extras)
        for prefix, old, rows in self._by_period(before, batch.data.table):
            data = batch.data.take(rows)
            calibrations[prefix], arrays = self._recalibrate(
                before, old, data, predictions[rows], n_threads
            )
            extras |= _prefixed(prefix, arrays)
        _READ[after.fit] = calibrations
        return extras

    @classmethod
    def _check_extras(cls, fitted: Fitted) -> None:
        try:
            if fitted.extras:
                cls._calibrations(fitted)
        except KeyError as error:
            raise ValueError(f"its calibration lacks {error}") from error
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"in its calibration, {error}") from error

    @classmethod
    def _calibrations(cls, fitted: Fitted) -> dict[str, Any]:
        if fitted.fit not in _READ:
            found = {_PAST: cls._read_calibration(fitted, _stored(fitted), False)}
            if fitted.fit.model.forecast and (arrays := arrays_under(fitted.extras, _FUTURE)):
                found[_FUTURE] = cls._read_calibration(fitted, arrays, True)
            _READ[fitted.fit] = found
        return _READ[fitted.fit]

    @classmethod
    def _by_period(cls, fitted: Fitted, table: Table) -> Iterator[tuple[str, Any, Any]]:
        """Yield each calibration that some of the rows need, with its prefix and those rows."""
        calibrations, forecast = cls._calibrations(fitted), fitted.fit.model.forecast
        if forecast is None or _FUTURE not in calibrations:
            yield _PAST, calibrations[_PAST], slice(None)
            return
        is_later = forecast.horizons(table) > 0
        for prefix, is_own in ((_PAST, ~is_later), (_FUTURE, is_later)):
            if is_own.any():
                yield prefix, calibrations[prefix], np.flatnonzero(is_own)

    @staticmethod
    def _calibrate(
        fitted: Fitted, data: Dataset, predictions: Array, horizons: Array | None, n_threads: int
    ) -> dict[str, Array]:
        """Return the arrays of a calibration. There are `horizons` if it is for the future."""
        raise NotImplementedError

    @staticmethod
    def _recalibrate(
        fitted: Fitted, old: Any, data: Dataset, predictions: Array, n_threads: int
    ) -> tuple[Any, dict[str, Array]]:
        """Return the calibration after a stream's new rows, and the arrays that changed."""
        raise NotImplementedError

    @staticmethod
    def _read_calibration(fitted: Fitted, arrays: Mapping[str, Array], is_future: bool) -> Any:
        """Rebuild a calibration from its stored arrays, and check it."""
        raise NotImplementedError


class Intervals(_Calibrated):
    def predict_interval(self, X: Any, coverage: float = 0.9, *, offset: Any = None) -> Array:
        """Lower and upper bounds on each row's target, wider where errors tend to be larger.

        They hold the targets of about `coverage` of the rows that are like those held out in `fit`,
        or like the latest of a stream, among low and high predictions alike. The shape is
        (n_rows, 2), or (n_rows, n_outputs, 2) for several targets.
        """
        fitted, coverage = self._fitted, check("coverage", coverage, FRACTION)
        self._calibrations(fitted)
        table, centres = _read_and_predict(self, fitted, X, offset)
        bounds, n_threads = np.empty((*centres.shape, 2)), self._count_threads()
        for _, own, rows in self._by_period(fitted, table):
            part = table if isinstance(rows, slice) else table.take(rows)
            margins, widths = _with_widths(fitted, own, part)
            bounds[rows] = margins.intervals(part, centres[rows], coverage, n_threads, widths)
        bounds = bounds.clip(0, 1) if fitted.output == "share" else bounds
        return bounds[:, 0] if bounds.shape[1] == 1 else bounds

    @staticmethod
    def _calibrate(
        fitted: Fitted, data: Dataset, predictions: Array, horizons: Array | None, n_threads: int
    ) -> dict[str, Array]:
        model, widths, arrays = fitted.fit.model, np.ones((1, 1)), {}
        merits = model.column_gains()
        if horizons is not None and model.forecast is not None:
            errors = np.nan_to_num(data.y.reshape(predictions.shape) / 2 - predictions / 2)
            widening = Widening.of(model.forecast.end, horizons, errors)
            widths, arrays = widening.widths(horizons), widening.to_arrays()
            merits[model.forecast.column] = -1  # which keeps the spread from reading the time
        margins = calibrate_margins(data, predictions, merits, fitted.fit.seed, n_threads, widths)
        return margins.to_arrays() | arrays

    @staticmethod
    def _recalibrate(
        fitted: Fitted, old: Any, data: Dataset, predictions: Array, n_threads: int
    ) -> tuple[Any, dict[str, Array]]:
        margins, widths = _with_widths(fitted, old, data.table)
        margins = margins.updated(data, predictions, n_threads, widths)
        arrays = margins.to_arrays(with_spread=False)
        if isinstance(old, Margins):
            return margins, arrays
        times = _times(fitted, data.table)
        widening = old.widening._replace(
            last=times[np.isfinite(times)].max(initial=old.widening.last)
        )
        return _Forecasts(margins, widening), arrays | widening.to_arrays()

    @staticmethod
    def _read_calibration(fitted: Fitted, arrays: Mapping[str, Array], is_future: bool) -> Any:
        model = fitted.fit.model
        n_outputs = 1 if fitted.output == "sorted" else len(model.link.base)
        margins = Margins.from_arrays(arrays, model.features.schema, n_outputs)
        return _Forecasts(margins, Widening.from_arrays(arrays)) if is_future else margins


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
        self._calibrations(fitted)
        table, probabilities = _read_and_predict(self, fitted, X, offset)
        sets, by_class = np.empty(probabilities.shape, bool), check("by_class", by_class, BOOLEAN)
        for _, scores, rows in self._by_period(fitted, table):
            sets[rows] = scores.sets(probabilities[rows], coverage, by_class)
        if not check("allow_empty", allow_empty, BOOLEAN):
            sets[np.arange(len(sets)), probabilities.argmax(axis=1)] = True
        return sets

    @staticmethod
    def _calibrate(
        fitted: Fitted, data: Dataset, predictions: Array, horizons: Array | None, n_threads: int
    ) -> dict[str, Array]:
        return SetScores.of(predictions, data.y).to_arrays()

    @staticmethod
    def _recalibrate(
        fitted: Fitted, old: Any, data: Dataset, predictions: Array, n_threads: int
    ) -> tuple[SetScores, dict[str, Array]]:
        scores = old.updated(predictions, data.y)
        return scores, scores.to_arrays()

    @staticmethod
    def _read_calibration(fitted: Fitted, arrays: Mapping[str, Array], is_future: bool) -> Any:
        assert fitted.classes is not None
        return SetScores.from_arrays(arrays, len(fitted.classes))


def _read_and_predict(
    estimator: GBTrees, fitted: Fitted, X: Any, offset: Any
) -> tuple[Table, Array]:
    model, table = fitted.fit.model, estimator._read(in_memory(X), fitted)
    require_same_order(X=X, offset=offset)
    offsets = offsets_of(offset, table.n_rows, len(model.link.base), fitted.output)
    raw = model.link.raw(predict_logits(estimator, model, table), offsets)
    return table, _predictions(raw, fitted)


def _with_widths(fitted: Fitted, own: Margins | _Forecasts, table: Table) -> tuple[Margins, Any]:
    if isinstance(own, Margins):
        return own, 1.0
    assert fitted.fit.model.forecast is not None
    horizons, drift = _times(fitted, table) - own.widening.last, fitted.fit.model.forecast.drift
    return own.margins, own.widening.widths(horizons, drift)


def _times(fitted: Fitted, table: Table) -> Array:
    assert fitted.fit.model.forecast is not None
    return table.column(fitted.fit.model.forecast.column)


def _prefixed(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {prefix + name: array for name, array in arrays.items()}


def _stored(fitted: Fitted) -> dict[str, Array]:
    if arrays := arrays_under(fitted.extras, _PAST):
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
