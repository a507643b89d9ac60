"""What a fit predicts for rows that it did not train on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gbtrees.features.feature_set import Features
from gbtrees.model.model import Model
from gbtrees.model.record import Pace
from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.base import Link, Loss
from gbtrees.training.bag import Trainer, join_members
from gbtrees.training.booster import Member
from gbtrees.training.dataset import Dataset
from gbtrees.training.sliced_dataset import SlicedDataset
from gbtrees.training.wild_targets import has_error_limits, learn_error_limits

_FIRST_REMEMBERED_ROWS = 64  # that the sample counts as, among a stream's latest rows
_MOST_ROWS = 20_000
_MOST_LOGITS = 2_000_000


class HeldOut(NamedTuple):
    """A bounded sample of the held-out rows."""

    data: Dataset  # with the user's `y`, as numbers or class codes
    raw: Array  # float64 [n_rows, logits_dimension], offsets included
    horizons: Array | None = None  # for a forecast: how far each row was past the training rows
    future: "HeldOut | None" = None  # the rows that a model's forecast was validated on
    predictors: Sequence[tuple[Model, Array]] = ()  # each with the rows that it predicted


def predict_validation(
    model: Model, validation: SlicedDataset, key: int, n_threads: int
) -> HeldOut:
    data = validation.sample(_most_rows(model.link), key).gather()
    logits = model.predictor.logits(data.table, n_threads)
    return HeldOut(
        data, model.link.raw(logits, data.offsets), predictors=[(model, np.arange(len(data)))]
    )


def predict_folds(
    trainer: Trainer,
    data: SlicedDataset,
    members: Sequence[Member],
    own_features: Sequence[Features],
    key: int,
) -> HeldOut:
    """Return each row by the first member that held it out, with that member's own statistics."""
    folds, fraction, link = trainer.folds, trainer.parameters.validation_fraction, trainer.link
    assert folds is not None
    is_held = {
        i: folds.is_held(i, len(members), fraction) for i, m in enumerate(members) if m.trees
    }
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


def ready_for_updates(model: Model, sample: HeldOut, loss: Loss) -> Model:
    """Return `model`, knowing from a sample what ordinary errors and gradients are like.

    Otherwise the first rows of a stream would set their own pace, however wrong they were.
    """
    link, (data, raw) = model.link, sample[:2]
    if not loss.is_of_rows or len(data) < 3:
        return model
    limits = learn_error_limits(data.y, raw, loss) if has_error_limits(loss) else None
    loss, n_rows = loss.linked(link), len(data)
    raw = raw - data.offsets if loss.is_of_errors and data.offsets is not None else raw
    derivatives = data.with_targets(loss, link).derivatives(loss, (raw - link.shift) / link.scale)
    recent = Pace(*(total * _FIRST_REMEMBERED_ROWS / n_rows for total in Pace.of(*derivatives[:2])))
    return model.with_record(
        error_limits=limits, recent=recent if np.isfinite(recent).all() else Pace()
    )
