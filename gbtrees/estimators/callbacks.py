"""Following a fit: scikit-learn's callbacks, and an Optuna trial.

The callbacks' tasks nest as "fit", "member" and "round".
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.training.listeners import Listener, Round

_ROUNDS_PER_REPORT = 10  # a report costs about as much as a small table's round

try:
    from sklearn.callback import CallbackSupportMixin, with_callbacks
except ImportError:  # before scikit-learn 1.9

    class CallbackSupportMixin:  # type: ignore[no-redef]
        pass

    def with_callbacks(method: Any) -> Any:
        return method


@contextmanager
def calling_back(
    estimator: Any, given: RowArguments, validation: RowArguments
) -> Iterator[Listener | None]:
    """Use it inside a method that has `with_callbacks`, which tears the callbacks down."""
    if not getattr(estimator, "_skl_callbacks", None):  # a search hands its own down to here
        yield None
        return
    root = estimator._init_callback_context(max_subtasks=None, sequential_subtasks=False)
    begins, ends = (
        {"estimator": estimator, "X": given.X, "y": given.y, "metadata": metadata}
        for metadata in _metadata_by_hook(root, given, validation)
    )
    members: dict[int, Any] = {}
    rounds: dict[int, Any] = {}

    def listen(event: Round) -> bool:
        def attributes() -> dict[str, Any] | None:
            model = event.snapshot()
            return None if model is None else {"_fitted_state": model}

        if event.stage == "member begins":
            root.max_subtasks = event.n_members
            members[event.member] = root.subcontext("member", event.member, event.max_rounds, False)
        elif event.stage == "round begins":
            rounds[event.member] = members[event.member].subcontext("round", event.n_rounds)
        task = (rounds if event.stage.startswith("round") else members)[event.member]
        if event.stage.endswith("ends"):
            return task.call_on_fit_task_end(**ends, reconstruction_attributes=attributes)
        task.call_on_fit_task_begin(**begins, reconstruction_attributes=attributes)
        return False

    root.call_on_fit_task_begin(**begins)
    yield listen
    root.call_on_fit_task_end(**ends, reconstruction_attributes={})


def _metadata_by_hook(
    root: Any, given: RowArguments, validation: RowArguments
) -> Iterator[dict[str, Any]]:
    """For the beginning of a task, and for its end."""
    named = given.by_name() | validation.by_name()
    names = {name for name, values in named.items() if values is not None} - {"X", "y"}
    router = getattr(root, "_callbacks_routing", None)  # from scikit-learn 1.10, if routing is on
    for hook in ("on_fit_task_begin", "on_fit_task_end"):
        # Anything more would be refused, by the router or by a callback's scorer.
        wanted = names & {"sample_weight"} if router is None else router.consumes(hook, names)
        yield {name: named[name] for name in wanted}


def pruning_listener(trial: Any) -> Listener | None:
    """Return a listener that reports the first member's least held-out loss so far.

    In a study that maximises, the loss is negated. The listener raises ``optuna.TrialPruned``.
    """
    if trial is None:
        return None
    if not hasattr(trial, "should_prune"):
        raise TypeError(f"trial must be an Optuna trial; found {type(trial).__name__}.")
    import optuna

    study = getattr(trial, "study", None)
    least = math.inf
    sign = -1 if study is not None and study.direction.name == "MAXIMIZE" else 1

    def listen(event: Round) -> None:
        nonlocal least
        if event.member or event.stage != "round ends":
            return
        if event.held_out_loss is None:
            raise ValueError(
                "A trial is pruned by its held-out loss, but this fit holds no rows out. Pass "
                "X_val and y_val, or set early_stopping=True."
            )
        least = min(least, event.held_out_loss)
        if event.n_rounds % _ROUNDS_PER_REPORT == 0:
            trial.report(sign * least, event.n_rounds)
            if trial.should_prune():
                raise optuna.TrialPruned(f"Pruned in round {event.n_rounds}.")

    return listen
