"""Reading rows for cross-validation, cutting them into folds, and fitting and scoring one."""

import warnings
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.lib.recfunctions import structured_to_unstructured
from scipy import sparse
from sklearn import model_selection
from sklearn.base import clone, is_classifier
from sklearn.metrics import check_scoring, log_loss
from sklearn.utils import _safe_indexing

from gbtrees.data.accepts import check, one_of
from gbtrees.data.disk.sources import is_source
from gbtrees.data.inputs import targets
from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.data.inputs.containers import split_column
from gbtrees.data.inputs.reading import learn_table
from gbtrees.estimators.base import GBTrees, model_of
from gbtrees.estimators.parameters import config_of
from gbtrees.estimators.regressor import GBTreesRegressor
from gbtrees.estimators.scoring import apply_scorer
from gbtrees.estimators.tuning import (
    bound_to,
    final_step,
    prefix_of,
    transforms_target,
)
from gbtrees.features.constraints import Constraints
from gbtrees.ops.arrays import Array
from gbtrees.tasks.kappa import KAPPA, kappa
from gbtrees.tasks.metrics import compare, default_score, main_key, metrics_for
from gbtrees.tasks.targets import RawTarget, rank_classes
from gbtrees.training.config import draw_seed
from gbtrees.training.dataset import Dataset, Part
from gbtrees.training.duplicates import are_many, find_originals
from gbtrees.training.forecasting.time_order import forward_folds
from gbtrees.training.recipe import time_column_of

LOSS = "loss"  # the scoring that is minus a model's own loss

_N_FOLDS = 5


class FoldRows(NamedTuple):
    """The user's arguments, in forms that can be indexed and then given to `fit`."""

    X: Any
    classes: Array | None
    order: list[Any] | None  # the levels of `y`, if it is an ordered category
    y: Array
    strata: Array | None  # a class's code, or whether an event was seen
    groups: Array | None
    sample_weight: Array | None
    offset: Array | None

    def take(self, rows: Array) -> "FoldRows":
        per_row: list[Any] = [None if values is None else values[rows] for values in self[3:]]
        return FoldRows(_safe_indexing(self.X, rows), self.classes, self.order, *per_row)


def read_rows(model: Any, given: RowArguments) -> FoldRows:
    estimator = final_step(model)
    if is_source(given.X):
        raise TypeError(
            "cross_fit needs its rows in memory, as select_features does. Collect X first."
        )
    given.require_same_order()
    X = given.X.tocsr() if sparse.issparse(given.X) else given.X
    n_rows = X.shape[0] if hasattr(X, "shape") else len(X)
    groups = given.groups
    column = getattr(estimator, "group_column", None)
    # A pipeline may move its columns, but it seldom renames them.
    if groups is None and (isinstance(column, str) or (column is not None and model is estimator)):
        groups = split_column(X, column, "group_column")[1]
    if groups is None and config_of(estimator).reader.needs_groups:
        raise ValueError("A ranker's folds keep queries whole. Pass groups, an id for each row.")
    classes, y, strata = _read_target(model, given.y, n_rows)
    groups = targets.read_groups(groups, n_rows)
    weights = targets.read_weights(given.sample_weight, n_rows)
    offset = np.full(n_rows, given.offset) if isinstance(given.offset, Real) else given.offset
    if offset is not None:
        offset = targets.read_columns(offset, n_rows, "offset", allows_gaps=False)
    order = None if classes is None or strata is None else targets.declared_order(given.y, n_rows)
    return FoldRows(X, classes, order, y, strata, groups, weights, offset)


def _read_target(model: Any, y: Any, n_rows: int) -> tuple[Any, Array, Any]:
    """Return the classes, `y` as an array that `fit` and scorers take, and what to stratify by."""
    if is_classifier(final_step(model)) and not targets.has_columns(y):
        classes, codes = targets.learn_labels(y, n_rows)
        return classes, classes[codes], codes
    config = config_of(final_step(model))
    target, parts = config.problem.read_target(config.arguments, RawTarget.of(y, n_rows))
    values = parts.join(np.asarray)
    if not transforms_target(model):
        target.loss.check(values, "y")  # while an error can still name the row
    y = target.as_given(values)
    return target.classes, y, y["event"] if y.dtype.names else None


def split_rows(model: Any, rows: FoldRows, cv: Any) -> Any:
    """Return the training and test rows of each fold."""
    y = rows.y if rows.strata is None else rows.strata
    if isinstance(cv, str):
        check("cv", cv, one_of("forward"))
        return _forward_folds(model, rows)
    if cv is not None and not isinstance(cv, Integral):
        return model_selection.check_cv(cv).split(rows.X, y, rows.groups)
    n_folds = _N_FOLDS if cv is None else int(cv)
    config = config_of(final_step(model))
    groups = rows.groups
    if groups is None and (data := _as_dataset(model, rows)) is not None:
        originals = find_originals(data, config.tuning)
        if originals is not None and are_many(data, originals, config.tuning):
            groups = originals if len(set(originals)) >= n_folds else None
    splitter = model_selection.KFold if groups is None else model_selection.GroupKFold
    if rows.strata is not None:
        splitter = model_selection.StratifiedKFold
        if groups is not None:
            splitter = model_selection.StratifiedGroupKFold
    seed = draw_seed(config.random_state)
    return splitter(n_folds, shuffle=True, random_state=seed).split(rows.X, y, groups)


def _as_dataset(model: Any, rows: FoldRows) -> Dataset | None:
    declared = model.categorical_features if isinstance(model, GBTrees) else "auto"
    try:
        with warnings.catch_warnings(action="ignore"):  # each fit gives them
            table = learn_table(rows.X, declared, text_features=None)
    except (TypeError, ValueError):  # only a pipeline's earlier steps can read this X
        return None
    y = structured_to_unstructured(rows.y, np.float64) if rows.y.dtype.names else rows.y
    if rows.classes is not None and rows.strata is not None:
        y = rows.strata
    return Dataset.of(Part(table, y))


def _forward_folds(model: Any, rows: FoldRows) -> list[tuple[Array, Array]]:
    data = _as_dataset(model, rows)
    config = config_of(final_step(model))
    column = None if data is None else time_column_of(data, config, Constraints())
    if data is None or column is None:
        raise ValueError(
            'cv="forward" needs a column of X that orders the rows, and none was found. Name it '
            "with time_column, or pass a splitter such as TimeSeriesSplit."
        )
    return forward_folds(data, column, _N_FOLDS)


def fit_fold(model: Any, rows: FoldRows, trial: Any) -> Any:
    arguments = {name: getattr(rows, name) for name in ("groups", "sample_weight", "offset")}
    arguments["trial"] = trial
    prefix = prefix_of(model)
    given = {prefix + name: value for name, value in arguments.items() if value is not None}
    y: Any = rows.y
    if rows.order is not None and rows.classes is not None:
        in_order = rows.classes[rank_classes(rows.classes, rows.order).argsort()]
        y = pd.Categorical(y, in_order, ordered=True)
    return clone(model).fit(rows.X, y, **given)


def predict_all(model: Any, X: Any, classes: Array | None) -> Array:
    """Predictions, or a probability for each of `classes`: 0 for one that the model lacks."""
    if classes is None:
        return model.predict(X)
    known = model.predict_proba(X)
    probabilities = np.zeros((len(known), len(classes)))
    probabilities[:, classes.searchsorted(model.classes_)] = known
    return probabilities


def read_scoring(model: Any, scoring: Any) -> Any:
    """Return one scorer or its name as it was given, after checking it."""
    if not (scoring is None or isinstance(scoring, str) or callable(scoring)):
        raise ValueError(f"scoring must be a scorer or its name; found {scoring!r}.")
    if scoring not in (LOSS, KAPPA):
        check_scoring(model, scoring)
    elif scoring == KAPPA and not is_classifier(model):
        raise ValueError('scoring="kappa" is for a GBTreesClassifier, of ordered classes.')
    return scoring


def score_fold(fitted: Any, held: FoldRows, predictions: Array, scoring: Any) -> float:
    """Return a score, where higher is better. `predictions` are those of `predict_all`."""
    bound = bound_to(fitted, offset=held.offset, groups=held.groups)
    task = model_of(final_step(fitted)).task
    weights = {} if held.sample_weight is None else {"sample_weight": held.sample_weight}
    if held.strata is not None and held.classes is not None:
        if scoring in (LOSS, "neg_log_loss"):  # whose scorer needs every class in each fold
            labels = range(len(held.classes))
            return -float(log_loss(held.strata, predictions, labels=labels, **weights))
        if scoring == KAPPA:
            ranks = rank_classes(held.classes, held.order)
            codes = held.classes.searchsorted(bound.predict(held.X))
            return kappa(ranks[held.strata], ranks[codes], held.sample_weight)
    if scoring == LOSS:
        cutoff = getattr(final_step(fitted), "ndcg_at", None)
        rows = compare(task, held.y, predictions, held.sample_weight, held.groups, cutoff)
        if task.output.parameter_names and isinstance(bound, GBTreesRegressor):
            rows = rows.with_distribution(bound.predict_distribution(held.X))
        metric = metrics_for(rows)[main_key(rows)]
        value = metric.prepare(rows)(rows.weights)
        return value - 1 if metric.is_gain else -value
    if scoring is None and transforms_target(fitted):  # whose own `score` is always R²
        return default_score(compare(task, held.y, predictions, held.sample_weight))
    return apply_scorer(check_scoring(fitted, scoring), bound, held.X, held.y, weights)
