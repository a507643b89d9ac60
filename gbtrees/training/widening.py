"""How a forecast's errors grow with the distance from the last rows that the model has learned."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gbtrees.model.storage import take
from gbtrees.ops.buckets import Array

_LEAST_GROWTH, _MOST_GROWTH = 0.2, 4.0  # over the longest horizon that was validated
_N_STRETCHES = 8


class Widening(NamedTuple):
    last: float  # the latest time that was learned
    rate: float  # of the growth of errors, as a share of those at that time

    @staticmethod
    def of(last: float, horizons: Array, errors: Array) -> "Widening":
        """Fit a line to the sizes of ``errors[row, output]``, which were made so far ahead."""
        sizes = (abs(errors) / abs(errors).mean(axis=0).clip(1e-300)).mean(axis=1)
        stretches = np.array_split(np.argsort(horizons), min(_N_STRETCHES, len(horizons)))
        x, y = np.array([(horizons[own].mean(), sizes[own].mean()) for own in stretches]).T
        x /= horizons.max()
        slope = ((x - x.mean()) * y).mean() / (x.var() or np.inf)
        growth = slope / max(y.mean() - slope * x.mean(), 1e-9)
        return Widening(
            last, float(np.nan_to_num(growth).clip(_LEAST_GROWTH, _MOST_GROWTH) / horizons.max())
        )

    def widths(self, horizons: Array, drift: float = 0.0) -> Array:
        """Return ``[row, 1]``.

        A few forward splits cannot show how the trend may turn, so `Forecast.drift` adds to them.
        """
        horizons = horizons.clip(0, 1e12 / max(self.rate, drift))[:, None]
        return np.hypot(1 + self.rate * horizons, drift * horizons)

    def to_arrays(self) -> dict[str, Array]:
        return {"widening": np.array(self)}

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array]) -> "Widening":
        last, rate = take(arrays, "widening", "float64", (2,)).tolist()
        if not (np.isfinite(last) and 1e-280 < rate < np.inf):
            raise ValueError("the widening of intervals is not positive and finite")
        return Widening(last, rate)
