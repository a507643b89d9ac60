"""What the estimators share: fitting, raw predictions, fitted attributes and storage."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import lru_cache, partial
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from gbtrees.backends.dask.partitions import computed
from gbtrees.backends.registry import predicting_backend
from gbtrees.data.accepts import BOOLEAN, FRACTION, PENALTY, check, integer, one_of
from gbtrees.data.disk.sources import is_source
from gbtrees.data.inputs.arguments import Reader, RowArguments
from gbtrees.estimators.callbacks import (
    CallbackSupportMixin,
    calling_back,
    pruning_listener,
    with_callbacks,
)
from gbtrees.estimators.explaining import Explaining
from gbtrees.estimators.lazy_input import on_lazy_input
from gbtrees.estimators.parameters import (
    Arguments,
    Auto,
    advice_for,
    config_of,
    correcting_keywords,
    estimator,
)
from gbtrees.estimators.progress import progress_bar, say_choices
from gbtrees.estimators.scoring import scorer_of
from gbtrees.explain.explained_model import ExplainedModel
from gbtrees.explain.stream_table import stream_frame
from gbtrees.explain.summary import describe_forecast
from gbtrees.interop.export.c import export as c
from gbtrees.interop.export.onnx import export as onnx
from gbtrees.interop.export.sql import export as sql
from gbtrees.model.file.format import blaming
from gbtrees.model.file.migrations import migrate_arguments
from gbtrees.model.file.places import PathOrFile
from gbtrees.model.model import Model
from gbtrees.model.parameters import AUTO
from gbtrees.model.predictions import PredictionSettings
from gbtrees.ops.arrays import Array
from gbtrees.training.arguments import read_arguments
from gbtrees.training.launch import launch_fit
from gbtrees.training.listeners import Listener
from gbtrees.training.online.compression import compress
from gbtrees.training.update import learn_batch

# Two threads that update one estimator take turns, so that neither's rows are lost.
_LOCKS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_LOCKS.clear)


@estimator
class GBTrees(Explaining, CallbackSupportMixin, Arguments, BaseEstimator):
    """An estimator is its parameters and, once it is fitted, a `Model`."""

    _param_names: ClassVar[list[str]]

    @correcting_keywords
    @with_callbacks
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        offset: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        groups_val: Any = None,
        offset_val: Any = None,
        trial: Any = None,
    ) -> Self:
        """Fit the model. If this fails, the estimator stays as it was.

        Parameters
        ----------
        X : frame, array or sparse matrix of shape (n_rows, n_columns)
            Text, category, boolean and date columns and missing values are taken as they are. A
            pyarrow dataset or a polars LazyFrame is read in batches, and need not fit in memory.
            The other arguments may then be names of its columns.
        y : array-like of shape (n_rows,) or (n_rows, n_targets)
        sample_weight : array-like of shape (n_rows,), optional
            A weight of k counts as k rows. Weights with a mean below 1 are scaled up to 1.
        groups : array-like of shape (n_rows,), optional
            Rows of one group stay together in hold-outs and in category statistics.
        offset : array-like of shape (n_rows,), or with a column for each output, optional
            Added to the trees' sum before the link: under a log link, the log of the exposure.
        X_val, y_val, sample_weight_val, groups_val, offset_val : optional
            Rows to record the loss on and to stop on, instead of holding any of `X` out.
        trial : optuna.Trial, optional
            It is told the held-out loss every 10 rounds, and may end the fit with `TrialPruned`.

        Returns
        -------
        This estimator.

        Examples
        --------
        >>> import gbtrees, pandas as pd
        >>> X = pd.DataFrame({"town": ["Oslo", "Lima"] * 50, "rooms": [1, 2, 3, None] * 25})
        >>> y = 100 + 50 * (X["town"] == "Oslo")
        >>> model = gbtrees.GBTreesRegressor().fit(X, y)
        >>> model.predict({"town": "Oslo", "rooms": 3}).round(-1)
        array([150.])
        """
        validation = RowArguments(X_val, y_val, sample_weight_val, groups_val, offset_val, "_val")
        self._fit(RowArguments(X, y, sample_weight, groups, offset), validation, trial=trial)
        return self

    @correcting_keywords
    @with_callbacks
    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        offset: Any = None,
        n_new_trees: int | Auto = "auto",
        pace: float = 1.0,
    ) -> Self:
        """Learn from new rows, with none of the old. An unfitted estimator is fitted.

        The leaves take Adagrad steps from their stored accumulators, at several paces. The model
        serves the blend of those and of its frozen leaves that has best predicted the batches
        before it learned them: see `stream_`. New category levels are learned. A forecast's level,
        intervals, sets and survival curves follow the stream. The model changes in one step, or
        not at all.

        Parameters
        ----------
        X, y, sample_weight, groups, offset : as for `fit`
        classes : array-like, optional
            Every label of a classifier, if its first rows may lack some.
        n_new_trees : int, default="auto"
            Trees to grow on these rows afterwards, for a pattern that no old tree can express.
            "auto" grows the buckets and trees that the stream calls for, up to 2,000 trees in all,
            or none under the "plain" preset. Even with 0, a new level may get a tree of one split.
        pace : float, default=1.0
            A factor on every pace. The stream chooses among them, so it is seldom needed.

        Returns
        -------
        This estimator.

        Examples
        --------
        >>> import gbtrees
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
        >>> model = gbtrees.GBTreesRegressor(n_estimators=30).fit(X, y)
        >>> before = model.predict(X).mean()
        >>> bool(model.partial_fit(X, y + 50).predict(X).mean() > before + 10)
        True
        """
        n_new_trees = check("n_new_trees", n_new_trees, integer(0) | one_of(AUTO))
        if classes is not None and not is_classifier(self):
            raise ValueError("classes is only for a classifier. Pass sample_weight by name.")
        pace = check("pace", pace, PENALTY)
        given = RowArguments(X, y, sample_weight, groups, offset)
        with _LOCKS.setdefault(self, threading.RLock()):
            if not self.__sklearn_is_fitted__():
                self._fit(given, RowArguments(None, None, suffix="_val"), classes)
                return self
            self._fitted_state: Model = learn_batch(
                self._model,
                config_of(self),
                RowArguments(*computed(*given.with_source_read())),
                classes,
                n_new_trees,
                pace,
            )
        return self

    def compress(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        offset: Any = None,
        size: float = 0.5,
    ) -> Self:
        """Shrink the model in place, keeping its predictions on rows like these as well as it can.

        Parameters
        ----------
        X, y, sample_weight, groups, offset : as for `fit`
            The training rows will do. The more there are, the less is lost.
        size : float, default=0.5
            The share of the nodes to keep, at most.

        Returns
        -------
        This estimator.

        Examples
        --------
        >>> import gbtrees
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
        >>> model = gbtrees.GBTreesRegressor(n_estimators=30).fit(X, y)
        >>> before = len(model.trees_to_dataframe())
        >>> len(model.compress(X, y, size=0.25).trees_to_dataframe()) <= before / 4
        True
        """
        size = check("size", size, FRACTION)
        given = RowArguments(X, y, sample_weight, groups, offset)
        with _LOCKS.setdefault(self, threading.RLock()):
            model = self._model.with_record(training_link=None)
            config = config_of(self)
            data = read_arguments(config, given.with_source_read(), previous=model)
            self._fitted_state = compress(
                model, data.rows.gather(), data.target.loss, size, config.n_threads
            )
        return self

    @on_lazy_input
    def predict(self, X: Any, *, offset: Any = None) -> Array:
        """Predict a number for each row, or for a classifier its most probable label.

        Parameters
        ----------
        X : frame, array, sparse matrix, dict or list of dicts
            Rows with the columns of `fit`. A dict is one row. A pyarrow dataset or a polars
            LazyFrame is read in batches.
        offset : array-like, optional
            Added to each row's prediction before the link, as in `fit`. A model that was trained
            with a named offset or exposure column reads that from `X`, unless this is given.

        Returns
        -------
        An array of shape (n_rows,), or with a column for each target, quantile or label.

        Examples
        --------
        >>> import gbtrees
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = gbtrees.GBTreesClassifier(n_estimators=30).fit(X, y)
        >>> model.predict(X[[0, -1]])
        array([0, 2])
        """
        return self._model.predict(X, self._prediction_settings(), offset)

    def staged_predict(self, X: Any, *, offset: Any = None) -> Iterator[Array]:
        """Predict after each round of boosting.

        Parameters
        ----------
        X, offset : as for `predict`

        Returns
        -------
        An iterator over the results of `predict`, with one more round of trees in each.
        """
        model = self._model
        return map(model.task.predictions, model.staged_raw(X, self._prediction_settings(), offset))

    def to_onnx(self, *, offset: bool = False) -> Any:
        """Return the whole model, from raw columns to predictions, as an ``onnx.ModelProto``.

        It has an input of shape [N, 1] under each column's name: strings for a category, and
        doubles for numbers, booleans, and dates or durations in seconds. A model fitted on a
        matrix has the one input "X". Each input's ``doc_string`` says how to write a missing value.
        Ids that the model left out have no input, and an offset column of training has one.

        A classifier's outputs are "label" and "probabilities". Any other model's is "prediction".

        Parameters
        ----------
        offset : bool, default=False
            Whether to add a last input, "offset", which is added to the raw prediction.
        """
        return onnx.export(self._model, check("offset", offset, BOOLEAN), type(self).__name__)

    def to_sql(
        self,
        table: str | Sequence[str],
        *,
        dialect: str,
        keep: Sequence[str] = (),
        rename: Mapping[str, str] | None = None,
        offset: str | Sequence[str] | None = None,
    ) -> str:
        """Return one SELECT that predicts the rows of a table, from their raw columns.

        It gives the columns in `keep`, then "prediction", and for a classifier "probability_" and
        each class. A model that reads the words of a text raises ValueError.

        Parameters
        ----------
        table : str, or a tuple of them
            A table or view with the model's columns, such as "rows" or "sales.rows". It is quoted,
            so its case counts. The parts of a tuple may hold dots.
        dialect : {"duckdb", "postgresql", "sqlite"}
        keep : list of str, optional
            Columns to copy to the result, such as an id.
        rename : dict, optional
            From a name that a column had in `fit` to another that it has in the table.
        offset : str or list of str, optional
            The column that is added to the raw prediction, or one for each of several.

        Examples
        --------
        >>> import gbtrees, pandas as pd, sqlite3
        >>> X = pd.DataFrame({"town": ["Oslo", "Lima"] * 50, "rooms": [1, 2, 3, None] * 25})
        >>> model = gbtrees.GBTreesRegressor().fit(X, 100 + 50 * (X["town"] == "Oslo"))
        >>> database = sqlite3.connect(":memory:")
        >>> _ = X.to_sql("homes", database)
        >>> query = model.to_sql("homes", dialect="sqlite", keep=["town"])
        >>> town, price = database.execute(query).fetchone()
        >>> town, round(price, -1)
        ('Oslo', 150.0)
        """
        return sql.export(self._model, table, dialect, keep, rename, offset)

    def to_c(self, *, name: str = "gbtrees", offset: bool = False) -> str:
        """Return the whole model as one C99 file, which needs only the standard library.

        It defines ``int gbtrees_predict(const double *numbers, const char *const *texts, double
        *outputs)``, for one row. The comment at its top says where each column goes.

        Parameters
        ----------
        name : str, default="gbtrees"
            The start of its public identifiers, so that a program can link several models.
        offset : bool, default=False
            Whether to add last columns, which are added to the raw predictions.
        """
        return c.export(self._model, name, check("offset", offset, BOOLEAN))

    def save(self, path: PathOrFile) -> None:
        """Write the fitted estimator to one file of plain data, for `gbtrees.load`.

        Parameters
        ----------
        path : str, path or binary file
            A file at a path is replaced in one step.
        """
        self._model.save(path, self._PROBLEM.estimator, self._arguments())

    @property
    def params_(self) -> dict[str, Any]:
        """The parameters that a preset chooses, with every "auto" resolved."""
        return asdict(self._model.parameters)

    @property
    def n_iter_(self) -> int:
        """The rounds kept: those of the longest bag member."""
        return self._model.n_rounds

    @property
    def n_trees_(self) -> int:
        """The trees of all bag members together."""
        return len(self._model.rounds)

    @property
    def history_(self) -> dict[str, Array]:
        """After each round: the "train" loss, and for held-out rows "validation" and "score".

        Each is averaged over the bag members, and includes the rounds that early stopping tried and
        dropped. There is a "score" only if `scoring` is set.
        """
        return self._model.history

    @property
    def stream_(self) -> Any:
        """A frame with a row for each of the latest 1,000 batches of `partial_fit`.

        It has the batch's "rows", its "loss" before it was learned, and the "frozen_loss" of the
        model that no update has moved. The other columns say what the update did: see
        docs/online.md.
        """
        return stream_frame(self._model)

    @property
    def time_column_(self) -> str | None:
        """The name of the column that was taken to order the rows, or None."""
        model = self._model
        return None if model.forecast is None else model.schema.names[model.forecast.column]

    @property
    def forecast_(self) -> dict[str, Any] | None:
        """What the model does for rows that are later than those of `fit`, or None if nothing else.

        docs/time.md describes the keys.
        """
        return describe_forecast(self._model)

    @property
    def feature_importances_(self) -> Array:
        """Each input column's share of the total gain of the splits."""
        gains = self._model.column_gains()
        return gains / (gains.sum() or 1)

    @property
    def n_features_in_(self) -> int:
        """The number of columns of `X` in `fit`."""
        return len(self._model.schema.columns)

    @property
    def feature_names_in_(self) -> Array:
        """The names of the columns of `X` in `fit`, if they were all text."""
        schema = self._model.schema
        if not schema.named:
            raise AttributeError(
                "feature_names_in_ exists only if the columns of X had text names."
            )
        return np.array(schema.names, object)

    @classmethod
    def _get_param_names(cls) -> list[str]:
        """scikit-learn would inspect the constructor anew for each clone of a search."""
        if "_param_names" not in vars(cls):
            cls._param_names = super()._get_param_names()
        return list(cls._param_names)

    def set_params(self, **parameters: Any) -> Self:
        """Set parameters by name, as in scikit-learn. If one is unknown, none changes."""
        known = self._get_param_names()
        for name in parameters:
            if name not in known:
                raise ValueError(f"{type(self).__name__}: {advice_for(name, known)}")
        return super().set_params(**parameters)

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted_state" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        other.__dict__.update(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        if self.__sklearn_is_fitted__():
            state["_fitted_state"] = self._model.to_bytes(self._PROBLEM.estimator, arguments={})
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Not scikit-learn's, which would warn of its own version. A parameter that is newer than
        # the pickle gets its default.
        self.__dict__.update(self._DEFAULTS | migrate_arguments(state))
        if "_fitted_state" in state:
            stored = Model.from_bytes(state["_fitted_state"], "The pickled model")
            adopt(self, stored.model, "The pickled model")

    @property
    def _model(self) -> Model:
        try:
            return self._fitted_state
        except AttributeError:
            name = type(self).__name__
            raise NotFittedError(f"This {name} is not fitted yet. Call 'fit' first.") from None

    def _prediction_settings(self) -> PredictionSettings:
        try:
            return _settings_of(
                type(self).__name__, self.on_unseen, self.group_column, self.n_jobs, self.backend
            )
        except TypeError:  # whoever uses the argument that has no hash will say what is wrong
            return PredictionSettings(self._reader(), self.n_jobs)

    def _explained(self) -> ExplainedModel:
        model = self._model
        of_scores = {"ndcg_at": self.ndcg_at} if hasattr(self, "ndcg_at") else {}
        return ExplainedModel(model, model.task, self._reader(), self.n_jobs, of_scores)

    def _fit(
        self, given: RowArguments, validation: RowArguments, classes: Any = None, trial: Any = None
    ) -> None:
        """`validation` may be all None. The estimator changes once, at the end."""
        is_verbose = check("verbose", self.verbose, integer(-1) | BOOLEAN) > 0
        is_warm = check("warm_start", self.warm_start, BOOLEAN) and self.__sklearn_is_fitted__()
        pruning = pruning_listener(trial)
        offset_name = given.offset if is_source(given.X) and isinstance(given.offset, str) else None
        given = given.with_source_read(is_verbose)
        validation = validation.with_source_read(is_verbose)

        def open_listeners() -> list[Listener]:
            callbacks = stack.enter_context(calling_back(self, given, validation))
            bar = stack.enter_context(progress_bar(is_verbose))
            return [listener for listener in (callbacks, bar, pruning) if listener is not None]

        with ExitStack() as stack:  # the last callback must see the fitted estimator
            model = launch_fit(
                config_of(self),
                given,
                validation,
                previous=self._model if is_warm else None,
                classes=classes,
                make_scorer=partial(scorer_of, self),
                open_listeners=open_listeners,
            )
            if offset_name is not None:
                task = model.task._replace(roles={**model.task.roles, "offset": [offset_name]})
                model = model.with_same_splits(task=task)
            self._fitted_state = model
        if is_verbose:
            say_choices(model)

    def _scored_rows(self, given: RowArguments) -> RowArguments:
        """Return rows whose targets will be compared with their predictions, after checks."""
        given = given.with_source_read()
        given.require_same_order()
        self._model.require_offset(given.offset)
        return given


@lru_cache(maxsize=64, typed=True)
def _settings_of(
    owner: str, on_unseen: str, group_column: Any, n_jobs: int | None, backend: str
) -> PredictionSettings:
    """These are kept, since making them takes as long as walking a row down a hundred trees."""
    reader = Reader(owner, on_unseen, group_column=group_column)
    return PredictionSettings(reader, n_jobs, partial(predicting_backend, backend))


def model_of(estimator: GBTrees) -> Model:
    """Return what a fitted estimator has learned."""
    return estimator._model


def file_of(estimator: GBTrees) -> bytes:
    """Return what `save` writes."""
    return estimator._model.to_bytes(estimator._PROBLEM.estimator, estimator._arguments())


def adopt(estimator: GBTrees, model: Model, name: str = "The model") -> None:
    """Make `model` what the estimator has learned. An error calls it `name`."""
    with blaming(name):
        if not estimator._PROBLEM.allows(model.task):
            raise ValueError(f"its classes or link do not fit a {estimator._PROBLEM.estimator}")
    estimator._fitted_state = model
