"""Parts of a date, by the local clock of its column."""

import calendar
import datetime as dt
from typing import Any

from gbtrees.data.libraries import sparse
from gbtrees.data.schema import Schema
from gbtrees.features.feature_set import Definition, Features
from gbtrees.features.kinds.kind import FeatureKind, column_kind
from gbtrees.ops import features as kinds

_PARTS = {
    kinds.TIME_OF_DAY: "time of day",
    kinds.WEEKDAY: "weekday",
    kinds.DAY_OF_MONTH: "day of month",
    kinds.MONTH_AND_DAY: "month and day",
}


class CalendarPart(FeatureKind, code=kinds.CALENDAR):
    """`second` is the part."""

    def derived(self, schema: Schema, j: int) -> list[Definition]:
        """These need no probe: they pay on later dates, which a random hold-out does not show."""
        is_date = schema.columns[j].kind == "datetime"
        return [(self.code, j, part) for part in kinds.CALENDAR_PARTS if is_date]

    def is_sound(self, features: Features, first: int, second: int) -> bool:
        return column_kind(features, first) == "datetime" and second in kinds.CALENDAR_PARTS

    def name(self, features: Features, feature: int, shares: "sparse.csr_array") -> str:
        part = _PARTS[features.definitions[feature, 2]]
        return f"{part} of {super().name(features, feature, shares)}"

    def threshold(self, features: Features, feature: int, edge: float) -> tuple[Any, str]:
        return _calendar_threshold(int(features.definitions[feature, 2]), int(edge))


def _calendar_threshold(part: int, last: int) -> tuple[Any, str]:
    if part == kinds.TIME_OF_DAY:
        time = dt.time(last // 3600, last // 60 % 60, last % 60)
        return time, str(time)
    if part == kinds.WEEKDAY:
        return calendar.day_name[last], calendar.day_name[last]
    if part == kinds.DAY_OF_MONTH:
        return last, str(last)
    month, day = divmod(last, 100)  # an edge between two months is on no day of either
    if day == 0:
        month, day = month - 1, 31
    day = min(day, calendar.monthrange(2000, month)[1])
    return f"{month:02}-{day:02}", f"{day} {calendar.month_name[month]}"
