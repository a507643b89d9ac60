"""The pilot model of `gbtrees.training.residuals`. It is not kept: the same rows give it again."""

from dataclasses import replace
from operator import getitem
from typing import Any

from gbtrees.data.reductions import mean_over
from gbtrees.losses.base import Link, Loss
from gbtrees.model.model import Model
from gbtrees.ops.buckets import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.training.booster import Member
from gbtrees.training.dataset import Dataset
from gbtrees.training.featurizer import large_categories
from gbtrees.training.members import join_members
from gbtrees.training.recipe import PLAIN, Style
from gbtrees.training.residuals import derivatives_for_levels, residuals_of
from gbtrees.training.sliced import Sliced
from gbtrees.training.trainer import Trainer

_OF_MEANS = ("squared_error", "log_loss")  # whose residual from a constant is the raw target
_MOST_ROWS = 30_000
_PILOT: dict[str, Any] = PLAIN | {
    "n_estimators": 25,
    "learning_rate": 0.35,
    "max_depth": 4,
    "min_samples_leaf": 20,
}


def with_residuals(trainer: Trainer) -> Trainer:
    """Return a trainer whose rows have residuals, if they have a large category to use them."""
    featurizer, loss = trainer.featurizer, trainer.featurizer.loss
    data, pilot = featurizer.data, None
    if featurizer.is_frozen or not (loss.is_pointwise and large_categories(data.schema)):
        return trainer
    sample = Sliced.of(data.sample(_MOST_ROWS, derive_key(featurizer.key, "pilot")).gather())
    local = replace(
        trainer,
        featurizer=replace(featurizer, data=sample),
        parameters=replace(trainer.parameters, **_PILOT),
        style=Style(max_unpooled_logits=trainer.style.max_unpooled_logits),
        weight_unit=1.0,
        deal=None,
        validation=None,
        backend=trainer.backend.for_probes(),
        scorer=None,
    )
    if len(features := local.featurizer.of_small_columns()):
        local.train_bag(members := [Member()], features)
        pilot = join_members(members, features, trainer.link)
    elif not data.has_offsets and len(trainer.link.base) == 1 and loss.name in _OF_MEANS:
        return trainer
    threads = data.parts.threads(featurizer.n_threads)
    derivatives = data.parts.map(_derivatives, pilot, trainer.link, loss, threads)
    data = data.map(_with_residuals, derivatives, mean_over(derivatives.map(getitem, 1)))
    return replace(trainer, featurizer=replace(featurizer, data=data))


def _derivatives(
    part: Dataset, pilot: Model | None, link: Link, loss: Loss, n_threads: int
) -> tuple[Array, Array]:
    logits = link.start(len(part), part.offsets) if pilot is None else part.logits(pilot, n_threads)
    return derivatives_for_levels(*replace(part, weights=None).derivatives(loss, logits)[:2], loss)


def _with_residuals(
    part: Dataset, derivatives: tuple[Array, Array], mean_hessian: float
) -> Dataset:
    return replace(part, residuals=residuals_of(*derivatives, mean_hessian))
