"""The two candidates for later rows, trained on all of a dated table or on its earlier rows."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gbtrees.features.feature_set import FeatureSet
from gbtrees.features.kinds.arithmetic import Arithmetic
from gbtrees.features.kinds.calendar import CalendarParts
from gbtrees.features.kinds.ridge import RidgeScores
from gbtrees.model.ensemble import Ensemble
from gbtrees.model.forecast import Forecast
from gbtrees.model.model import Model
from gbtrees.model.series import Series
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import DAY_OF_MONTH, DIFFERENCE, MONTH_AND_DAY, TIME_OF_DAY, WEEKDAY
from gbtrees.ops.randomness import derive_key
from gbtrees.tasks.losses.base import Link
from gbtrees.training.dataset import Dataset, Part, sample_of
from gbtrees.training.feature_search.search import add_scores
from gbtrees.training.finishing.step import Fit
from gbtrees.training.finishing.unseen_missing import choose_sides_for_blanks, find_gaps
from gbtrees.training.forecasting.covariates import Covariates
from gbtrees.training.forecasting.levels import FittedLevel, Grid, fit_level
from gbtrees.training.forecasting.panels import find_series
from gbtrees.training.forecasting.responses import factor_sizes, response_of
from gbtrees.training.forecasting.time_order import DAY, YEAR
from gbtrees.training.learners.trees import quick_fit
from gbtrees.training.plan import BagSettings
from gbtrees.training.splits import hold_outs
from gbtrees.training.training_set import TrainingSet, fit_link


class Trained(NamedTuple):
    """A forecast that has no weight for the ordinary trees yet."""

    forecast: Forecast
    fitted_level: FittedLevel | None
    length: float  # of its shape's members: their rounds times their learning rate


class Forecaster:
    """`rows` have the user's `y`, and a time each. `ordinary` is the model of all the rows."""

    def __init__(self, ordinary: Model, fit: Fit, rows: Part, column: int) -> None:
        self._ordinary = ordinary
        self._fit = fit
        self._column = column
        self.settings = fit.plan.tuning.forecast
        self._loss = fit.data.target.loss
        self._link = fit.rows.link
        self._sizes = factor_sizes(rows, self._loss)
        self._has_level = (
            self._loss.is_of_rows and len(self._link.base) <= self.settings.most_logits
        )
        self.rows = rows
        self.times = rows.table.column(column)

    def train(self, chosen: Array, length: float | None = None, n_threads: int = 1) -> Trained:
        """Return the level and shape of some rows. With a `length`, the shape is a quick one."""
        settings = self.settings
        rows = self.rows.take(chosen)
        n_cells = min(settings.most_cells, settings.cells_per_row * len(rows))
        most_steps = min(settings.most_steps, max(n_cells // (len(self._series) + 1), 32))
        grid = Grid.of(self.times[chosen], most_steps)
        weights = np.exp2((grid.times - grid.times.max()) / grid.span / settings.half_life)
        fitted = None
        link = self._link
        if self._has_level:
            response = response_of(rows, self._loss, link, self._sizes)
            covariates = self._find_covariates(rows)
            fitted = fit_level(response, grid, self._column, self._series, covariates, settings)
            rows = response.without(fitted.of_rows)
            weights *= fitted.importances
        weights *= 1 if rows.weights is None else rows.weights
        rows = replace(rows, weights=(weights / weights.mean()).clip(1e-20).astype(np.float32))
        if fitted is not None and self._loss.is_of_errors:
            link = fit_link(Dataset.of(rows), self._loss, self._fit.rows.key, self._fit.plan.tuning)
        shape, length = self._fit_shape(self._training_set(rows, link, n_threads), grid, length)
        end = float(grid.times.max())
        forecast = Forecast(self._column, end, 0.0, shape, None if fitted is None else fitted.level)
        return Trained(forecast, fitted, length)

    def train_ordinary(self, chosen: Array) -> Ensemble:
        """Return a quick stand-in for the ordinary trees, which has seen only some of the rows."""
        ordinary = self._ordinary
        rows = self._training_set(self.rows.take(chosen), self._link, n_threads=1)
        features = ordinary.features.without(
            np.arange(ordinary.features.n_direct, len(ordinary.features))
        )
        if (time := features.of_values.get(self._column)) is not None:
            edges = features.edges_of(time)
            features = features.with_edges({time: edges[edges < self.times[chosen].max()]})
        features = self._with_scores(rows, features)
        n_rounds = len(ordinary.rounds) / len(np.unique(ordinary.members))
        settings = self._quick_settings(n_rounds * ordinary.parameters.learning_rate)
        context = replace(self._fit.context.for_samples(), n_threads=1)
        return quick_fit(rows, features, settings, context).ensemble_of(0)

    def row_variance(self, trained: Trained) -> float:
        """Return the variance of a row about a forecast of all the rows, in the level's units."""
        assert trained.fitted_level is not None
        some = sample_of(len(self.rows), self._fit.plan.tuning.samples.small, self._fit.rows.key)
        rows = self.rows.take(some)
        response = response_of(rows, self._loss, self._link, self._sizes)
        shapes = response.shapes_of(trained.forecast.shape.raw(rows.table))
        changes, weights = response.observe(trained.fitted_level.of_rows[some], shapes)
        variance = np.average(changes[:, 0] ** 2, weights=weights[:, 0] + 1e-300)
        # A level that follows each row leaves nothing, but then its next step is unknown too.
        one_step = sum(
            part.unforeseen_variances(np.ones(1)) for part in trained.fitted_level.dynamics
        )
        return float(variance + np.sum(one_step) + 1e-12)

    def _fit_shape(
        self, rows: TrainingSet, grid: Grid, length: float | None
    ) -> tuple[Ensemble, float]:
        features = self._shape_features(rows, grid)
        context = replace(self._fit.context.for_samples(), n_threads=rows.most_threads)
        if length is not None:
            return quick_fit(
                rows, features, self._quick_settings(length), context
            ).ensemble(), length

        # Whole stretches are held out, or the luck of one day's rows would pass for a season.
        data = rows.data
        if self._loss.is_of_rows:
            stretches = grid.steps // -(-grid.n_steps // self.settings.n_stretches)
            data = data.map(lambda part: replace(part, groups=stretches))
        folds = hold_outs(data, derive_key(rows.key, "forecast"), rows.tuning)
        parameters = self._fit.plan.parameters
        changes = self.settings.parameters | {
            "n_bags": min(parameters.n_bags, self.settings.parameters["n_bags"]),
            "learning_rate": min(parameters.learning_rate * self.settings.haste, 0.5),
            "n_estimators": min(self._ordinary.n_rounds + 50, parameters.n_estimators),
            "early_stopping": folds.n_places > 1,
        }
        settings = self._fit.plan.settings.changed(changes, stops_outputs_apart=False)
        bag = quick_fit(rows, features, settings, context, folds if folds.n_places > 1 else None)
        shape = choose_sides_for_blanks(bag.ensemble(), rows.data, find_gaps(rows.data))
        return shape, len(shape.rounds) / bag.n_trained * settings.parameters.learning_rate

    def _shape_features(self, rows: TrainingSet, grid: Grid) -> FeatureSet:
        """Return the ordinary features, without the time, or cycles that the rows do not span."""
        settings = self.settings
        is_spanned = {
            TIME_OF_DAY: grid.shows(DAY, settings.fewest_cycles),
            WEEKDAY: grid.shows(7 * DAY, settings.fewest_cycles),
            DAY_OF_MONTH: grid.shows(YEAR / 12, 3 * settings.fewest_cycles) and grid.gap < 8 * DAY,
            MONTH_AND_DAY: grid.shows(YEAR, settings.fewest_years),
        }
        parts = [part for part in is_spanned if is_spanned[part]]
        features = self._ordinary.features
        is_shown = ~self._is_of_time | features.mask(
            lambda block: isinstance(block, CalendarParts) and np.isin(block.parts, parts)
        )
        is_shown[features.n_direct :] = False
        if not is_shown.any():  # a feature of one bucket, on which trees stay single leaves
            return features.without(np.arange(1, len(features))).with_edges({0: np.empty(0)})
        features = features.without(np.flatnonzero(~is_shown))
        if any(block.reads_targets for block in features.blocks):
            features = rows.training_buckets(features)[1]
        return self._with_scores(rows, features)

    def _with_scores(self, rows: TrainingSet, features: FeatureSet) -> FeatureSet:
        has_scores = any(self._ordinary.features.of_kind(RidgeScores))
        return add_scores(rows, features) if has_scores else features

    def _quick_settings(self, length: float) -> BagSettings:
        """Return those of one member that gets as far in few rounds."""
        settings = self.settings
        n_rounds = min(
            max(length / settings.quick_rate, 1 + 8 * min(length, 1)), settings.most_quick_rounds
        )
        changes = {
            "n_bags": 1,
            "n_estimators": int(n_rounds),
            "learning_rate": min(length / int(n_rounds), 0.5),
            "early_stopping": False,
        }
        return self._fit.plan.settings.changed(changes)

    def _training_set(self, rows: Part, link: Link, n_threads: int) -> TrainingSet:
        loss = self._loss.linked(link)
        training = self._fit.rows.of_part(rows.with_targets(loss, link))
        return replace(training, loss=loss, link=link, most_threads=n_threads)

    @cached_property
    def _series(self) -> Series:
        """A column with a monotone constraint names none, since their levels would break it."""
        if not self._has_level or self.rows.table.sparse is not None:
            return Series()
        directions = self._fit.rows.constraints.directions
        columns = [
            j
            for j in np.flatnonzero(self._ordinary.column_gains()).tolist()
            if j != self._column and not (directions and directions[j])
        ]
        loss = self._fit.rows.loss
        targets = loss.level_targets(self.rows.with_targets(loss, self._link).y).astype(np.float64)
        return find_series(self.rows, self.times, targets, columns, self.settings)

    def _find_covariates(self, rows: Part) -> Covariates:
        columns = self._ordinary.schema.columns
        dates = [j for j, column in enumerate(columns) if column.kind == "datetime"]
        return Covariates.of(
            model=self._ordinary,
            table=rows.table,
            times=rows.table.column(self._column),
            series=self._series,
            unwanted={self._column, *self._series.columns, *dates},
            settings=self.settings,
            are_factors=self._sizes is not None,
        )

    @cached_property
    def _is_of_time(self) -> Array:
        """Whether each feature moves with the time. The time between two dates does not."""
        features = self._ordinary.features
        is_difference = features.mask(
            lambda block: isinstance(block, Arithmetic) and block.operators == DIFFERENCE
        )
        has_two_dates = [
            all(features.schema.columns[j].kind == "datetime" for j in columns)
            for columns in features.sources
        ]
        reads_time = np.array([self._column in columns for columns in features.sources])
        return np.asarray(reads_time & ~(is_difference & has_two_dates))
