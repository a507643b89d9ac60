"""A saved model's predictions, in a process that has nothing loaded but NumPy."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from gbtrees.data.accepts import check, one_of
from gbtrees.data.inputs import batches
from gbtrees.data.inputs.arguments import Reader
from gbtrees.data.schema import Column
from gbtrees.model.cores import check_n_jobs
from gbtrees.model.file.places import PathOrFile, name_of
from gbtrees.model.model import Model, SavedModel
from gbtrees.model.offsets import offset_columns
from gbtrees.model.predictions import PredictionSettings
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.modules import public
from gbtrees.tasks.distribution import Distribution
from gbtrees.tasks.targets import Classification, Ranking, Regression, Survival

Errors = Literal["raise", "nan"]
Absent = Literal["raise", "missing"]

_PROBLEMS = {kind.estimator: kind() for kind in (Classification, Ranking, Regression, Survival)}


@public
class Predictor:
    """What `load_predictor` returns. Any number of threads may call it at once.

    Each method takes and gives what the estimator's method of that name does. One that the
    estimator lacks raises TypeError. Zero rows give zero answers. Do not make one yourself: `saved`
    is the content of a model file, and `n_jobs` and `absent` are as for `load_predictor`.
    """

    def __init__(self, saved: SavedModel, n_jobs: int | None, absent: Absent = "raise") -> None:
        self._fills_absent = absent == "missing"
        self._model = saved.model
        self._saved = saved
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

    @property
    def columns(self) -> list[dict[str, Any]]:
        """What each input is, as dicts that JSON can hold.

        Each has its "name"; its "kind", which is "number", "category", "category and number",
        "text", "vector", "datetime", "duration", "id", "offset" or "exposure"; its "reading", which
        says how a string is taken; its "levels", if it is a category; and whether it is "required".
        """
        inputs = [_describe(column, self._fills_absent) for column in self._model.schema.columns]
        for source in offset_columns(self._model.task):
            inputs.append(_describe(source.column, is_optional=False) | {"kind": source.role})
        return inputs

    def check(self, rows: Any, *, offset: Any = None) -> list[str | None]:
        """Say for each row what is wrong with it, or give None if it can be predicted.

        A fault of a whole frame or array, such as an absent column, is raised.

        Parameters
        ----------
        rows, offset : as `X` and `offset` for `predict`
        """
        if batches.is_empty(rows):
            return []
        answer = self._bound(self._model.predict_raw)
        runs = batches.answer_good_rows(answer, self._completed(rows), offset)
        return [run.fault for run in runs for _ in range(run.n_rows)]

    def predict(self, X: Any, *, offset: Any = None, errors: Errors = "raise") -> Array:
        """Predict a number or a label for each row.

        Parameters
        ----------
        X, offset : as for `GBTreesRegressor.predict`
        errors : {"raise", "nan"}, default="raise"
            "nan" answers the good rows, and gives NaN for each of the others, which `check`
            explains. Labels then come as floats if they are numbers, or else as objects.
        """
        if errors == "raise" or self._model.task.classes is None:
            return self._answer(self._model.predict, X, offset, errors)
        dtype = np.float64 if _are_floats(self._model.task.classes) else object
        return self._answer(self._model.predict, X, offset, errors, dtype)

    def predict_proba(self, X: Any, *, offset: Any = None, errors: Errors = "raise") -> Array:
        """Predict the probability of each class.

        Parameters
        ----------
        X, offset, errors : as for `predict`
        """
        self._require(Classification.estimator, "predict_proba")
        return self._answer(self._model.predict_proba, X, offset, errors)

    def decision_function(self, X: Any, *, offset: Any = None, errors: Errors = "raise") -> Array:
        """Predict a classifier's logits.

        Parameters
        ----------
        X, offset, errors : as for `predict`
        """
        self._require(Classification.estimator, "decision_function")
        return self._answer(self._model.decision_function, X, offset, errors)

    def predict_set(
        self,
        X: Any,
        coverage: float = 0.9,
        *,
        allow_empty: bool = True,
        by_class: bool = False,
        offset: Any = None,
        errors: Errors = "raise",
    ) -> Array:
        """Predict which classes each row may have.

        Parameters
        ----------
        X, coverage, allow_empty, by_class, offset : as for `GBTreesClassifier.predict_set`
        errors : as for `predict`
        """
        self._require(Classification.estimator, "predict_set")
        method = partial(
            self._model.predict_set, coverage=coverage, allow_empty=allow_empty, by_class=by_class
        )
        return self._answer(method, X, offset, errors)

    def predict_interval(
        self, X: Any, coverage: float = 0.9, *, offset: Any = None, errors: Errors = "raise"
    ) -> Array:
        """Predict bounds on each row's target.

        Parameters
        ----------
        X, coverage, offset : as for `GBTreesRegressor.predict_interval`
        errors : as for `predict`
        """
        self._require(Regression.estimator, "predict_interval")
        method = partial(self._model.predict_interval, coverage=coverage)
        return self._answer(method, X, offset, errors)

    def predict_distribution(self, X: Any, *, offset: Any = None) -> Distribution:
        """Predict the whole distribution of each row's target. A parametric one imports SciPy.

        Parameters
        ----------
        X, offset : as for `GBTreesRegressor.predict_distribution`
        """
        self._require(Regression.estimator, "predict_distribution")
        return self._model.predict_distribution(self._completed(X), self._settings, offset)

    def predict_survival(
        self, X: Any, times: Any, *, offset: Any = None, errors: Errors = "raise"
    ) -> Array:
        """Predict the chance that each row outlasts each of some times.

        Parameters
        ----------
        X, times, offset : as for `GBTreesSurvival.predict_survival`
        errors : as for `predict`
        """
        self._require(Survival.estimator, "predict_survival")
        return self._answer(partial(self._model.predict_survival, times=times), X, offset, errors)

    def reasons(
        self, X: Any, top: int = 4, *, output: Any = None, offset: Any = None
    ) -> list[list[dict[str, Any]]]:
        """Give the columns that moved each row most. The first call imports SHAP's libraries.

        Parameters
        ----------
        X, top, output, offset : as for `GBTreesRegressor.reasons`
        """
        from gbtrees.explain.reasons import reasons

        if batches.is_empty(X):
            return []
        return reasons(self._explained(), self._completed(X), top, output, offset)

    def drift(self, X: Any, *, reference: Any = None) -> Any:
        """Measure how far each column and the predictions have moved. This imports pandas.

        Parameters
        ----------
        X, reference : as for `GBTreesRegressor.drift`
        """
        from gbtrees.explain.drift import drift

        earlier = None if reference is None else self._completed(reference)
        return drift(self._explained(), self._completed(X), earlier)

    def __repr__(self) -> str:
        return f"<Predictor of a {self._estimator} with {len(self._model.rounds)} trees>"

    def __reduce__(self) -> Any:
        raise TypeError("A Predictor is not pickled. Call load_predictor in each process.")

    def _explained(self) -> Any:
        from gbtrees.explain.explained_model import ExplainedModel

        return ExplainedModel(
            model=self._model,
            task=self._model.task,
            reader=self._settings.reader,
            n_jobs=self._settings.n_jobs,
            more_parameters={},
        )

    def _answer(
        self,
        method: Callable[..., Array],
        X: Any,
        offset: Any,
        errors: Errors,
        dtype_with_nan: Any = np.float64,
    ) -> Array:
        is_empty = type(X) is not dict and batches.is_empty(X)
        if errors == "raise" and not is_empty:
            return method(self._completed(X), self._settings, offset=offset)
        # A blank row gives the answers' shape, and has the other arguments checked.
        answer = self._bound(method)
        blank_row = [None] * len(self._model.schema.columns)
        example = answer([blank_row], 0 if offset_columns(self._model.task) else None)
        if check("errors", errors, one_of("raise", "nan")) == "raise":
            return example[:0]
        runs = [] if is_empty else batches.answer_good_rows(answer, self._completed(X), offset)
        return batches.with_nan_for_bad_rows(runs, example.astype(dtype_with_nan))

    def _bound(self, method: Callable[..., Array]) -> batches.Answer:
        return lambda X, offset: method(X, self._settings, offset=offset)

    def _completed(self, X: Any) -> Any:
        return batches.with_absent_as_blank(X, self._model.schema) if self._fills_absent else X

    def _require(self, estimator: str, method: str) -> None:
        if self._estimator != estimator:
            raise TypeError(f"{method} is for a {estimator}, but this was a {self._estimator}.")


def saved_model_of(predictor: Predictor) -> SavedModel:
    """Return what its file held."""
    return predictor._saved


def _describe(column: Column, is_optional: bool) -> dict[str, Any]:
    is_category = column.role.startswith("category")
    reading = {
        "decimal" if column.kind != "datetime" else "date_order": column.convention,
        "unit": column.unit,
        "zone": column.zone,
        "spelling": is_category and ("exact" if column.vocabulary == "exact" else "loose"),
        "length": column.vector_length,
        "tokens": column.text and column.text.style,
    }
    return {
        "name": column.name,
        "kind": column.role,
        "reading": {key: value for key, value in reading.items() if value},
        "levels": list(dict.fromkeys([*column.order, *column.levels])) if is_category else None,
        "required": not (is_optional or column.may_be_absent),
    }


def _are_floats(labels: Array) -> bool:
    """Return whether floats can stand for all the labels."""
    return labels.dtype.kind in "iuf" and labels.astype(np.float64).tolist() == labels.tolist()


def load_predictor(
    path: PathOrFile, n_jobs: int | None = None, *, absent: Absent = "raise"
) -> Predictor:
    """Return the `predict` methods of a saved model, with the same answers as its estimator.

    This imports no scikit-learn, pandas, SciPy or Numba. The file is checked as `load` checks it.

    Parameters
    ----------
    path : str, path or binary file
        A file that an estimator's `save` wrote.
    n_jobs : int, optional
        The threads for one large batch. By default, all cores.
    absent : {"raise", "missing"}, default="raise"
        "missing" reads an absent key, or a frame's absent column, as a blank.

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
    absent = check("absent", absent, one_of("raise", "missing"))
    saved = Model.load(path)
    name = name_of(path)
    if saved.estimator not in _PROBLEMS:
        raise ValueError(f"{name} has an unknown estimator, so it may need a newer gbtrees.")
    if not _PROBLEMS[saved.estimator].allows(saved.model.task):
        raise ValueError(f"{name} is damaged: its classes or link do not fit a {saved.estimator}.")
    return Predictor(saved, n_jobs, absent)
