"""A fitted model as HTML, for notebooks.

It has no script and no background, and its text takes the page's colour, so it suits any theme.
"""

from collections import Counter
from html import escape
from itertools import islice

import numpy as np

from gbtrees.data.display import number_text, shortened
from gbtrees.explain.choices import choices_of
from gbtrees.explain.explained_model import ExplainedModel
from gbtrees.explain.inspection import importances
from gbtrees.explain.markup import BLUE, NO_TEX, Chart
from gbtrees.explain.summary import Course, course_of, findings_of
from gbtrees.explain.ticks import number_ticks

_TOP_COLUMNS = 8
_MOST_FINDINGS = 8
_MOST_POINTS = 300
_COLORS = {"train": BLUE, "validation": "#e07b27"}

_STYLE = """<style>
.gbtrees{font:13px/1.45 system-ui,sans-serif;max-width:760px;padding:12px 16px;text-align:left;
 border:1px solid #8886;border-radius:8px;box-sizing:border-box;overflow-wrap:anywhere}
.gbtrees .gb-name{font-size:15px;font-weight:600}
.gbtrees .gb-head{font-weight:600;margin:10px 0 4px}
.gbtrees .gb-note{opacity:.75}
.gbtrees .gb-panels{display:flex;flex-wrap:wrap;gap:0 28px}
.gbtrees .gb-panels>div{flex:1 1 300px;min-width:0}
.gbtrees .gb-bars{display:grid;grid-template-columns:fit-content(55%) 1fr auto;gap:2px 8px;
 align-items:center}
.gbtrees .gb-bar{height:10px;border-radius:2px;background:#3987e5}
.gbtrees .gb-warning{margin-top:4px;padding:3px 10px;border-left:3px solid #e0a100;
 background:#e0a10020}
.gbtrees .gb-pairs{columns:220px;column-gap:28px}
.gbtrees .gb-pairs>div{display:flex;justify-content:space-between;gap:10px;break-inside:avoid}
.gbtrees .gb-pairs .gb-note{flex:none}
.gbtrees summary{cursor:pointer;display:list-item}
</style>"""


def model_html(explained: ExplainedModel) -> str:
    panels = f"<div>{_curve_panel(explained)}</div><div>{_importance_panel(explained)}</div>"
    return (
        f'{_STYLE}<div class="gbtrees {NO_TEX}"><div class="gb-name">{escape(explained.name)}</div>'
        f'<div class="gb-note">{escape(_summary(explained))}</div>'
        f'<div class="gb-panels">{panels}</div>{_warnings(explained)}{_choices(explained)}'
        f"{_parameters(explained)}</div>"
    )


def _count(n: int, noun: str) -> str:
    return f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s"


def _summary(explained: ExplainedModel) -> str:
    kinds = Counter(
        column.kind if column.is_id else column.role for column in explained.schema.columns
    )
    columns = _count(kinds.total(), "column")
    if len(kinds) > 1:
        columns += f" ({', '.join(f'{n:,} {kind}' for kind, n in kinds.most_common())})"
    trees = _count(len(explained.model.rounds), "tree")
    n_bags = explained.model.record.parameters.n_members
    if n_bags > 1:
        trees += f" in {n_bags} members"
    return " · ".join([explained.task.title, f"loss {explained.task.loss}", columns, trees])


def _curve_panel(explained: ExplainedModel) -> str:
    if not explained.model.history:
        return '<div class="gb-head">Learning curve</div>None, as the model was imported.'
    course = course_of(explained)
    metric = escape(explained.task.loss_class.metric_name)
    keys = [
        f'<span style="color:{_COLORS[name]}">&#9632;</span> {name} '
        + number_text(losses[: course.kept.max()][-1], 4)
        for name, losses in course.losses.items()
    ]
    panel = f'<div class="gb-head">Learning curve: {metric}</div>{_curve(course)}'
    panel += f"<div>{' &nbsp; '.join(keys)}</div>"
    if course.stopped:
        panel += f'<div class="gb-note">{course.stop_text.capitalize()}</div>'
    return panel


def _curve(course: Course) -> str:
    all_losses = np.concatenate(list(course.losses.values()))
    if not np.isfinite(all_losses).any():
        return ""
    n_rounds = max(map(len, course.losses.values()))
    known = all_losses[np.isfinite(all_losses)]
    ticks = number_ticks(1, n_rounds, least_step=1)
    chart = Chart(np.array([1, n_rounds]), known, x_ticks=ticks, x_name="round")
    if course.stopped:
        for last_round in np.unique(course.kept.clip(max=n_rounds)):
            chart.add_dashes(np.full(2, last_round), np.array([known.min(), known.max()]))
    for name, losses in course.losses.items():
        shown = np.unique(np.linspace(0, len(losses) - 1, _MOST_POINTS).astype(int))
        shown = shown[np.isfinite(losses[shown])]
        chart.add_line(shown + 1, losses[shown], _COLORS[name])
    return chart.svg("Loss by round")


def _name(name: str) -> str:
    return f'<span title="{escape(name)}">{escape(shortened(name, 28))}</span>'


def _importance_panel(explained: ExplainedModel) -> str:
    shares = importances(explained, "gain").iloc[:_TOP_COLUMNS]
    rows = "".join(
        f'{_name(name)}<div class="gb-bar" style="width:{share / shares.iloc[0]:.1%}"></div>'
        f'<span style="text-align:right">{share:.1%}</span>'
        for name, share in shares[shares > 0].items()
    )
    body = f'<div class="gb-bars">{rows}</div>' if rows else "No tree has a split."
    return f'<div class="gb-head">Top columns: share of the gain</div>{body}'


def _warnings(explained: ExplainedModel) -> str:
    findings = findings_of(explained.model, explained.parameters["max_bins"])
    # Ids first: they can leak the target, whereas a constant column only costs time.
    ranked = sorted(findings.items(), key=lambda finding: " id" not in finding[1])
    lines = [f"<b>{_name(name)}</b> {text}." for name, text in islice(ranked, _MOST_FINDINGS)]
    if len(findings) > len(lines):
        lines.append(f"And {_count(len(findings) - len(lines), 'more column')} like these.")
    boxes = "".join(f'<div class="gb-warning">{line}</div>' for line in lines)
    return boxes and f'<div class="gb-head">Warnings about the data</div>{boxes}'


def _choices(explained: ExplainedModel) -> str:
    lines = "".join(f"<div>{escape(choice)}</div>" for choice in choices_of(explained.model))
    head = '<summary class="gb-head">Automatic choices</summary>'
    return lines and f"<details open>{head}{lines}</details>"


def _parameters(explained: ExplainedModel) -> str:
    pairs = "".join(
        f'<div><span class="gb-note">{escape(name)}</span><span>'
        f"{escape(f'{value:.4g}' if isinstance(value, float) else shortened(str(value), 80))}"
        "</span></div>"
        for name, value in explained.parameters.items()
    )
    head = '<summary class="gb-head">Resolved parameters</summary>'
    return f'<details open>{head}<div class="gb-pairs">{pairs}</div></details>'
