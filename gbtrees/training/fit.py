"""A whole fit: from a dataset and parameters to a model and the record of its training."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import getitem

import numpy as np

from gbtrees.backends.rows import Backend
from gbtrees.data.edges import SAMPLE_ROWS
from gbtrees.data.features import Features
from gbtrees.data.sparse import mostly_zeros
from gbtrees.losses.base import Link, Loss
from gbtrees.ops.randomness import derive_key
from gbtrees.training import recipe
from gbtrees.training.booster import Member
from gbtrees.training.constraints import Constraints
from gbtrees.training.dataset import TINY_ROWS, Dataset
from gbtrees.training.derivation import derive
from gbtrees.training.featurizer import Featurizer
from gbtrees.training.folds import Deal, deal
from gbtrees.training.held_out import HeldOut, predict_folds, predict_validation
from gbtrees.training.members import join_members, split_members, stack_curves
from gbtrees.training.online import ready_for_updates
from gbtrees.training.parameters import AUTO, MAX_OBLIVIOUS_DEPTH, Parameters
from gbtrees.training.record import Fit, Listener, hook_for
from gbtrees.training.replay import require_same_functions
from gbtrees.training.sliced import Sliced, normalize_weights, summarize_target
from gbtrees.training.trainer import Scorer, Trainer
from gbtrees.training.wild_targets import (
    tame_wild_targets,
)

_FEWEST_SAMPLED_ROWS = 2_000  # of the training rows, to stand in for held-out ones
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
    scorer: Scorer | None = None
    listeners: Sequence[Listener] = ()
    previous: Fit | None = None  # a finished fit to add rounds to
    resumed: Fit | None = None  # a snapshot of this very job
    has_own_functions: bool = False  # the user's code may have been edited since that snapshot


def fit(
    data: Dataset | Sliced, validation: Dataset | Sliced | None, job: Job
) -> tuple[Fit, HeldOut | None]:
    data, mean_weight = normalize_weights(Sliced.of(data))
    validation = None if validation is None else normalize_weights(Sliced.of(validation))[0]
    data = tame_wild_targets(data) if _tames_targets(data, job) else data
    link = _fit_link(data, job) if job.previous is None else job.previous.model.link
    trainer, fingerprint = _trainer(data, validation, mean_weight, link, job)
    if job.resumed is not None and job.resumed.fingerprint != fingerprint:
        raise RuntimeError(_CHANGED_ROWS)
    if job.resumed is not None and job.resumed.parameters != trainer.parameters:
        raise ValueError(
            "The checkpoint is damaged, or from a release with other defaults. Delete it."
        )
    features, members = _starting_point(trainer, job)
    if job.resumed is not None and job.has_own_functions:
        require_same_functions(trainer, members, features)
    has_offset = data.has_offsets and any(data.parts.collect(lambda part: np.any(part.offsets)))
    has_offset |= job.previous is not None and job.previous.has_offset
    has_unseen_folds = trainer.deal is not None and not _holds_out_seen_rows(trainer, job)

    def join(members: Sequence[Member]) -> Fit:
        return Fit(
            model=join_members(members, features, link),
            parameters=trainer.parameters,
            constraints=job.constraints,
            seed=job.seed,
            fingerprint=fingerprint,
            has_unseen_folds=has_unseen_folds,
            mean_weight=mean_weight if job.previous is None else job.previous.mean_weight,
            curves=stack_curves(members),
            has_offset=has_offset,
        )

    hook = hook_for(job.listeners, members, trainer.parameters.n_estimators, join)
    own_features = trainer.train_bag(members, features, hook)
    result, key, held_out = join(members), derive_key(job.seed, "held out"), None
    if validation is not None:
        held_out = predict_validation(result.model, validation, key, job.n_threads)
    elif has_unseen_folds:
        held_out = predict_folds(trainer, data, members, own_features, key)
    sample = held_out
    if sample is None and job.loss.is_of_rows:
        some = data.sample(max(len(data) // 10, _FEWEST_SAMPLED_ROWS), job.seed)
        sample = predict_validation(result.model, some, key, job.n_threads)
    return result if sample is None else ready_for_updates(result, sample, job.loss), held_out


def _fit_link(data: Sliced, job: Job) -> Link:
    data = data.map(Dataset.for_loss, job.loss)
    return job.loss.fit_link(*summarize_target(data, derive_key(job.seed, "link")))


def _trainer(
    data: Sliced, validation: Sliced | None, mean_weight: float, link: Link, job: Job
) -> tuple[Trainer, int]:
    """The trainer, and the fingerprint of the rows that the features come from."""
    loss = job.loss.linked(link)
    data = data.map(Dataset.with_targets, loss, link)
    validation = None if validation is None else validation.map(Dataset.with_targets, loss, link)
    parameters, style, places = _plan(
        data, validation is not None, mean_weight, len(link.base), job
    )
    own = data.fingerprint()
    fingerprint = own if job.previous is None else job.previous.fingerprint
    settings = parameters.max_bins, job.seed, job.n_threads, job.constraints
    featurizer = Featurizer(data, loss, *settings, is_frozen=fingerprint != own)
    plan = parameters, style, max(mean_weight, 1), places, validation
    return Trainer(featurizer, link, *plan, job.backend, job.scorer), fingerprint


def _tames_targets(data: Sliced, job: Job) -> bool:
    """Return whether this is a fit of squared error that stops on held-out rows."""
    asked = job.parameters
    stops = asked.preset == AUTO if asked.early_stopping == AUTO else asked.early_stopping
    return bool(stops) and job.loss.has_constant_hessian and len(data) >= TINY_ROWS


def _starting_point(trainer: Trainer, job: Job) -> tuple[Features, list[Member]]:
    start = job.resumed or job.previous
    if start is None:
        features = trainer.featurizer.of_columns()
        if trainer.parameters.derived_features:
            features = derive(trainer, features)
        return features, [Member() for _ in range(trainer.parameters.n_bags)]
    features, members = start.model.features, split_members(start.model, start.curves)
    if trainer.featurizer.is_frozen and (features.encoders or trainer.deal is not None):
        warnings.warn(_OTHER_ROWS, stacklevel=9)
    if _holds_out_seen_rows(trainer, job):
        warnings.warn(_SEEN_ROWS, stacklevel=9)
    for member, progress in zip(members, start.progress if job.resumed else (), strict=False):
        member.progress = progress
    return features, members


def _holds_out_seen_rows(trainer: Trainer, job: Job) -> bool:
    if job.previous is None or trainer.deal is None or trainer.featurizer.is_frozen:
        return False
    old, fraction = job.previous, trainer.parameters.validation_fraction
    is_same_deal = (old.seed, old.parameters.validation_fraction) == (job.seed, fraction)
    return not (old.has_unseen_folds and is_same_deal)


def _plan(
    data: Sliced, has_validation: bool, mean_weight: float, n_logits: int, job: Job
) -> tuple[Parameters, recipe.Style, Deal | None]:
    """The resolved parameters, and the deal of the rows if members hold some out."""
    asked = job.parameters if job.previous is None else _continued(job.parameters, job.previous)
    is_mostly_zeros = asked.preset == AUTO and _is_mostly_zeros(data)
    typical_weight = max(mean_weight, 1) * _median_weight(data, derive_key(job.seed, "weights"))
    facts = recipe.Facts(
        len(data), n_logits, len(data), typical_weight, is_mostly_zeros, has_validation
    )
    places = None
    if recipe.resolve(asked, facts).early_stopping and not has_validation:
        places = deal(data, derive_key(job.seed, "folds"))
        facts = facts._replace(n_places=places.n_places)
    parameters = recipe.resolve(asked, facts)
    if parameters.early_stopping and places is not None and places.n_places < 2:
        raise ValueError(
            "early_stopping=True needs at least 2 rows or groups that can be held out, but "
            f"n_samples={len(data)} gives {places.n_places}. Pass X_val, or turn it off."
        )
    is_oblivious = parameters.grow_policy in ("oblivious", "mixed")
    if is_oblivious and not 0 < (parameters.max_depth or 0) <= MAX_OBLIVIOUS_DEPTH:
        raise ValueError(
            f"grow_policy={parameters.grow_policy!r} needs a max_depth of at most "
            f"{MAX_OBLIVIOUS_DEPTH}; found {parameters.max_depth}."
        )
    return (
        parameters,
        recipe.style_of(parameters, facts),
        places if parameters.early_stopping else None,
    )


def _is_mostly_zeros(data: Sliced) -> bool:
    return data.stays_sparse or mostly_zeros(data.sample(512, key=0).gather().table)


def _median_weight(data: Sliced, key: int) -> float:
    if data.weights is None:
        return 1.0
    return float(np.median(data.weights.join(getitem, data.sample_rows(SAMPLE_ROWS, key))))


def _continued(asked: Parameters, previous: Fit) -> Parameters:
    """A warm start keeps the bag, and any automatic value that depended on the round budget."""
    kept = {name: getattr(previous.parameters, name) for name in _KEPT_BY_WARM_STARTS}
    for name, old in kept.items():
        if (new := getattr(asked, name)) not in (AUTO, old):
            raise ValueError(f"warm_start cannot change {name} from {old} to {new}.")
    if asked.n_estimators != AUTO and asked.n_estimators < previous.model.n_rounds:
        raise ValueError(
            f"With warm_start, n_estimators={asked.n_estimators} must be at least the "
            f"{previous.model.n_rounds} rounds already fitted."
        )
    if asked.learning_rate == AUTO:
        kept["learning_rate"] = previous.parameters.learning_rate
    return replace(asked, **kept)
