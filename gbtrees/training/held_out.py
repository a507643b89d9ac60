"""What a fit predicts for rows that it did not train on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gbtrees.data.features import Features
from gbtrees.losses.base import Link
from gbtrees.model.model import Model
from gbtrees.ops.buckets import Array
from gbtrees.training.booster import Member
from gbtrees.training.dataset import Dataset
from gbtrees.training.members import join_members
from gbtrees.training.sliced import Sliced
from gbtrees.training.trainer import Trainer

_MOST_ROWS = 20_000
_MOST_LOGITS = 2_000_000


class HeldOut(NamedTuple):
    """A bounded sample of the held-out rows."""

    data: Dataset  # with the user's `y`, as numbers or class codes
    raw: Array  # float64 [n_rows, logits_dimension], offsets included
    horizons: Array | None = None  # for a forecast: how far each row was past the training rows
    future: "HeldOut | None" = None  # the rows that a model's forecast was validated on
    predictors: Sequence[tuple[Model, Array]] = ()  # each with the rows that it predicted


def predict_validation(model: Model, validation: Sliced, key: int, n_threads: int) -> HeldOut:
    data = validation.sample(_most_rows(model.link), key).gather()
    logits = model.predictor.logits(data.table, n_threads)
    return HeldOut(
        data, model.link.raw(logits, data.offsets), predictors=[(model, np.arange(len(data)))]
    )


def predict_folds(
    trainer: Trainer,
    data: Sliced,
    members: Sequence[Member],
    own_features: Sequence[Features],
    key: int,
) -> HeldOut:
    """Each row by the first member that held it out, with that member's own statistics."""
    deal, fraction, link = trainer.deal, trainer.parameters.validation_fraction, trainer.link
    assert deal is not None
    is_held = {i: deal.is_held(i, len(members), fraction) for i, m in enumerate(members) if m.trees}
    holders = data.parts.map(_first_holders, [*is_held], *is_held.values())
    held = data.take(holders.map(lambda own: np.flatnonzero(own >= 0)))
    rows = held.sample_rows(_most_rows(link), key)
    sample = held.take(rows).gather()
    sampled_holders = rows.join(lambda chosen, own: own[own >= 0][chosen], holders)
    logits = np.empty((len(sample), len(link.base)), np.float32)
    predictors = []
    for i in np.unique(sampled_holders):
        own = np.flatnonzero(sampled_holders == i)
        model = join_members([members[i]], own_features[i], link)
        predictors.append((model, own))
        logits[own] = model.predictor.logits(sample.table.take(own), trainer.featurizer.n_threads)
    return HeldOut(sample, link.raw(logits, sample.offsets), predictors=predictors)


def _first_holders(_: Dataset, members: list[int], *is_held: Array) -> Array:
    return np.where(np.any(is_held, axis=0), np.take(members, np.argmax(is_held, axis=0)), -1)


def _most_rows(link: Link) -> int:
    return min(_MOST_ROWS, _MOST_LOGITS // len(link.base))
