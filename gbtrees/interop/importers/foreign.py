"""Another library's model, in terms that no longer depend on which library it was."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array


class LevelSplit(NamedTuple):
    """A split on a category. Blanks go where `ForeignTree.blanks_left` says."""

    codes: Array  # the levels that it lists, as places in `Foreign.categories`
    listed_left: bool  # whether those go left; the other levels go the other way
    unseen_left: bool


@dataclass(frozen=True)
class ForeignTree:
    """Each array has an item for each node. The root is node 0."""

    left: Array  # -1 at a leaf
    right: Array
    columns: Array
    thresholds: Array  # float64: values up to it go left
    blanks_left: Array
    values: Array  # [n_nodes, 1 or n_outputs], added to the raw prediction at a leaf
    covers: Array  # rows, or anything in proportion to them
    gains: Array | None
    output: int = 0  # the first that `values` adds to
    level_splits: Mapping[int, LevelSplit] = field(default_factory=dict)  # by node


@dataclass(frozen=True)
class Foreign:
    """A whole model: its columns, its trees, and the estimator that is to hold it."""

    library: str
    estimator: str  # the name of the gbtrees class
    parameters: dict[str, Any]  # of that class: its loss, and how to train further
    n_columns: int
    names: Sequence[str] | None
    categories: Mapping[int, Sequence[Any]]  # by column: its levels, in the library's order
    trees: Sequence[ForeignTree]
    base: Array  # float64 [n_outputs]: the raw prediction before the first tree
    classes: Any = None  # labels; None stands for 0, 1 and so on
    is_multilabel: bool = False
    n_rows: float | None = None  # that it was trained on; None if the covers count them
    blanks: Mapping[int, tuple[float, float]] = field(default_factory=dict)  # ranges, by column
    absent_is_blank: bool = False  # in a sparse matrix


def refuse(library: str, what: str) -> ValueError:
    return ValueError(f"This {library} model cannot be imported exactly: {what}.")


def up_to_in_float32(limits: Any) -> Array:
    """Return the greatest float64 values that round to at most these float32 `limits`."""
    limits = np.asarray(limits, np.float32)
    with np.errstate(over="ignore"):
        middles = limits / np.float64(2) + np.nextafter(limits, np.float32(np.inf)) / np.float64(2)
        rounds_down = middles.astype(np.float32) <= limits
    return np.where(rounds_down, middles, np.nextafter(middles, -np.inf))


def below_in_float32(limits: Any) -> Array:
    """Return the greatest float64 values that round to less than these float32 `limits`."""
    return up_to_in_float32(np.nextafter(np.asarray(limits, np.float32), np.float32(-np.inf)))


def set_bits(words: Array) -> Array:
    """Return the members of a bit set that is held in words of 32 bits."""
    return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))


def declared_categories(X: Any) -> dict[int, list[Any]]:
    """Return the levels of each column of a pandas frame that has a category dtype."""
    dtypes = enumerate(getattr(X, "dtypes", ()))
    return {j: dtype.categories.tolist() for j, dtype in dtypes if hasattr(dtype, "categories")}
