"""What a fit predicts for rows that it did not train on, and weighing its bags by that."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gbtrees.model.calibration.margins import Widening
from gbtrees.model.ensemble import Ensemble
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.training.bag import Bag, Member
from gbtrees.training.dataset import Dataset, Part, PreparedData
from gbtrees.training.splits import Folds
from gbtrees.training.training_set import TrainingSet
from gbtrees.training.tuning import BlendSettings

_MOST_LOGITS = 2_000_000  # of the held-out rows that are kept in memory


class HeldOut(NamedTuple):
    """A bounded sample of the held-out rows, and their predictions."""

    rows: Part  # with the user's `y`, as numbers or class codes
    raw: Array  # float64 [row, logit], offsets included
    predictors: Sequence[tuple[Ensemble, Array]] = ()  # each with the rows that it predicted
    future: "HeldOut | None" = None  # the rows that a model's forecast was validated on
    # Of those rows: how large each error should be beside the others, and how later ones will grow.
    widths: Array | None = None
    widening: Widening | None = None


def blend(bags: Sequence[Bag], data: PreparedData) -> tuple[list[Member], HeldOut | None]:
    """Return members whose plain mean is the model, and how they predict the rows of their folds.

    Rows to validate on are predicted later, by the finished trees.
    """
    has_folds = isinstance(bags[0].held_out, Folds)
    if len(bags) == 1:
        return bags[0].members, _predict_folds(bags[0], data.rows) if has_folds else None
    is_trained = np.array([bag.n_trained > 0 for bag in bags])
    weights = is_trained / is_trained.sum()
    if bags[0].held_out is None:
        return _weighted_members(bags, weights), None
    rows = bags[0].rows
    trained = [bag for bag in bags if bag.n_trained]
    if data.validation is None:
        by_bag = [_predict_folds(bag, data.rows) for bag in trained]
    else:
        by_bag = [predict_sample(bag.ensemble(), data.validation, rows) for bag in trained]
    if len({len(held_out.raw) for held_out in by_bag}) > 1:
        raise ValueError("Variants are weighed on the same rows, so the same members must train.")
    if len(trained) > 1 and not rows.loss.is_path_dependent:
        weights[is_trained] = _choose_weights(by_bag, rows)
    start = rows.link.raw(rows.link.start(len(by_bag[0].raw)), by_bag[0].rows.offsets)
    pairs = zip(weights[is_trained], by_bag, strict=True)
    raw = start + sum(weight * (held_out.raw - start) for weight, held_out in pairs)
    return _weighted_members(bags, weights), by_bag[0]._replace(raw=raw) if has_folds else None


def predict_sample(model: Ensemble, data: Dataset, rows: TrainingSet) -> HeldOut:
    """Return a sample of `data`, as predicted by a `model` of the training `rows`."""
    sample = data.sample(_sample_size(rows), derive_key(rows.key, "held out")).gather()
    raw = model.raw(sample.table, sample.offsets, rows.most_threads)
    return HeldOut(sample, raw, predictors=[(model, np.arange(len(sample)))])


def to_logits(held_out: HeldOut, rows: TrainingSet) -> Array:
    """Return the predictions as the loss takes them, beside the rows `with_targets`."""
    offsets = held_out.rows.offsets
    raw = held_out.raw - offsets if rows.loss.is_of_errors and offsets is not None else held_out.raw
    return np.asarray((raw - rows.link.shift) / rows.link.scale)


def pick_greedily(
    logits: Sequence[Array], loss_of: Callable[[Array], float], settings: BlendSettings
) -> Array:
    """Return weights, by adding in turn the candidate that lowers the loss of the mean most.

    That is the ensemble selection of Caruana and others.
    """
    counts = np.zeros(len(logits))
    counts[0] = settings.first_picks
    total = logits[0] * settings.first_picks
    for n_picks in range(settings.first_picks + 1, settings.n_picks + 1):
        losses = [loss_of((total + candidate) / n_picks) for candidate in logits]
        best = int(np.argmin(np.nan_to_num(losses, nan=np.inf)))
        counts[best] += 1
        total = total + logits[best]
    return counts / settings.n_picks


def _choose_weights(by_bag: Sequence[HeldOut], rows: TrainingSet) -> Array:
    sample = by_bag[0].rows
    targets = sample.with_targets(rows.loss, rows.link)
    logits = [to_logits(held_out, rows) for held_out in by_bag]

    def loss_of(mean: Array) -> float:
        return float(targets.derivatives(rows.loss, mean)[2].sum(dtype=float))

    weights = pick_greedily(logits, loss_of, rows.tuning.blend)
    if rows.loss.output.picks_one_class:
        start = rows.link.start(len(sample), sample.offsets)
        steps = sum(weight * x for weight, x in zip(weights, logits, strict=True)) - start
        temperings = rows.tuning.blend.temperings
        weights *= min(temperings, key=lambda factor: loss_of(start + factor * steps))
    return weights


def _weighted_members(bags: Sequence[Bag], weights: Array) -> list[Member]:
    """Return members whose plain mean is the weighted mean of the bags."""
    n_kept = sum(bag.n_trained for bag, weight in zip(bags, weights, strict=True) if weight)
    members = []
    for bag, weight in zip(bags, weights, strict=True):
        factor = float(weight * n_kept / max(bag.n_trained, 1))
        for member in bag.members:
            trees = [tree._replace(gains=tree.gains * np.float32(factor)) for tree in member.trees]
            rates = [rate * factor for rate in member.rates]
            members.append(replace(member, trees=trees if weight else [], rates=rates))
    return members


def _predict_folds(bag: Bag, data: Dataset) -> HeldOut:
    """Return each row as predicted by the first member that held it out."""
    rows = bag.rows
    numbers = [number for number, member in enumerate(bag.members) if member.trees]
    holders = data.parts.map(_first_holders, numbers, *map(bag.is_held, numbers))
    held_out = data.take(holders.map(lambda members: np.flatnonzero(members >= 0)))
    chosen = held_out.sample_rows(_sample_size(rows), derive_key(rows.key, "held out"))
    sample = held_out.take(chosen).gather()
    sampled_holders = chosen.join(lambda some, members: members[members >= 0][some], holders)
    logits = np.empty((len(sample), len(rows.link.base)), np.float32)
    predictors = []
    for number in np.unique(sampled_holders):
        positions = np.flatnonzero(sampled_holders == number)
        model = bag.ensemble_of(number)
        logits[positions] = model.predictor.logits(sample.table.take(positions), rows.most_threads)
        predictors.append((model, positions))
    return HeldOut(sample, rows.link.raw(logits, sample.offsets), predictors)


def _first_holders(_: Part, numbers: list[int], *is_held: Array) -> Array:
    return np.where(np.any(is_held, axis=0), np.take(numbers, np.argmax(is_held, axis=0)), -1)


def _sample_size(rows: TrainingSet) -> int:
    return min(rows.tuning.samples.medium, _MOST_LOGITS // len(rows.link.base))
