"""An estimator's `fit`: its parameters and arguments become a job, and the result its state."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from gbtrees.data.reading import learn_table
from gbtrees.data.targets import read_weights
from gbtrees.estimators.arguments import Given, dataset_of
from gbtrees.estimators.callbacks import calling_back
from gbtrees.estimators.checkpoints import checkpointing
from gbtrees.estimators.cores import count_threads
from gbtrees.estimators.parameters import draw_seed
from gbtrees.estimators.placement import open_backend
from gbtrees.estimators.progress import progress_bar
from gbtrees.estimators.scoring import scorer_of
from gbtrees.estimators.state import Fitted
from gbtrees.estimators.targets import Target
from gbtrees.training.constraints import Constraints, read_constraints
from gbtrees.training.dataset import Dataset
from gbtrees.training.fit import Job, fit
from gbtrees.training.parameters import BOOLEAN, check, integer, one_of, read_parameters
from gbtrees.training.record import Fit, Listener

if TYPE_CHECKING:
    from gbtrees.estimators.base import GBTrees


def fit_estimator(estimator: "GBTrees", given: Given, held: Given, classes: Any = None) -> None:
    """`held` is the validation rows, or all None. The estimator changes in one step, at the end."""
    parameters, n_threads = read_parameters(vars(estimator)), count_threads(estimator.n_jobs)
    check("on_unseen", estimator.on_unseen, one_of("ignore", "warn", "raise"))
    verbose = check("verbose", estimator.verbose, integer(-1) | BOOLEAN) > 0
    is_warm = check("warm_start", estimator.warm_start, BOOLEAN)
    previous = estimator._fitted if is_warm and estimator.__sklearn_is_fitted__() else None
    seed = draw_seed(estimator.random_state)
    if previous is not None and not isinstance(estimator.random_state, int | np.integer):
        seed = previous.fit.seed  # or the hold-outs would move onto rows already trained on

    data, target, constraints = read_rows(estimator, given, previous, classes)
    validation = _read_validation(estimator, held, data, target)

    def state_of(record: Fit) -> Fitted:
        loss = target.loss
        return Fitted(record, loss.name, target.classes, loss.output, target.settings)

    scored = (given, data) if validation is None else (held, validation)
    scorer = scorer_of(estimator, state_of, target, *scored)
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(calling_back(estimator, given, state_of)),
            _on_round_ends(stack.enter_context(progress_bar(verbose))),
        ]
        job = Job(
            *(target.loss, parameters, constraints, seed, n_threads),
            backend=stack.enter_context(open_backend(estimator)),
            scorer=scorer,
            listeners=[listener for listener in listeners if listener is not None],
            previous=previous and previous.fit,
        )
        if estimator.checkpoint_dir is not None:
            job = stack.enter_context(checkpointing(estimator, job, state_of, data, validation))
        record, held_out = fit(data, validation, job)
        fitted = state_of(record)
        estimator._fitted_state = fitted._replace(
            extras=estimator._learn_extras(fitted, data, held_out, n_threads)
        )


def read_rows(
    estimator: "GBTrees", given: Given, previous: Fitted | None, classes: Any = None
) -> tuple[Dataset, Target, Constraints]:
    """Rows to train on. With `previous`, they and the parameters must fit that model."""
    given = estimator._with_groups(given)
    if previous is None:
        table = learn_table(given.X, estimator.categorical_features, given.sample_weight)
    else:
        table = estimator._read(given.X, previous)
    weights = read_weights(given.sample_weight, table.n_rows)
    target, y = estimator._read_target(given.y, table.n_rows, weights, previous, classes)
    data, n_logits = dataset_of(given, table, target, y, weights), target.loss.n_logits(y)
    asked = estimator.monotonic_cst, estimator.interaction_cst
    constraints = read_constraints(*asked, table.schema, n_logits)
    if previous is not None:
        _check_continuity(previous, target, n_logits, constraints)
    return data, target, constraints


def _check_continuity(
    previous: Fitted, target: Target, n_logits: int, constraints: Constraints
) -> None:
    old = previous.fit.constraints
    pairs = {
        "loss": (previous.loss, target.loss.name),
        **{name: (previous.settings.get(name), new) for name, new in target.settings.items()},
        "the number of targets": (len(previous.fit.model.link.base), n_logits),
        "monotonic_cst": (old.directions, constraints.directions),
        "interaction_cst": (old.groups, constraints.groups),
    }
    for name, (before, now) in pairs.items():
        if before != now:
            raise ValueError(
                f"A fitted model cannot go on training after {name} changed, from {before!r:.80} "
                f"to {now!r:.80}. Change it back, or fit a clone."
            )


def _read_validation(
    estimator: "GBTrees", held: Given, data: Dataset, target: Target
) -> Dataset | None:
    if all(argument is None for argument in held[:-1]):
        return None
    if held.X is None or held.y is None:
        raise ValueError("Validation needs both X_val and y_val, but one of them is None.")
    if (held.offset is None) != (data.offsets is None):
        raise ValueError("With X_val, give both offset and offset_val, or neither.")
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
