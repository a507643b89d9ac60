"""What each input adds through the hidden units of networks, row by row.

A unit's effect is counted from where all its inputs are at their means. It is divided among them in
proportion to their terms in its sum. That is the rescale rule of DeepLIFT (Shrikumar and others).
"""

from collections.abc import Mapping

import numpy as np

from gbtrees.features.feature_set import FeatureSet
from gbtrees.features.kinds.hidden_units import HiddenUnits
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.randomness import row_hashes

_DRAWN_ROWS = 512


class UnitEffects:
    """`effects` are the lone effects of some units' features, and `middles` their buckets'."""

    def __init__(
        self,
        features: FeatureSet,
        units: HiddenUnits,
        effects: Mapping[int, Array],
        middles: Mapping[int, Array],
    ) -> None:
        self.features = list(effects)
        self.inputs = units.inputs
        self._all_features = features
        self._units = units
        self._chosen = [features.locate(feature)[1] for feature in self.features]
        self._slopes = np.zeros((len(effects), MAX_BUCKETS, effects[self.features[0]].shape[1]))
        for slopes, (feature, effect) in zip(self._slopes, effects.items(), strict=True):
            zero = int(features.buckets_of(feature, np.zeros(1))[0])
            distances = np.nan_to_num(middles[feature] - middles[feature][zero])[:, None]
            slopes[: len(effect)] = (effect - effect[zero]) / np.where(distances, distances, np.inf)

    def of(self, input_buckets: Array, unit_buckets: Array) -> Array:
        """Return ``[row, input, logit]``, from buckets ``[feature, row]``."""
        slopes = self._slopes[np.arange(len(self._slopes)), unit_buckets.T]
        by_input = self._units.loadings[:, self._chosen] @ slopes
        return np.asarray(self._units.standardised(input_buckets)[..., None] * by_input)

    def means_and_variances(self) -> tuple[Array, Array]:
        """Return those of each input's effect, on rows whose inputs are drawn independently."""
        features = self._all_features
        buckets = np.empty((len(self.inputs), _DRAWN_ROWS), np.uint8)
        for i, feature in enumerate(self.inputs.tolist()):
            values = self._units.tables[i, 1 : features.n_buckets[feature]]
            bits = row_hashes(feature, _DRAWN_ROWS)
            # Buckets are equally full, but a flag's two are as its mean of 0 says.
            if len(values) == 2 and values[0] < 0 < values[1]:
                buckets[i] = 1 + (bits < -values[0] / (values[1] - values[0]) * 2.0**32)
            else:
                buckets[i] = 1 + bits % len(values)
        sums = self._units.compute(buckets)[self._chosen]
        effects = self.of(buckets, np.array(list(map(features.buckets_of, self.features, sums))))
        return effects.mean(axis=0), effects.var(axis=0).sum(axis=1)
