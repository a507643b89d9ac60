"""A whole fit. `fit`, a warm start, a checkpoint, a cluster's retry and a small stream call it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gbtrees.features.feature_set import FeatureSet
from gbtrees.model.model import Model
from gbtrees.model.record import TrainingRecord
from gbtrees.tasks.losses.base import Link
from gbtrees.tasks.task import Task
from gbtrees.training.bag import Member, join_members, stack_curves
from gbtrees.training.blending import blend
from gbtrees.training.config import Config, Context
from gbtrees.training.dataset import Part, PreparedData, TrainingData
from gbtrees.training.entities import find_entities
from gbtrees.training.feature_search.pilot import add_residuals
from gbtrees.training.feature_search.search import search_features
from gbtrees.training.finishing import STEPS
from gbtrees.training.finishing.step import Fit
from gbtrees.training.members import make_bags, train_bags
from gbtrees.training.plan import Plan
from gbtrees.training.preparation.prepare import prepare_rows
from gbtrees.training.recipe import choose_plan, choose_preparation
from gbtrees.training.splits import Splits, find_splits
from gbtrees.training.start import Start
from gbtrees.training.training_set import to_training_set


def fit_model(given: TrainingData, config: Config, context: Context, start: Start) -> Model:
    """Return a finished model. `start` holds whatever an earlier fit has already decided.

    In a new fit it holds only a seed, and its methods change nothing.
    """
    preparation = start.restore(choose_preparation(given, config, start), "preparation")
    data = prepare_rows(given, preparation, start.schema)  # levels, text, weights
    data, splits = find_splits(data, preparation)  # copies, hold-outs
    plan = start.continue_plan(choose_plan(data, splits, preparation, config, start))
    if not data.rows.parts.is_remote:
        context = context.off_cluster()

    # `data` keeps the user's `y`, and `rows` has it in the loss's units.
    rows = to_training_set(data, plan, context.n_threads, start.link)
    # By this checksum, a warm start or a checkpoint knows whether these are the same rows.
    fingerprint = data.unsorted.map(Part.with_targets, rows.loss, rows.link).fingerprint()
    rows = replace(rows, has_fixed_features=start.has_other_rows(fingerprint))
    start, plan = start.with_buckets_for(rows, plan)
    if not (start.is_warm or plan.parameters.is_plain):
        rows = replace(rows, entities=find_entities(rows, plan))
    rows = add_residuals(rows, plan.settings, context, start.features)
    features = start.features
    if features is None:
        features, plan = search_features(rows, plan, context)

    record = start.continue_record(_new_record(data, splits, plan, fingerprint))
    make_model = partial(
        _make_model, features=features, link=rows.link, task=data.task, record=record
    )
    folds = splits.folds if plan.parameters.early_stopping else None
    bags = make_bags(data, rows, folds, features, plan, start)
    plan = replace(plan, parameters=train_bags(bags, plan, context, start, make_model))
    members, held_out = blend(bags, data)
    model = make_model(members).with_record(parameters=plan.parameters, plan=None)

    # A warm start may hold out rows that earlier trees trained on. Their errors are too small.
    held_out = held_out if record.has_unseen_folds else None
    fit = Fit(data, rows, plan, context)
    for name, step in STEPS.items():
        if name in plan.finishing:
            model, held_out = step(model, held_out, fit)
    return start.continue_forecast(model, fit)


def _new_record(data: PreparedData, splits: Splits, plan: Plan, fingerprint: int) -> TrainingRecord:
    return TrainingRecord(
        parameters=plan.parameters,
        constraints=data.constraints,
        seed=plan.preparation.seed,
        fingerprint=fingerprint,
        has_unseen_folds=splits.folds is not None and plan.parameters.early_stopping,
        mean_weight=data.mean_weight,
        curves={},
        plan=plan.to_data(),
        has_offset=any(data.rows.parts.collect(lambda part: np.any(part.offsets))),
        groups_copies=splits.groups_copies,
        n_spare_features=plan.n_spare_features,
        has_spare_scores=plan.has_spare_scores,
    )


def _make_model(
    members: Sequence[Member], features: FeatureSet, link: Link, task: Task, record: TrainingRecord
) -> Model:
    record = replace(record, curves=stack_curves(members))
    return Model.from_ensemble(join_members(members, features, link), task, record)
