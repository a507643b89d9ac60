"""Predictions for a pyarrow dataset or a polars LazyFrame, a batch at a time."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from gbtrees.data.disk.sources import (
    batches_of,
    column_names,
    is_source,
    positions_of,
    with_progress,
)
from gbtrees.data.errors import DataProblem

Method = TypeVar("Method", bound=Callable[..., Any])


def in_batches(method: Method) -> Method:
    """Make ``method(X, *, offset)`` take a source a batch at a time. `offset` may name a column."""

    @functools.wraps(method)
    def predict(self: Any, X: Any, *, offset: Any = None) -> Any:
        if not is_source(X):
            return method(self, X, offset=offset)
        names, schema = column_names(X), self._model.schema
        needed = [names[j] for j in positions_of(names, offset, "offset")]
        if offset is not None and not needed:
            return method(self, X, offset=offset)  # the whole of it is checked against all rows
        needed += [column.name for column in schema.columns if not column.is_id]
        is_found = schema.named and set() < set(needed) <= set(names)
        batches = batches_of(X, list(dict.fromkeys(needed)) if is_found else None)
        results, first_row = [], 0
        for batch in with_progress(batches, self.verbose > 0):
            own = (
                batch[offset] if isinstance(offset, str) else offset and batch.select(list(offset))
            )
            try:
                results.append(method(self, batch, offset=own))
            except DataProblem as error:
                error.count_from(first_row)
                raise
            first_row += len(batch)
        return np.concatenate(results)

    return cast(Method, predict)
