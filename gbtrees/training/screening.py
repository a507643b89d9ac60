"""Finding columns that only give trees something to overfit, such as an id or pure noise.

A column with many values offers so many thresholds that chance alone earns it splits. It is kept
only if shuffling it clearly raises a probe's loss on held-out rows.
"""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from gbtrees.data.bucketizer import Bucketizer
from gbtrees.data.features import Features
from gbtrees.data.table import Table
from gbtrees.losses.base import Loss
from gbtrees.model.model import Model
from gbtrees.model.predictor import walk_buckets
from gbtrees.ops.buckets import Array
from gbtrees.ops.features import VALUE
from gbtrees.ops.randomness import row_hashes
from gbtrees.training.booster import Member
from gbtrees.training.dataset import Dataset
from gbtrees.training.members import join_members
from gbtrees.training.trainer import Trainer

_LEAST_RISE = 1.5  # standard errors
_DISTINCT_SHARE = 0.9
_MOST_SUSPECTS = 40
_MOST_ROWS = 4_000  # of each member's hold-out


def useless_features(
    prober: Trainer, members: Sequence[Member], own_features: Sequence[Features], gains: Array
) -> Array:
    """The numbers of the features to drop. `prober` has trained `members`, which gained `gains`."""
    data, deal, loss = prober.featurizer.data, prober.deal, prober.featurizer.loss
    suspects = _suspects(own_features[0], data.gather().table, gains)
    if deal is None or not loss.is_pointwise or not len(suspects):
        return suspects[:0]
    by_member = []
    for i, (member, features) in enumerate(zip(members, own_features, strict=True)):
        held = data.take(deal.split(i, len(members), prober.parameters.validation_fraction)[1])
        model = join_members([member], features, prober.link)
        by_member.append(_rises(model, held.sample(_MOST_ROWS, i).gather(), loss, suspects))
    rises = np.concatenate(by_member, axis=1, dtype=np.float64)
    return suspects[rises.mean(axis=1) <= _LEAST_RISE * rises.std(axis=1) / rises.shape[1] ** 0.5]


def _suspects(features: Features, table: Table, gains: Array) -> Array:
    """The weakest numbers with a value of their own for nearly every row; never the strongest."""

    def is_suspect(feature: int) -> bool:
        kind, j, _ = features.definitions[feature]
        if kind != VALUE or features.schema.columns[j].kind != "number":
            return False
        return len(np.unique(table.column(j))) > _DISTINCT_SHARE * table.n_rows

    weakest = np.argsort(gains, kind="stable")[:-1]
    return np.fromiter(islice(filter(is_suspect, weakest), _MOST_SUSPECTS), np.int64)


def _rises(model: Model, held: Dataset, loss: Loss, suspects: Array) -> Array:
    """``[suspect, row]``: how much each row's loss rises when that feature is shuffled."""
    buckets = Bucketizer(model.features).bucketize(held.table, 1)

    def losses(shuffled: int | None) -> Array:
        own, found = buckets.copy(), np.empty(len(held), np.float32)
        if shuffled is not None:
            own[shuffled] = own[shuffled, np.argsort(row_hashes(shuffled, len(held)))]
        logits = walk_buckets(model.trees, own, model.link.start(len(held), held.offsets))
        loss.derivatives(logits.ravel(), held.y, *np.empty((2, logits.size), np.float32), found)
        return found if held.weights is None else found * held.weights

    return np.array([*map(losses, suspects.tolist())]) - losses(None)
