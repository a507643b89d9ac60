"""All that a fit is asked to do, apart from its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gbtrees.backends.protocol import Backend
from gbtrees.features.constraints import Constraints
from gbtrees.model.model import Model
from gbtrees.model.parameters import Parameters
from gbtrees.tasks.losses.base import Loss
from gbtrees.tasks.task import Task
from gbtrees.training.bag import Scorer
from gbtrees.training.clock import Clock
from gbtrees.training.listeners import Listener


@dataclass(frozen=True)
class Job:
    loss: Loss
    parameters: Parameters
    constraints: Constraints
    seed: int
    n_threads: int
    backend: Backend
    task: Task = field(default_factory=Task)
    scorer: Scorer | None = None
    listeners: Sequence[Listener] = ()
    previous: Model | None = None  # a finished one to add rounds to
    resumed: Model | None = None  # a snapshot of this very job
    time_column: int | None = None  # that orders the rows, if the model is to have a forecast
    has_own_functions: bool = False  # the user's code may have been edited since that snapshot
    clock: Clock = field(default_factory=Clock)
