"""How the training rows were spread over each column, for comparing new rows with them.

A column has up to 22 *bins*: one for blanks, and then ranges of numbers, or its commonest levels
and one for all the others. A text is binned by its length, and any other category that has numbers
by the first of them. The model's predictions have ranges too, and so has each text's *familiarity*:
the number of the training rows' common tokens in it, over its length.
"""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from gbtrees.data.schema import MISSING, UNSEEN, Column, Schema
from gbtrees.data.stored import arrays_under, prefixed, require_sound, take
from gbtrees.data.table import Table
from gbtrees.ops.arrays import Array, Array1
from gbtrees.ops.edges import round_edges
from gbtrees.ops.randomness import row_hashes
from gbtrees.ops.runtime.kernels import kernel

PROFILE_ROWS = 4_000
N_MARKS = 20
MOST_OUTPUTS = 32

_MOST_COLUMNS = 500
_N_RANGES = 10
_FEWEST_ROWS = 5  # of a level that has a bin to itself
_COMMON_TOKEN = 0.5  # its squared inverse frequency, over that of the rarest
_PREDICTION_STEP = 1 / 8  # of their standard deviation
_NO_MARKS = np.full(N_MARKS, np.nan)
_NUMBER = Column("", "number")


class Bins(NamedTuple):
    """The bins of some quantities, and how many of a sample of the rows were in each."""

    marks: Array  # float64 [quantity, N_MARKS]: edges, or checksums of levels; then NaN
    counts: Array  # int32 [quantity, N_MARKS + 2]

    @classmethod
    def of(cls, quantities: Iterable[tuple[Array, Column]]) -> Self:
        marks = []
        counts = []
        for values, column in quantities:
            found = _common_levels(values, column) if has_levels(column) else _edges(values)
            marks.append(_NO_MARKS.copy())
            marks[-1][: len(found)] = found
            counts.append(count_bins(values, column, marks[-1]))
        return cls(
            marks=np.array(marks, np.float64).reshape(-1, N_MARKS),
            counts=np.array(counts, np.int32).reshape(-1, N_MARKS + 2),
        )

    @classmethod
    def of_numbers(cls, quantities: Iterable[Array]) -> Self:
        samples = (values[hashed_sample(len(values), 2 * PROFILE_ROWS)] for values in quantities)
        return cls.of((values, _NUMBER) for values in samples)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        marks = take(arrays, "marks", "float64", (None, N_MARKS), allows_nan=True)
        counts = take(arrays, "counts", "int32", (len(marks), N_MARKS + 2))
        require_sound((counts >= 0).all(), "its profile has a negative count")
        return cls(marks, counts)


class Profile(NamedTuple):
    """What some rows were like."""

    columns: Array  # int32: those that gained the most, if there are too many
    bins: Bins  # of each of those
    usual_unseen: Array  # the share of each one's filled cells that new rows may have unseen
    familiarity: Bins  # of each of those that is a text, or of none
    predictions: Bins  # of the first outputs; of none if the model had learned from every row
    fitted: Bins  # the same by the whole model, for rows that it has learned; or of none

    def to_arrays(self) -> dict[str, Array]:
        arrays = {"columns": self.columns, "usual_unseen": self.usual_unseen, **self.bins._asdict()}
        arrays |= prefixed("familiarity/", self.familiarity._asdict())
        arrays |= prefixed("predictions/", self.predictions._asdict())
        arrays |= prefixed("fitted/", self.fitted._asdict())
        return prefixed("profile/", arrays)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema) -> Self:
        arrays = arrays_under(arrays, "profile/")
        bins = Bins.from_arrays(arrays)
        shape = (len(bins.marks),)
        profile = cls(
            columns=take(arrays, "columns", "int32", shape),
            bins=bins,
            usual_unseen=take(arrays, "usual_unseen", "float64", shape),
            familiarity=Bins.from_arrays(arrays_under(arrays, "familiarity/")),
            predictions=Bins.from_arrays(arrays_under(arrays, "predictions/")),
            fitted=Bins.from_arrays(arrays_under(arrays, "fitted/")),
        )
        is_known = ((profile.columns >= 0) & (profile.columns < schema.n_columns)).all()
        are_shares = ((profile.usual_unseen >= 0) & (profile.usual_unseen <= 1)).all()
        require_sound(is_known and are_shares, "its profile does not fit its columns")
        return profile


def learn_profile(
    table: Table,
    gains: Array,
    counted: Table | None = None,
    predictions: Array | None = None,
    level_counts: Mapping[int, Array] | None = None,
) -> Profile:
    """Return the profile of a sample of the rows.

    `counted` and `predictions` may be of any rows like these. The first are read under the
    `counting_schema`, and the second are ``[row, output]``. If `table` is a sample already,
    `level_counts` are the `count_levels` of all the rows.
    """
    level_counts = count_levels(table) if level_counts is None else level_counts
    table = table.take(hashed_sample(table.n_rows, 2 * PROFILE_ROWS)).copy()
    schema = table.schema
    ranked = np.argsort(-gains, kind="stable")[:_MOST_COLUMNS].tolist()
    columns = sorted(j for j in ranked if not schema.columns[j].is_id)
    texts = [j for j in columns if j in schema.texts]
    familiarities = [] if counted is None else [familiarity(counted, j) for j in texts]
    return Profile(
        columns=np.array(columns, np.int32),
        bins=Bins.of((binned_values(table, j), schema.columns[j]) for j in columns),
        usual_unseen=np.array([_usual_unseen(level_counts.get(j)) for j in columns], np.float64),
        familiarity=Bins.of_numbers(familiarities),
        predictions=bin_predictions(predictions),
        fitted=bin_predictions(None),
    )


def bin_predictions(predictions: Array | None) -> Bins:
    """Return the bins of the first outputs of ``predictions[row, output]``."""
    outputs = [] if predictions is None else list(predictions.T[:MOST_OUTPUTS])
    return Bins.of_numbers(map(_coarse, outputs))


def hashed_sample(n_rows: int, size: int) -> Array:
    """Return about `size` of the rows. Evenly spaced ones could all be of one series of a panel."""
    if n_rows <= size:
        return np.arange(n_rows)
    return np.flatnonzero(row_hashes(0, n_rows) < size * 2**32 // n_rows)


def count_levels(table: Table) -> dict[int, Array]:
    """Return, by column, its rows with an unseen level, with a blank, and with each level."""
    return {
        j: np.bincount((table.column(j) - UNSEEN).astype(np.intp), None, len(column.levels) + 2)
        for j, column in table.schema.described.items()
        if column.levels
    }


def counting_schema(schema: Schema) -> Schema:
    """Return the schema in which each text's scores count its common tokens.

    The real scores would not do, since they are surer of the training rows than of any others.
    """
    counters = {}
    for j, text in schema.texts.items():
        is_common = text.squares <= _COMMON_TOKEN * text.squares.max()
        weights = np.tile(is_common.astype(np.int64), (len(text.weights), 1))
        counter = replace(text, squares=0 * text.squares, weights=weights)
        counters[j] = replace(schema.columns[j], text=counter)
    return schema.with_columns(counters)


def familiarity(counted: Table, j: int) -> Array:
    """Return that of each text of a table that was read under the `counting_schema`."""
    places = counted.schema.text_places[j]
    return np.asarray(counted.column(places[0]) / counted.column(places[-2]).clip(1))


def _usual_unseen(level_counts: Array | None) -> float:
    """A level needs two rows. A row of one that has only two would be unseen, had it come later."""
    if level_counts is None:
        return 1.0
    n_pooled, _, *counts = level_counts.tolist()
    n_unseen = n_pooled + sum(count for count in counts if count <= 2)
    return float(round(n_unseen / max(n_pooled + sum(counts), 1), 3))


def _coarse(predictions: Array) -> Array:
    """Differences among predictions that are all but certain mean nothing, so they get no bins."""
    with np.errstate(all="ignore"):
        step = _PREDICTION_STEP * predictions[np.isfinite(predictions)].std()
        return np.rint(predictions / step) * step if 0 < step < np.inf else predictions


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
        return count_ranges(values, marks)
    codes, counts = np.unique(values.astype(np.int64), return_counts=True)
    places = {mark: i for i, mark in enumerate(marks.tolist(), 1)}
    level_bins = np.where(codes == MISSING, 0, N_MARKS + 1)
    for i in np.flatnonzero(codes >= 0):
        level_bins[i] = places.get(checksum(column.levels[codes[i]]), N_MARKS + 1)
    return np.bincount(level_bins, counts, N_MARKS + 2).astype(np.int64)


def count_ranges(values: Array, marks: Array) -> Array:
    counts = np.zeros(N_MARKS + 2, np.int64)
    _count_ranges(np.ascontiguousarray(values, np.float64), np.ascontiguousarray(marks), counts)
    return counts


@kernel
def _count_ranges(
    values: Array1[np.float64], marks: Array1[np.float64], counts: Array1[np.int64]
) -> None:
    """A pass for each edge is vectorised, and so is quicker than a search for each value."""
    n_left = 0  # of the values, above the last edge
    for i in range(len(values)):
        n_left += values[i] == values[i]
    counts[0] = len(values) - n_left
    place = 1
    for edge in marks:
        if edge == edge:
            n_above = 0
            for i in range(len(values)):
                n_above += values[i] > edge
            counts[place] = n_left - n_above
            n_left = n_above
            place += 1
    counts[place] = n_left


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
    values = np.sort(values[np.isfinite(values)].astype(np.float64, copy=False))
    edges = np.empty(_N_RANGES - 1)
    edges = edges[: _find_deciles(values, edges)]
    round_edges(values, edges)
    return edges


@kernel
def _find_deciles(values: Array1[np.float64], edges: Array1[np.float64]) -> int:
    """Write the distinct edges of some sorted values, and return how many there are."""
    n_edges = 0
    previous = 0
    for decile in range(1, _N_RANGES if len(values) else 0):
        low = values[decile * len(values) // _N_RANGES]
        above = np.searchsorted(values, low, side="right")
        if above == len(values):  # the top value is common, so the edge goes below it
            above = np.searchsorted(values, low)
        if above > previous:
            middle = values[above - 1] / 2 + values[above] / 2
            edges[n_edges] = middle if middle < values[above] else values[above - 1]
            n_edges += 1
            previous = above
    return n_edges
