"""Errors and warnings about particular cells of the user's data.

They keep the column, the row and the value apart from the sentence. So a Dask worker can count the
row from the start of all the data, and the command line can name the line of the file instead.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Cell(NamedTuple):
    """A place in a message that names a row, and perhaps the value that was found there."""

    row: int
    value: str = ""  # as it is shown


class DataProblem(Exception):  # noqa: N818
    """The base of them all. `parts` are texts and cells, which make the message in turn."""

    def __init__(
        self, *parts: str | Cell, remedy: str = "", column: str | None = None, argument: str = "X"
    ) -> None:
        self.remedy = remedy
        self.column = column
        self.argument = argument
        self.reword(*parts)

    def reword(self, *parts: str | Cell) -> None:
        """Replace the parts, and with them the message."""
        self.parts = parts
        self.args = (self.worded("row {}".format),)

    def worded(self, name_row: Callable[[int], str] | None) -> str:
        """Return the message, with each row called what `name_row` gives, or else left out."""

        def text(cell: Cell) -> str:
            return f"{cell.value} in {name_row(cell.row)}".lstrip() if name_row else cell.value

        words = "".join(text(part) if isinstance(part, Cell) else part for part in self.parts)
        return f"{words} {self.remedy}".rstrip()

    def count_from(self, first_row: int) -> None:
        """Renumber the rows, which were counted within a part that starts at `first_row`."""
        parts = [
            Cell(first_row + part.row, part.value) if isinstance(part, Cell) else part
            for part in self.parts
        ]
        self.reword(*parts)


class DataError(DataProblem, ValueError):
    """A value that cannot be used."""


class DataTypeError(DataProblem, TypeError):
    """A value of a type that no column can hold."""


class DataWarning(DataProblem, UserWarning):
    """A value that is used, but may be a mistake."""


@contextmanager
def naming_argument(name: str) -> Iterator[None]:
    """Begin any ValueError with the name of the argument that it is about."""
    try:
        yield
    except DataError as error:
        error.argument = name
        error.reword(f"In {name}: ", *error.parts)
        raise
    except ValueError as error:
        raise ValueError(f"In {name}: {error}") from error
