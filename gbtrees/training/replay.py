"""Checking that the user's loss and scoring functions are those that a checkpoint was made with.

A function's name or code does not tell: it may read a global, a closure or a file. So some of the
stored rounds are grown again, and must come out the same. A function's loss is summed along the
whole path of each row, so the last round also vouches for the gradients of all before it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gbtrees.features.feature_set import Features
from gbtrees.model.record import SCORE, TRAIN, Progress
from gbtrees.training.bag import Trainer
from gbtrees.training.booster import Member

_TOLERANCE = 1e-5  # another machine may round a function's results otherwise


def require_same_functions(trainer: Trainer, members: Sequence[Member], features: Features) -> None:
    """Raise ValueError unless `trainer` would have grown the trees that `members` have."""
    for number, member in enumerate(members):
        if (progress := member.progress) is None:
            continue
        rounds = {progress.n_fixed, progress.best - 1, len(member.trees) - 1}
        for round_ in sorted(rounds.intersection(range(progress.n_fixed, len(member.trees)))):
            again = _regrown(trainer, number, member, features, round_)
            if changed := _changed_function(member, again, round_):
                raise ValueError(
                    f"The checkpoint is from a fit with another {changed} function: this one "
                    f"gives other results in round {round_ + 1}. Delete the checkpoint, or choose "
                    "another checkpoint_dir."
                )


def _regrown(
    trainer: Trainer, number: int, member: Member, features: Features, round_: int
) -> Member:
    """Return a copy of `member` up to `round_`, in which that round was trained anew."""
    again = member.copy()
    del again.trees[round_:], again.rates[round_:]
    again.progress = Progress(n_fixed=round_ + 1, best=round_, least=math.inf)
    shorter = replace(trainer, parameters=replace(trainer.parameters, n_estimators=round_ + 1))
    shorter.train_member(number, again, features, trainer.featurizer.n_threads, lambda _: False)
    return again


def _changed_function(stored: Member, again: Member, round_: int) -> str | None:
    def is_same(curve: str) -> bool:
        old, new = (member.curves[curve][round_ : round_ + 1] for member in (stored, again))
        return len(old) == len(new) and np.allclose(old, new, rtol=_TOLERANCE, atol=0)

    old, new = stored.trees[round_], again.trees[round_]
    is_same_tree = np.array_equal(old.nodes, new.nodes) and np.allclose(
        old.values, new.values, rtol=0, atol=_TOLERANCE * abs(old.values).max()
    )
    if not (is_same_tree and is_same(TRAIN)):
        return "loss"
    return None if is_same(SCORE) else "scoring"
