"""An estimator's parameters, as everything that trains a model takes them."""

import secrets
from dataclasses import dataclass
from typing import Any

import numpy as np

from gbtrees.backends.cores import count_threads
from gbtrees.backends.protocol import Backend
from gbtrees.backends.registry import check_cluster, local_backend
from gbtrees.data.accepts import Accepts, check, integer, one_of
from gbtrees.data.inputs.arguments import Reader
from gbtrees.features.constraints import Constraints
from gbtrees.model.file.format import Stored
from gbtrees.model.model import Model
from gbtrees.model.parameters import AUTO, Parameters, read_parameters
from gbtrees.tasks.targets import Problem
from gbtrees.training.forecasting.time_order import find_time_column
from gbtrees.training.sliced_dataset import SlicedDataset

_GENERATORS = (np.random.RandomState, np.random.Generator)
_SEEDS = integer(0, 2**32 - 1) | one_of(None)
_SEEDS |= Accepts(lambda x: isinstance(x, _GENERATORS), "a NumPy RandomState or Generator")


@dataclass(frozen=True)
class Settings:
    """``settings[name]`` is a parameter as the user gave it. It is checked where it is used."""

    problem: Problem
    values: dict[str, Any]
    reader: Reader
    keeps_zones: bool = True  # whether `fit` reads a time by its local clock

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def is_set_to(self, name: str, word: str) -> bool:
        """Return whether a parameter, which may also take an array, is that word."""
        return isinstance(self[name], str) and self[name] == word

    @property
    def parameters(self) -> Parameters:
        return read_parameters(self.values)

    @property
    def n_threads(self) -> int:
        return count_threads(self["n_jobs"])

    def local_backend(self) -> Backend:
        return local_backend(self["backend"], self["mixed_precision"])

    def check_cluster(self) -> None:
        check_cluster(
            self["cluster"], backend=self["backend"], mixed_precision=self["mixed_precision"]
        )

    def stored(self, model: Model) -> Stored:
        """Return what a file holds of `model` and these settings."""
        return Stored(self.problem.estimator, self.values, model)

    def time_column(self, data: SlicedDataset, constraints: Constraints) -> int | None:
        """Return the column that orders the rows, if the model is to have a forecast."""
        is_auto = self.is_set_to("time_column", AUTO)
        if is_auto and self["preset"] == "plain":
            return None
        j = find_time_column(data, self["time_column"])
        if j is None or not (
            constraints.groups or (constraints.directions and constraints.directions[j])
        ):
            return j
        if is_auto:
            return None
        raise ValueError(
            "time_column puts the time in every branch of the trees, so it cannot go with "
            "interaction_cst, or with monotonic_cst on that column."
        )


def draw_seed(random_state: Any) -> int:
    """NumPy's global generator is never touched."""
    random_state = check("random_state", random_state, _SEEDS)
    if isinstance(random_state, _GENERATORS):
        return int.from_bytes(random_state.bytes(4), "little")
    return secrets.randbits(32) if random_state is None else int(random_state)
