"""Cross-validation that keeps its models."""

import warnings
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from scipy import sparse
from sklearn import config_context, model_selection
from sklearn.base import clone, is_classifier
from sklearn.metrics import check_scoring, log_loss
from sklearn.utils import _safe_indexing

from gbtrees.data.disk.sources import is_source
from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.data.inputs.containers import split_column
from gbtrees.data.inputs.reading import learn_table
from gbtrees.data.inputs.targets import (
    has_columns,
    learn_labels,
    read_columns,
    read_groups,
    read_weights,
)
from gbtrees.estimators.base import GBTrees, model_of, settings_of
from gbtrees.estimators.fold_models import CrossFit
from gbtrees.estimators.regressor import regression_score
from gbtrees.estimators.scoring import apply_scorer
from gbtrees.estimators.wrappers import bound_to, final_step, predict_all, transforms_target
from gbtrees.features.constraints import Constraints
from gbtrees.ops.arrays import Array
from gbtrees.tasks.problems import RawTarget
from gbtrees.training.dataset import Dataset
from gbtrees.training.folds import Splitter
from gbtrees.training.settings import draw_seed
from gbtrees.training.sliced_dataset import SlicedDataset


@config_context(enable_metadata_routing=False)  # the arguments reach the last step unrequested
def cross_fit(
    model: Any,
    X: Any,
    y: Any,
    *,
    cv: Any = 5,
    groups: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    scoring: Any = None,
    trial: Any = None,
) -> CrossFit:
    """Fit a clone of `model` on each fold, and keep the models and out-of-fold predictions.

    A model stops early on its own hold-out, never on the fold that it is scored on.

    Parameters
    ----------
    model : a gbtrees estimator, alone or in a Pipeline or a TransformedTargetRegressor
    X, y, sample_weight, offset : as for `fit`
    cv : int, scikit-learn splitter, or iterable of (train, test) row numbers, default=5
        An integer gives folds that are shuffled by the model's `random_state`, stratified by class
        or by event, and keep `groups`, or else the copies of a row, together. If the model has a
        `time_column` and there are no `groups`, each fold is tested on later rows instead.
    groups : array-like of shape (n_rows,), optional
        Given to the splitter and to each `fit`. A ranker's `group_column` serves too.
    scoring : str or callable, optional
        A scikit-learn scorer. The default is the model's `score`.
    trial : optuna.Trial, optional
        As for `fit`. It follows the first fold, so a poor trial ends within that one.

    Returns
    -------
    A `CrossFit`.

    Examples
    --------
    >>> import gbtrees
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> result = gbtrees.cross_fit(gbtrees.GBTreesRegressor(n_estimators=30), X, y, cv=3)
    >>> result.oof_predictions.shape, len(result.models)
    ((442,), 3)
    """
    estimator = final_step(model)[1]
    if not (scoring is None or isinstance(scoring, str) or callable(scoring)):
        raise ValueError(f"scoring must be one scorer or its name; found {scoring!r}.")
    if is_source(X):
        raise TypeError("cross_fit needs its rows in memory. Collect X into a frame first.")
    RowArguments(X, y, sample_weight, groups, offset).require_same_order()
    scorer, rows = check_scoring(model, scoring), _read(model, X, y, groups, sample_weight, offset)
    has_kinds, together = rows.kinds is not None, rows.groups
    if together is None and (cv is None or isinstance(cv, Integral)):
        n_folds, data = 5 if cv is None else int(cv), _as_dataset(model, rows)
        if data is not None and n_folds > 1 and (folds := _forward_folds(model, data, n_folds)):
            cv = folds
        elif data is not None:
            together = Splitter(data).copies_for_folds(n_folds)
    splitter = _splitter(cv, has_kinds, together is not None, estimator.random_state)
    models: list[Any] = []
    scores = []
    totals: Any = None
    counts = np.zeros(len(rows.y))
    for train, test in splitter.split(rows.X, rows.kinds if has_kinds else rows.y, together):
        models.append(_fit(model, rows.take(train), None if models else trial))
        held = rows.take(test)
        bound = bound_to(models[-1], held.offset, held.groups)
        predictions = predict_all(bound, held.X, rows.classes)
        weights = {} if held.sample_weight is None else {"sample_weight": held.sample_weight}
        if scoring == "neg_log_loss" and has_kinds and rows.classes is not None:
            # Its scorer needs every class in each fold.
            labels = range(len(rows.classes))
            scores.append(-log_loss(held.kinds, predictions, labels=labels, **weights))
        elif scoring is None and transforms_target(model):  # whose own `score` is always R²
            task = model_of(final_step(bound)[1]).task
            scores.append(regression_score(task, held.y, predictions, held.sample_weight))
        else:
            scores.append(apply_scorer(scorer, bound, held.X, held.y, weights))
        totals = np.zeros((len(counts), *predictions.shape[1:])) if totals is None else totals
        totals[test] += predictions
        counts[test] += 1
    if not models:
        raise ValueError("cv gave no folds.")
    oof = (totals.T / np.where(counts, counts, np.nan)).T.copy()
    n_trees = np.array([final_step(fitted)[1].n_trees_ for fitted in models])
    return CrossFit(oof, np.array(scores), n_trees, models, rows.classes)


class _FoldRows(NamedTuple):
    X: Any
    classes: Array | None
    y: Array
    kinds: Array | None  # to stratify by: a class's code, or whether an event was seen
    groups: Array | None
    sample_weight: Array | None
    offset: Array | None

    def take(self, rows: Array) -> "_FoldRows":
        per_row: list[Any] = [None if values is None else values[rows] for values in self[2:]]
        return _FoldRows(_safe_indexing(self.X, rows), self.classes, *per_row)


def _read(model: Any, X: Any, y: Any, groups: Any, sample_weight: Any, offset: Any) -> _FoldRows:
    estimator, X = final_step(model)[1], X.tocsr() if sparse.issparse(X) else X
    n_rows = X.shape[0] if hasattr(X, "shape") else len(X)
    column = getattr(estimator, "group_column", None)
    # A pipeline may move its columns, but it seldom renames them.
    if groups is None and (isinstance(column, str) or (column is not None and model is estimator)):
        groups = split_column(X, column, "group_column")[1]
    if groups is None and hasattr(estimator, "group_column"):
        raise ValueError("A ranker's folds keep queries whole. Pass groups, an id for each row.")
    offset = np.full(n_rows, offset) if isinstance(offset, Real) else offset
    return _FoldRows(
        X,
        *_read_target(estimator, y, n_rows, transforms_target(model)),
        read_groups(groups, n_rows),
        read_weights(sample_weight, n_rows),
        None if offset is None else read_columns(offset, n_rows, "offset", allows_gaps=False),
    )


def _read_target(
    estimator: GBTrees, y: Any, n_rows: int, is_transformed: bool
) -> tuple[Any, Array, Any]:
    """Return the classes, `y` as an array that `fit` and scorers take, and what to stratify by."""
    if is_classifier(estimator) and not has_columns(y):
        classes, codes = learn_labels(y, n_rows)
        return classes, classes[codes], codes
    settings = settings_of(estimator)
    target, parts = settings.problem.read_target(settings.values, RawTarget.of(y, n_rows))
    values = parts.join(np.asarray)
    if not is_transformed:
        target.loss.check(values, "y")  # while an error can still name the row
    y = target.as_given(values)
    return target.classes, y, y["event"] if y.dtype.names else None


def _as_dataset(model: Any, rows: _FoldRows) -> SlicedDataset | None:
    declared = model.categorical_features if isinstance(model, GBTrees) else "auto"
    try:
        with warnings.catch_warnings(action="ignore"):  # each fit gives them
            table = learn_table(rows.X, declared, text_features=None)
    except (TypeError, ValueError):  # only a pipeline's earlier steps can read this X
        return None
    y = structured_to_unstructured(rows.y, np.float64) if rows.y.dtype.names else rows.y
    return SlicedDataset.of(
        Dataset(table, y if rows.classes is None or rows.kinds is None else rows.kinds)
    )


def _forward_folds(model: Any, data: SlicedDataset, n_folds: int) -> list[tuple[Array, Array]]:
    estimator = final_step(model)[1]
    asked = estimator.time_column
    if estimator is not model and asked != "auto" and asked not in data.schema.names:
        return []  # a pipeline's earlier steps make or move that column
    column = settings_of(estimator).time_column(data, Constraints())
    return [] if column is None else Splitter(data).forward_folds(column, n_folds)


def _fit(model: Any, rows: _FoldRows, trial: Any) -> Any:
    prefix = final_step(model)[0]
    per_row = {name: getattr(rows, name) for name in ("groups", "sample_weight", "offset")} | {
        "trial": trial
    }
    given = {prefix + name: values for name, values in per_row.items() if values is not None}
    return clone(model).fit(rows.X, rows.y, **given)


def _splitter(cv: Any, has_kinds: bool, has_groups: bool, random_state: Any) -> Any:
    if cv is not None and not isinstance(cv, Integral):
        return model_selection.check_cv(cv)
    name = "Stratified" * has_kinds + "Group" * has_groups + "KFold"
    n_splits = 5 if cv is None else cv
    return getattr(model_selection, name)(
        n_splits, shuffle=True, random_state=draw_seed(random_state)
    )
