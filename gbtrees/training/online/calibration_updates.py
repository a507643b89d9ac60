"""A model's calibration follows a stream, by its errors on each batch before it learns that."""

import numpy as np

from gbtrees.model.calibration.conformal import Conformal, finite_centres
from gbtrees.model.calibration.survival import Baseline
from gbtrees.model.model import Model
from gbtrees.training.blending import HeldOut


def recalibrate(model: Model, batch: HeldOut, n_threads: int) -> Baseline | Conformal | None:
    """Return the calibration of `model` after a `batch`, as `model` predicted it."""
    calibration = model.calibration
    part = batch.rows
    if isinstance(calibration, Baseline):
        weights = np.ones(len(part)) if part.weights is None else part.weights
        weights = weights / model.record.mean_weight
        return Baseline(calibration.curves.updated(part.y, batch.raw[:, 0], weights))
    if calibration is None or (centres := finite_centres(batch.raw, model.task)) is None:
        return calibration
    return calibration.updated(model.forecast, part.table, part.y, centres, n_threads)
