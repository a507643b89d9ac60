"""From an estimator's settings and the arguments of `fit` to a finished, calibrated model."""

import math
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from gbtrees.backends.dask.partitions import is_collection
from gbtrees.backends.protocol import Backend
from gbtrees.backends.registry import dask_module, open_cluster
from gbtrees.data.accepts import POSITIVE, check, one_of
from gbtrees.data.inputs.arguments import Reader, RowArguments
from gbtrees.data.slices import PerSlice
from gbtrees.model.editing import past_only
from gbtrees.model.model import Model
from gbtrees.tasks.losses.base import Loss
from gbtrees.tasks.targets import Labels
from gbtrees.training.arguments import Reading, read_arguments
from gbtrees.training.bag import Scorer
from gbtrees.training.calibration import calibrate
from gbtrees.training.checkpoints import checkpointing, rescuing, settings_for_resuming
from gbtrees.training.clock import Clock
from gbtrees.training.dataset import TINY_ROWS
from gbtrees.training.fit import fit
from gbtrees.training.folds import Splitter
from gbtrees.training.job import Job
from gbtrees.training.listeners import Journal, Listener
from gbtrees.training.online.growth import stream_of
from gbtrees.training.online.stream_rows import RecentRows, StreamRows
from gbtrees.training.preparation.prepare import awaiting_texts, prepare
from gbtrees.training.settings import Settings, draw_seed
from gbtrees.training.sliced_dataset import SlicedDataset

_BYTES_PER_LOGIT = 12  # it, its gradient and its Hessian
_NEGLIGIBLE = 1 << 28
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


_LOSES_UPDATES = (
    "warm_start goes on with the trees for the period of the first fit, so what partial_fit has "
    "learned of later rows is lost. Go on with partial_fit, or fit anew on all the rows."
)


class Hooks(NamedTuple):
    """What only the estimator can make. Both are called once the rows have been read."""

    open_listeners: Callable[[], list[Listener]]
    make_scorer: Callable[[Reading, PerSlice[RowArguments] | None], Scorer | None]


def fit_model(
    settings: Settings,
    given: RowArguments,
    held: RowArguments,
    hooks: Hooks,
    previous: Model | None = None,
    classes: Any = None,
) -> Model:
    """Return the model. `held` is the validation rows, or all None, and `previous` a warm start."""
    fitting = _Fitting(settings, hooks, previous)
    schema = None if previous is None else awaiting_texts(previous.schema)
    read = partial(
        _read,
        fitting.reading_settings,
        given,
        held,
        previous=previous,
        schema=schema,
        classes=classes,
    )
    if any(map(is_collection, (*given, *held))):
        settings.check_cluster()
        return fitting.train_on_cluster(partial(_load, read, hooks))
    scorer = hooks.make_scorer(reading := read(), None)
    if settings["cluster"] is None:
        _check_memory(reading.data, reading.task.n_logits)
        backend = settings.local_backend()
        return fitting.train(reading, scorer, backend, hooks.open_listeners())
    settings.check_cluster()
    _check_loss_for_cluster(reading.target.loss)
    return fitting.train_on_cluster(lambda session: (_send(reading, session), scorer))


def _read(settings: Settings, given: RowArguments, held: RowArguments, **options: Any) -> Reading:
    reading = read_arguments(settings, given, held, **options)
    if isinstance(reading.target, Labels) and given.sample_weight is not None:
        return reading._replace(data=Splitter(reading.data).with_twins_grouped().data)
    return reading


class _Fitting:
    """One call of `fit`. On a cluster it may take several attempts, each resuming the last."""

    def __init__(self, settings: Settings, hooks: Hooks, previous: Model | None) -> None:
        self._settings, self._hooks, self._previous = settings, hooks, previous
        self.reading_settings = settings_for_resuming(settings)
        self._parameters, self._n_threads = settings.parameters, settings.n_threads
        check("on_unseen", settings["on_unseen"], one_of("ignore", "warn", "raise"))
        self._clock = Clock(check("time_limit", settings["time_limit"], POSITIVE | one_of(None)))
        self._seed, self._journal = draw_seed(settings["random_state"]), Journal()
        if previous is not None and not isinstance(settings["random_state"], int | np.integer):
            self._seed = previous.record.seed  # or hold-outs would move onto rows trained on

    def train_on_cluster(self, place: Callable[[Any], tuple[Reading, Scorer | None]]) -> Model:
        """`place` puts the rows on the workers of a session, and also gives their scorer."""
        journal = self._journal

        def attempt(session: Backend) -> Model:
            reading, scorer = place(session)
            _check_loss_for_cluster(reading.target.loss)
            for data, suffix in ((reading.data, ""), (reading.validation, "_val")):
                if data is not None and reading.target.loss.is_groupwise:
                    _require_whole_groups(data, suffix)
            if journal.listeners is None:
                journal.listeners = self._hooks.open_listeners()
            return self.train(reading, scorer, session, [journal])

        with rescuing(self._settings, journal), open_cluster(self._settings["cluster"]) as cluster:
            return cast(Model, cluster.run_with_retries(attempt, lambda: journal.n_rounds))

    def train(
        self, reading: Reading, scorer: Scorer | None, backend: Backend, listeners: list[Listener]
    ) -> Model:
        settings, data, validation = self._settings, reading.data, reading.validation
        job = Job(
            loss=reading.target.loss,
            parameters=self._parameters,
            constraints=reading.constraints,
            seed=self._seed,
            n_threads=self._n_threads,
            backend=backend,
            task=reading.task,
            scorer=scorer,
            listeners=listeners,
            clock=self._clock,
            previous=self._previous and _without_forecast(self._previous),
            time_column=self.reading_settings.time_column(data, reading.constraints),
        )
        with ExitStack() as stack:
            if settings["checkpoint_dir"] is not None:
                job = stack.enter_context(checkpointing(settings, job, data, validation))
            if (snapshot := self._journal.snapshot()) is not None:
                job = replace(job, resumed=snapshot, has_own_functions=False)
            earlier = job.resumed or job.previous
            data, validation = prepare(
                data, validation, job.loss, job.seed, None if earlier is None else earlier.schema
            )
            model, held_out = fit(data, validation, job)
        model = model.with_record(stream=stream_of(model, len(data)))
        if not self._parameters.is_plain and len(data) < TINY_ROWS and job.previous is None:
            rows = RecentRows().adding(data.gather().recoded(model.schema))
            model = model.with_record(stream_rows=StreamRows(rows))
        return calibrate(model, data, held_out, self._n_threads)


def _without_forecast(model: Model) -> Model:
    """A warm start goes on with the trees for the past, and then learns the forecast anew."""
    if model.forecast is not None and model.forecast.is_updated:
        warnings.warn(_LOSES_UPDATES, stacklevel=2)
    return past_only(model)


def _load(
    read: Callable[..., Reading], hooks: Hooks, session: Any
) -> tuple[Reading, Scorer | None]:
    """Return Dask collections, read on a session's workers, and their scorer."""
    loaded = []

    def load(given: RowArguments, reader: Reader) -> Any:
        loaded.append(dask_module("loading").load_arguments(session, given, reader))
        return loaded[-1]

    reading = read(load=load)
    scored, _ = loaded[-1]  # the validation rows if there are any
    return reading, hooks.make_scorer(reading, scored)


def _send(reading: Reading, session: Any) -> Reading:
    """Return rows that were read in this process, shared out among a session's workers."""
    loading, keeps_groups = dask_module("loading"), reading.target.loss.is_groupwise

    def send(whole: SlicedDataset) -> SlicedDataset:
        data = whole.gather()
        cuts = loading.run_starts(data.groups) if keeps_groups else None
        workers, spans = loading.share_out(session, len(data), cuts)
        parts = spans.map(lambda span: data.take(np.arange(span.start, span.stop)))
        return SlicedDataset(workers.map(lambda _, part: part, parts), whole.schema)

    validation = None if reading.validation is None else send(reading.validation)
    return reading._replace(data=send(reading.data), validation=validation)


def _check_loss_for_cluster(loss: Loss) -> None:
    if not (loss.is_of_rows or loss.is_groupwise):
        raise ValueError(
            f"loss={loss.name!r} needs all the rows in one process, so it cannot train on a "
            "cluster. Choose another loss, or pass data in memory and leave cluster unset."
        )


def _require_whole_groups(data: SlicedDataset, suffix: str) -> None:
    groups = data.parts.join(lambda part: np.unique(part.groups))
    if len(np.unique(groups)) < len(groups):
        raise ValueError(
            f"On a cluster, the rows of a query must be adjacent. Sort X{suffix} by its queries."
        )


def _check_memory(data: SlicedDataset, n_logits: int) -> None:
    """Refuse a fit that cannot fit in memory, before the system kills the process for it.

    Only the least that a fit needs is counted, so one that would succeed is not refused.
    """
    n_rows, n_numbers = len(data), sum(column.kind != "category" for column in data.schema.columns)
    needed = n_rows * n_numbers  # a byte for each bucket
    if needed > _NEGLIGIBLE and not data.stays_sparse and needed > (limit := _memory_limit()):
        raise ValueError(
            f"{n_rows:,} rows of {n_numbers:,} features need at least {needed / 1e9:,.1f} GB to "
            f"train on, but this process may use {limit / 1e9:,.1f} GB. Use fewer of either, a "
            "sparse matrix with no declared category, or a cluster."
        )
    needed = _BYTES_PER_LOGIT * n_rows * n_logits
    if needed > _NEGLIGIBLE and needed > (limit := _memory_limit()):
        raise ValueError(
            f"{n_rows:,} rows with {n_logits:,} classes or outputs need at least "
            f"{needed / 1e9:,.1f} GB to train on, but this process may use {limit / 1e9:,.1f} GB. "
            "If y is a quantity, use GBTreesRegressor. Otherwise use fewer rows, or a cluster."
        )


def _memory_limit() -> float:
    """Return the least of the machine's memory, the container's limit and the process's own."""
    limits = [math.inf]
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    with suppress(ImportError):
        import resource

        limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)
