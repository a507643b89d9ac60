"""Training the trees for the future: choices are validated forward, then all rows are trained on.

No one treatment of time suits every table. So a *plan* starts from the cautious one, and each
change to it is kept if a quick fit on earlier rows then predicts later rows better.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from gbtrees.features.block import NewFeatures
from gbtrees.features.edges import edges_of
from gbtrees.features.feature_set import FeatureSet
from gbtrees.features.kinds.arithmetic import Arithmetic
from gbtrees.features.kinds.calendar import CalendarParts
from gbtrees.features.kinds.columns import Values
from gbtrees.model.editing import add_features, join_eras
from gbtrees.model.ensemble import Ensemble
from gbtrees.model.forecast import Forecast
from gbtrees.model.model import Model
from gbtrees.model.record import VALIDATION
from gbtrees.model.terms.trend import Series, Trend
from gbtrees.ops import features as kinds
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.runtime.threads import parallel_map
from gbtrees.ops.trees.ensemble import FEATURE, HIGH
from gbtrees.training.bag import Bag
from gbtrees.training.blending import HeldOut, predict_sample
from gbtrees.training.dataset import Dataset, Part
from gbtrees.training.finishing.step import Finished, Fit
from gbtrees.training.finishing.unseen_missing import choose_sides_for_blanks, find_gaps
from gbtrees.training.forecasting.time_order import FEWEST_TIMES, YEAR
from gbtrees.training.forecasting.trends import Chains, find_series, fit_chains
from gbtrees.training.learners.trees import quick_fit
from gbtrees.training.splits import forward_splits

_MOST_ROWS, _TRIAL_ROWS, _PROBE_ROWS, _CALIBRATION_ROWS = 500_000, 100_000, 50_000, 10_000
_PROBE_LEAVES = 31
_PROBE: dict[str, Any] = {"n_estimators": 120, "learning_rate": 0.25, "n_iter_no_change": 10}
_MOST_MEMBERS = 4
_LEAST_GAIN = 0.004  # of the forward loss
_STEADY_MARGIN = 3.0  # real trends turn, so one that never fades must be this many times better
_TIME_STEPS, _MOST_PIECES = 24, 12
_MOST_TREND_LOGITS = 16
_HALF_LIFE = 0.25  # of the training period
_DAY = 86_400
_CYCLES = {kinds.TIME_OF_DAY: _DAY, kinds.WEEKDAY: 7 * _DAY, kinds.DAY_OF_MONTH: YEAR / 12}
_SURE_CYCLES, _FEWEST_CYCLES = 1.95, 1.3  # for a calendar part to be used unasked, and to be tried


class Plan(NamedTuple):
    season: str  # how finely trees see the time of year: "none", "months" or "days"
    trend: str = "none"  # or "line", or "curve"
    recent_level: bool = False  # trees see the time in coarse steps, and keep to the last
    recent_weights: bool = False
    day_of_month: bool = False
    combinations: bool = True  # of columns, as the trees for the past have them


class _Slope(NamedTuple):
    """The arguments of `Chains.carried`."""

    n_pieces: int = _MOST_PIECES
    overall: float = 0.5
    own: float = 0.5
    is_steady: bool = False


class _Fold(NamedTuple):
    """A forward split, and how a plan did on it."""

    later: Array  # the positions of its held-out rows
    end: float  # of its training rows
    chains: Chains | None
    logits: Array  # of the held-out rows, without the trend
    losses: list[float]  # after each round


class Trial(NamedTuple):
    loss: float
    slope: _Slope
    folds: list[_Fold]


def add_forecast(past: Model, held_out: HeldOut | None, fit: Fit) -> Finished:
    """Give the model a forecast, and record how such forecasts did, if it has enough times."""
    column = fit.plan.preparation.time_column
    if column is None or fit.rows.has_fixed_features:
        return past, held_out
    given = fit.data.rows
    key = derive_key(fit.rows.key, "forecast")
    first_member = past.record.parameters.n_members
    rows = fit.rows.data.sample(_MOST_ROWS, key).gather()
    is_dated = np.flatnonzero(np.isfinite(rows.table.column(column)))
    rows, given_rows = rows.take(is_dated), given.sample(_MOST_ROWS, key).gather().take(is_dated)
    times = rows.table.column(column)
    has_enough = len(np.unique(times)) >= FEWEST_TIMES
    splits = forward_splits(times) if has_enough else []
    if not splits or any(np.ptp(times[earlier]) == 0 for earlier, _ in splits):
        return past, held_out
    end = max(given.tables.collect(lambda table: _last(table.column(column))))
    added = _added_features(past.features, column, times, end, fit.rows.max_bins)
    wider = add_features(past, added)
    search = _Search(
        fit, wider.features, range(past.features.n_direct, wider.features.n_direct), column, rows
    )
    plan = search.sampled(_PROBE_ROWS, key).choose()
    tried = search.sampled(_TRIAL_ROWS, key)
    trial = tried.attempt(plan, {})
    future, chains = search.train(plan, trial)
    if chains is not None:
        future = replace(future, terms=(_ending_at(chains.carried(*trial.slope), end),))
    drift = tried.drift(plan, trial, chains)
    forecast = Forecast(column, end, first_member, search.added, plan._asdict(), drift)
    model = join_eras(wider, future, forecast)
    if fit.data.validation is not None:
        held_out = predict_sample(model, fit.data.validation, fit.rows)
    later = tried.held_out(trial, Dataset.of(given_rows).sample(_TRIAL_ROWS, key).gather())
    return model, held_out and held_out._replace(future=later)


def _last(times: Array) -> float:
    return float(times[np.isfinite(times)].max(initial=-np.inf))


def _ending_at(trend: Trend, end: float) -> Trend:
    return replace(trend, end=end, levels=trend.levels + trend.slopes * (end - trend.end))


def _added_features(
    features: FeatureSet, column: int, times: Array, end: float, max_bins: int
) -> list[NewFeatures]:
    """Return the gate, the time in coarse steps, and for dates their month."""
    edges = [np.array([end]), edges_of(times.copy(), min(_TIME_STEPS, max_bins))]
    added = [NewFeatures(Values.of([(column,), (column,)]), edges)]
    if _is_part(features, column, [kinds.MONTH_AND_DAY]).any():
        months = [np.arange(1, 12) * 100 + 50.0]
        added.append(NewFeatures(CalendarParts.of([(column, kinds.MONTH_AND_DAY)]), months))
    return added


def _is_part(features: FeatureSet, column: int, parts: list[int]) -> Array:
    """Return whether each feature is one of some calendar parts of a column."""
    is_part = np.zeros(len(features), bool)
    for block, ids in features.of_kind(CalendarParts):
        is_part[ids] = (block.columns == column) & np.isin(block.parts, parts)
    return is_part


@dataclass(frozen=True)
class _Search:
    fit: Fit
    features: FeatureSet  # of the whole model
    added: range
    column: int
    rows: Part  # with `y` as the loss takes it

    def sampled(self, size: int, key: int) -> "_Search":
        return replace(self, rows=Dataset.of(self.rows).sample(size, key).gather())

    def choose(self) -> Plan:
        is_seasonal = len(self.added) > 2 and self._span >= _SURE_CYCLES * YEAR
        best = Plan("months" if is_seasonal else "none")
        least = self.attempt(best, _PROBE).loss
        for change in self._changes():
            plan = best._replace(**change)
            if plan != best and (
                loss := self.attempt(plan, _PROBE).loss
            ) < least - _LEAST_GAIN * abs(least):
                best, least = plan, loss
        return best

    def _changes(self) -> Iterator[dict[str, Any]]:
        if self._may_have_trend:
            yield {"trend": "line"}
            if self._count_pieces("curve", self._span) > 1:
                yield {"trend": "curve"}
        if len(self.added) > 2 and self._span >= _FEWEST_CYCLES * YEAR:
            yield from ({"season": "months"}, {"season": "days"})
        yield from ({"recent_level": True}, {"recent_weights": True})
        if _is_part(self.features, self.column, [kinds.DAY_OF_MONTH]).any():
            yield {"day_of_month": True}
        if self._is_combination.any():
            yield {"combinations": False}

    def attempt(self, plan: Plan, changes: dict[str, Any]) -> Trial:
        """Fit one member on each forward split, with these `changes` to the parameters."""
        if (
            "n_estimators" in changes
            and self.fit.plan.parameters.n_estimators < changes["n_estimators"]
        ):
            changes = {}
        if changes and (self.fit.plan.parameters.max_leaf_nodes or 0) > _PROBE_LEAVES:
            changes = changes | {"max_leaf_nodes": _PROBE_LEAVES}
        splits = forward_splits(self._times)
        n_threads = self.fit.context.n_threads
        n_at_once = n_threads if self.fit.context.backend.for_probes().trains_members_at_once else 1
        folds = parallel_map(lambda split: self._fold(plan, changes, *split), splits, n_at_once)
        options = product((_MOST_PIECES, 2), (0.0, 0.5, 1.0), (0.0, 0.5, 1.0), (False, True))
        slopes = [_Slope()] if plan.trend == "none" else [_Slope(*one) for one in options]
        losses = [sum(self._loss(fold, slope) for fold in folds) for slope in slopes]
        best = np.argmin(
            np.multiply(losses, [_STEADY_MARGIN if one.is_steady else 1 for one in slopes])
        )
        return Trial(losses[best], slopes[best], folds)

    def train(self, plan: Plan, trial: Trial) -> tuple[Ensemble, Chains | None]:
        """Train on all the rows, for as many rounds as served the forward splits best."""
        asked, length = self.fit.plan.parameters, max(len(fold.losses) for fold in trial.folds)
        curves = [
            np.pad(fold.losses, (0, length - len(fold.losses)), "edge") for fold in trial.folds
        ]
        n_rounds = min(int(1.25 * (np.sum(curves, axis=0).argmin() + 1)), asked.n_estimators)
        changes = {"n_estimators": n_rounds, "early_stopping": False}
        chains, rows = self._prepared(plan, self.rows)
        features = self._features(plan)
        bag = self._fit(
            rows, None, features, changes | {"n_bags": min(asked.n_bags, _MOST_MEMBERS)}
        )
        model = choose_sides_for_blanks(bag.ensemble(), bag.rows.data, find_gaps(bag.rows.data))
        # A hidden feature has one bucket, so a split on it only sets its blanks apart.
        nodes, tested = model.trees.nodes, model.trees.nodes[:, FEATURE]
        is_moved = (tested >= 0) & (nodes[:, HIGH] == features.n_buckets[tested] - 1)
        nodes[is_moved, HIGH] = self.features.n_buckets[tested[is_moved]] - 1
        return model, chains

    def drift(self, plan: Plan, trial: Trial, chains: Chains | None) -> float:
        """Return `Forecast.drift`: how the slope has turned, over the size of forward errors."""
        if not self._may_have_trend:
            return 0.0
        chains = chains or self._prepared(plan._replace(trend="line"), self.rows)[0]
        gradients, hessians, _ = self._derivatives(trial.folds[-1], trial.slope)
        error = np.sqrt((gradients.astype(float) ** 2).mean()) / hessians.mean(dtype=float)
        assert chains is not None
        return float(np.float32(np.nan_to_num(chains.turns.mean() / (error or np.inf))))

    def held_out(self, trial: Trial, given: Part) -> HeldOut:
        """Return a sample of the rows of the forward splits, as they were predicted."""
        parts = []
        for fold in trial.folds:
            some = slice(None, None, len(fold.later) // _CALIBRATION_ROWS + 1)
            rows = fold.later[some]
            parts.append(
                (rows, self._logits(fold, trial.slope)[some], self._times[rows] - fold.end)
            )
        positions, logits, horizons = map(np.concatenate, zip(*parts, strict=True))
        data = given.take(positions)
        return HeldOut(data, self.fit.rows.link.raw(logits, data.offsets), horizons=horizons)

    def _fold(self, plan: Plan, changes: dict[str, Any], earlier: Array, later: Array) -> _Fold:
        chains, rows = self._prepared(plan, self.rows.take(earlier))
        end, held = float(self._times[earlier].max()), self.rows.take(later)
        fold = _Fold(later, end, chains, np.zeros((len(later), 1)), [])
        held = self._with_offsets(held, self._logits(fold, _Slope()))
        changes = changes | {"n_bags": 1, "early_stopping": True}
        bag = self._fit(rows, held, self._features(plan), changes)
        logits = bag.ensemble_of(0).predictor.logits(held.table, 1)
        return fold._replace(logits=logits, losses=bag.members[0].curves[VALIDATION])

    def _logits(self, fold: _Fold, slope: _Slope) -> Array:
        if fold.chains is None:
            return fold.logits
        table, horizons = self.rows.table.take(fold.later), self._times[fold.later] - fold.end
        return fold.logits + fold.chains.carried(*slope).at(table, horizons)

    def _loss(self, fold: _Fold, slope: _Slope) -> float:
        if self.fit.rows.loss.is_path_dependent:
            return min(fold.losses)
        return float(np.nan_to_num(self._derivatives(fold, slope)[2].mean(dtype=float), nan=np.inf))

    def _derivatives(self, fold: _Fold, slope: _Slope) -> tuple[Array, Array, Array]:
        link, held = self.fit.rows.link, self.rows.take(fold.later)
        logits = self._logits(fold, slope) + (link.start(len(held), held.offsets) - link.base)
        return held.derivatives(self.fit.rows.loss, logits)

    def _prepared(self, plan: Plan, rows: Part) -> tuple[Chains | None, Part]:
        """Return the level of some training rows, and those rows with it as their offset."""
        times, chains = rows.table.column(self.column), None
        if plan.trend != "none":
            has_seasons = len(self.added) > 2 and np.ptp(times) >= _FEWEST_CYCLES * YEAR
            shape = self._series, self._count_pieces(plan.trend, np.ptp(times)), has_seasons
            chains = fit_chains(rows, self.column, *shape, self.fit.rows.loss, self.fit.rows.link)
            rows = self._with_offsets(rows, chains.logits(rows.table, times))
        if plan.recent_weights:
            weights = np.exp2((times - times.max()) / (_HALF_LIFE * self._span))
            weights *= 1 if rows.weights is None else rows.weights
            rows = replace(rows, weights=(weights / weights.mean()).clip(1e-30).astype(np.float32))
        return chains, rows

    def _with_offsets(self, rows: Part, logits: Array) -> Part:
        if not logits.any():
            return rows
        offsets = logits * self.fit.rows.link.scale + (0 if rows.offsets is None else rows.offsets)
        return replace(rows, offsets=offsets)

    def _count_pieces(self, trend: str, span: float) -> int:
        """A piece is at least a year long if the year has seasons, or it would follow them."""
        is_seasonal = len(self.added) > 2 and self._span >= _FEWEST_CYCLES * YEAR
        most = int(span / YEAR + 0.25) if is_seasonal else len(self.rows) // 30
        return 1 if trend == "line" else min(max(most, 1), _MOST_PIECES)

    def _fit(
        self, rows: Part, held: Part | None, features: FeatureSet, changes: dict[str, Any]
    ) -> Bag:
        settings = self.fit.plan.settings.changed(changes, overshoot=1.0, stops_outputs_apart=False)
        context = self.fit.context.for_samples()
        if held is None:
            return quick_fit(self.fit.rows.of_part(rows), features, settings, context)
        context = replace(context, n_threads=1)
        return quick_fit(self.fit.rows.of_part(rows), features, settings, context, Dataset.of(held))

    def _features(self, plan: Plan) -> FeatureSet:
        """Return the model's features without its scores. Those that `plan` hides have no edges."""
        features, n_direct = self.features, self.added.stop
        parts = [p for p, cycle in _CYCLES.items() if self._span >= _SURE_CYCLES * cycle]
        parts = [p for p in parts if p != kinds.DAY_OF_MONTH or plan.day_of_month]
        parts += [kinds.MONTH_AND_DAY] * (plan.season == "days")
        is_shown = ~self._is_of_time | _is_part(features, self.column, parts)
        is_shown &= plan.combinations | ~self._is_combination
        is_shown[self.added] = [False, plan.recent_level, plan.season != "none"][: len(self.added)]
        past = features.without(self.added)
        allowed = self.fit.plan.allowed_features(self.fit.plan.parameters.bags[0], past)
        is_shown[: self.added.start] &= allowed[: self.added.start]
        direct = features.without(np.arange(n_direct, len(features)))
        return direct.with_edges(dict.fromkeys(np.flatnonzero(~is_shown).tolist(), np.empty(0)))

    @property
    def _may_have_trend(self) -> bool:
        n_logits = len(self.fit.rows.link.base)
        return self.fit.rows.loss.is_pointwise and n_logits <= _MOST_TREND_LOGITS

    @cached_property
    def _times(self) -> Array:
        return self.rows.table.column(self.column)

    @cached_property
    def _span(self) -> float:
        return float(np.ptp(self._times))

    @cached_property
    def _series(self) -> Series:
        targets = self.fit.rows.loss.level_targets(self.rows.y)
        return find_series(self.rows, self._times, targets.astype(np.float64))

    @cached_property
    def _is_of_time(self) -> Array:
        """Whether each feature moves with the time. The time between two dates does not."""
        is_difference = self.features.mask(
            lambda block: isinstance(block, Arithmetic) and block.operators == kinds.DIFFERENCE
        )
        return np.array([self.column in x for x in self.features.sources]) & ~is_difference

    @cached_property
    def _is_combination(self) -> Array:
        return np.array([len(columns) > 1 for columns in self.features.sources])
