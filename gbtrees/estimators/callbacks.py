"""scikit-learn's callback protocol. The tasks nest as "fit", "member" and "round"."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gbtrees.estimators.arguments import Given
from gbtrees.estimators.state import Fitted
from gbtrees.training.record import Fit, Listener, Round

try:
    from sklearn.callback import CallbackSupportMixin, with_callbacks
except ImportError:  # before scikit-learn 1.9

    class CallbackSupportMixin:  # type: ignore[no-redef]
        pass

    def with_callbacks(method: Any) -> Any:
        return method


@contextmanager
def calling_back(
    estimator: Any, given: Given, held: Given, state_of: Callable[[Fit], Fitted]
) -> Iterator[Listener | None]:
    """Use it inside a method that has `with_callbacks`, which tears the callbacks down."""
    if not {"_skl_callbacks", "_parent_callback_ctx"} & vars(estimator).keys():
        yield None
        return
    root = estimator._init_callback_context(max_subtasks=None, sequential_subtasks=False)
    begins, ends = (
        {"estimator": estimator, "X": given.X, "y": given.y, "metadata": metadata}
        for metadata in _metadata_by_hook(root, given, held)
    )
    members: dict[int, Any] = {}
    rounds: dict[int, Any] = {}

    def listen(event: Round) -> bool:
        def attributes() -> dict[str, Any] | None:
            record = event.snapshot()
            return None if record is None else {"_fitted_state": state_of(record)}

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


def _metadata_by_hook(root: Any, given: Given, held: Given) -> Iterator[dict[str, Any]]:
    """For the beginning of a task, and for its end."""
    named = {
        n + rows.suffix: getattr(rows, n) for rows in (given, held) for n in Given._fields[:-1]
    }
    names = {name for name, values in named.items() if values is not None} - {"X", "y"}
    router = getattr(root, "_callbacks_routing", None)  # from scikit-learn 1.10, if routing is on
    for hook in ("on_fit_task_begin", "on_fit_task_end"):
        # Anything more would be refused, by the router or by a callback's scorer.
        wanted = names & {"sample_weight"} if router is None else router.consumes(hook, names)
        yield {name: named[name] for name in wanted}
