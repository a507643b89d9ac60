"""Predictions for Dask collections, which are made only when they are computed."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from gbtrees.backends.dask.partitions import is_collection, map_rows

Method = TypeVar("Method", bound=Callable[..., Any])


def lazy_on_dask(method: Method) -> Method:
    """Make ``method(X, *, offset)`` return a Dask array when `X` is a Dask frame or array."""

    @functools.wraps(method)
    def predict(self: Any, X: Any, *, offset: Any = None) -> Any:
        if not is_collection(X):
            return method(self, X, offset=offset)
        # Dask runs partitions side by side, and a later fit must not change what they predict.
        model, stand_in = bare_copy(self, n_jobs=self.n_jobs or 1), bare_copy(self)
        model._fitted_state = stand_in._fitted_state = self._model
        stand_in._raw = lambda *_: np.empty((0, len(self._model.link.base)))
        # Not by its name: a subclass's method that called this one would be applied twice.
        function = functools.partial(_call, predict, model)
        return map_rows(function, X, offset, method(stand_in, None))

    return cast(Method, predict)


def bare_copy(estimator: Any, **changes: Any) -> Any:
    """Return an estimator with the same parameters, but no model and no callbacks."""
    return type(estimator)(**estimator.get_params(deep=False) | changes)


def _call(predict: Callable[..., Any], model: Any, X: Any, offset: Any) -> Any:
    return predict(model, X, offset=offset)
