"""Parts of a date, by the local clock of its column."""

import calendar
import datetime as dt
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.stored import require_sound, take
from gbtrees.features.expressions import Expression, Expressions, express_by_group
from gbtrees.features.formulas import FormulaWriter, ListedBlock, definitions_of, take_columns
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import CALENDAR, DAY_OF_MONTH, MONTH_AND_DAY, TIME_OF_DAY, WEEKDAY

PART_NAMES = {
    TIME_OF_DAY: "time of day",
    WEEKDAY: "weekday",
    DAY_OF_MONTH: "day of month",
    MONTH_AND_DAY: "month and day",
}
DAY = 86_400  # seconds


@dataclass(frozen=True, eq=False)
class CalendarParts(ListedBlock):
    """The second of the day, the weekday from 0, the day of the month, or 100 * month + day."""

    kind = "calendar"
    is_blank_with_column = True

    parts: Array  # int64: among `PART_NAMES`

    def write_formulas(self, writer: FormulaWriter) -> Array:
        places = writer.places(self.columns)
        writer.origins[places] = self._origins(writer.schema)
        return definitions_of(CALENDAR, places, self.parts)

    def express(self, ops: Expressions, chosen: Array) -> Expression:
        def express_part(part: int, is_part: Array) -> Expression:
            seconds = ops.columns(self.columns[chosen[is_part]])
            origins = self._origins(ops.schema)[chosen[is_part]]
            is_missing = ~(abs(seconds + origins) < 1e17)
            whole = seconds.put(is_missing, 0).floor().astype(np.int64) + origins
            return _express_part(whole, part).astype(np.float64).put(is_missing, np.nan)

        return express_by_group(ops, self.parts[chosen], express_part)

    def describe(self, schema: Schema, feature: int) -> str:
        return f"{PART_NAMES[self.parts[feature]]} of {super().describe(schema, feature)}"

    def threshold(self, schema: Schema, feature: int, edge: float, edges: Array) -> tuple[Any, str]:
        part = self.parts[feature]
        last = int(edge)
        if part == TIME_OF_DAY:
            time = dt.time(last // 3600, last // 60 % 60, last % 60)
            return time, str(time)
        if part == WEEKDAY:
            return calendar.day_name[last], calendar.day_name[last]
        if part == DAY_OF_MONTH:
            return last, str(last)
        month, day = divmod(last, 100)
        if day == 0:  # an edge between two months is on no day of either
            month -= 1
            day = 31
        day = min(day, calendar.monthrange(2000, month)[1])
        return f"{month:02}-{day:02}", f"{day} {calendar.month_name[month]}"

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema) -> Self:
        columns = take_columns(arrays, "columns", schema, ["datetime"])
        parts = take(arrays, "parts", "int64", columns.shape)
        require_sound(np.isin(parts, list(PART_NAMES)).all(), "a part of a date is out of range")
        return cls(columns, parts)

    def _origins(self, schema: Schema) -> Array:
        return np.array([schema.columns[column].origin for column in self.columns], np.float64)


def _express_part(seconds: Expression, part: int) -> Expression:
    time_of_day = seconds % DAY
    if part == TIME_OF_DAY:
        return time_of_day
    day = (seconds - time_of_day) // DAY
    if part == WEEKDAY:
        return (day + 3) % 7
    # Counted from 1 March of the year 0, so that leap days end their years and centuries.
    day = (day + 719468) % 146097
    day = (day - (day // 36524).minimum(3) * 36524) % 1461
    day -= (day // 365).minimum(3) * 365
    month = (day * 5 + 2) // 153
    day -= (month * 153 + 2) // 5 - 1
    return day if part == DAY_OF_MONTH else ((month + 2) % 12 + 1) * 100 + day
