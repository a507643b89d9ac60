"""How much of a large category's gain held up on rows that were not trained on.

A column of many levels offers so many splits that noise alone gains a lot on the training rows.
So it is shuffled among held-out rows. If its effects are real, the loss then rises by what its
curvature says of the change in the logits. If they are noise, it does not rise at all.
"""

from dataclasses import replace

import numpy as np

from gbtrees.features.kinds.levels import large_categories
from gbtrees.model.ensemble import Ensemble
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import row_hashes
from gbtrees.training.blending import HeldOut
from gbtrees.training.dataset import Part
from gbtrees.training.finishing.step import Finished, Fit


def discount_importances(model: Model, held_out: HeldOut | None, fit: Fit) -> Finished:
    """Give the model its `importance_discount`."""
    settings = fit.plan.tuning.finishing
    large = large_categories(model.schema, fit.rows.settings)
    if held_out is None or not large:
        return model, held_out
    gains = model.column_gains()
    tested = sorted((j for j in large if gains[j] > 0), key=lambda j: -gains[j])
    del tested[settings.most_shuffled_columns :]
    discounts = np.ones(len(model.schema.columns), np.float32)
    if tested:
        n_rows = max(
            settings.shuffled_values // len(model.link.base), settings.fewest_shuffled_rows
        )
        share = n_rows / len(held_out.rows)
        rises = np.zeros((len(tested), 2))
        for predictor, positions in held_out.predictors:
            part = held_out.rows.take(positions[: int(np.ceil(share * len(positions)))])
            rises += _rises(predictor, part.with_targets(fit.rows.loss, model.link), tested, fit)
        actual, expected = rises.T
        slopes = np.divide(actual, expected, out=np.ones(len(tested)), where=expected > 0)
        # A slope under a half means that the model would do better without the column's effects.
        held_up = (2 * slopes - 1).clip(settings.least_discount, 1)
        discounts[large] = np.median(held_up)
        discounts[tested] = held_up
    return model.with_same_splits(importance_discount=discounts), held_out


def _rises(model: Ensemble, part: Part, columns: list[int], fit: Fit) -> Array:
    """Return how far the loss rises when each column is shuffled, and how far it should."""
    logits = part.logits(model, fit.context.n_threads)
    before = part.derivatives(fit.rows.loss, logits)[0].astype(np.float64)
    rises = []
    for j in columns:
        codes = part.table.column(j)[np.argsort(row_hashes(j, len(part)))]
        shuffled = replace(part, table=part.table.with_columns({j: codes}))
        moved = shuffled.logits(model, fit.context.n_threads)
        after = part.derivatives(fit.rows.loss, moved)[0]
        change = moved - logits
        rises.append([((after + before) * change).sum(), ((after - before) * change).sum()])
    return np.array(rises)
