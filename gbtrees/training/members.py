"""Training a bag for each variant of the plan, within the time that there is."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from gbtrees.features.feature_set import FeatureSet
from gbtrees.model.model import Model
from gbtrees.model.parameters import Parameters
from gbtrees.model.record import TRAIN, VALIDATION
from gbtrees.training.bag import Bag, Member
from gbtrees.training.config import Context
from gbtrees.training.dataset import Dataset, Part, PreparedData
from gbtrees.training.learners import learner_of
from gbtrees.training.learners.trees import BoostedTrees
from gbtrees.training.listeners import Round, Stage
from gbtrees.training.plan import Plan
from gbtrees.training.splits import Folds
from gbtrees.training.start import Start
from gbtrees.training.training_set import TrainingSet


def make_bags(
    data: PreparedData,
    rows: TrainingSet,
    folds: Folds | None,
    features: FeatureSet,
    plan: Plan,
    start: Start,
) -> list[Bag]:
    """Return a bag for each variant, with its members as far as an earlier fit has trained them."""
    held_out: Folds | Dataset | None = folds
    if data.validation is not None:
        held_out = data.validation.map(Part.with_targets, rows.loss, rows.link)
    members = start.members(plan.parameters.n_members)
    size = plan.parameters.n_bags
    bags = []
    for number, variant in enumerate(plan.parameters.bags):
        if len(variant.get("rounds", range(size))) != size:
            raise ValueError(f"A variant's rounds must be {size} numbers, as n_bags says.")
        learner_of(variant)  # which refuses an unknown one before any is trained
        settings = plan.settings_of(variant)
        settings.parameters.check_depth()
        allowed = plan.allowed_features(variant, features)
        bag = Bag(
            rows=rows,
            features=features,
            settings=settings,
            members=members[number * size :][:size],
            held_out=held_out,
            allowed=None if allowed.all() else allowed,
            hedging=plan.hedging_members(variant),
            variant=variant,
            first_member=number * size,
            scorer=data.scorer,
        )
        bags.append(bag)
    return bags


def train_bags(
    bags: Sequence[Bag],
    plan: Plan,
    context: Context,
    start: Start,
    make_model: Callable[[Sequence[Member]], Model],
) -> Parameters:
    """Train the members. Return parameters that give these very bags with no clock.

    A later bag gets no trees if it lacks the time, or if a listener has stopped the fit.
    `make_model` is for the listeners' snapshots.
    """
    first = bags[0]
    has_own_functions = first.scorer is not None or first.rows.loss.is_path_dependent
    if start.is_from_file and has_own_functions:
        for bag in bags:
            BoostedTrees(bag).require_same_functions(context)
    reporter = None
    if context.listeners:
        reporter = _Reporter(bags, context, make_model)
        for bag in bags:
            bag.hook = reporter

    # Time is kept back for the finishing steps, by how long the rows took to prepare.
    shares = plan.tuning.time
    whole = context.clock
    reserve = min(whole.elapsed, whole.left) / 4 + shares.finishing * whole.left
    has_forecast = "forecast" in plan.finishing and not first.rows.has_fixed_features
    clock = whole.part(shares.past_trees if has_forecast else 1, reserve)
    durations: list[float] = []
    is_stopped = False
    for number, bag in enumerate(bags):
        started_at = clock.elapsed
        is_late = bool(durations) and clock.left < shares.worth_starting * min(durations)
        if is_late or is_stopped:
            bag.rounds_in_time = [0] * len(bag.members)
            continue
        learner = learner_of(bag.variant)(bag, earlier=bags[:number], later=bags[number + 1 :])
        learner.fit_bag(replace(context, clock=clock))
        is_stopped = reporter is not None and reporter.has_stopped
        if is_stopped and bag.n_trained < first.n_trained:  # too few to be weighed against those
            bag.members = [Member() for _ in bag.members]
            bag.rounds_in_time = [0] * len(bag.members)
        if bag.n_trained:
            durations.append(clock.elapsed - started_at)
        if not durations:
            raise ValueError("The first of the variants must have some rounds.")
    return _record_trained_rounds(plan.parameters, bags)


def _record_trained_rounds(parameters: Parameters, bags: Sequence[Bag]) -> Parameters:
    if all(bag.rounds_in_time is None for bag in bags):
        return parameters
    variants = [dict(bag.variant) for bag in bags]
    for variant, bag in zip(variants, bags, strict=True):
        if bag.rounds_in_time is not None:
            variant["rounds"] = bag.rounds_in_time
    return replace(parameters, variants=variants)


class _Reporter:
    """The `Hook` that calls a fit's listeners, never two at once."""

    def __init__(
        self, bags: Sequence[Bag], context: Context, make_model: Callable[[Sequence[Member]], Model]
    ) -> None:
        self._members = [member for bag in bags for member in bag.members]
        self._copies = [member.copy() for member in self._members]  # as each was last reported
        self._most_rounds = max(max(bag.most_rounds) for bag in bags)
        self._context = context
        self._make_model = make_model
        self._lock = threading.Lock()
        self.has_stopped = False  # whether a listener has asked that no more members start

    def __call__(self, number: int, stage: Stage) -> bool:
        with self._lock:
            if stage.endswith("ends"):
                self._copies[number] = self._members[number].copy()
            curves = self._copies[number].curves
            event = Round(
                stage=stage,
                member=number,
                n_members=len(self._members),
                n_rounds=len(self._copies[number].trees),
                max_rounds=self._most_rounds,
                training_loss=curves[TRAIN][-1] if curves[TRAIN] else None,
                held_out_loss=curves[VALIDATION][-1] if curves[VALIDATION] else None,
                seconds_left=self._context.clock.left,
                snapshot=partial(self._snapshot, self._copies.copy()),
            )
            answers = [listener(event) for listener in self._context.listeners]
            self.has_stopped |= stage == "member ends" and any(answers)
        return any(answers)

    def _snapshot(self, members: list[Member]) -> Model | None:
        if not any(member.trees for member in members):
            return None
        progress = tuple(member.progress for member in members)
        return self._make_model(members).with_record(progress=progress)
