"""Arrow arrays of text: which are missing, which are codes, and which levels they stand for."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbtrees.data.schema import MARKERS, TRUTHS, composed, number_level

Texts = Any  # an Arrow array of strings, chunked or not

# A column's values under each *convention*, such as a decimal mark, with null where a text does not
# fit it. A column that needs no convention has the one key `ANY`.
Readings = dict[str, Any]
ANY = ""

# The markers that pandas.read_csv takes for missing, among words too.
PANDAS_MARKERS = frozenset(
    ["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "-nan", "NULL", "null", "None"]
)
GLANCE = 100  # texts that are tried first, which mostly spares a pass over all of them

_DIGITS = r"^\+?\d[\d ]*$"
_INTEGER = r"^[+-]?(0|[1-9]\d{0,17})([.,]00?)?$"


def is_text(values: Any) -> bool:
    dtype = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    return dtype in (pa.string(), pa.large_string())


def as_texts(strings: Sequence[str]) -> Texts:
    try:
        return pa.array(strings, pa.large_string())
    except UnicodeError:  # half of a surrogate pair
        return pa.array([string.encode(errors="replace") for string in strings], pa.large_string())


def cleaned(texts: Texts) -> Texts:
    """Return the texts without their padding, and with null for a blank or a marker."""
    return without_markers(trimmed(texts.cast(pa.large_string())))


def trimmed(texts: Texts) -> Texts:
    if _may_have_spaces(texts):
        texts = pc.utf8_trim_whitespace(texts)
    return without(texts, pc.equal(texts, ""))


def _may_have_spaces(texts: Texts) -> bool:
    """A look at the bytes is far quicker than trimming each cell of a column of numbers."""
    chunks = texts.chunks if isinstance(texts, pa.ChunkedArray) else [texts]
    if texts.type not in (pa.string(), pa.large_string()):
        return True
    buffers = filter(None, (chunk.buffers()[2] for chunk in chunks))
    # As signed bytes, those of characters other than ASCII's are negative.
    return any(np.frombuffer(buffer, np.int8).min() <= ord(" ") for buffer in buffers)


def without_markers(texts: Texts, markers: Collection[str] = MARKERS) -> Texts:
    """Return the texts with null in place of "NA" and its kin."""
    return without(texts, pc.is_in(texts, pa.array(list(markers), texts.type)))


def without(texts: Texts, mask: Any) -> Texts:
    return pc.if_else(mask, None, texts) if pc.any(mask).as_py() else texts


def narrowed(pattern: str, texts: Texts) -> str:
    """Return the pattern for these very texts. Its Unicode classes must be within brackets.

    Arrow compiles a pattern in each call, and each such class adds milliseconds to that.
    """
    if not pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        return pattern
    return pattern.replace(r"\pL", "A-Za-z").replace(r"\p{Sc}", "$")


def matching(texts: Texts, pattern: str) -> Texts:
    """Return the texts with null in place of those that lack `pattern`."""
    return pc.if_else(pc.match_substring_regex(texts, pattern), texts, None)


def all_match(texts: Texts, pattern: str) -> bool:
    matches = (pc.match_substring_regex(part, pattern) for part in (texts[:GLANCE], texts))
    return all(pc.all(mask, min_count=0).as_py() for mask in matches)


def any_match(texts: Texts, pattern: str) -> bool:
    matches = (pc.match_substring_regex(part, pattern) for part in (texts[:GLANCE], texts))
    return any(pc.any(mask).as_py() for mask in matches)


def map_distinct(values: Any, convert: Callable[[pa.Array], pa.Array]) -> Any:
    """Return the result of `convert`, which sees each distinct value once."""
    distinct = values.drop_null().unique()
    return pc.take(convert(distinct), pc.index_in(values, distinct))


def map_texts(texts: Texts, convert: Callable[[str], str | None]) -> Texts:
    return map_distinct(texts, lambda part: pa.array(map(convert, part.to_pylist()), pa.string()))


def are_codes(texts: Texts) -> bool:
    """Return whether the texts are digits that would lose something as numbers, as "007" does."""
    if not all_match(texts[:GLANCE], _DIGITS):
        return False
    # Patterns are slow, and comparisons can rule out most columns of whole numbers.
    lengths = pc.binary_length(texts)
    has_prefix = pc.and_(pc.less(texts, "1"), pc.greater(lengths, 1))
    if not pc.any(pc.or_(has_prefix, pc.greater_equal(lengths, 20))).as_py():
        return False
    return any_match(texts, r"^(0\d|\+\d{8}|\d{20})") and all_match(texts, _DIGITS)


def as_words(texts: Texts) -> Texts:
    """Return the texts in one Unicode form, whatever they look like."""
    return texts if pc.all(pc.string_is_ascii(texts)).as_py() else map_texts(texts, composed)


def as_levels(texts: Texts) -> Texts:
    """Return a declared category, in which 3.0 and True are the levels that they are in Python."""
    present = without_markers(texts)
    if not are_codes(present):
        levels = map_texts(present, number_level)
        if pc.count_distinct(levels) == pc.count_distinct(present):
            return levels  # all are numbers, and no two have merged
    return as_words(texts)


def as_labels(texts: Texts) -> Any:
    """Return classes or groups: integers or booleans if all of them are, and else words."""
    present = without_markers(texts)
    if present.null_count < len(present):
        if all_match(present, _INTEGER):
            return pc.replace_substring_regex(present, r"^\+|[.,]0*$", "").cast(pa.int64())
        if all_match(present, r"^(True|False)$"):  # written out again, they are spelled the same
            return present.cast(pa.bool_())
    return as_words(texts)


def match_levels(texts: Texts, levels: Sequence[str]) -> Texts:
    """Return each text as `levels` spell it. "NA" is missing unless it is one of them."""
    known = {composed(level): level for level in levels} | {level: level for level in levels}
    are_numbers = all(number_level(level) == level for level in levels)
    truths = {level.lower(): level for level in levels if level.lower() in TRUTHS}

    def match(text: str) -> str | None:
        if (level := known.get(text, known.get(composed(text)))) is not None:
            return level
        if text in MARKERS:
            return None
        if are_numbers:
            return number_level(text) or text
        return truths.get(text.lower(), text)

    return map_texts(texts, match)


def changed_by_pandas(texts: Texts) -> Collection[str]:
    """Return the levels that `pandas.read_csv` would take for missing, or rob of their zeros."""
    levels = texts.drop_null().unique()
    if are_codes(levels):
        return matching(levels, "^0.").drop_null().to_pylist()
    is_marker = pc.is_in(levels, pa.array(list(PANDAS_MARKERS), levels.type))
    return set(levels.filter(is_marker).to_pylist())
