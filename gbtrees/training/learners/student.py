"""A *student* is one member of boosted trees that learns what the blend adds to the first bag.

It is trained on many synthetic rows, whose targets are the logits of the blend of all earlier bags,
less most of the first's. The model is then the first bag and the student. So it keeps no teacher,
and takes under twice the first bag's time to predict.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gbtrees.data.table import Table
from gbtrees.model.ensemble import Ensemble
from gbtrees.model.parameters import PLAIN, SHAPE
from gbtrees.ops.arrays import Array
from gbtrees.ops.grow.leaf_values import PRIOR_ROWS
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.runtime.threads import chunks_of
from gbtrees.ops.trees.ensemble import FEATURE, parents_of
from gbtrees.tasks.losses.base import Link
from gbtrees.tasks.losses.regression import SquaredError
from gbtrees.training.bag import Bag, Imitation, Member
from gbtrees.training.blending import blend_for_student, choose_weights
from gbtrees.training.config import Context
from gbtrees.training.dataset import Part
from gbtrees.training.learners.learner import Learner
from gbtrees.training.learners.trees import quick_fit
from gbtrees.training.plan import BagSettings
from gbtrees.training.teaching.blas import one_blas_thread
from gbtrees.training.teaching.coordinates import Coordinates
from gbtrees.training.teaching.synthetic_rows import synthesize

_MOST_LEAVES = 1 << 24  # rows times trees, held at once


class Student(Learner):
    """Its bag's first member learns from the bags before it."""

    name = "student"

    @staticmethod
    def coordinates_of(first: Bag, block: Array) -> Coordinates:
        """Return the coordinates of some rows, in the columns that the `first` bag has used."""
        gains = first.ensemble().feature_gains() @ first.features.source_shares()
        return Coordinates(first.rows.schema, block, gains, first.rows.entities.codes)

    def applies(self) -> bool:
        """Synthetic rows are dense, belong to no query or risk set, and obey no constraint."""
        rows = self.bag.rows
        if rows.constraints.directions or rows.constraints.groups or self.bag.held_out is None:
            return False
        settings = rows.tuning.student
        is_in_reach = rows.tuning.tiny_rows <= len(rows) <= settings.most_rows
        is_in_reach &= len(rows) * rows.schema.width <= settings.most_values
        return is_in_reach and rows.loss.is_pointwise and not rows.data.stays_sparse

    @one_blas_thread()
    def learn(self, context: Context) -> None:
        bag = self.bag
        rows = bag.rows
        settings = rows.tuning.student
        key = derive_key(rows.key, "student")
        part = rows.data.gather()
        block = part.table.block(slice(None))
        if not len(coordinates := self.coordinates_of(self.earlier[0], block)):
            return
        # One last row beside each real one is not trained on, and shows the student's errors.
        n_trained = self._count_rows(coordinates)
        anchors = np.append(np.arange(n_trained) % len(part), np.arange(len(part)))
        breadth = min(max(n_trained / len(part) / settings.ample_rows, settings.least_breadth), 1)
        table = synthesize(rows, block, coordinates, anchors, breadth, key)
        own, blended = self._steps_of(table, context)
        if np.array_equal(own, blended):
            return
        first_weight = max(breadth, settings.least_first_weight)
        own *= first_weight
        synthetic = Part(table, blended - own, self._weigh_rows(part.take(anchors), blended))

        context = context.for_samples(context.clock)
        grown = quick_fit(
            rows=replace(
                rows.of_part(synthetic.take(np.arange(n_trained))),
                loss=SquaredError(),
                link=Link(np.zeros_like(rows.link.base)),
                key=key,
                weight_unit=1.0,
                has_fixed_features=True,
            ),
            features=bag.features,
            settings=self._settings(),
            context=context,
            allowed=self._allowed_features(),
        )
        # Gains count in importances. They are made as large, beside the first bag's, as the steps.
        ensemble = grown.ensemble()
        share = synthetic.y.var(axis=0).sum() / max(own.var(axis=0).sum(), 1e-30)
        gain_unit = min(share, 1) * self._first.gains.sum(dtype=float) / (ensemble.gains.sum() or 1)
        ensemble = self._with_real_rows(ensemble, part, gain_unit, context)
        tested = synthetic.take(np.arange(n_trained, len(synthetic)))
        errors = ensemble.predictor.logits(tested.table, context.n_threads) - tested.y
        bag.imitation = Imitation(first_weight, errors)
        bag.members[0] = Member(
            trees=[ensemble.tree(number) for number in range(len(ensemble.rounds))],
            rates=ensemble.rates.tolist(),
        )

    @cached_property
    def _first(self) -> Ensemble:
        return self.earlier[0].ensemble()

    def _count_rows(self, coordinates: Coordinates) -> int:
        rows = self.bag.rows
        settings = rows.tuning.student
        n_rows = settings.rows_per_root * np.sqrt(len(rows))
        width = max(rows.schema.width, len(self.bag.features), len(coordinates.axis_ids))
        most = settings.most_values // width
        return int(max(min(n_rows, most), len(rows)))

    def _steps_of(self, table: Table, context: Context) -> tuple[Array, Array]:
        """Return what the first bag, and what the blend, add to the base logits of some rows."""
        base = self.bag.rows.link.base
        bags = [bag for bag in self.earlier if bag.is_trained]
        weights = choose_weights(bags, is_for_student=True).astype(np.float32)
        own = bags[0].logits(table, context.n_threads) - base

        def weighted_steps() -> Iterator[tuple[float, Array]]:
            yield weights[0], own
            for bag, weight in zip(bags[1:], weights[1:], strict=True):
                context.clock.check()
                if weight:
                    yield weight, bag.logits(table, context.n_threads) - base

        return own, blend_for_student(weighted_steps(), self.bag.rows)

    def _weigh_rows(self, anchors: Part, steps: Array) -> Array | None:
        """An error in a logit costs in proportion to the row's weight and Hessian."""
        rows = self.bag.rows
        if rows.loss.is_of_errors:
            return anchors.weights
        logits = rows.link.start(len(anchors), anchors.offsets) + steps
        hessians = anchors.derivatives(rows.loss, logits)[1].mean(axis=1, dtype=float)
        hessians += rows.tuning.student.least_hessian * hessians.mean() + 1e-30
        return np.asarray(hessians / hessians.mean(), np.float32)

    def _allowed_features(self) -> Array:
        """Return the features that the bags of trees used most.

        Derived ones are kept few, since each costs time in every prediction.
        """
        settings = self.bag.rows.tuning.student
        features = self.bag.features
        gains = np.zeros(len(features))
        for bag in self.earlier:
            if bag.n_trained and not bag.members[0].new_features:
                bag_gains = bag.ensemble().feature_gains()
                gains += bag_gains / (bag_gains.sum() or 1)
        strongest = np.argsort(-gains, kind="stable")[: np.count_nonzero(gains)]
        is_derived = np.array([len(features.sources[feature]) != 1 for feature in strongest])
        is_allowed = np.zeros(len(features), bool)
        is_allowed[strongest[~is_derived][: settings.most_features]] = True
        is_allowed[strongest[is_derived][: settings.derived_features]] = True
        return is_allowed

    def _settings(self) -> BagSettings:
        """Its trees have the bag's shape. The other parameters would only suit real rows."""
        tuning = self.bag.rows.tuning
        settings = tuning.student
        n_rounds = math.ceil(settings.trees_per_tree * len(self._first.rounds))
        n_rounds = min(n_rounds, settings.most_trees)
        rate = min(max(settings.total_rate / n_rounds, settings.least_rate), settings.most_rate)
        parameters: dict[str, Any] = PLAIN | settings.parameters
        parameters |= {"n_estimators": n_rounds, "learning_rate": rate}
        parameters |= {name: getattr(self.bag.settings.parameters, name) for name in SHAPE}
        parameters |= {name: x for name, x in self.bag.variant.items() if name in PLAIN}
        return BagSettings(
            replace(self.bag.settings.parameters, **parameters), tuning.plain_options
        )

    def _with_real_rows(
        self, student: Ensemble, part: Part, gain_unit: float, context: Context
    ) -> Ensemble:
        """Return the trees with the covers and the accumulators of the real rows."""
        rows = self.bag.rows
        trees = student.trees
        covers = np.zeros(len(trees.nodes), np.int64)
        for chunk in chunks_of(len(part), max(_MOST_LEAVES // len(trees.weights), 1)):
            table = part.table.take(np.arange(chunk.start, chunk.stop))
            leaves = student.predictor.leaves(table, context.n_threads)
            leaves += trees.starts[:-1, None].astype(np.int32)
            covers += np.bincount(leaves.ravel(), minlength=len(covers))
        is_leaf = trees.nodes[:, FEATURE] < 0
        logits = part.logits(self._first, context.n_threads)
        squares = np.square(part.derivatives(rows.loss, logits)[0], dtype=float).mean(axis=0)
        parents = parents_of(trees)
        accumulators = np.outer(_sum_upward((covers + PRIOR_ROWS) * is_leaf, parents), squares)
        return replace(
            student,
            covers=_sum_upward(covers, parents),
            accumulators=accumulators.clip(1e-30).astype(np.float32),
            gains=student.gains * np.float32(gain_unit),
        )


def _sum_upward(counts: Array, parents: Array) -> Array:
    """Return for each node the sum of the `counts` of its leaves."""
    totals = counts.copy()
    nodes = np.flatnonzero(counts)
    amounts = counts[nodes]
    while (has_parent := parents[nodes] >= 0).any():
        nodes = parents[nodes[has_parent]]
        amounts = amounts[has_parent]
        np.add.at(totals, nodes, amounts)
    return totals
