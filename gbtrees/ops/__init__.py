"""The compiled kernels. Only the names exported here are public, and they check their arguments."""

from gbtrees.ops.adagrad import (
    apply_adagrad,
    apply_proximal_adagrad,
    sparse_apply_adagrad,
    sparse_apply_proximal_adagrad,
)
from gbtrees.ops.trees.walk import training_predict

__all__ = [
    "apply_adagrad",
    "apply_proximal_adagrad",
    "sparse_apply_adagrad",
    "sparse_apply_proximal_adagrad",
    "training_predict",
]


def __dir__() -> list[str]:
    return __all__
