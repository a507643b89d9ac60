"""Training one bag member: its rows, its rule and its schedule."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gbtrees.backends.rows import RowData
from gbtrees.backends.threads import ThreadRows
from gbtrees.data.features import Features
from gbtrees.losses.base import Link
from gbtrees.ops.buckets import Buckets, SparseBuckets
from gbtrees.ops.randomness import derive_key
from gbtrees.training.booster import Member, Schedule, boost
from gbtrees.training.dataset import TINY_ROWS, Dataset
from gbtrees.training.featurizer import Featurizer
from gbtrees.training.folds import Deal
from gbtrees.training.grower import TreeRule, new_growth
from gbtrees.training.knobs import K
from gbtrees.training.parameters import Parameters
from gbtrees.training.recipe import split_noise


@dataclass(frozen=True)
class Trainer:
    featurizer: Featurizer
    link: Link
    parameters: Parameters
    weight_unit: float  # the user's weight of a row whose weight is 1 here
    deal: Deal | None  # None when every member trains on all the rows
    validation: Dataset | None

    def train(
        self,
        number: int,
        member: Member,
        features: Features,
        n_threads: int,
        on_round: Callable[[Member], None],
    ) -> Member:
        """Boost `member`, the `number`-th of the bag."""
        parameters, loss = self.parameters, self.featurizer.loss
        key = derive_key(derive_key(self.featurizer.key, "members"), number)
        training, held_out = self._datasets(number)
        featurizer = replace(self.featurizer, n_threads=n_threads)
        held_table = None if held_out is None else held_out.table
        buckets, held_buckets = featurizer.member_buckets(features, training, held_table, key)

        rule, is_sparse = self._rule(number), isinstance(buckets, SparseBuckets)
        growth = new_growth(rule, len(training), features.n_buckets, is_sparse)
        rows = ThreadRows(self._row_data(training, buckets), loss, n_threads, growth)
        held_rows = None
        if held_out is not None and held_buckets is not None:
            held_rows = ThreadRows(self._row_data(held_out, held_buckets), loss, n_threads)
        patience = parameters.n_iter_no_change if parameters.early_stopping else None
        report = partial(loss.report, link=self.link)
        schedule = Schedule(
            parameters.n_estimators, parameters.learning_rate, patience, key, report
        )
        boost(member, rows, held_rows, growth, rule, schedule, on_round)
        return member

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
            pools_logits=len(self.link.base) > K.pool,
            policy=("depthwise", "oblivious")[number % 2] if policy == "mixed" else policy,
            max_depth=parameters.max_depth + K.depth_obl
            if policy == "mixed" and number % 2
            else parameters.max_depth,
            max_leaves=parameters.max_leaf_nodes,
            min_rows=parameters.min_samples_leaf,
            l1=parameters.l1_regularization / self.weight_unit / self.link.scale,
            l2=parameters.l2_regularization / self.weight_unit,
            step_bound=loss.step_bound(data.y) * K.c
            if parameters.leaf_update == "adagrad"
            else math.inf,
            subsample=float(parameters.subsample),
            feature_fraction=parameters.max_features,
            noise=split_noise(parameters, len(data)),
            rounds_to_nearest=len(data) < TINY_ROWS,
            hessians_count_rows=loss.has_constant_hessian and data.weights is None,
        )
