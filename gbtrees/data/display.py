"""From the floats that a model reads back to the user's own values, and those as text."""

from typing import Any

import numpy as np

from gbtrees.data.libraries import pd
from gbtrees.data.schema import Column
from gbtrees.ops.arrays import Array

MISSING_TEXT = "missing"

_FINEST_SECONDS = 1e6  # up to here, a float64 holds nanoseconds
_FEWEST_STEPS = 5  # of a round size, in the range of some values
_SECONDS = {"Y": 365 * 86_400, "M": 30 * 86_400, "D": 86_400, "h": 3_600, "m": 60, "s": 1}
_YEAR = np.timedelta64(1, "Y").astype("m8[s]")


def decode(column: Column, values: Array) -> Any:
    """Numbers, a categorical of the levels, or UTC times. An unseen level comes out missing."""
    if column.kind == "category":
        levels = pd.Categorical.from_codes(values.clip(-1).astype(np.int64), list(column.levels))
        order = list(dict.fromkeys([*column.order, *column.levels]))
        return levels.reorder_categories(order, ordered=True) if column.order else levels
    if column.kind == "number":
        return values + float(column.origin)
    if not (np.abs(values) > _FINEST_SECONDS).any():
        nanos = _times(column, values, "ns", 10**9)
        if (nanos[~np.isnat(nanos)].view(np.int64) % 1000).any():
            return nanos
    return _times(column, values, "us", 10**6)


def _times(column: Column, seconds: Array, unit: str, per_second: int) -> Array:
    is_known = np.abs(seconds + float(column.origin)) < 2**63 / per_second
    is_known &= abs(column.origin) < 2**63 / per_second
    # An edge halfway between two ticks must go to the earlier, which is the last to go left.
    ticks = np.floor(np.where(is_known, seconds, 0) * per_second + 0.4).astype(np.int64)
    ticks += column.origin * per_second if is_known.any() else 0
    times = ticks.view(f"{'M' if column.kind == 'datetime' else 'm'}8[{unit}]")
    times[~is_known] = "NaT"
    return times


def widened(column: Column, low: float, high: float, values: Array) -> tuple[float, float]:
    """Return a range of numbers or times, in which an end that one row alone has is rounded."""
    origin = float(column.origin)
    finite = values[np.isfinite(values)]
    span = np.ptp(finite / 2) * 2 if len(finite) else 0.0
    span = min(span or abs(low + origin) or 1.0, np.finfo(float).max)

    def moved(end: float, direction: int) -> float:
        if not np.isfinite(end) or np.count_nonzero(values == end) > 1:
            return end
        if column.kind == "datetime" and span > _FEWEST_STEPS and abs(end + origin) < 2**62:
            unit = next(unit for unit, size in _SECONDS.items() if span > _FEWEST_STEPS * size)
            start = np.datetime64(int(np.floor(end + origin)), "s").astype(f"M8[{unit}]")
            return float((start + (direction > 0)).astype("M8[s]").astype(np.int64)) - origin
        digits = -int(np.floor(np.log10(span / _FEWEST_STEPS)))
        return round(float(end + origin + direction * 0.5 * 10.0**-digits), digits) - origin

    return moved(low, -1), moved(high, 1)


def as_numbers(column: "pd.Series") -> Array:
    """Return a decoded column as numbers: levels by code, dates as years, durations as seconds."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.codes.to_numpy(np.float64)
    if column.dtype.kind == "M":
        return 1970 + (column.to_numpy() - np.datetime64("1970")) / _YEAR
    return (column.dt.total_seconds() if column.dtype.kind == "m" else column).to_numpy()


def value_text(value: Any) -> str:
    """Short, for a label."""
    if pd.isna(value):
        return MISSING_TEXT
    if isinstance(value, np.datetime64 | pd.Timestamp):
        return str(pd.Timestamp(value)).removesuffix(" 00:00:00")
    if isinstance(value, np.timedelta64 | pd.Timedelta):
        return str(pd.Timedelta(value)).removesuffix(" 00:00:00").removeprefix("0 days ")
    return number_text(value, digits=6) if isinstance(value, float) else str(value)


def number_text(value: float, digits: int = 3, sign: str = "-") -> str:
    """At least `digits` significant digits, with no exponent for numbers of everyday size."""
    if 1 <= abs(value) < 1e15:
        digits = max(digits, len(f"{abs(value):.0f}"))
    grouping = "," if abs(value) >= 10_000 else ""  # years have no comma
    return f"{value:{sign}{grouping}.{digits}g}"


def shortened(text: str, most: int = 32) -> str:
    """On one line, and cut in the middle, since long names tend to differ at either end."""
    text = " ".join(text.split())
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"
