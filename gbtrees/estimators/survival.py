"""Gradient-boosted trees for the time until an event."""

from typing import Any

from sklearn.utils import Tags

from gbtrees.backends.dask.partitions import computed
from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.estimators.base import GBTrees
from gbtrees.estimators.parameters import DESCRIPTION, SurvivalArguments, estimator
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.modules import public
from gbtrees.tasks.metrics import compare, default_score


@public
@estimator
class GBTreesSurvival(GBTrees, SurvivalArguments):
    __doc__ = f"""Gradient-boosted trees for right-censored times.

    `y` has scikit-survival's form: records of whether the event was seen, then the time. A frame or
    an array with those two columns works too. For "cox", `predict` gives the log of the hazard
    ratio, so higher is sooner; for "aft", the median time.

    Parameters
    ----------
    loss : {{"cox", "aft"}}, default="cox"
        Proportional hazards, or log-normal accelerated failure time.{DESCRIPTION}"""

    def predict_survival(self, X: Any, times: Any, *, offset: Any = None) -> Array:
        """Predict the chance that each row outlasts each of some times.

        Parameters
        ----------
        X, offset : as for `predict`
        times : float or array-like of floats

        Returns
        -------
        An array of shape (n_rows, n_times).

        Examples
        --------
        >>> import gbtrees, numpy as np
        >>> X = np.arange(1.0, 201)[:, None]
        >>> y = np.column_stack([np.ones(200), X[:, 0]])  # each event was seen, at the time X
        >>> model = gbtrees.GBTreesSurvival(preset="plain").fit(X, y)
        >>> model.predict_survival([[20], [180]], times=[100]).round()
        array([[0.],
               [1.]])
        """
        return self._model.predict_survival(X, self._prediction_settings(), times, offset)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Return Harrell's concordance index: 0.5 by chance, and 1 for a perfect order.

        Parameters
        ----------
        X, y, sample_weight, offset : as for `fit`
        """
        given = self._scored_rows(RowArguments(X, y, sample_weight, offset=offset))
        predictions = self.predict(given.X, offset=given.offset)
        predictions, y, sample_weight = computed(predictions, given.y, given.sample_weight)
        return default_score(compare(self._model.task, y, predictions, sample_weight))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
