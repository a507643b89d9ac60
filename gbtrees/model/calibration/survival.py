"""From a survival model's raw predictions to each row's chance of outlasting a time.

`Hazards` is Breslow's estimate: at each time, the events over the summed risks of the rows still
there. It is the chance of an event at that time for a row of risk 1. Where many rows share a time,
that chance is large, so a curve multiplies by its complement instead of taking an exponential.

A log-normal curve is smooth. If times are heavily tied, each is moved to where the mean curve meets
the Kaplan-Meier estimate.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np

from gbtrees.data.libraries import special
from gbtrees.data.stored import arrays_under, prefixed, take
from gbtrees.ops.arrays import Array, Array1
from gbtrees.ops.runtime.kernels import kernel
from gbtrees.tasks.losses.survival import EVENT, TIME, fit_censored_normal

_LARGE_STEP = 0.01
_MOST_LARGE_STEPS = 256
_REMEMBERED_ROWS = 4_000  # of a stream
_MOST_TIMES = 4_096  # that a stream keeps
_FARTHEST = 8.0  # widths, that one error of a stream counts for at most
_TIED_EVENTS, _TIED_SHARE = 10, 0.05  # at one time, for log-normal curves to follow the steps


class Hazards(NamedTuple):
    """A cumulative hazard, as a step at each time of an event."""

    times: Array  # of events, ascending
    hazards: Array  # the sum of the steps up to each
    at_risk: Array  # the summed risks at each; none in a file of version 1

    @staticmethod
    def of(y: Array, risks: Array, weights: Array) -> "Hazards":
        return Hazards(*np.empty((3, 0))).updated(y, risks, weights, 0, np.inf)

    def updated(
        self, y: Array, risks: Array, weights: Array, fading: float, size: float = _MOST_TIMES
    ) -> "Hazards":
        """Return the estimate from these rows and, at `fading` times their weight, the earlier."""
        is_event = y[:, EVENT] > 0
        order = np.argsort(y[:, TIME])
        times = np.union1d(self.times, y[is_event, TIME])
        old = self.at_risk if len(self.at_risk) else _REMEMBERED_ROWS * np.exp(-self.hazards)
        old = np.maximum(old * fading, 1e-100)
        events = np.bincount(times.searchsorted(y[is_event, TIME]), weights[is_event], len(times))
        events = events.astype(np.float64)
        events[times.searchsorted(self.times)] += np.diff(self.hazards, prepend=0) * old
        later = np.append(np.cumsum((weights * risks)[order][::-1])[::-1], 0)
        at_risk = later[y[order, TIME].searchsorted(times)]
        at_risk += np.append(old, 0)[self.times.searchsorted(times)]
        n_events = np.bincount(times.searchsorted(y[is_event, TIME]), minlength=len(times))
        is_single = (n_events == 1) & ~np.isin(times, self.times)
        times = np.where(is_single, _rounded_down(times), times)
        merged = Hazards(times, np.cumsum(events / at_risk), at_risk)
        if len(times) <= size:
            return merged
        # Keep the times at which the survival of a row of risk 1 passes another even mark.
        marks = np.ceil(-np.expm1(-merged.hazards) * size / 2)
        kept = np.diff(marks, prepend=0) > 0
        kept[-1] = True
        return Hazards(*(array[kept] for array in merged))

    def survival(self, risks: Array, times: Array) -> Array:
        """Return ``[row, time]``: the chance of each row of these risks to outlast each time."""
        steps = np.diff(self.hazards, prepend=0)
        n_passed = self.times.searchsorted(times, "right")
        most_large = _MOST_LARGE_STEPS if len(self.at_risk) else 0
        large = np.argsort(-steps, kind="stable")[:most_large]
        large = np.sort(large[steps[large] > _LARGE_STEP])
        hazards = self.hazards
        if len(large):
            hazards = np.cumsum(np.where(np.isin(np.arange(len(steps)), large), 0, steps))
        curves = np.exp(-risks[:, None] * np.append(0, hazards)[n_passed])
        outlasting = 1.0
        n_large = large.searchsorted(n_passed)
        for i, step in enumerate(steps[large[: n_large.max(initial=0)]], 1):
            outlasting = outlasting * (1 - step * risks).clip(0)
            curves[:, n_large == i] *= outlasting[:, None]
        return curves

    def to_arrays(self) -> dict[str, Array]:
        return self._asdict()

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array]) -> "Hazards":
        times = take(arrays, "times", "float64", (None,))
        hazards = take(arrays, "hazards", "float64", times.shape)
        at_risk = take(arrays, "at_risk", "float64", (None,))
        both = np.pad([times, hazards], (1, 0))
        is_sound = len(at_risk) in (0, len(times)) and ((at_risk > 0) & (at_risk < np.inf)).all()
        if not (is_sound and (both[:, 1:] >= both[:, :-1]).all() and np.isfinite(both).all()):
            raise ValueError("its survival baseline is negative or out of order")
        return Hazards(times, hazards, at_risk)


@dataclass(frozen=True, eq=False)
class CoxCurves:
    """Survival curves under proportional hazards: one baseline, scaled by each row's risk."""

    baseline: Hazards
    center: float  # the raw prediction whose risk is 1
    n_rows: float  # the weight behind the baseline

    @classmethod
    def of(cls, y: Array, raw: Array, weights: Array) -> Self:
        center = float(np.nan_to_num(np.median(raw)))
        return cls(Hazards.of(y, _risks(raw, center), weights), center, float(weights.sum()))

    def updated(self, y: Array, raw: Array, weights: Array) -> Self:
        fading = _fading(self.n_rows, weights)
        baseline = self.baseline.updated(y, _risks(raw, self.center), weights, fading)
        return replace(self, baseline=baseline, n_rows=self.n_rows * fading + weights.sum())

    def survival(self, raw: Array, times: Array) -> Array:
        return self.baseline.survival(_risks(raw, self.center), times)

    def to_arrays(self) -> dict[str, Array]:
        scalars = {"center": np.array([self.center]), "rows": np.array([self.n_rows], float)}
        return self.baseline.to_arrays() | scalars

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        center = take(arrays, "center", "float64", (1,))[0]
        if not np.isfinite(center):
            raise ValueError("its survival baseline has no finite center")
        return cls(Hazards.from_arrays(arrays), center, _positive(arrays, "rows"))


@dataclass(frozen=True, eq=False)
class LogNormalCurves:
    """Survival curves of a log time that is normal about each row's raw prediction."""

    width: float  # of the log time about its prediction
    n_rows: float
    steps: Hazards  # of all rows alike, if times are heavily tied; else none
    moments: Array  # the mean of the raw predictions, and of their squares

    @classmethod
    def of(cls, y: Array, raw: Array, weights: Array) -> Self:
        width = fit_censored_normal(np.log(y[:, TIME]) - raw, y[:, EVENT], weights)[1]
        ties = np.unique(y[y[:, EVENT] > 0, TIME], return_counts=True)[1]
        is_heavily_tied = ties.max(initial=0) >= max(_TIED_EVENTS, _TIED_SHARE * ties.sum())
        n_used = len(y) if is_heavily_tied else 0
        steps = Hazards.of(y[:n_used], np.ones(n_used), weights[:n_used])
        return cls(width, float(weights.sum()), steps, np.average([raw, raw**2], 1, weights))

    def updated(self, y: Array, raw: Array, weights: Array) -> Self:
        """A censored row counts with the squared error that is expected of it."""
        z = ((np.log(y[:, TIME]) - raw) / self.width).clip(-_FARTHEST, _FARTHEST)
        hazards = np.exp(-0.5 * z * z - special.log_ndtr(-z)) / np.sqrt(2 * np.pi)
        squares = np.where(y[:, EVENT] > 0, z * z, 1 + z * hazards)
        fading = _fading(self.n_rows, weights)
        old = self.n_rows * fading
        n_rows = self.n_rows * fading + weights.sum()
        steps = self.steps
        return replace(
            self,
            width=max(self.width * np.sqrt((old + weights @ squares) / n_rows), 1e-12),
            n_rows=n_rows,
            steps=steps.updated(y, np.ones(len(y)), weights, fading) if len(steps.times) else steps,
            moments=(old * self.moments + np.array([raw, raw**2]) @ weights) / n_rows,
        )

    def survival(self, raw: Array, times: Array) -> Array:
        with np.errstate(divide="ignore"):
            logs = np.log(times.clip(0))
        if len(self.steps.times):
            mean, square = self.moments
            shares = self.steps.survival(np.ones(1), times)[0]
            overall = np.sqrt(self.width**2 + max(square - mean**2, 0))
            beyond = (logs - np.log(self.steps.times[-1])).clip(0)
            logs = mean - _normal_quantiles(shares) * overall + beyond
        return _normal_chances((raw[:, None] - logs) / self.width)

    def to_arrays(self) -> dict[str, Array]:
        scalars = {"width": np.array([self.width]), "rows": np.array([self.n_rows], float)}
        return self.steps.to_arrays() | scalars | {"moments": self.moments}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        width = _positive(arrays, "width")
        n_rows = _positive(arrays, "rows")
        return cls(
            width, n_rows, Hazards.from_arrays(arrays), take(arrays, "moments", "float64", (2,))
        )


def _rounded_down(times: Array) -> Array:
    """Return ascending times, each rounded to about its distance from the one before.

    Curves stay the same at the times themselves, and a file no longer holds one row's time.
    """
    gaps = np.diff(times, prepend=0)
    if not len(times) or not np.isfinite(gaps).all():
        return times
    steps = np.ldexp(0.5, np.frexp(gaps.clip(max=2 * gaps.mean()))[1])
    return np.where(gaps > 0, times - times % steps, times)


@kernel
def _to_normal_chances(values: Array1[np.float64]) -> None:
    for i in range(len(values)):
        values[i] = 0.5 * math.erfc(-values[i] * 0.5**0.5)


def _normal_chances(deviations: Array) -> Array:
    chances = np.array(deviations, np.float64, order="C")
    _to_normal_chances(chances.reshape(-1))
    return chances


def _normal_quantiles(shares: Array) -> Array:
    ends = {0.0: -np.inf, 1.0: np.inf}
    return np.array([ends.get(share) or NormalDist().inv_cdf(share) for share in shares.tolist()])


def _risks(raw: Array, center: float) -> Array:
    return np.exp((raw - center).clip(-200, 200))


def _fading(n_rows: float, weights: Array) -> float:
    """Return the factor on what was seen so far that leaves room for a batch of these weights."""
    return min(_REMEMBERED_ROWS / n_rows, 1) * _REMEMBERED_ROWS / (_REMEMBERED_ROWS + weights.sum())


def _positive(arrays: Mapping[str, Array], name: str) -> float:
    if not 0 < (value := take(arrays, name, "float64", (1,))[0]) < np.inf:
        raise ValueError(f"its survival baseline has a {name} that is not positive")
    return float(value)


# By `Loss.time_model`.
SURVIVAL_CURVES: dict[str, Any] = {"proportional hazards": CoxCurves, "log-normal": LogNormalCurves}


class Baseline(NamedTuple):
    """The calibration of a survival model."""

    curves: CoxCurves | LogNormalCurves

    def to_arrays(self) -> dict[str, Array]:
        return prefixed("survival/", self.curves.to_arrays())

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array], time_model: str) -> "Baseline | None":
        stored = arrays_under(arrays, "survival/")
        return Baseline(SURVIVAL_CURVES[time_model].from_arrays(stored)) if stored else None
