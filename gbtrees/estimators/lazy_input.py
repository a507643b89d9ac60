"""Answers for rows that are not in memory.

Dask works those of its collections out a partition at a time. A pyarrow dataset or a polars
LazyFrame is read here, a batch at a time.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from gbtrees.backends.dask.partitions import (
    collect_rows,
    computed,
    is_collection,
    is_collection_type,
    map_rows,
)
from gbtrees.data.disk import sources
from gbtrees.data.errors import DataProblem
from gbtrees.data.inputs.arguments import Reader
from gbtrees.data.schema import MISSING, Schema
from gbtrees.data.table import MatrixStore, Table
from gbtrees.explain.shap.values import joined_values
from gbtrees.model.offsets import offset_columns
from gbtrees.model.predictions import PredictionSettings

Method = TypeVar("Method", bound=Callable[..., Any])


def lazy_on_dask(method: Method) -> Method:
    """Make ``method(X, ..., offset)`` return a Dask array when `X` is a Dask frame or array."""

    @functools.wraps(method)
    def predict(self: Any, X: Any, *args: Any, offset: Any = None, **options: Any) -> Any:
        if not is_collection(X):
            return method(self, X, *args, offset=offset, **options)
        # An answer for a blank row gives the shape and type, and checks the other arguments now.
        stand_in = _snapshot(self)
        stand_in._prediction_settings = lambda: PredictionSettings(_BlankRowReader(""))
        stand_in._reader = lambda: _BlankRowReader("")
        no_offset = 0 if offset_columns(self._model.task) else None
        empty = method(stand_in, None, *args, offset=no_offset, **options)[:0]
        # Not by its name: a subclass's method that called this one would be applied twice.
        function = functools.partial(_call, predict, _snapshot(self), args, options)
        return map_rows(function, X, offset, empty)

    return cast(Method, predict)


def explained_on_dask(method: Method) -> Method:
    """Make a method that returns `ShapValues` have Dask compute them, and join them here."""

    @functools.wraps(method)
    def explain(self: Any, X: Any, *, offset: Any = None, **options: Any) -> Any:
        if not is_collection(X):
            return method(self, X, offset=offset, **options)
        options = dict(zip(options, computed(*options.values()), strict=True))
        function = functools.partial(_call, explain, _snapshot(self), (), options)
        return joined_values(collect_rows(function, X, offset))

    return cast(Method, explain)


def on_lazy_input(method: Method) -> Method:
    """As `lazy_on_dask`, for ``method(X, *, offset)``, which then also takes a source."""
    lazy_method = lazy_on_dask(_in_batches(method))

    @functools.wraps(method)
    def predict(self: Any, X: Any, *, offset: Any = None) -> Any:
        chosen = lazy_method if _is_lazy_type(X.__class__) else method
        return chosen(self, X, offset=offset)

    return cast(Method, predict)


@functools.lru_cache(maxsize=64)
def _is_lazy_type(cls: type) -> bool:
    return is_collection_type(cls) or sources.is_source_type(cls)


def _in_batches(method: Method) -> Method:
    """Make ``method(X, *, offset)`` take a source a batch at a time. `offset` may name a column."""

    @functools.wraps(method)
    def predict(self: Any, X: Any, *, offset: Any = None) -> Any:
        if not sources.is_source(X):
            return method(self, X, offset=offset)
        names = sources.column_names(X)
        needed = [names[j] for j in sources.positions_of(names, offset, "offset")]
        if offset is not None and not needed:
            return method(self, X, offset=offset)  # the whole of it is checked against all rows
        schema = self._model.schema
        needed = needed or [source.name for source in offset_columns(self._model.task)]
        needed += [column.name for column in schema.columns if not column.is_id]
        can_select = schema.named and needed and set(needed) <= set(names)
        batches = sources.batches_of(X, list(dict.fromkeys(needed)) if can_select else None)
        results = []
        first_row = 0
        for batch in sources.with_progress(batches, self.verbose > 0):
            offsets = None
            if offset is not None:
                offsets = batch[offset] if isinstance(offset, str) else batch.select(list(offset))
            try:
                results.append(method(self, batch, offset=offsets))
            except DataProblem as error:
                error.count_from(first_row)
                raise
            first_row += len(batch)
        return np.concatenate(results)

    return cast(Method, predict)


def _snapshot(estimator: Any) -> Any:
    """Dask runs partitions side by side, and a later fit must not change what they give."""
    parameters = estimator.get_params(deep=False) | {"n_jobs": estimator.n_jobs or 1}
    snapshot = type(estimator)(**parameters)  # with no callbacks
    snapshot._fitted_state = estimator._model
    return snapshot


class _BlankRowReader(Reader):
    """Reads anything as one row with no values."""

    def read(self, X: Any, schema: Schema) -> Table:
        row = [MISSING if column.kind == "category" else np.nan for column in schema.columns]
        row += [np.nan] * (schema.width - len(row))
        return Table(schema, MatrixStore(np.array([row], float)), 1)


def _call(
    method: Callable[..., Any], model: Any, args: Any, options: Any, X: Any, offset: Any
) -> Any:
    return method(model, X, *args, offset=offset, **options)
