"""What the estimators share: fitting, raw predictions, fitted attributes and storage."""

import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from gbtrees.data.accepts import Accepts, check, one_of
from gbtrees.data.reading import read_table
from gbtrees.data.row_order import require_same_order
from gbtrees.data.schema import Schema
from gbtrees.data.table import Table
from gbtrees.estimators.arguments import Given, offsets_of
from gbtrees.estimators.callbacks import CallbackSupportMixin, with_callbacks
from gbtrees.estimators.cores import count_threads
from gbtrees.estimators.explaining import Explaining
from gbtrees.estimators.exporting import Exporting
from gbtrees.estimators.fitting import fit_estimator
from gbtrees.estimators.foreign_names import naming_ours
from gbtrees.estimators.parameters import Parameterized, estimator
from gbtrees.estimators.placement import predict_logits
from gbtrees.estimators.state import Fitted, Stored, blaming, from_file, to_bytes
from gbtrees.estimators.targets import Target
from gbtrees.estimators.updating import Updating
from gbtrees.explain.forecasts import describe_forecast
from gbtrees.losses.custom import CUSTOM
from gbtrees.model.atomic_write import write_atomically
from gbtrees.ops.buckets import Array
from gbtrees.training.held_out import HeldOut
from gbtrees.training.sliced import Sliced


@estimator
class GBTrees(Explaining, Exporting, Updating, CallbackSupportMixin, Parameterized):
    _KIND: ClassVar[str]  # the name that a model file gives to this class and its subclasses
    _LOSSES: ClassVar[dict[str, tuple[str, ...]]]  # and the outputs that each may have
    _HAS_VECTOR_LEAVES: ClassVar[bool] = True

    _keeps_zones: bool = True  # whether `fit` reads a time by its local clock

    loss: Any = None

    @naming_ours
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
            Text, category, boolean and date columns and missing values need no preparation.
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
        """
        held = Given(X_val, y_val, sample_weight_val, groups_val, offset_val, "_val")
        fit_estimator(self, Given(X, y, sample_weight, groups, offset), held, trial=trial)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted estimator to one file of plain data, for `gbtrees.load`."""
        write_atomically(path, to_bytes(self._stored(self._fitted)))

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
        """After each round: the "train" loss, and for held-out rows "validation" and "score".

        Each is averaged over the bag members, and includes the rounds that early stopping tried and
        dropped. There is a "score" only if `scoring` is set.
        """
        curves = {name: curve for name, curve in self._fitted.fit.curves.items() if curve.size}
        started = np.unique(self._fitted.fit.model.members % self._fitted.fit.parameters.n_bags)
        return {name: curve[started].mean(axis=0) for name, curve in curves.items()}

    @property
    def time_column_(self) -> str | None:
        """The name of the column that was taken to order the rows, or None."""
        model = self._fitted.fit.model
        return (
            None if model.forecast is None else model.features.schema.names[model.forecast.column]
        )

    @property
    def forecast_(self) -> dict[str, Any] | None:
        """What the model does for rows that are later than those of `fit`, or None if nothing else.

        docs/time.md describes the keys.
        """
        return describe_forecast(self._fitted.fit.model)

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

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        other.__dict__.update(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        if self.__sklearn_is_fitted__():
            state["_fitted_state"] = to_bytes(Stored(self._KIND, {}, self._fitted))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Not scikit-learn's, which would warn of its own version. A parameter that is newer than
        # the pickle gets its default.
        self.__dict__.update(self._DEFAULTS | state)
        if "_fitted_state" in state:
            stored = from_file(io.BytesIO(state["_fitted_state"]), "The pickled model")
            self._adopt(stored.fitted, "The pickled model")

    def _stored(self, fitted: Fitted) -> Stored:
        arguments = {name: getattr(self, name) for name in self._DEFAULTS}
        return Stored(self._KIND, arguments, fitted)

    def _adopt(self, fitted: Fitted, name: str) -> None:
        """Take on the state that was read from the file `name`."""
        with blaming(name):
            is_wide = len(fitted.fit.model.link.base) > 1 and not self._HAS_VECTOR_LEAVES
            if is_wide or fitted.output not in self._LOSSES[fitted.loss]:
                raise ValueError(f"its classes or link do not fit a {self._KIND}")
            self._check_extras(fitted)
        self._fitted_state = fitted

    @property
    def _fitted(self) -> Fitted:
        try:
            return self._fitted_state
        except AttributeError:
            name = type(self).__name__
            raise NotFittedError(f"This {name} is not fitted yet. Call 'fit' first.") from None

    def _read(self, X: Any, fitted: Fitted | None = None) -> Table:
        return self._read_as(X, (fitted or self._fitted).fit.model.features.schema)

    def _read_as(self, X: Any, schema: Schema) -> Table:
        return read_table(X, schema, self.on_unseen, owner=type(self).__name__)

    def _raw(self, X: Any, fitted: Fitted, offset: Any = None) -> Array:
        """Predictions before the link, float64 ``[n_rows, logits_dimension]``."""
        model, table = fitted.fit.model, self._read(X, fitted)
        offsets = None if offset is None else _offsets(offset, X, table, fitted)
        return model.link.raw(predict_logits(self, model, table), offsets)

    def _staged_raw(self, X: Any, fitted: Fitted, offset: Any = None) -> Iterator[Array]:
        model, table = fitted.fit.model, self._read(X, fitted)
        stages, offsets = np.cumsum(np.bincount(model.rounds)), _offsets(offset, X, table, fitted)
        staged = model.predictor.staged_logits(table, stages, self._count_threads())
        return (model.link.raw(logits, offsets) for logits in staged)

    def _check_scored(self, given: Given) -> None:
        """Check rows whose targets will be compared with their predictions."""
        given.require_same_order()
        self._require_offset(given.offset)

    def _require_offset(self, offset: Any) -> None:
        if offset is None and self._fitted.fit.has_offset:
            raise ValueError(
                "The model was fitted with an offset, so rows that it is scored or trained on need "
                "theirs. Pass offset, or offset=0 if they have none. In a search or in "
                "cross_val_score, route it with set_score_request(offset=True)."
            )

    def _count_threads(self) -> int:
        return count_threads(self.n_jobs)

    def _loss_name(self) -> str:
        if isinstance(self.loss, str) and self.loss == CUSTOM in self._LOSSES:
            raise ValueError("A model file holds no code. Set loss to your function again.")
        accepts = one_of(*(name for name in self._LOSSES if name != CUSTOM))
        accepts = accepts | Accepts(callable, "a function") if CUSTOM in self._LOSSES else accepts
        return CUSTOM if callable(check("loss", self.loss, accepts)) else self.loss

    def _read_target(
        self, y: Any, n_rows: int, weights: Array | None, previous: Fitted | None, classes: Any
    ) -> tuple[Target, Array]:
        """How to read targets like `y`, and `y` so read."""
        raise NotImplementedError

    def _with_groups(self, given: Given) -> Given:
        return given

    def _learn_extras(
        self, fitted: Fitted, rows: Sliced, held_out: HeldOut | None, n_threads: int
    ) -> dict[str, Array]:
        return {}

    def _follow_extras(
        self, before: Fitted, after: Fitted, batch: HeldOut, n_threads: int
    ) -> Mapping[str, Array]:
        """Return the extras for `after`, given a stream's `batch` as `before` predicted it."""
        return before.extras

    @classmethod
    def _check_extras(cls, fitted: Fitted) -> None:
        """Raise ValueError unless extras that came from a file are sound."""


def _offsets(offset: Any, X: Any, table: Table, fitted: Fitted) -> Array | None:
    require_same_order(X=X, offset=offset)
    return offsets_of(offset, table.n_rows, len(fitted.fit.model.link.base), fitted.output)
