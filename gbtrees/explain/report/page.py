"""The report's sections, and the page that holds them. It has no script and loads nothing."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.data.inputs.row_order import require_same_order
from gbtrees.data.inputs.targets import read_groups, read_weights
from gbtrees.data.schema import MISSING, UNSEEN, Column
from gbtrees.data.table import Table
from gbtrees.data.units import decode, number_text, value_text
from gbtrees.explain.curves import bin_means, grid_of, predict_over, sample_rows
from gbtrees.explain.drift import drift_of
from gbtrees.explain.report import markup, scores
from gbtrees.explain.report.scores import ScoredRows
from gbtrees.explain.shap.explainer import explainer_of
from gbtrees.explain.subject import Subject
from gbtrees.explain.summary import findings_of
from gbtrees.explain.view import model_html
from gbtrees.model.file.atomic_write import write_atomically
from gbtrees.ops.arrays import Array
from gbtrees.tasks.task import PROBABILITY

_MOST_ROWS, _SHAP_ROWS, _EFFECT_ROWS = 50_000, 300, 200
_MOST_COLUMNS, _MOST_SEGMENTED, _MOST_LISTED, _MOST_CHARTS = 200, 50, 12, 6
_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first", ",": "decimal comma"}

_STYLE = """<style>
.gbtrees-report{font:14px/1.5 system-ui,sans-serif;max-width:960px;margin:auto;text-align:left}
.gbtrees-report .gbtrees{max-width:none}
.gbtrees-report h2{font-size:17px;margin:28px 0 0}
.gbtrees-report .gb-note{opacity:.75;margin:2px 0 8px}
.gbtrees-report .gb-scroll{overflow:auto;max-height:520px}
.gbtrees-report table{border-collapse:collapse;font-size:13px}
.gbtrees-report th,.gbtrees-report td{padding:3px 18px 3px 0;text-align:left;
 border-bottom:1px solid #8884}
.gbtrees-report .gb-share{display:inline-block;height:9px;border-radius:2px;background:#3987e5}
.gbtrees-report .gb-figures{display:flex;flex-wrap:wrap;gap:14px 18px}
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
    subject: Subject, X: Any, y: Any, sample_weight: Any, groups: Any, offset: Any
) -> Report:
    table, gains = subject.read(X), subject.model.column_gains()
    ranked = np.argsort(-gains, kind="stable").tolist()
    used = [j for j in ranked if gains[j] > 0]
    sample = table.take(sample_rows(table.n_rows, _MOST_ROWS)).copy()
    parts = [model_html(subject), _columns(subject, sample, ranked, table.n_rows)]
    if y is not None:
        rows = _scored_rows(subject, table, X, y, sample_weight, groups, offset)
        parts += [
            _scores(subject, rows),
            _calibration(subject, rows),
            _segments(subject, rows, used),
        ]
    parts += [
        _importances(subject, sample),
        _effects(subject, sample, used),
        _drift(subject, sample),
    ]
    return Report(
        f'{_STYLE}<div class="gbtrees-report tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
    )


def _scored_rows(
    subject: Subject, table: Table, X: Any, y: Any, sample_weight: Any, groups: Any, offset: Any
) -> ScoredRows:
    subject.check_scored(X, y, offset)
    require_same_order(X=X, sample_weight=sample_weight, groups=groups)
    n_rows = table.n_rows
    weights = read_weights(sample_weight, n_rows)
    groups = read_groups(
        subject.reader.with_groups(RowArguments(X, y, groups=groups)).groups, n_rows
    )
    weights = np.ones(n_rows) if weights is None else weights / weights.max()
    units = np.arange(n_rows) if groups is None else groups
    n_units = int(units.max()) + 1
    chosen = np.isin(units, sample_rows(n_units, max(n_units * _MOST_ROWS // n_rows, 1)))
    rows = np.flatnonzero(chosen & (weights > 0))
    predicted, observed = subject.predict(table, offset), scores.observe(subject, y, n_rows)
    return ScoredRows(
        table.take(rows).copy(),
        predicted[rows],
        observed[rows],
        weights[rows],
        None if groups is None else groups[rows],
    )


def _columns(subject: Subject, table: Table, ranked: list[int], n_rows: int) -> str:
    findings, rows = findings_of(subject.model, subject.parameters["max_bins"]), []
    for j in sorted(ranked[:_MOST_COLUMNS]):
        column, values = subject.schema.columns[j], table.column(j)
        is_blank = values == MISSING if column.kind == "category" else np.isnan(values)
        blanks = "" if column.is_id else f"{is_blank.mean():.1%}"
        rows.append(
            (
                column.name,
                _reading(column),
                _values(column, values),
                blanks,
                findings.get(column.name, ""),
            )
        )
    note = f"The values are those of the {n_rows:,} rows that this report was given."
    note += f" These are the {len(rows)} most important of {len(ranked):,} columns." * (
        len(rows) < len(ranked)
    )
    return markup.section(
        "How each column was read",
        note,
        markup.table(["Column", "Read as", "Values", "Blank", "Note"], rows),
    )


def _reading(column: Column) -> str:
    kind = "ordered category" if column.order else column.role
    details = [_ORDERS.get(column.convention), column.unit and f"in {column.unit}", column.zone]
    return ", ".join(filter(None, [kind, *details]))


def _values(column: Column, values: Array) -> str:
    if column.is_id or column.text:
        return ""
    if column.kind == "category":
        unseen = np.mean(values == UNSEEN)
        return f"{len(column.levels):,} levels" + f"; {unseen:.1%} of rows have others" * bool(
            unseen
        )
    known = values[~np.isnan(values)]
    ends = np.unique([known.min(), known.max()]) if len(known) else known
    return " to ".join(map(value_text, decode(column, ends)))


def _scores(subject: Subject, rows: ScoredRows) -> str:
    found = [
        (
            one.name,
            number_text(one.value, 4),
            f"{number_text(one.low, 4)} to {number_text(one.high, 4)}",
        )
        for one in scores.scores_of(subject, rows)
    ]
    note = (
        f"On {len(rows.weights):,} rows. They flatter the model if it was trained on those rows. "
        "The "
        f"interval is from {scores.N_RESAMPLES} resamples of the "
        f"{'rows' if rows.groups is None else 'groups'}."
    )
    return markup.section("Scores", note, markup.table(["Score", "Value", "95% interval"], found))


def _calibration(subject: Subject, rows: ScoredRows) -> str:
    task, predicted, observed = subject.task, rows.predicted, rows.observed
    if not task.estimates_y:
        return ""
    if task.quantiles:
        is_below = np.where(np.isnan(observed), np.nan, observed <= predicted)
        shares = (bin_means(rows.weights, own, rows.weights, 1)[1:] for own in is_below.T)
        asked = np.broadcast_to(task.quantiles, predicted.shape[1]).tolist()
        found = [
            (f"{q:g}", f"{s[0]:.3f} ± {2 * e[0]:.3f}")
            for q, (s, e) in zip(asked, shares, strict=True)
            if len(s)
        ]
        note = "The share of the targets at or below each quantile, with two standard errors."
        return markup.section("Calibration", note, markup.table(["Quantile", "Share"], found))
    charts = []
    for k in np.argsort(-np.nansum(observed, axis=0), kind="stable")[:_MOST_CHARTS].tolist():
        x, means, errors = bin_means(
            predicted[:, k], observed[:, k], rows.weights, 10, task.predicted_name == PROBABILITY
        )
        if len(x):
            charts.append(
                (
                    task.qualified(task.predicted_name, k),
                    markup.line_chart(x, means, (), 2 * errors),
                )
            )
    note = (
        "Upward, the observed mean with two standard errors. Across, the mean prediction. A "
        "calibrated model follows the dashed line."
    )
    return markup.section("Calibration", note, markup.figures(charts))


def _segments(subject: Subject, rows: ScoredRows, used: list[int]) -> str:
    if not subject.task.estimates_y:
        return ""
    columns = [j for j in range(len(subject.schema.columns)) if not subject.schema.columns[j].is_id]
    segments = scores.weakest_segments(
        subject, rows, used[:_MOST_SEGMENTED] if len(columns) > _MOST_SEGMENTED else columns
    )
    name = scores.row_losses(subject, rows)[0]
    if not segments:
        return markup.section(
            "Weakest segments",
            f"No level or range of a column has a clearly higher {name} than the rest.",
        )
    found = [
        (s.column, s.values, f"{s.n_rows:,}", f"{s.ratio:.2f} times")
        for s in segments[:_MOST_LISTED]
    ]
    note = (
        f"For each column, the level or range whose {name} is most clearly above that of all rows, "
        f"by at least {scores.CLEAR_EXCESS:g} standard errors."
    )
    return markup.section(
        "Weakest segments", note, markup.table(["Column", "Values", "Rows", "Loss"], found)
    )


def _importances(subject: Subject, table: Table) -> str:
    some = table.take(sample_rows(table.n_rows, _SHAP_ROWS))
    sizes = explainer_of(subject.model).mean_sizes(some, subject.count_threads)
    top = [j for j in np.argsort(-sizes, kind="stable")[:_MOST_LISTED].tolist() if sizes[j] > 0]
    rows = [
        (subject.schema.names[j], number_text(sizes[j]), float(sizes[j] / sizes.sum())) for j in top
    ]
    note = (
        f"How far each column moves the {subject.task.raw_name}: its mean absolute SHAP value in "
        f"{some.n_rows:,} rows."
    )
    return markup.section("Importances", note, markup.table(["Column", "Mean size", "Share"], rows))


def _effects(subject: Subject, table: Table, used: list[int]) -> str:
    charts, task = [], subject.task
    for j in [j for j in used if not subject.schema.columns[j].text][:_MOST_CHARTS]:
        column, values = subject.schema.columns[j], table.column(j)
        values = values[values >= MISSING if column.kind == "category" else np.isfinite(values)]
        if not len(values):
            continue
        grid = grid_of(column, values, 25, 8)
        means = predict_over(subject, table, [j], grid[:, None], _EFFECT_ROWS).mean(axis=1)
        k, names = int(np.ptp(means, axis=0).argmax()), list(map(value_text, decode(column, grid)))
        chart = (
            markup.level_chart(names, means[:, k])
            if column.kind == "category"
            else markup.line_chart(grid, means[:, k], names)
        )
        charts.append((column.name + f": output {task.outputs[k]}" * (means.shape[1] > 1), chart))
    name = task.predicted_name if len(task.outputs) > 1 else task.qualified(task.predicted_name, 0)
    note = (
        f"The mean {name} as one column is set to each value in turn, and the others stay as they "
        "are."
    )
    note += " Each chart is of the output that moves the most." * (len(task.outputs) > 1)
    return markup.section("Effects", note, markup.figures(charts))


def _drift(subject: Subject, table: Table) -> str:
    if subject.model.profile is None:
        return ""
    frame = drift_of(subject, table, subject.model.profile).query("drift >= 0.05")[:_MOST_LISTED]
    if frame.empty:
        return markup.section(
            "Drift", "No column is spread clearly otherwise than in the training rows."
        )
    rows = [
        (row.Index, f"{row.drift:.2f}", float(row.importance), row.largest_change)
        for row in frame.itertuples()
    ]
    note = (
        "Columns that are spread otherwise than in the training rows. A stability index above "
        "0.25 is a large shift."
    )
    return markup.section(
        "Drift",
        note,
        markup.table(["Column", "Stability index", "Importance", "Largest change"], rows),
    )
