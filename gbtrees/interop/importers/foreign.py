"""Another library's model, in terms that no longer depend on which library it was."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbtrees.data.array_rules import ArrayRules
from gbtrees.data.cells import level_text
from gbtrees.ops.arrays import Array
from gbtrees.tasks.conventions import Conventions

Levels = Mapping[int, Any]  # by the library's code

_MOST_PLAIN_CODES = 4096


class LevelSplit(NamedTuple):
    """A split on a category. Blanks go where `Forest.blanks_left` says."""

    codes: Array  # the library's own, of the levels that it lists
    listed_left: bool  # whether those go left; the other levels go the other way
    unseen_left: bool


class Forest(NamedTuple):
    """Trees, with their nodes end to end. A child is counted from its tree's root, the first."""

    sizes: Array  # [tree]
    outputs: Array  # [tree]: the first that its values add to
    left: Array  # -1 at a leaf. This and the other arrays have an item for each node
    right: Array
    columns: Array
    thresholds: Array  # float64: values up to it go left
    blanks_left: Array
    values: Array  # [node, 1 or n_outputs], added to the raw prediction at a leaf
    covers: Array  # rows, or anything in proportion to them
    gains: Array | None
    level_splits: Mapping[int, LevelSplit] = {}  # by node

    @staticmethod
    def joined(forests: Sequence["Forest"], library: str) -> "Forest":
        if not forests:
            raise refuse(library, "it has no trees")
        *fields, _ = zip(*forests, strict=True)
        arrays: Any = (None if parts[0] is None else np.concatenate(parts) for parts in fields)
        firsts = accumulate((len(forest.left) for forest in forests), initial=0)
        level_splits = {
            first + node: split
            for first, forest in zip(firsts, forests, strict=False)
            for node, split in forest.level_splits.items()
        }
        return Forest._make([*arrays, level_splits])

    def values_by_output(self, n_outputs: int) -> Array:
        """Return float64 ``[node, output]``."""
        if self.values.shape[1] == n_outputs:
            return self.values.astype(np.float64, copy=False)
        values = np.zeros((len(self.values), n_outputs))
        values[np.arange(len(values)), self.outputs.repeat(self.sizes)] = self.values[:, 0]
        return values


@dataclass(frozen=True)
class Foreign:
    """A whole model: its columns, its trees, and the estimator that is to hold it."""

    library: str
    estimator: str  # the name of the gbtrees class
    parameters: dict[str, Any]  # of that class: its loss, and how to train further
    n_columns: int
    names: Sequence[str] | None
    categories: Mapping[int, Levels]  # by column
    trees: Forest
    base: Array  # float64 [n_outputs]: the raw prediction before the first tree
    classes: Any = None  # labels; None stands for 0, 1 and so on
    is_multilabel: bool = False
    n_rows: float | None = None  # that it was trained on; None if the covers count them
    blanks: Mapping[int, tuple[float, float]] = field(default_factory=dict)  # ranges, by column
    absent_is_blank: bool = False  # in a sparse matrix
    array_rules: ArrayRules | None = None
    conventions: Conventions = Conventions()  # noqa: RUF009


def refuse(library: str, what: str) -> ValueError:
    return ValueError(f"This {library} model cannot be imported exactly: {what}.")


def read_lists(texts: Sequence[bytes], separator: str, dtype: type) -> tuple[Array, Array]:
    """Return the numbers that some texts list, end to end, and how many each has.

    A model has a few numbers for each node, and Python would take most of an import to parse them.
    """
    strings = pa.array([text or None for text in texts], pa.large_binary())
    lists = pc.split_pattern(strings, separator)
    try:
        numbers = lists.flatten().cast(pa.from_numpy_dtype(dtype))
    except pa.ArrowInvalid as error:
        raise TypeError(f"A tree has something other than a number: {error}") from None
    return numbers.to_numpy(zero_copy_only=False), np.diff(lists.offsets.to_numpy())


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
    used = np.flatnonzero(words)
    bits = np.flatnonzero(
        np.unpackbits(words[used].astype("<u4").view(np.uint8), bitorder="little")
    )
    return np.asarray(used[bits // 32] * 32 + bits % 32)


def codes_as_levels(column: int, trees: Forest, seen: Sequence[int] = ()) -> Levels:
    """Return the levels of a category that was given as numbers, of which some were `seen`.

    A code that no split lists goes where an unseen one does, so long codes need no run from 0.
    """
    codes = set(seen)
    splits = (x for node, x in trees.level_splits.items() if trees.columns[node] == column)
    codes.update(*(split.codes.tolist() for split in splits))
    last = max(codes, default=-1)
    listed = range(last + 1) if last < _MOST_PLAIN_CODES else sorted(codes)
    return {code: code for code in listed if code >= 0}


def taking_codes(categories: Mapping[int, Levels], **rules: Any) -> ArrayRules:
    """Return the rules of a library whose arrays hold a category's codes, and not its levels."""
    texts = {j: tuple(map(level_text, levels.values())) for j, levels in categories.items()}
    named = {j: texts[j] for j, levels in categories.items() if texts[j] != tuple(map(str, levels))}
    return ArrayRules(tuple(categories), named, **rules)


def declared_categories(X: Any) -> dict[int, list[Any]]:
    """Return the levels of each column of a pandas frame that has a category dtype."""
    dtypes = enumerate(getattr(X, "dtypes", ()))
    return {j: dtype.categories.tolist() for j, dtype in dtypes if hasattr(dtype, "categories")}
