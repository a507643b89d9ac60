"""What is left to learn about each row, for the statistics of large categories.

A level's raw mean target also reflects its rows' offsets and other columns, and ignores the loss.
So a quick *pilot* model is trained on those other columns, and each row gets the loss's own
residual at the pilot's logits. Averaged over a level, that is the Newton step for the level.

`Dataset.residuals` is float32 ``[row, statistic + 1]``. Its last column is a factor on the row's
weight in that average.
"""

import numpy as np

from gbtrees.losses.base import MAX_STATISTICS, Loss
from gbtrees.ops.buckets import Array
from gbtrees.ops.randomness import row_hashes

_LEAST_WEIGHT = 0.05  # a row with hardly any Hessian would ask for a boundless step


def derivatives_for_levels(gradients: Array, hessians: Array, loss: Loss) -> tuple[Array, Array]:
    """Return the gradients ``[row, statistic]`` that levels average, and one Hessian for a row.

    Many logits are added up with random signs. Each class then has its own pattern of signs, and
    every statistic parts the classes about in half.
    """
    n_logits = gradients.shape[1]
    if n_logits == 1 or loss.output == "sorted":
        return gradients[:, [n_logits // 2]], hessians[:, n_logits // 2]
    if n_logits > MAX_STATISTICS:
        bits = row_hashes(0, n_logits)[:, None] >> np.arange(MAX_STATISTICS, dtype=np.uint32) & 1
        # In whole steps, so that the sums are exact whatever order BLAS adds them in.
        gradients = np.rint(gradients.astype(np.float64) * 2**20) @ (2.0 * bits - 1) / 2**20
    return gradients, np.ones(len(gradients), np.float32)


def residuals_of(gradients: Array, hessians: Array, mean_hessian: float) -> Array:
    """Return `Dataset.residuals`, from the results of `derivatives_for_levels`."""
    unit = max(mean_hessian, 1e-12)
    weights = np.maximum(hessians / unit, _LEAST_WEIGHT)[:, None]
    return np.hstack([(-gradients / (unit * weights)).clip(-1e4, 1e4), weights], dtype=np.float32)
