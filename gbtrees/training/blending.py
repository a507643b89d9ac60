"""What a fit predicts for rows that it did not train on, and weighing its bags by that."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from gbtrees.features.block import Selection
from gbtrees.model.calibration.margins import Widening
from gbtrees.model.ensemble import Ensemble
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.training.bag import Bag, Member
from gbtrees.training.dataset import Dataset, Part, PreparedData
from gbtrees.training.splits import Folds
from gbtrees.training.training_set import TrainingSet
from gbtrees.training.weighing import fit_weights, pick_greedily

_MOST_LOGITS = 2_000_000  # of the held-out rows that are kept in memory


class HeldOut(NamedTuple):
    """A bounded sample of the held-out rows, and their predictions."""

    rows: Part  # with the user's `y`, as numbers or class codes
    raw: Array  # float64 [row, logit], offsets included
    predictors: Sequence[tuple[Ensemble, Array]] = ()  # each with the rows that it predicted
    future: "HeldOut | None" = None  # the rows that a model's forecast was validated on
    # Of those rows: the trial of each, how large its error should be beside the others, and how
    # later ones will grow.
    trial_ids: Array | None = None
    widths: Array | None = None
    widening: Widening | None = None


def blend(bags: Sequence[Bag], data: PreparedData) -> tuple[list[Member], HeldOut | None]:
    """Return members whose plain mean is the model, and how they predict the rows of their folds.

    Rows to validate on are predicted later, by the finished trees.
    """
    has_folds = isinstance(bags[0].held_out, Folds)
    if len(bags) == 1:
        return bags[0].members, _predict_folds(bags[0], data.rows) if has_folds else None
    # If there is a student, it stands for the blend of the bags before it.
    student = max((n for n, bag in enumerate(bags) if bag.imitation is not None), default=0)
    imitation = bags[student].imitation
    if imitation is None:
        is_blended = [bag.n_trained > 0 for bag in bags]
    else:
        is_blended = [bag.is_trained and n < student for n, bag in enumerate(bags)]
    blended = list(compress(bags, is_blended))
    weights = np.zeros(len(bags))
    weights[is_blended] = choose_weights(blended, is_for_student=imitation is not None)
    held_out = None
    if has_folds:
        held_out = _predict_folds(bags[0], data.rows)
        link = bags[0].rows.link
        steps = (bag_steps(bag, bags[0]) for bag in blended)
        weighted_steps = zip(weights[is_blended].astype(np.float32), steps, strict=True)
        logits = link.start(len(held_out.raw))
        if imitation is None:
            for weight, of_bag in weighted_steps:
                logits += weight * of_bag
        else:
            logits += blend_for_student(weighted_steps, bags[0].rows)
            # Without its errors, the student would get the intervals of the more accurate blend.
            logits += _of_held_out(imitation.errors, bags[0])
        held_out = held_out._replace(raw=link.raw(logits, held_out.rows.offsets))
    if imitation is not None:
        weights[:] = 0
        weights[0] = imitation.first_weight
        weights[student] = 1
    return _weighted_members(bags, weights), held_out


def predict_sample(model: Ensemble, data: Dataset, rows: TrainingSet) -> HeldOut:
    """Return a sample of `data`, as predicted by a `model` of the training `rows`."""
    sample = _sample(data, rows)
    raw = model.raw(sample.table, sample.offsets, rows.most_threads)
    return HeldOut(sample, raw, predictors=[(model, np.arange(len(sample)))])


def to_logits(held_out: HeldOut, rows: TrainingSet) -> Array:
    """Return the predictions as the loss takes them, beside the rows `with_targets`."""
    offsets = held_out.rows.offsets
    raw = held_out.raw - offsets if rows.loss.is_of_errors and offsets is not None else held_out.raw
    return np.asarray((raw - rows.link.shift) / rows.link.scale)


def choose_weights(bags: Sequence[Bag], is_for_student: bool) -> Array:
    """Return the weights of some trained bags, of which the first is the fit's first."""
    rows = bags[0].rows
    if len(bags) == 1 or bags[0].held_out is None or rows.loss.is_path_dependent:
        return np.full(len(bags), 1 / len(bags))
    settings = rows.tuning.blend
    part = held_out_rows(bags[0])
    start = rows.link.start(len(part), part.offsets)
    steps = np.array([bag_steps(bag, bags[0]) for bag in bags], np.float64)
    if is_for_student:
        return fit_weights(
            steps=np.array([_bound_confidence(of_bag, rows) for of_bag in steps]),
            differentiate=lambda total: part.derivatives(rows.loss, start + total)[:2],
            may_temper=rows.data.has_classes,
            settings=settings,
        )

    def loss_of(total: Array) -> float:
        return float(part.derivatives(rows.loss, start + total)[2].sum(dtype=float))

    weights = pick_greedily(list(steps), loss_of, settings)
    if rows.loss.output.picks_one_class:
        total = np.einsum("b,brk->rk", weights, steps)
        weights *= min(settings.temperings, key=lambda factor: loss_of(factor * total))
    return weights


def blend_for_student(weighted_steps: Iterable[tuple[float, Array]], rows: TrainingSet) -> Array:
    """Return what a student is taught to add to the logits, from each bag's weight and steps."""
    total = sum(weight * _bound_confidence(steps, rows) for weight, steps in weighted_steps)
    return _bound_confidence(np.asarray(total), rows)  # since the weights may add up to over 1


def _bound_confidence(steps: Array, rows: TrainingSet) -> Array:
    """Return ``steps[row, logit]`` that give no class longer odds than so many rows can show.

    Where the classes can be told apart, a network's logits grow without end, and no held-out row
    objects. In a mean of logits it would then outvote all the others.
    """
    output = rows.loss.output
    if not output.has_classes:
        return steps
    most = np.log(rows.tuning.blend.longest_odds * len(rows))
    logits = rows.link.base + steps
    if output.picks_one_class:
        lifts = (logits.max(axis=1, keepdims=True) - most - logits).clip(0)
        return np.asarray(steps + lifts - lifts.mean(axis=1, keepdims=True), steps.dtype)
    return np.asarray(steps + (logits.clip(-most, most) - logits), steps.dtype)


def held_out_rows(first: Bag) -> Part:
    """Return the rows on which all bags are compared, in the loss's units."""
    if isinstance(first.held_out, Folds):
        return first.rows.data.take(_choose_held_out(first, first.rows.data)[0]).gather()
    assert first.held_out is not None
    return _sample(first.held_out, first.rows)


def bag_steps(bag: Bag, first: Bag) -> Array:
    """Return what a bag adds to the logits of the `held_out_rows`."""
    rows = first.rows
    if not isinstance(first.held_out, Folds):
        logits = bag.logits(held_out_rows(first).table, rows.most_threads)
    elif bag.lesson is not None:
        logits = _of_held_out(bag.lesson.held_out, first)
    elif [bool(m.trees) for m in bag.members] != [bool(m.trees) for m in first.members]:
        raise ValueError("Variants are weighed on the same rows, so the same members must train.")
    else:
        logits = _fold_logits(bag, rows.data)[1]
    return np.asarray(logits - rows.link.base)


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
    sample, logits, predictors = _fold_logits(bag, data)
    return HeldOut(sample, bag.rows.link.raw(logits, sample.offsets), predictors)


def _fold_logits(bag: Bag, data: Dataset) -> tuple[Part, Array, list[tuple[Ensemble, Array]]]:
    """Return some rows, each as predicted by the first member that held it out."""
    rows = bag.rows
    chosen, holders = _choose_held_out(bag, data)
    sample = data.take(chosen).gather()
    logits = np.empty((len(sample), len(rows.link.base)), np.float32)
    predictors = []
    for number in np.unique(holders):
        positions = np.flatnonzero(holders == number)
        model = bag.ensemble_of(number)
        logits[positions] = model.predictor.logits(sample.table.take(positions), rows.most_threads)
        predictors.append((model, positions))
    return sample, logits, predictors


def _choose_held_out(bag: Bag, data: Dataset) -> tuple[Selection, Array]:
    """Return a sample of the rows that some member holds out, and the first such member of each."""
    numbers = [number for number, member in enumerate(bag.members) if member.trees]
    holders = data.parts.map(_first_holders, numbers, *map(bag.is_held, numbers))
    held = holders.map(lambda members: np.flatnonzero(members >= 0))
    key = derive_key(bag.rows.key, "held out")
    sampled = data.take(held).sample_rows(_sample_size(bag.rows), key)
    chosen = sampled.map(lambda some, rows: rows[some], held)
    return chosen, chosen.join(lambda some, members: members[some], holders)


def _of_held_out(values: Any, first: Bag) -> Array:
    """Return the items of the `held_out_rows`, from an array with one for each training row."""
    data = first.rows.data
    chosen = _choose_held_out(first, data)[0]
    return np.asarray(values[chosen.join(lambda some, span: span.start + some, data.spans)])


def _sample(data: Dataset, rows: TrainingSet) -> Part:
    return data.sample(_sample_size(rows), derive_key(rows.key, "held out")).gather()


def _first_holders(_: Part, numbers: list[int], *is_held: Array) -> Array:
    return np.where(np.any(is_held, axis=0), np.take(numbers, np.argmax(is_held, axis=0)), -1)


def _sample_size(rows: TrainingSet) -> int:
    return min(rows.tuning.samples.medium, _MOST_LOGITS // len(rows.link.base))
