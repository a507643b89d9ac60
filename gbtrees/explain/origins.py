"""Reading a model's features backwards: their columns, their edges and their levels."""

import numpy as np

from gbtrees.data.encoders import Encoder, key_factors
from gbtrees.data.features import Features
from gbtrees.ops.buckets import Array
from gbtrees.ops.features import LOOKUP, SCORE, has_two_columns

Sources = tuple[int, ...]  # a feature's columns, ascending
SCORES: Sources = ()  # a score's sources are other features


def sources_of(features: Features) -> list[Sources]:
    """Each feature's."""

    def sources(kind: int, first: int, second: int) -> Sources:
        if kind == LOOKUP:
            return features.encoders[first].columns
        return SCORES if kind == SCORE else (first, second) if has_two_columns(kind) else (first,)

    return [tuple(sorted(set(sources(*one)))) for one in features.definitions.tolist()]


def edges_of(features: Features, feature: int) -> Array:
    return features.edges[features.edge_starts[feature] : features.edge_starts[feature + 1]]


def buckets_of(features: Features, feature: int, values: Array) -> Array:
    return np.where(np.isnan(values), 0, np.searchsorted(edges_of(features, feature), values) + 1)


def codes_of(features: Features, encoder: Encoder) -> Array:
    """``[column of the encoder, key]``: the code of the level, or `MISSING`."""
    factors = np.array(key_factors(features.schema, encoder.columns))[:, None]
    return encoder.keys % factors[1:] // factors[:-1] - 1
