"""Who plays in TreeSHAP, and how a derived feature's value goes back to its sources.

All features of the same columns are one player, and so are all scores. A player of several
columns hands its value over in two parts. Each source first gets its *own effect*: how far knowing
that source alone moves the trees' mean, through this player's features. The rest is shared out in
fixed proportions, by how much each source can move the features' effect.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.isotonic import isotonic_regression

from gbtrees.data.schema import UNSEEN
from gbtrees.explain.shap.paths import Flow
from gbtrees.explain.shap.units import UnitEffects
from gbtrees.features.catalog import SCORES, Sources, sources_of
from gbtrees.features.feature_set import Features
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import LOOKUP, VALUE, compute_features
from gbtrees.ops.trees.ensemble import FEATURE, HIGH, LEFT, Trees

_EVEN_SPLITS = 2  # buckets are cut to be equally full, which counts as this many root splits


class OwnEffect(NamedTuple):
    """A table by the bucket of a feature, or by the level of a column, counted from `UNSEEN`."""

    taker: Sources
    is_by_level: bool
    source: int
    table: Array  # float64 [bucket or level, logit]
    variance: float  # what the taker's share of the rest goes by


class Reallocation(NamedTuple):
    giver: Sources
    own_effects: list[OwnEffect]
    units: UnitEffects | None = None  # what adds to the own effects of its inputs

    def shares(self) -> dict[Sources, float]:
        """Return each taker's share of what the own effects leave."""
        variances = dict.fromkeys((effect.taker for effect in self.own_effects), 0.0)
        for effect in self.own_effects:
            variances[effect.taker] += effect.variance
        spreads = np.sqrt([*variances.values()])
        spreads = spreads if spreads.any() else spreads + 1
        return dict(zip(variances, spreads / spreads.sum(), strict=True))


def plan_reallocations(
    features: Features, trees: Trees, flow: Flow, effects: dict[int, Array]
) -> list[Reallocation]:
    """In the order to apply them. `effects` are the derived features' lone effects, by bucket."""
    sources, reallocations = sources_of(features), []
    effects = {f: effect[: features.n_buckets[f]] for f, effect in effects.items()}
    if scores := [f for f in effects if sources[f] == SCORES]:
        of_units = {f: effects.pop(f) for f in scores if features.are_units[f]}
        linear, units = {f: effects.pop(f) for f in scores if f not in of_units}, None
        inputs = _score_inputs(features, sources, linear) if linear else []
        if of_units:
            middles = {f: _middles(features.edges_of(f)) for f in of_units}
            units = UnitEffects(features, of_units, middles)
            for f, mean, variance in zip(units.inputs, *units.means_and_variances(), strict=True):
                table = np.tile(-mean, (features.n_buckets[f], 1))
                inputs.append(OwnEffect(sources[f], False, int(f), table, float(variance)))
        reallocations.append(Reallocation(SCORES, inputs, units))
        for one in inputs:
            if len(one.taker) > 1:
                effects[one.source] = effects.get(one.source, 0) + one.table
    for giver in sorted({sources[f] for f in effects}):
        own = {f: effect for f, effect in effects.items() if sources[f] == giver}
        if features.definitions[min(own), 0] == LOOKUP:
            reallocations.append(Reallocation(giver, _level_effects(features, own)))
        else:
            reallocations.append(
                Reallocation(giver, _number_effects(features, trees, flow, giver, own))
            )
    return reallocations


def _middles(edges: Array) -> Array:
    """Return a value in each bucket, from that of missing values on."""
    finite = edges[np.isfinite(edges)]
    if not len(finite):
        return np.array([np.nan, *np.zeros(len(edges) + 1)])
    edges = edges.clip(finite[0], finite[-1])
    gaps = np.diff(edges) if len(edges) > 1 else np.ones(1)
    ends = np.array([edges[0] - gaps[0], *edges, edges[-1] + gaps[-1]])
    return np.array([np.nan, *(ends[:-1] / 2 + ends[1:] / 2)])


def _score_inputs(
    features: Features, sources: list[Sources], effects: dict[int, Array]
) -> list[OwnEffect]:
    """Return an input's term in each score, times the slope of that score's effect."""
    table = np.zeros((features.terms.shape[1], next(iter(effects.values())).shape[1]))
    for score, effect in effects.items():
        middles = _middles(features.edges_of(score))[1:]  # a score's buckets are equally full
        middles -= middles.mean()
        slopes = middles @ effect[1:] / (middles @ middles or 1)
        table += np.outer(features.terms[features.definitions[score, 1]], slopes)
    return [
        OwnEffect(sources[f], False, f, part, float(part[1:].var(axis=0).sum()))
        for f, part in enumerate(np.split(table, features.term_starts[1:-1]))
    ]


def _level_effects(features: Features, effects: dict[int, Array]) -> list[OwnEffect]:
    """For a combination of categories: over the combinations that the training rows had."""
    encoder = features.encoders[features.definitions[min(effects), 1]]
    by_key = sum(
        effect[features.buckets_of(f, encoder.statistics[features.definitions[f, 2], :-1])]
        for f, effect in effects.items()
    )
    levels = features.codes_of(encoder) - int(UNSEEN)
    sizes = [len(features.schema.columns[j].levels) - int(UNSEEN) for j in encoder.columns]
    parts = _decompose(np.asarray(by_key), encoder.counts.astype(np.float64), levels, sizes)
    return [OwnEffect((j,), True, j, *part) for j, part in zip(encoder.columns, parts, strict=True)]


def _number_effects(
    features: Features, trees: Trees, flow: Flow, columns: Sources, effects: dict[int, Array]
) -> list[OwnEffect]:
    """For arithmetic on two columns: over all pairs of their buckets."""
    plain = [features.definitions.tolist().index([VALUE, j, 0]) for j in columns]
    sizes = features.n_buckets[plain].tolist()
    buckets = np.indices(sizes).reshape(2, -1)
    block, masses = np.empty((2, buckets.shape[1])), np.ones(buckets.shape[1])
    for side, f in enumerate(plain):
        block[side] = _middles(features.edges_of(f))[buckets[side]]
        masses *= _bucket_masses(trees, flow, f, sizes[side])[buckets[side]]
    local = features.definitions[list(effects)]
    local[:, 1:] = local[:, 1:] == columns[1]
    values = np.empty((len(local), block.shape[1]))
    fills = features.formulas.fills[list(columns)]
    formulas = features.formulas._replace(definitions=local, fills=fills)
    compute_features(formulas, np.arange(len(local)), block, values)
    by_pair = sum(effects[f][features.buckets_of(f, values[i])] for i, f in enumerate(effects))
    parts = _decompose(np.asarray(by_pair), masses, buckets, sizes)
    return [OwnEffect((j,), False, f, *p) for j, f, p in zip(columns, plain, parts, strict=True)]


def _bucket_masses(trees: Trees, flow: Flow, feature: int, n_buckets: int) -> Array:
    """Return each bucket's share of the training rows, as the first splits on `feature` divide
    them.
    """
    tested = trees.nodes[:, FEATURE]
    splits = above = np.flatnonzero(tested == feature)
    reach = np.ones(len(splits))
    while (is_inner := flow.parents[above] >= 0).any():
        reach *= flow.fractions[above] * ~(is_inner & (tested[flow.parents[above]] == feature))
        above = np.where(is_inner, flow.parents[above], above)
    lefts, highs = flow.fractions[above + trees.nodes[splits, LEFT]], trees.nodes[splits, HIGH]
    # A deep split sees rows that other features chose, so it says little about all of them.
    prior, ends = _EVEN_SPLITS / n_buckets, np.arange(1, n_buckets - 1)
    weights = np.bincount(highs, reach**2, n_buckets)[ends] + prior
    sums = np.bincount(highs, lefts * reach**2, n_buckets)[ends] + prior * ends / (n_buckets - 1)
    fitted = isotonic_regression(sums / weights, sample_weight=weights)
    below, runs = np.unique(fitted, return_inverse=True)
    middles = np.bincount(runs, weights * ends) / np.bincount(runs, weights)
    below = np.interp(np.arange(n_buckets), [0, *middles, n_buckets - 1], [0, *below, 1])
    return np.diff(below, prepend=0)


def _decompose(
    effects: Array, masses: Array, codes: Array, sizes: list[int]
) -> list[tuple[Array, float]]:
    """Return for each source, the mean of ``effects[cell]`` by ``codes[source, cell]``, and a
    variance.

    The other sources vary independently, and a cell that is not listed has no effect. Means over
    the listed cells alone would credit one effect to each of several columns that go together.
    The variance counts what no source explains alone, so a pure interaction is shared equally.
    """
    masses = masses / (masses.sum() or 1)
    effects = effects - masses @ effects
    margins = np.array([np.bincount(code, masses)[code] for code in codes])
    tables = []
    for i, (code, size) in enumerate(zip(codes, sizes, strict=True)):
        chances = np.delete(margins, i, axis=0).prod(axis=0)
        cells = code, np.arange(len(code))
        tables.append(sparse.csr_array((chances, cells), (size, len(code))) @ effects)
    owns = [table[code] for table, code in zip(tables, codes, strict=True)]
    joint = (masses @ (effects - sum(owns)) ** 2).sum()
    variances = [float((masses @ own**2).sum() + joint) for own in owns]
    return list(zip(tables, variances, strict=True))
