"""From the arguments of `fit` and its kin to datasets."""

from typing import Any, NamedTuple

from gbtrees.data.table import Table
from gbtrees.data.targets import read_groups, read_offsets
from gbtrees.estimators.targets import MAX_CLASSES, Target
from gbtrees.losses.base import Output
from gbtrees.ops.buckets import Array
from gbtrees.training.dataset import Dataset


class Given(NamedTuple):
    """Some rows as the user gave them."""

    X: Any
    y: Any
    sample_weight: Any = None
    groups: Any = None
    offset: Any = None
    suffix: str = ""  # that the arguments' names have in errors


def dataset_of(
    given: Given, table: Table, target: Target, y: Array, weights: Array | None
) -> Dataset:
    """`table`, `y` and `weights` have been read from `given`."""
    loss, n_rows = target.loss, table.n_rows
    loss.check(y, f"y{given.suffix}")
    if loss.n_logits(y) > MAX_CLASSES:
        raise ValueError(f"y needs {loss.n_logits(y)} outputs, over the limit of {MAX_CLASSES}.")
    groups = read_groups(given.groups, n_rows, f"groups{given.suffix}")
    offsets = offsets_of(given.offset, n_rows, loss.n_logits(y), loss.output, given.suffix)
    return Dataset(table, y, target.weigh(y, weights), groups, offsets)


def offsets_of(
    offset: Any, n_rows: int, n_logits: int, output: Output, suffix: str = ""
) -> Array | None:
    """Quantiles share one offset; to give all classes the same one would change nothing."""
    offsets = read_offsets(offset, n_rows, 1 if output == "sorted" else n_logits, f"offset{suffix}")
    if offsets is not None and output == "softmax" and offsets.shape[1] == 1:
        raise ValueError(f"offset{suffix} must have a column for each of the {n_logits} classes.")
    return offsets
