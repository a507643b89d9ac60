"""The methods that explain and draw a fitted model. docs/explain.md describes them in full."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import pandas as pd
from sklearn import get_config
from sklearn.utils import estimator_html_repr

from gbtrees.data.accepts import check, one_of
from gbtrees.estimators.subjects import subject_of
from gbtrees.explain.attribution import shap_values
from gbtrees.explain.drift import drift
from gbtrees.explain.importances import importances
from gbtrees.explain.plots import attributions, checks, effects, overview
from gbtrees.explain.plots.canvas import Axes
from gbtrees.explain.plots.tree import plot_tree
from gbtrees.explain.report.page import Report, report
from gbtrees.explain.shap_explainer import ShapExplainer
from gbtrees.explain.terms import linear_terms
from gbtrees.explain.trees import trees_frame
from gbtrees.explain.values import ShapValues
from gbtrees.explain.view import model_html
from gbtrees.explain.words import shap_words
from gbtrees.ops.buckets import Array

Importance = Literal["gain", "split", "shap"]
Units = Literal["raw", "probability"]


class Explaining:
    def shap_values(
        self, X: Any, *, background: Any = None, output: Units = "raw", offset: Any = None
    ) -> ShapValues:
        """How much each column of `X` adds to each row's prediction, by TreeSHAP.

        ``result.base_values + result.values.sum(axis=1)`` is the prediction.

        Parameters
        ----------
        X : rows, as for `predict`
        background : rows, optional
            Explain how each row differs from these, instead of from the training rows. The time
            grows with their number, and about 100 are enough.
        output : {"raw", "probability"}, default="raw"
            "raw" is the prediction before any link: a classifier's `decision_function`, or the
            logarithm of `predict` under a log link. For two classes, "probability" is the second's.
        offset : as for `predict`
        """
        return shap_values(subject_of(self), X, offset, background=background, output=output)

    def shap_explainer(self, background: Any = None, *, output: Units = "raw") -> ShapExplainer:
        """An object that is called and used like a ``shap.TreeExplainer``, for shap's own plots.

        The arguments are as for `shap_values`.
        """
        return ShapExplainer(
            subject_of(self), background, check("output", output, one_of("raw", "probability"))
        )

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

    def linear_terms(self) -> pd.DataFrame:
        """The terms of the linear scores that the trees split on. It is empty if there are none.

        A score is the sum of one "term" for each "feature" and "part" of it: that of the first line
        whose "up_to" the row's value does not pass, or whose "levels" hold the row's level.
        """
        return linear_terms(subject_of(self).model)

    def report(
        self,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        groups: Any = None,
        offset: Any = None,
    ) -> Report:
        """One self-contained HTML page about the model and some rows, for a reviewer.

        It shows how each column was read, importances, effects and drift. With `y` it adds scores
        and their uncertainty, calibration and the weakest segments, so give it rows that the model
        was not trained on. The other arguments are as for `fit`.

        Returns
        -------
        An object with ``save(path)`` and the page's text as ``html``. A notebook shows it.
        """
        return report(subject_of(self), X, y, sample_weight, groups, offset)

    def drift(self, X: Any, *, reference: Any = None) -> pd.DataFrame:
        """How far each column of `X` is from the rows of `fit`, or from the rows `reference`.

        Returns
        -------
        A frame with a row for each column, sorted by "weighted_drift". That is "importance" times
        "drift", the population stability index: under 0.1 is little, and over 0.25 is much.
        """
        return drift(subject_of(self), X, reference)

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
        self,
        X: Any,
        column: str | int | Sequence[str | int],
        *,
        output: Any = None,
        ax: Axes = None,
    ) -> Axes:
        """Draw the partial dependence of the prediction on a column of any kind, over `X`.

        A pair of columns gives a heat map.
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
        sample_weight: Any = None,
        output: Any = None,
        offset: Any = None,
        n_bins: int = 10,
        ax: Axes = None,
    ) -> Axes:
        """Draw the observed mean against the predicted one, in bins of the prediction."""
        return checks.plot_calibration(
            subject_of(self).showing(output), X, y, sample_weight, offset, n_bins, ax
        )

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
