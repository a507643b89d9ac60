"""A stand-in for ``shap.TreeExplainer``, for code that was written around one."""

from functools import cached_property
from typing import Any

import numpy as np

from gbtrees.explain.explained_model import ExplainedModel
from gbtrees.explain.shap.attribution import probabilities, shap_values
from gbtrees.explain.shap.prepared import explainer_of
from gbtrees.explain.shap.values import ShapValues
from gbtrees.ops.arrays import Array


class ShapExplainer:
    """What an estimator's `shap_explainer` returns. It explains the model as it was then."""

    def __init__(self, explained: ExplainedModel, background: Any, output: str) -> None:
        self._explained = explained
        self._background = background
        self._output = output

    def __call__(
        self, X: Any, y: Any = None, interactions: bool = False, check_additivity: bool = True
    ) -> Any:
        """Return a ``shap.Explanation``. The values always add up, and `y` is not used."""
        return self._explain(X, interactions).to_explanation()

    def shap_values(self, X: Any, y: Any = None, check_additivity: bool = True) -> Array:
        """Return the values alone: ``[row, column]``, with a last axis for several outputs."""
        return self._explain(X, False).values

    def shap_interaction_values(self, X: Any) -> Array:
        """Return ``[row, column, column]``, with a last axis for several outputs."""
        return self._explain(X, True).values

    @cached_property
    def expected_value(self) -> Any:
        """The base value: a number, or an array with one for each output."""
        explained = self._explained
        model = self._explained.model
        raw = explainer_of(model).base_values[None]
        if self._background is not None:
            raw = model.raw(explained.read(self._background))
        bases = (
            raw
            if self._output == "raw"
            else probabilities(raw, explained.task.output.picks_one_class)
        )
        return np.squeeze(bases.mean(axis=0))[()]

    def _explain(self, X: Any, with_interactions: bool) -> ShapValues:
        if with_interactions and (self._background is not None or self._output != "raw"):
            raise ValueError('Interaction values need output="raw" and no background.')
        return shap_values(
            self._explained,
            X,
            None,
            with_interactions,
            background=self._background,
            output=self._output,
        )
