"""Choosing the columns that are worth keeping."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils import _safe_indexing

from gbtrees.data.accepts import FRACTION, PENALTY, check, integer, is_listing
from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.data.inputs.containers import open_container
from gbtrees.data.inputs.matching import column_positions, heading_of
from gbtrees.estimators.base import GBTrees
from gbtrees.estimators.folds import (
    LOSS,
    FoldRows,
    fit_fold,
    predict_all,
    read_rows,
    read_scoring,
    score_fold,
    split_rows,
)
from gbtrees.estimators.tuning import bound_to
from gbtrees.model.parameters import AUTO
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.modules import public


@public
@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """What `gbtrees.select_features` returns.

    Attributes
    ----------
    columns : list
        The names of the columns to keep, or their positions if they have none.
    support : boolean array of shape (n_columns,)
        Whether each column of `X` is kept.
    losses : DataFrame
        By the number of columns: the mean held-out "loss", the standard "error" of its difference
        from the least, and the "columns".
    estimator : a gbtrees estimator
        It is fitted on all the rows of the kept columns.
    """

    columns: list[Any]
    support: Array
    losses: pd.DataFrame
    estimator: Any

    def transform(self, X: Any) -> Any:
        """Return the kept columns.

        Parameters
        ----------
        X : frame, array or sparse matrix with the columns of `select_features`
        """
        X, heading = _open(X)
        if heading.named and isinstance(self.columns[0], str):
            return _take(X, column_positions(self.columns, heading, "The selection"))
        if len(heading.names) != len(self.support):
            raise ValueError(f"X has {len(heading.names)} columns, but had {len(self.support)}.")
        return _take(X, np.flatnonzero(self.support).tolist())

    def __repr__(self) -> str:
        loss = self.losses["loss"][len(self.columns)]
        return f"<Selection of {len(self.columns)} of {len(self.support)} columns, loss {loss:.5g}>"


def select_features(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    cv: Any = 3,
    step: float = 0.25,
    min_features: int = 1,
    keep: Sequence[str | int] = (),
    tolerance: float = 0.002,
    scoring: Any = LOSS,
    groups: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
) -> Selection:
    """Drop the least important columns in rounds, and keep the fewest that are nearly the best.

    Each fold drops columns by its own models' `importances`, so the rows that judge a round have
    had no say in it. All the rows then go through the same rounds, to name the columns.

    Parameters
    ----------
    estimator : a gbtrees estimator
        It is cloned. Its parameters that name columns follow those that are left.
    X, y, sample_weight, groups, offset : as for `fit`
    cv : as for `cross_fit`, default=3
    step : float, default=0.25
        The share of the remaining columns that a round drops, rounded down to at least one.
    min_features : int, default=1
        The fewest columns to try.
    keep : list of names or positions, optional
        Columns that are never dropped. Nor is a `time_column` or `group_column` that was named.
    tolerance : float, default=0.002
        Fewer columns are chosen if their loss is within this share of the least, or within one
        standard error of it.
    scoring : str or callable, default="loss"
        The estimator's own loss; 1 minus NDCG or concordance; or else minus a scorer's score.

    Returns
    -------
    A `Selection`.

    Examples
    --------
    >>> import gbtrees, numpy as np, pandas as pd
    >>> X = pd.DataFrame(np.random.default_rng(0).random((200, 2)), columns=["a", "b"])
    >>> X["town"] = ["Oslo", "Lima"] * 100
    >>> y = X["a"] + 10 * (X["town"] == "Oslo")
    >>> gbtrees.select_features(gbtrees.GBTreesRegressor(preset="plain"), X, y).columns
    ['a', 'town']
    """
    if not isinstance(estimator, GBTrees):
        raise TypeError(f"estimator must be a gbtrees estimator, not {estimator!r}.")
    step = check("step", step, FRACTION)
    min_features = check("min_features", min_features, integer(1))
    tolerance = check("tolerance", tolerance, PENALTY)
    scoring = read_scoring(estimator, scoring)
    rows = read_rows(estimator, RowArguments(X, y, sample_weight, groups, offset))
    table, heading = _open(rows.X)
    rows = rows._replace(X=table)
    rounds = _Rounds.of(estimator, heading, step, min_features, keep)

    by_fold = []
    for train, test in split_rows(estimator, rows, cv):
        fits = rounds.run(rows.take(train))
        by_fold.append([_loss_of(model, rows.take(test), left, scoring) for model, left in fits])
    if not by_fold:
        raise ValueError("cv gave no folds.")
    losses = np.mean(by_fold, axis=0)
    if not np.isfinite(losses).any():
        raise ValueError(f"scoring={scoring!r} gave no finite loss on the held-out rows.")
    best = np.nanargmin(losses)
    differences = np.array(by_fold) - np.array(by_fold)[:, [best]]
    errors = differences.std(axis=0) / math.sqrt(max(len(by_fold) - 1, 1))
    allowances = np.maximum(errors, tolerance * abs(losses[best]))
    chosen = np.flatnonzero(losses <= losses[best] + allowances)[-1]

    labels: Any = heading.names if heading.named else range(len(heading.names))
    columns = []
    for number, (model, left) in enumerate(rounds.run(rows)):
        columns.append([labels[j] for j in left])
        if number == chosen:
            fitted = model
            support = np.isin(np.arange(len(labels)), left)
    index = pd.Index(rounds.sizes, name="n_columns")
    frame = pd.DataFrame({"loss": losses, "error": errors, "columns": columns}, index)
    return Selection(columns[chosen], support, frame, fitted)


class _Rounds(NamedTuple):
    """How columns are dropped. They are known by their positions in the user's `X`."""

    estimator: GBTrees
    heading: Any
    sizes: list[int]  # the number of columns in each round
    fixed: list[int]  # those that are never dropped
    not_features: list[int]  # the column of groups, if there is one

    @classmethod
    def of(
        cls, estimator: GBTrees, heading: Any, step: float, min_features: int, keep: Any
    ) -> "_Rounds":
        def named_by(parameter: str) -> list[int]:
            column = getattr(estimator, parameter, None)
            return [] if column in (None, AUTO) else column_positions([column], heading, parameter)

        if not is_listing(keep):
            raise ValueError(f"keep must be a list of columns; found {keep!r}.")
        not_features = named_by("group_column")
        fixed = {*column_positions(keep, heading, "keep"), *named_by("time_column"), *not_features}
        fewest = max(min_features + len(not_features), len(fixed))
        sizes = [len(heading.names)]
        while sizes[-1] > fewest:
            sizes.append(max(sizes[-1] - max(int(step * sizes[-1]), 1), fewest))
        return cls(estimator, heading, sizes, sorted(fixed), not_features)

    def run(self, rows: FoldRows) -> Iterator[tuple[GBTrees, list[int]]]:
        """Yield each round's model, and its columns."""
        importances = np.zeros(len(self.heading.names))
        left = list(range(len(importances)))
        for size in self.sizes:
            importances[self.fixed] = np.inf
            left = sorted(sorted(left, key=lambda j: -importances[j])[:size])
            estimator = clone(self.estimator).set_params(**self._parameters_for(left))
            model = fit_fold(estimator, rows._replace(X=_take(rows.X, left)), trial=None)
            features = [j for j in left if j not in self.not_features]
            importances[features] = model.feature_importances_
            yield model, left

    def _parameters_for(self, left: list[int]) -> dict[str, Any]:
        """Return the parameters that name columns, as they must be for those that are `left`."""
        heading = self.heading
        if len(left) == len(heading.names):
            return {}
        # The positions in a parameter do not count the column of groups.
        features = [j for j in range(len(heading.names)) if j not in self.not_features]
        kept = [j for j in left if j not in self.not_features]

        def translate(entry: Any) -> Any:
            if isinstance(entry, str):
                return entry if column_positions([entry], heading, "")[0] in left else None
            return kept.index(features[entry]) if features[entry] in kept else None

        def translate_all(entries: Any) -> list[Any]:
            return [entry for entry in map(translate, entries) if entry is not None]

        def by_column(values: Any) -> list[Any]:
            return [value for j, value in zip(features, values, strict=True) if j in kept]

        given = self.estimator.get_params(deep=False)
        changes: dict[str, Any] = {}
        for name in ("categorical_features", "text_features"):
            if is_listing(given[name]):
                is_mask = np.asarray(given[name]).dtype == bool
                changes[name] = by_column(given[name]) if is_mask else translate_all(given[name])
        if isinstance(directions := given["monotonic_cst"], Mapping):
            pairs = ((translate(entry), directions[entry]) for entry in directions)
            changes["monotonic_cst"] = {entry: sign for entry, sign in pairs if entry is not None}
        elif directions is not None:
            changes["monotonic_cst"] = by_column(directions)
        if is_listing(given["interaction_cst"]):
            changes["interaction_cst"] = [
                *filter(None, map(translate_all, given["interaction_cst"]))
            ]
        if given["time_column"] not in (None, AUTO):
            changes["time_column"] = translate(given["time_column"])
        if isinstance(given.get("group_column"), int | np.integer):
            changes["group_column"] = left.index(self.not_features[0])
        return changes


def _loss_of(model: GBTrees, held: FoldRows, columns: list[int], scoring: Any) -> float:
    held = held._replace(X=_take(held.X, columns))
    predictions = predict_all(bound_to(model, offset=held.offset), held.X, held.classes)
    return -score_fold(model, held, predictions, scoring)


def _open(X: Any) -> tuple[Any, Any]:
    """Return `X` in a form whose columns can be taken, and their heading."""
    container = open_container(X)
    if not hasattr(X, "shape"):
        X = pd.DataFrame(X if container.rows is None else container.rows, columns=container.labels)
    return X, heading_of(container.labels, container.shape[1])


def _take(X: Any, columns: list[int]) -> Any:
    return _safe_indexing(X.tocsr() if hasattr(X, "tocsr") else X, columns, axis=1)
