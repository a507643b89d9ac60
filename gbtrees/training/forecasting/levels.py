"""Fitting the level of each series through time.

Seasons and the strongest columns are fitted beside it, as linear effects. So the level explains
only what they leave: not a summer, and not a lag column.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from gbtrees.data.libraries import ndimage
from gbtrees.data.schema import Column
from gbtrees.model.level import LARGEST_LOG_FACTOR, Filters, Level
from gbtrees.model.series import Series
from gbtrees.ops.arrays import Array
from gbtrees.training.forecasting.covariates import Covariates
from gbtrees.training.forecasting.dynamics import (
    Cells,
    Dynamics,
    Scatter,
    first_effects,
    fit_effects,
    pool_effects,
)
from gbtrees.training.forecasting.panels import guess_absent_series
from gbtrees.training.forecasting.responses import Response
from gbtrees.training.forecasting.time_order import DAY, YEAR
from gbtrees.training.tuning import ForecastSettings

LARGEST_STEP = 3.0  # of a level under a link, in one step of Newton's method

_N_STRETCHES = 8  # of the period, each with a constant level to start from
_PRECISION = 2**20  # coarse enough to hide the last bits, in which builds of LAPACK differ


@dataclass(frozen=True)
class Grid:
    """Regular steps that end at the last of some times. A step may hold several of them."""

    times: Array
    gap: float  # the usual one between two distinct times
    step: float

    @classmethod
    def of(cls, times: Array, most_steps: int) -> Self:
        gaps = np.diff(np.unique(times))
        median = np.quantile(gaps, 0.5, method="lower")
        gap = gaps[abs(gaps - median) < median / 2].mean()  # months differ in length
        return cls(times, gap, step=gap * np.ceil(np.ptp(times) / gap / most_steps))

    @cached_property
    def span(self) -> float:
        return float(np.ptp(self.times))

    @cached_property
    def steps(self) -> Array:
        """The step of each time."""
        back = ((self.times.max() - self.times + self.gap / 2) // self.step).astype(np.int64)
        return np.asarray(back.max() - back)

    @cached_property
    def n_steps(self) -> int:
        return int(self.steps.max()) + 1

    def shows(self, cycle: float, n_cycles: float) -> bool:
        """Return whether the times cover so many of a cycle, and fall in several parts of it."""
        return self.span >= n_cycles * cycle and self.gap < cycle / 1.9


class FittedLevel(NamedTuple):
    """A level, and what its fit found out about the training rows."""

    level: Level
    of_rows: Array  # [row, channel]: each one's level, with `Effects` and without brief shocks
    importances: Array  # of each row, by the size of its series
    dynamics: list[Dynamics]  # of the common level and of the series' own, for the first channel


class _Stage(NamedTuple):
    """The fit of one channel, either of the common level or of all the series' own."""

    dynamics: Dynamics
    effects: Array  # [series, input]
    states: Array  # [series, state]
    covariance: Array
    path: Array  # [series, step]


def fit_level(
    response: Response,
    grid: Grid,
    time_column: int,
    series: Series,
    covariates: Covariates,
    settings: ForecastSettings,
) -> FittedLevel:
    """Return the level at the last time of the `response`'s rows."""
    places = series.places(response.rows.table)
    n_series = len(series) + 1
    column = response.rows.table.schema.columns[time_column]
    waves, n_yearly = _waves(grid, column, settings)
    inputs = np.vstack([*waves, covariates.inputs])
    response.ignore_slips(places, settings.slip_share, settings.slip_ranges)
    levels = _coarse_levels(
        response, places * _N_STRETCHES + grid.steps * _N_STRETCHES // grid.n_steps
    )
    coarse_levels = levels.copy()
    shapes = np.zeros_like(levels)
    importances = np.ones(n_series)
    if response.is_factor:  # errors are relative, but those of a large series matter more
        importances = means_by(places, n_series, np.exp(levels[:, 0]), response.weights[:, 0])
        importances = importances.clip(1e-6)

    channels = [
        _Channel(
            grid,
            places,
            importances,
            inputs,
            len(waves),
            n_yearly,
            float(response.saturates),
            settings,
        )
        for _ in levels.T
    ]
    for _ in range(settings.linear_passes if response.is_linear else settings.passes):
        if response.saturates:
            levels = coarse_levels.copy()
        changes, weights = response.observe(levels, shapes)
        for k, channel in enumerate(channels):
            change = bound_changes(changes[:, k], weights[:, k], channel.cells, response)
            levels[:, k], shapes[:, k] = channel.fit(
                levels[:, k] + shapes[:, k] + change, weights[:, k]
            )
        if response.is_factor:
            levels = levels.clip(-LARGEST_LOG_FACTOR, LARGEST_LOG_FACTOR)
            shapes = shapes.clip(-LARGEST_LOG_FACTOR, LARGEST_LOG_FACTOR)

    has_rows = np.bincount(places, minlength=n_series)[:-1] > 0
    level = _last_level(channels, response, grid, time_column, series, has_rows, covariates)
    dynamics = [stage.dynamics for stage in channels[0].stages]
    levels -= np.column_stack([channel.brief_shocks() for channel in channels])
    levels += level.effects.of_values(covariates.curve_values)
    levels = round_states(levels[..., None], response)
    return FittedLevel(level, levels[..., 0], importances[places], dynamics)


def _last_level(
    channels: "list[_Channel]",
    response: Response,
    grid: Grid,
    time_column: int,
    series: Series,
    has_rows: Array,
    covariates: Covariates,
) -> Level:
    """Return what a model keeps of the fitted channels. `has_rows` is a mask of the `series`."""
    stages = list(zip(*(channel.stages for channel in channels), strict=True))  # [stage][channel]
    own = np.stack([stage.states for stage in stages[1]], axis=1)
    common = np.concatenate([stage.states for stage in stages[0]])
    for k in range(len(channels)):
        states = guess_absent_series(common[k] + own[:-1, k], series, has_rows, response.is_factor)
        own[:-1, k] = states - common[k]
    slopes = np.concatenate([stage.effects for stage in stages[0]]).T
    n_waves = len(slopes) - len(covariates.inputs)
    effects = covariates.to_effects(slopes[n_waves:])
    return Level(
        time_column=time_column,
        last=float(grid.times.max() - (grid.step - grid.gap) / 2),  # the middle of the last step
        step=float(grid.step),
        series=series,
        timescales=stages[0][0].dynamics.timescales * grid.step,
        common=round_states(common, response),
        own=round_states(own, response),
        units=response.units,
        is_factor=response.is_factor,
        effects=effects._replace(heights=_rounded(effects.heights)),
        filters=Filters(
            noise=_stack(stages, lambda stage: stage.dynamics.noise),
            process=_stack(stages, lambda stage: stage.dynamics.process),
            covariance=_stack(stages, lambda stage: stage.covariance),
            newcomer=_stack(stages, lambda stage: stage.dynamics.newcomer),
        ),
    )


def means_by(keys: Array, n_keys: int, values: Array, weights: Array) -> Array:
    """Return the weighted mean of the `values` with each key, or 0 if there are none."""
    totals = np.bincount(keys, weights, n_keys)
    return np.asarray(np.bincount(keys, weights * values, n_keys) / totals.clip(1e-300))


def round_states(states: Array, response: Response) -> Array:
    """Return states as a model stores them."""
    states = _rounded(states)
    if response.is_factor:
        states[..., 0] = states[..., 0].clip(-LARGEST_LOG_FACTOR, LARGEST_LOG_FACTOR)
    return states


class _Channel:
    """Fits the common level of one channel, and then what each series adds to it."""

    def __init__(
        self,
        grid: Grid,
        places: Array,
        importances: Array,
        inputs: Array,
        n_waves: int,
        n_yearly: int,
        least_noise: float,
        settings: ForecastSettings,
    ) -> None:
        self._grid = grid
        self._places = places
        self._importances = importances
        self._inputs = inputs
        self._n_yearly = n_yearly  # the first inputs, whose effects may differ by series
        self._least_noise = least_noise
        self._n_waves = n_waves
        self._settings = settings
        self._means: Array | None = None
        self.cells = places * grid.n_steps + grid.steps
        self.common: _Stage = None  # type: ignore[assignment]
        self.own: _Stage | None = None

    def fit(self, values: Array, weights: Array) -> tuple[Array, Array]:
        """Return each row's level, and the effects of its inputs. Go on from the last call."""
        steps = self._grid.steps
        n_steps = self._grid.n_steps
        places = self._places
        n_series = len(self._importances)
        if self._means is None:
            self._means = self._series_means(values, weights)
        inputs = np.zeros((1, n_steps, len(self._inputs)))
        for i, column in enumerate(self._inputs):
            inputs[0, :, i] = means_by(steps, n_steps, column, weights)
        cells = to_cells(steps, (1, n_steps), values - self._means[places], weights)
        scatter = self._scatter(values, weights)
        self.common = self._fit_stage(cells, inputs, scatter, np.ones(1), self.common)
        levels = self.common.path[0, steps]
        effects = self.common.effects[0] @ self._inputs
        if n_series == 1:
            return levels, effects

        yearly = np.broadcast_to(inputs[..., : self._n_yearly], (n_series, n_steps, self._n_yearly))
        cells = to_cells(self.cells, (n_series, n_steps), values - levels - effects, weights)
        scatter = Scatter.none(self._n_yearly)
        self.own = self._fit_stage(cells, yearly, scatter, self._importances, self.own)
        effects += np.einsum("ri,ir->r", self.own.effects[places], self._inputs[: self._n_yearly])
        return levels + self.own.path[places, steps], effects

    @property
    def stages(self) -> tuple[_Stage, _Stage]:
        """The common level, and the series' own."""
        return self.common, self.own or _no_stage(self.common)

    def brief_shocks(self) -> Array:
        """Return the part of each row's common level that soon passes, such as a holiday's.

        It is left to the shape, which learns it if it recurs.
        """
        path = self.common.path[0]
        n_steps = self._grid.n_steps
        slow = ndimage.gaussian_filter1d(path, n_steps * self._settings.brief_span, mode="nearest")
        return np.asarray(
            self._passing_share(self.common.dynamics) * (path - slow)[self._grid.steps]
        )

    def _passing_share(self, dynamics: Dynamics) -> float:
        return dynamics.passing_share(self._grid.n_steps * self._settings.longest_lag / 2)

    def _scatter(self, values: Array, weights: Array) -> Scatter:
        codes, cells = pd.factorize(self.cells)
        if len(cells) == len(codes):
            return Scatter.none(len(self._inputs))
        deviations = np.vstack([values, self._inputs])
        for row in deviations:
            row -= means_by(codes, len(cells), row, weights)[codes]
        deviations *= np.sqrt(weights)
        # The rows of a cell share much of their luck, so together they count as one at most.
        evidence = len(cells) * (1 - len(cells) / len(codes))
        return Scatter(deviations @ deviations.T, evidence)

    def _series_means(self, values: Array, weights: Array) -> Array:
        """Return how each series differs from the others of its time, as they come and go."""
        n_series = len(self._importances)
        if n_series == 1:
            return np.zeros(1)
        steps = self._grid.steps
        means = means_by(self._places, n_series, values, weights)
        for _ in range(3):
            common = means_by(steps, self._grid.n_steps, values - means[self._places], weights)
            means = means_by(self._places, n_series, values - common[steps], weights)
        return means

    def _fit_stage(
        self,
        cells: Cells,
        inputs: Array,
        scatter: Scatter,
        importances: Array,
        previous: _Stage | None,
    ) -> _Stage:
        def left_by(effects: Array) -> Array:
            return np.asarray(cells.values - (inputs @ effects[..., None])[..., 0])

        cells = cells._replace(least_noise=self._least_noise)
        effects = first_effects(cells, inputs, scatter) if previous is None else previous.effects
        dynamics = Dynamics.of(cells._replace(values=left_by(effects)), importances, self._settings)
        if inputs.shape[2]:
            effects = fit_effects(cells, inputs, scatter, dynamics)
        if inputs.shape[2] > self._n_waves:
            share = self._passing_share(dynamics)
            effects = pool_effects(
                cells, inputs, scatter, effects, first=self._n_waves, share=share
            )
        filtered = dynamics.filter(left_by(effects)[..., None], cells.weights)
        covariance = np.average(
            filtered.covariances, axis=0, weights=cells.weights.sum(axis=1) + 1e-300
        )
        return _Stage(dynamics, effects, filtered.states[..., 0], covariance, filtered.smoothed)


def _no_stage(common: _Stage) -> _Stage:
    """Return the own level of a table's only series, which is 0 for certain."""
    dynamics = common.dynamics
    still = Dynamics(dynamics.shock_steps, dynamics.slope_steps, 1.0, 0 * dynamics.variances, 0.0)
    return common._replace(
        dynamics=still,
        states=0 * common.states,
        covariance=0 * common.covariance,
    )


def to_cells(keys: Array, shape: tuple[int, int], values: Array, weights: Array) -> Cells:
    n_cells = shape[0] * shape[1]
    means = means_by(keys, n_cells, values, weights)
    return Cells(means.reshape(shape), np.bincount(keys, weights, n_cells).reshape(shape))


def _coarse_levels(response: Response, keys: Array) -> Array:
    """Return ``[row, channel]``: the best constant for the rows of each key."""
    levels = np.zeros((len(keys), len(response.units)))
    n_keys = int(keys.max()) + 1
    for _ in range(1 if response.is_linear else 6):
        changes, weights = response.observe(levels, np.zeros_like(levels))
        for k in range(levels.shape[1]):
            change = means_by(keys, n_keys, changes[:, k], weights[:, k])
            if response.is_factor:
                change = np.log1p(change.clip(-0.6))
            elif not response.is_linear:  # held back, or a stretch with no event would run off
                totals = np.bincount(keys, weights[:, k], n_keys)
                here = means_by(keys, n_keys, levels[:, k], weights[:, k])
                change = ((totals * change - here / 4) / (totals + 1 / 4)).clip(-2, 2)
            levels[:, k] += change[keys]
    return levels


def bound_changes(changes: Array, weights: Array, cells: Array, response: Response) -> Array:
    """Return the rows' changes, so bounded that a flat loss cannot throw a cell's level far."""
    if response.loss.is_of_errors:
        return changes
    codes = pd.factorize(cells)[0]
    means = means_by(codes, len(codes), changes, weights)
    largest = LARGEST_STEP + 4 / np.sqrt(np.bincount(codes, weights, len(codes)).clip(1e-12))
    return np.asarray(changes - (means - means.clip(-largest, largest))[codes])


def _waves(grid: Grid, column: Column, settings: ForecastSettings) -> tuple[list[Array], int]:
    """Return sines and cosines of the cycles that a date spans, and how many are of the year."""
    waves: list[Array] = []
    n_yearly = 0
    if column.kind != "datetime":
        return waves, n_yearly
    for cycle in (YEAR, 7 * DAY, DAY):
        n_cycles = settings.fewest_years if cycle == YEAR else settings.fewest_cycles
        if grid.shows(cycle, n_cycles) and grid.step < 8 * cycle:
            angles = 2 * np.pi * ((grid.times + column.origin) % cycle) / cycle
            orders = range(1, min(settings.n_waves, int(cycle / grid.gap / 1.9)) + 1)
            waves += [wave(order * angles) for order in orders for wave in (np.sin, np.cos)]
        if cycle == YEAR:
            n_yearly = len(waves)
    return waves, n_yearly


def _stack(stages: list[tuple[_Stage, ...]], part: Callable[[_Stage], Any]) -> Array:
    return np.array([[part(stage) for stage in row] for row in stages], np.float32).astype(float)


def _rounded(values: Array) -> Array:
    return np.rint(values * _PRECISION) / _PRECISION
