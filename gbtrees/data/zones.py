"""Local clocks: a column of times keeps the zone that it had in fit, and counts by its clock.

So office hours stay where they are when the clocks change. A time without a zone is taken to be by
that clock already, and one in another zone is converted.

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

_OFFSET = re.compile(r"([+-])([01]\d|2[0-3]):([0-5]\d)")
_FIRST, _LAST = -2_208_988_800, 4_102_444_800  # 1900 and 2100; beyond, offsets stay as they are
_HOUR, _DAY = 3600, 86_400
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)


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
    rules, instants = _rules(zone), instants.clip(_FIRST, _LAST)

    def look_up(seconds: np.ndarray) -> np.ndarray:
        times = (_EPOCH + dt.timedelta(seconds=one) for one in seconds.tolist())
        offsets = (time.astimezone(rules).utcoffset() or dt.timedelta() for time in times)
        return np.array([offset.total_seconds() for offset in offsets], np.int64)

    # Only on the days when the clocks change is each instant looked up.
    days, places = np.unique(instants // _DAY * _DAY, return_inverse=True)
    first, last = look_up(days), look_up(days + _DAY)
    offsets, changes = first[places], (first != last)[places]
    offsets[changes] = look_up(instants[changes])
    return offsets


def to_clock(zone: str, instants: np.ndarray, own_offsets: Any) -> np.ndarray:
    """Return what to add to instants that came with `own_offsets`, to get the clock of `zone`."""
    offsets = offsets_at(zone, instants)
    if not _OFFSET.fullmatch(zone):
        return offsets
    return np.where(
        (own_offsets != 0) & (abs(own_offsets - offsets) <= _HOUR), own_offsets, offsets
    )


def changes_of(zone: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the instants at which the offset changes, and the offsets before and after each."""
    days = np.arange(_FIRST, _LAST + 1, _DAY)
    offsets = offsets_at(zone, days)
    at = np.flatnonzero(np.diff(offsets))
    before, after = days[at], days[at + 1]
    while (after - before > 1).any():
        is_before = offsets_at(zone, middle := (before + after) // 2) == offsets[at]
        before, after = np.where(is_before, middle, before), np.where(is_before, after, middle)
    return after, np.append(offsets[0], offsets[at + 1])


def clock_of(zone: str, value: dt.datetime) -> dt.datetime:
    """Return one zoned time by the clock of `zone`, as `to_clock` would."""
    rules, own = _rules(zone), value.utcoffset()
    is_near = (
        isinstance(rules, dt.timezone)
        and own
        and abs(own - rules.utcoffset(None)).total_seconds() <= _HOUR
    )
    with suppress(OverflowError):
        value = value if is_near else value.astimezone(rules)
    return value.replace(tzinfo=None)


@cache
def _rules(zone: str) -> dt.tzinfo:
    if match := _OFFSET.fullmatch(zone or "+00:00"):
        sign, hours, minutes = match.groups()
        return dt.timezone(int(f"{sign}1") * dt.timedelta(hours=int(hours), minutes=int(minutes)))
    return ZoneInfo(zone)
