"""An estimator's `fit`: its parameters and arguments become a job, and the result its state."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from gbtrees.backends.cluster.partitions import is_collection
from gbtrees.backends.rows import Backend
from gbtrees.data.accepts import BOOLEAN, check, integer, one_of
from gbtrees.data.reading import learn_table
from gbtrees.data.schema import Schema
from gbtrees.data.slices import Slices
from gbtrees.data.targets import groups_of_twins, read_weights
from gbtrees.estimators.arguments import (
    Given,
    Reading,
    constraints_of,
    dataset_of,
    has_validation,
    time_column_of,
)
from gbtrees.estimators.callbacks import calling_back
from gbtrees.estimators.checkpoints import checkpointing, reader_for_resuming, rescuing
from gbtrees.estimators.cores import count_threads
from gbtrees.estimators.memory import check_memory
from gbtrees.estimators.parameters import draw_seed
from gbtrees.estimators.placement import cluster_support, local_backend
from gbtrees.estimators.progress import progress_bar
from gbtrees.estimators.pruning import pruning_listener
from gbtrees.estimators.recovery import Journal
from gbtrees.estimators.scoring import scorer_of
from gbtrees.estimators.state import Fitted
from gbtrees.estimators.targets import Labels, Target
from gbtrees.model.gates import past_only
from gbtrees.training.batches import RecentRows
from gbtrees.training.constraints import Constraints
from gbtrees.training.dataset import TINY_ROWS, Dataset
from gbtrees.training.fit import Job, fit
from gbtrees.training.parameters import AUTO, read_parameters
from gbtrees.training.preparation import awaiting_texts, prepare
from gbtrees.training.record import Fit, Listener
from gbtrees.training.sliced import Sliced
from gbtrees.training.stream_growth import stream_of

if TYPE_CHECKING:
    from gbtrees.estimators.base import GBTrees

_LOSES_UPDATES = (
    "warm_start goes on with the trees for the period of the first fit, so what partial_fit has "
    "learned of later rows is lost. Go on with partial_fit, or fit anew on all the rows."
)


def fit_estimator(
    estimator: "GBTrees", given: Given, held: Given, classes: Any = None, trial: Any = None
) -> None:
    """`held` is the validation rows, or all None. The estimator changes in one step, at the end."""
    is_lazy = any(map(is_collection, (*given, *held)))
    with ExitStack() as stack:
        fitting = _Fitting(estimator, given, held, stack, pruning_listener(trial))
        arguments = fitting.reader, given, held, fitting.previous, classes
        if estimator.cluster is None and not is_lazy:
            reading = _read_here(*arguments)
            check_memory(reading.data, *reading.data.y.collect(reading.target.loss.n_logits))
            fitted = fitting.train(reading, local_backend(estimator))
        elif is_lazy:
            spreading = cluster_support(estimator)
            fitted = fitting.train_on_cluster(spreading.reader_on_workers(*arguments))
        else:
            spreading = cluster_support(estimator)
            fitted = fitting.train_on_cluster(spreading.sender(_read_here(*arguments)))
        estimator._fitted_state = fitted


class _Fitting:
    """One call of `fit`. On a cluster it may take several attempts, each resuming the last."""

    def __init__(
        self,
        estimator: "GBTrees",
        given: Given,
        held: Given,
        stack: ExitStack,
        pruning: Listener | None,
    ) -> None:
        self._pruning = pruning
        self._estimator, self._rows, self._stack = estimator, (given, held), stack
        self._parameters = read_parameters(vars(estimator))
        self._n_threads = count_threads(estimator.n_jobs)
        check("on_unseen", estimator.on_unseen, one_of("ignore", "warn", "raise"))
        self._verbose = check("verbose", estimator.verbose, integer(-1) | BOOLEAN) > 0
        is_warm = check("warm_start", estimator.warm_start, BOOLEAN)
        self.previous = estimator._fitted if is_warm and estimator.__sklearn_is_fitted__() else None
        self._seed = draw_seed(estimator.random_state)
        if self.previous is not None and not isinstance(estimator.random_state, int | np.integer):
            # Or the hold-outs would move onto rows already trained on.
            self._seed = self.previous.fit.seed
        self._journal, self.reader = Journal(), reader_for_resuming(estimator)

    def train(self, reading: Reading, backend: Backend) -> Fitted:
        state_of = partial(_state_of, reading.target)
        return self._train(reading, backend, self._open_listeners(state_of))

    def train_on_cluster(self, spread: Callable[[Any], Reading]) -> Fitted:
        """`spread` puts the rows on the workers of a session."""
        estimator, journal = self._estimator, self._journal

        def attempt(session: Backend) -> Fitted:
            reading = spread(session)
            if journal.state_of is None:
                journal.state_of = partial(_state_of, reading.target)
                journal.listeners = self._open_listeners(journal.state_of)
            return self._train(reading, session, [journal])

        opened = cluster_support(estimator).open_cluster(estimator.cluster)
        with rescuing(estimator, journal), opened as cluster:
            return cluster.persevere(attempt, lambda: journal.n_rounds)

    def _open_listeners(self, state_of: Callable[[Fit], Fitted]) -> list[Listener]:
        listeners = [
            self._stack.enter_context(calling_back(self._estimator, *self._rows, state_of)),
            _on_round_ends(self._stack.enter_context(progress_bar(self._verbose))),
            self._pruning,
        ]
        return [listener for listener in listeners if listener is not None]

    def _train(self, reading: Reading, backend: Backend, listeners: list[Listener]) -> Fitted:
        estimator, (data, validation, target, constraints, scorer) = self._estimator, reading
        job = Job(
            *(target.loss, self._parameters, constraints, self._seed, self._n_threads),
            backend=backend,
            scorer=scorer,
            listeners=listeners,
            previous=self.previous and _without_forecast(self.previous.fit),
            time_column=time_column_of(self.reader, data, constraints),
        )
        state_of = partial(_state_of, target)
        with ExitStack() as stack:
            if estimator.checkpoint_dir is not None:
                job = stack.enter_context(checkpointing(estimator, job, state_of, data, validation))
            if (snapshot := self._journal.snapshot()) is not None:
                job = replace(job, resumed=snapshot, has_own_functions=False)
            earlier = job.resumed or job.previous
            stored = None if earlier is None else earlier.model.features.schema
            data, validation = prepare(data, validation, job.loss, job.seed, stored)
            record, held_out = fit(data, validation, job)
        fitted = state_of(replace(record, stream=stream_of(record, len(data))))
        if self._parameters.preset == AUTO and len(data) < TINY_ROWS and job.previous is None:
            rows = data.gather().recoded(record.model.features.schema)
            fitted = fitted._replace(recent_rows=RecentRows().adding(rows))
        extras = estimator._learn_extras(fitted, data, held_out, self._n_threads)
        return fitted._replace(extras=extras)


def _without_forecast(record: Fit) -> Fit:
    """A warm start goes on with the trees for the past, and then learns the forecast anew."""
    if record.model.forecast is None:
        return record
    if record.model.forecast.is_updated:
        warnings.warn(_LOSES_UPDATES, stacklevel=2)
    return replace(record, model=past_only(record.model))


def _state_of(target: Target, record: Fit) -> Fitted:
    loss, roles = target.loss, {"target": list(target.names)} if target.names else {}
    return Fitted(record, loss.name, target.classes, loss.output, target.settings, roles=roles)


def _read_here(
    estimator: "GBTrees", given: Given, held: Given, previous: Fitted | None, classes: Any
) -> Reading:
    schema = previous and awaiting_texts(previous.fit.model.features.schema)
    data, target, constraints = read_rows(estimator, given, previous, classes, schema)
    if isinstance(target, Labels) and given.sample_weight is not None and data.groups is None:
        data = replace(data, groups=groups_of_twins(data.table, data.y))
    target = target.settled(Slices.of(data.y))
    validation = _read_validation(estimator, held, data, target)
    scored = (given, data) if validation is None else (held, validation)
    scorer = scorer_of(estimator, partial(_state_of, target), target, *scored)
    sliced = None if validation is None else Sliced.of(validation)
    return Reading(Sliced.of(data), sliced, target, constraints, scorer)


def read_rows(
    estimator: "GBTrees",
    given: Given,
    previous: Fitted | None,
    classes: Any = None,
    schema: Schema | None = None,
) -> tuple[Dataset, Target, Constraints]:
    """Rows to train on. With `previous`, they and the parameters must fit that model.

    They are then read under its schema, unless another is given.
    """
    given.require_same_order()
    if previous is not None:
        estimator._require_offset(given.offset)
    given = estimator._with_groups(given)
    if previous is None:
        table = learn_table(
            given.X, estimator.categorical_features, given.sample_weight, estimator.text_features
        )
        if not estimator._keeps_zones:
            table = estimator._read_as(given.X, table.schema.without_zones())
    else:
        table = estimator._read_as(given.X, schema or previous.fit.model.features.schema)
    weights = read_weights(given.sample_weight, table.n_rows)
    target, y = estimator._read_target(given.y, table.n_rows, weights, previous, classes)
    data, n_logits = dataset_of(given, table, target, y, weights), target.loss.n_logits(y)
    return data, target, constraints_of(estimator, table.schema, target, n_logits, previous)


def _read_validation(
    estimator: "GBTrees", held: Given, data: Dataset, target: Target
) -> Dataset | None:
    if not has_validation(held, data.offsets is not None):
        return None
    held.require_same_order()
    held = estimator._with_groups(held)
    try:
        table = estimator._read_as(held.X, data.table.schema)
    except ValueError as error:
        raise ValueError(f"In X_val: {error}") from error
    y = target.read(held.y, table.n_rows, "y_val")
    if y.shape[1:] != data.y.shape[1:]:
        raise ValueError(f"y_val has shape {y.shape}, which does not fit y's {data.y.shape}.")
    weights = read_weights(held.sample_weight, table.n_rows, "sample_weight_val")
    return dataset_of(held, table, target, y, weights)


def _on_round_ends(listener: Listener | None) -> Listener | None:
    return listener and (lambda event: event.stage == "round ends" and listener(event))
