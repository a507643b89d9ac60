"""Columns of ids and predictions as the bytes of a CSV or Parquet file."""

import csv
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from gbtrees.cli.messages import brief
from gbtrees.cli.reading.sheet import is_text
from gbtrees.cli.tasks import Columns

# A spreadsheet computes a cell that starts so, even in quotes, unless it is a plain number.
_FORMULA = r"^\s*([=@]|[+-]\s*\S)"
_NUMBER = r"^\s*[+-](\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s*$"


def to_parquet(columns: Columns) -> bytes:
    sink = pa.BufferOutputStream()
    table = pa.table([values for _, values in columns], names=[name for name, _ in columns])
    pyarrow.parquet.write_table(table, sink)
    return sink.getvalue().to_pybytes()


def to_csv(columns: Columns, notes: list[str]) -> bytes:
    """Return the file, in which no text is a formula. If any had to be marked, add a note."""
    names = _as_text(pa.chunked_array([[name for name, _ in columns]]), notes).to_pylist()
    arrays = [_as_text(_texts_in_arrow(values), notes) for _, values in columns]
    # Arrow's own arrays, since NumPy would turn whole-number ids with a blank into floats.
    frame = pd.DataFrame(
        {
            j: pd.arrays.ArrowExtensionArray(a) if isinstance(a, pa.ChunkedArray) else a
            for j, a in enumerate(arrays)
        }
    )
    options = {"header": names, "index": False, "lineterminator": "\n"}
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
    notes.append(
        f"Texts such as {brief(texts.filter(is_formula)[0].as_py())} got a ' in front, or a "
        "spreadsheet would run them as formulas. An --output that ends in .parquet keeps them."
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)
