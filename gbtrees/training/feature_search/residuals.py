"""What is left to learn about each row, for the statistics of large categories.

A level's raw mean target also reflects its rows' offsets and other columns, and ignores the loss.
So a quick *pilot* model is trained on those other columns, and each row gets the loss's own
residual at the pilot's logits. Averaged over a level, that is the Newton step for the level.

`Dataset.residuals` is float32 ``[row, statistic + 1]``. Its last column is a factor on the row's
weight in that average.

The pilot is not kept: the same rows give it again.
"""

from dataclasses import replace
from operator import getitem
from typing import Any

import numpy as np

from gbtrees.data.slices import mean_over
from gbtrees.features.catalog import sources_of
from gbtrees.features.feature_set import Features, drop_features
from gbtrees.model.model import Model
from gbtrees.model.parameters import PLAIN, BoostingOptions
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key, row_hashes
from gbtrees.tasks.losses.base import MAX_STATISTICS, Link, Loss
from gbtrees.training.bag import Trainer, join_members
from gbtrees.training.booster import Member
from gbtrees.training.dataset import Dataset
from gbtrees.training.featurizer import Featurizer, large_categories
from gbtrees.training.sliced_dataset import SlicedDataset

_LEAST_WEIGHT = 0.05  # a row with hardly any Hessian would ask for a boundless step

_MOST_ROWS = 30_000
_PILOT: dict[str, Any] = PLAIN | {
    "n_estimators": 25,
    "learning_rate": 0.35,
    "max_depth": 4,
    "min_samples_leaf": 20,
}


def derivatives_for_levels(gradients: Array, hessians: Array, loss: Loss) -> tuple[Array, Array]:
    """Return the gradients ``[row, statistic]`` that levels average, and one Hessian for a row.

    Many logits are added up with random signs. Each class then has its own pattern of signs, and
    every statistic parts the classes about in half.
    """
    n_logits = gradients.shape[1]
    if loss.output.n_targets(n_logits) == 1:
        return gradients[:, [n_logits // 2]], hessians[:, n_logits // 2]
    if n_logits > MAX_STATISTICS:
        bits = row_hashes(0, n_logits)[:, None] >> np.arange(MAX_STATISTICS, dtype=np.uint32) & 1
        # In whole steps, so that the sums are exact whatever order BLAS adds them in.
        gradients = np.rint(gradients.astype(np.float64) * 2**20) @ (2.0 * bits - 1) / 2**20
    return gradients, np.ones(len(gradients), np.float32)


def residuals_of(gradients: Array, hessians: Array, mean_hessian: float) -> Array:
    """Return `Dataset.residuals`, from the results of `derivatives_for_levels`."""
    unit = max(mean_hessian, 1e-12)
    weights = np.maximum(hessians / unit, _LEAST_WEIGHT)[:, None]
    return np.hstack([(-gradients / (unit * weights)).clip(-1e4, 1e4), weights], dtype=np.float32)


def with_residuals(trainer: Trainer) -> Trainer:
    """Return a trainer whose rows have residuals, if they have a large category to use them."""
    featurizer, loss = trainer.featurizer, trainer.featurizer.loss
    data, pilot = featurizer.data, None
    if featurizer.is_frozen or not (loss.is_pointwise and large_categories(data.schema)):
        return trainer
    sample = SlicedDataset.of(data.sample(_MOST_ROWS, derive_key(featurizer.key, "pilot")).gather())
    local = replace(
        trainer,
        featurizer=replace(featurizer, data=sample),
        parameters=replace(trainer.parameters, **_PILOT),
        style=BoostingOptions(max_unpooled_logits=trainer.style.max_unpooled_logits),
        weight_unit=1.0,
        folds=None,
        validation=None,
        backend=trainer.backend.for_probes(),
        scorer=None,
    )
    if len(features := _of_other_columns(local.featurizer)):
        local.train_bag(members := [Member()], features)
        pilot = join_members(members, features, trainer.link)
    elif not data.has_offsets and len(trainer.link.base) == 1 and loss.has_target_as_residual:
        return trainer
    threads = data.parts.threads(featurizer.n_threads)
    derivatives = data.parts.map(_derivatives, pilot, trainer.link, loss, threads)
    data = data.map(_with_residuals, derivatives, mean_over(derivatives.map(getitem, 1)))
    return replace(trainer, featurizer=replace(featurizer, data=data))


def _of_other_columns(featurizer: Featurizer) -> Features:
    """Return the pilot's features, none of which reads a large category.

    The words of a level's name may have a score. That was fitted to the level's own targets, so
    the residuals from it would be noise, or would give those targets away.
    """
    features = featurizer.of_small_columns()
    large = set(large_categories(features.schema))
    reads_large = [not large.isdisjoint(columns) for columns in sources_of(features)]
    return drop_features(features, np.flatnonzero(reads_large))


def _derivatives(
    part: Dataset, pilot: Model | None, link: Link, loss: Loss, n_threads: int
) -> tuple[Array, Array]:
    logits = link.start(len(part), part.offsets) if pilot is None else part.logits(pilot, n_threads)
    return derivatives_for_levels(*replace(part, weights=None).derivatives(loss, logits)[:2], loss)


def _with_residuals(
    part: Dataset, derivatives: tuple[Array, Array], mean_hessian: float
) -> Dataset:
    return replace(part, residuals=residuals_of(*derivatives, mean_hessian))
