"""A fitted model: the whole of what `fit` learns. It predicts, saves and loads."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np

from gbtrees.data.accepts import BOOLEAN, FRACTION, check
from gbtrees.data.disk.sources import columns_named, is_source
from gbtrees.data.inputs.arguments import Reader, require_same_order
from gbtrees.data.inputs.targets import read_numbers
from gbtrees.data.profile import Profile
from gbtrees.data.stored import arrays_under, prefixed, require_sound, take
from gbtrees.data.table import Table
from gbtrees.model.calibration.conformal import Conformal
from gbtrees.model.calibration.survival import Baseline
from gbtrees.model.cores import ROWS_OF_ONE_THREAD, count_threads, threads_for
from gbtrees.model.ensemble import Ensemble
from gbtrees.model.file import container
from gbtrees.model.file.format import (
    CROSS_FIT,
    FAULTS,
    arguments_from_data,
    arguments_to_data,
    blaming,
    task_from_data,
    task_to_data,
)
from gbtrees.model.file.migrations import migrate
from gbtrees.model.file.places import PathOrFile, name_of, open_for_reading, write_to
from gbtrees.model.file.trees import pack_trees, unpack_trees
from gbtrees.model.forecast import Forecast, LaterRows
from gbtrees.model.gated_forecast import split_at_gate
from gbtrees.model.offsets import offset_columns, read_offset_columns
from gbtrees.model.parameters import Parameters
from gbtrees.model.predictions import PredictionSettings, Predicts
from gbtrees.model.record import TRAIN, TrainingRecord
from gbtrees.ops.arrays import Array
from gbtrees.tasks.distribution import Distribution
from gbtrees.tasks.losses.base import MAX_STATISTICS
from gbtrees.tasks.task import Task


class SavedModel(NamedTuple):
    """All that a model file holds."""

    model: "Model"
    estimator: str  # the name of its class
    arguments: dict[str, Any]  # of its constructor
    checkpoint: dict[str, Any] | None  # what identifies an unfinished fit
    version: int  # of the file


@dataclass(frozen=True, eq=False)
class Model(Ensemble, Predicts):
    """An ensemble, with what it predicts and what was learned after its trees.

    Estimators, `load_predictor` and the command only delegate to it. `predict` is inherited from
    `Predicts`, and calls `predict_raw`.
    """

    task: Task = field(kw_only=True)
    record: TrainingRecord = field(kw_only=True)
    forecast: Forecast | None = None  # for rows that are later than the training rows
    calibration: Conformal | Baseline | None = None  # for intervals and sets, or survival curves
    profile: Profile | None = None  # of the training rows
    importance_discount: Array | None = None  # float32 [column]: the share of its gain that held up

    @classmethod
    def from_ensemble(cls, ensemble: Ensemble, task: Task, record: TrainingRecord) -> Self:
        parts = {part.name: getattr(ensemble, part.name) for part in fields(Ensemble)}
        return cls(**parts, task=task, record=record)

    def to_ensemble(self) -> Ensemble:
        """Undo `from_ensemble`."""
        return Ensemble(**{part.name: getattr(self, part.name) for part in fields(Ensemble)})

    def with_levels(self, levels: Mapping[int, Sequence[str]]) -> Self:
        """Return this model with more levels in some columns, as far as they have room."""
        features = self.features.with_levels(levels)
        if (forecast := self.forecast) is None or features is self.features:
            return self.with_same_splits(features=features)
        admitted = {
            j: levels[j] for j in levels if features.schema.columns[j] != self.schema.columns[j]
        }
        of_shape = replace(forecast.shape.features.with_levels(admitted), schema=features.schema)
        forecast = replace(forecast, shape=forecast.shape.with_same_splits(features=of_shape))
        return self.with_same_splits(features=features, forecast=forecast)

    def with_record(self, **changes: Any) -> Self:
        """Return this model with changes to the record of its training."""
        return self.with_same_splits(record=replace(self.record, **changes))

    def with_learning(self, **changes: Any) -> Self:
        """Return this model with changes to where its trees stand in a stream."""
        return self.with_record(learning=replace(self.record.learning, **changes))

    @property
    def parameters(self) -> Parameters:
        return self.record.parameters

    @property
    def history(self) -> dict[str, Array]:
        """Each curve of the training, averaged over the boosted members that have trees."""
        curves = self.record.curves
        is_boosted: Any = ~np.isnan(curves[TRAIN]).all(axis=1)
        is_shown = is_boosted & np.isin(np.arange(len(is_boosted)), self.members)
        is_shown = is_shown if is_shown.any() else is_boosted
        return {name: curve[is_shown].mean(axis=0) for name, curve in curves.items() if curve.size}

    def column_gains(self) -> Array:
        """Return the total gain that is credited to each input column.

        Columns share a derived feature by what each gains alone. An equal share would credit a
        useless column with half of every difference that it is carried along in.
        """
        gains = self.feature_gains()
        if not self.features.are_the_columns:
            shares = self.features.source_shares()
            has_one_source = (shares > 0) @ np.ones(shares.shape[1]) == 1
            gains = gains @ self.features.source_shares((gains * has_one_source) @ shares)
        return gains if self.importance_discount is None else gains * self.importance_discount

    def require_offset(self, offset: Any) -> None:
        """Refuse to score or train on rows without an offset, if the model was fitted with one."""
        if offset is None and self.record.has_offset:
            raise ValueError(
                "The model was fitted with an offset, so rows that it is scored or trained on need "
                "theirs. Pass offset, or offset=0 if they have none. In a search or in "
                "cross_val_score, route it with set_score_request(offset=True)."
            )

    def read_offsets(self, offset: Any, X: Any, table: Table, reader: Reader) -> Array | None:
        """Return the offsets of the `table` that `X` gave: those passed, or else its columns'."""
        if offset is None:
            if not (self.record.has_offset and (columns := offset_columns(self.task))):
                return None
            offset = read_offset_columns(X, columns, reader.owner)
        elif is_source(X):
            offset = columns_named(X, offset, "offset")
        require_same_order(X=X, offset=offset)
        return self.task.read_offsets(offset, table.n_rows)

    def raw(self, table: Table, offsets: Array | None = None, n_threads: int = 1) -> Array:
        return self._raw_of(self.predictor.logits(table, n_threads), table, offsets, n_threads)

    def predict_raw(self, X: Any, settings: PredictionSettings, offset: Any = None) -> Array:
        return self._read_and_predict(X, settings, offset)[1]

    def staged_raw(self, X: Any, settings: PredictionSettings, offset: Any) -> Iterator[Array]:
        """Return `predict_raw` after each round."""
        table = settings.reader.read(X, self.schema)
        offsets = self.read_offsets(offset, X, table, settings.reader)
        stages = np.cumsum(np.bincount(self.rounds))
        n_threads = count_threads(settings.n_jobs)
        staged = self.predictor.staged_logits(table, stages, n_threads)
        later = self._predict_later(table, n_threads)
        return (self._blend(logits, later, offsets) for logits in staged)

    @property
    def has_distribution(self) -> bool:
        is_calibrated = isinstance(self.calibration, Conformal) and self.task.classes is None
        return is_calibrated or bool(self.task.output.parameter_names)

    def predict_distribution(
        self, X: Any, settings: PredictionSettings, offset: Any
    ) -> Distribution:
        table, raw = self._read_and_predict(X, settings, offset)
        return self.distribution(table, raw, threads_for(table.n_rows, settings.n_jobs))

    def distribution(self, table: Table, raw: Array, n_threads: int) -> Distribution:
        """Return that of the targets of some rows, from their `raw` predictions."""
        output = self.task.output
        if output.parameter_names:
            return output.distribution(raw)
        found = self._conformal.distribution(self.forecast, table, output.centres(raw), n_threads)
        return found.for_user(highest=1.0 if output.is_probability else np.inf)

    def predict_interval(
        self, X: Any, settings: PredictionSettings, coverage: Any, offset: Any
    ) -> Array:
        table, raw = self._read_and_predict(X, settings, offset)
        coverage = check("coverage", coverage, FRACTION)
        if self.task.output.parameter_names:
            return np.stack(self.task.output.distribution(raw).interval(coverage), axis=-1)
        centres = self.task.output.centres(raw)
        n_threads = threads_for(table.n_rows, settings.n_jobs)
        bounds = self._conformal.intervals(self.forecast, table, centres, coverage, n_threads)
        bounds[..., 0] = np.minimum(bounds[..., 0], centres)
        bounds[..., 1] = np.maximum(bounds[..., 1], centres)
        bounds = bounds.clip(0, 1) if self.task.output.is_probability else bounds
        return bounds[:, 0] if bounds.shape[1] == 1 else bounds

    def predict_set(
        self,
        X: Any,
        settings: PredictionSettings,
        coverage: Any,
        offset: Any,
        *,
        allow_empty: Any,
        by_class: Any,
    ) -> Array:
        table, raw = self._read_and_predict(X, settings, offset)
        probabilities = self.task.output.centres(raw)
        coverage = check("coverage", coverage, FRACTION)
        by_class = check("by_class", by_class, BOOLEAN)
        sets = self._conformal.sets(self.forecast, table, probabilities, coverage, by_class)
        if not check("allow_empty", allow_empty, BOOLEAN):
            sets[np.arange(len(sets)), probabilities.argmax(axis=1)] = True
        return sets

    def predict_survival(
        self, X: Any, settings: PredictionSettings, times: Any, offset: Any
    ) -> Array:
        raw = self.predict_raw(X, settings, offset)
        if not isinstance(self.calibration, Baseline):
            raise ValueError("This model is from an unfinished fit, so it has no baseline yet.")
        times = np.atleast_1d(times)
        return self.calibration.curves.survival(raw[:, 0], read_numbers(times, len(times), "times"))

    def save(
        self,
        path: PathOrFile,
        estimator: str,
        arguments: Mapping[str, Any],
        checkpoint: dict[str, Any] | None = None,
    ) -> None:
        """Write `to_bytes` to a file, replacing any that is there in one step."""
        write_to(path, self.to_bytes(estimator, arguments, checkpoint))

    def to_bytes(
        self, estimator: str, arguments: Mapping[str, Any], checkpoint: dict[str, Any] | None = None
    ) -> bytes:
        """Return the file of a `SavedModel`. The same model always gives the same bytes."""
        record = self.record
        if not checkpoint:  # progress counts trees, which `compress` may have dropped since
            record = replace(record, progress=(), plan=None)
        ensemble_header, arrays = self.to_data()
        record_header, history = record.to_data()
        header = {
            "estimator": estimator,
            "arguments": arguments_to_data(arguments, record.seed),
            "checkpoint": checkpoint,
            **task_to_data(self.task),
            **record_header,
            "model": ensemble_header,
        }
        if self.forecast is not None:
            header["forecast"], forecast_arrays = self.forecast.to_data()
            arrays |= prefixed("forecast/", forecast_arrays)
        for part in (self.profile, self.calibration):
            arrays |= {} if part is None else part.to_arrays()
        if self.importance_discount is not None:
            arrays["trust"] = self.importance_discount
        return container.pack(header, pack_trees(arrays) | history)

    @classmethod
    def load(cls, path: PathOrFile, name: str | None = None) -> SavedModel:
        """Raise ValueError, calling the file `name`, unless it holds a sound model."""
        with open_for_reading(path) as file, blaming(name or name_of(path)):
            return cls.from_file_contents(*container.unpack(file))

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> SavedModel:
        """As `load`, from the bytes of a file."""
        with blaming(name):
            return cls.from_file_contents(*container.unpack(io.BytesIO(data)))

    @classmethod
    def from_file_contents(cls, header: dict[str, Any], arrays: dict[str, Array]) -> SavedModel:
        """Return what a container of any version held. Kernels check no bounds, so this must."""
        if header["estimator"] == CROSS_FIT:
            raise container.FormatError("holds the result of cross_fit. Save one of its models")
        migrate(header, arrays)
        unpack_trees(arrays)
        ensemble = Ensemble.from_data(header["model"], arrays)
        forecast = None
        if header.get("gate") is not None:
            ensemble, forecast = split_at_gate(ensemble, header["gate"])
        elif "forecast" in header:
            forecast_arrays = arrays_under(arrays, "forecast/")
            forecast = Forecast.from_data(header["forecast"], forecast_arrays, ensemble)
        record = TrainingRecord.from_data(header, arrays, ensemble)
        task = task_from_data(header, n_logits=len(ensemble.link.base))
        # Training writes a line of buckets for each statistic that the loss gives.
        shape_blocks = () if forecast is None else forecast.shape.features.blocks
        for block in ensemble.features.blocks + shape_blocks:
            do_fit = block.fits_targets(min(task.n_targets, MAX_STATISTICS))
            require_sound(do_fit, f"its {block.kind} features do not fit its target")
        do_fit = all(len(limits) == task.n_targets for limits in record.error_limits or ())
        require_sound(do_fit, "its limits on errors do not fit its target")
        has_profile = bool(arrays_under(arrays, "profile/"))
        model = replace(
            cls.from_ensemble(ensemble, task, record),
            forecast=forecast,
            calibration=_read_calibration(arrays, ensemble, task),
            profile=Profile.from_arrays(arrays, ensemble.schema) if has_profile else None,
            importance_discount=_read_discounts(arrays, len(ensemble.schema.columns)),
        )
        return SavedModel(
            model=model,
            estimator=str(header["estimator"]),
            arguments=arguments_from_data(header["arguments"]),
            checkpoint=header["checkpoint"] and dict(header["checkpoint"]),
            version=header["version"],
        )

    @property
    def _conformal(self) -> Conformal:
        if isinstance(self.calibration, Conformal):
            return self.calibration
        raise ValueError(
            "Intervals, sets and distributions are calibrated on rows that fit held out, and this "
            "model has no calibration. "
            'Nothing is held out under preset="plain", with early_stopping=False, or '
            "below 10 rows, and an imported model has none. Fit with early_stopping=True, or pass "
            "X_val and y_val."
        )

    def _read_and_predict(
        self, X: Any, settings: PredictionSettings, offset: Any
    ) -> tuple[Table, Array]:
        table = settings.reader.read(X, self.features.schema)
        offset = offset if settings.offset is None else settings.offset
        offsets = None
        if offset is not None or self.record.has_offset:
            offsets = self.read_offsets(offset, X, table, settings.reader)
        n_threads = 1
        if table.n_rows <= ROWS_OF_ONE_THREAD:  # which is too few for any device
            logits = self.predictor.logits(table, n_threads)
        else:
            n_threads = count_threads(settings.n_jobs)
            logits = self._logits_on_backend(table, settings, n_threads)
        return table, self._raw_of(logits, table, offsets, n_threads)

    def _logits_on_backend(self, table: Table, settings: PredictionSettings, n_threads: int) -> Any:
        if settings.choose_backend is None:
            return self.predictor.logits(table, n_threads)
        return settings.choose_backend(table.n_rows).predict(self, table, n_threads)

    def _raw_of(self, logits: Array, table: Table, offsets: Array | None, n_threads: int) -> Array:
        if self.forecast is None:
            return self.link.raw(logits, offsets)
        return self._blend(logits, self._predict_later(table, n_threads), offsets)

    def _predict_later(self, table: Table, n_threads: int) -> LaterRows | None:
        return None if self.forecast is None else self.forecast.predict_later(table, n_threads)

    def _blend(self, logits: Array, later: LaterRows | None, offsets: Array | None) -> Array:
        """Return the raw predictions for the ordinary trees' `logits`."""
        if later is None or self.forecast is None:
            return self.link.raw(logits, offsets)
        raw = self.forecast.blend(self.link.raw(logits), later)
        return raw if offsets is None else raw + offsets


def _read_calibration(
    arrays: Mapping[str, Array], ensemble: Ensemble, task: Task
) -> Conformal | Baseline | None:
    if (time_model := task.loss_class.time_model) is not None:
        return Baseline.from_arrays(arrays, time_model)
    try:
        return Conformal.from_arrays(arrays, ensemble, task)
    except KeyError as error:
        raise ValueError(f"its calibration lacks {error}") from error
    except FAULTS as error:
        raise ValueError(f"in its calibration, {error}") from error


def _read_discounts(arrays: Mapping[str, Array], n_columns: int) -> Array | None:
    if "trust" not in arrays:
        return None
    discounts = take(arrays, "trust", "float32", (n_columns,))
    require_sound(0 < discounts.min() <= discounts.max() <= 1, "a discount is out of range")
    return discounts
