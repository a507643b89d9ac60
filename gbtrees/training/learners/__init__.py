"""Every kind of bag member."""

from collections.abc import Mapping
from typing import Any

from gbtrees.data.accepts import check, one_of
from gbtrees.training.learners.learner import Learner
from gbtrees.training.learners.network import Networks
from gbtrees.training.learners.student import Student
from gbtrees.training.learners.teachers import DeepNetworks, GaussianProcesses
from gbtrees.training.learners.trees import BoostedTrees

LEARNERS: list[type[Learner]] = [BoostedTrees, Networks, GaussianProcesses, DeepNetworks, Student]


def learner_of(variant: Mapping[str, Any]) -> type[Learner]:
    """Return the learner that a variant asks for."""
    usual = Networks if variant.get("hidden_units") else BoostedTrees
    by_name = {learner.name: learner for learner in LEARNERS}
    return by_name[
        check("A variant's learner", variant.get("learner", usual.name), one_of(*by_name))
    ]
