"""A data file's columns, each of which is typed only when it is asked for.

In `train`, what a column holds decides its kind. After that the model does, so a column of codes
stays one in a file where they happen to look like numbers.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from gbtrees.backends.cores import count_threads
from gbtrees.cli.messages import brief, listed, nearest
from gbtrees.cli.reading.levels import PANDAS_MARKERS, folded, match_levels, number_levels
from gbtrees.data.disk.frame import SpooledColumn
from gbtrees.data.errors import DataError
from gbtrees.data.parsing.columns import Parsed, Parser, TextError, best_readings, may_hold_values
from gbtrees.data.parsing.numbers import are_codes, find_unit, read_plain_numbers
from gbtrees.data.parsing.texts import Readings, all_match, map_texts, trimmed, without_markers
from gbtrees.data.schema import Column
from gbtrees.data.spelling import composed
from gbtrees.ops.runtime.threads import parallel_map

_INTEGER = r"^[+-]?(0|[1-9]\d{0,17})([.,]00?)?$"
_GLANCE = 2_000  # rows
_OPTIONS = {"number": "--decimal", "datetime": "--date-order"}  # that name a convention

_Plain = tuple[pa.ChunkedArray, Readings]


@dataclass
class Sheet:
    path: str
    names: list[str]
    columns: list[SpooledColumn]
    lines: SpooledColumn | None = None  # of each row of a text file; None for Parquet
    written: list[SpooledColumn] | None = None  # a text file's columns, with their padding
    notes: list[str] = field(default_factory=list)  # what the user should hear of
    parsed: dict[str, Column] = field(default_factory=dict)  # how `infer` has read text
    conventions: dict[str, str] = field(default_factory=dict)  # by which `read` has read text
    unseen: dict[str, tuple[int, object]] = field(default_factory=dict)  # rows, and one new level
    first_row: int = 0  # of a batch, in its file

    @cached_property
    def parser(self) -> Parser:
        texts = [one for one in self.columns if is_text(one)]
        return Parser(lambda: (_clean(one.load().unique()) for one in texts))

    def __len__(self) -> int:
        return len(self.columns[0])

    def batches(self) -> Iterator["Sheet"]:
        """Yield the rows a batch at a time. All share this sheet's notes, and what it learns."""
        first_row = 0
        for i, size in enumerate(self.columns[0].sizes):
            batch = replace(
                self,
                columns=[one.batch(i) for one in self.columns],
                lines=self.lines and self.lines.batch(i),
                written=self.written and [one.batch(i) for one in self.written],
                first_row=first_row,
            )
            batch.parser = self.parser
            first_row += size
            if size:
                yield batch

    def place(self, row: int) -> str:
        if self.lines is None:
            return f"row {self.first_row + row + 1} of {self.path!r}"
        return f"line {self.lines.load()[row]} of {self.path!r}"

    @contextmanager
    def naming_lines(self) -> Iterator[None]:
        """The estimators' errors count rows from 0, which is no help in finding one in a file."""
        try:
            yield
        except DataError as error:
            if error.argument.endswith("_val"):  # its rows are those of another file
                raise
            raise ValueError(error.worded(self.place)) from error

    def has(self, name: str) -> bool:
        return folded(name) in self._positions

    def find(self, name: str) -> str:
        """Return the file's spelling of `name`, which may differ in case and in stray spaces."""
        return self.names[self._position(name)]

    def verbatim(self, name: str) -> pa.ChunkedArray:
        return self.stored(name).load()

    def stored(self, name: str) -> SpooledColumn:
        return self.columns[self._position(name)]

    def as_written(self, name: str) -> pa.ChunkedArray:
        """Return the column with any padding that its cells have, to be copied to the output."""
        return (self.written or self.columns)[self._position(name)].load()

    def text(self, name: str) -> pa.ChunkedArray:
        """Return the column as categories, whatever they look like."""
        values = self.verbatim(name)
        if self.lines is None or pc.all(pc.string_is_ascii(values)).as_py():
            return values
        return map_texts(values, composed)

    def categories(self, name: str) -> pa.ChunkedArray:
        """As `text`, but 3.0 and True are the levels that those values are in Python."""
        if self.lines is not None and not are_codes(texts := without_markers(self.verbatim(name))):
            return number_levels(texts) or self.text(name)
        return self.text(name)

    def infer_all(self, names: Sequence[str], advice: str) -> Iterator[pa.ChunkedArray]:
        """As `infer`, for many columns. Those of a small file are converted side by side."""
        if self.columns[0].spool.is_used:
            return (self.infer(name, advice) for name in names)
        plain = parallel_map(self._plain_numbers, names, count_threads(None))
        return (self._infer(name, own, advice) for name, own in zip(names, plain, strict=True))

    def infer(self, name: str, advice: str) -> pa.ChunkedArray:
        """Return the column as what it seems to hold. `advice` ends the error for a mixture."""
        return self._infer(name, self._plain_numbers(name), advice)

    def _infer(self, name: str, plain: _Plain | None, advice: str) -> pa.ChunkedArray:
        values = self.verbatim(name)
        if not is_text(values) or pa.types.is_dictionary(values.type):
            return values
        with self._naming_text(name, advice):
            if plain is not None:
                found: Parsed | None = self.parser.settle(Column(name, "number"), *plain)
            elif (found := self._parse(name, values)) is None:
                return values
        assert found is not None
        self.parsed[name] = found.column
        return found.values

    def _parse(self, name: str, values: pa.ChunkedArray) -> Parsed | None:
        if not may_hold_values(_clean(values[:_GLANCE].unique())):
            return None
        distinct = values.unique().drop_null()
        if (found := self.parser.infer(name, _clean(distinct), len(self))) is None:
            self._note_strays(name, _clean(distinct))
            return None
        return found._replace(values=pc.take(found.values, pc.index_in(values, distinct)))

    def infer_labels(self, name: str) -> pa.ChunkedArray:
        """Return the column as classes or groups: integers, booleans, or else as it is spelled."""
        if self.lines is None:
            return self.verbatim(name)
        texts = without_markers(self.verbatim(name))
        if texts.null_count < len(texts) and all_match(texts, _INTEGER):
            return pc.replace_substring_regex(texts, r"^\+|[.,]0*$", "").cast(pa.int64())
        if texts.null_count < len(texts) and all_match(texts, r"^(True|False)$"):
            return texts.cast(pa.bool_())  # written out again, they are spelled the same
        return self.text(name)

    def read(self, name: str, column: Column) -> pa.ChunkedArray:
        """Return the column `name` as numbers, datetimes or durations, like those of `column`."""
        values = self.verbatim(name)
        if not is_text(values):
            return values
        column = replace(column, convention=self.conventions.get(name, column.convention))
        with self._naming_text(name, ""):
            is_bare = column.kind == "number" and not column.unit
            if is_bare and (plain := self._plain_numbers(name, may_be_codes=False)):
                return self._as_before(name, self.parser.settle(column, *plain))
            values = values.cast(pa.large_string())
            distinct = values.drop_null().unique()
            if (texts := _clean(distinct)).null_count == len(texts):
                return pa.chunked_array([pa.nulls(len(values), pa.float64())])
            found = self._as_before(name, self.parser.read(column, texts))
            return pc.take(found, pc.index_in(values, distinct))

    def _as_before(self, name: str, parsed: Parsed) -> pa.ChunkedArray:
        """Return the values, unless an earlier batch was read by another convention."""
        own = parsed.column.convention
        if own and (earlier := self.conventions.setdefault(name, own)) != own:
            raise ValueError(
                f"Column {name!r} is written as {own!r} in the rows from {self.place(0)}, but "
                f"those above were taken as {earlier!r}. Give {_OPTIONS[parsed.column.kind]}."
            )
        return parsed.values

    def quantities(self, name: str) -> pa.ChunkedArray:
        """Return the column as numbers, in whatever one unit it has."""
        values = self.verbatim(name)
        unit = find_unit(_clean(values.unique())) if is_text(values) else ""
        return self.read(name, Column(name, "number", unit=unit or ""))

    def levels(self, name: str, known: Sequence[str]) -> pa.ChunkedArray:
        values = self.verbatim(name)
        return values if self.lines is None else match_levels(values, known)

    def conform(self, name: str, column: Column) -> pa.ChunkedArray:
        """Return the column `name` as a model's `column` was in training."""
        if column.is_id:
            return pa.chunked_array([pa.nulls(len(self), pa.float64())])
        if column.text and self.lines is not None:
            return without_markers(self.text(name), PANDAS_MARKERS - column.level_codes.keys())
        if column.kind == "category":
            return self.levels(name, column.levels)
        return self.read(name, column)

    def complete(self, name: str, values: pa.ChunkedArray) -> pa.ChunkedArray:
        """Return `values`, if none is missing."""
        is_missing = pc.is_null(values, nan_is_null=True).to_numpy()
        if is_missing.any():
            raise ValueError(
                f"Column {name!r} has no value in {self.place(int(is_missing.argmax()))} "
                f"({is_missing.sum():,} in all). Fill or delete such rows."
            )
        return values

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions = defaultdict(list)
        for position, name in enumerate(self.names):
            positions[folded(name)].append(position)
        return dict(positions)

    def _position(self, name: str) -> int:
        alike = self._positions.get(folded(name), [])
        found = [j for j in alike if self.names[j] == name] or alike
        if not found:
            hint = f"The nearest is {brief(nearest(name, self.names))}, among {listed(self.names)}"
            if len(self.names) == 1 and self.lines is not None:
                hint = f"Its only one is {listed(self.names)}, so it may need --separator"
            raise ValueError(f"{self.path!r} has no column {brief(name)}. {hint}.")
        if len(found) > 1:
            raise ValueError(
                f"{self.path!r} has the name {name!r} twice, in columns {found[0] + 1} and "
                f"{found[1] + 1}. Rename or delete one."
            )
        return found[0]

    def _plain_numbers(self, name: str, may_be_codes: bool = True) -> _Plain | None:
        """Return a text file's column and its readings, if `pandas.read_csv` would see numbers."""
        if self.lines is None:
            return None
        readings = read_plain_numbers(texts := self.verbatim(name))
        if not readings and read_plain_numbers(without_markers(texts[:_GLANCE], PANDAS_MARKERS)):
            readings = read_plain_numbers(texts := without_markers(texts, PANDAS_MARKERS))
        if not readings or texts.null_count == len(texts) or (may_be_codes and are_codes(texts)):
            return None
        return texts, best_readings(readings)

    @contextmanager
    def _naming_text(self, name: str, advice: str) -> Iterator[None]:
        """Word the parser's error with the file's line, and with the option that would help."""
        try:
            yield
        except TextError as error:
            found, option = self._found(name, error.text), _OPTIONS.get(error.column.kind)
            if error.meanings:
                meanings = " or ".join(dict.fromkeys(map(str, error.meanings.values())))
                options = " or ".join(f"{option} {convention}" for convention in error.meanings)
                fault = f"is ambiguous: {found} may be {meanings}. Give {options}"
            else:
                chosen = self.parser.chosen.get(error.column.kind)
                given = f" as in {option} {chosen!r}" if chosen else ""
                fault = f"should hold {error.expected}{given}, but has {found}. "
                fault += f"Correct or empty that cell{advice}."
            raise ValueError(f"Column {name!r} {fault}") from None

    def _found(self, name: str, text: str) -> str:
        row = pc.index(trimmed(self.verbatim(name).cast(pa.large_string())), text).as_py()
        return f"{brief(text)} in {self.place(row)}"

    def _note_strays(self, name: str, texts: pa.Array) -> None:
        """Say so if a few words keep a column of whole numbers from being read as such."""
        words = texts.filter(pc.invert(pc.utf8_is_digit(texts)))
        if 0 < 2 * len(words) <= len(texts) - texts.null_count:
            stray = self._found(name, words[0].as_py())
            self.notes.append(f"Column {name!r} is read as categories, since it has {stray}.")


def is_text(values: pa.ChunkedArray | SpooledColumn) -> bool:
    kind = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    return kind in (pa.string(), pa.large_string())


def _clean(texts: pa.Array) -> pa.Array:
    return without_markers(trimmed(texts.cast(pa.large_string())))
