"""Choosing a model's features. Each family of derived ones is kept only if held-out rows agree.

One probe ranks the columns. Each family of candidates is then built from the top columns, cut down
to those that a probe uses most, and kept if a probe with them has a clearly lower held-out loss.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

import numpy as np

from gbtrees.features.block import NewFeatures
from gbtrees.features.feature_set import FeatureSet
from gbtrees.features.kinds.arithmetic import Arithmetic
from gbtrees.features.kinds.calendar import PART_NAMES, CalendarParts
from gbtrees.features.kinds.ridge import RidgeScores
from gbtrees.features.kinds.statistic import Statistics
from gbtrees.features.levels import MAX_KEYS, key_factors
from gbtrees.model.parameters import CALENDAR_ONLY
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.training.config import Context, OutOfTimeError
from gbtrees.training.feature_search.probes import Probe, Prober
from gbtrees.training.forecasting.time_order import keep_strays_apart
from gbtrees.training.plan import Plan
from gbtrees.training.training_set import TrainingSet

# Some chosen features, to be learned from any rows: a probe's sample first, and then all of them.
Candidates = Callable[[TrainingSet], list[NewFeatures]]


def search_features(rows: TrainingSet, plan: Plan, context: Context) -> tuple[FeatureSet, Plan]:
    """Return the features, and the plan with all that probes had the time to decide."""
    features = FeatureSet.learn(rows)
    if plan.preparation.time_column is not None:
        features = keep_strays_apart(features, rows, plan.preparation.time_column)
    context = context.for_samples(context.clock.part(plan.tuning.time.probes))
    n_probed = plan.tuning.samples.large
    derives = plan.parameters.derived_features
    if derives:
        features = features.extended([_learn_calendar_parts(rows)])
    if derives is True and (prober := Prober.of(rows, n_probed, plan.settings, context)):
        try:
            derived = _derive(rows, prober, features)
            if any(variant.get("features") == "all" for variant in plan.parameters.bags):
                derived, plan = _add_spare_features(rows, prober, derived, plan)
            features = derived
        except OutOfTimeError:
            derives = CALENDAR_ONLY
    if plan.large_trees is not None:
        with suppress(OutOfTimeError):
            if _gain_of_large_trees(rows, features, plan, context) > plan.large_trees.least_gain:
                parameters, options = plan.large_trees.settings
                plan = replace(plan, parameters=parameters, options=options)
    return features, replace(plan, parameters=replace(plan.parameters, derived_features=derives))


def _learn_calendar_parts(rows: TrainingSet) -> NewFeatures:
    """These need no probe: they pay on later dates, which a random hold-out does not show."""
    dates = [
        j
        for j, column in enumerate(rows.schema.columns)
        if column.kind == "datetime" and rows.constraints.may_combine([j])
    ]
    block, edges = CalendarParts.of([(j, part) for j in dates for part in PART_NAMES]).with_edges(
        rows
    )
    varied = np.flatnonzero([len(part_edges) for part_edges in edges])
    return NewFeatures(block.select(varied), [edges[i] for i in varied.tolist()])


def _derive(rows: TrainingSet, prober: Prober, features: FeatureSet) -> FeatureSet:
    """Return `features`, and those derived from them that a probe finds to pay."""
    settings = rows.tuning.probes
    sample = prober.rows
    sees_all_rows = len(sample) == len(rows)
    # A small probe is noisy; and with more rows than the probe saw, trees need less help.
    least_gain = max(
        settings.noise / len(sample) ** 0.5, settings.least_gain * (len(rows) / len(sample)) ** 0.5
    )
    plain, best = _first_probes(prober, features, least_gain)
    ranked = _rank_columns(plain, rows)
    has_scores = best is not plain
    probed = features  # `features`, as learned from the probe's rows
    # Arithmetic is last, since scores read what comes before it.
    families = {_combinations: settings.least_gain, _arithmetic: 2 * settings.least_gain}
    for find_candidates, least_of_family in families.items():
        if (candidates := find_candidates(prober, probed, ranked)) is None:
            continue
        larger = probed.extended(candidates(sample))
        trial = prober.run(add_scores(sample, larger) if has_scores else larger)
        if trial.beats(best, max(least_gain, least_of_family)):
            best = trial
            probed = larger
            features = larger if sees_all_rows else features.extended(candidates(rows))
    return add_scores(rows, features) if has_scores else features


def _first_probes(prober: Prober, features: FeatureSet, least_gain: float) -> tuple[Probe, Probe]:
    """Return a probe of `features`; and one with ridge scores if they pay, or else the same again.

    Scores are judged first, as they often make the others needless; but they are added last.
    """
    plain = prober.run(features)
    if not _may_score(plain, prober.rows):
        return plain, plain
    if len(with_scores := add_scores(prober.rows, features)) == len(features):
        return plain, plain
    scored = prober.run(with_scores)
    return plain, scored if scored.beats(plain, least_gain) else plain


def _add_spare_features(
    rows: TrainingSet, prober: Prober, features: FeatureSet, plan: Plan
) -> tuple[FeatureSet, Plan]:
    """Add the candidates that no probe has chosen, and many more of arithmetic.

    They hedge a probe's verdict, which a little chance can turn.
    """
    direct = features.without(np.arange(features.n_direct, len(features)))
    probe = prober.run(direct)
    ranked = _rank_columns(probe, rows)
    families = [_arithmetic(prober, direct, ranked, rows.tuning.probes.spare_arithmetic)]
    if all(len(block.columns) == 1 for block, _ in direct.of_kind(Statistics)):
        families.append(_combinations(prober, direct, ranked))
    spare = [new for candidates in families if candidates for new in candidates(rows)]
    scored = features
    if len(features) == len(direct) and _may_score(probe, rows):
        scored = add_scores(rows, direct)
    n_spare = sum(len(new.block) for new in spare)
    plan = replace(plan, n_spare_features=n_spare, has_spare_scores=len(scored) > len(features))
    return scored.extended(spare), plan


def _gain_of_large_trees(
    rows: TrainingSet, features: FeatureSet, plan: Plan, context: Context
) -> float:
    """Return the share of a probe's held-out loss that larger trees save. It may be negative."""
    variant = plan.parameters.bags[0]
    prober = Prober.of(rows, plan.tuning.samples.large, plan.settings_of(variant), context)
    if prober is None:
        return -np.inf
    n_leaves = plan.tuning.probes.large_tree_leaves
    large = {"grow_policy": "leafwise", "max_depth": None, "max_leaf_nodes": n_leaves}
    allowed = plan.allowed_features(variant, features)
    usual_loss = prober.run(features, allowed).loss
    large_loss = (
        replace(prober, settings=prober.settings.changed(large)).run(features, allowed).loss
    )
    return (usual_loss - large_loss) / (abs(usual_loss) or 1)


def _rank_columns(probe: Probe, rows: TrainingSet) -> list[int]:
    """Return the columns that features may be derived from, the most useful first."""
    gains = probe.column_gains()
    ranked = np.argsort(-gains, kind="stable").tolist()
    return [j for j in ranked if gains[j] > 0 and rows.constraints.may_combine([j])]


def _may_score(probe: Probe, rows: TrainingSet) -> bool:
    is_narrow = len(probe.gains) <= rows.tuning.probes.most_score_inputs
    return is_narrow and not rows.constraints.groups and len(_rank_columns(probe, rows)) > 1


def add_scores(rows: TrainingSet, features: FeatureSet) -> FeatureSet:
    """Scores stop short of arithmetic: with so many more inputs, they would fit their own rows."""
    n_inputs = min((ids[0] for _, ids in features.of_kind(Arithmetic)), default=len(features))
    chosen = rows.data.sample_rows(rows.tuning.samples.huge, derive_key(rows.key, "edges"))
    sample = rows.subset(chosen, rows.key)
    buckets = sample.leak_free_buckets(features)[0]
    inputs = sample.bucket_inputs(features, buckets, np.arange(n_inputs))
    return features.extended(RidgeScores.learn_from(sample, inputs))


def _most_used(prober: Prober, features: FeatureSet, added: list[NewFeatures], n: int) -> Array:
    """Return `n` candidates, each an equal run of the `added` features, by falling gain."""
    gains = prober.run(features.extended(added)).gains[len(features) :]
    return np.argsort(-gains.reshape(n, -1).sum(axis=1), kind="stable")


def _arithmetic(
    prober: Prober, features: FeatureSet, ranked: list[int], n_kept: int | None = None
) -> Candidates | None:
    """Differences, products and ratios of numbers, and the time between two dates."""
    settings = prober.rows.tuning.probes
    n_kept = n_kept or settings.kept_arithmetic
    n_buckets = features.n_buckets
    varied = {j for j, feature in features.of_values.items() if n_buckets[feature] > 3}
    top = [j for j in ranked if j in varied][: settings.top_numbers]
    pairs = filter(prober.rows.constraints.may_combine, combinations(top, 2))
    block = Arithmetic.of_pairs(features.schema, pairs)
    for known, _ in features.of_kind(Arithmetic):
        block = block.without(known)
    if not len(block):
        return None
    if len(block) > n_kept:
        sifter = Prober.of(prober.rows, settings.sifting_rows, prober.settings, prober.context)
        sifter = sifter or prober
        quicker = sifter.settings.changed({"n_bags": 2, "n_estimators": settings.sifting_rounds})
        added = [block.with_edges(sifter.rows, settings.sifting_bins)]
        order = _most_used(replace(sifter, settings=quicker), features, added, len(block))
        block = block.select(order[:n_kept])
    return lambda rows: [block.with_edges(rows, rows.settings.coarse_bins)]


def _combinations(prober: Prober, features: FeatureSet, ranked: list[int]) -> Candidates | None:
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
    return learn if chosen else None
