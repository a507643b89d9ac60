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
    estimator: Any, given: Given, state_of: Callable[[Fit], Fitted]
) -> Iterator[Listener | None]:
    """Use it inside a method that has `with_callbacks`, which tears the callbacks down."""
    if not {"_skl_callbacks", "_parent_callback_ctx"} & vars(estimator).keys():
        yield None
        return
    per_row = {name: getattr(given, name) for name in ("sample_weight", "groups", "offset")}
    metadata = {name: values for name, values in per_row.items() if values is not None}
    shared = {"estimator": estimator, "X": given.X, "y": given.y, "metadata": metadata}
    root = estimator._init_callback_context(max_subtasks=None, sequential_subtasks=False)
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
            return task.call_on_fit_task_end(**shared, reconstruction_attributes=attributes)
        task.call_on_fit_task_begin(**shared, reconstruction_attributes=attributes)
        return False

    root.call_on_fit_task_begin(**shared)
    yield listen
    root.call_on_fit_task_end(**shared, reconstruction_attributes={})
