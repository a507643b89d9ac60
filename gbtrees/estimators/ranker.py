"""Gradient-boosted trees that order the rows of each query."""

from typing import Any

from sklearn.utils import Tags

from gbtrees.backends.dask.partitions import computed
from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.estimators.base import GBTrees
from gbtrees.estimators.parameters import DESCRIPTION, RankerArguments, estimator
from gbtrees.ops.runtime.modules import public
from gbtrees.tasks.metrics import compare, default_score


@public
@estimator
class GBTreesRanker(GBTrees, RankerArguments):
    __doc__ = f"""LambdaMART. `y` is each row's relevance, 0 or more, and `groups` its query.

    A query's rows need not be adjacent. Hold-outs keep queries whole, and stop on NDCG. Within a
    query, the row with the highest prediction ranks first.

    Parameters
    ----------
    loss : {{"lambdamart"}}, default="lambdamart"
    ndcg_at : int or None, default=10
        The ranks that count in `score` and in stopping. None is all.
    gain : "exponential", "linear" or list of floats, default="auto"
        What a relevance is worth: ``2**relevance - 1``, itself, or that item of the list. "auto" is
        linear if `fit` sees a relevance above 31, such as a place or a count, and else
        exponential.{DESCRIPTION}"""

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, offset: Any = None
    ) -> float:
        """Return the mean NDCG of the queries, under the model's `gain`.

        A query with no relevant row counts as 1, as in LightGBM and XGBoost.

        Parameters
        ----------
        X, y, sample_weight, groups, offset : as for `fit`

        Examples
        --------
        >>> import gbtrees, numpy as np
        >>> relevance, queries = np.arange(200) % 4, np.arange(200) // 10
        >>> X = relevance[:, None]
        >>> model = gbtrees.GBTreesRanker(preset="plain").fit(X, relevance, groups=queries)
        >>> round(model.score(X, relevance, groups=queries), 6)
        1.0
        """
        X, y, sample_weight, groups, offset = computed(X, y, sample_weight, groups, offset)
        given = self._scored_rows(RowArguments(X, y, sample_weight, groups, offset))
        task = self._model.task
        scores = self.predict(given.X, offset=given.offset)
        queries = self._reader().with_groups(given).groups
        rows = compare(task, given.y, scores, given.sample_weight, queries)
        return default_score(rows._replace(loss=self._PROBLEM.make_loss(vars(self), task)))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.positive_only = True
        return tags
