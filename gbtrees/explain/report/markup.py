"""Tables and small SVG charts. Every text passes through `escape` here, so it stays text."""

from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import Any

import numpy as np

from gbtrees.data.units import number_text, shortened
from gbtrees.ops.arrays import Array

_BLUE, _WIDTH, _HEIGHT, _LEFT, _TOP = "#3987e5", 236, 130, 56, 8
_ROW = 17  # the height of one level in a chart of levels


def section(title: str, note: str, body: str = "") -> str:
    return f'<section><h2>{escape(title)}</h2><p class="gb-note">{escape(note)}</p>{body}</section>'


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A cell is shown as its text. A float in it is a share, and is shown as a bar."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return (
                f'<td><span class="gb-share" style="width:{90 * value:.0f}px"></span> '
                f"{value:.1%}</td>"
            )
        return f"<td>{escape(shortened(str(value), 120))}</td>"

    head = "".join(f"<th>{escape(name)}</th>" for name in header)
    body = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    return (
        "<div "
        f'class="gb-scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
    )


def figures(charts: Iterable[tuple[str, str]]) -> str:
    """Lay out charts, each given with its caption."""
    parts = (
        f"<figure><figcaption>{escape(shortened(name, 44))}</figcaption>{svg}</figure>"
        for name, svg in charts
    )
    return f'<div class="gb-figures">{"".join(parts)}</div>'


def line_chart(x: Array, y: Array, ends: Sequence[str], errors: Array | None = None) -> str:
    """Draw `y` over `x`, with its `ends` labelled. With `errors`, add the line of equality."""
    span = y if errors is None else np.r_[x, y - errors, y + errors]
    across = _scale(x if errors is None else span, _LEFT, _WIDTH)
    up = _scale(span, _TOP + _HEIGHT, -_HEIGHT)
    bottom, right = _TOP + _HEIGHT, _LEFT + _WIDTH
    points = " ".join(f"{across(a)},{up(b)}" for a, b in zip(x, y, strict=True))
    parts = [
        f'<path d="M{_LEFT} {_TOP}V{bottom}H{right}" fill="none" stroke="#888"/>',
        f'<polyline points="{points}" fill="none" stroke="{_BLUE}" stroke-width="2"/>',
        *(_dot(across(a), up(b)) for a, b in zip(x, y, strict=True) if len(x) <= 12),
        _text(_LEFT - 5, _TOP + 6, "end", number_text(span.max())),
        _text(_LEFT - 5, bottom, "end", number_text(span.min())),
    ]
    if errors is not None:
        ends = number_text(span.min()), number_text(span.max())
        parts.append(
            f'<path d="M{_LEFT} {bottom}L{right} {_TOP}" stroke="#888" stroke-dasharray="3"/>'
        )
        bars = (
            f"M{across(a)} {up(b - e)}V{up(b + e)}" for a, b, e in zip(x, y, errors, strict=True)
        )
        parts.append(f'<path d="{"".join(bars)}" stroke="{_BLUE}"/>')
    parts += [
        _text(_LEFT, bottom + 14, "start", ends[0]),
        _text(right, bottom + 14, "end", ends[-1]),
    ]
    return _svg(parts, bottom + 20)


def level_chart(names: Sequence[str], values: Array) -> str:
    left, bottom, parts = _LEFT + 56, _TOP + _ROW * len(names), []
    right = _LEFT + _WIDTH
    across = _scale(values, left, right - left)
    for i, (name, value) in enumerate(zip(names, values, strict=True)):
        y = _TOP + _ROW * i + 4
        parts += [
            f'<path d="M{left} {y}H{right}" stroke="#8884"/>',
            _dot(across(value), y),
            _text(left - 8, y + 4, "end", name),
        ]
    parts += [
        _text(left, bottom + 8, "start", number_text(values.min())),
        _text(right, bottom + 8, "end", number_text(values.max())),
    ]
    return _svg(parts, bottom + 14)


def _scale(values: Array, start: float, length: float) -> Callable[[float], str]:
    low, half = values.min() / 2, values.max() / 2 - values.min() / 2  # halves cannot overflow
    return lambda value: f"{start + length * ((value / 2 - low) / half if half else 0.5):.1f}"


def _dot(x: Any, y: Any) -> str:
    return f'<circle cx="{x}" cy="{y}" r="3" fill="{_BLUE}"/>'


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(shortened(text, 16))}</text>'


def _svg(parts: list[str], height: int) -> str:
    width = _LEFT + _WIDTH + 6
    return (
        f'<svg viewBox="0 0 {width} {height}" width="{width}" role="img" fill="currentColor" '
        f'font-size="11">{"".join(parts)}</svg>'
    )
