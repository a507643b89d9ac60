"""The record of a stream's latest batches, which `stream_` shows."""

import numpy as np

from gbtrees.model.model import Model
from gbtrees.model.stream import LOG_FIELDS, Learning
from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.base import Loss
from gbtrees.training.blending import HeldOut
from gbtrees.training.online.leaf_updates import in_model_units
from gbtrees.training.tuning import StreamSettings

_LOSS_BITS = 12  # coarse, since the loss of a batch of a few rows tells of their targets


def log_batch(
    old: Model,
    new: Model,
    batch: HeldOut,
    frozen: Array | None,
    loss: Loss,
    settings: StreamSettings,
) -> Model:
    """Return `new` with a line for the batch, which `old` predicted.

    `frozen` is the frozen model's raw predictions without offsets, or None if `new` is a new fit.
    """
    offsets = batch.rows.offsets
    served = batch.raw if offsets is None else batch.raw - offsets
    losses = _mean_losses(old, batch, [served] if frozen is None else [served, frozen], loss)
    frozen_weight, pace = _describe_blend(new, batch)
    line = {
        "rows": len(batch.rows),
        "loss": losses[0],
        "frozen_loss": np.nan if frozen is None else losses[1],
        "frozen_weight": frozen_weight,
        "pace": pace,
        "new_trees": 0 if frozen is None else _count_trees(new) - _count_trees(old),
        "is_refit": frozen is None,
    }
    with np.errstate(over="ignore"):
        log = np.array([[line[name] for name in LOG_FIELDS]], np.float32)
    if old.record.stream_log is not None:
        log = np.vstack([old.record.stream_log, log])[-settings.logged_batches :]
    return new.with_record(stream_log=log)


def _mean_losses(model: Model, batch: HeldOut, predictions: list[Array], loss: Loss) -> Array:
    """Return that of each of some raw predictions, as `history_` would have it."""
    if loss.is_path_dependent:  # a user's function gives derivatives only
        return np.full(len(predictions), np.nan)
    link = model.link
    loss = loss.linked(link)
    rows = in_model_units(batch.rows, model, loss)
    assert rows.weights is not None
    offsets = link.start(len(rows), rows.offsets) - link.base
    reported = []
    with np.errstate(over="ignore", invalid="ignore"):
        for raw in predictions:
            losses = rows.derivatives(loss, (raw - link.shift) / link.scale + offsets)[2]
            reported.append(loss.report(float(losses.sum(dtype=float) / rows.weights.sum()), link))
    fractions, exponents = np.frexp(reported)
    return np.asarray(np.ldexp(np.rint(fractions * 2**_LOSS_BITS), exponents - _LOSS_BITS))


def _describe_blend(model: Model, batch: HeldOut) -> tuple[float, float]:
    """Return the frozen leaves' weight, and the mean pace from 0 for those to 1 for the fastest."""
    learning: Learning = model.record.learning
    forecast = model.forecast
    live_share = 1.0
    if forecast and forecast.stream and forecast.is_later(batch.rows.table).any():
        learning = forecast.stream.learning
        live_share = forecast.stream.live_share
    if learning.candidates is None:
        return 1.0, 0.0
    weights = learning.candidates.evidence.weights
    pace = float(weights @ np.linspace(0, 1, len(weights)))
    return 1 - live_share * float(1 - weights[0]), live_share * pace


def _count_trees(model: Model) -> int:
    return len(model.rounds) + (0 if model.forecast is None else len(model.forecast.shape.rounds))
