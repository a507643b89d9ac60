"""Tables and small SVG charts. Every text passes through `escape` here, so it stays text."""

from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import Any

import numpy as np

from gbtrees.data.display import shortened
from gbtrees.explain.ticks import Ticks, number_ticks
from gbtrees.ops.arrays import Array

BLUE = "#3987e5"
NO_TEX = "tex2jax_ignore mathjax_ignore"  # Jupyter would typeset names with dollar signs

# The edges of a chart's plotting area, in pixels.
_LEFT = 60
_RIGHT = 276
_TOP = 8
_BOTTOM = 138
_ROW = 17  # the height of one level in a chart of levels
_MOST_DOTS = 12
_MOST_LETTERS = 28  # beneath a chart of levels
_GRID = "#8883"


def section(title: str, note: str, body: str = "") -> str:
    return f'<section><h2>{escape(title)}</h2><p class="gb-note">{escape(note)}</p>{body}</section>'


def verdict(claim: str, figures: str, is_good: bool) -> str:
    kind = "gb-good" if is_good else "gb-bad"
    return f'<p class="gb-verdict {kind}"><strong>{escape(claim)}</strong> {escape(figures)}</p>'


def side_by_side(*parts: str) -> str:
    return f'<div class="gb-figures">{"".join(parts)}</div>'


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
    return side_by_side(*parts)


class Chart:
    """Lines on two axes that span `xs` and `ys`. Their ticks are by default round numbers."""

    def __init__(
        self,
        xs: Array,
        ys: Array,
        x_ticks: Ticks | None = None,
        y_ticks: Ticks | None = None,
        x_name: str = "",
    ) -> None:
        self.x = _scale(xs, _LEFT, _RIGHT)
        self.y = _scale(ys, _BOTTOM, _TOP)
        self.parts = [f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#888"/>']
        self.parts += _level_axis(self.x, _BOTTOM, _ticks_of(xs) if x_ticks is None else x_ticks)
        for place, text in _ticks_of(ys) if y_ticks is None else y_ticks:
            y = self.y(place)
            self.parts.append(f'<path d="M{_LEFT - 3} {y}H{_RIGHT}" stroke="{_GRID}"/>')
            self.parts.append(_text(_LEFT - 5, float(y) + 4, "end", text))
        self._height = _BOTTOM + 20
        if x_name:
            self.parts.append(_text((_LEFT + _RIGHT) / 2, _BOTTOM + 28, "middle", x_name))
            self._height += 14

    def add_line(self, xs: Array, ys: Array, color: str = BLUE) -> None:
        points = [(self.x(x), self.y(y)) for x, y in zip(xs, ys, strict=True)]
        path = " ".join(map(",".join, points))
        self.parts.append(
            f'<polyline points="{path}" fill="none" stroke="{color}" stroke-width="2"/>'
        )
        if len(points) <= _MOST_DOTS:
            self.parts += [_dot(x, y, color) for x, y in points]

    def add_dashes(self, xs: Array, ys: Array) -> None:
        """Draw a guide between two points."""
        path = f"M{self.x(xs[0])} {self.y(ys[0])}L{self.x(xs[1])} {self.y(ys[1])}"
        self.parts.append(f'<path d="{path}" stroke="#888" stroke-dasharray="3"/>')

    def svg(self, description: str) -> str:
        return _svg(self.parts, self._height, description)


def line_chart(xs: Array, ys: Array, x_ticks: Ticks) -> str:
    chart = Chart(xs, ys, x_ticks)
    chart.add_line(xs, ys)
    return chart.svg("Prediction by value")


def calibration_chart(xs: Array, ys: Array, errors: Array, x_name: str = "prediction") -> str:
    """Draw `ys` over `xs` on equal axes, with error bars and the line of equality."""
    values = np.r_[xs, ys - errors, ys + errors]
    span = np.array([values.min(), values.max()])
    chart = Chart(span, span, x_name=x_name)
    chart.add_dashes(span, span)
    chart.add_line(xs, ys)
    for x, y, error in zip(xs, ys, errors, strict=True):
        bar = f"M{chart.x(x)} {chart.y(y - error)}V{chart.y(y + error)}"
        chart.parts.append(f'<path d="{bar}" stroke="{BLUE}"/>')
    return chart.svg(f"What was observed, by {x_name}")


def level_chart(names: Sequence[str], values: Array) -> str:
    left = 2 * _LEFT
    bottom = _TOP + _ROW * len(names)
    across = _scale(values, left, _RIGHT)
    ticks = _ticks_of(values)
    is_crowded = sum(len(text) + 1 for _, text in ticks) > _MOST_LETTERS
    parts = _level_axis(across, bottom - 4, ticks[::2] if is_crowded else ticks)
    for i, (name, value) in enumerate(zip(names, values, strict=True)):
        y = _TOP + _ROW * i + 4
        parts.append(f'<path d="M{left} {y}H{_RIGHT}" stroke="{_GRID}"/>')
        parts += [_dot(across(value), y, BLUE), _text(left - 8, y + 4, "end", name)]
    return _svg(parts, bottom + 16, "Prediction by level")


def _ticks_of(values: Array) -> Ticks:
    return number_ticks(float(values.min()), float(values.max()))


def _level_axis(scale: Callable[[float], str], bottom: int, ticks: Ticks) -> list[str]:
    parts = []
    for place, text in ticks:
        x = scale(place)
        parts.append(f'<path d="M{x} {_TOP}V{bottom + 3}" stroke="{_GRID}"/>')
        parts.append(_text(float(x), bottom + 14, "middle", text))
    return parts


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
    place = f'x="{x:g}" y="{y:g}" text-anchor="{anchor}"'
    return f"<text {place}>{escape(shortened(text, 16))}</text>"


def _svg(parts: list[str], height: int, description: str) -> str:
    width = _RIGHT + 30
    return (
        f'<svg viewBox="0 0 {width} {height}" width="{width}" style="max-width:100%" role="img" '
        f'aria-label="{description}" fill="currentColor" font-size="11">{"".join(parts)}</svg>'
    )
