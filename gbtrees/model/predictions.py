"""From a user's rows to predictions, for whatever can give the raw ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from gbtrees.data.inputs.arguments import Reader
from gbtrees.ops.arrays import Array
from gbtrees.tasks.outputs import squeezed
from gbtrees.tasks.task import Task


class PredictionSettings(NamedTuple):
    """The parameters of an estimator that may change after `fit`, and that predictions follow."""

    reader: Reader
    n_jobs: int | None = None
    # From a number of rows, the backend that predicts so many. None is this process's threads.
    choose_backend: Callable[[int], Any] | None = None
    offset: Any = None  # of the rows that a scorer will predict, as it cannot pass one itself


class Predicts(ABC):
    """Turns raw predictions into the user's: for a `Model`, or a scorer's stand-in during a fit.

    `X` and `offset` are as the user gave them.
    """

    task: Task

    @abstractmethod
    def predict_raw(self, X: Any, settings: PredictionSettings, offset: Any = None) -> Array:
        """Return the predictions before the link, float64 ``[row, logit]``."""

    def predict(self, X: Any, settings: PredictionSettings, offset: Any = None) -> Array:
        return self.task.predictions(self.predict_raw(X, settings, offset))

    def predict_proba(self, X: Any, settings: PredictionSettings, offset: Any = None) -> Array:
        return self.task.output.inverse_link(self.predict_raw(X, settings, offset))

    def decision_function(self, X: Any, settings: PredictionSettings, offset: Any = None) -> Array:
        return squeezed(self.predict_raw(X, settings, offset))
