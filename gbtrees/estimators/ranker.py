"""Gradient-boosted trees that order the rows of each query."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from sklearn.utils import Tags

from gbtrees.backends.cluster.partitions import computed
from gbtrees.data.accepts import PENALTY, check, integer, is_listing, one_of
from gbtrees.data.containers import split_column
from gbtrees.data.schema import Schema
from gbtrees.data.table import Table
from gbtrees.data.targets import read_groups, read_numbers, read_weights
from gbtrees.estimators.arguments import Given
from gbtrees.estimators.numeric import PredictsNumbers
from gbtrees.estimators.parameters import DESCRIPTION, estimator
from gbtrees.estimators.state import Fitted
from gbtrees.estimators.targets import Relevance, Target
from gbtrees.losses.ranking import LambdaMart, ndcg
from gbtrees.ops.buckets import Array


@estimator
class GBTreesRanker(PredictsNumbers):
    __doc__ = f"""LambdaMART. `y` is each row's relevance, 0 or more, and `groups` its query.

    A query's rows need not be adjacent. Hold-outs keep queries whole, and stop on NDCG. Within a
    query, the row with the highest prediction ranks first.

    Parameters
    ----------
    loss : {{"lambdamart"}}, default="lambdamart"
    group_column : str, int or None, default=None
        The name or position of a column of `X` that gives the queries in place of `groups`, which a
        search does not pass on. It is not a feature, and `predict` does not need it. Positions in
        other parameters count the columns without it.
    ndcg_at : int or None, default=10
        The ranks that count in `score` and in stopping. None is all.
    gain : "exponential", "linear" or list of floats, default="auto"
        What a relevance is worth: ``2**relevance - 1``, itself, or that item of the list. "auto" is
        linear if `fit` sees a relevance above 31, such as a place or a count, and else
        exponential.{DESCRIPTION}"""

    _KIND: ClassVar[str] = "GBTreesRanker"
    _LOSSES: ClassVar[dict[str, tuple[str, ...]]] = {"lambdamart": ("identity",)}
    _HAS_VECTOR_LEAVES: ClassVar[bool] = False

    loss: str = "lambdamart"
    group_column: str | int | None = None
    ndcg_at: int | None = 10
    gain: Literal["auto", "exponential", "linear"] | Sequence[float] = "auto"

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, offset: Any = None
    ) -> float:
        """The mean NDCG of the queries, under the model's `gain`.

        A query with no relevant row counts as 1, as in LightGBM and XGBoost.
        """
        X, y, sample_weight, groups, offset = computed(X, y, sample_weight, groups, offset)
        self._check_scored(Given(X, y, sample_weight, groups, offset))
        scores, loss = self.predict(X, offset=offset), self._loss(self._fitted)
        queries = read_groups(self._with_groups(Given(X, y, groups=groups)).groups, len(scores))
        relevance, weights = read_numbers(y, len(scores)), read_weights(sample_weight, len(scores))
        loss.check(relevance, "y")
        assert queries is not None
        return ndcg(relevance, scores, queries, loss.cutoff, weights, loss.gain)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.positive_only = True
        return tags

    def _loss(self, fitted: Fitted | None) -> LambdaMart:
        self._loss_name()
        gain: Any = self.gain
        if is_listing(gain):
            gain = [float(check("Each gain", value, PENALTY)) for value in gain]
        elif check("gain", gain, one_of("auto", "exponential", "linear")) == "auto":
            gain = "exponential" if fitted is None else fitted.settings.get("gain", "exponential")
        return LambdaMart(check("ndcg_at", self.ndcg_at, integer(1) | one_of(None)), gain)

    def _read_target(
        self, y: Any, n_rows: int, weights: Array | None, previous: Fitted | None, classes: Any
    ) -> tuple[Target, Array]:
        is_open = previous is None and isinstance(self.gain, str) and self.gain == "auto"
        target = Relevance.of(self._loss(previous), is_open)
        return target, target.read(y, n_rows, "y")

    def _with_groups(self, given: Given) -> Given:
        X, groups = given.X, given.groups
        if self.group_column is not None:
            X, column = split_column(X, self.group_column, "group_column")
            groups = column if groups is None else groups
        if groups is None:
            raise ValueError(
                f"A ranker needs each row's query. Pass groups{given.suffix}, with an id for each "
                "row, or set group_column."
            )
        return given._replace(X=X, groups=groups)

    def _read_as(self, X: Any, schema: Schema) -> Table:
        is_by_position = not (schema.named and isinstance(self.group_column, str))
        if self.group_column is not None and is_by_position and _width(X) == len(schema.names) + 1:
            X = split_column(X, self.group_column, "group_column")[0]
        return super()._read_as(X, schema)


def _width(X: Any) -> int | None:
    if isinstance(X, list | tuple):
        return len(X[0]) if X and isinstance(X[0], list | tuple) else None
    return getattr(X, "shape", (None,))[-1]
