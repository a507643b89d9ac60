"""Choosing a model's features. Each family of derived ones is kept only if held-out rows agree.

One probe ranks the columns. Each family of candidates is then built from the top columns, and kept
if a probe with them has a clearly lower held-out loss. A little chance can turn such a verdict, so
some members of a bag also see *spare* features, which no probe chose.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gbtrees.features.block import NewFeatures
from gbtrees.features.feature_set import FeatureSet
from gbtrees.features.kinds.arithmetic import Arithmetic
from gbtrees.features.kinds.calendar import PART_NAMES, CalendarParts
from gbtrees.features.kinds.ridge import RidgeScores
from gbtrees.model.parameters import CALENDAR_ONLY
from gbtrees.ops.randomness import derive_key
from gbtrees.training.config import Context, OutOfTimeError
from gbtrees.training.feature_search.families import FAMILIES, Candidates
from gbtrees.training.feature_search.probes import Probe, Prober
from gbtrees.training.forecasting.time_order import keep_strays_apart
from gbtrees.training.plan import Plan
from gbtrees.training.training_set import TrainingSet


class _Verdicts(NamedTuple):
    """What the probes have found."""

    features: FeatureSet  # with the families that pay, but not yet with scores
    spare: list[Candidates]
    has_scores: bool
    may_score: bool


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
            verdicts = _judge_families(rows, prober, features, plan.parameters.takes_all_features)
            features, plan = _apply_verdicts(rows, verdicts, plan)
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


def _judge_families(
    rows: TrainingSet, prober: Prober, features: FeatureSet, keeps_all: bool
) -> _Verdicts:
    """Unless it `keeps_all`, only the likeliest of the refused features are spare."""
    settings = rows.tuning.probes
    sample = prober.rows
    sees_all_rows = len(sample) == len(rows)
    # A small probe is noisy; and with more rows than the probe saw, trees need less help.
    least_gain = max(
        settings.noise / len(sample) ** 0.5, settings.least_gain * (len(rows) / len(sample)) ** 0.5
    )
    clear_harm = settings.clear_harm * least_gain
    plain = prober.run(features)
    scored = _probe_scores(prober, features, plain)
    has_scores = scored is not None and scored.beats(plain, least_gain)
    best = scored if scored is not None and has_scores else plain
    ranked = _rank_columns(plain, rows)
    probed = features  # `features`, as learned from the probe's rows
    spare = []
    for find_family in FAMILIES:
        if (family := find_family(prober, probed, ranked)) is None:
            continue
        larger = probed.extended(family.candidates(sample))
        trial = prober.run(add_scores(sample, larger) if has_scores else larger)
        if trial.beats(best, max(least_gain, family.least_gain)):
            best = trial
            probed = larger
            features = larger if sees_all_rows else features.extended(family.candidates(rows))
        elif keeps_all:
            spare.append(family.candidates)
        elif not best.beats(trial, clear_harm):
            spare.append(family.likeliest)
        if keeps_all:
            spare.append(family.runners_up)
    may_score = scored is not None and (keeps_all or not plain.beats(scored, clear_harm))
    return _Verdicts(features, spare, has_scores, may_score)


def _apply_verdicts(rows: TrainingSet, verdicts: _Verdicts, plan: Plan) -> tuple[FeatureSet, Plan]:
    """Return the chosen features, and the spare ones if any member is to see those."""
    features = verdicts.features
    wants_spare = plan.options.hedges_features or plan.parameters.takes_all_features
    if verdicts.has_scores or (wants_spare and verdicts.may_score):
        features = add_scores(rows, features)
    if not wants_spare:
        return features, plan
    spare = [new for candidates in verdicts.spare for new in candidates(rows)]
    plan = replace(
        plan,
        n_spare_features=sum(len(new.block) for new in spare),
        has_spare_scores=not verdicts.has_scores and len(features) > len(verdicts.features),
    )
    return features.extended(spare), plan


def _probe_scores(prober: Prober, features: FeatureSet, plain: Probe) -> Probe | None:
    """Return a probe with ridge scores, if the rows can have any.

    Scores are judged first, as they often make the others needless; but they are added last.
    """
    if not _may_score(plain, prober.rows):
        return None
    with_scores = add_scores(prober.rows, features)
    return prober.run(with_scores) if len(with_scores) > len(features) else None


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
