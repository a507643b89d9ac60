"""Tables and small SVG charts. Every text passes through `escape` here, so it stays text."""

from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import Any

import numpy as np

from gbtrees.data.display import number_text, shortened
from gbtrees.ops.arrays import Array

BLUE = "#3987e5"
NO_TEX = "tex2jax_ignore mathjax_ignore"  # Jupyter would typeset names with dollar signs

# The edges of a chart's plotting area, in pixels.
_LEFT = 56
_RIGHT = 292
_TOP = 8
_BOTTOM = 138
_ROW = 17  # the height of one level in a chart of levels
_MOST_DOTS = 12


def section(title: str, note: str, body: str = "") -> str:
    return f'<section><h2>{escape(title)}</h2><p class="gb-note">{escape(note)}</p>{body}</section>'


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A cell is shown as its text. A float in it is a share, and is shown as a bar."""
    head = "".join(f"<th>{escape(name)}</th>" for name in header)
    body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in rows)
    parts = f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody>"
    return f'<div class="gb-scroll"><table>{parts}</table></div>'


def _cell(value: Any) -> str:
    if isinstance(value, float):
        bar = f'<span class="gb-share" style="width:{90 * value:.0f}px"></span>'
        return f"<td>{bar} {value:.1%}</td>"
    return f"<td>{escape(shortened(str(value), 120))}</td>"


def figures(charts: Iterable[tuple[str, str]]) -> str:
    """Lay out charts, each given with its caption."""
    parts = (
        f"<figure><figcaption>{escape(shortened(name, 44))}</figcaption>{svg}</figure>"
        for name, svg in charts
    )
    return f'<div class="gb-figures">{"".join(parts)}</div>'


class Chart:
    """Lines on two axes that span `xs` and `ys`. `ends` label the ends of the first."""

    def __init__(self, xs: Array, ys: Array, ends: Sequence[str], digits: int = 3) -> None:
        self.x = _scale(xs, _LEFT, _RIGHT)
        self.y = _scale(ys, _BOTTOM, _TOP)
        self.parts = [
            f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#888"/>',
            _text(_LEFT - 5, _TOP + 6, "end", number_text(ys.max(), digits)),
            _text(_LEFT - 5, _BOTTOM, "end", number_text(ys.min(), digits)),
            _text(_LEFT, _BOTTOM + 14, "start", ends[0]),
            _text(_RIGHT, _BOTTOM + 14, "end", ends[-1]),
        ]

    def add_line(self, xs: Array, ys: Array, color: str = BLUE) -> None:
        points = [(self.x(x), self.y(y)) for x, y in zip(xs, ys, strict=True)]
        path = " ".join(map(",".join, points))
        self.parts.append(
            f'<polyline points="{path}" fill="none" stroke="{color}" stroke-width="2"/>'
        )
        if len(points) <= _MOST_DOTS:
            self.parts += [_dot(x, y, color) for x, y in points]

    def add_dashes(self, x_at_bottom: float, x_at_top: float) -> None:
        path = f"M{self.x(x_at_bottom)} {_BOTTOM}L{self.x(x_at_top)} {_TOP}"
        self.parts.append(f'<path d="{path}" stroke="#888" stroke-dasharray="3"/>')

    def svg(self, description: str) -> str:
        return _svg(self.parts, _BOTTOM + 20, description)


def line_chart(xs: Array, ys: Array, ends: Sequence[str]) -> str:
    chart = Chart(xs, ys, ends)
    chart.add_line(xs, ys)
    return chart.svg("Prediction by value")


def calibration_chart(xs: Array, ys: Array, errors: Array) -> str:
    """Draw `ys` over `xs` on equal axes, with error bars and the line of equality."""
    span = np.r_[xs, ys - errors, ys + errors]
    chart = Chart(span, span, [number_text(span.min()), number_text(span.max())])
    chart.add_dashes(span.min(), span.max())
    chart.add_line(xs, ys)
    for x, y, error in zip(xs, ys, errors, strict=True):
        bar = f"M{chart.x(x)} {chart.y(y - error)}V{chart.y(y + error)}"
        chart.parts.append(f'<path d="{bar}" stroke="{BLUE}"/>')
    return chart.svg("Observed mean by prediction")


def level_chart(names: Sequence[str], values: Array) -> str:
    left = 2 * _LEFT
    bottom = _TOP + _ROW * len(names)
    across = _scale(values, left, _RIGHT)
    parts = [
        _text(left, bottom + 8, "start", number_text(values.min())),
        _text(_RIGHT, bottom + 8, "end", number_text(values.max())),
    ]
    for i, (name, value) in enumerate(zip(names, values, strict=True)):
        y = _TOP + _ROW * i + 4
        parts.append(f'<path d="M{left} {y}H{_RIGHT}" stroke="#8884"/>')
        parts += [_dot(across(value), y, BLUE), _text(left - 8, y + 4, "end", name)]
    return _svg(parts, bottom + 14, "Prediction by level")


def _scale(values: Array, start: float, end: float) -> Callable[[float], str]:
    """Return the pixel of a value. It works on halves, whose differences cannot overflow."""
    low = values.min() / 2
    span = values.max() / 2 - low
    return lambda value: (
        f"{start + (end - start) * ((value / 2 - low) / span if span else 0.5):.1f}"
    )


def _dot(x: Any, y: Any, color: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="3" fill="{color}"/>'


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(shortened(text, 16))}</text>'


def _svg(parts: list[str], height: int, description: str) -> str:
    width = _RIGHT + 6
    return (
        f'<svg viewBox="0 0 {width} {height}" width="{width}" style="max-width:100%" role="img" '
        f'aria-label="{description}" fill="currentColor" font-size="11">{"".join(parts)}</svg>'
    )
