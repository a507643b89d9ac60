"""Training a bag for each variant, within the time that there is, and weighing the bags."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gbtrees.features.catalog import sources_of
from gbtrees.features.feature_set import Features
from gbtrees.model.parameters import Parameters
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import SCORE
from gbtrees.training.bag import Hook, Trainer, join_members
from gbtrees.training.booster import Member, Stage
from gbtrees.training.clock import Clock, OutOfTimeError
from gbtrees.training.dataset import Dataset
from gbtrees.training.held_out import HeldOut, predict_folds, predict_validation
from gbtrees.training.network import may_train_networks, train_networks
from gbtrees.training.sliced_dataset import SlicedDataset

Variant = Mapping[str, Any]

_N_PICKS = 16  # of the greedy search, so weights are multiples of about its inverse
_FIRST_PICKS = 2  # that the first variant has for certain, against overfitting few held-out rows
_TEMPERINGS = 1.0, 1.04, 0.96, 1.08, 1.12, 1.16, 1.2  # factors on all the trees of many classes
_WORTH_STARTING = 0.6  # of the time that the quickest variant so far has taken


@dataclass
class Bag:
    """The members of one variant. `own_features` are those of each one's own rows."""

    trainer: Trainer
    members: list[Member]
    features: Features
    own_features: list[Features]
    rounds: list[int] | None = None  # that each was left to grow, if the time ran out


def trainer_of(trainer: Trainer, number: int, features: Features) -> Trainer:
    """Return the trainer of a variant. `features` have no hidden units."""
    shared = trainer.parameters
    variant = dict((shared.variants or [{}])[number])
    rounds, kind = variant.pop("rounds", None), variant.pop("features", "usual")
    if rounds is not None and len(rounds) != shared.n_bags:
        raise ValueError(f"A variant's rounds must be {shared.n_bags} numbers, as n_bags says.")
    noise = variant.pop("threshold_noise", trainer.style.threshold_noise)
    variant.pop("hidden_units", None)
    return replace(
        trainer,
        parameters=replace(shared, **variant),
        style=trainer.style._replace(threshold_noise=noise),
        shown=_shown(trainer, features, kind),
        first_member=number * shared.n_bags,
        rounds=rounds,
    )


def most_rounds(parameters: Parameters) -> int:
    """Return the most rounds that any member of any variant may take."""
    limits = (
        one.get("rounds") or [one.get("n_estimators", parameters.n_estimators)]
        for one in parameters.variants or [{}]
    )
    return int(max(map(max, limits)))


def _shown(trainer: Trainer, features: Features, kind: str) -> Array | None:
    is_score = features.definitions[:, 0] == SCORE
    is_shown, n_direct = np.ones(len(features), bool), int((~is_score).sum())
    if kind == "columns":
        is_shown = np.array([len(sources) == 1 for sources in sources_of(features)])
    elif kind == "usual":
        is_shown[max(n_direct - trainer.style.n_spare_features, 1) : n_direct] = False
        is_shown[is_score] = not trainer.style.has_spare_scores
    return None if is_shown.all() else np.flatnonzero(is_shown)


def train_variants(
    trainer: Trainer, members: list[Member], features: Features, hook: Hook | None, clock: Clock
) -> list[Bag]:
    """Boost `members`, and return the bags. A later one that lacks the time has no trees."""
    bags: list[Bag] = []
    seconds: list[float] = []
    n_bags, with_units = trainer.parameters.n_bags, features
    for number, variant in enumerate(trainer.parameters.variants or [{}]):
        own, before = trainer_of(trainer, number, features), clock.elapsed
        bag = Bag(own, members[own.first_member :][:n_bags], features, [features] * n_bags)
        if bags and clock.left < _WORTH_STARTING * min(seconds):
            bag.rounds = [0] * n_bags
        elif variant.get("hidden_units"):
            _add_networks(bag, with_units, bags[0], variant["hidden_units"], clock)
            with_units = bag.features if bag.members[0].trees else with_units
        else:
            _boost(bag, hook, clock, is_first=not bags)
        seconds += [clock.elapsed - before] * any(member.trees for member in bag.members)
        bags.append(bag)
        if not seconds:
            raise ValueError("The first of the variants must have some rounds.")
    return bags


def _add_networks(bag: Bag, features: Features, first: Bag, n_units: int, clock: Clock) -> None:
    trainer = bag.trainer
    if not may_train_networks(trainer, features) or not all(trainer.rounds or ()):
        return
    gains = join_members(first.members, features, trainer.link).feature_gains()
    bag.rounds = [0] * len(bag.members)
    with suppress(OutOfTimeError):
        if gains[~features.are_sets & (features.definitions[:, 0] != SCORE)].any():
            found = train_networks(trainer, features, gains, n_units, clock)
            bag.features, bag.members, bag.own_features = found
        bag.rounds = None


def _boost(bag: Bag, hook: Hook | None, clock: Clock, is_first: bool) -> None:
    """If time runs out, a member that was cut short is kept only for want of a finished one."""
    trainer, cut = bag.trainer, dict[int, int]()
    is_warm = any(member.trees for member in bag.members)

    def notify(number: int, stage: Stage) -> bool:
        stops = hook is not None and hook(trainer.first_member + number, stage)
        if stage.endswith("begins") or clock.left >= 0:
            return stops
        if stage == "round ends":
            cut[number] = len(bag.members[number].trees)
        return True

    is_heard = hook is not None or clock.is_limited
    bag.own_features = trainer.train_bag(bag.members, bag.features, notify if is_heard else None)
    most = trainer.rounds or [trainer.parameters.n_estimators] * len(bag.members)
    rounds = [cut.get(i, most[i] * bool(one.trees)) for i, one in enumerate(bag.members)]
    if rounds == most or clock.left >= 0:
        return
    has_finished = any(n and i not in cut for i, n in enumerate(rounds))
    if not is_first:
        rounds = [0] * len(rounds)
    elif has_finished and not (trainer.stops_together or is_warm):
        rounds = [n * (i not in cut) for i, n in enumerate(rounds)]
    bag.members = [one if n else Member() for one, n in zip(bag.members, rounds, strict=True)]
    bag.rounds = rounds


def reproducing(parameters: Parameters, bags: Sequence[Bag]) -> Parameters:
    """Return the parameters that give these very bags with no clock."""
    if all(bag.rounds is None for bag in bags):
        return parameters
    pairs = zip(parameters.variants or [{}], bags, strict=True)
    variants = [one if bag.rounds is None else {**one, "rounds": bag.rounds} for one, bag in pairs]
    return replace(parameters, variants=variants)


def weigh_bags(
    bags: Sequence[Bag], data: SlicedDataset, validation: SlicedDataset | None, key: int
) -> tuple[Array, HeldOut | None]:
    """Return each bag's weight, and the held-out rows as the weighted bags predict them."""
    trainer, weights = bags[0].trainer, np.zeros(len(bags))
    trained = [i for i, bag in enumerate(bags) if any(member.trees for member in bag.members)]
    weights[trained] = 1 / len(trained)
    if trainer.folds is None and validation is None:
        return weights, None
    each = [_held_out(bags[i], data, validation, key) for i in trained]
    if any(len(one.raw) != len(each[0].raw) for one in each):
        raise ValueError("Variants are weighed on the same rows, so the same members must train.")
    loss, link = trainer.featurizer.loss, trainer.link
    if len(each) > 1 and not loss.is_path_dependent:
        rows = each[0].data
        shift = rows.offsets if loss.is_of_errors and rows.offsets is not None else 0
        logits = [(one.raw - shift - link.shift) / link.scale for one in each]
        targets: Dataset = rows.with_targets(loss, link)

        def loss_of(mean: Array) -> float:
            return float(targets.derivatives(loss, mean)[2].sum(dtype=float))

        weights[trained] = pick_greedily(logits, loss_of)
        if loss.output.picks_one_class:  # whose averaged logits are often too timid
            start = link.start(len(rows), rows.offsets)
            steps = sum(w * one for w, one in zip(weights[trained], logits, strict=True)) - start
            weights *= min(_TEMPERINGS, key=lambda factor: loss_of(start + factor * steps))
    start = link.raw(link.start(len(each[0].raw)), each[0].data.offsets)
    pairs = zip(weights[trained], each, strict=True)
    return weights, each[0]._replace(raw=start + sum(w * (one.raw - start) for w, one in pairs))


def _held_out(bag: Bag, data: SlicedDataset, validation: SlicedDataset | None, key: int) -> HeldOut:
    trainer = bag.trainer
    if validation is None:
        return predict_folds(trainer, data, bag.members, bag.own_features, key)
    model = join_members(bag.members, bag.features, trainer.link)
    return predict_validation(model, validation, key, trainer.featurizer.n_threads)


def pick_greedily(logits: Sequence[Array], loss_of: Callable[[Array], float]) -> Array:
    """Return weights, by adding in turn the one that lowers the loss of the mean most.

    That is the ensemble selection of Caruana and others.
    """
    counts, total = np.zeros(len(logits)), logits[0] * _FIRST_PICKS
    counts[0] = _FIRST_PICKS
    for n_picks in range(_FIRST_PICKS + 1, _N_PICKS + 1):
        losses = [loss_of((total + one) / n_picks) for one in logits]
        best = int(np.argmin(np.nan_to_num(losses, nan=np.inf)))
        counts[best], total = counts[best] + 1, total + logits[best]
    return counts / _N_PICKS


def weighted_members(bags: Sequence[Bag], weights: Array) -> tuple[list[Member], Features]:
    """Return members whose plain mean is the weighted mean of the bags, and their features."""
    sizes = np.array([sum(bool(member.trees) for member in bag.members) for bag in bags])
    members = []
    for bag, weight, size in zip(bags, weights, sizes, strict=True):
        factor = float(weight * sizes[weights > 0].sum() / max(size, 1))
        for member in bag.members:
            trees = [one._replace(gains=one.gains * np.float32(factor)) for one in member.trees]
            rates = [rate * factor for rate in member.rates]
            members.append(replace(member, trees=trees * bool(weight), rates=rates * bool(weight)))
    kept = (bag.features for bag, weight in zip(bags, weights, strict=True) if weight)
    return members, max(kept, key=len)
