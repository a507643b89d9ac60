"""Which task a training file calls for, and the reason to tell the user."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from gbtrees.cli.messages import brief, counted, nearest
from gbtrees.cli.reading.roles import Roles
from gbtrees.cli.reading.sheet import Sheet, is_text
from gbtrees.cli.tasks import TASKS, CommandTask

_MOST_CLASSES = 20  # whole numbers with more values than this are a quantity


def infer_task(
    sheet: Sheet, roles: Roles, parameters: Mapping[str, Any]
) -> tuple[CommandTask, str]:
    if "event" in roles:
        return TASKS["survival"], "--event is given"
    if (loss := parameters.get("loss")) is not None and loss != "log_loss":  # which two tasks have
        return _task_of_loss(loss), f"the loss is {loss!r}"
    if loss is not None:
        values = sheet.infer(roles["target"][0], ", or give --task classification")
        has_shares = pa.types.is_floating(values.type) and (values.to_numpy() % 1 > 0).any()
        return TASKS["regression" if has_shares else "classification"], f"the loss is {loss!r}"
    if "exposure" in roles:
        return TASKS["regression"], "--exposure is given"
    if len(roles["target"]) == 1:
        return _task_of_column(sheet, roles["target"][0])
    y = TASKS["regression"].read_target(sheet, roles)
    if np.isin(y[~np.isnan(y)], (0, 1)).all():
        return TASKS["classification"], "the targets hold only 0 and 1"
    return TASKS["regression"], "the targets hold numbers"


def _task_of_column(sheet: Sheet, name: str) -> tuple[CommandTask, str]:
    values = sheet.complete(name, sheet.infer(name, ", or give --task classification"))
    if is_text(values) or pa.types.is_dictionary(values.type) or pa.types.is_boolean(values.type):
        n_labels = len(values.unique())
        if n_labels > max(_MOST_CLASSES, len(values) / 2):
            raise ValueError(
                f"The target {name!r} has {n_labels:,} different texts in {len(values):,} rows, "
                f"such as {brief(values[0].as_py())}. If they are classes, give --task "
                "classification; if quantities, write them as plain numbers."
            )
        return TASKS["classification"], f"{name!r} holds labels"
    if pa.types.is_temporal(values.type) or pa.types.is_nested(values.type):
        raise ValueError(f"The target {name!r} holds {values.type}, not numbers or labels.")
    distinct = np.unique(values.cast(pa.float64(), safe=False).to_numpy())
    if not np.isfinite(distinct).all() or (distinct % 1).any():
        return TASKS["regression"], f"{name!r} holds numbers with fractions"
    reason = f"{name!r} holds {counted(len(distinct), 'distinct whole number')}"
    are_codes = len(distinct) <= 2 or _are_codes(distinct, len(values))
    return TASKS["classification" if are_codes else "regression"], reason


def _are_codes(distinct: np.ndarray, n_rows: int) -> bool:
    """Class codes are few, they repeat, and they lie close together."""
    is_few = len(distinct) <= min(_MOST_CLASSES, n_rows / 3)
    return is_few and bool(np.ptp(distinct) < 2 * len(distinct))


def _task_of_loss(loss: Any) -> CommandTask:
    tasks = {name: task for task in TASKS.values() for name in task.losses}
    if not (isinstance(loss, str) and loss in tasks):
        raise ValueError(
            f"Unknown loss {brief(loss)}. The nearest valid one is {nearest(str(loss), tasks)!r}."
        )
    return tasks[loss]
