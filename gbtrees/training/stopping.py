"""When boosting stops, and which of its trees are kept.

A rule hears of every round from the first, also of those that an earlier fit or a checkpoint has
already grown. So it needs no state beyond the members' curves.
"""

import math
from typing import NamedTuple

import numpy as np

from gbtrees.data.libraries import special
from gbtrees.model.predictor import WalkedRows
from gbtrees.model.record import SCORE, VALIDATION, Progress
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import Buckets
from gbtrees.ops.trees.ensemble import TreeEnsemble, some_trees, trees_of
from gbtrees.tasks.losses.base import Elementwise
from gbtrees.training.bag import Member
from gbtrees.training.dataset import Part
from gbtrees.training.training_set import TrainingSet


class Figures(NamedTuple):
    """How held-out rows did after one round. Each is None if it was not taken."""

    loss: float | None = None
    score: float | None = None  # higher is better

    @property
    def criterion(self) -> float:
        """What early stopping minimises."""
        if self.score is not None:
            return -self.score
        return math.inf if self.loss is None else self.loss

    @staticmethod
    def after(round_: int, members: list[Member]) -> "Figures":
        """Return the sums over some members. One that has stopped keeps its last figures."""
        totals = []
        for name in (VALIDATION, SCORE):
            curves = [member.curves[name] for member in members if member.curves[name]]
            figures = [curve[min(round_, len(curve) - 1)] for curve in curves]
            totals.append(sum(figures) if figures else None)
        return Figures._make(totals)


class Stopping:
    """The protocol of the rules. As it stands, it never stops and keeps every tree."""

    best_round = 0  # the number of trees that did best so far
    active_logits: Array | None = None  # those that the next tree is for, unless all

    def update(self, round_: int, figures: Figures) -> bool:
        """Take in one more round, counted from 0, and return whether to stop."""
        self.best_round = round_ + 1
        return False

    def trim(self, member: Member, n_fixed: int, overshoot: float) -> None:
        """Keep the `overshoot` times the best number of trees, and at least `n_fixed`."""
        n_kept = max(int(min(self.best_round, len(member.trees)) * overshoot), n_fixed)
        del member.trees[n_kept:], member.rates[n_kept:]


class Patience(Stopping):
    """Stops one member after some rounds without a better figure. The loss breaks any tie."""

    def __init__(self, patience: int, member: Member, start: Progress) -> None:
        self._patience = patience
        self._losses = member.curves[VALIDATION]
        self._n_fixed = start.n_fixed
        self._least = start.least
        self.best_round = start.best

    def update(self, round_: int, figures: Figures) -> bool:
        if round_ >= self._n_fixed and self._is_best(figures):
            self.best_round = round_ + 1
            self._least = figures.criterion
        last_gain = self.best_round
        if figures.score is not None and round_ >= last_gain:
            # A score such as F1 may be flat for long, so a fit goes on while its loss still falls.
            losses = self._losses[max(last_gain - 1, 0) : round_ + 1]
            last_gain += int(np.nan_to_num(losses, nan=np.inf).argmin())
        return round_ + 1 >= max(last_gain + self._patience, self._n_fixed)

    def _is_best(self, figures: Figures) -> bool:
        if not self.best_round:
            return True
        if figures.criterion == self._least and figures.loss is not None:
            return figures.loss < self._losses[self.best_round - 1]
        return figures.criterion < self._least


class WholeBag(Stopping):
    """Stops all members at the round at which they do best together.

    That is for a small table, where one member's held-out rows are too few to tell when to stop.
    """

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._least = (math.inf, math.inf)  # the criterion, and the loss that breaks its ties
        self._least_loss = math.inf
        self._best_by_loss = 0

    def update(self, round_: int, figures: Figures) -> bool:
        loss = figures.loss or 0.0
        ranking = (figures.criterion, loss)
        if not self.best_round or ranking < self._least or math.isnan(sum(self._least)):
            self.best_round = round_ + 1
            self._least = ranking
        if not loss >= self._least_loss:
            self._best_by_loss = round_ + 1
            self._least_loss = loss
        return round_ + 1 - max(self.best_round, self._best_by_loss) >= self._patience


class SeparateOutputs(Stopping):
    """Stops each output of one member by its own loss on some held-out rows.

    With one stop for all, the targets or labels that are noise would end the training of those that
    are not. Common classes would likewise end that of a rare one, which has further to go. So every
    class trains while the whole loss falls, and a rare one goes on while its own loss does.
    """

    def __init__(
        self,
        patience: int,
        ensemble: TreeEnsemble,
        n_fixed: int,
        rows: TrainingSet,
        held_out: Part,
        buckets: Buckets,
    ) -> None:
        self._patience = patience
        self._ensemble = ensemble
        self._n_fixed = n_fixed
        self._loss = rows.loss
        self._held_out = held_out
        self._walked = WalkedRows(buckets, rows.link.start(len(held_out), held_out.offsets))
        # ``[figure, output]``: whether an output trains on while that figure improves.
        self._follows = np.eye(len(rows.link.base), dtype=bool)
        self._least_gains = np.zeros(len(self._follows))
        if rows.loss.output.picks_one_class:
            self._rare = np.intersect1d(np.flatnonzero(_are_rare(rows)), held_out.y)
            self._follows = np.vstack([self._follows[self._rare], self._follows.any(axis=0)])
            least_gain = rows.tuning.rare_classes.least_gain
            self._least_gains = np.append(np.full(len(self._rare), least_gain), 0)
        self._least = np.full(len(self._follows), np.inf)
        self._best = np.zeros(len(self._follows), np.int64)
        self._is_open = np.ones(len(self._follows), bool)
        self._observe(n_fixed)

    @staticmethod
    def suits(rows: TrainingSet) -> bool:
        """Return whether the outputs need stops of their own. Quantiles belong together."""
        loss = rows.loss
        if not loss.output.picks_one_class:
            return isinstance(loss, Elementwise) and loss.output.n_targets(len(rows.link.base)) > 1
        n_rows = special.softmax(rows.link.base) * len(rows)
        has_rows = n_rows > rows.tuning.rare_classes.fewest_rows
        return (
            loss.is_pointwise and not loss.needs_order and bool((_are_rare(rows) & has_rows).any())
        )

    def update(self, round_: int, figures: Figures) -> bool:
        if round_ >= self._n_fixed:
            self._observe(round_ + 1)
        return not self._is_open.any()

    def trim(self, member: Member, n_fixed: int, overshoot: float) -> None:
        """Also make each output's values zero in the trees past its own best."""
        super().trim(member, n_fixed, overshoot)
        best_by_output = (self._best[:, None] * self._follows).max(axis=0)
        n_kept = (best_by_output * overshoot).astype(int).clip(n_fixed)
        for round_ in range(n_kept.min(), len(member.trees)):
            tree = member.trees[round_]
            member.trees[round_] = tree._replace(values=np.where(round_ < n_kept, tree.values, 0))

    def _observe(self, n_trees: int) -> None:
        """Take in the first trees. A figure that has not improved for long is closed for good."""
        losses = self._losses(
            self._walked.advance(some_trees(trees_of(self._ensemble), 0, n_trees))
        )
        if self._held_out.weights is not None:
            losses *= self._held_out.weights[:, None]
        totals = losses.sum(axis=0)
        is_better = self._is_open & (totals < self._least - self._least_gains)
        self._least[is_better] = totals[is_better]
        self._best[is_better] = n_trees
        self._is_open &= n_trees - self._best < self._patience
        self.best_round = max(int(self._best.max()), 1)
        is_active = self._is_open @ self._follows
        self.active_logits = None if is_active.all() else np.flatnonzero(is_active)

    def _losses(self, logits: Array) -> Array:
        """Return float64 ``[row, figure]``."""
        y = self._held_out.y
        gradients, hessians, losses = np.empty((3, logits.size), np.float32)
        if isinstance(self._loss, Elementwise):
            self._loss.compare_with_gaps(logits.ravel(), y.ravel(), gradients, hessians, losses)
            return losses.reshape(logits.shape).astype(np.float64)
        self._loss.derivatives(logits.ravel(), y, gradients, hessians, losses[: len(y)])
        # A gradient's size is how far the class's probability is from the truth.
        misses = abs(gradients.reshape(logits.shape)[:, self._rare]).astype(np.float64)
        return np.column_stack([-np.log1p(-misses.clip(max=1 - 1e-7)), losses[: len(y)]])


def _are_rare(rows: TrainingSet) -> Array:
    base = rows.link.base
    return special.softmax(base) < rows.tuning.rare_classes.share / len(base)
