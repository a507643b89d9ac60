"""The texts by which an exported model knows a level, in a runtime that cannot normalise text."""

import unicodedata
from contextlib import suppress

import numpy as np

from gbtrees.data.cells import level_text
from gbtrees.data.schema import Column, unpadded

_CASES = (str, str.lower, str.upper, str.title, str.capitalize, str.casefold)
_BOOLEANS = {"False": "0", "false": "0", "True": "1", "true": "1"}


def usual_spellings(level: str) -> list[str]:
    """Return a level without its padding, in the usual cases and Unicode forms."""
    texts = (
        unicodedata.normalize(form, case(text))
        for text in dict.fromkeys([level.strip(), unpadded(level)])
        for case in _CASES
        for form in ("NFC", "NFD")
    )
    return list(dict.fromkeys(texts))


def numbers_of(column: Column) -> np.ndarray | None:
    """Return a category's levels as float64, if that is what they all are."""
    with suppress(ValueError):
        numbers = [float(level) for level in column.levels]
        if tuple(map(level_text, numbers)) == column.levels and "nan" not in column.levels:
            return np.array(numbers)
    return None


def number_spellings(column: Column) -> dict[str, int]:
    """Return the codes of levels that are numbers or booleans, by what a program makes of them.

    That may be "3.0" or "3.00" for "3", and "true" for "1" or for "yes".
    """
    if numbers_of(column) is None:
        booleans = column.boolean_codes
        return {form: code for text, code in booleans.items() for form in usual_spellings(text)}
    codes = column.level_codes
    spellings = {text: codes[level] for text, level in _BOOLEANS.items() if level in codes}
    for level, code in codes.items():
        number = float(level)
        texts = (repr(number), f"{number:.1f}", f"{number:.2f}")
        spellings |= {text: code for text in texts if float(text) == number}
    return spellings
