"""The models of a cross-validation as one, and their file."""

import io
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyRegressor
from sklearn.utils.metaestimators import available_if

from gbtrees.data.labels import labels_from_dict, labels_to_dict
from gbtrees.data.stored import take
from gbtrees.estimators.base import GBTrees, model_of, settings_of
from gbtrees.estimators.explaining import Importance, Units
from gbtrees.estimators.wrappers import as_final_step_sees, bound_to, final_step, predict_all
from gbtrees.explain.shap.values import ShapValues
from gbtrees.model.file import container
from gbtrees.model.file.atomic_write import write_atomically
from gbtrees.model.file.format import CROSS_FIT, to_bytes
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.modules import public

# A file holds no code, so it can only name a target's transformation.
_FUNCTIONS = {
    name: getattr(np, name)
    for name in (
        "log",
        "exp",
        "log1p",
        "expm1",
        "log2",
        "exp2",
        "sqrt",
        "square",
        "arcsinh",
        "sinh",
        "reciprocal",
    )
}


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
    """

    oof_predictions: Array
    scores: Array
    n_trees: Array
    models: list[Any]
    classes: Array | None

    def predict(self, X: Any, *, offset: Any = None) -> Array:
        """Return the mean prediction, or the labels that the mean probabilities favour.

        Parameters
        ----------
        X, offset : as for an estimator's `predict`
        """
        mean = self._mean(X, offset)
        if self.classes is None:
            return mean
        if model_of(final_step(self.models[0])[1]).task.is_multilabel:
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
        each = [final_step(m)[1].importances(kind, as_final_step_sees(m, X)) for m in self.models]
        means = pd.concat(each, axis=1).fillna(0).mean(axis=1).rename(kind)
        return means.sort_values(ascending=False, kind="stable")

    @property
    def feature_importances_(self) -> Array:
        """The mean of the models' shares of the gain, in the order of the first one's columns."""
        names = model_of(final_step(self.models[0])[1]).schema.names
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
        each = [
            final_step(model)[1].shap_values(
                as_final_step_sees(model, X),
                background=as_final_step_sees(model, background),
                output=output,
                offset=offset,
            )
            for model in self.models
        ]
        if any(
            (x.feature_names, x.output_names) != (each[0].feature_names, each[0].output_names)
            for x in each
        ):
            raise ValueError(
                "The folds' models have different columns or classes, so their SHAP values have no "
                "mean. Explain each of `models`."
            )
        values = np.mean([x.values for x in each], 0)
        bases = np.mean([x.base_values for x in each], 0)
        return replace(each[0], values=values, base_values=bases)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the models, scores and out-of-fold predictions to one file, for `gbtrees.load`.

        The file holds no code. So a Pipeline is refused, and a TransformedTargetRegressor unless
        its functions are NumPy's own, such as ``log1p`` and ``expm1``.

        Parameters
        ----------
        path : str or path
            A file that is there is replaced in one step.
        """
        functions = _function_names(self.models[0])
        estimators = [final_step(m)[1] for m in self.models]
        files = [to_bytes(settings_of(one).stored(model_of(one))) for one in estimators]
        header = {
            "estimator": CROSS_FIT,
            "sizes": list(map(len, files)),
            "functions": functions,
            "classes": None if self.classes is None else labels_to_dict(self.classes),
        }
        arrays = {"oof_predictions": self.oof_predictions, "scores": self.scores.astype(np.float64)}
        for i, file in enumerate(files):
            arrays[f"models/{i}"] = np.frombuffer(file + bytes(-len(file) % 4), "<i4")
        write_atomically(path, container.pack(header, arrays))

    def _mean(self, X: Any, offset: Any) -> Array:
        each = [predict_all(bound_to(model, offset), X, self.classes) for model in self.models]
        return np.mean(each, axis=0)

    def __repr__(self) -> str:
        score = f"{self.scores.mean():.5g} ± {self.scores.std():.2g}"
        return f"<CrossFit of {len(self.models)} folds, score {score}>"


def _function_names(model: Any) -> list[str] | None:
    if isinstance(model, GBTrees):
        return None
    if isinstance(model, TransformedTargetRegressor) and isinstance(model.regressor_, GBTrees):
        functions = model.func, model.inverse_func
        if all(one in _FUNCTIONS.values() for one in functions):
            return [one.__name__ for one in functions]
    raise TypeError(
        f"A model file holds no code, so it cannot hold this {type(model).__name__}. Use pickle or "
        f"joblib, or as a target's func and inverse_func two of NumPy's {', '.join(_FUNCTIONS)}."
    )


def read_cross_fit(
    header: Mapping[str, Any], arrays: Mapping[str, Array], read: Callable[[BinaryIO], GBTrees]
) -> CrossFit:
    """Return what `CrossFit.save` wrote. `read` opens the file of one estimator."""
    files = (
        arrays[f"models/{i}"].astype("<i4").tobytes()[:n] for i, n in enumerate(header["sizes"])
    )
    estimators = [read(io.BytesIO(file)) for file in files]
    if len({type(one) for one in estimators}) != 1:
        raise ValueError("its models are not of one kind")
    scores = take(arrays, "scores", "float64", (len(estimators),), allows_nan=True)
    models = [
        _transformed(one, *header["functions"]) if header["functions"] else one
        for one in estimators
    ]
    classes = None if header["classes"] is None else labels_from_dict(header["classes"])
    n_trees = np.array([one.n_trees_ for one in estimators])
    return CrossFit(arrays["oof_predictions"], scores, n_trees, models, classes)


def _transformed(estimator: GBTrees, function: str, inverse: str) -> TransformedTargetRegressor:
    """Return a fitted wrapper. Its own `fit` learns nothing but the shape of the target."""
    wrapper = TransformedTargetRegressor(
        DummyRegressor(), func=_FUNCTIONS[function], inverse_func=_FUNCTIONS[inverse]
    )
    width = model_of(estimator).task.n_logits
    wrapper.fit([[0], [0]], np.ones((2, width)).squeeze())
    wrapper.regressor, wrapper.regressor_ = clone(estimator), estimator
    return wrapper
