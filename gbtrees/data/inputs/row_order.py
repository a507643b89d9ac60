"""Noticing pandas arguments that have the same index labels in different orders.

Rows are matched by position, but pandas matches them by label. Where the two disagree either may
be meant: `X` was sorted and `y` was not, or both were shuffled and only one index was reset.
"""

from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.libraries import is_pandas, pd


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
        n_rows, labels = n_rows + digest.n_rows, labels + digest.labels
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
