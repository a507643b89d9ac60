"""Every kind of feature, and the columns that a model's features go back to."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator

import numpy as np

from gbtrees.data.libraries import sparse
from gbtrees.features import kinds
from gbtrees.features.feature_set import Features
from gbtrees.features.kinds.kind import KINDS, FeatureKind
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import SCORE

for _module in pkgutil.iter_modules(kinds.__path__):  # importing a kind registers it
    importlib.import_module(f"{kinds.__name__}.{_module.name}")

ALL_KINDS = [KINDS[code] for code in sorted(KINDS)]

Sources = tuple[int, ...]  # a feature's columns, ascending
SCORES: Sources = ()  # a score's sources are other features


def kind_of_feature(features: Features, feature: int) -> FeatureKind:
    return KINDS[features.definitions[feature, 0]]


def having(features: Features, trait: Callable[[FeatureKind], bool]) -> Array:
    """Return whether each feature is of a kind that has some trait."""
    return np.isin(features.definitions[:, 0], [kind.code for kind in ALL_KINDS if trait(kind)])


def sources_of(features: Features) -> list[Sources]:
    """Return the columns that each feature is computed from."""
    return [tuple(sorted(set(columns))) for columns in _columns_of(features)]


def source_shares(features: Features, strengths: Array | None = None) -> "sparse.csr_array":
    """Return ``[feature, column]``: the share of each feature that is credited to each column.

    A feature's source columns share it by their `strengths`, or else equally. A score's inputs
    share it by the spread of their terms.
    """
    rows: list[int] = []
    columns: list[int] = []
    shares: list[float] = []
    for feature, sources in enumerate(_columns_of(features)):
        rows += [feature] * len(sources)
        columns += sources
        own = [0.0 if strengths is None else strengths[j] for j in sources]
        shares += [strength / sum(own) if any(own) else 1 / len(own) for strength in own]
    n_direct = int((features.definitions[:, 0] != SCORE).sum())
    shape = n_direct, len(features.schema.columns)
    direct = sparse.csr_array((shares, (rows, columns)), shape=shape)
    if n_direct == len(features):
        return direct
    spreads, starts = np.zeros((len(features) - n_direct, n_direct)), features.term_starts[:-1]
    if len(terms := features.terms):
        ranges = np.maximum.reduceat(terms, starts, 1) - np.minimum.reduceat(terms, starts, 1)
        spreads[: len(terms), : len(starts)] = ranges
    if (units := features.units) is not None:
        spreads[len(terms) :, units.inputs] = abs(units.loadings.T)
    inputs = sparse.csr_array(spreads / spreads.sum(1, keepdims=True).clip(1e-300))
    return sparse.vstack([direct, inputs @ direct], format="csr")


def _columns_of(features: Features) -> Iterator[tuple[int, ...]]:
    for code, first, second in features.definitions.tolist():
        yield KINDS[code].sources(features, first, second)
