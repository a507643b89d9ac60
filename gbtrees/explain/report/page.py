"""The page, and its sections on the columns, calibration, segments, effects and drift."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.display import decode, number_text, value_text, widened
from gbtrees.data.inputs.arguments import RowArguments, require_same_order
from gbtrees.data.schema import MISSING, UNSEEN, Column
from gbtrees.data.table import Table
from gbtrees.explain import markup
from gbtrees.explain.choices import CONVENTIONS
from gbtrees.explain.drift import drift_of
from gbtrees.explain.explained_model import ExplainedModel
from gbtrees.explain.inspection import (
    as_plotted,
    bin_means,
    coverages,
    grid_of,
    predict_over,
    quantile_coverages,
    sample_rows,
)
from gbtrees.explain.report.decisions import Costs, check_decision, decisions
from gbtrees.explain.report.scores import scores
from gbtrees.explain.shap.prepared import explainer_of
from gbtrees.explain.summary import findings_of
from gbtrees.explain.ticks import column_ticks
from gbtrees.explain.view import model_html
from gbtrees.model.file.atomic_write import write_atomically
from gbtrees.ops.arrays import Array
from gbtrees.tasks.metrics import METRICS, Comparison, compare

_MOST_ROWS = 50_000
_SHAP_ROWS = 300
_EFFECT_ROWS = 200
_MOST_COLUMNS = 200
_MOST_LISTED = 12
_MOST_CHARTS = 6
_MOST_SEGMENTED_COLUMNS = 50
_MOST_SEGMENT_LEVELS = 30
_N_SEGMENT_RANGES = 5
_FEWEST_SEGMENT_ROWS = 20
_CLEAR_EXCESS = 3.0  # standard errors

_STYLE = """<style>
.gbtrees-report{font:14px/1.5 system-ui,sans-serif;max-width:960px;margin:auto;text-align:left}
.gbtrees-report .gbtrees{max-width:none;margin-top:28px}
.gbtrees-report .gb-verdict{font-size:16px;padding:10px 14px;border-left:4px solid}
.gbtrees-report .gb-good{border-color:#2e9e5b;background:#2e9e5b20}
.gbtrees-report .gb-bad{border-color:#d6455d;background:#d6455d20}
.gbtrees-report h2{font-size:17px;margin:28px 0 0}
.gbtrees-report .gb-note{opacity:.75;margin:2px 0 8px}
.gbtrees-report .gb-scroll{overflow:auto;max-height:520px}
.gbtrees-report table{border-collapse:collapse;font-size:13px}
.gbtrees-report th,.gbtrees-report td{padding:3px 18px 3px 0;text-align:left;
 border-bottom:1px solid #8884}
.gbtrees-report .gb-share{display:inline-block;height:9px;border-radius:2px;background:#3987e5}
.gbtrees-report .gb-figures{display:flex;flex-wrap:wrap;gap:14px 18px;margin-bottom:14px}
.gbtrees-report figure{margin:0}
.gbtrees-report figcaption{font-weight:600;font-size:13px}
</style>"""
_HEAD = (
    '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width,initial-scale=1">'
    '<meta name="color-scheme" content="light dark"><title>gbtrees model report</title></head>'
)


@dataclass(frozen=True, repr=False)
class Report:
    """What an estimator's `report` returns. A notebook shows it, and `save` writes it."""

    _body: str
    threshold: float | None = None  # the probability above which the `costs` call for a flag

    @property
    def html(self) -> str:
        """The whole page."""
        return f"{_HEAD}<body>{self._body}</body></html>\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to one file, which needs nothing else to be shown.

        Parameters
        ----------
        path : str or path
            A file that is there is replaced in one step.
        """
        write_atomically(path, self.html.encode("utf-8", "replace"))

    def _repr_html_(self) -> str:
        return self._body

    def __repr__(self) -> str:
        return "<Report: show it in a notebook, or call save(path)>"


def report(
    explained: ExplainedModel, given: RowArguments, costs: Any = None, positive: Any = None
) -> Report:
    task = explained.task
    check_decision(task, given.y is not None, costs, positive)
    costs = None if costs is None else Costs.read(costs)
    table = explained.read(given.X)
    gains = explained.model.column_gains()
    ranked = np.argsort(-gains, kind="stable").tolist()
    used = [j for j in ranked if gains[j] > 0]
    sample = table.take(sample_rows(table.n_rows, _MOST_ROWS)).copy()
    parts = []
    if given.y is not None:
        scored = _score_rows(explained, table, given)
        some = scored.sample()
        parts.append(scores(some.rows, some.offsets))
        if task.classes is not None:  # on all the rows, as a rare class has few
            parts.append(decisions(scored.rows, costs, positive))
        if task.output.estimates_y:
            parts += [_calibration(explained, some), _weakest_segments(some.table, some.rows, used)]
    parts += [model_html(explained), _columns(explained, sample, ranked, table.n_rows)]
    parts += [_importances(explained, sample), _effects(explained, sample, used)]
    if explained.model.profile is not None:
        parts.append(_drift(drift_of(explained, given.X, sample, explained.model.profile)))
    body = f'{_STYLE}<div class="gbtrees-report {markup.NO_TEX}">{"".join(parts)}</div>'
    return Report(body, threshold=None if costs is None else costs.threshold)


def _columns(explained: ExplainedModel, table: Table, ranked: list[int], n_rows: int) -> str:
    findings = findings_of(explained.model, explained.parameters["max_bins"])
    lines = []
    for j in sorted(ranked[:_MOST_COLUMNS]):
        column = explained.schema.columns[j]
        values = table.column(j)
        kind = "ordered category" if column.order else column.role
        unit = column.unit and f"in {column.unit}"
        details = [CONVENTIONS.get(column.convention), unit, column.zone]
        reading = ", ".join(filter(None, [kind, *details]))
        blanks = "" if column.is_id else f"{table.is_blank(j).mean():.1%}"
        finding = findings.get(column.name, "")
        lines.append((column.name, reading, _values_text(column, values), blanks, finding))
    note = f"The values are those of the {n_rows:,} rows that this report was given."
    if len(lines) < len(ranked):
        note += f" These are the {len(lines)} most important of {len(ranked):,} columns."
    header = ["Column", "Read as", "Values", "Blank", "Note"]
    return markup.section("How each column was read", note, markup.table(header, lines))


def _values_text(column: Column, values: Array) -> str:
    if column.vector_length:
        return f"{column.vector_length:,} numbers"
    if column.is_id or column.text:
        return ""
    if column.kind == "category":
        text = f"{len(column.levels):,} levels"
        unseen = np.mean(values == UNSEEN)
        return f"{text}; {unseen:.1%} of rows have others" if unseen else text
    return _range_text(column, values[~np.isnan(values)])


def _range_text(column: Column, known: Array) -> str:
    if not len(known):
        return ""
    ends = widened(column, known.min(), known.max(), known)
    text = " to ".join(map(value_text, decode(column, np.unique(ends))))
    return text if ends == (known.min(), known.max()) else f"within {text}"


class _Scored(NamedTuple):
    """Rows that have weight, with their targets and what the model made of them."""

    table: Table
    rows: Comparison
    raw: Array
    offsets: Array | None

    def take(self, chosen: Array) -> "_Scored":
        offsets = None if self.offsets is None else self.offsets[chosen]
        return _Scored(self.table.take(chosen), self.rows.take(chosen), self.raw[chosen], offsets)

    def sample(self) -> "_Scored":
        """Return some of them, in whole groups, with a largest weight of 1."""
        groups = self.rows.groups
        units = np.arange(len(self.raw)) if groups is None else groups
        ids = np.unique(units)
        chosen_units = ids[sample_rows(len(ids), max(len(ids) * _MOST_ROWS // len(units), 1))]
        some = self.take(np.flatnonzero(np.isin(units, chosen_units)))
        rows = some.rows._replace(weights=some.rows.weights / some.rows.weights.max())
        return some._replace(table=some.table.copy(), rows=rows)


def _score_rows(explained: ExplainedModel, table: Table, given: RowArguments) -> _Scored:
    explained.check_scored(given.X, given.y, given.offset)
    require_same_order(X=given.X, sample_weight=given.sample_weight, groups=given.groups)
    task = explained.task
    offsets = task.read_offsets(given.offset, table.n_rows)
    raw = explained.model.raw(table, offsets, explained.count_threads())
    rows = compare(
        task=task,
        y=given.y,
        predictions=task.respond(raw),
        sample_weight=given.sample_weight,
        groups=explained.reader.with_groups(given).groups,
        ndcg_at=explained.parameters.get("ndcg_at"),
    )
    if task.output.parameter_names:
        rows = rows.with_distribution(task.output.distribution(raw))
    scored = _Scored(table, rows, raw, offsets)
    return scored if rows.weights.all() else scored.take(np.flatnonzero(rows.weights))


def _calibration(explained: ExplainedModel, scored: _Scored) -> str:
    rows = scored.rows
    task = rows.task
    if task.quantiles:
        results = coverages(task.quantiles, rows.y, rows.predictions, rows.weights)
        lines = [
            (f"{quantile:g}", f"{share:.3f} ± {2 * error:.3f}")
            for quantile, share, error in results
            if not np.isnan(share)
        ]
        note = "The share of the targets at or below each quantile, with two standard errors."
        return markup.section("Calibration", note, markup.table(["Quantile", "Share"], lines))
    charts = []
    for k in np.argsort(-np.nansum(rows.y, axis=0), kind="stable")[:_MOST_CHARTS].tolist():
        bins = bin_means(
            rows.predictions[:, k], rows.y[:, k], rows.weights, 10, task.output.has_classes
        )
        if len(bins.x):
            chart = markup.calibration_chart(bins.x, bins.y, 2 * bins.errors)
            charts.append((task.qualified(task.output.predicted_name, k), chart))
    note = (
        "Upward, the observed mean with two standard errors. Across, the mean prediction. A "
        "calibrated model follows the dashed line."
    )
    if explained.model.has_distribution and task.n_targets == 1:
        distribution = explained.model.distribution(scored.table, scored.raw, 1)
        levels, shares, errors = quantile_coverages(distribution, rows.y, rows.weights, 0).T
        chart = markup.calibration_chart(levels, shares, 2 * errors, "quantile")
        charts.append(("share of y below each quantile", chart))
    return markup.section("Calibration", note, markup.figures(charts))


class _Segment(NamedTuple):
    """The rows with one level, or one range, of a column."""

    column: str
    values: str
    n_rows: int
    ratio: float  # of its mean loss to that of all rows
    excess: float  # in standard errors


def _weakest_segments(table: Table, rows: Comparison, used: list[int]) -> str:
    columns = [j for j, column in enumerate(table.schema.columns) if not column.is_id]
    if len(columns) > _MOST_SEGMENTED_COLUMNS:
        columns = used[:_MOST_SEGMENTED_COLUMNS]
    by_target = rows.loss.row_losses(rows.y, rows.predictions)
    losses = np.nansum(by_target, axis=1) / (~np.isnan(by_target)).sum(axis=1).clip(1)
    segments = [_weakest_segment(table, j, losses, rows.weights) for j in columns]
    weakest = sorted(filter(None, segments), key=lambda segment: -segment.excess)
    key = rows.loss.metric_key
    name = METRICS[key].title if key in METRICS else rows.loss.metric_name
    if not weakest:
        note = f"No level or range of a column has a clearly higher {name} than the rest."
        return markup.section("Weakest segments", note)
    lines = [
        (segment.column, segment.values, f"{segment.n_rows:,}", f"{segment.ratio:.2f} times")
        for segment in weakest[:_MOST_LISTED]
    ]
    note = (
        f"For each column, the level or range whose {name} is most clearly above that of all rows, "
        f"by at least {_CLEAR_EXCESS:g} standard errors."
    )
    if rows.loss.metric_is_root:
        note += " The loss is its square."
    header = ["Column", "Values", "Rows", "Loss"]
    return markup.section("Weakest segments", note, markup.table(header, lines))


def _weakest_segment(table: Table, j: int, losses: Array, weights: Array) -> _Segment | None:
    """Return the worst of column `j`, if its loss is clearly above that of all rows."""
    mean = np.average(losses, weights=weights)
    deviation = np.sqrt(np.average((losses - mean) ** 2, weights=weights))
    segments = []
    for text, is_in in _segments_of(table.schema.columns[j], table.column(j)):
        inner = weights[is_in]
        if len(inner) >= _FEWEST_SEGMENT_ROWS and deviation > 0:
            loss = np.average(losses[is_in], weights=inner)
            excess = (loss - mean) / deviation * inner.sum() / np.sqrt(inner @ inner)
            if excess > _CLEAR_EXCESS:
                name = table.schema.names[j]
                segments.append(_Segment(name, text, len(inner), loss / mean, excess))
    return max(segments, key=lambda segment: segment.excess, default=None)


def _segments_of(column: Column, values: Array) -> Iterator[tuple[str, Array]]:
    if column.kind == "category":
        codes, counts = np.unique(values.astype(int), return_counts=True)
        for code in codes[np.argsort(-counts, kind="stable")[:_MOST_SEGMENT_LEVELS]]:
            special_text = "blank" if code == MISSING else "rare or unseen in fit"
            yield column.levels[code] if code >= 0 else special_text, values == code
        return
    is_blank = np.isnan(values)
    yield "blank", is_blank
    if not is_blank.all():
        shares = np.arange(1, _N_SEGMENT_RANGES) / _N_SEGMENT_RANGES
        edges = np.unique(np.quantile(values[~is_blank], shares, method="lower"))
        ranges = np.where(is_blank, -1, edges.searchsorted(values))
        for place in np.unique(ranges[~is_blank]):
            yield _range_text(column, values[ranges == place]), ranges == place


def _importances(explained: ExplainedModel, table: Table) -> str:
    sample = table.take(sample_rows(table.n_rows, _SHAP_ROWS))
    sizes = explainer_of(explained.model).mean_sizes(sample, explained.count_threads)
    lines = [
        (explained.schema.names[j], number_text(sizes[j]), float(sizes[j] / sizes.sum()))
        for j in np.argsort(-sizes, kind="stable")[:_MOST_LISTED]
        if sizes[j] > 0
    ]
    note = (
        f"How far each column moves the {explained.task.output.raw_name}: its mean absolute SHAP "
        f"value in {sample.n_rows:,} rows."
    )
    header = ["Column", "Mean size", "Share"]
    return markup.section("Importances", note, markup.table(header, lines))


def _effects(explained: ExplainedModel, table: Table, used: list[int]) -> str:
    task = explained.task
    has_several = task.n_predictions > 1
    charts = []
    drawn = [j for j in used if explained.schema.columns[j].role not in ("text", "vector")]
    for column, j in (as_plotted(table, j) for j in drawn[:_MOST_CHARTS]):
        values = table.column(j)
        values = values[values >= MISSING if column.kind == "category" else np.isfinite(values)]
        if not len(values):
            continue
        grid = grid_of(column, values, most_points=25, most_levels=8)
        means = predict_over(explained, table, [j], grid[:, None], _EFFECT_ROWS).mean(axis=1)
        k = int(np.ptp(means, axis=0).argmax())
        if column.kind == "category":
            names = list(map(value_text, decode(column, grid)))
            chart = markup.level_chart(names, means[:, k])
        else:
            chart = markup.line_chart(grid, means[:, k], column_ticks(column, grid[0], grid[-1]))
        caption = f"{column.name}: output {task.outputs[k]}" if has_several else column.name
        charts.append((caption, chart))
    name = task.output.predicted_name
    note = (
        f"The mean {name if has_several else task.qualified(name, 0)} as one column is set to each "
        "value in turn, and the others stay as they are."
    )
    if has_several:
        note += " Each chart is of the output that moves the most."
    return markup.section("Effects", note, markup.figures(charts))


def _drift(frame: Any) -> str:
    lines = [
        (row.Index, f"{row.drift:.2f}", float(row.importance), row.largest_change)
        for row in frame.query("drift >= 0.05")[:_MOST_LISTED].itertuples()
    ]
    if not lines:
        note = "No column is spread clearly otherwise than in the training rows."
        return markup.section("Drift", note)
    note = (
        "Columns that are spread otherwise than in the training rows. A stability index above "
        "0.25 is a large shift."
    )
    header = ["Column", "Stability index", "Importance", "Largest change"]
    return markup.section("Drift", note, markup.table(header, lines))
