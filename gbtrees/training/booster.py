"""The boosting loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import getitem
from typing import Any, cast

import numpy as np

from gbtrees.backends.protocol import (
    Backend,
    FinishedRound,
    LossSummary,
    RoundRows,
    RowData,
    Rows,
    TreeRows,
    TreeSettings,
)
from gbtrees.data.slices import PerSlice
from gbtrees.model.record import SCORE, TRAIN, VALIDATION, Progress
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import Buckets
from gbtrees.ops.grow.gradients import LOSS_UNIT
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.trees.ensemble import FEATURE, TreeEnsemble, append_tree
from gbtrees.tasks.losses.base import Link
from gbtrees.training.bag import Bag, Member, MemberRows
from gbtrees.training.dataset import Dataset, Part
from gbtrees.training.grower import LookAhead, grow_tree
from gbtrees.training.listeners import Stage
from gbtrees.training.stopping import Figures, Stopping


def boost(boosters: Sequence["Booster"], members: list[Member], stopping: Stopping) -> None:
    """Add a tree to each booster in each round, until `stopping` or their limits end it.

    There is one booster, unless a whole bag stops together. `members` are those whose figures
    count, of which some may have been finished before a checkpoint.
    """
    round_ = 0
    while any(booster.reaches(round_) for booster in boosters):
        for booster in boosters:
            if booster.reaches(round_) and len(booster.member.trees) == round_:
                booster.add_tree(stopping.active_logits)
        if stopping.update(round_, Figures.after(round_, members)):
            break
        round_ += 1
    for booster in boosters:
        booster.finish(stopping)


class Booster:
    """Adds trees to one member. `notify` hears of each stage, and stops it by answering True."""

    def __init__(
        self,
        bag: Bag,
        member: Member,
        rows: MemberRows,
        settings: TreeSettings,
        backend: Backend,
        notify: Callable[[Stage], bool],
    ) -> None:
        self.member = member
        self._key = rows.key
        self._loss = rows.training.loss
        self._link = rows.training.link
        self._settings = settings
        self._options = bag.settings.options
        self._rate = bag.settings.parameters.learning_rate
        self._most_rounds = bag.most_rounds[rows.number]
        self._notify = notify
        # The backend gets the buckets of these features only, and knows them by their places here.
        allowed = bag.allowed_for(rows.number)
        self.allowed_ids = None if allowed is None else np.flatnonzero(allowed)

        n_threads = rows.training.most_threads
        training = self._row_data(rows.training.data, rows.buckets)
        self._rows = backend.rows(training, self._loss, n_threads, settings)
        self._held_out: Rows | None = None
        self._score = None
        if rows.held_out is not None:
            buckets = bag.held_out_buckets(rows, rows.held_out)
            held_out = self._row_data(rows.held_out, buckets)
            self._held_out = backend.rows(held_out, self._loss, n_threads)
            if bag.scorer is not None:
                self._score = bag.scorer(rows.held_out.gather(), self._link)

        notify("member begins")
        self.ensemble = self._restore_trees()
        self._look_ahead = None
        if isinstance(self._rows, RoundRows):
            self._look_ahead = LookAhead(self._rows, self._held_out, self._key, self._rate)
        else:
            self._summary = self._rows.advance(self.ensemble)
        # Before the first tree, only a loss that sums along each row's path needs to see the rows.
        has_start = len(self.ensemble) or self._loss.is_path_dependent
        at_start = self._advance_held_out() if has_start else None
        self.start = _resume(member, self._held_out_figures(at_start))

    def reaches(self, round_: int) -> bool:
        """Return whether the member has a tree of that round, or may still get one."""
        return round_ < max(self._most_rounds, len(self.member.trees))

    def add_tree(self, active_logits: Array | None = None) -> None:
        """Take the member through one more round."""
        self._notify("round begins")
        round_ = len(self.ensemble)
        tree, training, held_out = self._run_round(self._next_settings(active_logits))
        if not math.isfinite(training.largest_gradient + training.largest_hessian):
            raise ValueError(
                f"Training diverged in round {round_ + 1}. Lower learning_rate, which is "
                f"{self._rate}."
            )
        figures = {TRAIN: self._mean_loss(self._rows, training), **self._held_out_figures(held_out)}
        if self.allowed_ids is not None:
            tree = tree._replace(nodes=_to_global_feature_ids(tree.nodes, self.allowed_ids))
        self.member.trees.append(tree)
        self.member.rates.append(self._rate)
        for name, figure in figures.items():
            self.member.curves[name].append(figure)
        self.member.progress = self.start
        if self._notify("round ends"):
            self._most_rounds = round_ + 1

    def finish(self, stopping: Stopping) -> None:
        stopping.trim(self.member, self.start.n_fixed, self._options.overshoot)
        self.member.progress = self.start._replace(is_done=True)
        self._notify("member ends")

    def _run_round(self, settings: TreeSettings) -> FinishedRound:
        """Add a tree to the ensemble, and to the logits of all rows."""
        round_ = len(self.ensemble)
        if self._look_ahead is not None:
            # A score is taken on the host, from the logits after each round.
            most_ahead = max(self._most_rounds - round_, 1) if self._score is None else 1
            finished = self._look_ahead.next_round(self.ensemble, settings, most_ahead)
            append_tree(self.ensemble, finished.tree.nodes, finished.tree.values, self._rate)
            return finished
        rows = cast(TreeRows, self._rows)
        tree = grow_tree(rows, settings, self._summary, derive_key(self._key, round_), round_)
        append_tree(self.ensemble, tree.nodes, tree.values, self._rate)
        self._summary = rows.advance(self.ensemble)  # which renews the gradients
        return FinishedRound(tree, self._summary, self._advance_held_out())

    def _next_settings(self, active_logits: Array | None) -> TreeSettings:
        settings = self._settings
        trees = self.member.trees
        # In a balanced design with a pure interaction, no first split gains on all the rows.
        if self._options.breaks_ties and trees and len(trees[-1].nodes) == 1:
            settings = replace(settings, subsample=settings.subsample / 2)
        if len(settings.directions) and settings.n_logits > 1:
            # Quantiles take turns. One's bounds would force steps on another that none could undo.
            active_logits = np.array([len(self.ensemble) % settings.n_logits])
        if active_logits is not None:
            settings = replace(settings, active_logits=active_logits)
        return settings

    def _row_data(self, data: Dataset, buckets: PerSlice[Buckets]) -> Any:
        """A backend elsewhere takes the parts where they are. One here takes the only part."""
        if self.allowed_ids is not None:
            buckets = buckets.map(getitem, self.allowed_ids)
        parts = data.parts.map(_row_data_of, buckets, self._link)
        return parts if parts.is_remote else parts.collect(lambda part: part)[0]

    def _restore_trees(self) -> TreeEnsemble:
        """Return the ensemble of the trees that the member already has."""
        ensemble = TreeEnsemble(self._settings.n_logits)
        all_rows = [self._rows] if self._held_out is None else [self._rows, self._held_out]
        for tree, rate in zip(self.member.trees, self.member.rates, strict=True):
            if self._loss.is_path_dependent:
                for rows in all_rows:
                    rows.advance(ensemble)
            nodes = tree.nodes
            if self.allowed_ids is not None:
                nodes = _to_local_feature_ids(nodes, self.allowed_ids)
            append_tree(ensemble, nodes, tree.values, rate)
        if self.member.trees:
            accumulators = np.concatenate([tree.accumulators for tree in self.member.trees])
            for rows in all_rows:
                rows.restore(ensemble, accumulators)
        return ensemble

    def _advance_held_out(self) -> LossSummary | None:
        return None if self._held_out is None else self._held_out.advance(self.ensemble)

    def _held_out_figures(self, summary: LossSummary | None) -> dict[str, float]:
        if self._held_out is None or summary is None:
            return {}
        figures = {VALIDATION: self._mean_loss(self._held_out, summary)}
        if self._score is not None and len(self.ensemble):
            figures[SCORE] = self._score(self._held_out.logits())
        return figures

    def _mean_loss(self, rows: Rows, summary: LossSummary) -> float:
        return self._loss.report(summary.loss * LOSS_UNIT / rows.total_weight, self._link)


def _row_data_of(part: Part, buckets: Buckets, link: Link) -> RowData:
    logits = link.start(len(part), part.offsets)
    return RowData(buckets, part.y, weights=part.weights, logits=logits, groups=part.groups)


def _to_global_feature_ids(nodes: Array, allowed_ids: Array) -> Array:
    nodes = nodes.copy()
    nodes[:, FEATURE] = np.append(allowed_ids, -1)[nodes[:, FEATURE]]
    return nodes


def _to_local_feature_ids(nodes: Array, allowed_ids: Array) -> Array:
    is_split = nodes[:, FEATURE] >= 0
    if not np.isin(nodes[is_split, FEATURE], allowed_ids).all():
        raise ValueError("The checkpoint is damaged: a tree tests a feature that it was not shown.")
    nodes = nodes.copy()
    nodes[is_split, FEATURE] = allowed_ids.searchsorted(nodes[is_split, FEATURE])
    return nodes


def _resume(member: Member, figures: dict[str, float]) -> Progress:
    """Cut the curves to the trees, and return where early stopping starts from.

    `figures` are those of the trees so far, on the present held-out rows.
    """
    n_trees = len(member.trees)
    for name, curve in member.curves.items():
        length = n_trees if name == TRAIN or name in figures else 0
        curve[:] = (curve + [math.nan] * length)[:length]
    if member.progress is not None:
        return member.progress
    if not (n_trees and figures):
        return Progress(n_fixed=n_trees, best=n_trees, least=math.inf)
    criterion = Figures(figures[VALIDATION], figures.get(SCORE)).criterion
    record = [Figures.after(round_, [member]).criterion for round_ in range(n_trees)]
    if record[-1] != criterion:  # other rows than before, so their record does not count
        return Progress(n_fixed=n_trees, best=n_trees, least=criterion)
    best = int(np.nanargmin(record))
    return Progress(n_fixed=n_trees, best=best + 1, least=record[best])
