"""A fitted model as HTML, for notebooks.

It has no script and no background, and its text takes the page's colour, so it suits any theme.
"""

from collections import Counter
from html import escape
from itertools import islice

import numpy as np

from gbtrees.data.units import number_text, shortened
from gbtrees.explain.importances import importances
from gbtrees.explain.subject import Subject
from gbtrees.explain.summary import Course, course_of, findings_of, forecast_sentence

_TOP_COLUMNS = 8
_MOST_FINDINGS = 8
_MOST_POINTS = 300
_COLORS = {"train": "#3987e5", "validation": "#e07b27"}
_LEFT, _TOP, _WIDTH, _HEIGHT = 58, 8, 272, 130
_NO_TEX = "tex2jax_ignore mathjax_ignore"  # Jupyter would typeset names with dollar signs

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


def model_html(subject: Subject) -> str:
    panels = f"<div>{_curve_panel(subject)}</div><div>{_importance_panel(subject)}</div>"
    return (
        f'{_STYLE}<div class="gbtrees {_NO_TEX}"><div class="gb-name">{escape(subject.name)}</div>'
        f'<div class="gb-note">{escape(_summary(subject))}</div>'
        f'<div class="gb-note">{escape(forecast_sentence(subject.model))}</div>'
        f'<div class="gb-panels">{panels}</div>{_warnings(subject)}{_parameters(subject)}</div>'
    )


def _count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"


def _summary(subject: Subject) -> str:
    kinds = Counter("text" if column.text else column.kind for column in subject.schema.columns)
    columns = _count(kinds.total(), "column")
    if len(kinds) > 1:
        columns += f" ({', '.join(f'{n:,} {kind}' for kind, n in kinds.most_common())})"
    trees = _count(len(subject.model.rounds), "tree")
    n_bags = subject.model.record.parameters.n_members
    trees += f" in {n_bags} members" * (n_bags > 1)
    return " · ".join([subject.task.title, f"loss {subject.task.loss}", columns, trees])


def _curve_panel(subject: Subject) -> str:
    if not subject.model.history:
        return '<div class="gb-head">Learning curve</div>None, as the model was imported.'
    course = course_of(subject)
    head = f'<div class="gb-head">Learning curve: {escape(subject.task.metric)}</div>'
    keys = [
        f'<span style="color:{_COLORS[name]}">&#9632;</span> {name} '
        + number_text(losses[: course.kept.max()][-1], 4)
        for name, losses in course.losses.items()
    ]
    stop = f'<div class="gb-note">{course.stop_text.capitalize()}</div>' * course.stopped
    return f"{head}{_curve(course)}<div>{' &nbsp; '.join(keys)}</div>{stop}"


def _curve(course: Course) -> str:
    known = np.concatenate(
        [[], *(losses[np.isfinite(losses)] for losses in course.losses.values())]
    )
    if not len(known):
        return ""
    low, high, n_rounds = known.min(), known.max(), max(map(len, course.losses.values()))
    bottom, right = _TOP + _HEIGHT, _LEFT + _WIDTH

    def x(round_: float) -> str:
        return f"{_LEFT + _WIDTH * (min(round_, n_rounds) - 1) / max(n_rounds - 1, 1):.1f}"

    parts = [f'<path d="M{_LEFT} {_TOP}V{bottom}H{right}" fill="none" stroke="#888"/>']
    for kept in np.unique(course.kept) if course.stopped else ():
        parts.append(f'<path d="M{x(kept)} {_TOP}V{bottom}" stroke="#888" stroke-dasharray="3"/>')
    for name, losses in course.losses.items():
        rounds = np.unique(np.linspace(0, len(losses) - 1, _MOST_POINTS).astype(int))
        heights = bottom - _HEIGHT * (losses - low) / (high - low or 1)
        points = [f"{x(r + 1)},{heights[r]:.1f}" for r in rounds if np.isfinite(losses[r])]
        parts.append(
            f'<polyline points="{" ".join(points[:1] + points)}" fill="none" stroke-width="2" '
            f'stroke="{_COLORS[name]}" stroke-linecap="round" stroke-linejoin="round"/>'
        )
    for left, top, anchor, text in (
        (_LEFT - 5, _TOP + 6, "end", f"{high:.4g}"),
        (_LEFT - 5, bottom, "end", f"{low:.4g}"),
        (_LEFT, bottom + 14, "start", "1"),
        (right, bottom + 14, "end", f"round {n_rounds:,}"),
    ):
        parts.append(f'<text x="{left}" y="{top}" text-anchor="{anchor}">{text}</text>')
    return (
        f'<svg viewBox="0 0 {right + 4} {bottom + 20}" width="{right + 4}" style="max-width:100%" '
        f'role="img" aria-label="Loss by round" fill="currentColor" font-size="11">'
        f"{''.join(parts)}</svg>"
    )


def _name(name: str) -> str:
    return f'<span title="{escape(name)}">{escape(shortened(name, 28))}</span>'


def _importance_panel(subject: Subject) -> str:
    shares = importances(subject, "gain").iloc[:_TOP_COLUMNS]
    rows = "".join(
        f'{_name(name)}<div class="gb-bar" style="width:{share / shares.iloc[0]:.1%}"></div>'
        f'<span style="text-align:right">{share:.1%}</span>'
        for name, share in shares[shares > 0].items()
    )
    body = f'<div class="gb-bars">{rows}</div>' if rows else "No tree has a split."
    return f'<div class="gb-head">Top columns: share of the gain</div>{body}'


def _warnings(subject: Subject) -> str:
    findings = findings_of(subject.model, subject.parameters["max_bins"])
    # Ids first: they can leak the target, whereas a constant column only costs time.
    ranked = sorted(findings.items(), key=lambda finding: " id" not in finding[1])
    lines = [f"<b>{_name(name)}</b> {text}." for name, text in islice(ranked, _MOST_FINDINGS)]
    if len(findings) > len(lines):
        lines.append(f"And {_count(len(findings) - len(lines), 'more column')} like these.")
    boxes = "".join(f'<div class="gb-warning">{line}</div>' for line in lines)
    return boxes and f'<div class="gb-head">Warnings about the data</div>{boxes}'


def _parameters(subject: Subject) -> str:
    pairs = "".join(
        f'<div><span class="gb-note">{escape(name)}</span><span>'
        f"{escape(f'{value:.4g}' if isinstance(value, float) else shortened(str(value), 80))}"
        "</span></div>"
        for name, value in subject.parameters.items()
    )
    head = '<summary class="gb-head">Resolved parameters</summary>'
    return f'<details open>{head}<div class="gb-pairs">{pairs}</div></details>'
