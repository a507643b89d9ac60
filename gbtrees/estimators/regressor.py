"""Gradient-boosted trees for a quantity."""

from collections.abc import Iterator
from typing import Any, ClassVar

from sklearn.base import RegressorMixin

from gbtrees.data.table import Table
from gbtrees.estimators.base import GBTrees
from gbtrees.estimators.intervals import Intervals
from gbtrees.estimators.parameters import DESCRIPTION, estimator
from gbtrees.estimators.state import Fitted
from gbtrees.estimators.targets import Numbers, Target
from gbtrees.ops.buckets import Array
from gbtrees.training.dataset import Dataset


@estimator
class GBTreesRegressor(Intervals, RegressorMixin, GBTrees):
    __doc__ = f"""Gradient-boosted trees for a numeric target of any scale.

    Parameters
    ----------
    loss : {{"squared_error"}}, default="squared_error"{DESCRIPTION}"""

    _KIND: ClassVar[str] = "GBTreesRegressor"
    _LOSSES: ClassVar[tuple[str, ...]] = ("squared_error",)

    loss: str = "squared_error"

    def predict(self, X: Any) -> Array:
        """The prediction for each row of `X`, which may be a dict or a list of dicts."""
        return self._raw(X, self._fitted)[:, 0]

    def staged_predict(self, X: Any) -> Iterator[Array]:
        """`predict` after each round."""
        return (raw[:, 0] for raw in self._staged_raw(X, self._fitted))

    def _read_target(
        self, table: Table, y: Any, weights: Array | None, previous: Fitted | None
    ) -> tuple[Dataset, Target]:
        target = Numbers()
        return target.dataset(table, y, weights, "y"), target
