"""Finding columns that only give trees something to overfit, such as an id or pure noise.

A column with many values offers so many thresholds that chance alone earns it splits. It is kept
if shuffling it clearly raises a probe's loss on held-out rows, or it has a clear linear trend.
"""

from dataclasses import replace
from itertools import islice

import numpy as np

from gbtrees.data.table import Table
from gbtrees.features.bucketizer import Bucketizer
from gbtrees.features.edges import has_far_values
from gbtrees.features.feature_set import FeatureSet
from gbtrees.model.predictor import walk_buckets
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import row_hashes
from gbtrees.training.bag import Bag
from gbtrees.training.tuning import ScreeningSettings


def drop_useless_features(features: FeatureSet, probe: Bag, gains: Array) -> FeatureSet:
    """Return `features` without those, or the very same object. Whole numbers then count as ids.

    The `probe` has trained on `features`, perhaps with scores.
    """
    settings = probe.rows.tuning.screening
    table = probe.rows.data.gather().table
    if not probe.rows.loss.is_pointwise:
        return features
    if not len(suspects := _find_suspects(features, table, gains, settings)):
        return features
    by_member = [_rises(probe, number, suspects) for number in range(len(probe.members))]
    rises = np.concatenate(by_member, axis=1, dtype=np.float64)
    errors = rises.std(axis=1) / rises.shape[1] ** 0.5
    useless = suspects[rises.mean(axis=1) <= settings.least_rise * errors]
    if not 0 < len(useless) <= settings.most_dropped:
        return features
    if not len(useless := useless[_trends(features, probe, useless) < settings.least_trend]):
        return features
    columns = [features.sources[feature][0] for feature in useless]
    whole = [j for j in columns if not (np.modf(table.column(j))[0] ** 2 > 0).any()]
    ids = {j: replace(features.schema.columns[j], is_id=True) for j in whole}
    return replace(features.without(useless), schema=features.schema.with_columns(ids))


def _find_suspects(
    features: FeatureSet, table: Table, gains: Array, settings: ScreeningSettings
) -> Array:
    """Return the weakest numbers with a value for nearly every row; never the strongest feature."""
    columns = {feature: j for j, feature in features.of_values.items()}

    def is_suspect(feature: int) -> bool:
        if feature not in columns or features.schema.columns[columns[feature]].kind != "number":
            return False
        values = table.column(columns[feature])
        is_distinct = len(np.unique(values)) > settings.distinct_share * len(values)
        # A few far values may matter, though a probe would miss them.
        return is_distinct and not has_far_values(values)

    weakest = np.argsort(gains, kind="stable")[:-1].tolist()
    return np.fromiter(islice(filter(is_suspect, weakest), settings.most_suspects), np.int64)


def _rises(probe: Bag, number: int, suspects: Array) -> Array:
    """Return ``[suspect, row]``: how much a member's held-out losses rise when it is shuffled."""
    rows = probe.rows
    held_out = rows.data.take(probe.is_held(number).map(np.flatnonzero))
    sample = held_out.sample(rows.tuning.samples.small, key=number).gather()
    model = probe.ensemble_of(number)
    bucketizer = Bucketizer(model.features)
    buckets = bucketizer.bucketize(sample.table, n_threads=1)

    def losses_at(tested: Array) -> Array:
        logits = walk_buckets(model.trees, tested, model.link.start(len(sample), sample.offsets))
        return sample.derivatives(rows.loss, logits)[2]

    def losses_without(feature: int) -> Array:
        shuffled = buckets.copy()
        shuffled[feature] = buckets[feature, np.argsort(row_hashes(feature, len(sample)))]
        bucketizer.refresh(shuffled)
        return losses_at(shuffled)

    return np.array([losses_without(feature) for feature in suspects.tolist()]) - losses_at(buckets)


def _trends(features: FeatureSet, probe: Bag, tested: Array) -> Array:
    """Return each tested feature's largest t statistic in a linear fit, which sees finer slopes."""
    rows = probe.rows
    sample = rows.data.sample(rows.tuning.samples.small, key=0).gather()
    others = np.setdiff1d(list(features.of_values.values()), tested)
    others = others[: min(len(sample) // 4, rows.tuning.screening.most_covariates)]
    buckets = Bucketizer(features).bucketize(sample.table, n_threads=1).astype(np.float64)
    covariates = np.vstack([np.ones(len(sample)), buckets[others]]).T
    responses = np.vstack([buckets[tested], rows.loss.level_targets(sample.y)]).T
    residuals = responses - covariates @ np.linalg.lstsq(covariates, responses, rcond=None)[0]
    residuals /= np.linalg.norm(residuals, axis=0).clip(1e-30)
    correlations = residuals[:, : len(tested)].T @ residuals[:, len(tested) :]
    return abs(correlations).max(axis=1) * (len(sample) - covariates.shape[1]) ** 0.5
