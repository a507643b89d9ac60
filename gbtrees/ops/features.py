"""From a block of input columns to the values of features.

The kernel knows a feature as three integers, ``(kind, first, second)``. The blocks of
`gbtrees.features.kinds` write those, and no other code reads them.

==========  =================================================================================
VALUE       column `first` as it is
INDICATOR   whether category column `first` has code `second`; missing for an unseen level, and
            for a blank unless `second` is the code for blanks
LOOKUP      slot `second` of encoder `first`: a statistic of a level or combination of levels
CALENDAR    part `second` of the date in column `first`
DIFFERENCE  column `first` less column `second`; likewise PRODUCT and RATIO
DISTANCE    the size of that difference, which is 0 only where the two are equal
TEXT        row `second` of the block, which the text model of column `first` has filled
LEVELS      the group that table `second` gives to the level of category column `first`. Groups
            have no order, so trees split them by sets
RANK        the same, where the table gives each level's place in the column's own order
==========  =================================================================================
"""

from typing import Annotated, Any, NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.runtime.intrinsics import stack_array
from gbtrees.ops.runtime.kernels import Scalar, inlined, kernel

VALUE, INDICATOR, LOOKUP, CALENDAR = range(4)
TEXT, LEVELS, RANK = range(8, 11)
# Model files store the codes of the operators and of the parts of a date.
DISTANCE, DIFFERENCE, PRODUCT, RATIO = range(4, 8)
TIME_OF_DAY, WEEKDAY, DAY_OF_MONTH, MONTH_AND_DAY = range(4)
MAX_COMBINED = 3  # category columns in one encoder

_GROUP_ROWS = 256
_DAY = 86400

ENCODER = np.dtype(
    [
        ("columns", np.int64, MAX_COMBINED),
        ("factors", np.int64, MAX_COMBINED),  # the key is the sum of factor * (code + 1); 0: unused
        ("first_key", np.int64),
        ("n_keys", np.int64),
        ("first_value", np.int64),  # its values are [slot, key], with one more key for the unseen
    ]
)


class Formulas(NamedTuple):
    """All that is needed to compute the features other than scores."""

    definitions: Array2[np.int32]  # [n_features, 3]
    origins: Array1[np.float64]  # [n_columns]
    encoders: Annotated[Array1[np.void], ENCODER]  # [n_encoders]
    keys: Array1[np.int64]  # ascending within an encoder
    statistics: Array1[np.float32]
    fills: Array2[np.float64]  # [n_columns, 2]: a blank as an operand, and as a divisor
    table_starts: Array1[np.int64]  # [n_tables + 1]
    tables: Array1[np.float32]  # a value for the unseen, for blanks, and for each level


@inlined
def _find_keys(formulas: Formulas, encoder: int, block: Array, start: int, places: Array) -> None:
    spec = formulas.encoders[encoder]
    keys = formulas.keys[spec.first_key : spec.first_key + spec.n_keys]
    is_complete = keys[len(keys) - 1] == len(keys) - 1
    for i in range(len(places)):
        key, is_known = 0, True
        for j in range(MAX_COMBINED):
            if spec.factors[j]:
                code = np.int64(block[spec.columns[j], start + i]) + 1
                key, is_known = key + code * spec.factors[j], is_known and bool(code >= 0)
        place, length = (min(max(key, 0), len(keys) - 1), 1) if is_complete else (0, len(keys))
        while length > 1:
            half = length >> 1
            place += half & ((keys[np.uintp(place + half)] - key - 1) >> 63)
            length -= half
        places[i] = place if is_known and keys[place] == key else len(keys)


@inlined
def _calendar_part(seconds: float, origin: float, part: int) -> Scalar:
    if not abs(seconds + origin) < 1e17:
        return np.nan
    day: Scalar
    day, second = divmod(np.int64(np.floor(seconds)) + np.int64(origin), _DAY)
    if part == TIME_OF_DAY:
        return second
    if part == WEEKDAY:
        return (day + 3) % 7
    # Counted from 1 March of the year 0, so that leap days end their years and centuries.
    day = (day + 719468) % 146097
    day -= min(day // 36524, 3) * 36524
    day %= 1461
    day -= min(day // 365, 3) * 365
    month = (5 * day + 2) // 153
    day -= (153 * month + 2) // 5 - 1
    return day if part == DAY_OF_MONTH else ((month + 2) % 12 + 1) * 100 + day


@inlined
def _combine(kind: int, lefts: Array, rights: Array, fills: Any, out: Array) -> None:
    for i in range(len(out)):
        left = lefts[i] if lefts[i] == lefts[i] else fills[0]
        right = rights[i] if rights[i] == rights[i] else fills[1]
        if kind == RATIO:
            out[i] = left / (right + 0.0)  # -0.0 is zero too
        else:
            out[i] = left - right if kind == DIFFERENCE else left * right


@inlined
def _compute(formulas: Formulas, definition: Array, block: Array, out: Array) -> None:
    """Write one feature, unless it is a lookup. Each kind has its own loop, to be vectorised."""
    kind, first, second = np.int64(definition[0]), definition[1], np.int64(definition[2])
    if kind == LOOKUP:
        return
    column = block[second if kind == TEXT else first]
    if kind == INDICATOR:
        for i in range(len(out)):
            out[i] = np.nan if column[i] < min(second, 0) else np.float64(column[i] == second)
    elif LEVELS <= kind <= RANK:
        table = formulas.tables[formulas.table_starts[second] :]
        for i in range(len(out)):
            out[i] = table[np.uintp(np.int64(column[i]) + 2)]
    elif kind == CALENDAR:
        for i in range(len(out)):
            out[i] = _calendar_part(column[i], formulas.origins[first], second)
    elif kind == DISTANCE:
        for i in range(len(out)):
            out[i] = abs(column[i] - block[second, i])
    elif DIFFERENCE <= kind <= RATIO:
        fills = formulas.fills[first, 0], formulas.fills[second, np.int64(kind == RATIO)]
        _combine(kind, column, block[second], fills, out)
    else:
        for i in range(len(out)):
            out[i] = column[i]


@inlined
def _look_up(formulas: Formulas, wanted: Array, block: Array, start: int, values: Array) -> None:
    places = stack_array(_GROUP_ROWS, np.uint64)
    found: Scalar = -1  # the encoder whose `places` are at hand
    for position in range(len(wanted)):
        definition = formulas.definitions[wanted[position]]
        out, encoder = values[position, start : start + _GROUP_ROWS], np.int64(definition[1])
        if definition[0] == LOOKUP:
            if found != encoder:
                _find_keys(formulas, encoder, block, start, places[: len(out)])
            spec, found = formulas.encoders[encoder], encoder
            statistics = formulas.statistics[spec.first_value + definition[2] * (spec.n_keys + 1) :]
            for i in range(len(out)):
                out[i] = statistics[places[i]]


@kernel
def compute_features(
    formulas: Formulas,
    wanted: Array1[np.int64],
    block: Array2[np.float64],
    values: Array2[np.float64],
) -> None:
    """Write features `wanted` (no scores) of ``block[column, row]`` to ``values[i, row]``."""
    for start in range(0, block.shape[1], _GROUP_ROWS):
        _look_up(formulas, wanted, block, start, values)
    for position in range(len(wanted)):
        _compute(formulas, formulas.definitions[wanted[position]], block, values[position])


@kernel
def compute_scores(
    term_starts: Array1[np.int64],
    terms: Array2[np.float32],
    buckets: Array2[np.uint8],
    values: Array2[np.float64],
) -> None:
    """Write the scores of ``buckets[input, row]`` to ``values[score, row]``.

    The terms are added in a fixed order, so a row's score does not depend on its batch.
    """
    for score in range(len(terms)):
        out = values[score]
        for i in range(len(out)):
            out[i] = 0
        for feature in range(len(term_starts) - 1):
            term = terms[score, term_starts[feature] :]
            column = buckets[feature]
            for i in range(len(out)):
                out[i] += term[column[i]]
