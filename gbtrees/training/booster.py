"""The boosting loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gbtrees.backends.rows import Measure, Rows
from gbtrees.ops.ensemble import TreeEnsemble, append_tree
from gbtrees.ops.gradients import LOSS_UNIT
from gbtrees.ops.growth import Growth
from gbtrees.ops.randomness import derive_key
from gbtrees.training.grower import Tree, TreeRule, grow_tree


@dataclass
class Member:
    """One boosted sequence of trees. ``losses[r]`` is the mean loss after tree ``r``."""

    trees: list[Tree] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    training_losses: list[float] = field(default_factory=list)
    held_out_losses: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Schedule:
    n_rounds: int
    learning_rate: float
    patience: int | None  # rounds without a lower held-out loss before stopping
    overshoot: float  # the multiple of the best round to keep, as far as it was grown
    key: int
    report: Callable[[float], float]  # from a mean loss to the figure that users know


def boost(
    member: Member,
    rows: Rows,
    held_out: Rows | None,
    growth: Growth,
    rule: TreeRule,
    schedule: Schedule,
    on_round: Callable[[Member], None],
) -> None:
    """Add trees to `member`. With patience, stop and drop those past the best held-out loss."""

    def reported(rows: Rows, measure: Measure) -> float:
        return schedule.report(measure.loss * LOSS_UNIT / rows.total_weight)

    ensemble = TreeEnsemble(rule.n_logits)
    for tree, rate in zip(member.trees, member.rates, strict=True):
        append_tree(ensemble, tree.nodes, tree.values, rate)
    first = best = len(ensemble)
    losses, least = member.held_out_losses, math.inf
    del member.training_losses[first:], losses[0 if held_out is None else first :]
    measure = rows.advance(ensemble)
    if held_out is not None and first:
        least = reported(held_out, held_out.advance(ensemble))
        losses += [math.nan] * (first - len(losses))
        if losses[-1] == least:  # the same rows as before, so their record still counts
            best = int(np.nanargmin(losses)) + 1
            least = losses[best - 1]

    for round_ in range(first, schedule.n_rounds):
        if schedule.patience is not None and round_ - best >= schedule.patience:
            break
        tree = grow_tree(rows, growth, rule, measure, derive_key(schedule.key, round_), round_)
        append_tree(ensemble, tree.nodes, tree.values, schedule.learning_rate)
        member.trees.append(tree)
        member.rates.append(schedule.learning_rate)
        measure = rows.advance(ensemble)
        if not math.isfinite(measure.largest_gradient):
            raise ValueError(
                f"Training diverged in round {round_ + 1}. Lower learning_rate, which is "
                f"{schedule.learning_rate}."
            )
        member.training_losses.append(reported(rows, measure))
        if held_out is not None:
            losses.append(reported(held_out, held_out.advance(ensemble)))
        on_round(member)
        if schedule.patience is None:
            best = round_ + 1
        elif losses[-1] < least or not best:
            best, least = round_ + 1, losses[-1]
    n_kept = max(int(best * schedule.overshoot), first)
    del member.trees[n_kept:], member.rates[n_kept:]
