"""Cross-validation that keeps its models; those models as one; and their file."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.lib.recfunctions import structured_to_unstructured
from scipy import sparse
from sklearn import config_context, model_selection
from sklearn.base import clone, is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyRegressor
from sklearn.metrics import check_scoring, log_loss
from sklearn.utils import _safe_indexing
from sklearn.utils.metaestimators import available_if

from gbtrees.data.accepts import check, one_of
from gbtrees.data.disk.sources import is_source
from gbtrees.data.inputs import targets
from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.data.inputs.containers import split_column
from gbtrees.data.inputs.reading import learn_table
from gbtrees.data.stored import labels_from_dict, labels_to_dict, take
from gbtrees.estimators.base import GBTrees, config_of, file_of, model_of
from gbtrees.estimators.explaining import Importance, Units
from gbtrees.estimators.horizons import (
    horizons_from_data,
    horizons_to_data,
    later_rows,
    score_by_horizon,
)
from gbtrees.estimators.scoring import apply_scorer
from gbtrees.estimators.tuning import (
    as_final_step_sees,
    bound_to,
    final_step,
    prefix_of,
    transforms_target,
)
from gbtrees.explain.shap.values import ShapValues
from gbtrees.features.constraints import Constraints
from gbtrees.model.file import container
from gbtrees.model.file.format import CROSS_FIT
from gbtrees.model.file.places import PathOrFile, write_to
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.modules import public
from gbtrees.tasks.metrics import compare, default_score
from gbtrees.tasks.targets import RawTarget
from gbtrees.training.config import draw_seed
from gbtrees.training.dataset import Dataset, Part
from gbtrees.training.duplicates import are_many, find_originals
from gbtrees.training.forecasting.time_order import forward_folds
from gbtrees.training.recipe import time_column_of

_N_FOLDS = 5
# A file holds no code, so it can only name a target's transformation.
_FUNCTION_NAMES = "log exp log1p expm1 log2 exp2 sqrt square arcsinh sinh reciprocal"
_FUNCTIONS = {name: getattr(np, name) for name in _FUNCTION_NAMES.split()}


@public
@dataclass(frozen=True, eq=False, repr=False)
class CrossFit:
    """What `gbtrees.cross_fit` returns. It predicts with the mean of the folds' models.

    Attributes
    ----------
    oof_predictions : array shaped like `predict`'s, or for a classifier like `predict_proba`'s
        Each row's prediction by the model that did not train on it: the mean if there are
        several, and NaN if there is none.
    scores : array of shape (n_folds,)
        Higher is better, as everywhere in scikit-learn.
    n_trees : array of shape (n_folds,)
    models : list of the fitted models
    classes : array of the labels, or None unless the model is a classifier
    by_horizon : DataFrame or None
        If some rows were later than all that their fold trained on: their metrics, by how much.
    """

    oof_predictions: Array
    scores: Array
    n_trees: Array
    models: list[Any]
    classes: Array | None
    by_horizon: pd.DataFrame | None = None

    def predict(self, X: Any, *, offset: Any = None) -> Array:
        """Return the mean prediction, or the labels that the mean probabilities favour.

        Parameters
        ----------
        X, offset : as for an estimator's `predict`
        """
        mean = self._mean(X, offset)
        if self.classes is None:
            return mean
        if model_of(final_step(self.models[0])).task.is_multilabel:
            return (mean > 0.5).astype(np.int64)
        return self.classes[mean.argmax(axis=1)]

    @available_if(lambda self: self.classes is not None)
    def predict_proba(self, X: Any, *, offset: Any = None) -> Array:
        """Return the mean probability of each of `classes`.

        Parameters
        ----------
        X, offset : as for an estimator's `predict`
        """
        return self._mean(X, offset)

    def importances(self, kind: Importance = "gain", X: Any = None) -> pd.Series:
        """Return the mean of the models' importances, by the columns that reach the estimator.

        Parameters
        ----------
        kind, X : as for an estimator's `importances`
        """
        folds = [final_step(m).importances(kind, as_final_step_sees(m, X)) for m in self.models]
        means = pd.concat(folds, axis=1).fillna(0).mean(axis=1).rename(kind)
        return means.sort_values(ascending=False, kind="stable")

    @property
    def feature_importances_(self) -> Array:
        """The mean of the models' shares of the gain, in the order of the first one's columns."""
        names = model_of(final_step(self.models[0])).schema.names
        return np.asarray(self.importances()[list(names)].to_numpy())

    def shap_values(
        self, X: Any, *, background: Any = None, output: Units = "raw", offset: Any = None
    ) -> ShapValues:
        """Return the mean of the models' SHAP values, which add up to their mean prediction.

        Under a TransformedTargetRegressor, they are in the units of the transformed target.

        Parameters
        ----------
        X, background, output, offset : as for an estimator's `shap_values`
        """
        folds = [
            final_step(model).shap_values(
                as_final_step_sees(model, X),
                background=as_final_step_sees(model, background),
                output=output,
                offset=offset,
            )
            for model in self.models
        ]
        names = [(fold.feature_names, fold.output_names) for fold in folds]
        if any(fold_names != names[0] for fold_names in names):
            raise ValueError(
                "The folds' models have different columns or classes, so their SHAP values have no "
                "mean. Explain each of `models`."
            )
        values = np.mean([fold.values for fold in folds], axis=0)
        bases = np.mean([fold.base_values for fold in folds], axis=0)
        return replace(folds[0], values=values, base_values=bases)

    def save(self, path: PathOrFile) -> None:
        """Write the models, scores and out-of-fold predictions to one file, for `gbtrees.load`.

        The file holds no code. So a Pipeline is refused, and a TransformedTargetRegressor unless
        its functions are NumPy's own, such as ``log1p`` and ``expm1``.

        Parameters
        ----------
        path : str, path or binary file
            A file at a path is replaced in one step.
        """
        functions = _function_names(self.models[0])
        files = [file_of(final_step(model)) for model in self.models]
        header = {
            "estimator": CROSS_FIT,
            "sizes": list(map(len, files)),
            "functions": functions,
            "classes": None if self.classes is None else labels_to_dict(self.classes),
            "by_horizon": None if self.by_horizon is None else horizons_to_data(self.by_horizon),
        }
        arrays = {"oof_predictions": self.oof_predictions, "scores": self.scores.astype(np.float64)}
        for i, file in enumerate(files):
            arrays[f"models/{i}"] = np.frombuffer(file + bytes(-len(file) % 4), "<i4")
        write_to(path, container.pack(header, arrays))

    def _mean(self, X: Any, offset: Any) -> Array:
        models = [bound_to(model, offset=offset) for model in self.models]
        return np.mean([_predict_all(model, X, self.classes) for model in models], axis=0)

    def __repr__(self) -> str:
        score = f"{self.scores.mean():.5g} ± {self.scores.std():.2g}"
        return f"<CrossFit of {len(self.models)} folds, score {score}>"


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
    cv : int, "forward", scikit-learn splitter, or iterable of (train, test) row numbers, default=5
        An integer gives folds that are shuffled by the model's `random_state`, stratified by class
        or by event, and keep `groups`, or else the copies of a row, together. "forward" gives 5
        folds that are each tested on a later stretch of the model's `time_column`.
    groups : array-like of shape (n_rows,), optional
        Given to the splitter and to each `fit`. The model's `group_column` serves too.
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
    final_step(model)  # which refuses any other model
    if not (scoring is None or isinstance(scoring, str) or callable(scoring)):
        raise ValueError(f"scoring must be one scorer or its name; found {scoring!r}.")
    if is_source(X):
        raise TypeError("cross_fit needs its rows in memory. Collect X into a frame first.")
    given = RowArguments(X, y, sample_weight, groups, offset)
    given.require_same_order()
    scorer = check_scoring(model, scoring)
    rows = _read_rows(model, given)
    models: list[Any] = []
    scores = []
    totals: Any = None
    counts = np.zeros(len(rows.y))
    forecasts = []
    for train, test in _split(model, rows, cv):
        models.append(_fit_fold(model, rows.take(train), None if models else trial))
        held = rows.take(test)
        bound = bound_to(models[-1], offset=held.offset, groups=held.groups)
        predictions = _predict_all(bound, held.X, rows.classes)
        weights = {} if held.sample_weight is None else {"sample_weight": held.sample_weight}
        if scoring == "neg_log_loss" and rows.strata is not None and rows.classes is not None:
            # Its scorer needs every class in each fold.
            labels = range(len(rows.classes))
            scores.append(-log_loss(held.strata, predictions, labels=labels, **weights))
        elif scoring is None and transforms_target(model):  # whose own `score` is always R²
            task = model_of(final_step(bound)).task
            scores.append(default_score(compare(task, held.y, predictions, held.sample_weight)))
        else:
            scores.append(apply_scorer(scorer, bound, held.X, held.y, weights))
        held_arguments = RowArguments(held.X, held.y, held.sample_weight, held.groups)
        forecasts.append(later_rows(models[-1], held_arguments, predictions))
        if totals is None:
            totals = np.zeros((len(counts), *predictions.shape[1:]))
        totals[test] += predictions
        counts[test] += 1
    if not models:
        raise ValueError("cv gave no folds.")
    oof = (totals.T / np.where(counts, counts, np.nan)).T.copy()
    n_trees = np.array([final_step(fitted).n_trees_ for fitted in models])
    by_horizon = score_by_horizon([rows for rows in forecasts if rows is not None])
    return CrossFit(oof, np.array(scores), n_trees, models, rows.classes, by_horizon)


class _FoldRows(NamedTuple):
    """The arguments of `cross_fit`, in forms that can be indexed and then given to `fit`."""

    X: Any
    classes: Array | None
    y: Array
    strata: Array | None  # a class's code, or whether an event was seen
    groups: Array | None
    sample_weight: Array | None
    offset: Array | None

    def take(self, rows: Array) -> "_FoldRows":
        per_row: list[Any] = [None if values is None else values[rows] for values in self[2:]]
        return _FoldRows(_safe_indexing(self.X, rows), self.classes, *per_row)


def _read_rows(model: Any, given: RowArguments) -> _FoldRows:
    estimator = final_step(model)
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
    return _FoldRows(X, classes, y, strata, groups, weights, offset)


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


def _split(model: Any, rows: _FoldRows, cv: Any) -> Any:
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


def _as_dataset(model: Any, rows: _FoldRows) -> Dataset | None:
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


def _forward_folds(model: Any, rows: _FoldRows) -> list[tuple[Array, Array]]:
    data = _as_dataset(model, rows)
    config = config_of(final_step(model))
    column = None if data is None else time_column_of(data, config, Constraints())
    if data is None or column is None:
        raise ValueError(
            'cv="forward" needs a column of X that orders the rows, and none was found. Name it '
            "with time_column, or pass a splitter such as TimeSeriesSplit."
        )
    return forward_folds(data, column, _N_FOLDS)


def _fit_fold(model: Any, rows: _FoldRows, trial: Any) -> Any:
    arguments = {name: getattr(rows, name) for name in ("groups", "sample_weight", "offset")}
    arguments["trial"] = trial
    prefix = prefix_of(model)
    given = {prefix + name: value for name, value in arguments.items() if value is not None}
    return clone(model).fit(rows.X, rows.y, **given)


def _predict_all(model: Any, X: Any, classes: Array | None) -> Array:
    """Predictions, or a probability for each of `classes`: 0 for one that the model lacks."""
    if classes is None:
        return model.predict(X)
    known = model.predict_proba(X)
    probabilities = np.zeros((len(known), len(classes)))
    probabilities[:, classes.searchsorted(model.classes_)] = known
    return probabilities


def _function_names(model: Any) -> list[str] | None:
    if isinstance(model, GBTrees):
        return None
    if isinstance(model, TransformedTargetRegressor) and isinstance(model.regressor_, GBTrees):
        functions = [model.func, model.inverse_func]
        if all(function in _FUNCTIONS.values() for function in functions):
            return [function.__name__ for function in functions]
    raise TypeError(
        f"A model file holds no code, so it cannot hold this {type(model).__name__}. Use pickle or "
        f"joblib, or as a target's func and inverse_func two of NumPy's {', '.join(_FUNCTIONS)}."
    )


def read_cross_fit(
    header: Mapping[str, Any], arrays: Mapping[str, Array], read: Callable[[bytes], GBTrees]
) -> CrossFit:
    """Return what `CrossFit.save` wrote. `read` opens the file of one estimator."""
    models: list[Any] = []
    for i, size in enumerate(header["sizes"]):
        file = arrays[f"models/{i}"].astype("<i4").tobytes()[:size]
        models.append(read(file))
    if len(set(map(type, models))) != 1:
        raise ValueError("its models are not of one kind")
    scores = take(arrays, "scores", "float64", (len(models),), allows_nan=True)
    n_trees = np.array([model.n_trees_ for model in models])
    if header["functions"]:
        models = [_transformed(model, *header["functions"]) for model in models]
    classes = None if header["classes"] is None else labels_from_dict(header["classes"])
    by_horizon = horizons_from_data(header.get("by_horizon"))
    return CrossFit(arrays["oof_predictions"], scores, n_trees, models, classes, by_horizon)


def _transformed(estimator: GBTrees, function: str, inverse: str) -> TransformedTargetRegressor:
    """Return a fitted wrapper. Its own `fit` learns nothing but the shape of the target."""
    wrapper = TransformedTargetRegressor(
        DummyRegressor(), func=_FUNCTIONS[function], inverse_func=_FUNCTIONS[inverse]
    )
    width = model_of(estimator).task.n_predictions
    wrapper.fit([[0], [0]], np.ones((2, width)).squeeze())
    wrapper.regressor = clone(estimator)
    wrapper.regressor_ = estimator
    return wrapper
