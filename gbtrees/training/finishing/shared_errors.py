"""The part of a forecast's error that all rows of one forward trial share.

It is the course that the level happened to take, and a fit has only a few trials. If the level fell
in each of them, their errors would give intervals with no room for a rise. So only the size of the
shared errors is kept, and each row gets a draw of that size in place of its trial's.
"""

import numpy as np

from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import normal_table, row_hashes

_N_QUANTILES = 101


def redraw_shared_errors(errors: Array, trial_ids: Array, usual: Array, key: int) -> Array:
    """Return ``errors[row, output]``, which are NaN where there is no target, with those draws.

    `usual` is each output's median error where the level is known. A quantile's is not 0.
    """
    trials, places = np.unique(trial_ids, return_inverse=True)
    shared = np.nan_to_num([median_error(errors[trial_ids == trial]) - usual for trial in trials])
    size = np.hypot.reduce(abs(shared), axis=0) / np.sqrt(len(trials))
    quantiles = np.sort(normal_table(_N_QUANTILES))
    draws = quantiles[row_hashes(key, len(errors)) % _N_QUANTILES]
    return np.asarray(errors - shared[places] + draws[:, None] * size)


def median_error(errors: Array) -> Array:
    """Return that of each output, or NaN if it has no target."""
    return np.asarray(np.ma.median(np.ma.masked_invalid(errors), axis=0).filled(np.nan))
