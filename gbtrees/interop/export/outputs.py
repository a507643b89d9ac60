"""From a model's logits to what it predicts, written once for every exporter."""

from typing import NamedTuple

import numpy as np

from gbtrees.features.expressions import Expression, Expressions
from gbtrees.model.model import Model


class Outputs(NamedTuple):
    """What an exported model gives for each row."""

    predictions: Expression  # float64, for each target or quantile; or each class's probability
    # A classifier's int64: the place of the likeliest class, or 0 or 1 for each of several labels.
    decisions: Expression | None


def express_logits(ops: Expressions, model: Model) -> Expression:
    """Return the model's logits, float64 ``[row, logit]``."""
    return ops.logits(model)


def express_outputs(ops: Expressions, model: Model, offset: Expression | None) -> Outputs:
    """Return `Model.predict` and `Model.predict_proba` as expressions."""
    task = model.task
    raw = express_logits(ops, model).rescale(model.link.scale, model.link.shift)
    if offset is not None:
        raw += offset
    predictions = task.output.express(ops, raw, task.n_logits)
    if task.classes is None:
        return Outputs(predictions, decisions=None)
    if task.is_multilabel or task.n_logits == 1:
        return Outputs(predictions, decisions=(raw > 0).astype(np.int64))
    return Outputs(predictions, decisions=raw.argmax())
