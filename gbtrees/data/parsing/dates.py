"""Dates and durations as people write them. The conventions are the `ORDERS`."""

import datetime as dt
from collections.abc import Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from gbtrees.data.libraries import pd
from gbtrees.data.parsing.texts import (
    ANY,
    Readings,
    Texts,
    all_match,
    any_match,
    map_distinct,
    matching,
)
from gbtrees.data.times import common_zone, to_clock, zone_of_offset

ORDERS = {"dmy": ["%d %m %Y", "%d %m %y"], "mdy": ["%m %d %Y", "%m %d %y"], "ymd": ["%y %m %d"]}

_ISO = r"^\d{4}-\d\d-\d\d"
_ZONE = r"^.{10}.+[Z+-]"
_OFFSET = r":\d\d(?:\.\d+)?(?P<end>Z| UTC| ?[+-](?:[01]\d|2[0-3])(?::?[0-5]\d)?)$"
_DATE_AND_TIME = r"(?s)^(?P<date>.*?)(?:[ T,]+(?P<time>\d\d?:\d\d.*))?$"
_DOTTED = r"^(\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d\b)"  # "1.2.10" is a version
_IN_ORDER = rf"{_DOTTED}|^\d\d?[-/]\d\d?[-/]\d+$"
_YEAR = r"(1[6-9]|2[01])\d\d"
_MONTH = rf"^({_YEAR}[-/]\d\d|\d\d?/{_YEAR}|\d\d-{_YEAR})$"
_ELAPSED = (
    r"^((-?\d+ days?,? )?[+-]?\d+:[0-5]\d(:[0-5]\d(\.\d+)?)?|-?\d+ days?|P(\d+D)?T[\d.HMS]+)$"
)
_PAST_A_DAY = r"(2[4-9]|[3-5]\d):\d\d"

_DATES = ["%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%b %Y", "%B %Y"]
_TIMES = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p", "%I:%M%p"]
_MOST_DAYS = 26  # a field with so many values, up to 31, is the day


def read_dates(texts: Texts, given: str | None = None, unit: str = "") -> Readings:
    """Return instants in UTC, by each order or by the one given. No zone means UTC."""
    iso = map_distinct(texts, _read_iso)
    if iso.null_count == texts.null_count:
        return {ANY: iso}
    texts = pc.if_else(iso.is_null(), texts, None)
    readings = {
        order: iso.fill_null(map_distinct(texts, partial(_read_written, order=order)))
        for order in ([given] if given else ORDERS)
    }
    if given:
        return readings
    fits_day_first = readings["dmy"].null_count == iso.null_count - len(texts.drop_null())
    if fits_day_first and all_match(texts, _DOTTED):
        return {ANY: readings["dmy"]}  # the custom wherever dots are used
    return _without_days_as_years(readings)


def read_durations(texts: Texts, given: str | None = None, unit: str = "") -> Readings:
    """Return durations such as "2 days 01:30:00", and times of day."""

    def read(distinct: pa.Array) -> pa.Array:
        series = matching(distinct, _ELAPSED).to_pandas()
        if series.str.count(":").eq(2).any():  # beside 1:02:10, 59:30 is hardly in hours
            series = series.mask(series.str.fullmatch(_PAST_A_DAY, na=False))
        series = series.mask(series.str.count(":") == 1, series + ":00")
        return pa.array(pd.to_timedelta(series, errors="coerce").astype("timedelta64[us]"))

    return {ANY: map_distinct(texts, read)}


def find_zone(texts: Texts) -> str:
    """Return the zone of the texts that end in an offset."""
    offsets = _offsets(texts).drop_null().unique().to_pylist()
    return common_zone({zone_of_offset(seconds) if seconds else "" for seconds in offsets})


def by_clock(instants: pa.Array, texts: Texts, zone: str) -> pa.Array:
    """Return the instants that were read from `texts` by the clock of `zone`."""
    if not zone:
        return instants
    offsets = _offsets(texts)
    seconds = instants.cast(pa.int64()).fill_null(0).to_numpy() // 10**6
    shifts = to_clock(zone, seconds, offsets.fill_null(0).to_numpy())
    shifts[offsets.is_null().to_numpy(False)] = 0  # such a time is by that clock already
    return pc.add(instants, pa.array(shifts.astype("m8[s]")))


def _offsets(texts: Texts) -> pa.Array:
    """Return the seconds of the offset that each text ends in, or null."""

    def read(distinct: pa.Array) -> pa.Array:
        ends = (end.strip().replace("UTC", "Z") for end in distinct.to_pylist())
        times = (dt.time.fromisoformat(f"00:00{end}").utcoffset() or dt.timedelta() for end in ends)
        return pa.array([int(offset.total_seconds()) for offset in times], pa.int64())

    return map_distinct(pc.extract_regex(texts, _OFFSET).flatten()[0], read)


def _without_days_as_years(readings: Readings) -> Readings:
    """Among many dates such as 24/01/30, the wrong reading has a year for every day."""

    def has_days_as_years(dates: pa.Array) -> bool:
        years = pc.year(dates).drop_null().unique().to_pylist()
        return len(years) >= _MOST_DAYS and min(years) > 2000 and 2028 < max(years) <= 2031

    fewest = min(dates.null_count for dates in readings.values())
    best = {order: dates for order, dates in readings.items() if dates.null_count == fewest}
    return {order: dates for order, dates in best.items() if not has_days_as_years(dates)} or best


def _read_iso(distinct: pa.Array) -> pa.Array:
    texts = pc.replace_substring_regex(matching(distinct, _ISO), " UTC$", "")
    # Apart, since pandas 2.2 lends a time that has no zone the last one that it read.
    has_zone = pc.match_substring_regex(texts, _ZONE)
    zoned = _parse(pc.if_else(has_zone, texts, None), ["ISO8601"])
    return pc.coalesce(zoned, _parse(pc.if_else(has_zone, None, texts), ["ISO8601"]))


def _read_written(distinct: pa.Array, order: str) -> pa.Array:
    dates, times = pc.extract_regex(distinct, _DATE_AND_TIME).flatten()
    days = map_distinct(dates, partial(_read_days, order=order))
    return pc.add(days, map_distinct(times, _read_clock))


def _read_days(distinct: pa.Array, order: str) -> pa.Array:
    def words(pattern: str) -> pa.Array:
        return pc.replace_substring_regex(matching(distinct, pattern), r"[-/., ]+", " ")

    months = _parse(words(_MONTH), ["%Y %m", "%m %Y"])
    if any_match(distinct.filter(months.is_null()), _MONTH):  # seasons, such as 2019-20
        months = pa.nulls(len(months), months.type)
    named = _parse(words(rf"^{_YEAR}\W\d\d?\W\d|\pL.*\d"), _DATES)
    return pc.coalesce(named, months, _parse(words(_IN_ORDER), ORDERS[order]))


def _read_clock(distinct: pa.Array) -> pa.Array:
    clock = _parse(pc.if_else(pc.equal(distinct, ""), "0:00", distinct.cast(pa.string())), _TIMES)
    return pc.subtract(clock, pc.floor_temporal(clock, unit="day"))


def _parse(texts: pa.Array, formats: Sequence[str]) -> pa.Array:
    """Return each text by the first format that fits it, or else null."""
    instants = pa.nulls(len(texts), pa.timestamp("us"))
    for layout in formats:
        if texts.null_count == len(texts):
            break
        series = texts.to_numpy(zero_copy_only=False)
        parsed = pd.to_datetime(series, format=layout, errors="coerce", utc=True, cache=False)
        instants = instants.fill_null(pa.array(parsed.tz_localize(None).astype("datetime64[us]")))
        texts = pc.if_else(instants.is_null(), texts, None)
    return instants
