"""Prediction for the estimators whose answer is a number."""

from collections.abc import Iterator
from typing import Any

from gbtrees.estimators.base import GBTrees
from gbtrees.estimators.lazy import lazy_on_dask
from gbtrees.losses.outputs import outputs
from gbtrees.ops.buckets import Array


class PredictsNumbers(GBTrees):
    @lazy_on_dask
    def predict(self, X: Any, *, offset: Any = None) -> Array:
        """The prediction for each row of `X`, which may be a dict or a list of dicts."""
        fitted = self._fitted
        return outputs(self._raw(X, fitted, offset), fitted.output)

    def staged_predict(self, X: Any, *, offset: Any = None) -> Iterator[Array]:
        """`predict` after each round."""
        fitted = self._fitted
        return (outputs(raw, fitted.output) for raw in self._staged_raw(X, fitted, offset))
