"""The methods that explain and draw a fitted model. docs/explain.md describes them in full."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import pandas as pd
from sklearn import get_config
from sklearn.utils import estimator_html_repr

from gbtrees.backends.dask.partitions import computed
from gbtrees.data.accepts import check, one_of
from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.estimators.lazy_input import explained_on_dask
from gbtrees.explain.drift import drift
from gbtrees.explain.explained_model import ExplainedModel
from gbtrees.explain.inspection import importances
from gbtrees.explain.plots import attributions, predictions
from gbtrees.explain.plots.canvas import Axes
from gbtrees.explain.plots.model import (
    plot_importances,
    plot_learning_curve,
    plot_stream,
    plot_tree,
)
from gbtrees.explain.reasons import Reasons, reasons
from gbtrees.explain.report.page import Report, report
from gbtrees.explain.shap.attribution import shap_values
from gbtrees.explain.shap.drop_in import ShapExplainer
from gbtrees.explain.shap.values import ShapValues
from gbtrees.explain.shap.words import shap_words
from gbtrees.explain.tree_table import linear_terms, trees_frame
from gbtrees.explain.view import model_html
from gbtrees.ops.arrays import Array

Importance = Literal["gain", "split", "shap"]
Units = Literal["raw", "probability"]


class Explaining:
    """The explaining methods of every estimator."""

    def _explained(self) -> ExplainedModel:
        raise NotImplementedError

    @explained_on_dask
    def shap_values(
        self, X: Any, *, background: Any = None, output: Units = "raw", offset: Any = None
    ) -> ShapValues:
        """Return how much each column of `X` adds to each row's prediction, by TreeSHAP.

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

        Returns
        -------
        A `ShapValues`.

        Examples
        --------
        >>> import gbtrees
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
        >>> model = gbtrees.GBTreesRegressor(n_estimators=30).fit(X, y)
        >>> result = model.shap_values(X)
        >>> totals = result.base_values + result.values.sum(axis=1)
        >>> bool(abs(totals - model.predict(X)).max() < 1e-3)
        True
        """
        return shap_values(self._explained(), X, offset, background=background, output=output)

    def reasons(self, X: Any, top: int = 4, *, output: Any = None, offset: Any = None) -> Reasons:
        """Return, for each row, the columns that moved its prediction most, the largest first.

        Parameters
        ----------
        X, offset : as for `predict`
        top : int, default=4
            The most reasons for a row. A column that moved nothing is never one.
        output : a class, a quantile or a target's position, optional
            What to explain. By default the second of two classes, or the predicted one of more.
            With several labels, targets or quantiles, each contribution is by default a list.

        Returns
        -------
        A list for each row, of dicts that JSON can hold: the "column", the row's "value" in it, and
        its "contribution", which is its SHAP value before any link.

        Examples
        --------
        >>> import gbtrees
        >>> rows = [{"town": town, "rooms": n} for town in ("Oslo", "Lima") for n in range(50)]
        >>> prices = [150 if row["town"] == "Oslo" else 100 for row in rows]
        >>> ((reason,),) = gbtrees.GBTreesRegressor().fit(rows, prices).reasons(rows[0], top=1)
        >>> reason["column"], reason["value"], round(reason["contribution"] / 5) * 5
        ('town', 'Oslo', 25)
        """
        X, offset = computed(X, offset)
        return reasons(self._explained(), X, top, output, offset)

    def shap_explainer(self, background: Any = None, *, output: Units = "raw") -> ShapExplainer:
        """Return an object that is used like a ``shap.TreeExplainer``, for shap's own plots.

        Parameters
        ----------
        background, output : as for `shap_values`
        """
        output = check("output", output, one_of("raw", "probability"))
        return ShapExplainer(self._explained(), background, output)

    @explained_on_dask
    def shap_interaction_values(self, X: Any, *, offset: Any = None) -> ShapValues:
        """Split the SHAP values into the effects of single columns and of pairs.

        Parameters
        ----------
        X, offset : as for `predict`

        Returns
        -------
        A `ShapValues` with a symmetric matrix for each row, whose rows add up to `shap_values`.
        """
        return shap_values(self._explained(), X, offset, with_interactions=True)

    def shap_words(self, X: Any) -> pd.DataFrame:
        """Return the words that moved each row: a text column's SHAP value, shared among them.

        The frame has a line for each word, with its "row" (a position in `X`), "column", "word" and
        "value". With several outputs, each has a column of values under its own name.

        Parameters
        ----------
        X : rows, as for `predict`
        """
        return shap_words(self._explained(), X)

    def importances(self, kind: Importance = "gain", X: Any = None) -> pd.Series:
        """Return how much each column matters to the model.

        Parameters
        ----------
        kind : {"gain", "split", "shap"}, default="gain"
            A column's share of the gain, its number of splits, or its mean absolute SHAP value.
        X : rows, optional
            For "shap": the rows to average over.

        Returns
        -------
        A pandas Series by the columns' names.

        Examples
        --------
        >>> import gbtrees
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
        >>> model = gbtrees.GBTreesRegressor(n_estimators=30).fit(X, y)
        >>> sorted(model.importances().nlargest(2).index)
        ['bmi', 's5']
        """
        return importances(self._explained(), kind, X)

    def apply(self, X: Any) -> Array:
        """Return the leaf that each row reaches in each tree, with shape (n_rows, n_trees_).

        A leaf's id is its "node" in `trees_to_dataframe`.

        Parameters
        ----------
        X : rows, as for `predict`
        """
        explained = self._explained()
        return explained.model.predictor.leaves(explained.read(X), explained.count_threads()).T

    def trees_to_dataframe(self, tree: int | None = None) -> pd.DataFrame:
        """Return a frame with a row for each node, in the columns' own names and units.

        The raw prediction is ``frame.attrs["base"]`` plus the value of one leaf of each tree.

        Parameters
        ----------
        tree : int, optional
            The one tree to list. The default is all of them.
        """
        return trees_frame(self._explained(), tree)

    def linear_terms(self) -> pd.DataFrame:
        """Return a frame of the terms of the linear scores that the trees split on, if any.

        A score is the sum of one "term" for each "feature" and "part" of it: that of the first line
        whose "up_to" the row's value does not pass, or whose "levels" hold the row's level.
        """
        return linear_terms(self._explained().model)

    def report(
        self,
        X: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        groups: Any = None,
        offset: Any = None,
        costs: Mapping[str, float] | None = None,
        positive: Any = None,
    ) -> Report:
        """Return one self-contained HTML page about the model and some rows, for a reviewer.

        It shows how each column was read, importances, effects and drift. With `y` it opens with
        scores beside a baseline's, decisions, calibration and the weakest segments, so give it rows
        that the model was not trained on.

        Parameters
        ----------
        X, y, sample_weight, groups, offset : as for `fit`
        costs : dict, optional
            What a classifier's mistakes cost, such as ``{"false_positive": 1, "false_negative":
            10}``. They give the threshold at which rows are flagged.
        positive : a class, optional
            The class to flag. Of two, it is by default the rarer in `y`.

        Returns
        -------
        An object with ``save(path)``, the page's text as ``html``, and the ``threshold`` of the
        costs. A notebook shows it.
        """
        given = RowArguments(X, y, sample_weight, groups, offset).with_source_read()
        return report(self._explained(), given, costs, positive)

    def drift(self, X: Any, *, reference: Any = None) -> pd.DataFrame:
        """Measure how far each column of `X` has moved.

        Parameters
        ----------
        X : rows, as for `predict`
        reference : rows, optional
            What to compare with. The default is the rows of `fit`.

        Returns
        -------
        A frame with a row for each column, sorted by "weighted_drift". That is "importance" times
        "drift", the population stability index: under 0.1 is little, and over 0.25 is much. What
        chance gives a batch of this size is taken off. "prediction_drift", the same in every row,
        is that of the predictions.

        Examples
        --------
        >>> import gbtrees
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
        >>> model = gbtrees.GBTreesRegressor(n_estimators=30).fit(X, y)
        >>> model.drift(X.assign(bmi=X["bmi"] + 0.05))["drift"].idxmax()
        'bmi'
        """
        return drift(self._explained(), X, reference)

    def plot_learning_curve(self, *, ax: Axes = None) -> Axes:
        """Draw `history_`, and the round at which early stopping cut the model off.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw, by default in a new figure. The Axes are returned.
        """
        return plot_learning_curve(self._explained(), ax)

    def plot_stream(self, *, ax: Axes = None) -> Axes:
        """Draw `stream_`: each batch's loss before it was learned, beside the frozen model's.

        Parameters
        ----------
        ax : as for `plot_learning_curve`
        """
        return plot_stream(self._explained(), ax)

    def plot_importances(
        self, kind: Importance = "gain", X: Any = None, *, top: int = 15, ax: Axes = None
    ) -> Axes:
        """Draw the `top` columns of `importances`.

        Parameters
        ----------
        kind, X : as for `importances`
        top, ax : as for `plot_shap_summary`
        """
        return plot_importances(self._explained(), kind, X, top, ax)

    def plot_shap_summary(
        self, X: Any, *, output: Any = None, top: int = 15, ax: Axes = None
    ) -> Axes:
        """Draw a dot for each SHAP value of up to 1,000 rows. `X` may be their `shap_values`.

        With several outputs, draw stacked bars of the mean sizes, unless `output` names one.

        Parameters
        ----------
        X : rows, as for `predict`
        output : optional
            The class, quantile or position of the target to show.
        top : int
            The most columns to show.
        ax : matplotlib Axes, optional
            Where to draw, by default in a new figure. The Axes are returned.
        """
        return attributions.plot_shap_summary(self._explained().showing(output), X, top, ax)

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

        Parameters
        ----------
        X, offset : as for `predict`
        row : int, default=0
        output, top, ax : as for `plot_shap_summary`
        """
        return attributions.plot_waterfall(
            self._explained().showing(output), X, row, offset, top, ax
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

        Parameters
        ----------
        X : rows, as for `predict`
        column : name or position, or a pair of them
        output, ax : as for `plot_shap_summary`
        """
        return predictions.plot_effect(self._explained().showing_prediction(output), X, column, ax)

    def plot_tree(
        self, tree: int = 0, *, max_depth: int | None = 3, output: Any = None, ax: Axes = None
    ) -> Axes:
        """Draw one tree, down to `max_depth`. A leaf shows `output`, or its largest value.

        Parameters
        ----------
        tree : int, default=0
        max_depth : int or None, default=3
        output, ax : as for `plot_shap_summary`
        """
        return plot_tree(self._explained().showing(output), tree, max_depth, ax)

    def plot_calibration(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        output: Any = None,
        offset: Any = None,
        n_bins: int = 10,
        kind: Literal["prediction", "distribution"] = "prediction",
        ax: Axes = None,
    ) -> Axes:
        """Draw the observed mean against the predicted one, in bins of the prediction.

        Parameters
        ----------
        X, y, sample_weight, offset : as for `fit`
        n_bins : int, default=10
        kind : {"prediction", "distribution"}, default="prediction"
            "distribution" draws the share of `y` below each quantile of `predict_distribution`.
        output, ax : as for `plot_shap_summary`
        """
        explained = self._explained().showing_prediction(output)
        if check("kind", kind, one_of("prediction", "distribution")) == "distribution":
            return predictions.plot_quantile_calibration(explained, X, y, sample_weight, offset, ax)
        return predictions.plot_calibration(explained, X, y, sample_weight, offset, n_bins, ax)

    def plot_residuals(
        self, X: Any, y: Any, *, output: Any = None, offset: Any = None, ax: Axes = None
    ) -> Axes:
        """Draw each row's error against its prediction, and the mean error along the way.

        Parameters
        ----------
        X, y, offset : as for `fit`
        output, ax : as for `plot_shap_summary`
        """
        explained = self._explained().showing_prediction(output)
        return predictions.plot_residuals(explained, X, y, offset, ax)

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
    return model_html(estimator._explained()) if is_fitted else estimator_html_repr(estimator)
