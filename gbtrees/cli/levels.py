"""Text that means the same although it is spelled otherwise: names, levels and missing values."""

import unicodedata
from collections.abc import Callable, Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from gbtrees.data.cells import level_text

_WORDS = ["NA", "N/A", "N.A.", "NaN", "NaT", "<NA>", "Null", "None", "Missing", "Unknown"]
_ERRORS = ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"]
MARKERS = frozenset(
    [spell(word) for word in _WORDS for spell in (str, str.lower, str.upper)]
    + [*_ERRORS, "-nan", "\\N", "?", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"]
)
# Those that pandas.read_csv takes for missing among text too.
PANDAS_MARKERS = frozenset(
    ["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "-nan", "NULL", "null", "None"]
)
TRUTHS = {"true": 1, "false": 0}


def without_markers(texts: pa.ChunkedArray, markers: Collection[str] = MARKERS) -> pa.ChunkedArray:
    """Null in place of "NA" and its kin."""
    is_marker = pc.is_in(texts, pa.array(list(markers), pa.string()))
    return pc.if_else(is_marker, None, texts) if pc.any(is_marker).as_py() else texts


def composed(text: str) -> str:
    """macOS stores an accent apart from its letter, and web pages have no-break spaces."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()


def folded(name: str) -> str:
    return composed(name).casefold()


def map_distinct(
    values: pa.ChunkedArray, convert: Callable[[pa.Array], pa.Array]
) -> pa.ChunkedArray:
    """`convert` applied to each distinct value once."""
    distinct = values.drop_null().unique()
    return pc.take(convert(distinct), pc.index_in(values, distinct))


def map_texts(texts: pa.ChunkedArray, convert: Callable[[str], str | None]) -> pa.ChunkedArray:
    return map_distinct(texts, lambda d: pa.array(map(convert, d.to_pylist()), pa.string()))


def match_levels(texts: pa.ChunkedArray, levels: Sequence[str]) -> pa.ChunkedArray:
    """Each text as the model spells it. "NA" is missing unless the model has it as a level."""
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
    """The levels that numbers have in Python, unless some are not numbers, or two would merge."""
    levels = map_texts(texts, _number_level)
    return levels if pc.count_distinct(levels) == pc.count_distinct(texts) else None


def _number_level(text: str) -> str | None:
    """The level that the text would be, had it been read as a number."""
    if "_" in text:  # Python would read "1_2" as twelve
        return None
    for parse in (int, float, lambda text: TRUTHS[text.lower()]):
        try:
            return level_text(parse(text))
        except (KeyError, ValueError):
            continue
    return None
