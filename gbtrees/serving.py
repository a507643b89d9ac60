"""A saved model's predictions, in a process that has nothing loaded but NumPy."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from gbtrees.backends.cores import check_n_jobs, threads_for
from gbtrees.data.inputs.arguments import Reader
from gbtrees.data.table import Table
from gbtrees.model import answers
from gbtrees.model.file import container
from gbtrees.model.file.format import CROSS_FIT, Stored, blaming, from_parts
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.modules import public
from gbtrees.tasks.outputs import squeezed
from gbtrees.tasks.targets import Classification, Ranking, Regression, Survival

_PROBLEMS = {one.estimator: one for one in (Classification(), Ranking(), Regression(), Survival())}


@public
class Predictor:
    """What `load_predictor` returns. Any number of threads may call it at once.

    Each method takes and gives what the estimator's method of that name does. One that the
    estimator lacks raises TypeError. Do not make one yourself: `stored` is the content of a model
    file, and `n_jobs` is as for `load_predictor`.
    """

    def __init__(self, stored: Stored, n_jobs: int | None) -> None:
        self._model, self._estimator, self._n_jobs = stored.model, stored.estimator, n_jobs
        on_unseen, groups = (stored.arguments.get(name) for name in ("on_unseen", "group_column"))
        self._reader = Reader(stored.estimator, on_unseen or "ignore", group_column=groups)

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
        return self._model.task.predictions(self._raw(X, offset)[1])

    def predict_proba(self, X: Any, *, offset: Any = None) -> Array:
        """Predict the probability of each class.

        Parameters
        ----------
        X, offset : as for `predict`
        """
        self._require(Classification.estimator, "predict_proba")
        return self._model.task.output.inverse_link(self._raw(X, offset)[1])

    def decision_function(self, X: Any, *, offset: Any = None) -> Array:
        """Predict a classifier's logits.

        Parameters
        ----------
        X, offset : as for `predict`
        """
        self._require(Classification.estimator, "decision_function")
        return squeezed(self._raw(X, offset)[1])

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
        return answers.sets(self._model, *self._raw(X, offset), coverage, allow_empty, by_class)

    def predict_interval(self, X: Any, coverage: float = 0.9, *, offset: Any = None) -> Array:
        """Predict bounds on each row's target.

        Parameters
        ----------
        X, coverage, offset : as for `GBTreesRegressor.predict_interval`
        """
        self._require(Regression.estimator, "predict_interval")
        table, raw = self._raw(X, offset)
        n_threads = threads_for(table.n_rows, self._n_jobs)
        return answers.intervals(self._model, table, raw, coverage, n_threads)

    def predict_survival(self, X: Any, times: Any, *, offset: Any = None) -> Array:
        """Predict the chance that each row outlasts each of some times.

        Parameters
        ----------
        X, times, offset : as for `GBTreesSurvival.predict_survival`
        """
        self._require(Survival.estimator, "predict_survival")
        return answers.survival(self._model, self._raw(X, offset)[1], times)

    def __repr__(self) -> str:
        return f"<Predictor of a {self._estimator} with {len(self._model.rounds)} trees>"

    def __reduce__(self) -> Any:
        raise TypeError("A Predictor is not pickled. Call load_predictor in each process.")

    def _raw(self, X: Any, offset: Any) -> tuple[Table, Array]:
        model = self._model
        table = self._reader.read(X, model.features.schema)
        offsets = answers.offsets_of(offset, X, table, model)
        return table, model.raw(table, offsets, threads_for(table.n_rows, self._n_jobs))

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
    name, n_jobs = repr(os.fspath(path)), check_n_jobs(n_jobs)
    with Path(path).open("rb") as file, blaming(name):
        header, arrays = container.unpack(file)
        if header["estimator"] == CROSS_FIT:
            raise container.FormatError("holds the result of cross_fit. Save one of its models")
        stored = from_parts(header, arrays)
        problem, task = _PROBLEMS.get(stored.estimator), stored.model.task
        if problem is None:
            raise container.FormatError("has an unknown estimator, so it may need a newer gbtrees")
        if not problem.allows(task):
            raise ValueError(f"its classes or link do not fit a {stored.estimator}")
    return Predictor(stored, n_jobs)
