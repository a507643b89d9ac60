"""Gradient-boosted trees for a quantity."""

from typing import Any

from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from gbtrees.backends.dask.partitions import computed
from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.estimators.base import GBTrees
from gbtrees.estimators.lazy_input import lazy_on_dask
from gbtrees.estimators.parameters import DESCRIPTION, RegressorArguments, estimator
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.modules import public
from gbtrees.tasks.distribution import Distribution
from gbtrees.tasks.metrics import compare, default_score


@public
@estimator
class GBTreesRegressor(RegressorMixin, GBTrees, RegressorArguments):
    __doc__ = f"""Gradient-boosted trees for a numeric target of any scale, or for several at once.

    Parameters
    ----------
    loss : str or callable, default="squared_error"
        "squared_error", "absolute_error", "huber" or "quantile"; "poisson", "gamma" or "tweedie",
        which have a log link; "rmsle" or "mape" for relative errors; "log_loss" for shares and soft
        labels from 0 to 1; "normal", "student_t", "lognormal", "negative_binomial" or
        "zero_inflated_gamma", which learn every parameter of that distribution and predict its
        mean; or a function from ``(y, predictions)`` to gradients and Hessians.
    quantile : float or rising list of floats, default=0.5
        For "quantile". A list gives a column of predictions for each, and they never cross.
    huber_delta : float, default="auto"
        For "huber": the error at which it turns linear. "auto" is the median distance of the target
        from its median.
    tweedie_power : float, default=1.5
        For "tweedie": from 1 (Poisson) to 2 (gamma).{DESCRIPTION}"""

    def predict_distribution(self, X: Any, *, offset: Any = None) -> Distribution:
        """Predict the whole distribution of each row's target.

        It is that of the loss, if the loss names one. Otherwise it has the shape of the errors on
        the rows that `fit` held out, and is wider where errors tend to be larger.

        Parameters
        ----------
        X, offset : as for `predict`

        Returns
        -------
        A `Distribution`, which is used like a frozen one of `scipy.stats`.

        Examples
        --------
        >>> import gbtrees
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
        >>> model = gbtrees.GBTreesRegressor(n_estimators=30).fit(X, y)
        >>> distribution = model.predict_distribution(X[:5])
        >>> distribution.sf(200).shape, distribution.ppf([[0.1], [0.5], [0.9]]).shape
        ((5,), (3, 5))
        """
        X, offset = computed(X, offset)
        return self._model.predict_distribution(X, self._prediction_settings(), offset)

    @lazy_on_dask
    def predict_interval(self, X: Any, coverage: float = 0.9, *, offset: Any = None) -> Array:
        """Predict bounds on each row's target, which are wider where errors tend to be larger.

        They hold the targets of about `coverage` of the rows that are like those held out in `fit`,
        or like the latest of a stream, among low and high predictions alike. They are quantiles of
        `predict_distribution`.

        Parameters
        ----------
        X, offset : as for `predict`
        coverage : float, default=0.9
            The share of the rows for which the answer should hold the truth.

        Returns
        -------
        The lower and upper bounds, of shape (n_rows, 2) or (n_rows, n_targets, 2).

        Examples
        --------
        >>> import gbtrees
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
        >>> model = gbtrees.GBTreesRegressor(n_estimators=30).fit(X, y)
        >>> low, high = model.predict_interval(X, coverage=0.8).T
        >>> bool(y.between(low, high).mean() > 0.8)
        True
        """
        return self._model.predict_interval(X, self._prediction_settings(), coverage, offset)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Return R², or for several quantiles the mean share of pinball loss that is explained.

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
        tags.target_tags.multi_output = True
        loss = self._PROBLEM.losses.get(self.loss) if isinstance(self.loss, str) else None
        tags.target_tags.positive_only = bool(loss and loss.domain and loss.domain.low >= 0)
        return tags
