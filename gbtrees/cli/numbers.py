"""Numbers as people write them.

A column's *readings* are its values under each convention, with null where one does not apply.
Here the conventions are the decimal marks. A column that needs none has the one key `ANY`.
"""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from gbtrees.cli.levels import TRUTHS, map_texts

Readings = dict[str, pa.ChunkedArray]
ANY = ""

_GLANCE = 100
_MAYBE_THOUSANDS = r"^[+-]?(\d{1,3}|[1-9]\d{0,2}\.\d{3})$"
_CURRENCY = re.compile(r"^([+-]?)[$€£¥₹₩] ?| ?[$€£¥₹₩]$")
_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
_LOOKALIKES = str.maketrans("\N{MINUS SIGN}\N{RIGHT SINGLE QUOTATION MARK}", "-'")
_DECORATED = r"[^\d.,+-]|-$"
_THOUSANDS = {".": ", '", ",": ". '"}  # by the decimal mark


def read_numbers(texts: pa.ChunkedArray, mark: str | None = None) -> Readings:
    if mark:
        return _read_written(texts, mark)
    try:
        floats = texts.cast(pa.float64())
    except pa.ArrowInvalid:
        return _read_written(texts, _THOUSANDS)
    if any(pc.any(pc.match_substring(part, ".")).as_py() for part in (texts[:_GLANCE], texts)):
        if all_match(texts, _MAYBE_THOUSANDS):
            return {".": floats, ",": pc.replace_substring(texts, ".", "").cast(pa.float64())}
        return {".": floats}
    with suppress(pa.ArrowInvalid):
        return {ANY: texts.cast(pa.int64())}  # exact past 2**53
    return {ANY: floats}


def are_codes(texts: pa.ChunkedArray) -> bool:
    """Whether the texts are digits that would lose something as numbers: "007", or too many."""
    if not all_match(texts[:_GLANCE], r"^\d+$"):
        return False
    longest_plain = pc.if_else(pc.starts_with(texts, "0"), 1, 19)
    is_longer = pc.greater(pc.binary_length(texts), longest_plain)
    return bool(pc.any(is_longer).as_py()) and all_match(texts, r"^\d+$")


def all_match(texts: pa.ChunkedArray, pattern: str) -> bool:
    parts = (texts[:_GLANCE], texts)
    return all(pc.all(pc.match_substring_regex(p, pattern), min_count=0).as_py() for p in parts)


def _read_written(texts: pa.ChunkedArray, marks: Iterable[str]) -> Readings:
    decorated = pc.if_else(pc.match_substring_regex(texts, _DECORATED), texts, None)
    texts = pc.coalesce(map_texts(decorated, _undecorated), texts)
    return {mark: _read_marked(texts, mark) for mark in marks}


def _read_marked(texts: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    gap = f"[{_THOUSANDS[mark]}]"
    whole = rf"\d+|[1-9]\d{{0,2}}({gap}\d{{3}})+"
    if mark == ".":
        whole += r"|[1-9]\d?(,\d\d)+,\d{3}"  # lakhs and crores
    number = rf"^[+-]?((({whole})([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d{{1,4}})?|inf|infinity)$"
    texts = pc.if_else(pc.match_substring_regex(texts, number), texts, None)
    for separator in _THOUSANDS[mark]:
        texts = pc.replace_substring(texts, separator, "")
    return pc.replace_substring(texts, mark, ".").cast(pa.float64())


def _undecorated(text: str) -> str:
    """Without currency, with any minus in front, and with a percentage as an exponent."""
    text = text.lower()
    if text in TRUTHS:
        return str(TRUTHS[text])
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_LOOKALIKES)
    if negative := _NEGATIVE.fullmatch(text):
        text = "-" + (negative[1] or negative[2])
    return f"{text[:-1].rstrip()}e-2" if text.endswith("%") else _CURRENCY.sub(r"\1", text)
