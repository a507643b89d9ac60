"""For each row, the few columns with the largest SHAP values, as plain data."""

from typing import Any

import numpy as np

from gbtrees.data.accepts import check, integer
from gbtrees.data.cells import is_missing, level_text
from gbtrees.explain.explained_model import ExplainedModel
from gbtrees.explain.shap.attribution import layout_of, shap_values
from gbtrees.explain.shap.values import ABSENT, ShapValues
from gbtrees.ops.arrays import Array

Reasons = list[list[dict[str, Any]]]


def reasons(explained: ExplainedModel, X: Any, top: Any, output: Any, offset: Any) -> Reasons:
    """Return what an estimator's `reasons` does."""
    top = check("top", top, integer(1))
    shown = explained.showing(output)
    layout = layout_of(explained, X)
    columns = np.flatnonzero(layout.places != ABSENT)
    result = shap_values(explained, X, offset)
    contributions = _of_output(result, shown)[:, layout.places[columns]]
    sizes = abs(contributions)
    if sizes.ndim == 3:  # targets may have units of their own
        sizes = (sizes / explained.model.link.scale).sum(axis=2)
    order = np.argsort(-sizes, axis=1, kind="stable")[:, :top]
    cells = {place: layout.cells(columns[place]) for place in np.unique(order).tolist()}

    def reason(row: int, place: int) -> dict[str, Any]:
        return {
            "column": explained.schema.names[columns[place]],
            "value": _plain(cells[place](row)),
            "contribution": contributions[row, place].tolist(),
        }

    return [
        [reason(row, place) for place in places if sizes[row, place] > 0]
        for row, places in enumerate(order.tolist())
    ]


def _of_output(result: ShapValues, shown: ExplainedModel) -> Array:
    """Return ``[row, column]``, with an axis of outputs only if no one of them is meant."""
    values = result.values
    if values.ndim == 2:
        return np.asarray(values * shown.task.sign)
    if shown.chosen is not None:
        return values[..., shown.chosen]
    if not shown.task.output.picks_one_class:
        return values
    predicted = (result.base_values + values.sum(axis=1)).argmax(axis=1)
    return np.asarray(values[np.arange(len(values)), :, predicted])


def _plain(value: Any) -> Any:
    """Return a cell as JSON can hold it."""
    if is_missing(value):
        return None
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(_plain, value))
    if isinstance(value, np.generic) and value.dtype.kind not in "Mm":
        value = value.item()
    return value if isinstance(value, str | int | float) else level_text(value)
