"""Text that means the same although it is spelled otherwise: names and levels."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from gbtrees.data.cells import level_text
from gbtrees.data.parsing.texts import MARKERS, TRUTHS, map_texts
from gbtrees.data.spelling import composed

# The markers that pandas.read_csv takes for missing, among text too.
PANDAS_MARKERS = frozenset(
    ["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "-nan", "NULL", "null", "None"]
)


def folded(name: str) -> str:
    return composed(name).casefold()


def match_levels(texts: pa.ChunkedArray, levels: Sequence[str]) -> pa.ChunkedArray:
    """Return each text as the model spells it.

    "NA" is missing unless the model has it as a level.
    """
    known = {composed(level): level for level in levels} | {level: level for level in levels}
    are_numbers = all(_number_level(level) == level for level in levels)
    truths = {level.lower(): level for level in levels if level.lower() in TRUTHS}

    def match(text: str) -> str | None:
        if (level := known.get(text, known.get(composed(text)))) is not None:
            return level
        if text in MARKERS:
            return None
        return _number_level(text) or text if are_numbers else truths.get(text.lower(), text)

    return map_texts(texts, match)


def number_levels(texts: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Return the levels that numbers have in Python, unless some are not numbers, or two would
    merge.
    """
    levels = map_texts(texts, _number_level)
    return levels if pc.count_distinct(levels) == pc.count_distinct(texts) else None


def _number_level(text: str) -> str | None:
    """Return the level that the text would be, had it been read as a number."""
    if "_" in text:  # Python would read "1_2" as twelve
        return None
    for parse in (int, float, lambda text: TRUTHS[text.lower()]):
        try:
            return level_text(parse(text))
        except (KeyError, ValueError):
            continue
    return None
