"""A whole fit: from a dataset and parameters to a model and the record of its training."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gbtrees.backends.rows import Backend
from gbtrees.data.sparse import mostly_zeros
from gbtrees.losses.base import Loss
from gbtrees.model.model import Model
from gbtrees.ops.buckets import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.training import recipe
from gbtrees.training.booster import Member
from gbtrees.training.dataset import Dataset, normalize_weights
from gbtrees.training.derivation import derive
from gbtrees.training.featurizer import Featurizer
from gbtrees.training.folds import Deal, deal
from gbtrees.training.members import join_members, split_members, stack_losses
from gbtrees.training.parameters import AUTO, MAX_OBLIVIOUS_DEPTH, Parameters
from gbtrees.training.trainer import Round, Trainer

_OTHER_ROWS = (
    "warm_start got other rows than the first fit did. That is sound if they are all new. Rows "
    "that the model has seen leak into its hold-outs and category statistics: fit anew for those."
)


@dataclass(frozen=True, eq=False)
class Fit:
    model: Model
    parameters: Parameters  # resolved
    seed: int
    fingerprint: int  # of the rows that the features were learned from
    training_losses: Array  # [member, round], as users know the loss
    held_out_losses: Array  # the same, with no rounds if nothing was held out


@dataclass(frozen=True)
class Job:
    loss: Loss
    parameters: Parameters
    seed: int
    n_threads: int
    backend: Backend
    on_round: Callable[[Round], None] | None = None
    previous: Fit | None = None  # to continue from


def fit(data: Dataset, validation: Dataset | None, job: Job) -> Fit:
    data, mean_weight = normalize_weights(data)
    loss, previous = job.loss, job.previous
    link = loss.fit_link(data.y, data.weights) if previous is None else previous.model.link
    data = replace(data, y=loss.targets(data.y, link))
    if validation is not None:
        validation = normalize_weights(replace(validation, y=loss.targets(validation.y, link)))[0]

    parameters, style, places = _plan(
        data, validation is not None, mean_weight, len(link.base), job
    )
    fingerprint = data.fingerprint()
    is_frozen = previous is not None and previous.fingerprint != fingerprint
    featurizer = Featurizer(data, loss, parameters.max_bins, job.seed, job.n_threads, is_frozen)
    trainer = Trainer(
        featurizer, link, parameters, style, max(mean_weight, 1), places, validation, job.backend
    )
    if previous is None:
        features = featurizer.of_columns()
        if parameters.derived_features:
            features = derive(trainer, features)
        members = [Member() for _ in range(parameters.n_bags)]
    else:
        features = previous.model.features
        if is_frozen and (features.encoders or places is not None):
            warnings.warn(_OTHER_ROWS, stacklevel=3)
        members = split_members(previous.model, previous.training_losses, previous.held_out_losses)
    trainer.train_bag(members, features, job.on_round)
    return Fit(
        model=join_members(members, features, link),
        parameters=parameters,
        seed=job.seed,
        fingerprint=fingerprint if previous is None else previous.fingerprint,
        training_losses=stack_losses([member.training_losses for member in members]),
        held_out_losses=stack_losses([member.held_out_losses for member in members]),
    )


def _plan(
    data: Dataset, has_validation: bool, mean_weight: float, n_logits: int, job: Job
) -> tuple[Parameters, recipe.Style, Deal | None]:
    """The resolved parameters, and the deal of the rows if members hold some out."""
    asked = job.parameters if job.previous is None else _continued(job.parameters, job.previous)
    is_mostly_zeros = asked.preset == AUTO and mostly_zeros(data.table)
    typical_weight = max(mean_weight, 1) * (
        1 if data.weights is None else float(np.median(data.weights))
    )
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


def _continued(asked: Parameters, previous: Fit) -> Parameters:
    """A warm start keeps the bag, and any automatic value that depended on the round budget."""
    if asked.n_bags not in (AUTO, previous.parameters.n_bags):
        raise ValueError(
            f"warm_start cannot change n_bags from {previous.parameters.n_bags} to {asked.n_bags}."
        )
    if asked.n_estimators != AUTO and asked.n_estimators < previous.model.n_rounds:
        raise ValueError(
            f"With warm_start, n_estimators={asked.n_estimators} must be at least the "
            f"{previous.model.n_rounds} rounds already fitted."
        )
    kept = {
        name: getattr(previous.parameters, name)
        for name in ("n_bags", "derived_features", "max_bins")
    }
    if asked.learning_rate == AUTO:
        kept["learning_rate"] = previous.parameters.learning_rate
    return replace(asked, **kept)
