"""The families of derived features, each cut down to the candidates that a probe is to judge.

A family is found from a prober, the features so far, and the columns from the most useful down.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from gbtrees.features.block import NewFeatures
from gbtrees.features.feature_set import FeatureSet
from gbtrees.features.kinds.arithmetic import Arithmetic
from gbtrees.features.kinds.distances import Distances
from gbtrees.features.kinds.statistic import Statistics
from gbtrees.features.levels import MAX_KEYS, key_factors
from gbtrees.ops.arrays import Array
from gbtrees.training.feature_search.probes import Prober
from gbtrees.training.training_set import TrainingSet

# Some chosen features, to be learned from any rows: a probe's sample first, and then all of them.
Candidates = Callable[[TrainingSet], list[NewFeatures]]


def _nothing(_: TrainingSet) -> list[NewFeatures]:
    return []


class Family(NamedTuple):
    """Some candidates, and what else may be offered to the members that take spare features."""

    candidates: Candidates
    least_gain: float  # of a probe's held-out loss
    likeliest: Candidates = _nothing  # of the candidates, should they be narrowly refused
    runners_up: Candidates = _nothing  # that did not become candidates


def find_combinations(prober: Prober, features: FeatureSet, ranked: list[int]) -> Family | None:
    """Statistics of pairs and triples of categories."""
    settings = prober.rows.tuning.probes
    schema = features.schema
    top = [
        j for j in ranked if schema.columns[j].kind == "category" and not schema.columns[j].order
    ]
    pairs = combinations(top[: settings.top_for_pairs], 2)
    triples = combinations(top[: settings.top_for_triples], 3)
    chosen = [
        columns
        for columns in (*pairs, *triples)
        if key_factors(schema, columns)[-1] < MAX_KEYS
        and prober.rows.constraints.may_combine(columns)
    ]
    chosen.sort(key=lambda columns: max(map(top.index, columns)))
    del chosen[max(settings.most_statistics // (1 + len(prober.rows.link.base)), 3) :]

    def learn(rows: TrainingSet) -> list[NewFeatures]:
        return Statistics.learn_each(rows, chosen, of_residuals=rows.averages_residuals[0])

    if len(chosen) > settings.kept_combinations:
        order = _most_used(prober, features, learn(prober.rows), len(chosen))
        chosen = [chosen[i] for i in order[: settings.kept_combinations]]
    # None is a likely spare: looking them up can double the time to predict, for next to no gain.
    return Family(learn, settings.least_gain) if chosen else None


def find_equalities(prober: Prober, features: FeatureSet, ranked: list[int]) -> Family | None:
    """Whether two numbers are equal, where they often are: an amount that was paid in full, say.

    Such columns need not be of any use alone, so all pairs are looked at.
    """
    rows = prober.rows
    settings = rows.tuning.probes
    n_buckets = features.n_buckets
    columns = [
        j
        for j in dict.fromkeys([*ranked, *features.of_values])
        if j in features.of_values
        and n_buckets[features.of_values[j]] >= settings.fewest_equal_rows
        and features.schema.columns[j].kind == "number"
        and not features.schema.columns[j].origin
    ][: settings.top_for_equalities]
    if len(columns) < 2:
        return None
    sample = rows.data.sample(rows.tuning.samples.small, rows.key).gather()
    values = np.array([sample.table.column(j) for j in columns])
    targets = np.nan_to_num(rows.loss.level_targets(sample.y)).astype(np.float64)
    targets -= targets.mean(axis=1, keepdims=True)

    gains = {}
    for left, right, is_equal in _often_equal(values, settings.fewest_equal_rows):
        pair = columns[left], columns[right]
        if rows.constraints.may_combine(pair):
            gains[pair] = np.square(targets[:, is_equal].sum(axis=1)).sum() / is_equal.var()
    if not gains:
        return None
    pairs = sorted(gains, key=lambda pair: -gains[pair])[: settings.kept_equalities]
    flags = NewFeatures(Distances.of(pairs), [np.zeros(1) for _ in pairs])
    return Family(lambda _: [flags], settings.least_gain)


def find_arithmetic(prober: Prober, features: FeatureSet, ranked: list[int]) -> Family | None:
    """Differences, products and ratios of numbers, and the time between two dates."""
    settings = prober.rows.tuning.probes
    n_kept = settings.kept_arithmetic
    n_buckets = features.n_buckets
    varied = {j for j, feature in features.of_values.items() if n_buckets[feature] > 3}
    top = [j for j in ranked if j in varied][: settings.top_numbers]
    pairs = filter(prober.rows.constraints.may_combine, combinations(top, 2))
    block = Arithmetic.of_pairs(features.schema, pairs)
    if not len(block):
        return None
    order = np.arange(len(block))
    if len(block) > n_kept:
        sifter = Prober.of(prober.rows, settings.sifting_rows, prober.settings, prober.context)
        sifter = sifter or prober
        quicker = sifter.settings.changed({"n_bags": 2, "n_estimators": settings.sifting_rounds})
        added = [block.with_edges(sifter.rows, settings.sifting_bins)]
        order = _most_used(replace(sifter, settings=quicker), features, added, len(block))

    def candidates(chosen: Array) -> Candidates:
        return lambda rows: [block.select(chosen).with_edges(rows, rows.settings.coarse_bins)]

    return Family(
        candidates=candidates(order[:n_kept]),
        least_gain=2 * settings.least_gain,  # since they are many
        likeliest=candidates(order[: settings.spare_arithmetic]),
        runners_up=candidates(order[n_kept : 2 * n_kept]),
    )


# Ridge scores read the features that come before arithmetic.
FAMILIES = (find_combinations, find_equalities, find_arithmetic)


def _often_equal(values: Array, fewest_rows: int) -> Iterator[tuple[int, int, Array]]:
    """Yield the pairs of ``values[column, row]`` that are equal far more often than by chance.

    Each comes with the mask of its equal rows. A pair that hardly ever differs is left out.
    """
    shifted = np.roll(values, values.shape[1] // 3, axis=1)
    is_known = ~np.isnan(values)
    for left in range(len(values) - 1):
        are_equal = values == values[left]
        n_equal = np.count_nonzero(are_equal, axis=1)
        for right in (left + 1 + np.flatnonzero(n_equal[left + 1 :] >= fewest_rows)).tolist():
            n_unequal = np.count_nonzero(is_known[left] & is_known[right]) - n_equal[right]
            n_by_chance = np.count_nonzero(values[left] == shifted[right])
            if n_unequal < fewest_rows or n_equal[right] <= 4 * n_by_chance:
                continue
            # Two columns that are both 0 in the same rows show that without any help.
            if len(np.unique(values[left, are_equal[right]])) >= fewest_rows:
                yield left, right, are_equal[right]


def _most_used(prober: Prober, features: FeatureSet, added: list[NewFeatures], n: int) -> Array:
    """Return `n` candidates, each an equal run of the `added` features, by falling gain."""
    gains = prober.run(features.extended(added)).gains[len(features) :]
    return np.argsort(-gains.reshape(n, -1).sum(axis=1), kind="stable")
