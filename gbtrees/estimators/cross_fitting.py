"""Cross-validation that keeps its models."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import model_selection
from sklearn.base import clone, is_classifier
from sklearn.metrics import check_scoring, log_loss
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils.metaestimators import available_if

from gbtrees.data.targets import learn_labels, read_groups, read_numbers, read_weights
from gbtrees.estimators.base import GBTrees
from gbtrees.estimators.parameters import draw_seed
from gbtrees.ops.buckets import Array


@dataclass(frozen=True, eq=False, repr=False)
class CrossFit:
    """What `gbtrees.cross_fit` returns. It predicts with the mean of the folds' models.

    Attributes
    ----------
    oof_predictions : array of shape (n_rows,), or (n_rows, n_classes) of probabilities
        Each row's prediction by the model that did not train on it: the mean if there are
        several, and NaN if there is none.
    scores : array of shape (n_folds,)
        Higher is better, as everywhere in scikit-learn.
    n_trees : array of shape (n_folds,)
    models : list of the fitted models
    classes : array of the labels, or None for a regressor
    """

    oof_predictions: Array
    scores: Array
    n_trees: Array
    models: list[Any]
    classes: Array | None

    def predict(self, X: Any) -> Array:
        """The mean prediction, or the label with the highest mean probability."""
        mean = self._mean(X)
        return mean if self.classes is None else self.classes[mean.argmax(axis=1)]

    @available_if(lambda self: self.classes is not None)
    def predict_proba(self, X: Any) -> Array:
        """The mean probability of each of `classes`."""
        return self._mean(X)

    def _mean(self, X: Any) -> Array:
        return np.mean([_predict(model, X, self.classes) for model in self.models], axis=0)

    def __repr__(self) -> str:
        score = f"{self.scores.mean():.5g} ± {self.scores.std():.2g}"
        return f"<CrossFit of {len(self.models)} folds, score {score}>"


def cross_fit(
    model: Any,
    X: Any,
    y: Any,
    *,
    cv: Any = 5,
    groups: Any = None,
    sample_weight: Any = None,
    scoring: Any = None,
) -> CrossFit:
    """Fit a clone of `model` on each fold, and keep the models and out-of-fold predictions.

    A model stops early on its own hold-out, never on the fold that it is scored on.

    Parameters
    ----------
    model : a gbtrees estimator, or a Pipeline that ends in one
    X, y, sample_weight : as for `fit`
    cv : int, scikit-learn splitter, or iterable of (train, test) row numbers, default=5
        An integer gives folds that are shuffled by the model's `random_state`, stratified for a
        classifier, and keep `groups` whole.
    groups : array-like of shape (n_rows,), optional
        Given to the splitter and to each `fit`.
    scoring : str or callable, optional
        A scikit-learn scorer. The default is the model's `score`: accuracy or R².
    """
    prefix, estimator = final_step(model)
    X = X.tocsr() if sparse.issparse(X) else X
    n_rows = X.shape[0] if hasattr(X, "shape") else len(X)
    classes, codes = (
        learn_labels(y, n_rows) if is_classifier(model) else (None, read_numbers(y, n_rows))
    )
    y = codes if classes is None else classes[codes]
    given = {
        "sample_weight": read_weights(sample_weight, n_rows),
        "groups": read_groups(groups, n_rows),
    }
    per_row = {name: values for name, values in given.items() if values is not None}
    splitter = _splitter(cv, classes is not None, groups is not None, estimator.random_state)
    if not (scoring is None or isinstance(scoring, str) or callable(scoring)):
        raise ValueError(f"scoring must be one scorer or its name; found {scoring!r}.")
    scorer = check_scoring(model, scoring)

    totals, counts = (
        np.zeros((n_rows, 1 if classes is None else len(classes))),
        np.zeros((n_rows, 1)),
    )
    models, scores = [], []
    for train, test in splitter.split(X, codes, groups):
        arguments = {prefix + name: values[train] for name, values in per_row.items()}
        models.append(clone(model).fit(_safe_indexing(X, train), y[train], **arguments))
        X_test = _safe_indexing(X, test)
        weights = {} if sample_weight is None else {"sample_weight": per_row["sample_weight"][test]}
        predictions = _predict(models[-1], X_test, classes)
        if (
            scoring == "neg_log_loss" and classes is not None
        ):  # its scorer needs every class in a fold
            scores.append(
                -log_loss(codes[test], predictions, labels=range(len(classes)), **weights)
            )
        else:
            scores.append(scorer(models[-1], X_test, y[test], **weights))
        totals[test] += predictions.reshape(-1, totals.shape[1])
        counts[test] += 1
    if not models:
        raise ValueError("cv gave no folds.")
    oof = totals / np.where(counts, counts, np.nan)
    n_trees = np.array([final_step(fitted)[1].n_trees_ for fitted in models])
    return CrossFit(
        oof[:, 0] if classes is None else oof, np.array(scores), n_trees, models, classes
    )


def final_step(model: Any) -> tuple[str, GBTrees]:
    """The gbtrees estimator, and the prefix by which arguments reach it."""
    if isinstance(model, Pipeline):
        name, last = model.steps[-1]
        prefix, estimator = final_step(last)
        return f"{name}__{prefix}", estimator
    if not isinstance(model, GBTrees):
        raise TypeError(
            f"model must be a gbtrees estimator or a Pipeline that ends in one, not {model!r}."
        )
    return "", model


def _splitter(cv: Any, has_classes: bool, has_groups: bool, random_state: Any) -> Any:
    if cv is not None and not isinstance(cv, Integral):
        return model_selection.check_cv(cv)
    name = "Stratified" * has_classes + "Group" * has_groups + "KFold"
    n_splits = 5 if cv is None else cv
    return getattr(model_selection, name)(
        n_splits, shuffle=True, random_state=draw_seed(random_state)
    )


def _predict(model: Any, X: Any, classes: Array | None) -> Array:
    """Predictions, or a probability for each of `classes`: 0 for one that the fold lacked."""
    if classes is None:
        return model.predict(X)
    known = model.predict_proba(X)
    probabilities = np.zeros((len(known), len(classes)))
    probabilities[:, classes.searchsorted(model.classes_)] = known
    return probabilities
