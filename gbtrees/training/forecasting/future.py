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

from gbtrees.features.edges import edges_of
from gbtrees.features.feature_set import Definition, Features
from gbtrees.model.editing import insert_features, join_eras
from gbtrees.model.forecast import Forecast, Trend
from gbtrees.model.model import Model
from gbtrees.model.record import VALIDATION
from gbtrees.ops import features as kinds
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.runtime.threads import parallel_map
from gbtrees.ops.trees.ensemble import FEATURE, HIGH
from gbtrees.training.bag import Trainer, join_members
from gbtrees.training.booster import Member
from gbtrees.training.dataset import Dataset
from gbtrees.training.feature_search.blanks import spread_blanks
from gbtrees.training.folds import Splitter
from gbtrees.training.forecasting.time_order import FEWEST_TIMES, YEAR
from gbtrees.training.forecasting.trends import Chains, Series, find_series, fit_chains
from gbtrees.training.held_out import HeldOut
from gbtrees.training.sliced_dataset import SlicedDataset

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


def add_forecast(
    past: Model, trainer: Trainer, given: SlicedDataset, column: int
) -> tuple[Model, HeldOut | None]:
    """Return the model with a forecast, and how such forecasts did, unless the times are too few.

    `trainer` has trained `past`. `given` is its rows, with the user's `y`.
    """
    key = derive_key(trainer.featurizer.key, "forecast")
    first_member = past.record.parameters.n_members
    rows = trainer.featurizer.data.sample(_MOST_ROWS, key).gather()
    is_dated = np.flatnonzero(np.isfinite(rows.table.column(column)))
    rows, given_rows = rows.take(is_dated), given.sample(_MOST_ROWS, key).gather().take(is_dated)
    times = rows.table.column(column)
    has_enough = len(np.unique(times)) >= FEWEST_TIMES
    splits = Splitter(SlicedDataset.of(rows)).forward_splits(column) if has_enough else []
    if not splits or any(np.ptp(times[earlier]) == 0 for earlier, _ in splits):
        return past, None
    end = max(given.tables.collect(lambda table: _last(table.column(column))))
    definitions, edges = _added_features(past.features, column, times, end, trainer)
    wider, first = insert_features(past, definitions, edges)
    search = _Search(trainer, wider.features, range(first, first + len(edges)), column, rows)
    plan = search.sampled(_PROBE_ROWS, key).choose()
    tried = search.sampled(_TRIAL_ROWS, key)
    trial = tried.attempt(plan, {})
    future, chains = search.train(plan, trial)
    trend = None if chains is None else _ending_at(chains.carried(*trial.slope), end - times.max())
    forecast = Forecast(
        column,
        end,
        first_member,
        search.added,
        trend,
        plan._asdict(),
        tried.drift(plan, trial, chains),
    )
    return join_eras(wider, future, forecast), tried.held_out(
        trial, SlicedDataset.of(given_rows).sample(_TRIAL_ROWS, key).gather()
    )


def _last(times: Array) -> float:
    return float(times[np.isfinite(times)].max(initial=-np.inf))


def _ending_at(trend: Trend, delay: float) -> Trend:
    return replace(trend, levels=trend.levels + trend.slopes * delay)


def _added_features(
    features: Features, column: int, times: Array, end: float, trainer: Trainer
) -> tuple[list[Definition], list[Array]]:
    """Return the gate, the time in coarse steps, and for dates their month."""
    definitions: list[Definition] = [(kinds.VALUE, column, 0)] * 2
    edges = [np.array([end]), edges_of(times.copy(), min(_TIME_STEPS, trainer.parameters.max_bins))]
    season = kinds.CALENDAR, column, kinds.MONTH_AND_DAY
    if (features.definitions == season).all(axis=1).any():
        return [*definitions, season], [*edges, np.arange(1, 12) * 100 + 50.0]
    return definitions, edges


@dataclass(frozen=True)
class _Search:
    trainer: Trainer
    features: Features  # of the whole model
    added: range
    column: int
    rows: Dataset  # with `y` as the loss takes it

    def sampled(self, size: int, key: int) -> "_Search":
        return replace(self, rows=SlicedDataset.of(self.rows).sample(size, key).gather())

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
        kind, _, part = self.features.definitions.T
        if self._may_have_trend:
            yield {"trend": "line"}
            if self._count_pieces("curve", self._span) > 1:
                yield {"trend": "curve"}
        if len(self.added) > 2 and self._span >= _FEWEST_CYCLES * YEAR:
            yield from ({"season": "months"}, {"season": "days"})
        yield from ({"recent_level": True}, {"recent_weights": True})
        if ((kind == kinds.CALENDAR) & (part == kinds.DAY_OF_MONTH) & self._is_of_time).any():
            yield {"day_of_month": True}
        if self._is_combination.any():
            yield {"combinations": False}

    def attempt(self, plan: Plan, changes: dict[str, Any]) -> Trial:
        """Fit one member on each forward split, with these `changes` to the parameters."""
        if (
            "n_estimators" in changes
            and self.trainer.parameters.n_estimators < changes["n_estimators"]
        ):
            changes = {}
        if changes and (self.trainer.parameters.max_leaf_nodes or 0) > _PROBE_LEAVES:
            changes = changes | {"max_leaf_nodes": _PROBE_LEAVES}
        splits = Splitter(SlicedDataset.of(self.rows)).forward_splits(self.column)
        n_threads = self.trainer.featurizer.n_threads
        n_at_once = n_threads if self.trainer.backend.for_probes().trains_members_at_once else 1
        folds = parallel_map(lambda split: self._fold(plan, changes, *split), splits, n_at_once)
        options = product((_MOST_PIECES, 2), (0.0, 0.5, 1.0), (0.0, 0.5, 1.0), (False, True))
        slopes = [_Slope()] if plan.trend == "none" else [_Slope(*one) for one in options]
        losses = [sum(self._loss(fold, slope) for fold in folds) for slope in slopes]
        best = np.argmin(
            np.multiply(losses, [_STEADY_MARGIN if one.is_steady else 1 for one in slopes])
        )
        return Trial(losses[best], slopes[best], folds)

    def train(self, plan: Plan, trial: Trial) -> tuple[Model, Chains | None]:
        """Train on all the rows, for as many rounds as served the forward splits best."""
        asked, length = self.trainer.parameters, max(len(fold.losses) for fold in trial.folds)
        curves = [
            np.pad(fold.losses, (0, length - len(fold.losses)), "edge") for fold in trial.folds
        ]
        n_rounds = min(int(1.25 * (np.sum(curves, axis=0).argmin() + 1)), asked.n_estimators)
        changes = {"n_estimators": n_rounds, "early_stopping": False}
        chains, rows = self._prepared(plan, self.rows)
        trainer = self._trainer(rows, None, changes | {"n_bags": min(asked.n_bags, _MOST_MEMBERS)})
        members = [Member() for _ in range(trainer.parameters.n_bags)]
        features = self._features(plan)
        trainer.train_bag(members, features)
        model = spread_blanks(
            join_members(members, features, trainer.link), trainer.featurizer.data
        )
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

    def held_out(self, trial: Trial, given: Dataset) -> HeldOut:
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
        return HeldOut(data, self.trainer.link.raw(logits, data.offsets), horizons)

    def _fold(self, plan: Plan, changes: dict[str, Any], earlier: Array, later: Array) -> _Fold:
        chains, rows = self._prepared(plan, self.rows.take(earlier))
        end, held = float(self._times[earlier].max()), self.rows.take(later)
        fold = _Fold(later, end, chains, np.zeros((len(later), 1)), [])
        held = self._with_offsets(held, self._logits(fold, _Slope()))
        trainer = self._trainer(rows, held, changes | {"n_bags": 1, "early_stopping": True})
        member = Member()
        own = trainer.train_member(0, member, self._features(plan), 1, lambda stage: False)
        logits = join_members([member], own, trainer.link).predictor.logits(held.table, 1)
        return fold._replace(logits=logits, losses=member.curves[VALIDATION])

    def _logits(self, fold: _Fold, slope: _Slope) -> Array:
        if fold.chains is None:
            return fold.logits
        table, horizons = self.rows.table.take(fold.later), self._times[fold.later] - fold.end
        return fold.logits + fold.chains.carried(*slope).logits(table, horizons)

    def _loss(self, fold: _Fold, slope: _Slope) -> float:
        if self.trainer.featurizer.loss.is_path_dependent:
            return min(fold.losses)
        return float(np.nan_to_num(self._derivatives(fold, slope)[2].mean(dtype=float), nan=np.inf))

    def _derivatives(self, fold: _Fold, slope: _Slope) -> tuple[Array, Array, Array]:
        link, held = self.trainer.link, self.rows.take(fold.later)
        logits = self._logits(fold, slope) + (link.start(len(held), held.offsets) - link.base)
        return held.derivatives(self.trainer.featurizer.loss, logits)

    def _prepared(self, plan: Plan, rows: Dataset) -> tuple[Chains | None, Dataset]:
        """Return the level of some training rows, and those rows with it as their offset."""
        times, chains = rows.table.column(self.column), None
        if plan.trend != "none":
            has_seasons = len(self.added) > 2 and np.ptp(times) >= _FEWEST_CYCLES * YEAR
            shape = self._series, self._count_pieces(plan.trend, np.ptp(times)), has_seasons
            chains = fit_chains(
                rows, times, *shape, self.trainer.featurizer.loss, self.trainer.link
            )
            rows = self._with_offsets(rows, chains.logits(rows.table, times))
        if plan.recent_weights:
            weights = np.exp2((times - times.max()) / (_HALF_LIFE * self._span))
            weights *= 1 if rows.weights is None else rows.weights
            rows = replace(rows, weights=(weights / weights.mean()).clip(1e-30).astype(np.float32))
        return chains, rows

    def _with_offsets(self, rows: Dataset, logits: Array) -> Dataset:
        if not logits.any():
            return rows
        offsets = logits * self.trainer.link.scale + (0 if rows.offsets is None else rows.offsets)
        return replace(rows, offsets=offsets)

    def _count_pieces(self, trend: str, span: float) -> int:
        """A piece is at least a year long if the year has seasons, or it would follow them."""
        is_seasonal = len(self.added) > 2 and self._span >= _FEWEST_CYCLES * YEAR
        most = int(span / YEAR + 0.25) if is_seasonal else len(self.rows) // 30
        return 1 if trend == "line" else min(max(most, 1), _MOST_PIECES)

    def _trainer(self, rows: Dataset, held: Dataset | None, changes: dict[str, Any]) -> Trainer:
        trainer = self.trainer
        return replace(
            trainer,
            featurizer=replace(trainer.featurizer, data=SlicedDataset.of(rows)),
            parameters=replace(trainer.parameters, **changes),
            style=trainer.style._replace(overshoot=1.0, stops_outputs_apart=False),
            folds=None,
            validation=None if held is None else SlicedDataset.of(held),
            backend=trainer.backend.for_probes(),
            scorer=None,
            shown=None,
        )

    def _features(self, plan: Plan) -> Features:
        """Return the model's features without its scores. Those that `plan` hides have no edges."""
        features, n_direct = self.features, self.added.stop
        kind, _, part = features.definitions.T
        is_calendar = self._is_of_time & (kind == kinds.CALENDAR)
        parts = [p for p, cycle in _CYCLES.items() if self._span >= _SURE_CYCLES * cycle]
        parts = [p for p in parts if p != kinds.DAY_OF_MONTH or plan.day_of_month]
        parts += [kinds.MONTH_AND_DAY] * (plan.season == "days")
        is_shown = ~self._is_of_time | (is_calendar & np.isin(part, parts))
        is_shown &= plan.combinations | ~self._is_combination
        is_shown[self.added] = [False, plan.recent_level, plan.season != "none"][: len(self.added)]
        is_shown[n_direct:] = False
        is_shown[: self.added.start] &= self.trainer.shows(self.added.start)
        sizes = np.diff(features.edge_starts)
        return replace(
            features,
            definitions=features.definitions[:n_direct],
            edges=features.edges[np.repeat(is_shown, sizes)],
            edge_starts=np.cumsum([0, *(sizes * is_shown)[:n_direct]], dtype=np.int64),
            term_starts=features.term_starts[:1],
            terms=features.terms[:0, :0],
            units=None,
        )

    @property
    def _may_have_trend(self) -> bool:
        n_logits = len(self.trainer.link.base)
        return self.trainer.featurizer.loss.is_pointwise and n_logits <= _MOST_TREND_LOGITS

    @cached_property
    def _times(self) -> Array:
        return self.rows.table.column(self.column)

    @cached_property
    def _span(self) -> float:
        return float(np.ptp(self._times))

    @cached_property
    def _series(self) -> Series:
        targets = self.trainer.featurizer.loss.level_targets(self.rows.y)
        return find_series(self.rows, self._times, targets.astype(np.float64))

    @cached_property
    def _is_of_time(self) -> Array:
        """Whether each feature moves with the time. The time between two dates does not."""
        kind, first, second = self.features.definitions.T
        is_direct = np.isin(kind, (kinds.VALUE, kinds.CALENDAR, kinds.PRODUCT, kinds.RATIO))
        return is_direct & (
            (first == self.column) | ((kind >= kinds.PRODUCT) & (second == self.column))
        )

    @cached_property
    def _is_combination(self) -> Array:
        kind, first, _ = self.features.definitions.T
        several = [i for i, one in enumerate(self.features.encoders) if len(one.columns) > 1]
        return np.isin(kind, kinds.ARITHMETIC) | ((kind == kinds.LOOKUP) & np.isin(first, several))
