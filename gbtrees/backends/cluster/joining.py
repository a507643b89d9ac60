"""Partitions end to end, so that a value means the same whichever others it is joined with.

Dask's own `concat` refuses categories of different types, such as those of a blank partition, and
rounds large integers that meet a partition of floats.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals
from scipy import sparse

from gbtrees.data.inference import has_large_integers


class Heading(NamedTuple):
    n_rows: int
    columns: list[Any]  # a frame's labels, or an array's shape without its rows


def count_rows(partition: Any) -> int:
    return partition.shape[0] if hasattr(partition, "shape") else len(partition)


def heading_of(partition: Any) -> Heading:
    is_frame = isinstance(partition, pd.DataFrame)
    columns = partition.columns if is_frame else np.shape(partition)[1:]
    return Heading(count_rows(partition), list(columns))


def require_same_columns(headings: Iterable[Heading], name: str) -> None:
    filled = [(i, heading.columns) for i, heading in enumerate(headings) if heading.n_rows]
    for i, columns in filled[1:]:
        if columns != filled[0][1]:
            raise ValueError(
                f"The partitions of {name} must have the same columns in the same order, but "
                f"partition {filled[0][0]} has {filled[0][1]!r:.200} and partition {i} has "
                f"{columns!r:.200}."
            )


def joined(partitions: Sequence[Any]) -> Any:
    """They must have the same columns."""
    first, *rest = partitions = [one for one in partitions if count_rows(one)] or partitions[:1]
    if not rest:
        return first
    if any(map(sparse.issparse, partitions)):
        return sparse.vstack(list(map(sparse.csr_matrix, partitions)), "csr")
    if isinstance(first, pd.Series | pd.DataFrame):
        join = _joined_series if isinstance(first, pd.Series) else _joined_frames
        return join(partitions).set_axis(first.index.append([one.index for one in rest]))
    return (np.ma if any(map(np.ma.isMaskedArray, partitions)) else np).concatenate(partitions)


def _joined_frames(frames: Sequence[Any]) -> Any:
    if all(frame.dtypes.equals(frames[0].dtypes) for frame in frames):
        return pd.concat(frames, ignore_index=True)
    by_column = zip(*([series for _, series in frame.items()] for frame in frames), strict=True)
    return pd.concat(map(_joined_series, by_column), axis=1).set_axis(frames[0].columns, axis=1)


def _joined_series(pieces: Sequence[Any]) -> Any:
    if all(isinstance(piece.dtype, pd.CategoricalDtype) for piece in pieces):
        if len({piece.cat.categories.dtype for piece in pieces}) > 1:
            pieces = [p.cat.rename_categories(p.cat.categories.astype(object)) for p in pieces]
        return pd.Series(union_categoricals(list(pieces), ignore_order=True), name=pieces[0].name)
    if any(piece.dtype != pieces[0].dtype for piece in pieces) and any(map(_would_round, pieces)):
        pieces = [piece.astype(object) for piece in pieces]
    return pd.concat(pieces, ignore_index=True)


def _would_round(series: Any) -> bool:
    return has_large_integers(np.asarray(series.dropna()))
