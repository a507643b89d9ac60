"""Cross-validation that keeps its models; those models as one; and their file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyRegressor
from sklearn.utils.metaestimators import available_if

from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.data.stored import labels_from_dict, labels_to_dict, take
from gbtrees.estimators.base import GBTrees, file_of, model_of
from gbtrees.estimators.explaining import Importance, Units
from gbtrees.estimators.folds import (
    fit_fold,
    predict_all,
    read_rows,
    read_scoring,
    score_fold,
    split_rows,
)
from gbtrees.estimators.horizons import (
    horizons_from_data,
    horizons_to_data,
    later_rows,
    score_by_horizon,
)
from gbtrees.estimators.tuning import (
    as_final_step_sees,
    bound_to,
    final_step,
)
from gbtrees.explain.shap.values import ShapValues
from gbtrees.model.file import container
from gbtrees.model.file.format import CROSS_FIT
from gbtrees.model.file.places import PathOrFile, write_to
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.modules import public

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
    scores : array of shape (n_folds,), or for several scorers a DataFrame with a column for each
        Higher is better, as everywhere in scikit-learn.
    n_trees : array of shape (n_folds,)
    models : list of the fitted models
    classes : array of the labels, or None unless the model is a classifier
    by_horizon : DataFrame or None
        If some rows were later than all that their fold trained on: their metrics, by how much.
    """

    oof_predictions: Array
    scores: Any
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
        tasks = [model_of(final_step(model)).task for model in self.models]
        fitted = [task.cut_points for task in tasks if task.cut_points is not None]
        if whole := [one for one in fitted if len(one.ranks) == len(self.classes)]:
            cuts = np.mean([one.cuts for one in whole], axis=0)
            return self.classes[whole[0]._replace(cuts=tuple(cuts)).choose(mean)]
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
            "scorers": list(getattr(self.scores, "columns", ())),
        }
        arrays = {"oof_predictions": self.oof_predictions}
        arrays["scores"] = np.ascontiguousarray(self.scores, np.float64)
        for i, file in enumerate(files):
            arrays[f"models/{i}"] = np.frombuffer(file + bytes(-len(file) % 4), "<i4")
        write_to(path, container.pack(header, arrays))

    def _mean(self, X: Any, offset: Any) -> Array:
        models = [bound_to(model, offset=offset) for model in self.models]
        return np.mean([predict_all(model, X, self.classes) for model in models], axis=0)

    def __repr__(self) -> str:
        by_name = self.scores if self.scores.ndim > 1 else {"score": self.scores}
        texts = [f"{name} {x.mean():.5g} ± {x.std(ddof=0):.2g}" for name, x in by_name.items()]
        return f"<CrossFit of {len(self.models)} folds, {', '.join(texts)}>"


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
    scoring : str, callable, list of str or dict, optional
        One or several scikit-learn scorers, "kappa", or "loss" for minus the model's own. The
        default is the model's `score`.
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
    scorers = _name_scorers(model, scoring)
    rows = read_rows(model, RowArguments(X, y, sample_weight, groups, offset))
    models: list[Any] = []
    scores = []
    totals: Any = None
    counts = np.zeros(len(rows.y))
    forecasts = []
    for train, test in split_rows(model, rows, cv):
        models.append(fit_fold(model, rows.take(train), None if models else trial))
        held = rows.take(test)
        bound = bound_to(models[-1], offset=held.offset, groups=held.groups)
        predictions = predict_all(bound, held.X, rows.classes)
        scores.append([score_fold(models[-1], held, predictions, one) for one in scorers.values()])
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
    table = np.array(scores)[:, 0] if None in scorers else pd.DataFrame(scores, columns=[*scorers])
    return CrossFit(oof, table, n_trees, models, rows.classes, by_horizon)


def _name_scorers(model: Any, scoring: Any) -> dict[str | None, Any]:
    """Return the scorers by their names. One that was given alone has the name None."""
    if not isinstance(scoring, list | tuple | Mapping):
        return {None: read_scoring(model, scoring)}
    if not (scoring and all(isinstance(name, str) for name in scoring)):
        raise ValueError(
            f"scoring must list scorers' names, or be a dict of scorers by name; found {scoring!r}."
        )
    named = scoring if isinstance(scoring, Mapping) else {name: name for name in scoring}
    return {name: read_scoring(model, scorer) for name, scorer in named.items()}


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
    names = list(map(str, header.get("scorers", ())))
    shape = (len(models), len(names)) if names else (len(models),)
    scores: Any = take(arrays, "scores", "float64", shape, allows_nan=True)
    scores = pd.DataFrame(scores, columns=names) if names else scores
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
