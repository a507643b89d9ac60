"""Derived features, each family kept only if held-out rows agree.

A *probe* is a few quick, early-stopped members on a sample of the rows. One probe ranks the
columns. Each family of candidates is then built from the top columns, cut down to those that a
probe uses most, and kept if a probe with them has a clearly lower held-out loss than one without.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from gbtrees.features.catalog import ALL_KINDS, source_shares
from gbtrees.features.feature_set import (
    Definition,
    Features,
    append_features,
    drop_features,
    key_factors,
)
from gbtrees.features.kinds.arithmetic import arithmetic_of
from gbtrees.features.kinds.statistic import MAX_KEYS
from gbtrees.model.record import VALIDATION
from gbtrees.ops import features as kinds
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.training.bag import Trainer, join_members, stack_curves
from gbtrees.training.booster import Member, Stage
from gbtrees.training.clock import OutOfTimeError
from gbtrees.training.feature_search.screening import mark_ids, useless_features
from gbtrees.training.featurizer import COARSE_BINS, Featurizer
from gbtrees.training.folds import Splitter
from gbtrees.training.sliced_dataset import SlicedDataset

Extension = Callable[[Featurizer, Features], Features]

_PROBE_ROWS = 50_000
_FEW_ROWS = 4_000  # below this, every row is held out by one member of a probe
_FEWEST_LABELS = 100  # a verdict on fewer rows of classes is mostly chance
_PROBE: dict[str, Any] = {
    "n_estimators": 60,
    "learning_rate": 0.3,
    "grow_policy": "depthwise",
    "max_depth": 5,
    "max_leaf_nodes": None,
    "early_stopping": True,
    "validation_fraction": 0.25,
    "n_iter_no_change": 6,
}
_LARGE_PROBE: dict[str, Any] = {"grow_policy": "leafwise", "max_depth": None, "max_leaf_nodes": 63}
_PROBE_NOISE = 0.5  # times the root of the rows: the gain that chance alone often shows
_LEAST_GAIN = 0.005  # of the held-out loss

_TOP_NUMBERS, _KEPT_ARITHMETIC, _SPARE_ARITHMETIC = 12, 32, 48
_SIFTING_ROWS, _SIFTING_BINS, _SIFTING_ROUNDS = 8_000, 31, 30  # a probe of some 200 candidates
_TOP_FOR_PAIRS, _TOP_FOR_TRIPLES, _KEPT_COMBINATIONS = 8, 5, 16
_MAX_STATISTICS_TRIED = 96
_MAX_SCORE_INPUTS = 400


class Probe(NamedTuple):
    loss: float
    gains: Array  # by feature
    members: list[Member]
    own_features: list[Features]

    def beats(self, other: "Probe", least_gain: float) -> bool:
        return other.loss - self.loss > least_gain * abs(other.loss)


def derive(trainer: Trainer, features: Features) -> Features:
    """Return `features`, and those derived from them that a probe finds to pay."""
    featurizer, prober = trainer.featurizer, _prober(trainer)
    if prober is None:
        return features
    n_rows, n_probed = len(featurizer.data), len(prober.featurizer.data)
    # A small probe is noisy; and with more rows than the probe saw, trees need less help.
    least_gain = max(_PROBE_NOISE / n_probed**0.5, _LEAST_GAIN * (n_rows / n_probed) ** 0.5)
    plain, best = _first_probes(prober, features, least_gain)
    if n_probed == n_rows:  # more rows overfit less, and can use columns that a sample cannot
        useless = useless_features(prober, best.members, best.own_features, plain.gains)
        if len(useless):
            schema = mark_ids(features, useless, prober.featurizer.data.gather().table)
            features = replace(drop_features(features, useless), schema=schema)
            plain, best = _first_probes(prober, features, least_gain)
    ranked = _ranked(plain.gains @ source_shares(features), featurizer)
    has_scores = best is not plain
    probed = features  # `features`, as learned from the probe's rows
    for family, own_least_gain in _FAMILIES:
        if (extend := family(prober, probed, ranked)) is None:
            continue
        larger = extend(prober.featurizer, probed)
        trial = _probe(prober, prober.featurizer.add_scores(larger) if has_scores else larger)
        if trial.beats(best, max(least_gain, own_least_gain)):
            best, probed = trial, larger
            features = larger if n_probed == n_rows else extend(featurizer, features)
    return featurizer.add_scores(features) if has_scores else features


def with_spare_features(trainer: Trainer, features: Features) -> tuple[Features, int, bool]:
    """Add the candidates that no probe has chosen, and many more of arithmetic.

    Also return how many of them are not scores, and whether any is. They hedge a probe's verdict,
    which a little chance can turn.
    """
    if (prober := _prober(trainer)) is None:
        return features, 0, False
    featurizer, is_score = trainer.featurizer, features.definitions[:, 0] == kinds.SCORE
    plain = replace(
        drop_features(features, np.flatnonzero(is_score)),
        term_starts=features.term_starts[:1],
        terms=features.terms[:0, :0],
    )
    by_column = _probe(prober, plain).gains @ source_shares(plain)
    ranked = _ranked(by_column, featurizer)
    extensions = [_arithmetic(prober, plain, ranked, _SPARE_ARITHMETIC)]
    if all(len(encoder.columns) == 1 for encoder in plain.encoders):
        extensions.append(_combinations(prober, plain, ranked))
    larger = plain
    for extend in filter(None, extensions):
        larger = extend(featurizer, larger)
    n_spare, scored = len(larger) - len(plain), features
    if not is_score.any() and _may_score(featurizer, plain, by_column):
        scored = featurizer.add_scores(plain)
    scores = range(len(plain), len(scored))
    larger = append_features(
        replace(larger, term_starts=scored.term_starts, terms=scored.terms),
        scored.definitions[len(plain) :].tolist(),
        [scored.edges_of(f) for f in scores],
    )
    return larger, n_spare, len(scored) > len(features)


def _ranked(by_column: Array, featurizer: Featurizer) -> list[int]:
    ranked = np.argsort(-by_column, kind="stable").tolist()
    return [j for j in ranked if by_column[j] > 0 and featurizer.constraints.may_combine([j])]


def _may_score(featurizer: Featurizer, features: Features, by_column: Array) -> bool:
    is_small = len(features) <= _MAX_SCORE_INPUTS
    return (
        len(_ranked(by_column, featurizer)) > 1 and is_small and not featurizer.constraints.groups
    )


def gain_of_large_trees(trainer: Trainer, features: Features) -> float:
    """Return the share of a probe's held-out loss that larger trees save. It may be negative."""
    if (prober := _prober(trainer)) is None:
        return -np.inf
    larger = replace(prober, parameters=replace(prober.parameters, **_LARGE_PROBE))
    usual = _probe(prober, features).loss
    return (usual - _probe(larger, features).loss) / (abs(usual) or 1)


def _first_probes(prober: Trainer, features: Features, least_gain: float) -> tuple[Probe, Probe]:
    """Return a probe of `features`; and one with ridge scores too if they pay, or else the same
    again.

    Scores are judged first, as they often make the others needless; but they are added last.
    """
    plain = _probe(prober, features)
    if not _may_score(prober.featurizer, features, plain.gains @ source_shares(features)):
        return plain, plain
    if (with_scores := prober.featurizer.add_scores(features)) is features:
        return plain, plain
    scored = _probe(prober, with_scores)
    return plain, scored if scored.beats(plain, least_gain) else plain


def with_unprobed(featurizer: Featurizer, features: Features) -> Features:
    """Add the derived features that need no probe, unless they have only one value."""
    free = (
        j for j in range(len(features.schema.columns)) if featurizer.constraints.may_combine([j])
    )
    parts = [one for j in free for kind in ALL_KINDS for one in kind.derived(features.schema, j)]
    n_buckets = featurizer.extend(features, parts).n_buckets[len(features) :]
    return featurizer.extend(
        features, [part for part, n in zip(parts, n_buckets, strict=True) if n > 2]
    )


def _prober(trainer: Trainer, n_rows: int = _PROBE_ROWS) -> Trainer | None:
    featurizer = trainer.featurizer
    key = derive_key(featurizer.key, "probes")
    data = SlicedDataset.of(featurizer.data.sample(n_rows, key).gather())
    places = Splitter(data).hold_outs(derive_key(key, "folds"))
    if places.n_places < (_FEWEST_LABELS if data.has_classes else 2):
        return None
    return replace(
        trainer,
        featurizer=replace(featurizer, data=data),
        parameters=replace(trainer.parameters, **_PROBE, n_bags=4 if len(data) < _FEW_ROWS else 2),
        style=trainer.style._replace(overshoot=1.0),
        folds=places,
        backend=trainer.backend.for_probes(),
        scorer=None,
        rounds=None,
    )


def _probe(prober: Trainer, features: Features) -> Probe:
    members = [Member() for _ in range(prober.parameters.n_bags)]

    def watch(number: int, stage: Stage) -> bool:
        if prober.probe_clock.left < 0:
            raise OutOfTimeError
        return False

    own_features = prober.train_bag(members, features, watch)
    if prober.style.stops_together:
        loss = float(stack_curves(members)[VALIDATION].sum(axis=0).min())
    else:
        loss = sum(min(member.curves[VALIDATION]) for member in members)
    return Probe(
        loss, join_members(members, features, prober.link).feature_gains(), members, own_features
    )


def _most_used(
    prober: Trainer, larger: Features, n_old: int, n_candidates: int, n_kept: int
) -> Array:
    """Return the candidates, each with an equal run of the features after `n_old`, that gain the
    most.
    """
    if n_candidates <= n_kept:
        return np.arange(n_candidates)
    gains = _probe(prober, larger).gains[n_old:].reshape(n_candidates, -1).sum(axis=1)
    return np.argsort(-gains, kind="stable")[:n_kept]


def _arithmetic(
    prober: Trainer, features: Features, ranked: list[int], n_kept: int = _KEPT_ARITHMETIC
) -> Extension | None:
    """Differences, products and ratios of numbers, and the time between two dates."""
    definitions = features.definitions
    varied = set(definitions[(definitions[:, 0] == kinds.VALUE) & (features.n_buckets > 3), 1])
    candidates: list[Definition] = []
    for a, b in combinations([j for j in ranked if j in varied][:_TOP_NUMBERS], 2):
        if prober.featurizer.constraints.may_combine([a, b]):
            candidates += arithmetic_of(features.schema, a, b)
    known = set(map(tuple, definitions.tolist()))
    if not (candidates := [one for one in candidates if one not in known]):
        return None
    if len(candidates) > n_kept:
        sifter = _prober(prober, _SIFTING_ROWS) or prober
        quick = replace(sifter.parameters, n_bags=2, n_estimators=_SIFTING_ROUNDS)
        larger = sifter.featurizer.coarser(_SIFTING_BINS).extend(features, candidates)
        sifter = replace(sifter, parameters=quick)
        kept = _most_used(sifter, larger, len(features), len(candidates), n_kept)
        candidates = [candidates[i] for i in kept]
    return lambda featurizer, base: featurizer.coarser(COARSE_BINS).extend(base, candidates)


def _combinations(prober: Trainer, features: Features, ranked: list[int]) -> Extension | None:
    """Statistics of pairs and triples of categories."""
    columns = features.schema.columns
    top = [j for j in ranked if columns[j].kind == "category" and not columns[j].order]
    candidates = [*combinations(top[:_TOP_FOR_PAIRS], 2), *combinations(top[:_TOP_FOR_TRIPLES], 3)]
    candidates = [one for one in candidates if key_factors(features.schema, one)[-1] < MAX_KEYS]
    candidates = list(filter(prober.featurizer.constraints.may_combine, candidates))
    candidates.sort(key=lambda one: max(map(top.index, one)))
    del candidates[max(_MAX_STATISTICS_TRIED // (1 + len(prober.link.base)), 3) :]
    if not candidates:
        return None
    larger = prober.featurizer.extend(features, [], candidates)
    kept = _most_used(prober, larger, len(features), len(candidates), _KEPT_COMBINATIONS)
    return lambda featurizer, base: featurizer.extend(base, [], [candidates[i] for i in kept])


# Each with the least share of the held-out loss that it must save. Arithmetic adds many features,
# so its share is higher. It is last, since scores read what comes before it.
_FAMILIES = ((_combinations, _LEAST_GAIN), (_arithmetic, 2 * _LEAST_GAIN))
