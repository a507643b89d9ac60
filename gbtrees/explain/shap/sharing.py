"""Who plays in TreeSHAP, and how a derived feature's value goes back to its sources.

All features of the same columns are one player, and so are all scores. A player of several
columns hands its value over in two parts. Each source first gets its *solo effect*: how far knowing
that source alone moves the trees' mean, through this player's features. The rest is shared out in
fixed proportions, by how much each source can move the features' effect.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.isotonic import isotonic_regression

from gbtrees.data.schema import UNSEEN
from gbtrees.explain.shap.paths import Flow
from gbtrees.explain.shap.scores import ScoreEffects
from gbtrees.features.block import BucketBlock
from gbtrees.features.feature_set import FeatureSet, Sources
from gbtrees.features.kinds.statistic import Statistics
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.trees.ensemble import FEATURE, HIGH, LEFT, Trees

_EVEN_SPLITS = 2  # buckets are cut to be equally full, which counts as this many root splits


class SoloEffect(NamedTuple):
    """A table by the bucket of a feature, or by the level of a column, counted from `UNSEEN`."""

    taker: Sources
    is_by_level: bool
    source: int
    table: Array  # float64 [bucket or level, logit]
    variance: float  # what the taker's share of the rest goes by


class Reallocation(NamedTuple):
    """How one player of several columns, the giver, hands its value over."""

    giver: Sources
    solo_effects: list[SoloEffect]
    scores: Sequence[ScoreEffects] = ()  # which give the solo effects of their inputs

    def shares(self) -> dict[Sources, float]:
        """Return each taker's share of what the solo effects leave."""
        variances = dict.fromkeys((effect.taker for effect in self.solo_effects), 0.0)
        for effect in self.solo_effects:
            variances[effect.taker] += effect.variance
        spreads = np.sqrt([*variances.values()])
        spreads = spreads if spreads.any() else spreads + 1
        return dict(zip(variances, spreads / spreads.sum(), strict=True))


def plan_reallocations(
    features: FeatureSet, trees: Trees, flow: Flow, effects: dict[int, Array]
) -> list[Reallocation]:
    """In the order to apply them. `effects` are the derived features' lone effects, by bucket."""
    sources = features.sources
    effects = {f: effect[: features.n_buckets[f]] for f, effect in effects.items()}
    reallocations = []
    if of_scores := {f: effects.pop(f) for f in list(effects) if not sources[f]}:
        reallocations.append(_reallocate_scores(features, of_scores))
        # An input of several columns hands on in its turn what the scores give it.
        for solo in reallocations[0].solo_effects:
            if len(solo.taker) > 1:
                effects[solo.source] = effects.get(solo.source, 0) + solo.table
        for scores in reallocations[0].scores:
            for i, feature in enumerate(scores.inputs.tolist()):
                if len(sources[feature]) > 1:
                    effects[feature] += scores.by_bucket(i, features.n_buckets[feature])
    for giver in sorted({sources[f] for f in effects}):
        of_giver = {f: effect for f, effect in effects.items() if sources[f] == giver}
        if all(isinstance(features.locate(f)[0], Statistics) for f in of_giver):
            solo_effects = _level_effects(features, of_giver)
        elif len(giver) == 2 and features.of_values.keys() >= set(giver):
            solo_effects = _number_effects(features, trees, flow, giver, of_giver)
        else:  # nothing is known of the formula, so its columns share it equally
            nothing = np.zeros((MAX_BUCKETS, trees.values.shape[1]))
            solo_effects = [SoloEffect((j,), False, min(of_giver), nothing, 1.0) for j in giver]
        reallocations.append(Reallocation(giver, solo_effects))
    return reallocations


def _reallocate_scores(features: FeatureSet, effects: dict[int, Array]) -> Reallocation:
    """The features of all bucket blocks are one player, which hands its value to their inputs."""
    solo_effects = []
    scores = []
    for block, ids in features.of_kind(BucketBlock):
        if not (of_block := {f: effects[f] for f in ids.tolist() if f in effects}):
            continue
        variances = (block.input_strengths() ** 2).sum(axis=0)
        if block.is_sum:
            scores.append(ScoreEffects(features, block, of_block))
            variances = scores[-1].variances
        for f, variance in zip(block.inputs.tolist(), variances.tolist(), strict=True):
            nothing = np.zeros((features.n_buckets[f], effects[min(of_block)].shape[1]))
            solo_effects.append(SoloEffect(features.sources[f], False, f, nothing, variance))
    return Reallocation((), solo_effects, scores)


def _middles(edges: Array) -> Array:
    """Return a value in each bucket, from that of missing values on."""
    finite = edges[np.isfinite(edges)]
    if not len(finite):
        return np.array([np.nan, *np.zeros(len(edges) + 1)])
    edges = edges.clip(finite[0], finite[-1])
    gaps = np.diff(edges) if len(edges) > 1 else np.ones(1)
    ends = np.array([edges[0] - gaps[0], *edges, edges[-1] + gaps[-1]])
    return np.array([np.nan, *(ends[:-1] / 2 + ends[1:] / 2)])


def _level_effects(features: FeatureSet, effects: dict[int, Array]) -> list[SoloEffect]:
    """For a combination of categories: over the combinations that the training rows had."""
    block = features.locate(min(effects))[0]
    by_key = sum(
        effect[features.buckets_of(f, block.statistics[features.locate(f)[1], :-1])]
        for f, effect in effects.items()
    )
    levels = block.codes(features.schema) - int(UNSEEN)
    sizes = [len(features.schema.columns[j].levels) - int(UNSEEN) for j in block.columns]
    parts = _decompose(np.asarray(by_key), block.counts.astype(np.float64), levels, sizes)
    return [
        SoloEffect(taker=(j,), is_by_level=True, source=j, table=table, variance=variance)
        for j, (table, variance) in zip(block.columns, parts, strict=True)
    ]


def _number_effects(
    features: FeatureSet, trees: Trees, flow: Flow, columns: Sources, effects: dict[int, Array]
) -> list[SoloEffect]:
    """For a formula of two numbers: over all pairs of their buckets."""
    plain = [features.of_values[j] for j in columns]
    sizes = features.n_buckets[plain].tolist()
    buckets = np.indices(sizes).reshape(2, -1)
    values = {}
    masses = np.ones(buckets.shape[1])
    for side, f in enumerate(plain):
        values[columns[side]] = _middles(features.edges_of(f))[buckets[side]]
        masses *= _bucket_masses(trees, flow, f, sizes[side])[buckets[side]]
    by_pair: Any = 0
    for f, effect in effects.items():
        block, place = features.locate(f)
        operands = np.stack([values[j] for j in block.reads(place)])
        with np.errstate(all="ignore"):
            by_pair += effect[
                features.buckets_of(f, block.compute(features.schema, place, operands))
            ]
    parts = _decompose(np.asarray(by_pair), masses, buckets, sizes)
    return [
        SoloEffect(taker=(j,), is_by_level=False, source=f, table=table, variance=variance)
        for j, f, (table, variance) in zip(columns, plain, parts, strict=True)
    ]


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
    lefts = flow.fractions[above + trees.nodes[splits, LEFT]]
    highs = trees.nodes[splits, HIGH]
    # A deep split sees rows that other features chose, so it says little about all of them.
    prior = _EVEN_SPLITS / n_buckets
    ends = np.arange(1, n_buckets - 1)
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
    solos = [table[code] for table, code in zip(tables, codes, strict=True)]
    joint = (masses @ (effects - sum(solos)) ** 2).sum()
    variances = [float((masses @ solo**2).sum() + joint) for solo in solos]
    return list(zip(tables, variances, strict=True))
