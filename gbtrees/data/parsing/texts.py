"""Arrow arrays of text: the words that stand for a missing value, and work on distinct values."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

Texts = Any  # an Arrow array of strings, chunked or not

# A column's values under each *convention*, such as a decimal mark, with null where a text does not
# fit it. A column that needs no convention has the one key `ANY`.
Readings = dict[str, Any]
ANY = ""

_WORDS = ["NA", "N/A", "N.A.", "NaN", "NaT", "<NA>", "Null", "None", "Missing", "Unknown"]
_ERRORS = ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"]
MARKERS = frozenset(
    [spell(word) for word in _WORDS for spell in (str, str.lower, str.upper)]
    + [*_ERRORS, "-nan", "\\N", "?", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"]
)
TRUTHS = {"true": 1, "false": 0}

_GLANCE = 100


def as_texts(strings: Sequence[str]) -> Texts:
    """Return the strings without their padding, and with null for one that is blank or a marker."""
    try:
        texts = pa.array(strings, pa.large_string())
    except UnicodeError:  # half of a surrogate pair
        texts = pa.array([s.encode(errors="replace") for s in strings], pa.large_string())
    return without_markers(trimmed(texts))


def trimmed(texts: Texts) -> Texts:
    texts = pc.utf8_trim_whitespace(texts)
    return without(texts, pc.equal(texts, ""))


def without_markers(texts: Texts, markers: Collection[str] = MARKERS) -> Texts:
    """Return the texts with null in place of "NA" and its kin."""
    return without(texts, pc.is_in(texts, pa.array(list(markers), texts.type)))


def without(texts: Texts, mask: Any) -> Texts:
    return pc.if_else(mask, None, texts) if pc.any(mask).as_py() else texts


def matching(texts: Texts, pattern: str) -> Texts:
    """Return the texts with null in place of those that lack `pattern`."""
    return pc.if_else(pc.match_substring_regex(texts, pattern), texts, None)


def all_match(texts: Texts, pattern: str) -> bool:
    parts = (texts[:_GLANCE], texts)
    return all(pc.all(pc.match_substring_regex(p, pattern), min_count=0).as_py() for p in parts)


def any_match(texts: Texts, pattern: str) -> bool:
    return any(
        pc.any(pc.match_substring_regex(p, pattern)).as_py() for p in (texts[:_GLANCE], texts)
    )


def map_distinct(values: Any, convert: Callable[[pa.Array], pa.Array]) -> Any:
    """Return the result of `convert`, which sees each distinct value once."""
    distinct = values.drop_null().unique()
    return pc.take(convert(distinct), pc.index_in(values, distinct))


def map_texts(texts: Texts, convert: Callable[[str], str | None]) -> Texts:
    return map_distinct(texts, lambda d: pa.array(map(convert, d.to_pylist()), pa.string()))
