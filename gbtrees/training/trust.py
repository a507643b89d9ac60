"""How much of a large category's gain held up on rows that were not trained on.

A column of many levels offers so many splits that noise alone gains a lot on the training rows.
So it is shuffled among held-out rows. If its effects are real, the loss then rises by what its
curvature says of the change in the logits. If they are noise, it does not rise at all.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gbtrees.model.model import Model
from gbtrees.ops.randomness import row_hashes
from gbtrees.tasks.losses.base import Loss
from gbtrees.training.dataset import Dataset
from gbtrees.training.featurizer import large_categories
from gbtrees.training.held_out import HeldOut

_MOST_VALUES = 8_000  # rows times logits
_FEWEST_ROWS = 1_000  # that are kept in any case
_MOST_COLUMNS = 32  # the others get the middle trust of these
_LEAST_TRUST = 0.05  # so that weak columns keep their order


def with_trust(model: Model, held_out: HeldOut, loss: Loss, n_threads: int) -> Model:
    """Return `model` with `Model.trust`. `loss` is linked."""
    schema = model.features.schema
    if not (large := large_categories(schema)):
        return model
    gains = model.column_gains()
    tested = sorted((j for j in large if gains[j] > 0), key=lambda j: -gains[j])[:_MOST_COLUMNS]
    share = max(_MOST_VALUES // len(model.link.base), _FEWEST_ROWS) / len(held_out.data)
    sums = np.zeros((len(tested), 2))
    for own, rows in held_out.predictors if tested else ():
        some = held_out.data.take(rows[: int(np.ceil(share * len(rows)))])
        sums += [*_rises(own, some.with_targets(loss, own.link), loss, tested, n_threads)]
    slopes = np.divide(sums[:, 0], sums[:, 1], out=np.ones(len(tested)), where=sums[:, 1] > 0)
    # A slope under a half means that the model would do better without the column's effects.
    found, trust = (2 * slopes - 1).clip(_LEAST_TRUST, 1), np.ones(len(schema.columns), np.float32)
    trust[large] = np.median(found) if tested else 1
    trust[tested] = found
    return model.annotated(trust=trust)


def _rises(
    model: Model, data: Dataset, loss: Loss, columns: list[int], n_threads: int
) -> Iterator[tuple[float, float]]:
    """Yield how far the loss rises when each column is shuffled, and how far it should."""
    logits = data.logits(model, n_threads)
    before = data.derivatives(loss, logits)[0].astype(np.float64)
    for j in columns:
        codes = data.table.column(j)[np.argsort(row_hashes(j, len(data)))]
        moved = replace(data, table=data.table.with_columns({j: codes})).logits(model, n_threads)
        after, change = data.derivatives(loss, moved)[0], moved - logits
        yield ((after + before) * change).sum(), ((after - before) * change).sum()
