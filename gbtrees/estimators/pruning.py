"""Letting an Optuna trial end a fit that is doing badly."""

import math
from typing import Any

from gbtrees.training.record import Listener, Round

_ROUNDS_PER_REPORT = 10  # a report costs about as much as a small table's round


def pruning_listener(trial: Any) -> Listener | None:
    """Return a listener that reports the first member's least held-out loss so far.

    In a study that maximises, the loss is negated. The listener raises ``optuna.TrialPruned``.
    """
    if trial is None:
        return None
    if not hasattr(trial, "should_prune"):
        raise TypeError(f"trial must be an Optuna trial; found {type(trial).__name__}.")
    import optuna

    study, least = getattr(trial, "study", None), math.inf
    sign = -1 if study is not None and study.direction.name == "MAXIMIZE" else 1

    def listen(event: Round) -> None:
        nonlocal least
        if event.member or event.stage != "round ends":
            return
        if event.held_out_loss is None:
            raise ValueError(
                "A trial is pruned by its held-out loss, but this fit holds no rows out. Pass "
                "X_val and y_val, or set early_stopping=True."
            )
        least = min(least, event.held_out_loss)
        if event.n_rounds % _ROUNDS_PER_REPORT == 0:
            trial.report(sign * least, event.n_rounds)
            if trial.should_prune():
                raise optuna.TrialPruned(f"Pruned in round {event.n_rounds}.")

    return listen
