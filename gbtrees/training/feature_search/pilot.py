"""What is left to learn about each row, for the statistics of large categories.

A level's raw mean target also reflects its rows' offsets and other columns, and ignores the loss.
So a quick *pilot* model is trained on those other columns, and each row gets the loss's own
residual at the pilot's logits. Averaged over a level, that is the Newton step for the level.

`Part.residuals` is float32 ``[row, statistic + 1]``. Its last column is a factor on the row's
weight in that average. The pilot is not kept: the same rows and plan give it again.
"""

from dataclasses import replace
from operator import getitem

import numpy as np

from gbtrees.data.slices import mean_over
from gbtrees.features.block import Entities
from gbtrees.features.feature_set import FeatureSet
from gbtrees.features.kinds import KINDS
from gbtrees.features.kinds.codes import CodeStatistics, CodeTables
from gbtrees.features.kinds.levels import LevelGroups, large_categories
from gbtrees.features.kinds.statistic import Statistics
from gbtrees.model.ensemble import Ensemble
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key, row_hashes
from gbtrees.tasks.losses.base import MAX_STATISTICS, Link, Loss
from gbtrees.training.config import Context
from gbtrees.training.dataset import Part
from gbtrees.training.learners.trees import quick_fit
from gbtrees.training.plan import BagSettings
from gbtrees.training.training_set import TrainingSet
from gbtrees.training.tuning import PilotSettings


def add_residuals(
    rows: TrainingSet, settings: BagSettings, context: Context, features: FeatureSet | None = None
) -> TrainingSet:
    """Return rows that have residuals, if the `features`, or those yet to be learned, use them."""
    if rows.has_fixed_features or not rows.loss.is_pointwise:
        return rows
    large = set(large_categories(rows.schema, rows.settings))
    if features is None:
        large |= set(rows.entities.codes)
        is_needed = bool(large - rows.entities.by_sets_alone)
    else:
        large |= {block.column for block, _ in features.of_kind(CodeTables)}
        large |= {block.column for block, _ in features.of_kind(LevelGroups)}
        averaging = [b for b in features.blocks if isinstance(b, Statistics | CodeStatistics)]
        is_needed = any(block.of_residuals for block in averaging)
    if not is_needed:
        return rows
    pilot = _fit_pilot(rows, large, settings, context)
    has_constant_start = pilot is None and not rows.data.has_offsets and len(rows.link.base) == 1
    if has_constant_start and rows.loss.has_target_as_residual:
        return rows
    threads = rows.data.parts.threads(context.n_threads)
    derivatives = rows.data.parts.map(_derivatives, pilot, rows.link, rows.loss, threads)
    mean_hessian = mean_over(derivatives.map(getitem, 1))
    pilot_settings = rows.tuning.pilot
    residuals = derivatives.map(
        lambda pair: residuals_of(pair[0], pair[1], mean_hessian, pilot_settings)
    )
    data = rows.data.map(lambda part, values: replace(part, residuals=values), residuals)
    return replace(rows, data=data)


def derivatives_for_levels(part: Part, loss: Loss, logits: Array) -> tuple[Array, Array]:
    """Return the unweighted gradients ``[row, statistic]`` that levels average, and the Hessians.

    Many logits are added up with random signs. Each class then has its own pattern of signs, and
    every statistic parts the classes about in half.
    """
    gradients, hessians, _ = replace(part, weights=None).derivatives(loss, logits)
    n_logits = gradients.shape[1]
    if loss.output.n_targets(n_logits) == 1:
        main = loss.output.main_logit(n_logits)
        return gradients[:, [main]], hessians[:, main]
    if n_logits > MAX_STATISTICS:
        bits = row_hashes(0, n_logits)[:, None] >> np.arange(MAX_STATISTICS, dtype=np.uint32) & 1
        # In whole steps, so that the sums are exact whatever order BLAS adds them in.
        gradients = np.rint(gradients.astype(np.float64) * 2**20) @ (2.0 * bits - 1) / 2**20
    return gradients, np.ones(len(gradients), np.float32)


def residuals_of(
    gradients: Array, hessians: Array, mean_hessian: float, settings: PilotSettings
) -> Array:
    """Return `Part.residuals`, from the results of `derivatives_for_levels`."""
    unit = max(mean_hessian, 1e-12)
    weights = np.maximum(hessians / unit, settings.least_weight)[:, None]
    return np.hstack([(-gradients / (unit * weights)).clip(-1e4, 1e4), weights], dtype=np.float32)


def _fit_pilot(
    rows: TrainingSet, large: set[int], settings: BagSettings, context: Context
) -> Ensemble | None:
    """Return a model that reads none of the `large` categories, unless there is nothing else.

    The words of a level's name may have a score. That was fitted to the level's own targets, so
    the residuals from it would be noise, or would give those targets away.
    """
    tuning = rows.tuning
    sample = rows.sample(tuning.pilot.most_rows, derive_key(rows.key, "pilot"))
    sample = replace(sample, weight_unit=1.0, entities=Entities())
    kinds = [kind for kind in KINDS if not kind.reads_targets and kind is not LevelGroups]
    features = FeatureSet.learn(sample, kinds)
    reads_large = [not large.isdisjoint(columns) for columns in features.sources]
    if all(reads_large):
        return None
    pilot_settings = BagSettings(settings.parameters, tuning.plain_options).changed(
        tuning.pilot.parameters, max_unpooled_logits=settings.options.max_unpooled_logits
    )
    features = features.without(np.flatnonzero(reads_large))
    return quick_fit(sample, features, pilot_settings, context.for_samples()).ensemble()


def _derivatives(
    part: Part, pilot: Ensemble | None, link: Link, loss: Loss, n_threads: int
) -> tuple[Array, Array]:
    logits = link.start(len(part), part.offsets) if pilot is None else part.logits(pilot, n_threads)
    return derivatives_for_levels(part, loss, logits)
