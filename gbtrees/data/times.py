"""Datetimes and durations as whole seconds and nanoseconds, whatever their unit or zone.

Datetimes count from 1970-01-01 UTC, and one without a zone is read as UTC. Both parts stay
integers until the origin is subtracted, so equal instants give equal floats.

A column of times keeps the zone that it had in fit, and counts by its clock. So office hours stay
where they are when the clocks change. A time without a zone is taken to be by that clock already,
and one in another zone is converted.

A zone is "" for UTC, a name such as "Europe/Oslo", or an offset such as "+01:00". An offset is all
that text tells, and it changes in summer. So under one, a time that has an offset of its own within
an hour of it keeps its own clock, unless it is in UTC.
"""

import datetime as dt
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from gbtrees.data.libraries import is_pandas

BILLION = 10**9

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": BILLION}
_FINER_THAN_NANOSECONDS = ("ps", "fs", "as")
_EPOCH = dt.datetime(1970, 1, 1)
_EPOCH_UTC = _EPOCH.replace(tzinfo=dt.UTC)
_OFFSET = re.compile(r"([+-])([01]\d|2[0-3]):([0-5]\d)")
_FIRST = -2_208_988_800  # 1900 and 2100; beyond, offsets stay as they are
_LAST = 4_102_444_800
_HOUR = 3600
_DAY = 86_400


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


def is_zone(name: Any) -> bool:
    with suppress(LookupError, OSError, TypeError, ValueError):
        return bool(_rules(name))
    return False


def zone_of(rules: Any, example: Any = None) -> str:
    """Return the zone of a `tzinfo`, or of the name of one. `example` is a datetime that has it."""
    names = (getattr(rules, name, None) for name in ("key", "zone", "_filename"))
    name = rules if isinstance(rules, str) else next(filter(None, names), "")
    if (name := name.rpartition("zoneinfo/")[2]) and is_zone(name):
        return "" if name in ("UTC", "Etc/UTC", "GMT") else name
    offset = None if rules is None or isinstance(rules, str) else rules.utcoffset(example)
    return zone_of_offset(int(offset.total_seconds())) if offset else ""


def common_zone(zones: Collection[str]) -> str:
    """Return the zone of times that are in these. Offsets an hour apart are one place's seasons."""
    if len(zones) <= 1:
        return next(iter(zones), "")
    if not all(_OFFSET.fullmatch(zone or "+00:00") for zone in zones):
        return ""
    offsets = [int(offsets_at(zone, np.zeros(1, np.int64))[0]) for zone in zones]
    return zone_of_offset(min(offsets)) if max(offsets) - min(offsets) <= _HOUR else ""


def zone_of_offset(seconds: int) -> str:
    hours, minutes = divmod(abs(seconds) // 60, 60)
    return f"{'-' if seconds < 0 else '+'}{hours:02}:{minutes:02}"


def offsets_at(zone: str, instants: np.ndarray) -> np.ndarray:
    """Return the zone's offset at each of some seconds since 1970 in UTC."""
    rules = _rules(zone)
    instants = instants.clip(_FIRST, _LAST)

    def look_up(seconds: np.ndarray) -> np.ndarray:
        times = (_EPOCH_UTC + dt.timedelta(seconds=second) for second in seconds.tolist())
        offsets = (time.astimezone(rules).utcoffset() or dt.timedelta() for time in times)
        return np.array([offset.total_seconds() for offset in offsets], np.int64)

    # Only on the days when the clocks change is each instant looked up.
    days, places = np.unique(instants // _DAY * _DAY, return_inverse=True)
    offsets = look_up(days)[places]
    changes = offsets != look_up(days + _DAY)[places]
    offsets[changes] = look_up(instants[changes])
    return offsets


def to_clock(zone: str, instants: np.ndarray, given_offsets: Any) -> np.ndarray:
    """Return what to add to instants that came with `given_offsets`, to get the clock of `zone`."""
    offsets = offsets_at(zone, instants)
    if not _OFFSET.fullmatch(zone):
        return offsets
    is_near = (given_offsets != 0) & (abs(given_offsets - offsets) <= _HOUR)
    return np.where(is_near, given_offsets, offsets)


def changes_of(zone: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the instants at which the offset changes, and the offsets before and after each."""
    days = np.arange(_FIRST, _LAST + 1, _DAY)
    offsets = offsets_at(zone, days)
    at = np.flatnonzero(np.diff(offsets))
    before = days[at]
    after = days[at + 1]
    while (after - before > 1).any():
        middle = (before + after) // 2
        is_before = offsets_at(zone, middle) == offsets[at]
        before = np.where(is_before, middle, before)
        after = np.where(is_before, after, middle)
    return after, np.append(offsets[0], offsets[at + 1])


def clock_of(zone: str, value: dt.datetime) -> dt.datetime:
    """Return one zoned time by the clock of `zone`, as `to_clock` would."""
    rules = _rules(zone)
    is_near = False
    if isinstance(rules, dt.timezone) and (offset := value.utcoffset()):
        is_near = abs(offset - rules.utcoffset(None)).total_seconds() <= _HOUR
    with suppress(OverflowError):
        value = value if is_near else value.astimezone(rules)
    return value.replace(tzinfo=None)


@cache
def _rules(zone: str) -> dt.tzinfo:
    if match := _OFFSET.fullmatch(zone or "+00:00"):
        sign, hours, minutes = match.groups()
        return dt.timezone(int(f"{sign}1") * dt.timedelta(hours=int(hours), minutes=int(minutes)))
    return ZoneInfo(zone)
