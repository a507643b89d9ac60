"""Training a bag: each member's rows, rule and schedule."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gbtrees.backends.rows import Backend, RowData
from gbtrees.data.features import Features
from gbtrees.losses.base import Link
from gbtrees.ops.buckets import Buckets, SparseBuckets
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.threads import parallel_map
from gbtrees.training.booster import Member, Schedule, boost
from gbtrees.training.dataset import TINY_ROWS, Dataset
from gbtrees.training.featurizer import Featurizer
from gbtrees.training.folds import Deal
from gbtrees.training.grower import TreeRule, new_growth
from gbtrees.training.parameters import Parameters
from gbtrees.training.recipe import Style


class Round(NamedTuple):
    """What `on_round` is told, on the thread that trains the member."""

    member: int
    n_members: int
    n_rounds: int  # done by this member so far
    max_rounds: int
    training_loss: float
    held_out_loss: float | None


class _AbandonedError(Exception):
    """Ends a member's training once the fit has failed, or was interrupted, on another thread."""


@dataclass(frozen=True)
class Trainer:
    featurizer: Featurizer
    link: Link
    parameters: Parameters
    style: Style
    weight_unit: float  # the user's weight of a row whose weight is 1 here
    deal: Deal | None  # None when every member trains on all the rows
    validation: Dataset | None
    backend: Backend

    def train_bag(
        self,
        members: list[Member],
        features: Features,
        on_round: Callable[[Round], None] | None = None,
    ) -> None:
        """Boost all `members`, several at once if the backend likes that."""
        n_threads = self.featurizer.n_threads
        n_at_once = min(n_threads, len(members)) if self.backend.trains_members_at_once else 1
        abandoned = threading.Event()

        def report(number: int, member: Member) -> None:
            if abandoned.is_set():
                raise _AbandonedError
            if on_round is not None:
                rounds = len(member.trees), self.parameters.n_estimators
                held_out = member.held_out_losses[-1] if member.held_out_losses else None
                on_round(Round(number, len(members), *rounds, member.training_losses[-1], held_out))

        def train(number: int) -> None:
            share = (n_threads + number % n_at_once) // n_at_once
            self._train(number, members[number], features, share, partial(report, number))

        try:
            parallel_map(train, range(len(members)), n_at_once)
        finally:
            abandoned.set()

    def _train(
        self,
        number: int,
        member: Member,
        features: Features,
        n_threads: int,
        on_round: Callable[[Member], None],
    ) -> None:
        parameters, loss = self.parameters, self.featurizer.loss
        key = derive_key(derive_key(self.featurizer.key, "members"), number)
        training, held_out = self._datasets(number)
        featurizer = replace(self.featurizer, n_threads=n_threads)
        held_table = None if held_out is None else held_out.table
        buckets, held_buckets = featurizer.member_buckets(features, training, held_table, key)

        rule, is_sparse = self._rule(number), isinstance(buckets, SparseBuckets)
        growth = new_growth(rule, len(training), features.n_buckets, is_sparse)
        rows = self.backend.rows(self._row_data(training, buckets), loss, n_threads, growth)
        held_rows = None
        if held_out is not None and held_buckets is not None:
            held_rows = self.backend.rows(self._row_data(held_out, held_buckets), loss, n_threads)
        patience = parameters.n_iter_no_change if parameters.early_stopping else None
        report = partial(loss.report, link=self.link)
        schedule = Schedule(
            parameters.n_estimators,
            parameters.learning_rate,
            patience,
            self.style.overshoot,
            key,
            report,
        )
        boost(member, rows, held_rows, growth, rule, schedule, on_round)

    def _datasets(self, number: int) -> tuple[Dataset, Dataset | None]:
        data, parameters = self.featurizer.data, self.parameters
        if self.deal is None:
            return data, self.validation
        training, held_out = self.deal.split(
            number, parameters.n_bags, parameters.validation_fraction
        )
        return data.take(training), data.take(held_out)

    def _row_data(self, data: Dataset, buckets: Buckets) -> RowData:
        return RowData(buckets, data.y, data.weights, np.tile(self.link.base, (len(data), 1)))

    def _rule(self, number: int) -> TreeRule:
        parameters, data, loss = self.parameters, self.featurizer.data, self.featurizer.loss
        policy = parameters.grow_policy
        return TreeRule(
            n_logits=len(self.link.base),
            pools_logits=len(self.link.base) > self.style.max_unpooled_logits,
            policy=("depthwise", "oblivious")[number % 2] if policy == "mixed" else policy,
            max_depth=parameters.max_depth,
            max_leaves=parameters.max_leaf_nodes,
            min_rows=parameters.min_samples_leaf,
            l1=parameters.l1_regularization / self.weight_unit / self.link.scale,
            l2=parameters.l2_regularization / self.weight_unit,
            step_bound=loss.step_bound(data.y) if parameters.leaf_update == "adagrad" else math.inf,
            subsample=float(parameters.subsample),
            feature_fraction=parameters.max_features,
            threshold_noise=self.style.threshold_noise,
            feature_noise=self.style.feature_noise,
            rounds_to_nearest=len(data) < TINY_ROWS,
            hessians_count_rows=loss.has_constant_hessian and data.weights is None,
            directions=np.empty(0, np.int8),
            groups=np.empty((0, 0), np.int64),
        )
