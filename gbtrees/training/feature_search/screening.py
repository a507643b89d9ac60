"""Finding columns that only give trees something to overfit, such as an id or pure noise.

A column with many values offers so many thresholds that chance alone earns it splits. It is kept
if shuffling it clearly raises a probe's loss on held-out rows, or it has a clear linear trend.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.table import Table
from gbtrees.features.bucketizer import Bucketizer
from gbtrees.features.edges import has_far_values
from gbtrees.features.feature_set import Features
from gbtrees.model.model import Model
from gbtrees.model.predictor import walk_buckets
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import VALUE
from gbtrees.ops.randomness import row_hashes
from gbtrees.tasks.losses.base import Loss
from gbtrees.training.bag import Trainer, join_members
from gbtrees.training.booster import Member
from gbtrees.training.dataset import Dataset

_LEAST_RISE, _LEAST_TREND = 2.0, 3.0  # standard errors
_MOST_OTHERS = 200
_DISTINCT_SHARE = 0.9
_MOST_SUSPECTS = 12
_MOST_DROPPED = 3  # more weak columns than this may well add up to something
_MOST_ROWS = 4_000  # of each member's hold-out


def useless_features(
    prober: Trainer, members: Sequence[Member], own_features: Sequence[Features], gains: Array
) -> Array:
    """Return the numbers of the features to drop.

    `prober` has trained `members`, with any scores.
    """
    data, folds, loss = prober.featurizer.data, prober.folds, prober.featurizer.loss
    if folds is None or not loss.is_pointwise:
        return np.empty(0, np.int64)
    suspects = _suspects(own_features[0], data.gather().table, gains)
    if not len(suspects):
        return suspects
    by_member = []
    for i, (member, features) in enumerate(zip(members, own_features, strict=True)):
        held = data.take(folds.split(i, len(members), prober.parameters.validation_fraction)[1])
        model = join_members([member], features, prober.link)
        by_member.append(_rises(model, held.sample(_MOST_ROWS, i).gather(), loss, suspects))
    rises = np.concatenate(by_member, axis=1, dtype=np.float64)
    errors = rises.std(axis=1) / rises.shape[1] ** 0.5
    useless = suspects[rises.mean(axis=1) <= _LEAST_RISE * errors]
    if not 0 < len(useless) <= _MOST_DROPPED:
        return useless[:0]
    trends = _trends(own_features[0], data.sample(_MOST_ROWS, 0).gather(), loss, useless)
    return useless[trends < _LEAST_TREND]


def mark_ids(features: Features, useless: Array, table: Table) -> Schema:
    """Return the schema in which the `useless` features that are whole numbers count as ids."""
    schema, columns = features.schema, features.definitions[useless, 1].tolist()
    whole = (j for j in columns if not (np.modf(table.column(j))[0] ** 2 > 0).any())
    return schema.with_columns({j: replace(schema.columns[j], is_id=True) for j in whole})


def _trends(features: Features, data: Dataset, loss: Loss, tested: Array) -> Array:
    """Return each tested feature's largest t statistic in a linear fit, which sees finer slopes."""
    others = np.setdiff1d(np.flatnonzero(features.definitions[:, 0] == VALUE), tested)
    buckets = Bucketizer(features).bucketize(data.table, 1).astype(np.float64)
    known = np.vstack([np.ones(len(data)), buckets[others[: min(len(data) // 4, _MOST_OTHERS)]]]).T
    asked = np.vstack([buckets[tested], loss.level_targets(data.y)]).T
    rest = asked - known @ np.linalg.lstsq(known, asked, rcond=None)[0]
    rest /= np.linalg.norm(rest, axis=0).clip(1e-30)
    correlations = rest[:, : len(tested)].T @ rest[:, len(tested) :]
    return abs(correlations).max(axis=1) * (len(data) - known.shape[1]) ** 0.5


def _suspects(features: Features, table: Table, gains: Array) -> Array:
    """Return the weakest numbers with a value of their own for nearly every row; never the
    strongest.
    """

    def is_suspect(feature: int) -> bool:
        kind, j, _ = features.definitions[feature]
        if kind != VALUE or features.schema.columns[j].kind != "number":
            return False
        values = table.column(j)  # a few far ones may matter, though a probe would miss them
        return len(np.unique(values)) > _DISTINCT_SHARE * len(values) and not has_far_values(values)

    weakest = np.argsort(gains, kind="stable")[:-1].tolist()
    return np.fromiter(islice((f for f in weakest if is_suspect(f)), _MOST_SUSPECTS), np.int64)


def _rises(model: Model, held: Dataset, loss: Loss, suspects: Array) -> Array:
    """Return ``[suspect, row]``: how much each row's loss rises when that feature is shuffled."""
    bucketizer = Bucketizer(model.features)
    buckets = bucketizer.bucketize(held.table, 1)

    def losses(shuffled: int | None) -> Array:
        own = buckets.copy()
        if shuffled is not None:
            own[shuffled] = own[shuffled, np.argsort(row_hashes(shuffled, len(held)))]
            bucketizer.refresh_scores(own)
        logits = walk_buckets(model.trees, own, model.link.start(len(held), held.offsets))
        return held.derivatives(loss, logits)[2]

    return np.array([*map(losses, suspects.tolist())]) - losses(None)
