"""A bag of members: training each, joining them into one flat model, and parting them again."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import getitem
from typing import Any

import numpy as np

from gbtrees.backends.protocol import Backend, Rows, TreeSettings
from gbtrees.data.slices import PerSlice, extremes_over
from gbtrees.features.feature_set import Features
from gbtrees.model.model import Model
from gbtrees.model.parameters import BoostingOptions, Parameters
from gbtrees.model.record import CURVES, TRAIN
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import Buckets
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.runtime.threads import parallel_map
from gbtrees.ops.trees.ensemble import Trees, join_nodes
from gbtrees.tasks.losses.base import Link
from gbtrees.training.booster import Booster, Member, Schedule, Stage, run_together
from gbtrees.training.clock import Clock
from gbtrees.training.dataset import TINY_ROWS, Dataset
from gbtrees.training.featurizer import Featurizer
from gbtrees.training.folds import Folds
from gbtrees.training.grower import Tree
from gbtrees.training.output_stopping import MOST_VALUES, OutputStopping, stops_apart
from gbtrees.training.sliced_dataset import Selection, SlicedDataset

_FEATURE_NOISE_HALVED_AT = 50  # rounds; lasting noise on the choice of feature underfits
_LEVEL_PRIOR_ROWS = 10

# From some held-out rows, the function that scores their logits. Higher is better.
Scorer = Callable[[Dataset, Link], Callable[[Array], float]]

# (member's number, stage), on that member's thread. True, when a round ends, stops the member;
# when a member ends, it starts no more of them.
Hook = Callable[[int, Stage], bool]


class _AbandonedError(Exception):
    """Ends a member's training once the fit has failed, or was interrupted, on another thread."""


@dataclass(frozen=True)
class Trainer:
    featurizer: Featurizer
    link: Link
    parameters: Parameters
    style: BoostingOptions
    weight_unit: float  # the user's weight of a row whose weight is 1 here
    folds: Folds | None  # None when every member trains on all the rows
    validation: SlicedDataset | None
    backend: Backend
    scorer: Scorer | None = None
    shown: Array | None = None  # the features that trees may split on, ascending, unless all
    probe_clock: Clock = field(default_factory=Clock)  # the time that probes may take
    first_member: int = 0  # the number of the bag's first, among those of all variants
    rounds: Sequence[int] | None = None  # the most for each member, if they are not all alike

    def shows(self, n_features: int) -> Array:
        """Return whether trees may split on each of the leading features."""
        ids = np.arange(n_features)
        return np.isin(ids, ids if self.shown is None else self.shown)

    def train_bag(
        self, members: list[Member], features: Features, hook: Hook | None = None
    ) -> list[Features]:
        """Boost all `members`, and return `features` as each one's own rows give them."""
        if self.stops_together:
            return self._train_together(members, features, hook or (lambda number, stage: False))
        n_threads = self.featurizer.n_threads
        n_at_once = min(n_threads, len(members)) if self.backend.trains_members_at_once else 1
        abandoned, stopped = threading.Event(), threading.Event()

        def notify(number: int, stage: Stage) -> bool:
            if abandoned.is_set():
                raise _AbandonedError
            stops = hook is not None and hook(number, stage)
            if stops and stage == "member ends":
                stopped.set()
            return stops

        def train(number: int) -> Features:
            if stopped.is_set():
                return features
            share = (n_threads + number % n_at_once) // n_at_once
            try:
                return self.train_member(
                    number, members[number], features, share, partial(notify, number)
                )
            except _AbandonedError:
                return features
            except BaseException:
                abandoned.set()
                raise

        try:
            return parallel_map(train, range(len(members)), n_at_once)
        finally:
            abandoned.set()

    def train_member(
        self,
        number: int,
        member: Member,
        features: Features,
        n_threads: int,
        notify: Callable[[Stage], bool],
    ) -> Features:
        """Boost one member, and return `features` as its own rows give them."""
        own, booster = self._prepare(number, member, features, n_threads, notify)
        if booster is not None:
            booster.run()
        return own

    @property
    def stops_together(self) -> bool:
        holds_out = self.folds is not None and not self.featurizer.is_frozen
        return self.style.stops_together and holds_out and not self._stops_outputs_apart

    def _train_together(
        self, members: list[Member], features: Features, hook: Hook
    ) -> list[Features]:
        prepared = [
            self._prepare(number, member, features, 1, partial(hook, number))
            for number, member in enumerate(members)
        ]
        boosters = [booster for _, booster in prepared if booster is not None]
        run_together(
            boosters, members, self.parameters.n_estimators, self.parameters.n_iter_no_change
        )
        return [own for own, _ in prepared]

    def _prepare(
        self,
        number: int,
        member: Member,
        features: Features,
        n_threads: int,
        notify: Callable[[Stage], bool],
    ) -> tuple[Features, Booster | None]:
        """Return a member's own features, and its booster unless it is finished."""
        if self.rounds is not None and not self.rounds[number]:
            return features, None
        key, (chosen, held_out) = self.key_of(number), self.spread_rows(number)
        training = self.featurizer.data.take(chosen)
        featurizer = replace(self.featurizer, n_threads=n_threads)
        buckets, own = featurizer.member_buckets(features, training, chosen, key)
        if member.progress is not None and member.progress.is_done:
            return own, None

        rule = self._rule(number, features)
        rows, held_rows = self._hold(training, buckets, n_threads, rule), None
        if held_out is not None:
            held_rows = self._hold(held_out, featurizer.buckets(own, held_out), n_threads)
        schedule = self._schedule(number, key, held_out)
        if held_out is not None and self._stops_outputs_apart:
            schedule = replace(schedule, outputs=self._output_stopping(featurizer, own, held_out))
        return own, Booster(member, rows, held_rows, rule, schedule, notify)

    def key_of(self, number: int) -> int:
        return derive_key(derive_key(self.featurizer.key, "members"), self.first_member + number)

    def _schedule(self, number: int, key: int, held_out: SlicedDataset | None) -> Schedule:
        parameters, loss, scorer = self.parameters, self.featurizer.loss, self.scorer
        return Schedule(
            n_rounds=parameters.n_estimators if self.rounds is None else self.rounds[number],
            learning_rate=parameters.learning_rate,
            patience=parameters.n_iter_no_change if parameters.early_stopping else None,
            overshoot=self.style.overshoot,
            key=key,
            report=partial(loss.report, link=self.link),
            score=None
            if scorer is None or held_out is None
            else scorer(held_out.gather(), self.link),
            replays=loss.is_path_dependent,
            breaks_ties=self.style.breaks_ties,
            shown=self.shown,
        )

    @property
    def _stops_outputs_apart(self) -> bool:
        stops = self.style.stops_outputs_apart and self.parameters.early_stopping
        return (
            stops
            and self.scorer is None
            and stops_apart(self.featurizer.loss, self.link, len(self.featurizer.data))
        )

    def _output_stopping(
        self, featurizer: Featurizer, features: Features, held_out: SlicedDataset
    ) -> OutputStopping:
        rows = held_out.sample(
            max(MOST_VALUES // len(self.link.base), 500), featurizer.key
        ).gather()
        (buckets,) = featurizer.buckets(features, SlicedDataset.of(rows)).items.values()
        buckets = buckets if self.shown is None else buckets[self.shown]
        patience = self.parameters.n_iter_no_change
        return OutputStopping(rows, buckets, self.link, featurizer.loss, patience)

    def spread_rows(self, number: int) -> tuple[Selection, SlicedDataset | None]:
        """Return the rows that a member trains on, and its held-out data."""
        data, parameters = self.featurizer.data, self.parameters
        if self.folds is None:
            return data.all_rows(), self.validation
        training, held_out = self.folds.split(
            number, parameters.n_bags, parameters.validation_fraction
        )
        return training, data.take(held_out)

    def _hold(
        self,
        data: SlicedDataset,
        buckets: PerSlice[Buckets],
        n_threads: int,
        settings: TreeSettings | None = None,
    ) -> Rows:
        """A backend elsewhere takes the slices where they are; one here takes the only slice."""
        buckets = buckets if self.shown is None else buckets.map(getitem, self.shown)
        rows: Any = data.parts.map(Dataset.row_data, buckets, self.link)
        if not rows.is_remote:
            (rows,) = rows.items.values()
        return self.backend.rows(rows, self.featurizer.loss, n_threads, settings)

    @cached_property
    def _step_bound(self) -> float:
        if self.parameters.leaf_update != "adagrad":
            return math.inf
        return self.featurizer.loss.step_bound(extremes_over(self.featurizer.data.y))

    def _rule(self, number: int, features: Features) -> TreeSettings:
        parameters, data, loss = self.parameters, self.featurizer.data, self.featurizer.loss
        policy, pools = parameters.grow_policy, len(self.link.base) > self.style.max_unpooled_logits
        pools |= self._stops_outputs_apart and len(self.link.base) > 2  # so that they can drop out
        constraints, shown = self.featurizer.constraints, self.shows(len(features))
        directions = constraints.feature_directions(features)
        groups = constraints.feature_groups(features)
        return TreeSettings(
            n_buckets=features.n_buckets[shown],
            are_sets=features.are_sets[shown],
            n_logits=len(self.link.base),
            pools_logits=pools,
            policy=("depthwise", "oblivious")[number % 2] if policy == "mixed" else policy,
            max_depth=parameters.max_depth,
            max_leaves=parameters.max_leaf_nodes,
            min_rows=parameters.min_samples_leaf,
            l1=parameters.l1_regularization / self.weight_unit / self.link.unit,
            l2=parameters.l2_regularization / self.weight_unit,
            step_bound=self._step_bound,
            subsample=float(parameters.subsample),
            feature_fraction=parameters.max_features,
            tree_feature_fraction=parameters.colsample_bytree,
            min_hessian=parameters.min_child_weight / self.weight_unit,
            min_gain=parameters.min_split_gain / self.weight_unit / self.link.square_unit,
            level_cost=self.style.level_cost,
            has_gaps=data.has_gaps,
            threshold_noise=self.style.threshold_noise,
            feature_noise=self.style.feature_noise,
            feature_noise_halved_at=_FEATURE_NOISE_HALVED_AT,
            level_prior_rows=_LEVEL_PRIOR_ROWS,
            rounds_to_nearest=len(data) < TINY_ROWS,
            hessians_count_rows=loss.has_constant_hessian
            and not (data.has_weights or data.has_gaps or pools),
            hessians_fade=loss.is_of_errors and not loss.has_constant_hessian,
            directions=directions[shown] if len(directions) else directions,
            groups=groups[shown] if len(groups) else groups,
        )


def join_members(members: Sequence[Member], features: Features, link: Link) -> Model:
    """Return the model whose logits are the mean of those of the members that have trees."""
    ids = sorted((r, m) for m, member in enumerate(members) for r in range(len(member.trees)))
    trees = [members[m].trees[r] for r, m in ids]
    rates = np.array([members[m].rates[r] for r, m in ids], np.float64)
    nodes = join_nodes([tree.nodes for tree in trees])
    values, accumulators, covers, gains = map(np.concatenate, [*zip(*trees, strict=True)][1:])
    starts = np.cumsum([0, *(len(tree.nodes) for tree in trees)], dtype=np.int64)
    weights = rates / sum(bool(member.trees) for member in members)
    flat = Trees(starts, weights.astype(np.float32), nodes, values)
    rounds, member_ids = np.array(ids, np.int32).T.copy()
    return Model(features, link, flat, accumulators, covers, gains, rounds, member_ids, rates)


def split_members(model: Model, curves: Mapping[str, Array]) -> list[Member]:
    """Return the members that `join_members` and `stack_curves` took."""
    members = [
        Member(curves={name: curves[name][i].tolist() for name in CURVES})
        for i in range(len(curves[TRAIN]))
    ]
    trees = model.trees
    arrays = trees.nodes, trees.values, model.accumulators, model.covers, model.gains
    for i, member in enumerate(model.members):
        nodes = slice(trees.starts[i], trees.starts[i + 1])
        members[member].trees.append(Tree(*(array[nodes] for array in arrays)))
        members[member].rates.append(float(model.rates[i]))
    return members


def stack_curves(members: Sequence[Member]) -> dict[str, Array]:
    """Return each curve as ``[member, round]``; a member that stopped early keeps its last
    figure.
    """
    return {name: _stack([member.curves[name] for member in members]) for name in CURVES}


def _stack(curves: Sequence[list[float]]) -> Array:
    length = max(map(len, curves))
    padded = [curve + (curve[-1:] or [np.nan]) * (length - len(curve)) for curve in curves]
    return np.array(padded, np.float64)
