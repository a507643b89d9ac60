"""From the arguments of `fit` to `fit_model`: reading them, and choosing where the fit runs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, cast

import numpy as np

from gbtrees.backends.dask.partitions import is_collection
from gbtrees.backends.registry import check_cluster, dask_module, local_backend, open_cluster
from gbtrees.data.inputs.arguments import Reader, RowArguments
from gbtrees.data.slices import PerSlice
from gbtrees.model.model import Model
from gbtrees.ops.runtime.memory import memory_limit
from gbtrees.tasks.losses.base import Loss
from gbtrees.tasks.targets import Labels
from gbtrees.training.arguments import Loader, in_one_part, read_arguments
from gbtrees.training.checkpoints import checkpointing, config_for_resuming, rescuing
from gbtrees.training.config import Clock, Config, Context
from gbtrees.training.dataset import Dataset, Part, Scorer, TrainingData
from gbtrees.training.duplicates import group_aggregated_rows
from gbtrees.training.fit import fit_model
from gbtrees.training.listeners import Journal, Listener
from gbtrees.training.preparation.text_scores import awaiting_texts
from gbtrees.training.start import Start

_BYTES_PER_LOGIT = 12  # it, its gradient and its Hessian
_NEGLIGIBLE_BYTES = 1 << 28


class ScorerMaker(Protocol):
    """Only the estimator can make the scorer. `parts` are those of the rows that it will score."""

    def __call__(self, data: TrainingData, parts: PerSlice[RowArguments]) -> Scorer | None: ...


def launch_fit(
    config: Config,
    given: RowArguments,
    validation: RowArguments,
    *,
    previous: Model | None,
    classes: Any,
    make_scorer: ScorerMaker,
    open_listeners: Callable[[], list[Listener]],
) -> Model:
    """Return the model. `validation` may be all None, and `previous` is a warm start's model.

    The listeners are opened only once the rows have been read without an error.
    """
    clock = Clock(config.time_limit)
    config = config_for_resuming(config)
    start = Start.of(config, previous)
    journal = Journal()  # stays empty, except on a cluster

    def read(load: Loader) -> TrainingData:
        loaded = []

        def load_and_keep(arguments: RowArguments, reader: Reader) -> Any:
            loaded.append(load(arguments, reader))
            return loaded[-1]

        schema = None if previous is None else awaiting_texts(previous.schema)
        data = read_arguments(
            config,
            given,
            validation,
            previous=previous,
            schema=schema,
            classes=classes,
            load=load_and_keep,
        )
        if isinstance(data.target, Labels) and given.sample_weight is not None:
            data = replace(data, rows=group_aggregated_rows(data.rows, config.tuning))
        if data.target.loss.is_groupwise and not any(data.rows.parts.collect(_has_preference)):
            raise ValueError(
                "In every group all rows have the same relevance, so there is nothing to rank. "
                "groups must give each row's query, within which y differs."
            )
        scored_parts, _ = loaded[-1]  # the validation rows, if there are any
        return replace(data, scorer=make_scorer(data, scored_parts))

    def run(data: TrainingData, context: Context) -> Model:
        with checkpointing(data, config, context, start) as (context, resumed):
            resumed = resumed.resuming(journal.snapshot(), is_from_file=False)
            return fit_model(data, config, context, resumed)

    # Dask collections are read on the workers. Any other input is read here, into one part.
    local = None if any(map(is_collection, (*given, *validation))) else read(in_one_part)
    if local is not None and config.cluster is None:  # the usual fit; the rest is for clusters
        _check_memory(local.rows, local.task.n_logits)
        backend = local_backend(config.backend, config.mixed_precision)
        return run(local, Context(backend, config.n_threads, clock, open_listeners()))

    def attempt(session: Any) -> Model:
        """On a cluster a fit may take several attempts, each of which resumes the last."""
        if local is None:
            data = read(
                lambda *arguments: dask_module("loading").load_arguments(session, *arguments)
            )
        else:
            data = _send(local, session)
        _check_for_cluster(data)
        if journal.listeners is None:
            journal.listeners = open_listeners()
        return run(data, Context(session, config.n_threads, clock, [journal], is_on_cluster=True))

    check_cluster(config.cluster, backend=config.backend, mixed_precision=config.mixed_precision)
    if local is not None:
        _check_loss_for_cluster(local.target.loss)
    with rescuing(config, journal), open_cluster(config.cluster) as cluster:
        return cast(Model, cluster.run_with_retries(attempt, lambda: journal.n_rounds))


def _has_preference(part: Part) -> bool:
    """Return whether two rows of some group have different targets."""
    if part.groups is None:
        return True
    one_of_each = np.empty(part.groups.max() + 1, part.y.dtype)
    one_of_each[part.groups] = part.y
    return bool((part.y != one_of_each[part.groups]).any())


def _send(data: TrainingData, session: Any) -> TrainingData:
    """Return rows that were read in this process, shared out among a session's workers."""
    loading = dask_module("loading")

    def send(rows: Dataset) -> Dataset:
        whole = rows.gather()
        cuts = loading.run_starts(whole.groups) if data.target.loss.is_groupwise else None
        workers, spans = loading.share_out(session, len(whole), cuts)
        parts = spans.map(lambda span: whole.take(np.arange(span.start, span.stop)))
        return Dataset(workers.map(lambda _, part: part, parts), rows.schema)

    validation = None if data.validation is None else send(data.validation)
    return replace(data, rows=send(data.rows), validation=validation)


def _check_loss_for_cluster(loss: Loss) -> None:
    if not (loss.is_of_rows or loss.is_groupwise):
        raise ValueError(
            f"loss={loss.name!r} needs all the rows in one process, so it cannot train on a "
            "cluster. Choose another loss, or pass data in memory and leave cluster unset."
        )


def _check_for_cluster(data: TrainingData) -> None:
    _check_loss_for_cluster(data.target.loss)
    for name, rows in {"X": data.rows, "X_val": data.validation}.items():
        if rows is not None and data.target.loss.is_groupwise:
            groups = rows.parts.join(lambda part: np.unique(part.groups))
            if len(np.unique(groups)) < len(groups):
                raise ValueError(
                    f"On a cluster, the rows of a query must be adjacent. Sort {name} by query."
                )


def _check_memory(rows: Dataset, n_logits: int) -> None:
    """Refuse a fit that cannot fit in memory, before the system kills the process for it.

    Only the least that a fit needs is counted, so one that would succeed is not refused.
    """
    n_numbers = sum(column.kind != "category" for column in rows.schema.columns)
    needed = len(rows) * n_numbers  # a byte for each bucket
    if needed > _NEGLIGIBLE_BYTES and not rows.stays_sparse and needed > (limit := memory_limit()):
        raise ValueError(
            f"{len(rows):,} rows of {n_numbers:,} features need at least {needed / 1e9:,.1f} GB to "
            f"train on, but this process may use {limit / 1e9:,.1f} GB. Use fewer of either, a "
            "sparse matrix with no declared category, or a cluster."
        )
    needed = _BYTES_PER_LOGIT * len(rows) * n_logits
    if needed > _NEGLIGIBLE_BYTES and needed > (limit := memory_limit()):
        raise ValueError(
            f"{len(rows):,} rows with {n_logits:,} classes or outputs need at least "
            f"{needed / 1e9:,.1f} GB to train on, but this process may use {limit / 1e9:,.1f} GB. "
            "If y is a quantity, use GBTreesRegressor. Otherwise use fewer rows, or a cluster."
        )
