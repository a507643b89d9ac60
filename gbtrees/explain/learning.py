"""The course of a fit: its losses, and where it stopped."""

from typing import NamedTuple

import numpy as np

from gbtrees.explain.subject import Subject
from gbtrees.ops.buckets import Array


class Course(NamedTuple):
    losses: dict[str, Array]  # "train", and "validation" if there is one: by round, from round 1
    kept: Array  # the rounds that each bag member kept
    stopped: bool  # whether early stopping chose them

    @property
    def stop_text(self) -> str:
        first, last = self.kept.min(), self.kept.max()
        if first == last:
            return f"stopped at round {last:,}"
        return f"members stopped at rounds {first:,} to {last:,}"


def course_of(subject: Subject) -> Course:
    losses = {name: curve for name, curve in subject.history.items() if name != "score"}
    members, kept = np.unique(subject.model.members, return_counts=True)
    kept = kept[members < subject.parameters["n_bags"]]  # a forecast's members have no curves
    return Course(losses, kept, bool(subject.parameters["early_stopping"]))
