"""What the estimators share: fitting, raw predictions, fitted attributes and storage."""

import io
import os
from collections.abc import Iterator
from dataclasses import asdict, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from gbtrees.data.reading import learn_table, read_table
from gbtrees.data.schema import Schema
from gbtrees.data.table import Table
from gbtrees.data.targets import read_groups, read_weights
from gbtrees.estimators.cores import count_threads
from gbtrees.estimators.explaining import Explaining
from gbtrees.estimators.exporting import Exporting
from gbtrees.estimators.parameters import Parameterized, draw_seed, estimator
from gbtrees.estimators.placement import open_backend, predict_logits
from gbtrees.estimators.progress import progress_bar
from gbtrees.estimators.state import Fitted, Stored, from_file, to_bytes
from gbtrees.estimators.targets import Target
from gbtrees.model.container import write_atomically
from gbtrees.ops.buckets import Array
from gbtrees.training.dataset import Dataset
from gbtrees.training.fit import Job, fit
from gbtrees.training.parameters import BOOLEAN, check, integer, one_of, read_parameters


@estimator
class GBTrees(Explaining, Exporting, Parameterized):
    _KIND: ClassVar[str]  # the name that a model file gives to this class and its subclasses
    _LOSSES: ClassVar[tuple[str, ...]]

    loss: str

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Fit the model. If this fails, the estimator stays as it was.

        Parameters
        ----------
        X : frame, array or sparse matrix of shape (n_rows, n_columns)
            Text, category, boolean and date columns and missing values need no preparation.
        y : array-like of shape (n_rows,)
        sample_weight : array-like of shape (n_rows,), optional
            A weight of k counts as k rows. Weights with a mean below 1 are scaled up to 1.
        groups : array-like of shape (n_rows,), optional
            Rows of one group stay together in hold-outs and in category statistics.
        X_val, y_val, sample_weight_val : optional
            Rows to record the loss on and to stop on, instead of holding any of `X` out.
        """
        parameters, n_threads = read_parameters(vars(self)), count_threads(self.n_jobs)
        check("loss", self.loss, one_of(*self._LOSSES))
        check("on_unseen", self.on_unseen, one_of("ignore", "warn", "raise"))
        verbose = check("verbose", self.verbose, integer(-1) | BOOLEAN) > 0
        is_warm = check("warm_start", self.warm_start, BOOLEAN) and self.__sklearn_is_fitted__()
        previous = self._fitted if is_warm else None
        seed = draw_seed(self.random_state)
        if previous is not None and not isinstance(self.random_state, int | np.integer):
            seed = previous.fit.seed  # or the hold-outs would move onto rows already trained on

        table = (
            self._read(X) if is_warm else learn_table(X, self.categorical_features, sample_weight)
        )
        data, target = self._read_target(
            table, y, read_weights(sample_weight, table.n_rows), previous
        )
        data = replace(data, groups=read_groups(groups, table.n_rows))
        validation = self._read_validation(table.schema, target, X_val, y_val, sample_weight_val)
        with progress_bar(verbose) as on_round, open_backend(self) as backend:
            job = Job(
                target.loss,
                parameters,
                seed,
                n_threads,
                backend,
                on_round,
                previous and previous.fit,
            )
            self._fitted_state = Fitted(fit(data, validation, job), self.loss, target.classes)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted estimator to one file of plain data, for `gbtrees.load`."""
        arguments = {field.name: getattr(self, field.name) for field in fields(self)}
        write_atomically(path, to_bytes(Stored(self._KIND, arguments, self._fitted)))

    @property
    def params_(self) -> dict[str, Any]:
        """The parameters that shaped the model, with every "auto" resolved."""
        return asdict(self._fitted.fit.parameters)

    @property
    def n_iter_(self) -> int:
        """The rounds kept: those of the longest bag member."""
        return self._fitted.fit.model.n_rounds

    @property
    def n_trees_(self) -> int:
        """The trees of all bag members together."""
        return len(self._fitted.fit.model.rounds)

    @property
    def history_(self) -> dict[str, Array]:
        """The "train" loss, and the "validation" loss if rows were held out, after each round.

        It is log loss or RMSE, averaged over the bag members, and includes the rounds that early
        stopping tried and dropped.
        """
        record = self._fitted.fit
        curves = {"train": record.training_losses, "validation": record.held_out_losses}
        return {name: losses.mean(axis=0) for name, losses in curves.items() if losses.size}

    @property
    def feature_importances_(self) -> Array:
        """Each input column's share of the total gain of the splits."""
        gains = self._fitted.fit.model.column_gains()
        return gains / (gains.sum() or 1)

    @property
    def n_features_in_(self) -> int:
        return len(self._fitted.fit.model.features.schema.columns)

    @property
    def feature_names_in_(self) -> Array:
        schema = self._fitted.fit.model.features.schema
        if not schema.named:
            raise AttributeError(
                "feature_names_in_ exists only if the columns of X had text names."
            )
        return np.array(schema.names, object)

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted_state" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        if self.__sklearn_is_fitted__():
            state["_fitted_state"] = to_bytes(Stored(self._KIND, {}, self._fitted))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Not scikit-learn's, which would warn of its own version. A parameter that is newer than
        # the pickle gets its default.
        self.__dict__.update({field.name: field.default for field in fields(self)} | state)
        if "_fitted_state" in state:
            stored = from_file(io.BytesIO(state["_fitted_state"]), "The pickled model")
            self._fitted_state = stored.fitted

    @property
    def _fitted(self) -> Fitted:
        try:
            return self._fitted_state
        except AttributeError:
            name = type(self).__name__
            raise NotFittedError(f"This {name} is not fitted yet. Call 'fit' first.") from None

    def _read(self, X: Any, fitted: Fitted | None = None) -> Table:
        schema = (fitted or self._fitted).fit.model.features.schema
        return read_table(X, schema, self.on_unseen, owner=type(self).__name__)

    def _raw(self, X: Any, fitted: Fitted) -> Array:
        """Predictions before the link, float64 ``[n_rows, logits_dimension]``."""
        model = fitted.fit.model
        return model.link.raw(predict_logits(self, model, self._read(X, fitted)))

    def _staged_raw(self, X: Any, fitted: Fitted) -> Iterator[Array]:
        model, table = fitted.fit.model, self._read(X, fitted)
        stages = np.cumsum(np.bincount(model.rounds))
        return map(
            model.link.raw, model.predictor.staged_logits(table, stages, self._count_threads())
        )

    def _count_threads(self) -> int:
        return count_threads(self.n_jobs)

    def _read_validation(
        self, schema: Schema, target: Target, X_val: Any, y_val: Any, weights: Any
    ) -> Dataset | None:
        if X_val is None and y_val is None and weights is None:
            return None
        if X_val is None or y_val is None:
            raise ValueError("Validation needs both X_val and y_val, but one of them is None.")
        try:
            table = read_table(X_val, schema, self.on_unseen, owner=type(self).__name__)
        except ValueError as error:
            raise ValueError(f"In X_val: {error}") from error
        weights = read_weights(weights, table.n_rows, "sample_weight_val")
        return target.dataset(table, y_val, weights, "y_val")

    def _read_target(
        self, table: Table, y: Any, weights: Array | None, previous: Fitted | None
    ) -> tuple[Dataset, Target]:
        """The training rows, and how to read more like them."""
        raise NotImplementedError
