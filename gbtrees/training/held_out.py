"""What a fit predicts for rows that it did not train on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gbtrees.data.edges import sample_of
from gbtrees.data.features import Features
from gbtrees.model.model import Model
from gbtrees.ops.buckets import Array
from gbtrees.training.booster import Member
from gbtrees.training.dataset import Dataset
from gbtrees.training.members import join_members
from gbtrees.training.trainer import Trainer

_MOST_ROWS = 20_000
_MOST_LOGITS = 2_000_000


class HeldOut(NamedTuple):
    """A bounded sample of the held-out rows."""

    data: Dataset  # with the user's `y`, as numbers or class codes
    raw: Array  # float64 [n_rows, logits_dimension], offsets included


def predict_validation(model: Model, validation: Dataset, key: int, n_threads: int) -> HeldOut:
    data = validation.take(_sample(len(validation), len(model.link.base), key))
    logits = model.predictor.logits(data.table, lambda: n_threads)
    return HeldOut(data, model.link.raw(logits, data.offsets))


def predict_folds(
    trainer: Trainer,
    data: Dataset,
    members: Sequence[Member],
    own_features: Sequence[Features],
    key: int,
) -> HeldOut:
    """Each row by the first member that held it out, with that member's own statistics."""
    deal, fraction, link = trainer.deal, trainer.parameters.validation_fraction, trainer.link
    assert deal is not None
    is_held = [
        deal.is_held(i, len(members), fraction) & bool(m.trees) for i, m in enumerate(members)
    ]
    rows = np.flatnonzero(np.logical_or.reduce(is_held))
    rows = rows[_sample(len(rows), len(link.base), key)]
    holders, data = np.argmax([held[rows] for held in is_held], axis=0), data.take(rows)
    logits = np.empty((len(data), len(link.base)), np.float32)
    for i in np.unique(holders):
        own = np.flatnonzero(holders == i)
        predictor = join_members([members[i]], own_features[i], link).predictor
        logits[own] = predictor.logits(data.table.take(own), lambda: trainer.featurizer.n_threads)
    return HeldOut(data, link.raw(logits, data.offsets))


def _sample(n_rows: int, n_logits: int, key: int) -> Array | slice:
    return sample_of(n_rows, min(_MOST_ROWS, _MOST_LOGITS // n_logits), key)
