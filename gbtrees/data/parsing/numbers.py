"""Numbers as people write them. The conventions are the decimal marks."""

import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbtrees.data.parsing.texts import (
    ANY,
    GLANCE,
    Readings,
    Texts,
    all_match,
    any_match,
    map_texts,
    matching,
    narrowed,
    trimmed,
)
from gbtrees.data.schema import TRUTHS

DECIMAL_MARKS = (".", ",")

_THOUSANDS = {".": ", '", ",": ". '"}  # by the decimal mark
_MAYBE_THOUSANDS = r"^[+-]?(\d{1,3}|[1-9]\d{0,2}\.\d{3})$"
_LOOKALIKES = {"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"}
_PARTS = (
    r"^(?P<open>\(?)(?P<sign>[+-]?)(?P<before>[A-Z]{0,3}[\p{Sc}]|[A-Z]{3}|Rs\.?|kr\.?|) ?"
    r"(?P<inner_sign>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?[.,]?(?:[eE][+-]?\d{1,4})?|(?i:inf|infinity))"
    r"(?P<last_sign>-?) ?(?P<after>[\pL\p{Sc}%°][\pL\d°/.^]{0,11}(?: [\pL]{1,8}\.?)?|)"
    r"(?P<close>\)?)$"
)
_PLURAL = r"([\pL][\pL])(s\.?|\.)$"
_SYMBOL = r"^(\p{Sc}|%)$"  # of a unit that may be left out
_MULTIPLIERS = ("k", "m", "b", "bn")  # "950" beside "1.2k" is not in thousands
_ROWS_PER_LABEL = 4
_MOST_COUNTED_LABELS = 20


class _Quantities(NamedTuple):
    """Texts, each cut into a number and its unit."""

    numbers: Texts  # with any minus in front, and with a percentage as an exponent
    units: Texts  # in lower case and in the singular; "" for none


def read_numbers(texts: Texts, mark: str | None = None, unit: str = "") -> Readings:
    """Return the readings by each decimal mark, or by the one given. Texts may have the `unit`."""
    if not (mark or unit) and (readings := read_plain_numbers(texts)):
        return readings
    numbers, units = _split(texts)
    fits = pc.equal(units, unit) if unit else pc.match_substring_regex(units, _SYMBOL)
    is_bare = pc.equal(units, "")
    if unit in _MULTIPLIERS:
        is_bare = pc.and_(is_bare, pc.equal(numbers, "0"))
    numbers = pc.if_else(pc.or_(fits, is_bare), numbers, None)
    marks = mark or ("." if _has_thousands_commas(numbers) else _THOUSANDS)
    return {mark: _read_marked(numbers, mark) for mark in marks}


def read_plain_numbers(texts: Texts) -> Readings:
    """Return the readings if every text is a number as programs write them, and else none."""
    glance = texts[:GLANCE]  # since a cast that fails is slow
    try:
        glance.cast(pa.float64())
        if all_match(glance, r"^-?\d{1,19}$"):
            with suppress(pa.ArrowInvalid):
                return {ANY: texts.cast(pa.int64())}  # exact past 2**53
        floats = texts.cast(pa.float64())
    except pa.ArrowInvalid:
        return {}
    if not any(pc.any(pc.match_substring(part, ".")).as_py() for part in (glance, texts)):
        return {ANY: floats}
    if all_match(texts, _MAYBE_THOUSANDS):
        return {".": floats, ",": pc.replace_substring(texts, ".", "").cast(pa.float64())}
    return {".": floats}


def find_unit(texts: Texts) -> str | None:
    """Return the usual unit or currency of the numbers: "" for none, and None for several."""
    if not any_match(texts, r"[^\d.,' ()+-]"):
        return ""
    units = _split(texts).units.drop_null()
    named = units.filter(pc.not_equal(units, ""))
    n_bare = len(units) - len(named)
    if not len(named) or len(named) <= 1 < n_bare or 9 * len(named) <= n_bare:
        return ""  # a few slips are for the caller to find unread
    unit, count = Counter(named.to_pylist()).most_common(1)[0]
    may_be_bare = all_match(pa.array([unit]), _SYMBOL) or n_bare <= 1  # as zero often is
    is_meant = may_be_bare and 10 * count >= 9 * len(named)
    return unit if is_meant and not all_match(texts, r"^\d+[A-Z]$") else None


def have_units(texts: Texts) -> pa.Array:
    """Return whether each text is a number with some unit."""
    return pc.not_equal(_split(texts).units, "").fill_null(False)


def ends_with_sum(texts: Texts) -> bool:
    """Return whether, by some reading, the last number is the sum of the others and is not 0.

    One that only repeats the single number among zeros, as a flag may, shows no sum.
    """
    for reading in read_numbers(trimmed(texts)).values():
        numbers = np.nan_to_num(reading.to_numpy())
        terms = numbers[:-1]
        has_terms = np.count_nonzero(terms) >= min(len(terms), 2)
        if has_terms and numbers[-1] != 0 and np.isclose(terms.sum(), numbers[-1], rtol=1e-4):
            return True
    return False


def look_like_phone_numbers(texts: Texts) -> bool:
    """Return whether the texts are digits, all of one length that is about a phone number's."""
    if not all_match(texts, r"^\d[\d ]*$"):
        return False
    lengths = pc.binary_length(pc.replace_substring(texts.drop_null(), " ", "")).unique()
    return len(lengths) == 1 and 9 <= lengths[0].as_py() <= 15


def look_like_labels(texts: Texts, unit: str, n_rows: int) -> bool:
    """Return whether distinct texts, which are all numbers, may as well be the names of levels.

    A few counts of something may be, as "2 bed" is. So may whole numbers that repeat, unless a
    marker such as "?" explains why they are text: someone made them so.
    """
    if unit[:1].isalpha():
        return len(texts) <= _MOST_COUNTED_LABELS and all_match(texts, r"^\d+ ?\pL")
    if n_rows < _ROWS_PER_LABEL * len(texts):
        return False
    return look_like_versions(texts) or (not texts.null_count and all_match(texts, r"^-?\d+$"))


def look_like_versions(texts: Texts) -> bool:
    """No way of writing decimals gives both "3.9" and "3.10", with its needless zero."""
    return any_match(texts, r"^\d+\.[1-9]0$") and any_match(texts, r"^\d+\.\d$")


def _split(texts: Texts) -> _Quantities:
    texts = texts.cast(pa.string())
    if not pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        texts = pc.utf8_normalize(texts, "NFKC")
        for lookalike, plain in _LOOKALIKES.items():
            texts = pc.replace_substring(texts, lookalike, plain)
    truths = pc.index_in(pc.ascii_lower(texts), pa.array(list(TRUTHS)))
    parts = pc.extract_regex(pc.coalesce(truths.cast(pa.string()), texts), narrowed(_PARTS, texts))
    opening, sign, before, inner_sign, digits, last_sign, after, closing = parts.flatten()
    brackets = pc.replace_substring(_joined(opening, closing), "()", "-")
    exponent = pc.if_else(pc.equal(after, "%"), "e-2", "")
    numbers = _joined(brackets, sign, inner_sign, last_sign, pc.ascii_lower(digits), exponent)
    units = pc.utf8_lower(_joined(map_texts(before, _as_currency), after))
    return _Quantities(numbers, pc.replace_substring_regex(units, narrowed(_PLURAL, units), r"\1"))


def _joined(*parts: Texts) -> Texts:
    return pc.binary_join_element_wise(*parts, "")


def _as_currency(prefix: str) -> str | None:
    """Letters before a number make it a code, as in "SKU 12", unless they name a currency."""
    if not re.fullmatch(r"[A-Z]{3}", prefix):
        return prefix
    from babel.numbers import is_currency

    return prefix if is_currency(prefix) else None


def _has_thousands_commas(numbers: Texts) -> bool:
    """No way of writing decimals gives both "987" and "1,230", with its needless zero."""
    has_both = any_match(numbers, r"^-?\d+$") and any_match(numbers, r",\d\d0$")
    return has_both and all_match(numbers, r"^-?\d{1,3}(,\d{3})*$")


def _read_marked(texts: Texts, mark: str) -> pa.Array:
    gap = f"[{_THOUSANDS[mark]}]"
    whole = rf"\d+|[1-9]\d{{0,2}}({gap}\d{{3}})+"
    if mark == ".":
        whole += r"|[1-9]\d?(,\d\d)+,\d{3}"  # lakhs and crores
    number = rf"^[+-]?((({whole})([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d{{1,4}})?|inf|infinity)$"
    texts = matching(texts, number)
    for separator in _THOUSANDS[mark]:
        texts = pc.replace_substring(texts, separator, "")
    return pc.replace_substring(texts, mark, ".").cast(pa.float64())
