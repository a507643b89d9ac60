"""What the commands say on standard error, and how they write results without doing harm."""

import bz2
import difflib
import gzip
import io
import lzma
import os
import reprlib
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from gbtrees.data.parsing.texts import is_text
from gbtrees.model.file.atomic_write import write_atomically

STANDARD_STREAM = "-"

_MOST_LISTED = 12
_SHORTENER = reprlib.Repr()
_SHORTENER.maxstring = 80
_SHORTENER.maxlevel = 2

# A spreadsheet computes a cell that starts so, even in quotes, unless it is a plain number.
_FORMULA = r"^\s*([=@]|[+-]\s*\S)"
_NUMBER = r"^\s*[+-](\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s*$"
_NEEDS_QUOTES = r'[",\r\n]'
_MARKED = (
    "got a ' in front, or a spreadsheet would run them as formulas. An --output that ends in "
    ".parquet keeps them."
)
# Each of these formats may hold several streams, one after another.
_COMPRESSORS: dict[str, Any] = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
_IN_MEMORY_BYTES = 1 << 22


class OutputClosedError(Exception):
    """Whoever read standard output has had enough."""


def say(message: str) -> None:
    """Print a message on standard error, as one line."""
    print(" ".join(filter(None, map(str.strip, message.splitlines()))), file=sys.stderr)


def brief(value: object) -> str:
    return _SHORTENER.repr(value)


def listed(values: Collection[object]) -> str:
    shown = ", ".join(map(brief, list(values)[:_MOST_LISTED]))
    n_others = len(values) - _MOST_LISTED
    return f"{shown} and {n_others:,} more" if n_others > 0 else shown


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def nearest(word: str, options: Collection[str]) -> str:
    """Return the one of `options` that is most like `word`."""
    folded = {option.casefold(): option for option in options}
    return folded[difflib.get_close_matches(word[:200].casefold(), folded, 1, cutoff=0)[0]]


def check_output(path: str, inputs: Iterable[str | None]) -> None:
    """Refuse, before any work is done, a path that cannot be written or that is an input."""
    if path == STANDARD_STREAM:
        return
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path!r}: it exists, and is not a regular file.")
    if not target.parent.is_dir():
        raise OSError(f"Cannot write {path!r}: its folder does not exist.")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise OSError(f"Cannot write {path!r}: its folder is not writable.")
    for source in filter(None, inputs):
        if target.exists() and os.access(source, os.F_OK) and target.samefile(source):
            raise ValueError(f"The output {path!r} is also an input. Give it another name.")
        if Path(source).is_dir() and target.is_relative_to(Path(source).resolve()):
            raise ValueError(f"The output {path!r} is in the folder of data. Put it elsewhere.")


@contextmanager
def naming_output(path: str) -> Iterator[None]:
    """The system's error would name the temporary file."""
    try:
        yield
    except OSError as error:
        raise OSError(f"Cannot write {path!r}: {error.strerror or error}.") from error


def write_text(path: str, text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))


def write_bytes(path: str, data: bytes) -> None:
    _write_file(path, io.BytesIO(data))


def write_columns(path: str, batches: Iterable[list[tuple[str, Any]]], notes: list[str]) -> None:
    """Write one or more batches of named columns. If any of them fails, nothing is written."""
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
        if path.lower().endswith(".parquet"):
            tables = map(_as_table, batches)
            first = next(tables)
            with pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
                writer.write_table(first)
                for table in tables:
                    writer.write_table(table)
        else:
            compress = _COMPRESSORS.get(Path(path).suffix.lower(), bytes)
            for i, columns in enumerate(batches):
                file.write(compress(_to_csv(columns, notes, has_header=i == 0)))
        file.seek(0)
        _write_file(path, file)


def _as_table(columns: list[tuple[str, Any]]) -> pa.Table:
    return pa.table([values for _, values in columns], [name for name, _ in columns])


def _to_csv(columns: list[tuple[str, Any]], notes: list[str], has_header: bool) -> bytes:
    names = _without_formulas(pa.chunked_array([[name for name, _ in columns]]), notes)
    rows = [_as_cells(values, notes) for _, values in columns]
    header = [pa.chunked_array([[name]], pa.string()) for name in names.to_pylist()]
    return b"".join(map(_as_lines, [header, rows] if has_header else [rows]))


def _as_cells(values: Any, notes: list[str]) -> pa.ChunkedArray:
    """Return the values as pandas would write them, with null for a blank."""
    if isinstance(values, np.ndarray) and values.dtype == np.float64:
        # Arrow finds the shortest digits several times as fast, but leaves out a last ".0".
        numbers = pa.chunked_array([pa.array(values, from_pandas=True)])
        texts = numbers.cast(pa.string())
        is_whole = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))
        return pc.if_else(is_whole, pc.binary_join_element_wise(texts, ".0", ""), texts)
    if isinstance(values, np.ndarray) and isinstance(values[0], str):
        values = pa.chunked_array([values.tolist()])
    if isinstance(values, pa.ChunkedArray):
        if is_text(values) or pa.types.is_integer(values.type):
            return _without_formulas(values, notes).cast(pa.string())
        values = pd.arrays.ArrowExtensionArray(values)
    series = pd.Series(values)
    texts = np.asarray(series.astype(str), object)
    return pa.chunked_array([pa.array(texts, pa.string(), mask=series.isna().to_numpy())])


def _as_lines(columns: list[pa.ChunkedArray]) -> bytes:
    """Arrow's own writer would put quotes around every text."""
    cells = []
    for column in columns:
        texts = column.fill_null("")
        # A line that has nothing but an empty cell must not look blank.
        is_quoted = pc.match_substring_regex(texts, _NEEDS_QUOTES + ("" if columns[1:] else "|^$"))
        if pc.any(is_quoted).as_py():
            inner = pc.replace_substring(texts, '"', '""')
            texts = pc.if_else(is_quoted, pc.binary_join_element_wise('"', inner, '"', ""), texts)
        cells.append(texts)
    lines = pc.binary_join_element_wise(*cells, ",").to_pylist()
    return "\n".join([*lines, ""]).encode()


def _without_formulas(values: pa.ChunkedArray, notes: list[str]) -> pa.ChunkedArray:
    """Put an apostrophe, a spreadsheet's mark of text, before each text that it would compute."""
    if not is_text(values):
        return values
    texts = values.cast(pa.string())
    is_number = pc.match_substring_regex(texts, _NUMBER)
    is_formula = pc.and_not(pc.match_substring_regex(texts, _FORMULA), is_number)
    if not pc.any(is_formula).as_py():
        return values
    if not any(note.endswith(_MARKED) for note in notes):
        notes.append(f"Texts such as {brief(texts.filter(is_formula)[0].as_py())} {_MARKED}")
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)


def _write_file(path: str, file: IO[bytes]) -> None:
    if path != STANDARD_STREAM:
        with naming_output(path):
            write_atomically(path, file)
    elif hasattr(sys.stdout, "buffer"):
        while part := file.read(_IN_MEMORY_BYTES):
            _write_standard_output(memoryview(part))
    else:
        sys.stdout.write(file.read().decode())


def _write_standard_output(remaining: memoryview) -> None:
    try:
        while remaining:  # an unbuffered stream may take only a part
            remaining = remaining[sys.stdout.buffer.write(remaining) :]
        sys.stdout.buffer.flush()
    except OSError as error:
        # Python flushes it once more as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise OutputClosedError from None
        raise OSError(f"Cannot write to standard output: {error.strerror}.") from error
