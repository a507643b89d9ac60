"""Datetimes and durations as whole seconds and nanoseconds, whatever their unit or zone.

Datetimes count from 1970-01-01 UTC, and one without a zone is read as UTC. Both parts stay
integers until the origin is subtracted, so equal instants give equal floats.
"""

import datetime as dt
from typing import Any

import numpy as np

from gbtrees.data.libraries import is_pandas

BILLION = 10**9

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": BILLION}
_FINER_THAN_NANOSECONDS = ("ps", "fs", "as")
_EPOCH = dt.datetime(1970, 1, 1)
_EPOCH_UTC = _EPOCH.replace(tzinfo=dt.UTC)


def has_fixed_length(dtype: np.dtype) -> bool:
    """Return whether a timedelta64 unit is a number of seconds, which months and years are not."""
    return np.datetime_data(dtype)[0] not in ("Y", "M", "generic")


def split_array(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Floor seconds and leftover nanoseconds of a datetime64 or timedelta64 array."""
    unit = np.datetime_data(values.dtype)[0]
    if unit not in _TICKS_PER_SECOND:
        unit = "ns" if unit in _FINER_THAN_NANOSECONDS else "s"
    ticks = values.astype(f"{values.dtype.kind}8[{unit}]", copy=False).view(np.int64)
    per_second = _TICKS_PER_SECOND[unit]
    seconds = ticks // per_second
    return seconds, (ticks - seconds * per_second) * (BILLION // per_second)


def split_value(value: Any) -> tuple[int, int]:
    """Floor seconds and leftover nanoseconds of one date, time of day or duration."""
    if is_pandas(value, "Period"):
        value = value.start_time
    if is_pandas(value, "Timestamp", "Timedelta"):
        value = value.asm8
    if isinstance(value, np.generic):
        seconds, nanoseconds = split_array(np.array([value]))
        return int(seconds[0]), int(nanoseconds[0])
    elapsed = _elapsed(value)
    return elapsed.days * 86_400 + elapsed.seconds, elapsed.microseconds * 1000


def datetime_text(value: Any) -> str:
    """ISO 8601 in UTC, without trailing zeros in the fraction, and only the date at midnight."""
    seconds, nanoseconds = split_value(value)
    text = f"{np.datetime64(seconds, 's')}{_fraction_text(nanoseconds)}"
    return text.removesuffix("T00:00:00")


def duration_text(value: Any) -> str:
    """ISO 8601 in seconds, such as "PT90S" or "-PT0.5S"."""
    seconds, nanoseconds = split_value(value)
    whole, rest = divmod(abs(seconds * BILLION + nanoseconds), BILLION)
    return f"{'-' if seconds < 0 else ''}PT{whole}{_fraction_text(rest)}S"


def _fraction_text(nanoseconds: int) -> str:
    return f".{nanoseconds:09d}".rstrip("0") if nanoseconds else ""


def _elapsed(value: dt.date | dt.time | dt.timedelta) -> dt.timedelta:
    if isinstance(value, dt.time):
        value = dt.datetime.combine(_EPOCH, value)
    if isinstance(value, dt.datetime):
        return value - (_EPOCH if value.utcoffset() is None else _EPOCH_UTC)
    if isinstance(value, dt.date):
        return value - _EPOCH.date()
    return value
