"""The boosting loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from gbtrees.backends.rows import Measure, Rows
from gbtrees.ops.buckets import Array
from gbtrees.ops.ensemble import TreeEnsemble, append_tree
from gbtrees.ops.gradients import LOSS_UNIT
from gbtrees.ops.growth import Growth
from gbtrees.ops.randomness import derive_key
from gbtrees.training.grower import Tree, TreeRule, grow_tree

TRAIN, VALIDATION, SCORE = CURVES = ("train", "validation", "score")

Stage = Literal["member begins", "round begins", "round ends", "member ends"]


class Progress(NamedTuple):
    """Where a member stands in early stopping."""

    n_fixed: int  # trees of an earlier fit, which are kept in any case
    best: int  # the trees so far that did best on the held-out rows
    least: float  # their loss there, or their score negated
    is_done: bool = False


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


def boost(
    member: Member,
    rows: Rows,
    held_out: Rows | None,
    growth: Growth,
    rule: TreeRule,
    schedule: Schedule,
    notify: Callable[[Stage], bool],
) -> None:
    """Add trees to `member` until the schedule ends or `notify` returns True.

    With patience, the trees past the best held-out figure are dropped.
    """
    ensemble = _restore(member, rows, held_out, rule, schedule)
    measure = rows.advance(ensemble)
    progress = _resume(member, _held_out_figures(held_out, ensemble, schedule))
    for round_ in range(len(ensemble), schedule.n_rounds):
        if schedule.patience is not None and round_ - progress.best >= schedule.patience:
            break
        notify("round begins")
        tree = grow_tree(rows, growth, rule, measure, derive_key(schedule.key, round_), round_)
        append_tree(ensemble, tree.nodes, tree.values, schedule.learning_rate)
        measure = rows.advance(ensemble)
        if not math.isfinite(measure.largest_gradient + measure.largest_hessian):
            raise ValueError(
                f"Training diverged in round {round_ + 1}. Lower learning_rate, which is "
                f"{schedule.learning_rate}."
            )
        figures = _held_out_figures(held_out, ensemble, schedule)
        member.trees.append(tree)
        member.rates.append(schedule.learning_rate)
        for name, figure in {TRAIN: _reported(rows, measure, schedule), **figures}.items():
            member.curves[name].append(figure)
        if schedule.patience is None or _badness(figures) < progress.least or not progress.best:
            progress = progress._replace(best=round_ + 1, least=_badness(figures))
        member.progress = progress
        if notify("round ends"):
            break
    n_kept = max(int(progress.best * schedule.overshoot), progress.n_fixed)
    del member.trees[n_kept:], member.rates[n_kept:]
    member.progress = progress._replace(is_done=True)


def _restore(
    member: Member, rows: Rows, held_out: Rows | None, rule: TreeRule, schedule: Schedule
) -> TreeEnsemble:
    """The ensemble of the trees that `member` already has."""
    ensemble = TreeEnsemble(rule.n_logits)
    holders = [rows] if held_out is None else [rows, held_out]
    for tree, rate in zip(member.trees, member.rates, strict=True):
        for holder in holders if schedule.replays else ():
            holder.advance(ensemble)
        append_tree(ensemble, tree.nodes, tree.values, rate)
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


def _reported(rows: Rows, measure: Measure, schedule: Schedule) -> float:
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
