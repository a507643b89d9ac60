"""What each input adds through the hidden units of networks, row by row.

A unit's effect is counted from where all its inputs are at their means. It is divided among them in
proportion to their terms in its sum. That is the rescale rule of DeepLIFT (Shrikumar and others).
"""

from collections.abc import Mapping

import numpy as np

from gbtrees.features.feature_set import Features
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.randomness import row_hashes

_DRAWN_ROWS = 512


class UnitEffects:
    """`effects` are the lone effects of some units' features, and `middles` their buckets'."""

    def __init__(
        self, features: Features, effects: Mapping[int, Array], middles: Mapping[int, Array]
    ) -> None:
        assert features.units is not None
        self._units, self.features, self.inputs = features.units, [*effects], features.units.inputs
        self._loadings = self._units.loadings[:, features.definitions[self.features, 1]]
        slopes = np.zeros((len(effects), MAX_BUCKETS, effects[self.features[0]].shape[1]))
        for own, (f, effect) in zip(slopes, effects.items(), strict=True):
            zero = int(features.buckets_of(f, np.zeros(1))[0])
            distances = np.nan_to_num(middles[f] - middles[f][zero])[:, None]
            own[: len(effect)] = (effect - effect[zero]) / np.where(distances, distances, np.inf)
        self._slopes, self._features = slopes, features

    def of(self, input_buckets: Array, unit_buckets: Array) -> Array:
        """Return ``[row, input, logit]``, from buckets ``[feature, row]``."""
        slopes = self._slopes[np.arange(len(self._slopes)), unit_buckets.T]
        return np.asarray(
            self._units.standardised(input_buckets)[..., None] * (self._loadings @ slopes)
        )

    def means_and_variances(self) -> tuple[Array, Array]:
        """Return those of each input's effect, on rows whose inputs are drawn independently."""
        features, tables = self._features, self._units.tables
        buckets = np.empty((len(self.inputs), _DRAWN_ROWS), np.uint8)
        for i, f in enumerate(self.inputs.tolist()):
            own, bits = tables[i, 1 : features.n_buckets[f]], row_hashes(f, _DRAWN_ROWS)
            # Buckets are equally full, but a flag's two are as its mean of 0 says.
            is_flag = len(own) == 2 and own[0] < 0 < own[1]
            share = -own[0] / (own[1] - own[0]) if is_flag else 0
            buckets[i] = 1 + (bits < share * 2.0**32 if is_flag else bits % len(own))
        sums = self._units.sums(buckets)[:, features.definitions[self.features, 1]]
        reached = [
            features.buckets_of(f, own) for f, own in zip(self.features, sums.T, strict=True)
        ]
        effects = self.of(buckets, np.array(reached))
        return effects.mean(axis=0), effects.var(axis=0).sum(axis=1)
