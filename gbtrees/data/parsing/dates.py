"""Dates and durations as people write them. The conventions are the `ORDERS`."""

from collections.abc import Sequence
from functools import partial

import numpy as np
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
    map_texts,
    matching,
)
from gbtrees.data.times import offsets_at, to_clock
from gbtrees.data.zones import zone_named, zone_seen

ORDERS = {"dmy": ["%d %m %Y", "%d %m %y"], "mdy": ["%m %d %Y", "%m %d %y"], "ymd": ["%y %m %d"]}
DOTTED = r"^(\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d\b)"  # "1.2.10" is a version

_ISO = r"^\d{4}-\d\d-\d\d([T ][\d:.]+)?$|^\d{8}T\d{4,6}$"
_OFFSET = r"[+-](?:[01]\d|2[0-3])(?::?[0-5]\d)?"
_ZONE_NAME = r"[A-Z]\w+/[\w/+-]+"
_CLOCK = r"(?::\d\d(?:\.\d+)?(?: ?[AaPp][Mm])?|T\d{2,6})"
# An offset may have its zone's name after it, as Java and JavaScript write them.
_CLOCK_AND_ZONE = (
    rf"^(?P<clock>.*?{_CLOCK}) ?(?:(?:GMT|UTC)?(?P<offset>{_OFFSET})(?: ?[\[(].*[\])]| [A-Z]+)?"
    rf"|(?P<name>{_ZONE_NAME}|Z|UT|[A-Z]{{3,5}}))$"
)
_DATE_AND_TIME = r"(?s)^(?P<date>.*?)(?:[ T,]+(?P<time>\d\d?:\d\d.*))?$"
_IN_ORDER = rf"{DOTTED}|^\d\d?[-/]\d\d?[-/]\d+$"
_YEAR = r"(?:1[6-9]|2[01])\d\d"
_MONTH = rf"^({_YEAR}[-/M]\d\d|\d\d?/{_YEAR}|\d\d-{_YEAR})$"
_MONTH_NAME = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_IN_WORDS = rf"(?i)^(.*\PL)?{_MONTH_NAME}.*{_YEAR}|^{_YEAR}\W*{_MONTH_NAME}"
_ELAPSED = (
    r"^((-?\d+ days?,? )?[+-]?\d+:[0-5]\d(:[0-5]\d(\.\d+)?)?|-?\d+ days?|P(\d+D)?T[\d.HMS]+)$"
)
_PAST_A_DAY = r"(2[4-9]|[3-5]\d):\d\d"

# Each is a pattern, what it is rewritten to, and the layout that pandas reads that by.
_OTHER_FORMS = (
    *(
        (rf"(?i)^(?:({_YEAR})[-/ ]?Q{q}|Q{q}[-/ ]?({_YEAR}))$", rf"\1\2 {3 * q - 2}", "%Y %m")
        for q in (1, 2, 3, 4)
    ),
    (rf"^({_YEAR})[- ]?W(\d\d)$", r"\1 \2 1", "%G %V %u"),
    (rf"^({_YEAR})-?W(\d\d)-?([1-7])$", r"\1 \2 \3", "%G %V %u"),
    (rf"(?i)^(\d\d?)({_MONTH_NAME})(\d\d)$", r"\1 \2 \3", "%d %b %y"),
)
_DATES = ["%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%b %Y", "%B %Y"]
_TIMES = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p", "%I:%M%p"]
_MOST_DAYS = 26  # a field with so many values, up to 31, is the day
_LONGEST_REGULAR_GAP = 5  # times the usual one, which allows for a long weekend


def read_dates(texts: Texts, given: str | None = None, unit: str = "") -> Readings:
    """Return each time by its own clock, by each order or by the one given.

    With an order given, no text bears on another.
    """
    texts = _split_zones(texts)[0]
    iso = map_distinct(texts, lambda distinct: _parse(matching(distinct, _ISO), ["ISO8601"]))
    if iso.null_count == texts.null_count:
        return {ANY: iso}
    texts = pc.if_else(iso.is_null(), texts, None)
    if not given and any_match(texts, rf"^{_YEAR}[-/](1[3-9]|[2-9]\d|00)$"):
        return {ANY: iso}  # beside the season 2019-20, 2010-11 is no month
    readings = {
        order: iso.fill_null(map_distinct(texts, partial(_read_written, order=order)))
        for order in ([given] if given else ORDERS)
    }
    if given:
        return readings
    fits_day_first = readings["dmy"].null_count == iso.null_count - len(texts.drop_null())
    if fits_day_first and all_match(texts, DOTTED):
        return {"dmy": readings["dmy"]}  # the custom wherever dots are used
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


def regular_order(readings: Readings) -> str:
    """Return the order by which the dates are a regular series, or `ANY` if none or several are.

    Of several that also sort the dates alike, days within a month are preferred to months that
    each have one and the same day, unless that is the first.
    """
    days = {
        order: np.unique(dates.drop_null().to_numpy().astype("M8[D]"))
        for order, dates in readings.items()
    }
    gaps = {order: np.diff(dates).astype(np.int64) for order, dates in days.items()}
    regular = [
        order
        for order, steps in gaps.items()
        if len(steps) > 2 and steps.max() <= _LONGEST_REGULAR_GAP * steps.min()
    ]
    if len(regular) == 1:
        return regular[0]
    candidates = regular or list(readings)
    if not sort_alike([readings[order] for order in candidates]):
        return ANY
    are_months = {order: (days[order] == days[order].astype("M8[M]")).all() for order in candidates}
    return min(candidates, key=lambda order: (not are_months[order], gaps[order].sum()))


def sort_alike(readings: Sequence[pa.Array]) -> bool:
    """Return whether some readings of the same texts all put them in one order."""
    first, *others = (pc.rank(values, tiebreaker="dense") for values in readings)
    return pc.max(first).as_py() > 1 and all(map(first.equals, others))


def find_zone(clocks: pa.Array, texts: Texts) -> str:
    """Return the zone of those of the texts that name one. `clocks` are what was read of them."""
    zones = _split_zones(texts)[1]
    is_zoned = pc.and_(zones.is_valid(), clocks.is_valid())
    instants = by_clock(clocks, texts, "").filter(is_zoned)
    return zone_seen(zones.filter(is_zoned).to_pylist(), _seconds(instants))


def by_clock(clocks: pa.Array, texts: Texts, zone: str) -> pa.Array:
    """Return the times that were read from `texts` by the clock of `zone`.

    One that names no zone is by that clock already.
    """
    zones = _split_zones(texts)[1]
    if zones.null_count == len(zones):
        return clocks
    seconds = _seconds(clocks)
    shifts = np.zeros(len(clocks), np.int64)
    for own_zone in zones.drop_null().unique().to_pylist():
        rows = np.flatnonzero(pc.equal(zones, own_zone).fill_null(False))
        offsets = offsets_at(own_zone, seconds[rows] - offsets_at(own_zone, seconds[rows]))
        if own_zone != zone:
            shifts[rows] = to_clock(zone, seconds[rows] - offsets, offsets) - offsets
    return pc.add(clocks, pa.array(shifts.astype("m8[s]")))


def _seconds(times: pa.Array) -> np.ndarray:
    return np.asarray(times.cast(pa.int64()).fill_null(0).to_numpy() // 10**6)


def _split_zones(texts: Texts) -> tuple[Texts, Texts]:
    """Return the texts without any zone that they end in, and those zones or null."""
    has_zone = pc.match_substring_regex(texts, r"[:T]\d.*[A-Z+-]")  # which is much quicker
    if not pc.any(has_zone).as_py():
        return texts, pa.nulls(len(texts), pa.string())
    clocks, offsets, names = pc.extract_regex(texts, _CLOCK_AND_ZONE).flatten()
    zones = map_texts(pc.if_else(pc.equal(offsets, ""), names, offsets), zone_named)
    return pc.if_else(zones.is_valid(), clocks, texts), zones


def _without_days_as_years(readings: Readings) -> Readings:
    """Among many dates such as 24/01/30, the wrong reading has a year for every day."""

    def has_days_as_years(dates: pa.Array) -> bool:
        years = pc.year(dates).drop_null().unique().to_pylist()
        return len(years) >= _MOST_DAYS and min(years) > 2000 and 2028 < max(years) <= 2031

    fewest = min(dates.null_count for dates in readings.values())
    best = {order: dates for order, dates in readings.items() if dates.null_count == fewest}
    return {order: dates for order, dates in best.items() if not has_days_as_years(dates)} or best


def _read_written(distinct: pa.Array, order: str) -> pa.Array:
    # SAS and web servers put a colon between the year and the hour.
    distinct = pc.replace_substring_regex(distinct, r"(\pL\W?\d{4}):", r"\1 ")
    dates, times = pc.extract_regex(distinct, _DATE_AND_TIME).flatten()
    days = map_distinct(dates, partial(_read_days, order=order))
    clocks = pc.add(days, map_distinct(times, _read_clock))
    if not clocks.null_count:
        return clocks
    # Any other date with a month's name and a whole year has one reading, which pandas finds.
    rest = pc.if_else(clocks.is_null(), matching(distinct, _IN_WORDS), None)
    unzoned = pc.replace_substring_regex(rest, rf"(:\d\d) ([A-Z]{{3,5}}|{_OFFSET})\b", r"\1")
    return clocks.fill_null(_parse(unzoned, ["mixed"]))


def _read_days(distinct: pa.Array, order: str) -> pa.Array:
    def words(pattern: str) -> pa.Array:
        return pc.replace_substring_regex(matching(distinct, pattern), r"[-/., ]+", " ")

    readings = [
        _parse(words(rf"^{_YEAR}\W\d\d?\W\d|(?i){_MONTH_NAME}.*\d"), _DATES),
        _parse(words(_MONTH), ["%Y %m", "%m %Y", "%YM%m"]),
        _parse(words(_IN_ORDER), ORDERS[order]),
    ]
    if any_match(distinct, r"\pL"):
        for pattern, rewritten, layout in _OTHER_FORMS:
            texts = pc.replace_substring_regex(matching(distinct, pattern), pattern, rewritten)
            readings.append(_parse(texts, [layout]))
    return pc.coalesce(*readings)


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
