"""Columns of ids and predictions as a CSV or Parquet file."""

import bz2
import csv
import gzip
import lzma
import tempfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from gbtrees.cli.files import write_bytes
from gbtrees.cli.messages import brief
from gbtrees.cli.reading.sheet import is_text
from gbtrees.cli.tasks import Columns

# A spreadsheet computes a cell that starts so, even in quotes, unless it is a plain number.
_FORMULA = r"^\s*([=@]|[+-]\s*\S)"
_NUMBER = r"^\s*[+-](\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s*$"
_MARKED = (
    "got a ' in front, or a spreadsheet would run them as formulas. An --output that ends in "
    ".parquet keeps them."
)
# Each of these formats may hold several streams, one after another.
_COMPRESSORS: dict[str, Any] = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
_IN_MEMORY_BYTES = 1 << 22


def write_columns(path: str, batches: Iterable[Columns], notes: list[str]) -> None:
    """Write one or more batches of rows. If any of them fails, nothing is written."""
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
        if path.lower().endswith(".parquet"):
            _write_parquet(batches, file)
        else:
            compress = _COMPRESSORS.get(Path(path).suffix.lower(), bytes)
            for i, columns in enumerate(batches):
                file.write(compress(_to_csv(columns, notes, has_header=i == 0)))
        file.seek(0)
        write_bytes(path, file)


def _write_parquet(batches: Iterable[Columns], file: IO[bytes]) -> None:
    tables = (pa.table([own for _, own in one], [name for name, _ in one]) for one in batches)
    with pyarrow.parquet.ParquetWriter(file, (first := next(tables)).schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _to_csv(columns: Columns, notes: list[str], has_header: bool) -> bytes:
    """Return rows in which no text is a formula. If any had to be marked, add a note."""
    names = _as_text(pa.chunked_array([[name for name, _ in columns]]), notes).to_pylist()
    arrays = [_as_text(_texts_in_arrow(values), notes) for _, values in columns]
    # Arrow's own arrays, since NumPy would turn whole-number ids with a blank into floats.
    frame = pd.DataFrame(
        {
            j: pd.arrays.ArrowExtensionArray(a) if isinstance(a, pa.ChunkedArray) else a
            for j, a in enumerate(arrays)
        }
    )
    options = {"header": has_header and names, "index": False, "lineterminator": "\n"}
    text = frame.to_csv(**options)
    if "\r" in text:  # it ends a row for every reader, but Python does not quote it
        text = frame.to_csv(**options, quoting=csv.QUOTE_NONNUMERIC)
    return text.encode()


def _texts_in_arrow(values: Any) -> Any:
    is_numpy_text = isinstance(values, np.ndarray) and isinstance(values[0], str)
    return pa.chunked_array([values.tolist()]) if is_numpy_text else values


def _as_text(values: Any, notes: list[str]) -> Any:
    """Put an apostrophe, a spreadsheet's mark of text, before each text that it would compute."""
    if not (isinstance(values, pa.ChunkedArray) and is_text(values)):
        return values
    texts = values.cast(pa.string())
    is_formula = pc.and_not(*(pc.match_substring_regex(texts, p) for p in (_FORMULA, _NUMBER)))
    if not pc.any(is_formula).as_py():
        return values
    if not any(note.endswith(_MARKED) for note in notes):
        notes.append(f"Texts such as {brief(texts.filter(is_formula)[0].as_py())} {_MARKED}")
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)
