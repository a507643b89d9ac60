"""Telling a time zone from what text says of it: some offsets, or an abbreviation."""

import datetime as dt
import email.utils
from collections.abc import Sequence
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np

from gbtrees.data.times import common_zone, is_zone, offsets_at, zone_of_offset

_WEEK = 7 * 86_400


def zone_seen(zones: Sequence[str], instants: np.ndarray) -> str:
    """Return the zone of some times, given the zone or offset that each came with.

    Offsets an hour apart are one place's seasons. With that place's name, a time in UTC gets the
    clock that its text would have had, as it must in an export.
    """
    distinct = sorted(set(zones))
    fixed = common_zone(distinct)
    if len(distinct) < 2 or not fixed:
        return fixed
    by_zone = {zone: offsets_at(zone, instants[:1])[0] for zone in distinct}
    offsets = np.array([by_zone[zone] for zone in zones])
    chosen = np.unique(np.column_stack([instants // _WEEK, offsets]), True, axis=0)[1]
    for name in _principal_zones():
        samples = (chosen[:1], chosen)  # the first rules out most
        if all(np.array_equal(offsets_at(name, instants[x]), offsets[x]) for x in samples):
            return name
    return fixed


def zone_named(name: str) -> str | None:
    """Return the zone that a text such as "Europe/Oslo", "CEST" or "+0100" names, if any."""
    if "/" in name:
        return name if is_zone(name) else None
    if name[:1] in "+-":
        offset = dt.time.fromisoformat(f"00:00{name}").utcoffset() or dt.timedelta()
        seconds: int | None = int(offset.total_seconds())
    else:  # the standard for email settles that CST is Chicago's
        parsed = email.utils.parsedate_tz(f"1 Jan 2020 00:00 {name}")
        seconds = (parsed and parsed[-1]) or _abbreviations().get(name)
    if seconds is None:
        return None
    return zone_of_offset(seconds) if seconds else ""


@cache
def _principal_zones() -> list[str]:
    """Return one zone for each set of rules, as Unicode's locale data lists them."""
    from babel.core import get_global

    return list(filter(is_zone, get_global("windows_zone_mapping").values()))


@cache
def _abbreviations() -> dict[str | None, int]:
    offsets: dict[str | None, int] = {"Z": 0, "UT": 0, "UTC": 0, "GMT": 0}
    for name in _principal_zones():
        for month in (1, 7):
            time = dt.datetime(2020, month, 15, tzinfo=ZoneInfo(name))
            offset = time.utcoffset() or dt.timedelta()
            offsets.setdefault(time.tzname(), int(offset.total_seconds()))
    return offsets
