"""A data file as the arguments of an estimator's methods: features, and columns with a role.

`gbtrees.data.parsing` decides what a column of text means. A `Sheet` finds the column by its name,
and words any fault with the file's line and the option that would help.
"""

import re
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbtrees.cli.csv_reader import CsvReader, folded
from gbtrees.cli.files import is_parquet, open_data, open_text, read_parquet
from gbtrees.cli.output import brief, listed, nearest
from gbtrees.data.cells import read_cell
from gbtrees.data.disk.spool import Spool, SpooledColumn, SpooledFrame
from gbtrees.data.errors import DataError
from gbtrees.data.parsing.known import TextError, position_of
from gbtrees.data.parsing.numbers import read_numbers
from gbtrees.data.parsing.parser import FileParser
from gbtrees.data.parsing.texts import as_labels, cleaned, is_text, match_levels, trimmed
from gbtrees.data.schema import UNSEEN, Column, Schema

# The columns that are not features, by the option that names them.
Roles = dict[str, list[str]]
_ROLES = ("target", "event", "weight", "groups", "offset", "exposure", "id", "drop")

# What pandas calls a column that has no name, in CSV and in Parquet.
UNNAMED = re.compile(r"Unnamed: \d+|__index_level_\d+__")
_OPTIONS = {"number": "--decimal", "datetime": "--date-order"}  # that name a convention


@dataclass
class Sheet:
    """The columns of a data file, or of a batch of its rows. Each is typed when it is asked for."""

    path: str
    headings: Sequence[str]  # the names as they are written
    columns: Sequence[SpooledColumn]
    parser: FileParser = field(default_factory=lambda: FileParser(is_delimited=False))
    lines: SpooledColumn | None = None  # of each row of a text file
    first_row: int = 0  # of a batch, in its file
    notes: list[str] = field(default_factory=list)  # what the user should hear of
    n_unseen: Counter[str] = field(default_factory=Counter)  # rows with a new level, by column
    unseen_examples: dict[str, object] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.columns[0])

    @cached_property
    def names(self) -> list[str]:
        return list(map(str.strip, self.headings) if self.parser.is_delimited else self.headings)

    def batches(self) -> Iterator["Sheet"]:
        """Yield the rows a batch at a time. All share this sheet's parser and its notes."""
        first_row = 0
        for i, size in enumerate(self.columns[0].sizes):
            if size:
                columns = [column.batch(i) for column in self.columns]
                yield replace(self, columns=columns, first_row=first_row)
            first_row += size

    def all_notes(self) -> list[str]:
        """Return what the user should hear of, once the sheet has been read."""
        shown = [
            f"{name!r} ({n_rows:,}, as {brief(self.unseen_examples[name])})"
            for name, n_rows in self.n_unseen.most_common(5)
        ]
        if not shown:
            return self.notes
        n_others = len(self.n_unseen) - len(shown)
        others = f" and {n_others} more columns" if n_others else ""
        return [*self.notes, f"Values not seen in training: {', '.join(shown)}{others}."]

    def place(self, row: int) -> str:
        if self.lines is None:
            return f"row {self.first_row + row + 1} of {self.path!r}"
        return f"line {self.lines.load()[self.first_row + row]} of {self.path!r}"

    def locate(self, name: str, text: str) -> str:
        """Return a text of a column, with the place where it first is."""
        row = position_of(text, cleaned(self.cells(name)))
        return f"{brief(text)} in {self.place(row)}"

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
        return self.names[self.position(name)]

    def position(self, name: str) -> int:
        alike = self._positions.get(folded(name), [])
        positions = [j for j in alike if self.names[j] == name] or alike
        if not positions:
            hint = (
                f" The nearest is {brief(nearest(name, self.names))}, among {listed(self.names)}."
            )
            raise ValueError(f"{self.path!r} has no column {brief(name)}.{self.unsplit or hint}")
        if len(positions) > 1:
            raise ValueError(
                f"{self.path!r} has the name {name!r} twice, in columns {positions[0] + 1} and "
                f"{positions[1] + 1}. Rename or delete one."
            )
        return positions[0]

    @property
    def unsplit(self) -> str:
        """The end of an error about an absent column, if the separator is the likely cause."""
        if self.parser.is_delimited and len(self.names) == 1:
            return f" Its only one is {listed(self.names)}, so it may need --separator."
        return ""

    def cells(self, name: str, levels: Sequence[str] = ()) -> pa.ChunkedArray:
        """Return the cells without their padding, unless it is part of one of the `levels`."""
        cells = self.columns[self.position(name)].load()
        if not self.parser.is_delimited:
            return cells
        if padded := [level for level in levels if level != level.strip()]:
            return pc.if_else(pc.is_in(cells, pa.array(padded, cells.type)), cells, trimmed(cells))
        return trimmed(cells)

    def as_written(self, name: str) -> pa.ChunkedArray:
        """Return the cells with their padding, unless the name has some too and it is layout."""
        j = self.position(name)
        return self.columns[j].load() if self.headings[j] == self.names[j] else self.cells(name)

    def infer(self, name: str, advice: str) -> pa.ChunkedArray:
        """Return the column as what it seems to hold. `advice` ends the error for a mixture."""
        with self.naming_text(name, advice):
            return self.parser.infer_column(name, self.cells(name))

    def infer_labels(self, name: str) -> pa.ChunkedArray:
        cells = self.cells(name)
        return as_labels(cells) if self.parser.is_delimited else cells

    def levels(self, name: str, known: Sequence[str]) -> pa.ChunkedArray:
        cells = self.cells(name)
        return match_levels(cells, known) if self.parser.is_delimited else cells

    def complete(self, name: str, values: pa.ChunkedArray) -> pa.ChunkedArray:
        """Return `values`, if none is missing."""
        is_missing = pc.is_null(values, nan_is_null=True).to_numpy()
        if is_missing.any():
            raise ValueError(
                f"Column {name!r} has no value in {self.place(int(is_missing.argmax()))} "
                f"({is_missing.sum():,} in all). Fill or delete such rows."
            )
        return values

    @contextmanager
    def naming_text(self, name: str, advice: str = "") -> Iterator[None]:
        """Word the parser's error with the file's line, and with the option that would help."""
        try:
            yield
        except TextError as error:
            cell = self.locate(name, error.text)
            option = _OPTIONS.get(error.column.kind)
            if error.meanings:
                options = " or ".join(f"{option} {convention}" for convention in error.meanings)
                fault = f"is ambiguous: {cell} may be {error.alternatives}. Give {options}"
            else:
                convention = error.column.convention
                written = f" as in {option} {convention!r}" if convention else ""
                fault = f"should hold {error.expected}{written}, but has {cell}. "
                fault += f"Correct or empty that cell{advice}."
            raise ValueError(f"Column {name!r} {fault}") from None

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions = defaultdict(list)
        for position, name in enumerate(self.names):
            positions[folded(name)].append(position)
        return dict(positions)


def open_sheet(
    path: str, expected: Collection[str], options: Namespace, keeps_empty_rows: bool = False
) -> Sheet:
    """`expected` names columns that should be there, and `options` say how text is written."""
    with nullcontext() if Path(path).is_dir() else open_data(path) as file:
        if file is None or is_parquet(file):
            frame = read_parquet(path, file, shows_progress=not options.quiet)
            sheet = Sheet(path, frame.names, frame.columns)
        else:
            sheet = _read_csv(path, file, expected, options, keeps_empty_rows)
    if not sheet.columns or not len(sheet):
        raise ValueError(f"{path!r} has no rows of data.")
    texts = list(filter(is_text, sheet.columns))
    sheet.parser.all_texts = lambda: (cleaned(column.load().unique()) for column in texts)
    sheet.parser.chosen = {"number": options.decimal, "datetime": options.date_order}
    return sheet


def _read_csv(
    path: str,
    file: IO[bytes],
    expected: Collection[str],
    options: Namespace,
    keeps_empty_rows: bool,
) -> Sheet:
    try:
        with open_text(file, options.encoding) as text:
            reader = CsvReader(text, expected, options.separator, keeps_empty_rows)
            frame, lines = reader.read(shows_progress=not options.quiet)
    except ValueError as error:
        raise ValueError(f"Cannot read {path!r}. {error}") from None
    parser = FileParser(favours_points=reader.separator != ";")  # that comes with decimal commas
    sheet = Sheet(path, frame.names, frame.columns, parser, lines)
    if line := reader.line_before_blanks:
        sheet.notes.append(f"Left out blank rows, the first after line {line} of {path!r}.")
    left_out = {
        "the units": reader.line_of_units,
        "the repeated header": reader.line_of_second_header,
        "the totals": reader.line_of_totals,
    }
    for what, line in left_out.items():
        if line:
            sheet.notes.append(f"Left out {what} in line {line} of {path!r}.")
    if not (options.encoding or text.encoding.startswith("utf")):
        sheet.notes.append(f"Read {path!r} as {text.encoding}. If that is wrong, give --encoding.")
    return sheet


def given_roles(options: Namespace) -> Roles:
    roles = {}
    for role in _ROLES:
        if names := getattr(options, role, None):
            roles[role] = names if isinstance(names, list) else [names]
    return roles


def names_in(roles: Roles) -> list[str]:
    return [name for names in roles.values() for name in names]


def read_features(sheet: Sheet, schema: Schema, roles: Roles) -> Any:
    """Return the model's columns, each read as it was in training."""
    names = schema.names if schema.named else _names_by_position(sheet, schema, roles)
    pairs = list(zip(names, schema.columns, strict=True))
    _require_columns(sheet, [name for name, column in pairs if not column.may_be_absent])
    sheet.parser.favours_points &= all(column.convention != "," for column in schema.columns)
    spool = Spool()
    columns = []
    for name, column in pairs:
        if column.is_id or not sheet.has(name):
            values = pa.chunked_array([pa.nulls(len(sheet), pa.float64())])
        else:
            with sheet.naming_text(name):
                values = sheet.parser.read_column(column, sheet.cells(name, column.levels))
            _count_unseen(sheet, column, values)
        columns.append(SpooledColumn.of(values, spool))
    return SpooledFrame(schema.names, columns).loaded_if_small()


def _require_columns(sheet: Sheet, names: Sequence[str]) -> None:
    """Case does not count, unless it is all that tells two of `names` apart."""
    wanted = Counter(map(folded, names))
    absent = [
        name
        for name in names
        if not sheet.has(name) or (wanted[folded(name)] > 1 and name not in sheet.names)
    ]
    if absent:
        others = [name for name in sheet.names if folded(name) not in wanted]
        hint = (sheet.unsplit or f" Its other columns are {listed(others)}.") if others else ""
        raise ValueError(f"{sheet.path!r} lacks columns of the model: {listed(absent)}.{hint}")


def _names_by_position(sheet: Sheet, schema: Schema, roles: Roles) -> Sequence[str]:
    """Return the columns for a model that was fitted on an array."""
    if all(map(sheet.has, schema.names)):
        return schema.names
    taken = set(map(sheet.find, names_in(roles)))
    names = [name for name in sheet.names if not (name in taken or UNNAMED.fullmatch(name))]
    if len(names) != len(schema.columns):
        raise ValueError(
            f"The model's {len(schema.columns)} columns have no names, so they are matched by "
            f"position, but {sheet.path!r} has {len(names)}. Name any others with --drop."
        )
    readings = read_numbers(pa.chunked_array([names])).values()
    are_numbers = any(not numbers.null_count for numbers in readings)
    if are_numbers and names != list(map(str, range(len(names)))):
        raise ValueError(f"{sheet.path!r} starts with numbers. Add a line of column names.")
    return names


def _count_unseen(sheet: Sheet, column: Column, values: pa.ChunkedArray) -> None:
    if column.role == "category" and (is_text(values) or pa.types.is_integer(values.type)):
        for level in values.value_counts().to_pylist():
            if read_cell(column, level["values"]) == UNSEEN:
                sheet.n_unseen[column.name] += level["counts"]
                sheet.unseen_examples.setdefault(column.name, level["values"])


def read_quantity(sheet: Sheet, name: str, allows_gaps: bool = False) -> np.ndarray:
    """Return finite float64 numbers, and if it `allows_gaps` NaN for a blank."""
    with sheet.naming_text(name):
        values = sheet.parser.read_quantity(name, sheet.cells(name))
    if not allows_gaps:
        sheet.complete(name, values)
    if pa.types.is_temporal(values.type) or pa.types.is_nested(values.type):
        raise ValueError(f"Column {name!r} should hold numbers, but is of type {values.type}.")
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.string())  # Arrow's direct cast is not the nearest float
    numbers = values.cast(pa.float64(), safe=False).to_numpy()
    require(sheet, name, numbers, ~np.isinf(numbers), "finite")
    return numbers


def require(sheet: Sheet, name: str, numbers: np.ndarray, is_fine: np.ndarray, words: str) -> None:
    if not is_fine.all():
        row = int(is_fine.argmin())
        raise ValueError(
            f"Column {name!r} must be {words}, but is {numbers[row]:g} in {sheet.place(row)}."
        )


def read_arguments(sheet: Sheet, roles: Roles) -> dict[str, Any]:
    """Return those of `sample_weight`, `groups` and `offset` that `roles` has a column for."""
    arguments = {}
    for name in roles.get("weight", []):
        weights = read_quantity(sheet, name)
        require(sheet, name, weights, weights >= 0, "0 or more")
        arguments["sample_weight"] = weights
    for name in roles.get("groups", []):
        arguments["groups"] = sheet.complete(name, sheet.infer_labels(name)).to_numpy()
    for name in roles.get("offset", []):
        arguments["offset"] = read_quantity(sheet, name)
    for name in roles.get("exposure", []):
        exposures = read_quantity(sheet, name)
        require(sheet, name, exposures, exposures > 0, "above 0")
        arguments["offset"] = arguments.get("offset", 0) + np.log(exposures)
    return arguments
