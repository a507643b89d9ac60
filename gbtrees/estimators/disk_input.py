"""The estimators' arguments when `X` is a pyarrow dataset or a polars LazyFrame."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from gbtrees.data.disk.sources import (
    batches_of,
    column_names,
    is_source,
    positions_of,
    spooled,
    with_progress,
)
from gbtrees.data.errors import DataProblem
from gbtrees.data.inputs.arguments import RowArguments

Method = TypeVar("Method", bound=Callable[..., Any])


def read_source(given: RowArguments, shows_progress: bool = False) -> RowArguments:
    """Return the rows with any source read, and the columns that the others name moved out."""
    if not is_source(given.X):
        return given
    names = column_names(given.X)
    named = {
        field: positions
        for field in given._fields[1:-1]
        if (positions := positions_of(names, getattr(given, field), field + given.suffix))
    }
    frame, taken = spooled(given.X, shows_progress), {j for own in named.values() for j in own}
    arguments = {
        field: frame.select(own).load() if own[1:] else frame.column(own[0])
        for field, own in named.items()
    }
    features = frame.select([j for j in range(len(names)) if j not in taken])
    return given._replace(X=features.loaded_if_small(), **arguments)


def in_batches(method: Method) -> Method:
    """Make ``method(X, *, offset)`` take a source a batch at a time. `offset` may name a column."""

    @functools.wraps(method)
    def predict(self: Any, X: Any, *, offset: Any = None) -> Any:
        if not is_source(X):
            return method(self, X, offset=offset)
        if offset is not None and not positions_of(column_names(X), offset, "offset"):
            return method(self, X, offset=offset)  # the whole of it is checked against all rows
        results, first_row = [], 0
        for batch in with_progress(batches_of(X), self.verbose > 0):
            own = batch.select(offset) if isinstance(offset, list) else offset and batch[offset]
            try:
                results.append(method(self, batch, offset=own))
            except DataProblem as error:
                error.count_from(first_row)
                raise
            first_row += len(batch)
        return np.concatenate(results)

    return cast(Method, predict)
