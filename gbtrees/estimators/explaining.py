"""The methods that explain and draw a fitted model. docs/explain.md describes them in full."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import pandas as pd
from sklearn import get_config
from sklearn.utils import estimator_html_repr

from gbtrees.estimators.subjects import subject_of
from gbtrees.explain.attribution import shap_values
from gbtrees.explain.importances import importances
from gbtrees.explain.plots import attributions, checks, effects, overview
from gbtrees.explain.plots.canvas import Axes
from gbtrees.explain.plots.tree import plot_tree
from gbtrees.explain.trees import trees_frame
from gbtrees.explain.values import ShapValues
from gbtrees.explain.view import model_html
from gbtrees.explain.words import shap_words
from gbtrees.ops.buckets import Array

Importance = Literal["gain", "split", "shap"]


class Explaining:
    def shap_values(self, X: Any, *, offset: Any = None) -> ShapValues:
        """How much each column of `X` adds to each row's raw prediction, by TreeSHAP.

        ``result.base_values + result.values.sum(axis=1)`` is the prediction before any link: a
        classifier's `decision_function`, or the logarithm of `predict` under a log link.
        """
        return shap_values(subject_of(self), X, offset)

    def shap_interaction_values(self, X: Any, *, offset: Any = None) -> ShapValues:
        """`shap_values`, split into a symmetric matrix for each row: main effects and pairs."""
        return shap_values(subject_of(self), X, offset, with_interactions=True)

    def shap_words(self, X: Any) -> pd.DataFrame:
        """The words that moved each row: the SHAP value of each text column, shared among them.

        The frame has a line for each word, with its "row" (a position in `X`), "column", "word" and
        "value". With several outputs, each has a column of values under its own name.
        """
        return shap_words(subject_of(self), X)

    def importances(self, kind: Importance = "gain", X: Any = None) -> pd.Series:
        """Each column's share of the gain, its splits, or its mean absolute SHAP value over `X`."""
        return importances(subject_of(self), kind, X)

    def apply(self, X: Any) -> Array:
        """The leaf that each row reaches in each tree, with shape (n_rows, n_trees_).

        A leaf's id is its "node" in `trees_to_dataframe`.
        """
        subject = subject_of(self)
        return subject.model.predictor.leaves(subject.read(X), subject.count_threads()).T

    def trees_to_dataframe(self, tree: int | None = None) -> pd.DataFrame:
        """A row for each node of every tree, or of one, in the columns' own names and units.

        The raw prediction is ``frame.attrs["base"]`` plus the value of one leaf of each tree.
        """
        return trees_frame(subject_of(self), tree)

    def plot_learning_curve(self, *, ax: Axes = None) -> Axes:
        """Draw `history_`, and the round at which early stopping cut the model off."""
        return overview.plot_learning_curve(subject_of(self), ax)

    def plot_importances(
        self, kind: Importance = "gain", X: Any = None, *, top: int = 15, ax: Axes = None
    ) -> Axes:
        """Draw the `top` columns of `importances`."""
        return overview.plot_importances(subject_of(self), kind, X, top, ax)

    def plot_shap_summary(
        self, X: Any, *, output: Any = None, top: int = 15, ax: Axes = None
    ) -> Axes:
        """Draw a dot for each SHAP value of up to 1,000 rows. `X` may be their `shap_values`.

        With several outputs, draw stacked bars of the mean sizes, unless `output` names one.
        """
        return attributions.plot_shap_summary(subject_of(self).showing(output), X, top, ax)

    def plot_waterfall(
        self,
        X: Any,
        row: int = 0,
        *,
        output: Any = None,
        offset: Any = None,
        top: int = 10,
        ax: Axes = None,
    ) -> Axes:
        """Draw how the SHAP values of the row at position `row` lead to its prediction.

        `X` may be `shap_values`. `output` defaults to the predicted class, or the middle output.
        """
        return attributions.plot_waterfall(
            subject_of(self).showing(output), X, row, offset, top, ax
        )

    def plot_effect(
        self, X: Any, column: str | int, *, output: Any = None, ax: Axes = None
    ) -> Axes:
        """Draw the partial dependence of the prediction on a column of any kind, over `X`.

        `output` names a class, a quantile or a target's position, here and in the other plots.
        """
        return effects.plot_effect(subject_of(self).showing(output), X, column, ax)

    def plot_tree(
        self, tree: int = 0, *, max_depth: int | None = 3, output: Any = None, ax: Axes = None
    ) -> Axes:
        """Draw one tree, down to `max_depth`. A leaf shows `output`, or its largest value."""
        return plot_tree(subject_of(self).showing(output), tree, max_depth, ax)

    def plot_calibration(
        self,
        X: Any,
        y: Any,
        *,
        output: Any = None,
        offset: Any = None,
        n_bins: int = 10,
        ax: Axes = None,
    ) -> Axes:
        """Draw the observed mean against the predicted one, in bins of the prediction."""
        return checks.plot_calibration(subject_of(self).showing(output), X, y, offset, n_bins, ax)

    def plot_residuals(
        self, X: Any, y: Any, *, output: Any = None, offset: Any = None, ax: Axes = None
    ) -> Axes:
        """Draw each row's error against its prediction, and the mean error along the way."""
        return checks.plot_residuals(subject_of(self).showing(output), X, y, offset, ax)

    @property
    def _repr_html_(self) -> Callable[[], str]:
        if get_config()["display"] != "diagram":  # as scikit-learn's own estimators do
            raise AttributeError("_repr_html_ needs scikit-learn's display to be 'diagram'.")
        return partial(_html_of, self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        html = {"text/html": self._repr_html_()} if hasattr(self, "_repr_html_") else {}
        return {"text/plain": repr(self)} | html


def _html_of(estimator: Any) -> str:
    is_fitted = estimator.__sklearn_is_fitted__()
    return model_html(subject_of(estimator)) if is_fitted else estimator_html_repr(estimator)
