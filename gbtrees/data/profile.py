"""How the training rows were spread over each column, for comparing new rows with them.

A column has up to 22 *bins*: one for blanks, and then ranges of numbers, or its commonest levels
and one for all the others. A text is binned by its length, and any other category that has numbers
by the first of them.
"""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gbtrees.data.schema import MISSING, Column, Schema
from gbtrees.data.table import Table
from gbtrees.ops.arrays import Array
from gbtrees.ops.edges import round_edges

PROFILE_ROWS = 4_000
N_MARKS = 20

_MOST_COLUMNS = 500
_N_RANGES = 10
_FEWEST_ROWS = 5  # of a level that has a bin to itself


class Profile(NamedTuple):
    """The bins of some columns, and how many of a sample of the training rows were in each."""

    columns: Array  # int32: those that gained the most, if there are too many
    marks: Array  # float64 [column, N_MARKS]: edges, or checksums of levels; then NaN
    counts: Array  # int32 [column, N_MARKS + 2]: the sampled rows in each bin

    def to_arrays(self) -> dict[str, Array]:
        return {f"profile/{name}": array for name, array in self._asdict().items()}

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array], schema: Schema) -> "Profile":
        columns, marks, counts = (arrays[f"profile/{name}"] for name in Profile._fields)
        shapes = [(columns.size,), (columns.size, N_MARKS), (columns.size, N_MARKS + 2)]
        fits = [columns.shape, marks.shape, counts.shape] == shapes
        is_known = columns.dtype == np.int32 and np.isin(columns, range(len(schema.columns))).all()
        if not (fits and is_known and counts.dtype == np.int32 and (counts >= 0).all()):
            raise ValueError("its profile does not fit its columns")
        return Profile(columns, marks, counts)


def learn_profile(table: Table, gains: Array) -> Profile:
    """Return the profile of at most `PROFILE_ROWS` of the rows, evenly spaced."""
    table = table.take(np.arange(0, table.n_rows, -(-table.n_rows // (2 * PROFILE_ROWS)))).copy()
    ranked = np.argsort(-gains, kind="stable")[:_MOST_COLUMNS].tolist()
    columns = np.array(sorted(j for j in ranked if not table.schema.columns[j].is_id), np.int32)
    marks = np.full((len(columns), N_MARKS), np.nan)
    counts = np.zeros((len(columns), N_MARKS + 2), np.int32)
    for i, j in enumerate(columns.tolist()):
        column = table.schema.columns[j]
        values = binned_values(table, j)
        column_marks = _common_levels(values, column) if has_levels(column) else _edges(values)
        marks[i, : len(column_marks)] = column_marks
        counts[i] = count_bins(values, column, marks[i])
    return Profile(columns, marks, counts)


def has_levels(column: Column) -> bool:
    return column.kind == "category" and not (column.text or column.n_numbers)


def binned_values(table: Table, j: int) -> Array:
    schema = table.schema
    if j in schema.texts:
        return table.column(schema.text_places[j][-2])
    return table.column(schema.by_number(j)[1])


def count_bins(values: Array, column: Column, marks: Array) -> Array:
    """Return the number of `values` in each bin."""
    if not has_levels(column):
        bins = np.where(np.isnan(values), 0, 1 + marks.searchsorted(values))
        return np.bincount(bins, minlength=N_MARKS + 2)
    codes, counts = np.unique(values.astype(np.int64), return_counts=True)
    places = {mark: i for i, mark in enumerate(marks.tolist(), 1)}
    level_bins = np.where(codes == MISSING, 0, N_MARKS + 1)
    for i in np.flatnonzero(codes >= 0):
        level_bins[i] = places.get(checksum(column.levels[codes[i]]), N_MARKS + 1)
    return np.bincount(level_bins, counts, N_MARKS + 2).astype(np.int64)


def checksum(level: str) -> int:
    """A level is known by this, since its code moves when a stream adds levels."""
    return zlib.crc32(level.encode("utf-8", "surrogatepass"))


def _common_levels(values: Array, column: Column) -> Array:
    counts = np.bincount(values[values >= 0].astype(np.intp), minlength=1)
    common = np.argsort(-counts, kind="stable")[:N_MARKS]
    common = common[counts[common] >= _FEWEST_ROWS]
    return np.array([checksum(column.levels[code]) for code in common])


def _edges(values: Array) -> Array:
    """Return edges at the deciles, each short of the next value. None gives back a row's own."""
    values = np.sort(values[np.isfinite(values)])
    if not len(values):
        return values
    lows = np.unique(values[np.arange(1, _N_RANGES) * len(values) // _N_RANGES])
    nexts = values.searchsorted(lows, "right")
    if nexts[-1] == len(values):  # the top value is common, so the edge goes below it
        nexts[-1] = values.searchsorted(lows[-1])
    nexts = np.unique(nexts[nexts > 0])
    edges = np.asarray(values[nexts - 1] / 2 + values[nexts] / 2)
    edges = np.where(edges < values[nexts], edges, values[nexts - 1])
    round_edges(values, edges)
    return edges
