"""The intervals of files of versions 1 and 2, which stored only the sizes of the errors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from gbtrees.data.stored import take
from gbtrees.model.calibration.scores import Scores, scores_from_arrays, scores_to_arrays
from gbtrees.ops.arrays import Array

_SLACK = 1 + 4e-15
_FEWEST_BAND_ROWS = 60


class UnsignedScores(NamedTuple):
    """Each has an item for every band, of one output after another."""

    either_side: Sequence[Scores]
    above: Sequence[Scores]  # with 0 for a target below its prediction; none unless some are zero
    zero_shares: Array  # [output, band]

    def bounds(
        self, predictions: Array, ranges: Array, units: Array, domain: Array, coverage: float
    ) -> Array:
        """`units` is ``[side, row, output]``: the error that a score of 1 stands for."""
        is_unsigned, is_whole = domain
        n_bands = self.zero_shares.shape[1]
        reach = np.empty(units.shape)
        for k in range(len(self.zero_shares)):
            overall, *bands = range(k * n_bands, (k + 1) * n_bands)
            usable = (band if self._suffices(band, coverage) else overall for band in bands)
            by_range = np.array([self._reach(band, coverage, is_unsigned[k]) for band in usable])
            reach[:, :, k] = by_range[ranges[:, k]].T
        below, above = units * reach * _SLACK
        lower = np.where(is_unsigned, (predictions - below).clip(0), predictions - below)
        lower = np.where(is_whole, np.ceil(lower), lower)
        upper = np.where(is_whole, np.floor(predictions + above), predictions + above)
        return np.stack([lower, upper], axis=-1)

    def to_arrays(self) -> dict[str, Array]:
        pairs = zip(self.either_side, self.above, strict=True)
        tables = [scores for pair in pairs for scores in pair]
        return {"zero_shares": self.zero_shares, **scores_to_arrays(tables)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], n_outputs: int, n_bands: int) -> Self:
        tables = scores_from_arrays(arrays)
        shares = take(arrays, "zero_shares", "float64", (n_outputs, n_bands))
        if len(tables) != 2 * shares.size or (arrays["scores"] < 0).any():
            raise ValueError("the scores are negative, or do not fit the bands")
        return cls(tables[::2], tables[1::2], shares)

    def _suffices(self, band: int, coverage: float) -> bool:
        scores = self.either_side[band]
        return scores.n_rows >= _FEWEST_BAND_ROWS and scores.supports(coverage)

    def _reach(self, band: int, coverage: float, is_unsigned: bool) -> tuple[float, float]:
        has_many_zeros = is_unsigned and self.zero_shares.flat[band] > (1 - coverage) / 2
        if has_many_zeros and self.above[band].supports(coverage):
            return np.inf, self.above[band].bound(coverage)
        return (self.either_side[band].bound(coverage),) * 2
