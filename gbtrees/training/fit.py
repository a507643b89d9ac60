"""A whole fit: from a dataset and parameters to a model and the record of its training."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gbtrees.data.profile import PROFILE_ROWS, learn_profile
from gbtrees.features.feature_set import Features
from gbtrees.model.model import Model
from gbtrees.model.parameters import AUTO
from gbtrees.model.record import TrainingRecord
from gbtrees.ops.randomness import derive_key
from gbtrees.tasks.losses.base import Link
from gbtrees.training import recipe
from gbtrees.training.bag import Trainer, join_members, split_members, stack_curves
from gbtrees.training.booster import Member
from gbtrees.training.dataset import TINY_ROWS, Dataset
from gbtrees.training.feature_search.blanks import expect_blanks
from gbtrees.training.feature_search.residuals import with_residuals
from gbtrees.training.featurizer import Featurizer
from gbtrees.training.folds import Splitter
from gbtrees.training.forecasting.future import add_forecast
from gbtrees.training.held_out import HeldOut, predict_folds, predict_validation, ready_for_updates
from gbtrees.training.job import Job
from gbtrees.training.listeners import hook_for
from gbtrees.training.planning import as_trained, check_depth, clock_for_bags, plan, searched
from gbtrees.training.replay import require_same_functions
from gbtrees.training.sliced_dataset import SlicedDataset, normalize_weights, summarize_target
from gbtrees.training.totals import balance_totals
from gbtrees.training.trust import with_trust
from gbtrees.training.variants import (
    most_rounds,
    train_variants,
    trainer_of,
    weigh_bags,
    weighted_members,
)
from gbtrees.training.wild_targets import tame_wild_targets

_FEWEST_SAMPLED_ROWS = 2_000  # of the training rows, to stand in for held-out ones
_MOST_SORTED_COLUMNS = 1_000
_OTHER_ROWS = (
    "warm_start got other rows than the first fit did. That is sound if they are all new. Rows "
    "that the model has seen leak into its hold-outs and category statistics: fit anew for those."
)
_SEEN_ROWS = (
    "warm_start holds out rows that the first fit trained on, as X_val, early_stopping, "
    "validation_fraction or random_state changed. It stops badly on them, and learns no intervals. "
    "Pass X_val, or fit anew."
)
_CHANGED_ROWS = (
    "The fit cannot go on, since its data gave other rows, or another order, when computed again."
)


def fit(
    data: Dataset | SlicedDataset, validation: Dataset | SlicedDataset | None, job: Job
) -> tuple[Model, HeldOut | None]:
    """Return the model, and what it predicted for rows that it did not train on, if any."""
    given, mean_weight = normalize_weights(SlicedDataset.of(data))
    validation = None if validation is None else normalize_weights(SlicedDataset.of(validation))[0]
    given = tame_wild_targets(given) if _tames_targets(given, job) else given
    if not job.parameters.is_plain and len(given) < TINY_ROWS:
        validation = None if validation is None else SlicedDataset.of(validation.gather())
        job = replace(job, backend=job.backend.for_probes()) if given.parts.is_remote else job
        data = _in_one_order(given)
    else:
        data = given
    data, groups_copies = _with_copies_found(data, job)
    earlier = job.resumed or job.previous
    link = _fit_link(data, job) if earlier is None else earlier.record.training_link or earlier.link
    trainer, facts, fingerprint = _trainer(given, data, validation, mean_weight, link, job)
    if job.resumed is not None and job.resumed.record.fingerprint != fingerprint:
        raise RuntimeError(_CHANGED_ROWS)
    if earlier is None or any(one.of_residuals for one in earlier.features.encoders):
        trainer = with_residuals(trainer)
    if earlier is None:
        trainer, features = searched(trainer, facts, job)
        members = [Member() for _ in range(trainer.parameters.n_members)]
    else:
        features, members = earlier.features, _members_so_far(trainer, earlier, job)
    _check_variants(trainer, members, features, job)
    has_offset = data.has_offsets and any(data.parts.collect(lambda part: np.any(part.offsets)))
    has_offset |= job.previous is not None and job.previous.record.has_offset
    has_unseen_folds = trainer.folds is not None and not _holds_out_seen_rows(trainer, job)

    def join(members: Sequence[Member], features: Features = features) -> Model:
        record = TrainingRecord(
            parameters=trainer.parameters,
            constraints=job.constraints,
            seed=job.seed,
            fingerprint=fingerprint,
            has_unseen_folds=has_unseen_folds,
            mean_weight=mean_weight if job.previous is None else job.previous.record.mean_weight,
            curves=stack_curves(members),
            style=trainer.style,
            has_offset=has_offset,
            groups_copies=groups_copies,
        )
        return join_members(members, features, link).annotated(task=job.task, training=record)

    hook = hook_for(job.listeners, members, most_rounds(trainer.parameters), join, job.clock)
    clock = clock_for_bags(job, trainer)
    bags = train_variants(trainer, members, features, hook, clock)
    trainer = replace(trainer, parameters=as_trained(trainer.parameters, bags, clock, job))
    key, held_out = derive_key(job.seed, "held out"), None
    if len(bags) > 1:
        weights, held_out = weigh_bags(bags, data, validation, key)
        model = join(*weighted_members(bags, weights))
    else:
        model = join(bags[0].members)
    usual = replace(trainer, shown=bags[0].trainer.shown)
    model, future = _completed(model, usual, data, job)
    if validation is not None:
        held_out = predict_validation(model, validation, key, job.n_threads)
    elif has_unseen_folds and held_out is None:
        held_out = predict_folds(trainer, data, bags[0].members, bags[0].own_features, key)
    if held_out is not None:
        model = with_trust(model, held_out, trainer.featurizer.loss, job.n_threads)
        held_out = held_out._replace(future=future, predictors=())
    model = _with_what_rows_are_like(model, data, held_out, key, job)
    if not job.parameters.is_plain and job.loss.needs_balanced_totals:
        return balance_totals(model, data, held_out, job.n_threads)
    return model, held_out


def _check_variants(trainer: Trainer, members: list[Member], features: Features, job: Job) -> None:
    """Refuse a bad variant before any is trained."""
    n_bags = trainer.parameters.n_bags
    for number in range(len(members) // n_bags):
        own = trainer_of(trainer, number, features)
        check_depth(own.parameters)
        if job.resumed is not None and job.has_own_functions:
            require_same_functions(own, members[own.first_member :][:n_bags], features)


def _completed(
    model: Model, trainer: Trainer, data: SlicedDataset, job: Job
) -> tuple[Model, HeldOut | None]:
    """Return the model prepared for blanks and for later rows, and how its forecast did."""
    if trainer.featurizer.is_frozen:
        return model, None
    if not job.parameters.is_plain:
        derives = bool(trainer.parameters.derived_features) and not data.stays_sparse
        model = expect_blanks(model, data, job.constraints, derives)
    if job.time_column is None:
        return model, None
    return add_forecast(model, trainer, data, job.time_column)


def _with_what_rows_are_like(
    model: Model, data: SlicedDataset, held_out: HeldOut | None, key: int, job: Job
) -> Model:
    """Return the model, knowing its rows' spread for `drift`, and their errors for updates."""
    table = data.sample(PROFILE_ROWS, key).gather().table
    model = model.annotated(profile=learn_profile(table, model.column_gains()))
    if held_out is None and job.loss.is_of_rows:
        rows = data.sample(max(len(data) // 10, _FEWEST_SAMPLED_ROWS), job.seed)
        held_out = predict_validation(model, rows, key, job.n_threads)
    return model if held_out is None else ready_for_updates(model, held_out, job.loss)


def _in_one_order(data: SlicedDataset) -> SlicedDataset:
    """Return a tiny table in this process, sorted so that its order cannot change the model."""
    rows = data.gather()
    others = (a.reshape(len(rows), -1).T for a in rows.per_row if a is not None)
    keys = np.vstack([rows.table.block(slice(None))[:_MOST_SORTED_COLUMNS], *others])
    return SlicedDataset.of(rows.take(np.lexsort(keys)))


def _with_copies_found(data: SlicedDataset, job: Job) -> tuple[SlicedDataset, bool]:
    """Return rows that know their copies, and whether those now form the groups."""
    asked, earlier = job.parameters, job.resumed or job.previous
    has_levels = any(column.levels for column in data.schema.columns)
    if asked.is_plain and not (asked.early_stopping is True or has_levels):
        return data, False
    # On the rows of an earlier fit, the hold-outs must stay where they were.
    splitter = Splitter(data).with_copies_found(earlier is None or earlier.record.groups_copies)
    return splitter.data, splitter.groups_copies


def _fit_link(data: SlicedDataset, job: Job) -> Link:
    data = data.map(Dataset.for_loss, job.loss)
    return job.loss.fit_link(*summarize_target(data, derive_key(job.seed, "link")))


def _trainer(
    given: SlicedDataset,
    data: SlicedDataset,
    validation: SlicedDataset | None,
    mean_weight: float,
    link: Link,
    job: Job,
) -> tuple[Trainer, recipe.Facts, int]:
    """Return the trainer, its facts, and the fingerprint of the rows that the features come from.

    `data` is the rows `given`, perhaps in another order and with other groups.
    """
    loss, is_as_given = job.loss.linked(link), data is given
    data = data.map(Dataset.with_targets, loss, link)
    validation = None if validation is None else validation.map(Dataset.with_targets, loss, link)
    parameters, facts, places = plan(data, validation is not None, mean_weight, len(link.base), job)
    own = (data if is_as_given else given.map(Dataset.with_targets, loss, link)).fingerprint()
    fingerprint = own if job.previous is None else job.previous.record.fingerprint
    settings = parameters.max_bins, job.seed, job.n_threads, job.constraints
    featurizer = Featurizer(data, loss, *settings, is_frozen=fingerprint != own)
    style = (job.resumed and job.resumed.record.style) or recipe.style_of(parameters, facts)
    rest = parameters, style, max(mean_weight, 1), places, validation
    return Trainer(featurizer, link, *rest, job.backend, job.scorer), facts, fingerprint


def _tames_targets(data: SlicedDataset, job: Job) -> bool:
    """Return whether this is a fit of squared error that stops on held-out rows."""
    asked = job.parameters
    stops = not asked.is_plain if asked.early_stopping == AUTO else asked.early_stopping
    return bool(stops) and job.loss.is_swayed_by_outliers and len(data) >= TINY_ROWS


def _members_so_far(trainer: Trainer, start: Model, job: Job) -> list[Member]:
    features, members = start.features, split_members(start, start.record.curves)
    if trainer.featurizer.is_frozen and (features.encoders or trainer.folds is not None):
        warnings.warn(_OTHER_ROWS, stacklevel=9)
    if _holds_out_seen_rows(trainer, job):
        warnings.warn(_SEEN_ROWS, stacklevel=9)
    for member, progress in zip(
        members, start.record.progress if job.resumed else (), strict=False
    ):
        member.progress = progress
    return members


def _holds_out_seen_rows(trainer: Trainer, job: Job) -> bool:
    if job.previous is None or trainer.folds is None or trainer.featurizer.is_frozen:
        return False
    old, fraction = job.previous.record, trainer.parameters.validation_fraction
    are_same_folds = (old.seed, old.parameters.validation_fraction) == (job.seed, fraction)
    return not (old.has_unseen_folds and are_same_folds)
