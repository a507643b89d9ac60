"""A bag of members: the rows that each one gets, and joining them into one flat ensemble."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.slices import PerSlice
from gbtrees.data.table import Table
from gbtrees.features.block import BucketBlock, NewFeatures
from gbtrees.features.feature_set import FeatureSet
from gbtrees.model.ensemble import Ensemble, Tree
from gbtrees.model.record import CURVES, TRAIN, Progress
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import Buckets
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.trees.ensemble import FEATURE
from gbtrees.tasks.losses.base import Link
from gbtrees.training.dataset import Dataset, Scorer
from gbtrees.training.listeners import Stage
from gbtrees.training.plan import BagSettings
from gbtrees.training.splits import Folds
from gbtrees.training.training_set import TrainingSet

# Hears of each stage of a member, on that member's thread. If it answers True when a round ends,
# the member stops. If it does when a member ends, no more of them are started.
Hook = Callable[[int, Stage], bool]


@dataclass
class Member:
    """What any learner gives: trees, and perhaps features of its own for them to test.

    Its trees count those on from the last of the bag's features. ``curves[name][r]`` is that
    figure after tree ``r``.
    """

    trees: list[Tree] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)  # each tree's weight
    new_features: Sequence[NewFeatures] = ()
    curves: dict[str, list[float]] = field(default_factory=lambda: {name: [] for name in CURVES})
    progress: Progress | None = None  # None until this fit has started to boost it
    # The bag's features as its own training rows give them, with which it predicts held-out rows.
    features: FeatureSet | None = None

    def copy(self) -> "Member":
        curves = {name: curve.copy() for name, curve in self.curves.items()}
        return replace(self, trees=self.trees.copy(), rates=self.rates.copy(), curves=curves)


class MemberRows(NamedTuple):
    """All that one member learns from."""

    number: int  # within its bag
    key: int
    training: TrainingSet
    buckets: PerSlice[Buckets]  # of the training rows
    features: FeatureSet  # as those rows alone give them
    held_out: Dataset | None


class Lesson(NamedTuple):
    """What a teacher has learned: see `gbtrees.training.learners.teachers`."""

    held_out: Array  # float32 [row, logit]: for each training row, as if it had been left out
    logits: Callable[[Table], Array]


class Imitation(NamedTuple):
    """How a student stands for a blend: see `gbtrees.training.learners.student`."""

    first_weight: float  # of the first bag, to which the student is added
    errors: Array  # float32 [row, logit]: on a row that it has not seen, near each training row


@dataclass
class Bag:
    """Members that are trained alike, each on its own share of the rows, and then averaged."""

    rows: TrainingSet
    features: FeatureSet
    settings: BagSettings
    members: list[Member]
    held_out: Folds | Dataset | None  # some of the rows for each member, or others for all
    allowed: Array | None = None  # whether trees may split on each feature; None for all
    hedging: frozenset[int] = frozenset()  # the members that may split on the others too
    variant: Mapping[str, Any] = field(default_factory=dict)
    first_member: int = 0  # the number of the first, among the members of all bags
    scorer: Scorer | None = None
    hook: Hook | None = None
    rounds_in_time: list[int] | None = None  # that each was left to grow, if the time ran out
    lesson: Lesson | None = None  # a teacher's bag has this in place of members
    imitation: Imitation | None = None  # a student's bag has this

    @property
    def is_trained(self) -> bool:
        return self.n_trained > 0 or self.lesson is not None

    @property
    def n_trained(self) -> int:
        return sum(bool(member.trees) for member in self.members)

    @property
    def most_rounds(self) -> list[int]:
        """For each member."""
        usual = [self.settings.parameters.n_estimators] * len(self.members)
        return self.variant.get("rounds", usual)

    def allowed_for(self, number: int) -> Array | None:
        """Return whether a member may split on each feature, or None if it may on all."""
        return None if number in self.hedging else self.allowed

    def is_held(self, number: int) -> PerSlice[Array]:
        """With folds, return the mask of the rows that a member holds out."""
        assert isinstance(self.held_out, Folds)
        fraction = self.settings.parameters.validation_fraction
        return self.held_out.is_held(number, len(self.members), fraction)

    def rows_of(self, number: int, n_threads: int) -> MemberRows:
        key = derive_key(derive_key(self.rows.key, "members"), self.first_member + number)
        data = self.rows.data
        held_out = self.held_out
        chosen: PerSlice[Any] = data.parts.each([slice(None)] * len(data.parts))
        if isinstance(held_out, Folds):
            fraction = self.settings.parameters.validation_fraction
            chosen, held_rows = held_out.split(number, len(self.members), fraction)
            held_out = data.take(held_rows)
        training = replace(self.rows.subset(chosen, key), most_threads=n_threads)
        buckets, features = training.training_buckets(self.features)
        # A copy, without the targets and stages that were kept for the features.
        return MemberRows(number, key, replace(training), buckets, features, held_out)

    def held_out_buckets(self, rows: MemberRows, data: Dataset) -> PerSlice[Buckets]:
        """Return the buckets of some of the rows that a member holds out."""
        if isinstance(self.held_out, Folds):
            return rows.training.held_out_buckets(rows.features, data)
        return rows.training.buckets(rows.features, data)

    def ensemble(self) -> Ensemble:
        """Return the mean of the members."""
        return join_members(self.members, self.features, self.rows.link)

    def logits(self, table: Table, n_threads: int) -> Array:
        """Return what the whole bag predicts, without offsets."""
        if self.lesson is not None:
            return self.lesson.logits(table)
        return self.ensemble().predictor.logits(table, n_threads)

    def ensemble_of(self, number: int) -> Ensemble:
        """Return one member, with features that have not seen its held-out rows."""
        member = self.members[number]
        return join_members([member], member.features or self.features, self.rows.link)


def join_members(members: Sequence[Member], features: FeatureSet, link: Link) -> Ensemble:
    """Return the ensemble whose logits are the mean of those of the members that have trees."""
    additions = [new for member in members if member.trees for new in member.new_features]
    ensemble = Ensemble.of(
        trees=[member.trees for member in members],
        rates=[member.rates for member in members],
        features=features.extended(additions) if additions else features,
        link=link,
    )
    if additions:
        _renumber_features(ensemble, members, features)
    return ensemble


def _renumber_features(ensemble: Ensemble, members: Sequence[Member], shared: FeatureSet) -> None:
    """Give the splits, in place, the numbers that `FeatureSet.extended` gave their features."""
    n_inserted = ensemble.features.n_direct - shared.n_direct
    shared_ids = [f if f < shared.n_direct else f + n_inserted for f in range(len(shared))]
    # The next number for a feature of columns, and for one that reads buckets.
    next_ids = {False: shared.n_direct, True: len(shared) + n_inserted}
    owners = np.repeat(ensemble.members, np.diff(ensemble.trees.starts))
    tested = ensemble.trees.nodes[:, FEATURE]
    for number in np.unique(ensemble.members):
        ids = shared_ids.copy()
        for block, _ in members[number].new_features:
            reads_buckets = isinstance(block, BucketBlock)
            ids += range(next_ids[reads_buckets], next_ids[reads_buckets] + len(block))
            next_ids[reads_buckets] += len(block)
        is_split = (owners == number) & (tested >= 0)
        tested[is_split] = np.take(ids, tested[is_split])


def split_members(ensemble: Ensemble, curves: Mapping[str, Array]) -> list[Member]:
    """Return the members that `join_members` and `stack_curves` took."""
    members = [
        Member(curves={name: curves[name][number].tolist() for name in CURVES})
        for number in range(len(curves[TRAIN]))
    ]
    for tree, number in enumerate(ensemble.members):
        members[number].trees.append(ensemble.tree(tree))
        members[number].rates.append(float(ensemble.rates[tree]))
    return members


def stack_curves(members: Sequence[Member]) -> dict[str, Array]:
    """Return each curve as ``[member, round]``. A member that has stopped keeps its last figure."""
    stacked = {}
    for name in CURVES:
        curves = [member.curves[name] for member in members]
        stacked[name] = np.full((len(curves), max(map(len, curves))), np.nan)
        for padded, curve in zip(stacked[name], curves, strict=True):
            if curve:
                padded[:] = curve[-1]
                padded[: len(curve)] = curve
    return stacked
