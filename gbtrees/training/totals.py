"""Making the predictions of a log link add up to the total of the targets.

A Tweedie or gamma loss does not balance the two, and early stopping and averaging logarithms both
leave the predictions short. So the base logits of the finished bag are moved.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from gbtrees.data.slices import mean_over
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.training.held_out import HeldOut
from gbtrees.training.sliced_dataset import SlicedDataset

_SAMPLE_ROWS = 200_000
_STEPS = 4096  # a shift is rounded, which hides the last bits that differ between machines


def balance_totals(
    model: Model, data: SlicedDataset, held_out: HeldOut | None, n_threads: int
) -> tuple[Model, HeldOut | None]:
    """Return `model`, balanced on its training rows, and `held_out` as it is then predicted."""
    link, sample = model.link, data.sample(_SAMPLE_ROWS, model.record.seed).gather()
    raw = link.raw(model.predictor.logits(sample.table, n_threads), sample.offsets)
    weights = None if sample.weights is None else sample.weights[:, None] / sample.weights.mean()
    known = ~np.isnan(sample.y.reshape(raw.shape))
    predicted = special.logsumexp(raw, axis=0, b=known * (1 if weights is None else weights))
    predicted -= np.log(len(raw))
    actual = [mean_over(data.y.map(_column, k), data.weights) for k in range(raw.shape[1])]
    is_known = np.greater(actual, 0) & np.isfinite(predicted)
    shifts = np.where(is_known, np.log(np.where(is_known, actual, 1)) - predicted, 0)
    shifts = np.rint(shifts * _STEPS) / _STEPS
    model = replace(model, link=link._replace(base=(link.base + shifts).astype(np.float32)))
    return model.with_record(training_link=link), _shifted(held_out, shifts)


def _shifted(rows: HeldOut | None, shifts: Array) -> HeldOut | None:
    return rows and rows._replace(raw=rows.raw + shifts, future=_shifted(rows.future, shifts))


def _column(y: Array, k: int) -> Array:
    """A gap counts as 0, as its prediction does."""
    return np.nan_to_num(y.reshape(len(y), -1)[:, k])
