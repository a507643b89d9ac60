"""The boosting loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from gbtrees.backends.rows import Measure, Rows
from gbtrees.ops.ensemble import TreeEnsemble, append_tree
from gbtrees.ops.gradients import LOSS_UNIT
from gbtrees.ops.growth import Growth
from gbtrees.ops.randomness import derive_key
from gbtrees.training.knobs import K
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
    """Add trees to `member`. With patience, those after the best held-out loss are dropped."""

    def reported(rows: Rows, measure: Measure) -> float:
        return schedule.report(measure.loss * LOSS_UNIT / rows.total_weight)

    ensemble = TreeEnsemble(rule.n_logits)
    for tree, rate in zip(member.trees, member.rates, strict=True):
        append_tree(ensemble, tree.nodes, tree.values, rate)
    best = len(ensemble)
    del member.training_losses[best:], member.held_out_losses[0 if held_out is None else best :]
    measure, least = rows.advance(ensemble), math.inf
    if held_out is not None and best:
        least = reported(held_out, held_out.advance(ensemble))
        member.held_out_losses += [math.nan] * (best - len(member.held_out_losses))

    for round_ in range(best, schedule.n_rounds):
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
            member.held_out_losses.append(reported(held_out, held_out.advance(ensemble)))
        on_round(member)
        if schedule.patience is None:
            best = round_ + 1
        elif member.held_out_losses[-1] < least or not best:
            best, least = round_ + 1, member.held_out_losses[-1]
        elif round_ + 1 - best >= schedule.patience:
            break
    best = int(best * K.over)
    del member.trees[best:], member.rates[best:]
