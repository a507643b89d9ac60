"""The arguments that hold rows, and the settings by which an estimator reads them.

Rows are matched by position, but pandas matches them by label. Where the two disagree either may
be meant: `X` was sorted and `y` was not, or both were shuffled and only one index was reset.
"""

from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.disk.sources import column_names, is_source, positions_of, spooled
from gbtrees.data.inputs.containers import split_column
from gbtrees.data.inputs.reading import read_table
from gbtrees.data.libraries import is_pandas, pd
from gbtrees.data.schema import Schema
from gbtrees.data.table import Table


class RowArguments(NamedTuple):
    """Some rows as the user gave them."""

    X: Any
    y: Any
    sample_weight: Any = None
    groups: Any = None
    offset: Any = None
    suffix: str = ""  # that the arguments' names have in errors

    def by_name(self) -> dict[str, Any]:
        """Return the arguments under the names that the user knows."""
        return {name + self.suffix: getattr(self, name) for name in self._fields[:-1]}

    def with_source_read(self, shows_progress: bool = False) -> "RowArguments":
        """Return the rows with any source read, and the columns that the others name moved out."""
        if not is_source(self.X):
            return self
        names = column_names(self.X)
        named = {
            field: positions
            for field in self._fields[1:-1]
            if (positions := positions_of(names, getattr(self, field), field + self.suffix))
        }
        frame = spooled(self.X, shows_progress)
        taken = set().union(*named.values())
        features = frame.select([j for j in range(len(names)) if j not in taken])
        arguments = {field: frame.select(named[field]).as_argument() for field in named}
        return self._replace(X=features.loaded_if_small(), **arguments)

    def require_same_order(self) -> None:
        """Refuse pandas arguments whose indexes and positions match the rows differently."""
        require_same_order(**self.by_name())


class Reader(NamedTuple):
    """How one estimator reads rows."""

    owner: str  # its name, for errors
    on_unseen: str = "ignore"
    needs_groups: bool = False
    group_column: str | int | None = None

    def read(self, X: Any, schema: Schema) -> Table:
        """Return `X` as it was read in `fit`, without any column of groups."""
        column = self.group_column
        if type(X) is not np.ndarray and is_source(X):
            X = spooled(X).loaded_if_small()
        is_by_position = column is not None and not (schema.named and isinstance(column, str))
        if is_by_position and _width(X) == len(schema.names) + 1:
            X = split_column(X, column, "group_column")[0]
        if schema.array_rules is not None:
            X = schema.array_rules.apply(X, schema.names)
        return read_table(X, schema, self.on_unseen, owner=self.owner)

    def with_groups(self, given: RowArguments) -> RowArguments:
        """Return the rows with their column of groups moved out of `X`."""
        if self.group_column is not None:
            X, column = split_column(given.X, self.group_column, "group_column")
            given = given._replace(X=X, groups=column if given.groups is None else given.groups)
        if given.groups is None and self.needs_groups:
            raise ValueError(
                f"A ranker needs each row's query. Pass groups{given.suffix}, with an id for each "
                "row, or set group_column."
            )
        return given


def _width(X: Any) -> int | None:
    if isinstance(X, list | tuple):
        return len(X[0]) if X and isinstance(X[0], list | tuple) else None
    return getattr(X, "shape", (None,))[-1]


class IndexDigest(NamedTuple):
    """Sums of the hashes of an index's labels, which merge across partitions."""

    n_rows: int
    labels: int  # the same in any order
    order: int  # with each hash times its position


def digest_of(value: Any) -> IndexDigest | None:
    """Return the digest of the index of a pandas frame or series, and None for anything else."""
    if not is_pandas(value, "DataFrame", "Series"):
        return None
    hashes = pd.util.hash_pandas_object(value.index, index=False).to_numpy()
    positions = np.arange(len(hashes), dtype=np.uint64)
    return IndexDigest(len(hashes), int(hashes.sum()), int((hashes * positions).sum()))


def merge_digests(digests: Iterable[IndexDigest | None]) -> IndexDigest | None:
    """Return the digest of partitions end to end."""
    n_rows = labels = order = 0
    for digest in digests:
        if digest is None:
            return None
        order += digest.order + n_rows * digest.labels
        n_rows += digest.n_rows
        labels += digest.labels
    return IndexDigest(n_rows, labels % 2**64, order % 2**64)


def require_same_order(**arguments: Any) -> None:
    """Raise ValueError if two of the arguments have the same index labels in different orders."""
    indexed = {n: a for n, a in arguments.items() if is_pandas(a, "DataFrame", "Series")}
    if not all(a.index.equals(b.index) for a, b in combinations(indexed.values(), 2)):
        compare_digests({name: digest_of(value) for name, value in indexed.items()})


def compare_digests(digests: Mapping[str, IndexDigest | None]) -> None:
    """As `require_same_order`, from the digest of each argument."""
    for (first, a), (second, b) in combinations(digests.items(), 2):
        if a and b and (a.n_rows, a.labels) == (b.n_rows, b.labels) and a.order != b.order:
            raise ValueError(
                f"{first} and {second} have the same index labels in different orders, so their "
                f"rows could be matched in two ways. To match them by index, pass "
                f"{second}.loc[{first}.index]; by position, {second}.to_numpy()."
            )
