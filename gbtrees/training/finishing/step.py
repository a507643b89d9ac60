"""A finishing *step* takes a model whose trees are grown, and returns it with one more thing."""

from collections.abc import Callable
from typing import NamedTuple

from gbtrees.model.model import Model
from gbtrees.training.blending import HeldOut
from gbtrees.training.config import Context
from gbtrees.training.dataset import PreparedData
from gbtrees.training.plan import Plan
from gbtrees.training.training_set import TrainingSet


class Fit(NamedTuple):
    """The fit that is being finished."""

    data: PreparedData  # with the user's `y`
    rows: TrainingSet  # the same rows, in the loss's units
    plan: Plan
    context: Context


# A step that changes predictions also returns the held-out rows as they are then predicted.
Finished = tuple[Model, HeldOut | None]
Step = Callable[[Model, HeldOut | None, Fit], Finished]
