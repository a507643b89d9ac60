"""The usual learner, whose members are boosted trees, and the quick fits that are made of it."""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from gbtrees.backends.protocol import TreeSettings, count_share
from gbtrees.data.slices import extremes_over
from gbtrees.features.feature_set import FeatureSet
from gbtrees.model.record import SCORE, TRAIN, Progress
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.threads import parallel_map
from gbtrees.training.bag import Bag, Member, MemberRows
from gbtrees.training.booster import Booster, boost
from gbtrees.training.config import Clock, Context
from gbtrees.training.dataset import Dataset
from gbtrees.training.learners.learner import Learner
from gbtrees.training.listeners import Stage
from gbtrees.training.plan import BagSettings
from gbtrees.training.splits import Folds
from gbtrees.training.stopping import Patience, SeparateOutputs, Stopping, WholeBag
from gbtrees.training.training_set import TrainingSet

_TOLERANCE = 1e-5  # another machine may round a user's function otherwise


def quick_fit(
    rows: TrainingSet,
    features: FeatureSet,
    settings: BagSettings,
    context: Context,
    held_out: Folds | Dataset | None = None,
    allowed: Array | None = None,
) -> Bag:
    """Return a bag of boosted trees, for a fit's own use. Every fit within a fit is this call.

    It raises `OutOfTimeError` if the context's clock runs out.
    """

    def check_clock(number: int, stage: Stage) -> bool:
        context.clock.check()
        return False

    members = [Member() for _ in range(settings.parameters.n_bags)]
    allowed = None if allowed is None or allowed.all() else allowed
    bag = Bag(rows, features, settings, members, held_out, allowed, hook=check_clock)
    BoostedTrees(bag).fit_bag(replace(context, clock=Clock()))
    return bag


class _AbandonedError(Exception):
    """Ends a member's training once the fit has failed, or was interrupted, on another thread."""


class BoostedTrees(Learner):
    """Boosts each member of a bag, going on from any trees that it already has."""

    name = "trees"

    def __init__(self, bag: Bag, earlier: Sequence[Bag] = (), later: Sequence[Bag] = ()) -> None:
        super().__init__(bag, earlier, later)
        self._parameters, self._options = bag.settings
        self._is_abandoned = threading.Event()
        self._is_stopped = threading.Event()  # no more members are to be started
        self._cut_short: dict[int, int] = {}  # the rounds of the members that the clock stopped

    def fit(self, rows: MemberRows, context: Context) -> Member:
        member = self.bag.members[rows.number]
        if (booster := self._start(rows, context)) is not None:
            boost([booster], [member], self._stopping(booster, rows))
        return member

    def fit_bag(self, context: Context) -> None:
        bag = self.bag
        is_warm = bag.n_trained > 0
        numbers = np.flatnonzero(bag.most_rounds).tolist()
        if self._stops_together:
            started = [self._start(bag.rows_of(number, n_threads=1), context) for number in numbers]
            boosters = [booster for booster in started if booster is not None]
            boost(boosters, bag.members, WholeBag(self._parameters.n_iter_no_change))
        else:
            self._fit_each(numbers, context)
        if context.clock.left < 0:
            self._drop_unfinished(keeps_cut=is_warm or self._stops_together)

    def require_same_functions(self, context: Context) -> None:
        """Raise ValueError unless the user's loss and scoring would have grown the stored trees.

        A function's name or code does not tell: it may read a global, a closure or a file. So some
        rounds are grown again, and must come out the same. A function's loss is summed along the
        whole path of each row, so the last round also vouches for the gradients of all before it.
        """
        for number, stored in enumerate(self.bag.members):
            if stored.progress is None or len(stored.trees) == stored.progress.n_fixed:
                continue
            rows = self.bag.rows_of(number, context.n_threads)
            scores = stored.curves[SCORE][: len(stored.trees)] or [0.0]
            best = max(int(np.argmax(scores)), stored.progress.n_fixed)
            for round_ in sorted({stored.progress.n_fixed, best, len(stored.trees) - 1}):
                again = stored.copy()
                del again.trees[round_:], again.rates[round_:]
                again.progress = Progress(n_fixed=round_, best=round_, least=math.inf)
                settings = self._tree_settings(number)
                Booster(
                    self.bag, again, rows, settings, context.backend, lambda _: False
                ).add_tree()
                if changed := _changed_function(stored, again, round_):
                    raise ValueError(
                        f"The checkpoint is from a fit with another {changed} function: this one "
                        f"gives other results in round {round_ + 1}. Delete the checkpoint, or "
                        "choose another checkpoint_dir."
                    )

    def _fit_each(self, numbers: list[int], context: Context) -> None:
        n_threads = context.n_threads
        n_at_once = min(n_threads, len(numbers)) if context.backend.trains_members_at_once else 1
        if n_at_once > 1 and any(self.bag.rows.tables.collect(lambda table: table.is_on_disk)):
            n_at_once = 1  # each member has buckets of its own, and memory is what is short

        def fit_member(number: int) -> None:
            if self._is_stopped.is_set():
                return
            try:
                share = (n_threads + number % n_at_once) // n_at_once
                self.fit(self.bag.rows_of(number, n_threads=share), context)
            except _AbandonedError:
                pass
            except BaseException:
                self._is_abandoned.set()
                raise

        try:
            parallel_map(fit_member, numbers, n_at_once)
        finally:
            self._is_abandoned.set()

    def _start(self, rows: MemberRows, context: Context) -> Booster | None:
        """Return a member's booster, unless it was finished before a checkpoint."""
        member = self.bag.members[rows.number]
        member.features = rows.features
        if member.progress is not None and member.progress.is_done:
            return None
        notify = partial(self._notify, rows.number, context.clock)
        settings = self._tree_settings(rows.number)
        return Booster(self.bag, member, rows, settings, context.backend, notify)

    def _notify(self, number: int, clock: Clock, stage: Stage) -> bool:
        if self._is_abandoned.is_set():
            raise _AbandonedError
        bag = self.bag
        stops = bag.hook is not None and bag.hook(bag.first_member + number, stage)
        is_late = clock.is_limited and clock.left < 0
        if is_late and stage == "round ends":
            self._cut_short[number] = len(bag.members[number].trees)
        if (stops or is_late) and stage == "member ends":
            self._is_stopped.set()
        return stops or is_late

    def _drop_unfinished(self, keeps_cut: bool) -> None:
        """A member that the clock cut short is kept only for want of a finished one."""
        bag = self.bag
        finished = [
            most if member.trees and number not in self._cut_short else 0
            for number, (member, most) in enumerate(zip(bag.members, bag.most_rounds, strict=True))
        ]
        rounds = [self._cut_short.get(number, most) for number, most in enumerate(finished)]
        if rounds == bag.most_rounds:
            return
        if self.earlier:
            rounds = [0] * len(rounds)
        elif any(finished) and not keeps_cut:
            rounds = finished
        bag.members = [m if n else Member() for m, n in zip(bag.members, rounds, strict=True)]
        bag.rounds_in_time = rounds

    @cached_property
    def _stops_outputs_apart(self) -> bool:
        is_asked = self._options.stops_outputs_apart and self._parameters.early_stopping
        return is_asked and self.bag.scorer is None and SeparateOutputs.suits(self.bag.rows)

    @property
    def _stops_together(self) -> bool:
        holds_out = isinstance(self.bag.held_out, Folds) and not self.bag.rows.has_fixed_features
        return self._options.stops_together and holds_out and not self._stops_outputs_apart

    def _stopping(self, booster: Booster, rows: MemberRows) -> Stopping:
        patience = self._parameters.n_iter_no_change
        if rows.held_out is None or not self._parameters.early_stopping:
            return Stopping()
        if not self._stops_outputs_apart:
            return Patience(patience, booster.member, booster.start)
        whole = self.bag.rows
        n_rows = max(whole.tuning.samples.values // len(whole.link.base), 500)
        sample = rows.held_out.sample(n_rows, whole.key).gather()
        (buckets,) = self.bag.held_out_buckets(rows, Dataset.of(sample)).items.values()
        return SeparateOutputs(
            patience=patience,
            ensemble=booster.ensemble,
            n_fixed=booster.start.n_fixed,
            rows=whole,
            held_out=sample,
            buckets=buckets if booster.allowed_ids is None else buckets[booster.allowed_ids],
        )

    def _tree_settings(self, number: int) -> TreeSettings:
        policy = self._parameters.grow_policy
        if policy == "mixed":
            policy = "oblivious" if number % 2 else "depthwise"
        sees_all = self.bag.allowed_for(number) is None
        shared = self._settings_on_all if sees_all else self._settings_on_allowed
        return replace(shared, policy=policy)

    @cached_property
    def _settings_on_all(self) -> TreeSettings:
        return self._settings_on(slice(None))

    @cached_property
    def _settings_on_allowed(self) -> TreeSettings:
        assert self.bag.allowed is not None
        return self._settings_on(self.bag.allowed)

    def _settings_on(self, allowed: Array | slice) -> TreeSettings:
        parameters, options = self.bag.settings
        rows = self.bag.rows
        features = self.bag.features
        directions = rows.constraints.feature_directions(features)
        groups = rows.constraints.feature_groups(features)
        n_logits = len(rows.link.base)
        # Outputs that stop apart are pooled, so that they can drop out of the search.
        pools_logits = n_logits > options.max_unpooled_logits
        pools_logits |= self._stops_outputs_apart and n_logits > 2
        pools_logits |= len(directions) > 0 and n_logits > 1
        are_rows_alike = not (rows.data.has_weights or rows.data.has_gaps or pools_logits)
        step_bound = math.inf
        if parameters.leaf_update == "adagrad":
            step_bound = rows.loss.step_bound(extremes_over(rows.data.y))
        n_buckets = features.n_buckets[allowed]
        tree_share, split_share = _feature_shares(self.bag.settings, len(n_buckets))
        return TreeSettings(
            n_buckets=n_buckets,
            are_sets=features.are_sets[allowed],
            directions=directions[allowed] if len(directions) else directions,
            groups=groups[allowed] if len(groups) else groups,
            n_logits=n_logits,
            pools_logits=pools_logits,
            policy=parameters.grow_policy,
            max_depth=parameters.max_depth,
            max_leaves=parameters.max_leaf_nodes,
            min_rows=parameters.min_samples_leaf,
            min_hessian=parameters.min_child_weight / rows.weight_unit,
            min_gain=parameters.min_split_gain / rows.weight_unit / rows.link.square_unit,
            l1=parameters.l1_regularization / rows.weight_unit / rows.link.unit,
            l2=parameters.l2_regularization / rows.weight_unit,
            step_bound=step_bound,
            subsample=float(parameters.subsample),
            feature_fraction=split_share,
            tree_feature_fraction=tree_share,
            threshold_noise=options.threshold_noise,
            feature_noise=options.feature_noise,
            feature_noise_halved_at=options.feature_noise_halved_at,
            level_cost=options.level_cost,
            level_prior_rows=options.level_prior_rows,
            rounds_to_nearest=len(rows) < options.rounds_to_nearest_below,
            may_pack_counts=len(rows) >= options.packs_counts_from,
            has_gaps=rows.data.has_gaps,
            hessians_count_rows=rows.loss.has_constant_hessian and are_rows_alike,
            hessians_fade=rows.loss.is_of_errors and not rows.loss.has_constant_hessian,
        )


def _feature_shares(settings: BagSettings, n_features: int) -> tuple[float, float]:
    """Return a tree's share of the features, and each split's share of those."""
    parameters, options = settings
    n_allowed = count_share(n_features, parameters.colsample_bytree)
    n_searched = count_share(n_allowed, parameters.max_features)
    n_drawn = min(max(n_searched, options.fewest_tree_features), n_allowed)
    return n_drawn / max(n_features, 1), n_searched / n_drawn


def _changed_function(stored: Member, again: Member, round_: int) -> str | None:
    """Return the name of the user's function by which two members differ in one round, if any."""

    def is_same(curve: str) -> bool:
        old = stored.curves[curve][round_ : round_ + 1]
        new = again.curves[curve][round_ : round_ + 1]
        return len(old) == len(new) and np.allclose(old, new, rtol=_TOLERANCE, atol=0)

    old = stored.trees[round_]
    new = again.trees[round_]
    is_same_tree = np.array_equal(old.nodes, new.nodes) and np.allclose(
        old.values, new.values, rtol=0, atol=_TOLERANCE * abs(old.values).max()
    )
    if not (is_same_tree and is_same(TRAIN)):
        return "loss"
    return None if is_same(SCORE) else "scoring"
