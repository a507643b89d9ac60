"""How the folds of `cross_fit` did on later rows, by how far ahead those lay."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.estimators.base import model_of
from gbtrees.estimators.parameters import config_of
from gbtrees.estimators.tuning import as_final_step_sees, final_step
from gbtrees.ops.arrays import Array
from gbtrees.tasks.metrics import Comparison, compare, metrics_for

_N_STRETCHES = 4


class LaterFold(NamedTuple):
    """A fold whose test rows are all later than its training rows."""

    rows: Comparison
    horizons: Array  # in seconds, unless the time is a number
    is_date: bool


def later_rows(fitted: Any, held: RowArguments, predictions: Array) -> LaterFold | None:
    """Return the fold, unless it is not such a one or its model lacks some class."""
    estimator = final_step(fitted)
    model = model_of(estimator)
    classes = model.task.classes
    if model.forecast is None or (classes is not None and len(classes) != predictions.shape[1]):
        return None
    table = config_of(estimator).reader.read(as_final_step_sees(fitted, held.X), model.schema)
    horizons = table.column(model.forecast.column) - model.forecast.end
    if not (horizons > 0).all():
        return None
    rows = compare(model.task, held.y, predictions, held.sample_weight, held.groups)
    return LaterFold(rows, horizons, model.schema.columns[model.forecast.column].kind != "number")


def score_by_horizon(folds: Sequence[LaterFold]) -> pd.DataFrame | None:
    """Return a row for each quarter of the folds' rows, under the longest horizon in it."""
    if not folds:
        return None
    horizons = np.concatenate([fold.horizons for fold in folds])
    shares = np.arange(1, _N_STRETCHES + 1) / _N_STRETCHES
    ends = np.unique(np.quantile(horizons, shares, method="inverted_cdf"))
    rows = _joined([fold.rows for fold in folds])
    records = []
    for stretch in range(len(ends)):
        some = rows.take(np.flatnonzero(ends.searchsorted(horizons) == stretch))
        metrics = metrics_for(some)
        scores = {name: metrics[name].prepare(some)(some.weights) for name in metrics}
        records.append({"rows": len(some.y), **scores})
    return pd.DataFrame(records, _index(ends, folds[0].is_date))


def horizons_to_data(frame: pd.DataFrame) -> dict[str, Any]:
    """Return JSON data, in which a score that is not finite is None."""
    is_date = isinstance(frame.index, pd.TimedeltaIndex)
    ends = frame.index.total_seconds() if is_date else frame.index
    columns = frame.astype(object).where(np.isfinite(frame), None).to_dict("list")
    return {"ends": ends.tolist(), "is_date": is_date, "columns": columns}


def horizons_from_data(data: Any) -> pd.DataFrame | None:
    """Undo `horizons_to_data`."""
    if data is None:
        return None
    frame = pd.DataFrame(data["columns"], _index(data["ends"], data["is_date"]), dtype=float)
    return frame.astype({"rows": np.int64})


def _index(ends: Any, is_date: bool) -> pd.Index:
    ends = np.asarray(ends, np.float64)
    return pd.Index(pd.to_timedelta(ends, unit="s") if is_date else ends, name="horizon")


def _joined(parts: Sequence[Comparison]) -> Comparison:
    groups = None
    if parts[0].groups is not None:  # each fold has numbered its own from 0
        starts = np.cumsum([0, *(len(part.y) for part in parts)])
        groups = np.concatenate(
            [part.groups + start for part, start in zip(parts, starts, strict=False)]
        )
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in ("y", "predictions", "weights")
    }
    return parts[0]._replace(groups=groups, **arrays)
