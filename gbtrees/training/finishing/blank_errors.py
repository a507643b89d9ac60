"""Measuring what a blank costs, in the columns where the held-out rows cannot show it."""

import numpy as np

from gbtrees.data.schema import MISSING
from gbtrees.data.table import Table
from gbtrees.data.vectors import Converted
from gbtrees.model.calibration.blank_errors import MOST_VARIANCE, BlankErrors
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.training.dataset import Part, sample_of
from gbtrees.training.finishing.step import Fit

_LARGE = 0.9  # the quantile at which moves and errors are compared, as an interval's ends would be


def measure_blanks(model: Model, part: Part, errors: Array, scales: Array, fit: Fit) -> BlankErrors:
    """Blank each of the strongest complete columns in some rows, and see how far predictions move.

    `errors` are those of the held-out `part`, and `scales` their likely sizes: ``[row, output]``.
    """
    settings = fit.plan.tuning.calibration
    table = part.table
    columns = _complete_columns(model, table, settings.least_blanked_share)
    del columns[settings.most_blanked_columns :]
    if not columns:
        return BlankErrors.none(errors.shape[1])
    rows = np.arange(table.n_rows)[sample_of(table.n_rows, settings.blanked_rows, fit.rows.key)]

    # The rows as they are, and then once for each column: one call predicts them all.
    copies = part.take(np.tile(rows, 1 + len(columns)))
    copy_ids = np.arange(len(copies)) // len(rows)
    changed: dict[int, Converted] = {}
    for copy_id, j in enumerate(columns, start=1):
        blank = MISSING if table.schema.columns[j].kind == "category" else np.nan
        changed[j] = np.where(copy_ids == copy_id, blank, copies.table.column(j))
    raw = model.raw(copies.table.with_columns(changed), copies.offsets, fit.context.n_threads)

    with np.errstate(all="ignore"):
        centres = model.task.output.centres(raw).reshape(1 + len(columns), len(rows), -1)
        moves = np.quantile(abs(centres[1:] - centres[0]) / scales[rows], _LARGE, axis=1)
        usual = np.nanquantile(abs(errors) / scales, _LARGE, axis=0)
        variances = np.nan_to_num((moves / usual) ** 2).clip(max=MOST_VARIANCE)
    return BlankErrors(np.array(columns, np.int32), variances)


def _complete_columns(model: Model, table: Table, least_share: float) -> list[int]:
    """Return the columns of single values that have no blank, by falling gain."""
    if table.is_sparse:  # which other values in some columns would make dense
        return []
    gains = model.column_gains()
    ranked = np.argsort(-gains, kind="stable")[: np.sum(gains > least_share * gains.sum())]
    columns = table.schema.columns
    return [
        j
        for j in ranked.tolist()
        if not (columns[j].text or columns[j].vector_length or table.is_blank(j).any())
    ]
