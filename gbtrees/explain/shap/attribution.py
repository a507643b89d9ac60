"""From the user's ``X`` to its SHAP values, laid out as it is.

Values in probabilities are those of the logits, rescaled so that they still add up.
"""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special

from gbtrees.data.accepts import check, one_of
from gbtrees.data.cells import level_text
from gbtrees.data.inputs.arguments import require_same_order
from gbtrees.data.inputs.containers import open_container
from gbtrees.data.inputs.matching import match_columns
from gbtrees.data.schema import UNSEEN
from gbtrees.data.table import Table
from gbtrees.explain.explained_model import ExplainedModel
from gbtrees.explain.shap.prepared import explainer_of
from gbtrees.explain.shap.values import ABSENT, KeptRows, ShapValues
from gbtrees.ops.arrays import Array
from gbtrees.tasks.outputs import PROBABILITY

Pick = Callable[[int], Any]  # from the number of rows to the positions of some, ascending


class _Layout(NamedTuple):
    """How the columns of the user's X stand to the model's."""

    names: list[str]  # of X's columns, which may be more than the model's and in another order
    places: Array  # where each of the model's columns is among them, or `ABSENT`
    cells: Callable[[int], Callable[[int], Any]]  # column of the model -> row -> what X holds


def shap_values(
    explained: ExplainedModel,
    X: Any,
    offset: Any,
    with_interactions: bool = False,
    pick: Pick = np.arange,
    background: Any = None,
    output: str = "raw",
) -> ShapValues:
    """Return the SHAP values of the rows of `X` that `pick` takes."""
    task = explained.task
    require_same_order(X=X, offset=offset)
    is_scaled = check("output", output, one_of("raw", PROBABILITY)) == PROBABILITY
    if is_scaled and not explained.task.output.is_probability:
        raise ValueError(
            f'output="probability" needs a model that predicts one, not loss={task.loss!r}.'
        )
    table = explained.read(X)
    layout = layout_of(explained, X)
    rows = np.asarray(pick(table.n_rows))
    offsets = explained.model.read_offsets(offset, X, table, explained.reader)
    table = table if len(rows) == table.n_rows else table.take(rows)
    explainer = explainer_of(explained.model)
    n_outputs = len(explained.outputs)
    base = np.zeros((len(rows), n_outputs)) + (0 if offsets is None else offsets[rows])
    width = len(layout.names)
    column_axes = (width, width) if with_interactions else (width,)
    values = np.zeros((len(rows), *column_axes, n_outputs))
    explain = explainer.interactions if with_interactions else explainer.values
    if background is not None:
        base = _explain_against(
            explained, table, background, base, layout.places, values, is_scaled
        )
    else:
        explain(table, layout.places, values, explained.count_threads)
        base += explainer.base_values
        if is_scaled:
            is_softmax = explained.task.output.picks_one_class
            values = rescaled(values, base, is_softmax)
            base = probabilities(base, is_softmax)
    if explained.task.output.sorts_logits:
        _uncross(values, base)
    kept = _keep_rows(table, layout, rows, X.index[rows] if isinstance(X, pd.DataFrame) else None)
    if not explained.task.has_output_axis:  # as in `predict`
        return ShapValues(values[..., 0], base[:, 0], layout.names, None, kept, output)
    return ShapValues(values, base, layout.names, list(explained.outputs), kept, output)


def _explain_against(
    explained: ExplainedModel,
    table: Table,
    background: Any,
    offsets: Array,
    places: Array,
    values: Array,
    is_scaled: bool,
) -> Array:
    """Write the `values`, and return the base values. A row keeps its offset in every contrast."""
    try:
        references = explained.read(background)
        model = explained.model
    except ValueError as error:
        raise ValueError(f"In background: {error}") from error
    raw = model.raw(references, None, explained.count_threads())
    is_softmax = explained.task.output.picks_one_class

    def convert(contrast: Array, rows: slice, i: int) -> Array:
        return rescaled(contrast, raw[i] + offsets[rows], is_softmax) if is_scaled else contrast

    explainer_of(model).against(table, references, places, values, explained.count_threads, convert)
    if not is_scaled:
        return np.asarray(offsets + raw.mean(axis=0))
    return np.asarray(sum(probabilities(row + offsets, is_softmax) for row in raw) / len(raw))


def _uncross(values: Array, base: Array) -> None:
    """`predict` sorts a row's quantiles if they cross, so their values change places with them."""
    totals = base + values.reshape(len(base), -1, base.shape[1]).sum(axis=1)
    for row in np.flatnonzero((np.diff(totals) < 0).any(axis=1)):
        order = np.argsort(totals[row], kind="stable")
        values[row] = values[row][..., order]
        base[row] = base[row, order]


def layout_of(explained: ExplainedModel, X: Any) -> _Layout:
    """Return where the model's columns are in `X`."""
    schema = explained.schema
    rows = [X] if isinstance(X, Mapping) and not sparse.issparse(X) else X
    if schema.named and isinstance(rows, list | tuple) and isinstance(rows[0], Mapping):
        needed = (name for name in schema.names if name not in schema.id_names)
        labels: Sequence[Any] | None = list(dict.fromkeys([*rows[0], *needed]))
        width = len(labels or ())
        container = None
    else:
        container = open_container(X.to_dict() if isinstance(X, pd.Series) else X, schema.names)
        labels = container.labels
        width = container.shape[1]
    is_named = schema.named and any(isinstance(label, str) for label in labels or ())
    names = [str(label) for label in labels or range(width)]
    places = np.arange(width)
    if explained.group_position is not None and not is_named and width > len(schema.columns):
        names[explained.group_position] = "group"
        places = np.delete(places, explained.group_position)
    kept = None if labels is None else [labels[j] for j in places.tolist()]
    positions = match_columns(kept, len(places), schema, explained.name)
    places = np.array([ABSENT if j is None else places[j] for j in positions])
    for place, name in zip(places, schema.names, strict=True):
        if place != ABSENT:
            names[place] = name

    def cells(j: int) -> Callable[[int], Any]:
        if container is None:
            return lambda row: rows[row][schema.names[j]]
        return container.vector(places[j]).value

    return _Layout(names, places, cells)


def _keep_rows(table: Table, layout: _Layout, rows: Array, index: Any) -> KeptRows:
    """`table` holds the `rows` of X."""
    block = table.block(slice(None))
    unseen = {}
    for j, column in enumerate(table.schema.columns):
        if column.kind == "category" and (is_new := block[j] == UNSEEN).any():
            unseen[j] = np.full(len(rows), None)
            to_text = reprlib.repr if column.vector_length else level_text
            unseen[j][is_new] = list(map(to_text, map(layout.cells(j), rows[is_new])))
    return KeptRows(table.schema.without_texts(), layout.places, block, unseen, index)


def probabilities(raw: Array, is_softmax: bool) -> Array:
    return np.asarray(special.softmax(raw, axis=-1) if is_softmax else special.expit(raw))


def rescaled(values: Array, start: Array, is_softmax: bool) -> Array:
    """Return ``values[row, column, logit]``, which lead on from ``start[row, logit]``.

    Each is multiplied by the mean slope of the link along the way. With several classes, a column
    moves a class by how much more it adds to that logit than to the weighted mean of them all.
    """
    if not is_softmax:  # as two classes, of which the first has the logit 0
        by_logit = values.swapaxes(1, 2)
        by_class = np.stack([0 * by_logit, by_logit], axis=-1)
        class_starts = np.stack([0 * start, start], axis=-1)
        return _rescale_by_softmax(by_class, class_starts)[..., 1].swapaxes(1, 2)
    return _rescale_by_softmax(values, start)


def _rescale_by_softmax(values: Array, start: Array) -> Array:
    before, after = (special.log_softmax(x, axis=-1) for x in (start, start + values.sum(axis=-2)))
    # The change of each probability, over that of its logarithm.
    slopes = (np.exp(np.maximum(before, after)) * special.exprel(-abs(after - before)))[
        ..., None, :
    ]
    means = (slopes * values).sum(axis=-1, keepdims=True) / slopes.sum(axis=-1, keepdims=True)
    return np.asarray(slopes * (values - means))
