"""A distribution that has the shape of a model's errors on held-out rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from gbtrees.ops.arrays import Array
from gbtrees.tasks.distribution import Distribution, WithZeros

_KNOT_STEP = 0.25  # in log-odds. Closer knots would give a ragged density
_TAIL_SPAN = 2.0  # of the log-odds, over which the slope of a tail is measured
_SURE = 40.0  # log-odds beyond which a chance rounds to 1
_SLACK = 4e-15  # or rounding could shut out all the targets that tie with a bound
_LEAST_TAIL = 0.1  # of the usual one, that is left on either side of an interval that has moved
_FEW_VALUES = 40  # whole numbers in an interval, among which each end adds to its coverage
_MOMENT_LOG_ODDS = np.arange(-12, 12.1, 0.2)


class Shape(NamedTuple):
    """A quantile function, straight between its knots on a scale of log-odds.

    So it has a density everywhere, and tails that fall off exponentially.
    """

    log_odds: Array  # ascending, and at least two
    errors: Array  # the quantile at each
    slopes: Array  # between each and the next

    @classmethod
    def of(cls, ranks: Array, errors: Array) -> Self:
        """From some sorted errors. A new one is below rank k of n with chance k / (n + 1)."""
        if len(ranks) < 2:
            return cls(np.array([-1.0, 1.0]), np.full(2, errors.sum()), np.zeros(1))
        log_odds = np.log(ranks / (ranks[-1] + 1 - ranks))
        n_steps = int(log_odds[-1] / _KNOT_STEP) + 1
        wanted = np.arange(-n_steps, n_steps + 1) * _KNOT_STEP
        nearest = np.rint(np.interp(wanted, log_odds, np.arange(len(ranks)))).astype(int)
        # Errors that tie keep the whole of their chance.
        ends_of_ties = np.flatnonzero(np.diff(np.diff(errors) == 0)) + 1
        kept = np.union1d(nearest, ends_of_ties)
        log_odds = log_odds[kept]
        errors = errors[kept]
        span = min(_TAIL_SPAN, log_odds[-1] - log_odds[0])
        inner = np.interp([log_odds[0] + span, log_odds[-1] - span], log_odds, errors)
        below, above = errors[[0, -1]] + (errors[[0, -1]] - inner) / span
        log_odds = np.r_[log_odds[0] - 1, log_odds, log_odds[-1] + 1]
        errors = np.r_[below, errors, above]
        return cls(log_odds, errors, np.diff(errors) / np.diff(log_odds))

    def quantiles(self, log_odds: Array) -> Array:
        first = self._segments(self.log_odds, log_odds)
        return self.errors[first] + (log_odds - self.log_odds[first]) * self.slopes[first]

    def log_odds_at(self, errors: Array) -> Array:
        first = self._segments(self.errors, errors)
        distances = errors - self.errors[first]
        slopes = self.slopes[first]
        # Only an end can be flat here. All its errors tie, and none lies beyond.
        at_flat_end = np.where(distances < 0, -np.inf, np.inf)
        is_flat = (slopes == 0) & ~np.isnan(errors)
        return np.where(is_flat, at_flat_end, self.log_odds[first] + distances / slopes)

    def log_densities(self, errors: Array) -> Array:
        log_odds = self.log_odds_at(errors)
        slopes = self.slopes[self._segments(self.errors, errors)]
        densities = _log_chances(log_odds) + _log_chances(-log_odds) - np.log(slopes)
        return np.where(
            np.isinf(log_odds), np.where(errors == self.errors[-1], 0, -np.inf), densities
        )

    @staticmethod
    def _segments(knots: Array, values: Array) -> Array:
        return knots[1:-1].searchsorted(values, "right")


@dataclass(frozen=True, eq=False, repr=False)
class Empirical(Distribution):
    """A target is its centre, plus its scale times an error of its shape.

    That is then kept from `lowest` to `highest`, and rounded where it `is_whole`. All the arrays
    broadcast to the distribution's `shape`.
    """

    shapes: Sequence[Shape]
    shape_ids: Array
    centres: Array
    scales: Array
    lowest: Array
    highest: float
    is_whole: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.centres.shape

    def mean(self) -> Array:
        return self._moments[0].copy()

    def std(self) -> Array:
        return self._moments[1].copy()

    def _ppf(self, q: Array) -> Array:
        with np.errstate(divide="ignore"):
            log_odds = (np.log(q) - np.log1p(-q)).clip(-_SURE, _SURE)
        return self._targets_of(self._by_shape(Shape.quantiles, log_odds))

    def _cdf(self, y: Array) -> Array:
        return np.exp(_log_chances(self._log_odds_up_to(y)))

    def _sf(self, y: Array) -> Array:
        return np.exp(_log_chances(-self._log_odds_up_to(y)))

    def _log_likelihood(self, y: Array) -> Array:
        with np.errstate(all="ignore"):
            errors = (y - self.centres) / self.scales
            densities = self._by_shape(Shape.log_densities, errors) - np.log(self.scales)
            # The difference of two sigmoids, in a form that keeps its digits in both tails.
            low = self._log_odds_up_to(np.where(self.is_whole, y - 1, np.nextafter(y, -np.inf)))
            high = self._log_odds_up_to(y)
            chances = _log_chances(high) + _log_chances(-low) + np.log(-np.expm1(low - high))
            is_possible = (low != high) & ~(self.is_whole & (y % 1 > 0))
        has_density = ~self.is_whole & (self.lowest < y) & (y < self.highest)
        return np.where(has_density, densities, np.where(is_possible, chances, -np.inf))

    @cached_property
    def _moments(self) -> tuple[Array, Array]:
        """Return the mean and the standard deviation, from many quantiles."""
        weights = np.exp(_log_chances(_MOMENT_LOG_ODDS) + _log_chances(-_MOMENT_LOG_ODDS))
        weights /= weights.sum()
        by_level = np.array([shape.quantiles(_MOMENT_LOG_ODDS) for shape in self.shapes]).T
        medians = self._ppf(np.array(0.5))
        # In units that keep the squares from overflowing.
        units = self.scales * (abs(by_level).max() or 1)
        means = np.zeros(self.shape)
        squares = np.zeros(self.shape)
        for weight, errors in zip(weights, by_level, strict=True):
            distances = (self._targets_of(errors[self.shape_ids]) - medians) / units
            means += weight * distances
            squares += weight * distances**2
        return medians + units * means, units * np.sqrt((squares - means**2).clip(0))

    def _targets_of(self, errors: Array) -> Array:
        targets = (self.centres + self.scales * errors).clip(self.lowest, self.highest)
        return np.where(self.is_whole, np.ceil(targets - 0.5) + 0.0, targets)

    def _log_odds_up_to(self, y: Array) -> Array:
        ends = np.where(self.is_whole, np.floor(y) + 0.5, y)
        with np.errstate(all="ignore"):
            log_odds = self._by_shape(Shape.log_odds_at, (ends - self.centres) / self.scales)
        return np.where(y < self.lowest, -np.inf, np.where(y >= self.highest, np.inf, log_odds))

    def _by_shape(self, method: Callable[[Shape, Array], Array], values: Array) -> Array:
        if self.shape_ids.size == 1:
            return method(self.shapes[self.shape_ids.item()], values)
        n_axes = self.shape_ids.ndim
        if values.shape[-n_axes:] in ((), (1,) * n_axes):  # the same values for every row
            by_shape = np.array([method(shape, values.ravel()) for shape in self.shapes]).T
            whole_shape = np.broadcast_shapes(values.shape, self.shape)
            return by_shape.take(self.shape_ids, axis=1).reshape(whole_shape)
        values, ids = np.broadcast_arrays(values, self.shape_ids)
        results = np.empty(values.shape)
        for i in np.flatnonzero(np.bincount(self.shape_ids.ravel())).tolist():
            has_shape = ids == i
            results[has_shape] = method(self.shapes[i], values[has_shape])
        return results


class Calibrated(WithZeros):
    """The distribution that a model's calibration gives, ``[row, output]``."""

    rest: Empirical

    def bounds(self, coverage: float) -> Array:
        """Return two quantiles with that chance between them, on a last axis.

        They leave equal chances below and above, unless they must move to hold the centre. And
        where zeros alone are more than the chance below, no lower bound could leave them out, so
        all the misses lie above.
        """
        tail = (1 - coverage) / 2
        centres = self.rest.centres
        unrounded: Distribution = replace(self.rest, is_whole=np.array(False))
        if self.zero_chances.any():
            unrounded = WithZeros(self.zero_chances, unrounded)
        chances = np.array([tail, min(tail + coverage, 1)])
        lower, upper = unrounded._ppf(chances.reshape(2, *[1] * centres.ndim))
        has_many_zeros = self.zero_chances > tail
        if (has_many_zeros | (lower > centres) | (upper < centres)).any():
            at_centres = unrounded.cdf(centres)
            chances_below = np.clip(tail, at_centres - coverage, at_centres)
            chances_below = chances_below.clip(_LEAST_TAIL * tail, (2 - _LEAST_TAIL) * tail)
            chances_below[has_many_zeros] = 0
            lower, upper = unrounded.ppf([chances_below, (chances_below + coverage).clip(max=1)])
        lower -= _SLACK * abs(lower - centres) * (lower > self.rest.lowest)
        upper += _SLACK * abs(upper - centres) * (upper > 0)
        if self.rest.is_whole.any():
            # The quantiles of a few whole numbers would hold far more than was asked for.
            margins = np.where(upper - lower < _FEW_VALUES, 0, 0.5)
            lower = np.where(self.rest.is_whole, np.ceil(lower - margins) + 0.0, lower)
            upper = np.where(self.rest.is_whole, np.floor(upper + margins), upper)
        return np.concatenate([lower[..., None], upper[..., None]], axis=-1)

    @staticmethod
    def joined(parts: Sequence["Calibrated"], positions: Sequence[Array]) -> "Calibrated":
        """Return one for all the rows, where each part has those at its `positions`."""
        order = np.argsort(np.concatenate(positions))

        def join(arrays: Sequence[Array]) -> Array:
            whole = (np.broadcast_to(x, part.shape) for x, part in zip(arrays, parts, strict=True))
            return np.concatenate([*whole])[order]

        rests = [part.rest for part in parts]
        first_ids = np.cumsum([0, *(len(rest.shapes) for rest in rests)])
        rest = Empirical(
            shapes=[shape for rest in rests for shape in rest.shapes],
            shape_ids=join([rest.shape_ids + first_ids[i] for i, rest in enumerate(rests)]),
            centres=join([rest.centres for rest in rests]),
            scales=join([rest.scales for rest in rests]),
            lowest=join([rest.lowest for rest in rests]),
            highest=rests[0].highest,
            is_whole=join([rest.is_whole for rest in rests]),
        )
        return Calibrated(join([part.zero_chances for part in parts]), rest)

    def for_user(self, highest: float) -> "Calibrated":
        """Return it with an upper limit, and with no axis of outputs if there is only one."""
        outputs: Any = 0 if self.shape[1] == 1 else slice(None)
        rest = Empirical(
            shapes=self.rest.shapes,
            shape_ids=self.rest.shape_ids[..., outputs],
            centres=self.rest.centres[..., outputs],
            scales=self.rest.scales[..., outputs],
            lowest=self.rest.lowest[..., outputs],
            highest=highest,
            is_whole=self.rest.is_whole[..., outputs],
        )
        return Calibrated(self.zero_chances[..., outputs], rest)


def _log_chances(log_odds: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return -np.logaddexp(0, -log_odds)
