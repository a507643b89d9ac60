"""Resolving a job's parameters and features, and sharing out its time."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from operator import getitem

import numpy as np

from gbtrees.data.slices import extremes_over
from gbtrees.features.edges import SAMPLE_ROWS
from gbtrees.features.feature_set import Features
from gbtrees.features.sparse import mostly_zeros
from gbtrees.model.model import Model
from gbtrees.model.parameters import AUTO, BEST, CALENDAR_ONLY, MAX_OBLIVIOUS_DEPTH, Parameters
from gbtrees.model.record import TRAIN, TrainingRecord
from gbtrees.ops.randomness import derive_key
from gbtrees.training import recipe
from gbtrees.training.bag import Trainer
from gbtrees.training.clock import Clock, OutOfTimeError
from gbtrees.training.feature_search.derivation import (
    derive,
    gain_of_large_trees,
    with_spare_features,
    with_unprobed,
)
from gbtrees.training.folds import Folds, Splitter
from gbtrees.training.job import Job
from gbtrees.training.sliced_dataset import SlicedDataset
from gbtrees.training.variants import (
    Bag,
    reproducing,
    trainer_of,
)

# Under a time limit, shares of the time that is left.
_PROBES_SHARE, _FINISHING_SHARE, _PAST_SHARE = 0.3, 0.04, 0.35
_FORECAST_FITS = 30  # what a forecast costs, in members of its most rounds
_KEPT_BY_WARM_STARTS = ("n_bags", "derived_features", "max_bins")


def plan(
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
    check_depth(parameters)
    return parameters, facts, places if parameters.early_stopping else None


def searched(trainer: Trainer, facts: recipe.Facts, job: Job) -> tuple[Trainer, Features]:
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


def clock_for_bags(job: Job, trainer: Trainer) -> Clock:
    """Time is kept back for the calibration, by how long the rows took to prepare."""
    reserve = min(job.clock.elapsed, job.clock.left) / 4 + _FINISHING_SHARE * job.clock.left
    has_forecast = job.time_column is not None and not trainer.featurizer.is_frozen
    return job.clock.part(_PAST_SHARE if has_forecast else 1, reserve)


def as_trained(parameters: Parameters, bags: Sequence[Bag], clock: Clock, job: Job) -> Parameters:
    """Return parameters that reproduce `bags`, with the rounds that a forecast has time for."""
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


def check_depth(parameters: Parameters) -> None:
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
    is_weighted = any(
        len(one.variants or ()) > 1
        for one in (asked, previous.record.parameters)
        if one.variants != AUTO
    )
    if asked.preset == BEST or is_weighted:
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
