"""The parser as the estimators use it: on Python strings, with errors in their terms.

It loads Arrow, so it is imported only when some text may hold a value.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence

import pyarrow as pa

from gbtrees.data.cells import CONVERTERS
from gbtrees.data.errors import Cell, DataError
from gbtrees.data.parsing.columns import Parser, TextError
from gbtrees.data.parsing.texts import as_texts
from gbtrees.data.schema import Column
from gbtrees.data.vectors import Typed

_FEWEST_FOR_A_WARNING = 20  # so few numbers serve as well as categories


def find_values(columns: Mapping[int, Column], n_rows: int) -> dict[int, tuple[Column, Typed]]:
    """Return those of some categories whose levels are values: as columns, and those values."""
    texts = {j: as_texts(column.levels) for j, column in columns.items()}
    parser, found = Parser(texts.values), {}
    for j, column in columns.items():
        try:
            if parsed := parser.infer(column.name, texts[j], n_rows):
                found[j] = parsed.column, _as_vector(parsed.values)
        except TextError as error:
            if error.meanings:
                raise _worded(error, None, ", or list it in categorical_features") from None
            if len(column.levels) > _FEWEST_FOR_A_WARNING:
                warnings.warn(
                    f"Column {column.name!r} is read as text. It looks like {error.expected}, but "
                    f"also holds {error.text[:60]!r}. Correct that, or list it in "
                    "categorical_features.",
                    stacklevel=2,
                )
    return found


def read_values(column: Column, strings: Sequence[str], row_of: Callable[[int], int]) -> Typed:
    """Return the strings as values of `column`. An error names the row of a string's position."""
    texts = as_texts(strings)
    try:
        return _as_vector(Parser().read(column, texts).values)
    except TextError as error:
        raise _worded(error, row_of(texts.to_pylist().index(error.text)), "") from None


def _as_vector(values: pa.Array) -> Typed:
    if pa.types.is_integer(values.type):
        return Typed(values.fill_null(0).to_numpy(), values.is_null().to_numpy(False))
    return Typed(values.to_numpy(zero_copy_only=False))


def _worded(error: TextError, row: int | None, remedy: str) -> DataError:
    shown, column = repr(error.text[:60]), error.column
    meanings = " or ".join(dict.fromkeys(map(str, error.meanings.values())))
    fault = "is ambiguous:" if meanings else f"held {error.expected} in fit, but holds"
    return DataError(
        f"Column {column.name!r} {fault} ",
        shown if row is None else Cell(row, shown),
        f" may be {meanings}." if meanings else ".",
        remedy=f"Convert it, as with pandas.{CONVERTERS[column.kind]}{remedy}.",
        column=column.name,
    )
