"""Where an axis has its ticks, and what they say."""

import math
from itertools import count

import numpy as np

from gbtrees.data.display import number_text
from gbtrees.data.schema import Column

Ticks = list[tuple[float, str]]  # each one's place, and its label

_MOST_TICKS = 6
_MOST_LETTERS = 34  # of all the labels on a level axis
_MULTIPLES = ((1e12, "T"), (1e9, "B"), (1e6, "M"))
_DURATION_UNITS = {"d": 86400, "h": 3600, "min": 60, "s": 1}
# From the finest: NumPy's unit, the steps that suit it, and how a tick is written.
_DATE_STEPS = (
    ("s", (1, 5, 15, 30), "%H:%M:%S"),
    ("m", (1, 5, 15, 30), "%H:%M"),
    ("h", (1, 3, 6, 12), "%d %b %H:%M"),
    ("D", (1, 2, 7, 14), "%d %b %Y"),
    ("M", (1, 2, 3, 6), "%b %Y"),
    ("Y", (1, 2, 5, 10, 20, 50, 100, 500, 1000, 5000), "%Y"),
)
_FIRST_SECOND = -62135596800  # of the year 1
_LAST_SECOND = 253402300799  # of the year 9999


def number_ticks(low: float, high: float, unit: str = "", least_step: float = 0) -> Ticks:
    """Return a few round numbers within a range, no closer than `least_step`."""
    half_span = high / 2 - low / 2
    if not 1e-300 < half_span < math.inf or half_span < 1e-13 * abs(low):
        return [(low, number_text(low, 4) + unit)]
    ticks: Ticks = []
    for exponent in count(math.floor(math.log10(half_span)) - 1):
        for factor in (1, 2, 5):
            step = max(factor * 10.0**exponent, least_step)
            places = np.arange(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
            if not len(places):
                return ticks
            digits = len(str(abs(places).max())) + 1
            size, suffix = _multiple_of(abs(places).max() * step)
            ticks = [
                (k * step, number_text(k * step / size, digits) + (suffix if k else "") + unit)
                for k in places.tolist()
            ]
            if _fit(ticks) or exponent > 307:
                return ticks
    return ticks


def column_ticks(column: Column, low: float, high: float) -> Ticks:
    """Return ticks for a column of numbers, dates or durations, placed as a table holds them."""
    origin = float(column.origin)
    low += origin
    high += origin
    if column.kind == "datetime":
        ticks = _date_ticks(max(low, _FIRST_SECOND), min(high, _LAST_SECOND))
    elif column.kind == "duration":
        fitting = (name for name, size in _DURATION_UNITS.items() if high - low >= 3 * size)
        unit = next(fitting, "s")
        size = _DURATION_UNITS[unit]
        ticks = [(x * size, text) for x, text in number_ticks(low / size, high / size, f" {unit}")]
    else:
        ticks = number_ticks(low, high)
    return [(place - origin, text) for place, text in ticks]


def _date_ticks(low: float, high: float) -> Ticks:
    """The ends are seconds since 1970, in UTC."""
    if not low <= high:
        return []
    ends = np.array([math.ceil(low), math.floor(high)], "M8[s]")
    for unit, steps, layout in _DATE_STEPS:
        first, last = ends.astype(f"M8[{unit}]").astype(np.int64).tolist()
        phase = 1970 if unit == "Y" else 0
        for step in (step for step in steps if last - first <= step * _MOST_TICKS):
            counts = [k for k in range(first, last + 1) if (k + phase) % step == 0]
            times = np.array(counts, f"M8[{unit}]").astype("M8[s]")
            times = times[times >= ends[0]]
            ticks = [(float(t.astype(np.int64)), t.item().strftime(layout)) for t in times]
            if _fit(ticks):
                return ticks
    return []


def _multiple_of(largest: float) -> tuple[float, str]:
    """Return what long numbers are written in."""
    for size, suffix in _MULTIPLES:
        if size <= largest < 1e15:
            return size, suffix
    return 1.0, ""


def _fit(ticks: Ticks) -> bool:
    n_letters = len(ticks) * max((len(text) for _, text in ticks), default=0)
    return len(ticks) <= 2 or (len(ticks) <= _MOST_TICKS and n_letters <= _MOST_LETTERS)
