"""Dates and durations as people write them. The conventions are the orders "dmy" and "mdy"."""

from collections.abc import Sequence
from functools import partial

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gbtrees.cli.levels import map_distinct
from gbtrees.cli.numbers import ANY, Readings

_INSTANT, _DURATION = "datetime64[us]", "timedelta64[us]"
_ISO = r"\d{4}-\d\d-\d\d"
_ZONE = r"^.{10}.+[Z+-]"
_DATE_AND_TIME = r"(?s)^(?P<date>.*?)(?:[ T,]+(?P<time>\d\d?:\d\d.*))?$"
_DOTTED = r"\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d$"  # never month first; "1.2.10" is a version
_ELAPSED = r"(-?\d+ days?,? )?[+-]?\d+:[0-5]\d(:[0-5]\d(\.\d+)?)?|-?\d+ days?"
_PAST_A_DAY = r"(2[4-9]|[3-5]\d):\d\d"

_DATES = ["%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y"]
_ORDERED = {"dmy": ["%d %m %Y", "%d %m %y"], "mdy": ["%m %d %Y", "%m %d %y"]}
_TIMES = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p", "%I:%M%p"]


def read_dates(texts: pa.ChunkedArray, given: str | None = None) -> Readings:
    """Instants in UTC, as the library takes those that have no zone."""
    iso = map_distinct(texts, _read_iso)
    if iso.null_count == texts.null_count:
        return {ANY: iso}
    return {
        order: iso.fill_null(map_distinct(texts, partial(_read_written, order=order)))
        for order in ([given] if given else _ORDERED)
    }


def read_durations(texts: pa.ChunkedArray) -> Readings:
    """Such as "2 days 01:30:00", and times of day."""

    def read(distinct: pa.Array) -> pa.Array:
        series = distinct.to_pandas()
        series = series.where(series.str.fullmatch(_ELAPSED))
        if series.str.count(":").eq(2).any():  # beside 1:02:10, 59:30 is hardly in hours
            series = series.mask(series.str.fullmatch(_PAST_A_DAY, na=False))
        series = series.mask(series.str.count(":") == 1, series + ":00")
        return pa.array(pd.to_timedelta(series, errors="coerce").astype(_DURATION))

    return {ANY: map_distinct(texts, read)}


def _read_iso(distinct: pa.Array) -> pa.Array:
    series = distinct.to_pandas().str.removesuffix(" UTC")
    series = series.where(series.str.match(_ISO))
    # Apart, since pandas 2.2 lends a time that has no zone the last one that it read.
    has_zone = series.str.contains(_ZONE, na=False)
    zoned, naive = (_parse(series.where(rows), ["ISO8601"]) for rows in (has_zone, ~has_zone))
    return pa.array(zoned.fillna(naive))


def _read_written(distinct: pa.Array, order: str) -> pa.Array:
    dates, times = pc.extract_regex(distinct, _DATE_AND_TIME).flatten()
    days = map_distinct(dates, partial(_read_days, order=order))
    return pc.add(days, map_distinct(times, _read_clock))


def _read_days(distinct: pa.Array, order: str) -> pa.Array:
    dates = distinct.to_pandas()
    words = dates.str.replace(r"[-/., ]+", " ", regex=True)
    is_dotted = dates.str.match(_DOTTED)
    days = _parse(words, _DATES)
    days = days.fillna(_parse(words.where(is_dotted), _ORDERED["dmy"]))
    days = days.fillna(_parse(words.mask(dates.str.contains(r"[. ]")), _ORDERED[order]))
    return pa.array(days)


def _read_clock(distinct: pa.Array) -> pa.Array:
    clock = _parse(distinct.to_pandas().replace("", "0:00"), _TIMES)
    return pa.array((clock - clock.dt.normalize()).astype(_DURATION))


def _parse(texts: pd.Series, formats: Sequence[str]) -> pd.Series:
    """Each text by the first format that fits it, else NaT."""
    texts = texts.where(texts.fillna("").str.contains(r"\d"))  # "now" would parse
    found = pd.Series(pd.NaT, texts.index, _INSTANT)
    for layout in formats:
        remaining = texts[found.isna() & texts.notna()]
        if remaining.empty:
            break
        parsed = pd.to_datetime(remaining, format=layout, errors="coerce", utc=True)
        found = found.fillna(parsed.dt.tz_localize(None).astype(_INSTANT))
    return found
