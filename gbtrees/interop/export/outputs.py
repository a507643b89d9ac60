"""From a model's logits to what it predicts, written once for every exporter."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.cells import level_text
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.model.model import Model
from gbtrees.model.offsets import OffsetColumn
from gbtrees.ops.arrays import Array


class Outputs(NamedTuple):
    """What an exported model gives for each row."""

    predictions: Expression  # float64, for each target or quantile; or each class's probability
    # A classifier's int64: the place of the likeliest class, or 0 or 1 for each of several labels.
    decisions: Expression | None


def express_outputs(ops: Expressions, model: Model, offset: Expression | None) -> Outputs:
    """Return `Model.predict` and `Model.predict_proba` as expressions."""
    task = model.task
    raw = ops.logits(model).rescale(model.link.scale, model.link.shift)
    if model.forecast is not None:
        raw = model.forecast.express(ops, raw)
    if offset is not None:
        if (shares := task.output.offset_shares()) is not None:
            offset = offset.select([0] * len(shares)) * shares
        raw += offset
        if task.conventions.replaced_base:
            raw -= np.array(task.conventions.replaced_base)
    predictions = task.output.express(ops, raw, task.n_logits)
    if task.classes is None:
        return Outputs(predictions, decisions=None)
    if task.cut_points is not None:
        return Outputs(predictions, decisions=task.cut_points.express(predictions))
    if task.is_multilabel or task.n_logits == 1:
        return Outputs(predictions, decisions=(raw > task.conventions.threshold).astype(np.int64))
    return Outputs(predictions, decisions=raw.argmax())


def express_offset(sources: Sequence[OffsetColumn], columns: Sequence[Expression]) -> Any:
    """Return the offset that a model's own `columns` give, or None if it has none."""
    pairs = zip(sources, columns, strict=True)
    terms = [column.log() if source.is_exposure else column for source, column in pairs]
    return reduce(add, terms) if terms else None


def plain_labels(classes: Array) -> list[Any]:
    """Return labels as booleans, integers or floats if they are such, and otherwise as text."""
    values = classes if classes.dtype.kind in "Mm" else np.array(classes.tolist())
    if values.dtype.kind in "bif" and values.tolist() == classes.tolist():
        return list(values.tolist())
    return [level_text(label) for label in classes]
