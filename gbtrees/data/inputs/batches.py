"""A service's batches, which may be empty, lack some columns, or hold a few bad rows."""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.errors import Cell, DataProblem
from gbtrees.data.inputs.containers import to_narwhals
from gbtrees.data.inputs.records import is_row
from gbtrees.data.libraries import is_pandas, is_sparse
from gbtrees.data.schema import Schema

Answer = Callable[[Any, Any], np.ndarray]  # from some rows and their offset


class Run(NamedTuple):
    """Consecutive rows with their answers, or one bad row with what is wrong with it."""

    answers: np.ndarray | None
    fault: str | None = None

    @property
    def n_rows(self) -> int:
        return 1 if self.answers is None else len(self.answers)


def is_empty(X: Any) -> bool:
    """Return whether `X` is a batch of no rows."""
    if isinstance(X, list | tuple):
        return not X
    shape: Any = getattr(X, "shape", ())
    return len(shape) > 0 and isinstance(shape[0], int) and shape[0] == 0


def with_absent_as_blank(X: Any, schema: Schema) -> Any:
    """Return `X` with blanks in the columns that it lacks, if its columns go by name."""
    if not schema.named:
        return X
    if is_pandas(X, "Series"):
        X = X.to_dict()
    if isinstance(X, Mapping) and not is_sparse(X):
        return {**dict.fromkeys(schema.names), **X}
    if isinstance(X, list | tuple):
        blanks = dict.fromkeys(schema.names)
        return [{**blanks, **row} if isinstance(row, Mapping) else row for row in X]
    if isinstance(X, np.ndarray) or not hasattr(X, "columns") or (frame := to_narwhals(X)) is None:
        return X
    import narwhals as nw

    labels = [label for label in frame.columns if isinstance(label, str)]
    present = {*labels, *(label.replace(" ", "_") for label in labels)}  # as LightGBM has them
    absent = [name for name in schema.names if name not in present] if labels else []
    return frame.with_columns(nw.lit(np.nan).alias(name) for name in absent).to_native()


def answer_good_rows(answer: Answer, X: Any, offset: Any) -> list[Run]:
    """Halve the batch until each part is answered, or is one bad row.

    A fault of a whole frame or array, such as an absent column, is raised.
    """
    is_one_row = is_pandas(X, "Series") or (isinstance(X, Mapping) and not is_sparse(X))
    X = [dict(X)] if is_one_row else X
    is_list = isinstance(X, list | tuple)
    if not (is_list or hasattr(X, "shape")):
        return [Run(answer(X, offset))]
    n_rows = len(X) if is_list else X.shape[0]
    if np.ndim(offset) and len(offset) != n_rows:
        raise ValueError(f"offset has {len(offset)} rows, but X has {n_rows}.")

    def runs(start: int, stop: int) -> Iterator[Run]:
        try:
            offsets = _some_rows(offset, start, stop) if np.ndim(offset) else offset
            yield Run(answer(_some_rows(X, start, stop), offsets))
        except (TypeError, ValueError) as error:
            if not (is_list or isinstance(error, DataProblem)):
                raise
            if stop - start == 1:
                yield Run(None, _fault_of(error, X[start] if is_list else ()))
            else:
                for first, last in pairwise(_cuts(error, start, stop)):
                    yield from runs(first, last)

    return list(runs(0, n_rows))


def with_nan_for_bad_rows(runs: list[Run], example: np.ndarray) -> np.ndarray:
    """Return all answers. Their dtype follows the `example`, whether or not any row is bad."""
    blank = np.full((1, *example.shape[1:]), np.nan, example.dtype)
    parts = [blank if run.answers is None else run.answers.astype(blank.dtype) for run in runs]
    return np.concatenate([blank[:0], *parts])


def _cuts(error: Exception, start: int, stop: int) -> list[int]:
    """Halve the rows, and set apart any that the error names: a refusal can be slow to reach."""
    cells = (part for part in getattr(error, "parts", ()) if isinstance(part, Cell))
    named = [start + cell.row + side for cell in cells for side in (0, 1)]
    return sorted({start, (start + stop) // 2, *named, stop})


def _some_rows(X: Any, start: int, stop: int) -> Any:
    if is_pandas(X, "DataFrame", "Series"):
        return X.iloc[start:stop]
    return (X.tocsr() if is_sparse(X) else X)[start:stop]


def _fault_of(error: Exception, row: Any) -> str:
    """The row was read alone, so the number that the error gives it is not its own."""
    if not (isinstance(row, Mapping) or is_row(row)):
        return f"The row is a {type(row).__name__}, and not a dict or a list of values."
    message = error.worded(None) if isinstance(error, DataProblem) else str(error)
    return re.sub(r"Row 0 of X", "The row", message)
