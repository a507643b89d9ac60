"""The boosting loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from gbtrees.backends.protocol import LossSummary, Rows, TreeSettings
from gbtrees.model.record import CURVES, SCORE, TRAIN, VALIDATION, Progress
from gbtrees.ops.arrays import Array
from gbtrees.ops.grow.gradients import LOSS_UNIT
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.trees.ensemble import FEATURE, TreeEnsemble, append_tree, trees_of
from gbtrees.training.grower import Tree, grow_tree
from gbtrees.training.output_stopping import OutputStopping

Stage = Literal["member begins", "round begins", "round ends", "member ends"]


@dataclass
class Member:
    """One boosted sequence of trees. ``curves[name][r]`` is that figure after tree ``r``."""

    trees: list[Tree] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    curves: dict[str, list[float]] = field(default_factory=lambda: {name: [] for name in CURVES})
    progress: Progress | None = None  # None until this fit has started on it

    def copy(self) -> "Member":
        curves = {name: curve.copy() for name, curve in self.curves.items()}
        return replace(self, trees=self.trees.copy(), rates=self.rates.copy(), curves=curves)


@dataclass(frozen=True)
class Schedule:
    n_rounds: int
    learning_rate: float
    patience: int | None  # rounds without a better held-out figure before stopping
    overshoot: float  # the multiple of the best round to keep, as far as it was grown
    key: int
    report: Callable[[float], float]  # from a mean loss to the figure that users know
    score: Callable[[Array], float] | None  # from held-out logits; it is then what stops
    replays: bool  # the loss must see the rounds of earlier trees one by one
    breaks_ties: bool = False  # after a tree with no split, grow the next on half of the rows
    outputs: OutputStopping | None = None
    shown: Array | None = None  # the features that the rows have buckets of, unless they have all


class Booster:
    """Adds trees to `member`. `notify` hears of each stage, and stops it by returning True."""

    def __init__(
        self,
        member: Member,
        rows: Rows,
        held_out: Rows | None,
        rule: TreeSettings,
        schedule: Schedule,
        notify: Callable[[Stage], bool],
    ) -> None:
        notify("member begins")
        self.member, self._rows, self._held_out = member, rows, held_out
        self._rule, self._schedule, self._notify = rule, schedule, notify
        self._ensemble = _restore(member, rows, held_out, rule, schedule)
        self._measure = rows.advance(self._ensemble)
        self._progress = _resume(member, _held_out_figures(held_out, self._ensemble, schedule))
        if schedule.outputs is not None:
            schedule.outputs.catch_up(trees_of(self._ensemble), self._progress.n_fixed)
        self.is_stopped = False

    @property
    def may_go_on(self) -> bool:
        return not self.is_stopped and len(self.member.trees) < self._schedule.n_rounds

    def run(self) -> None:
        """Train until the schedule ends. With patience, drop the trees past the best figure."""
        member, schedule = self.member, self._schedule
        while self.may_go_on:
            if _is_out_of_patience(member, self._progress, schedule):
                break
            self.add_tree()
        self.finish(self._progress.best)

    def add_tree(self) -> None:
        member, rows, schedule, ensemble = self.member, self._rows, self._schedule, self._ensemble
        self._notify("round begins")
        round_, rule = len(ensemble), _rule_of_next_tree(member, self._rule, schedule)
        key = derive_key(schedule.key, round_)
        tree = grow_tree(rows, rule, self._measure, key, round_)
        append_tree(ensemble, tree.nodes, tree.values, schedule.learning_rate)
        measure = self._measure = rows.advance(ensemble)
        if not math.isfinite(measure.largest_gradient + measure.largest_hessian):
            raise ValueError(
                f"Training diverged in round {round_ + 1}. Lower learning_rate, which is "
                f"{schedule.learning_rate}."
            )
        figures = _held_out_figures(self._held_out, ensemble, schedule)
        member.trees.append(tree if schedule.shown is None else _among_all(tree, schedule.shown))
        member.rates.append(schedule.learning_rate)
        for name, figure in {TRAIN: _reported(rows, measure, schedule), **figures}.items():
            member.curves[name].append(figure)
        if (outputs := schedule.outputs) is not None:
            outputs.observe(trees_of(ensemble))
            self._progress = self._progress._replace(best=max(int(outputs.best.max()), 1))
        elif schedule.patience is None or _is_best(member, self._progress, figures):
            self._progress = self._progress._replace(best=round_ + 1, least=_badness(figures))
        member.progress = self._progress
        self.is_stopped = self._notify("round ends")

    def finish(self, best: int) -> None:
        """Keep the `best` number of trees, and the schedule's overshoot."""
        member, schedule, n_fixed = self.member, self._schedule, self._progress.n_fixed
        best = min(best, len(member.trees))
        n_kept = max(int(best * schedule.overshoot), n_fixed)
        del member.trees[n_kept:], member.rates[n_kept:]
        if schedule.outputs is not None:
            _cut_outputs(
                member, (schedule.outputs.best * schedule.overshoot).astype(int).clip(n_fixed)
            )
        member.progress = self._progress._replace(best=best, is_done=True)
        self._notify("member ends")


def run_together(
    boosters: Sequence[Booster], members: Sequence[Member], n_rounds: int, patience: int
) -> None:
    """Train in turns, and stop all at the round at which `members` together do best.

    That is for a small table, where one member's held-out rows are too few to tell when to stop.
    Any of `members` that has no booster was finished before a checkpoint.
    """
    best, least, best_by_loss, least_loss = 0, (math.inf, math.inf), 0, math.inf
    for round_ in range(n_rounds):
        for booster in boosters:
            if len(booster.member.trees) == round_ and booster.may_go_on:
                booster.add_tree()
        score, loss = (_total_at(members, name, round_) for name in (SCORE, VALIDATION))
        if not best or (-score, loss) < least or math.isnan(least[0] + least[1]):
            best, least = round_ + 1, (-score, loss)
        if not loss >= least_loss:
            best_by_loss, least_loss = round_ + 1, loss
        is_stopped = all(not one.may_go_on or len(one.member.trees) <= round_ for one in boosters)
        if is_stopped or round_ + 1 - max(best, best_by_loss) >= patience:
            break
    for booster in boosters:
        booster.finish(best)


def _total_at(members: Sequence[Member], name: str, round_: int) -> float:
    """Return the sum of a figure in one round. A member that has stopped keeps its last."""
    curves = (member.curves[name] for member in members)
    return sum(curve[min(round_, len(curve) - 1)] for curve in curves if curve)


def _is_out_of_patience(member: Member, progress: Progress, schedule: Schedule) -> bool:
    """A score such as F1 may be flat for long, so a fit goes on while its loss still falls."""
    if schedule.patience is None:
        return False
    if schedule.outputs is not None:
        return not schedule.outputs.is_active.any()
    losses, best = member.curves[VALIDATION], progress.best
    if schedule.score is not None and len(losses) > best:
        best += int(np.nan_to_num(losses[max(best - 1, 0) :], nan=np.inf).argmin())
    return len(member.trees) - best >= schedule.patience


def _is_best(member: Member, progress: Progress, figures: dict[str, float]) -> bool:
    """Return whether the latest round beats the best so far. The loss decides a tie of scores."""
    if not progress.best or _badness(figures) != progress.least:
        return not progress.best or _badness(figures) < progress.least
    return figures[VALIDATION] < member.curves[VALIDATION][progress.best - 1]


def _rule_of_next_tree(member: Member, rule: TreeSettings, schedule: Schedule) -> TreeSettings:
    # In a balanced design with a pure interaction, no first split gains anything on all the rows.
    if schedule.breaks_ties and member.trees and len(member.trees[-1].nodes) == 1:
        rule = replace(rule, subsample=rule.subsample / 2)
    if schedule.outputs is not None and not schedule.outputs.is_active.all():
        rule = replace(rule, active_logits=np.flatnonzero(schedule.outputs.is_active))
    return rule


def _cut_outputs(member: Member, n_kept: Array) -> None:
    """Make each output's values zero in all but its first `n_kept` trees."""
    for round_ in range(n_kept.min(), len(member.trees)):
        tree = member.trees[round_]
        member.trees[round_] = tree._replace(values=np.where(round_ < n_kept, tree.values, 0))


def _among_all(tree: Tree, shown: Array) -> Tree:
    nodes = tree.nodes.copy()
    nodes[:, FEATURE] = np.append(shown, -1)[nodes[:, FEATURE]]
    return tree._replace(nodes=nodes)


def _among_shown(nodes: Array, shown: Array) -> Array:
    nodes, is_split = nodes.copy(), nodes[:, FEATURE] >= 0
    if not np.isin(nodes[is_split, FEATURE], shown).all():
        raise ValueError("The checkpoint is damaged: a tree tests a feature that it was not shown.")
    nodes[is_split, FEATURE] = shown.searchsorted(nodes[is_split, FEATURE])
    return nodes


def _restore(
    member: Member, rows: Rows, held_out: Rows | None, rule: TreeSettings, schedule: Schedule
) -> TreeEnsemble:
    """Return the ensemble of the trees that `member` already has."""
    ensemble = TreeEnsemble(rule.n_logits)
    holders = [rows] if held_out is None else [rows, held_out]
    for tree, rate in zip(member.trees, member.rates, strict=True):
        for holder in holders if schedule.replays else ():
            holder.advance(ensemble)
        nodes = tree.nodes if schedule.shown is None else _among_shown(tree.nodes, schedule.shown)
        append_tree(ensemble, nodes, tree.values, rate)
    for holder in holders if member.trees else ():
        holder.restore(ensemble, np.concatenate([tree.accumulators for tree in member.trees]))
    return ensemble


def _resume(member: Member, figures: dict[str, float]) -> Progress:
    """Fit the curves to the trees. `figures` are those of the present held-out rows."""
    n_trees = len(member.trees)
    for name, curve in member.curves.items():
        length = n_trees if name == TRAIN or name in figures else 0
        curve[:] = (curve + [math.nan] * length)[:length]
    if member.progress is not None:
        return member.progress
    if not (n_trees and figures):
        return Progress(n_trees, n_trees, math.inf)
    record = _badness({name: np.array(member.curves[name]) for name in figures})
    if record[-1] != _badness(figures):  # other rows than before, so their record does not count
        return Progress(n_trees, n_trees, _badness(figures))
    return Progress(n_trees, int(np.nanargmin(record)) + 1, float(np.nanmin(record)))


def _reported(rows: Rows, measure: LossSummary, schedule: Schedule) -> float:
    return schedule.report(measure.loss * LOSS_UNIT / rows.total_weight)


def _held_out_figures(
    held_out: Rows | None, ensemble: TreeEnsemble, schedule: Schedule
) -> dict[str, float]:
    if held_out is None:
        return {}
    figures = {VALIDATION: _reported(held_out, held_out.advance(ensemble), schedule)}
    if schedule.score is not None and len(ensemble):
        figures[SCORE] = schedule.score(held_out.logits())
    return figures


def _badness(figures: dict[str, Any]) -> Any:
    return -figures[SCORE] if SCORE in figures else figures.get(VALIDATION, math.inf)
