"""A whole fit: from a dataset and parameters to a model and the record of its training."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from operator import getitem

import numpy as np

from gbtrees.backends.protocol import Backend
from gbtrees.data.profile import PROFILE_ROWS, learn_profile
from gbtrees.data.slices import extremes_over
from gbtrees.features.constraints import Constraints
from gbtrees.features.edges import SAMPLE_ROWS
from gbtrees.features.feature_set import Features
from gbtrees.features.sparse import mostly_zeros
from gbtrees.model.model import Model
from gbtrees.model.parameters import AUTO, BEST, CALENDAR_ONLY, MAX_OBLIVIOUS_DEPTH, Parameters
from gbtrees.model.record import TRAIN, TrainingRecord
from gbtrees.ops.randomness import derive_key
from gbtrees.tasks.losses.base import Link, Loss
from gbtrees.tasks.losses.regression import SquaredError
from gbtrees.tasks.losses.tweedie import Tweedie
from gbtrees.tasks.task import Task
from gbtrees.training import recipe
from gbtrees.training.bag import Scorer, Trainer, join_members, split_members, stack_curves
from gbtrees.training.booster import Member
from gbtrees.training.clock import Clock, OutOfTimeError
from gbtrees.training.dataset import TINY_ROWS, Dataset
from gbtrees.training.feature_search.blanks import expect_blanks
from gbtrees.training.feature_search.derivation import (
    derive,
    gain_of_large_trees,
    with_spare_features,
    with_unprobed,
)
from gbtrees.training.feature_search.residuals import with_residuals
from gbtrees.training.featurizer import Featurizer
from gbtrees.training.folds import Folds, Splitter
from gbtrees.training.forecasting.future import add_forecast
from gbtrees.training.held_out import HeldOut, predict_folds, predict_validation, ready_for_updates
from gbtrees.training.listeners import Listener, hook_for
from gbtrees.training.replay import require_same_functions
from gbtrees.training.sliced_dataset import SlicedDataset, normalize_weights, summarize_target
from gbtrees.training.totals import balance_totals
from gbtrees.training.trust import with_trust
from gbtrees.training.variants import (
    Bag,
    reproducing,
    train_variants,
    trainer_of,
    weigh_bags,
    weighted_members,
)
from gbtrees.training.wild_targets import tame_wild_targets

_FEWEST_SAMPLED_ROWS = 2_000  # of the training rows, to stand in for held-out ones
_MOST_SORTED_COLUMNS = 1_000
# Under a time limit, shares of the time that is left.
_PROBES_SHARE, _FINISHING_SHARE, _PAST_SHARE = 0.3, 0.04, 0.35
_FORECAST_FITS = 30  # what a forecast costs, in members of its most rounds
_KEPT_BY_WARM_STARTS = ("n_bags", "derived_features", "max_bins")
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


@dataclass(frozen=True)
class Job:
    loss: Loss
    parameters: Parameters
    constraints: Constraints
    seed: int
    n_threads: int
    backend: Backend
    task: Task = field(default_factory=Task)
    scorer: Scorer | None = None
    listeners: Sequence[Listener] = ()
    previous: Model | None = None  # a finished one to add rounds to
    resumed: Model | None = None  # a snapshot of this very job
    time_column: int | None = None  # that orders the rows, if the model is to have a forecast
    has_own_functions: bool = False  # the user's code may have been edited since that snapshot
    clock: Clock = field(default_factory=Clock)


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
        trainer, features = _searched(trainer, facts, job)
        members = [Member() for _ in range(trainer.parameters.n_members)]
    else:
        features, members = earlier.features, _members_so_far(trainer, earlier, job)
    for number in range(len(members) // trainer.parameters.n_bags):
        own = trainer_of(trainer, number, features)
        _check_depth(own.parameters)
        if job.resumed is not None and job.has_own_functions:
            require_same_functions(
                own, members[own.first_member :][: own.parameters.n_bags], features
            )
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

    hook = hook_for(job.listeners, members, trainer.parameters.n_estimators, join, job.clock)
    clock = _clock_for_bags(job, trainer)
    bags = train_variants(trainer, members, features, hook, clock)
    trainer = replace(trainer, parameters=_as_trained(trainer.parameters, bags, clock, job))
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
    if not job.parameters.is_plain and isinstance(job.loss, Tweedie):
        return balance_totals(model, data, held_out, job.n_threads)
    return model, held_out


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
    parameters, facts, places = _plan(
        data, validation is not None, mean_weight, len(link.base), job
    )
    own = (data if is_as_given else given.map(Dataset.with_targets, loss, link)).fingerprint()
    fingerprint = own if job.previous is None else job.previous.record.fingerprint
    settings = parameters.max_bins, job.seed, job.n_threads, job.constraints
    featurizer = Featurizer(data, loss, *settings, is_frozen=fingerprint != own)
    style = (job.resumed and job.resumed.record.style) or recipe.style_of(parameters, facts)
    plan = parameters, style, max(mean_weight, 1), places, validation
    return Trainer(featurizer, link, *plan, job.backend, job.scorer), facts, fingerprint


def _tames_targets(data: SlicedDataset, job: Job) -> bool:
    """Return whether this is a fit of squared error that stops on held-out rows."""
    asked = job.parameters
    stops = not asked.is_plain if asked.early_stopping == AUTO else asked.early_stopping
    return bool(stops) and job.loss.name == SquaredError.name and len(data) >= TINY_ROWS


def _searched(trainer: Trainer, facts: recipe.Facts, job: Job) -> tuple[Trainer, Features]:
    """Return the trainer and the features that probes choose, as far as there is time for them."""
    features, asked, n_rows = trainer.featurizer.of_columns(), job.parameters, facts.n_rows
    trainer = replace(trainer, probe_clock=job.clock.part(_PROBES_SHARE))
    if trainer.parameters.derived_features:
        features = with_unprobed(trainer.featurizer, features)
    if trainer.parameters.derived_features is True:
        try:
            features, style = derive(trainer, features), trainer.style
            if any(one.get("features") == "all" for one in trainer.parameters.variants or ()):
                features, n_spare, has_scores = with_spare_features(trainer, features)
                style = style._replace(n_spare_features=n_spare, has_spare_scores=has_scores)
            trainer = replace(trainer, style=style)
        except OutOfTimeError:
            features = with_unprobed(trainer.featurizer, trainer.featurizer.of_columns())
            asked = replace(asked, derived_features=CALENDAR_ONLY)
    if recipe.may_grow_large_trees(asked, n_rows):
        with suppress(OutOfTimeError):
            gain = gain_of_large_trees(trainer_of(trainer, 0, features), features)
            facts = facts._replace(needs_large_trees=recipe.wants_large_trees(gain, n_rows))
    parameters = recipe.resolve(asked, facts)
    style = trainer.style._replace(overshoot=recipe.style_of(parameters, facts).overshoot)
    return replace(trainer, parameters=parameters, style=style), features


def _clock_for_bags(job: Job, trainer: Trainer) -> Clock:
    """Time is kept back for the calibration, by how long the rows took to prepare."""
    reserve = min(job.clock.elapsed, job.clock.left) / 4 + _FINISHING_SHARE * job.clock.left
    has_forecast = job.time_column is not None and not trainer.featurizer.is_frozen
    return job.clock.part(_PAST_SHARE if has_forecast else 1, reserve)


def _as_trained(parameters: Parameters, bags: Sequence[Bag], clock: Clock, job: Job) -> Parameters:
    """Return parameters that reproduce `bags`, and that leave a forecast the rounds it can afford."""
    parameters = reproducing(parameters, bags)
    if job.time_column is None or not clock.is_limited:
        return parameters
    n_grown = sum(len(member.curves[TRAIN]) for bag in bags for member in bag.members)
    n_affordable = int(max(job.clock.left, 0) / clock.elapsed * n_grown / _FORECAST_FITS) + 1
    if n_affordable >= parameters.n_estimators:
        return parameters
    variants = [
        {"n_estimators": parameters.n_estimators, **one} for one in parameters.variants or [{}]
    ]
    return replace(parameters, variants=variants, n_estimators=n_affordable)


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


def _plan(
    data: SlicedDataset, has_validation: bool, mean_weight: float, n_logits: int, job: Job
) -> tuple[Parameters, recipe.Facts, Folds | None]:
    """Return the resolved parameters, and the folds if members hold some out."""
    asked = job.parameters if job.previous is None else _continued(job.parameters, job.previous)
    if job.resumed is not None:  # the recipe may have changed since
        asked = _resumed(asked, job.resumed.record)
    is_mostly_zeros = not asked.is_plain and _is_mostly_zeros(data)
    typical_weight = max(mean_weight, 1) * _median_weight(data, derive_key(job.seed, "weights"))
    facts = recipe.Facts(
        len(data), n_logits, len(data), typical_weight, is_mostly_zeros, has_validation
    )._replace(n_columns=len(data.schema.columns))
    if not asked.is_plain and job.previous is None and not data.has_offsets:
        least, most = extremes_over(data.y)
        facts = facts._replace(has_constant_target=np.array_equal(least, most))
    if job.previous is not None and recipe.may_grow_large_trees(asked, len(data)):
        facts = facts._replace(
            needs_large_trees=job.previous.record.parameters.grow_policy == "leafwise"
        )
    places = None
    if recipe.resolve(asked, facts).early_stopping and not has_validation:
        places = Splitter(data).hold_outs(derive_key(job.seed, "folds"))
        facts = facts._replace(n_places=places.n_places)
    parameters = recipe.resolve(asked, facts)
    if parameters.early_stopping and places is not None and places.n_places < 2:
        raise ValueError(
            "early_stopping=True needs at least 2 rows or groups that can be held out, but "
            f"n_samples={len(data)} gives {places.n_places}. Pass X_val, or turn it off."
        )
    _check_depth(parameters)
    return parameters, facts, places if parameters.early_stopping else None


def _check_depth(parameters: Parameters) -> None:
    is_oblivious = parameters.grow_policy in ("oblivious", "mixed")
    if is_oblivious and not 0 < (parameters.max_depth or 0) <= MAX_OBLIVIOUS_DEPTH:
        raise ValueError(
            f"grow_policy={parameters.grow_policy!r} needs a max_depth of at most "
            f"{MAX_OBLIVIOUS_DEPTH}; found {parameters.max_depth}."
        )


def _is_mostly_zeros(data: SlicedDataset) -> bool:
    return data.stays_sparse or mostly_zeros(data.sample(512, key=0).gather().table)


def _median_weight(data: SlicedDataset, key: int) -> float:
    if data.weights is None:
        return 1.0
    return float(np.median(data.weights.join(getitem, data.sample_rows(SAMPLE_ROWS, key))))


def _resumed(asked: Parameters, snapshot: TrainingRecord) -> Parameters:
    stored = asdict(snapshot.parameters)
    if any(value not in (AUTO, stored[name]) for name, value in asdict(asked).items()):
        raise ValueError(
            "The checkpoint is damaged: it has other parameters than it says. Delete it."
        )
    return snapshot.parameters


def _continued(asked: Parameters, previous: Model) -> Parameters:
    """A warm start keeps the bag, and any automatic value that depended on the round budget."""
    if (
        asked.preset == BEST
        or asked.variants not in (AUTO, None)
        or previous.record.parameters.n_members > previous.record.parameters.n_bags
    ):
        raise ValueError(
            'warm_start cannot add rounds to weighted variants, such as those of preset="best". '
            "Use partial_fit, or fit anew."
        )
    kept = {name: getattr(previous.record.parameters, name) for name in _KEPT_BY_WARM_STARTS}
    for name, old in kept.items():
        if (new := getattr(asked, name)) not in (AUTO, old):
            raise ValueError(f"warm_start cannot change {name} from {old} to {new}.")
    if asked.n_estimators != AUTO and asked.n_estimators < previous.n_rounds:
        raise ValueError(
            f"With warm_start, n_estimators={asked.n_estimators} must be at least the "
            f"{previous.n_rounds} rounds already fitted."
        )
    if asked.learning_rate == AUTO:
        kept["learning_rate"] = previous.record.parameters.learning_rate
    return replace(asked, **kept)
