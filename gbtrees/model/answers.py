"""Intervals, sets and survival curves, from rows that have been read and predicted."""

from typing import Any

import numpy as np

from gbtrees.data.accepts import BOOLEAN, FRACTION, check
from gbtrees.data.disk.sources import columns_named, is_source
from gbtrees.data.inputs.row_order import require_same_order
from gbtrees.data.inputs.targets import read_numbers
from gbtrees.data.table import Table
from gbtrees.model.calibration.conformal import conformal_of
from gbtrees.model.calibration.survival import Baseline
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array


def offsets_of(offset: Any, X: Any, table: Table, model: Model) -> Array | None:
    """Return the user's `offset` for the rows `X`, which were read as `table`."""
    if offset is None:
        return None
    offset = columns_named(X, offset, "offset") if is_source(X) else offset
    require_same_order(X=X, offset=offset)
    return model.task.read_offsets(offset, table.n_rows)


def intervals(model: Model, table: Table, raw: Array, coverage: Any, n_threads: int) -> Array:
    coverage, centres = check("coverage", coverage, FRACTION), model.task.output.centres(raw)
    bounds = conformal_of(model).intervals(model, table, centres, coverage, n_threads)
    return bounds[:, 0] if bounds.shape[1] == 1 else bounds


def sets(
    model: Model, table: Table, raw: Array, coverage: Any, allow_empty: Any, by_class: Any
) -> Array:
    coverage, by_class = check("coverage", coverage, FRACTION), check("by_class", by_class, BOOLEAN)
    probabilities = model.task.output.centres(raw)
    found = conformal_of(model).sets(model, table, probabilities, coverage, by_class)
    if not check("allow_empty", allow_empty, BOOLEAN):
        found[np.arange(len(found)), probabilities.argmax(axis=1)] = True
    return found


def survival(model: Model, raw: Array, times: Any) -> Array:
    if not isinstance(model.calibration, Baseline):
        raise ValueError("This model is from an unfinished fit, so it has no baseline yet.")
    times = np.atleast_1d(times)
    return model.calibration.curves.survival(raw[:, 0], read_numbers(times, len(times), "times"))
