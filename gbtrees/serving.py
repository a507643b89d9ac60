"""A saved model's predictions, in a process that has nothing loaded but NumPy."""

import os
from typing import Any

import numpy as np

from gbtrees.data.inputs.arguments import Reader
from gbtrees.model.cores import check_n_jobs
from gbtrees.model.model import Model, SavedModel
from gbtrees.model.predictions import PredictionSettings
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.modules import public
from gbtrees.tasks.targets import Classification, Ranking, Regression, Survival

_PROBLEMS = {kind.estimator: kind() for kind in (Classification, Ranking, Regression, Survival)}


@public
class Predictor:
    """What `load_predictor` returns. Any number of threads may call it at once.

    Each method takes and gives what the estimator's method of that name does. One that the
    estimator lacks raises TypeError. Do not make one yourself: `saved` is the content of a model
    file, and `n_jobs` is as for `load_predictor`.
    """

    def __init__(self, saved: SavedModel, n_jobs: int | None) -> None:
        self._model = saved.model
        self._estimator = saved.estimator
        on_unseen = saved.arguments.get("on_unseen") or "ignore"
        reader = Reader(
            saved.estimator, on_unseen, group_column=saved.arguments.get("group_column")
        )
        self._settings = PredictionSettings(reader, n_jobs)

    @property
    def classes_(self) -> Array:
        """A classifier's labels, in the order of the columns of `predict_proba`."""
        if self._model.task.classes is None:
            raise AttributeError(f"A {self._estimator} has no classes_.")
        return np.array(self._model.task.classes)

    @property
    def feature_names_in_(self) -> Array:
        """The names of the columns in `fit`, if they were all text."""
        if not self._model.schema.named:
            raise AttributeError("The columns of X had no text names in fit.")
        return np.array(self._model.schema.names, object)

    def predict(self, X: Any, *, offset: Any = None) -> Array:
        """Predict a number or a label for each row.

        Parameters
        ----------
        X, offset : as for `GBTreesRegressor.predict`
        """
        return self._model.predict(X, self._settings, offset)

    def predict_proba(self, X: Any, *, offset: Any = None) -> Array:
        """Predict the probability of each class.

        Parameters
        ----------
        X, offset : as for `predict`
        """
        self._require(Classification.estimator, "predict_proba")
        return self._model.predict_proba(X, self._settings, offset)

    def decision_function(self, X: Any, *, offset: Any = None) -> Array:
        """Predict a classifier's logits.

        Parameters
        ----------
        X, offset : as for `predict`
        """
        self._require(Classification.estimator, "decision_function")
        return self._model.decision_function(X, self._settings, offset)

    def predict_set(
        self,
        X: Any,
        coverage: float = 0.9,
        *,
        allow_empty: bool = True,
        by_class: bool = False,
        offset: Any = None,
    ) -> Array:
        """Predict which classes each row may have.

        Parameters
        ----------
        X, coverage, allow_empty, by_class, offset : as for `GBTreesClassifier.predict_set`
        """
        self._require(Classification.estimator, "predict_set")
        return self._model.predict_set(
            X, self._settings, coverage, offset, allow_empty=allow_empty, by_class=by_class
        )

    def predict_interval(self, X: Any, coverage: float = 0.9, *, offset: Any = None) -> Array:
        """Predict bounds on each row's target.

        Parameters
        ----------
        X, coverage, offset : as for `GBTreesRegressor.predict_interval`
        """
        self._require(Regression.estimator, "predict_interval")
        return self._model.predict_interval(X, self._settings, coverage, offset)

    def predict_survival(self, X: Any, times: Any, *, offset: Any = None) -> Array:
        """Predict the chance that each row outlasts each of some times.

        Parameters
        ----------
        X, times, offset : as for `GBTreesSurvival.predict_survival`
        """
        self._require(Survival.estimator, "predict_survival")
        return self._model.predict_survival(X, self._settings, times, offset)

    def __repr__(self) -> str:
        return f"<Predictor of a {self._estimator} with {len(self._model.rounds)} trees>"

    def __reduce__(self) -> Any:
        raise TypeError("A Predictor is not pickled. Call load_predictor in each process.")

    def _require(self, estimator: str, method: str) -> None:
        if self._estimator != estimator:
            raise TypeError(f"{method} is for a {estimator}, but this was a {self._estimator}.")


def load_predictor(path: str | os.PathLike[str], n_jobs: int | None = None) -> Predictor:
    """Return the `predict` methods of a saved model, with the same answers as its estimator.

    This imports no scikit-learn, pandas, SciPy or Numba. The file is checked as `load` checks it.

    Parameters
    ----------
    path : str or path
        A file that an estimator's `save` wrote.
    n_jobs : int, optional
        The threads for one large batch. By default, all cores.

    Examples
    --------
    >>> import gbtrees
    >>> rows = [{"town": town, "rooms": rooms} for town in ("Oslo", "Lima") for rooms in range(50)]
    >>> prices = [150 if row["town"] == "Oslo" else 100 for row in rows]
    >>> gbtrees.GBTreesRegressor().fit(rows, prices).save("prices.gbt")
    >>> gbtrees.load_predictor("prices.gbt").predict({"town": "Oslo", "rooms": 3}).round(-1)
    array([150.])
    """
    n_jobs = check_n_jobs(n_jobs)
    saved = Model.load(path)
    name = repr(os.fspath(path))
    if saved.estimator not in _PROBLEMS:
        raise ValueError(f"{name} has an unknown estimator, so it may need a newer gbtrees.")
    if not _PROBLEMS[saved.estimator].allows(saved.model.task):
        raise ValueError(f"{name} is damaged: its classes or link do not fit a {saved.estimator}.")
    return Predictor(saved, n_jobs)
