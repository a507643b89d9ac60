"""Finding the level that a text means when it is spelled in another way.

A text is first compared without its padding and in one Unicode form. Only if that finds no level is
its letter case ignored too, so "Aa " is "Aa" in a column that also has "AA".
"""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence

BLANK_WORDS = ("nan", "None", "<NA>", "NaT")  # what `str` makes of missing values

# Marks of no width that editors and web pages leave at the ends of a text.
_INVISIBLE = "\ufeff\u200b\u200e\u200f\u2060"


def composed(text: str) -> str:
    """Return the text without padding, in the form that most programs would have written it.

    macOS stores an accent apart from its letter, and web pages have no-break spaces.
    """
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()


def unpadded(text: str) -> str:
    """Return the text in Unicode's form NFKC, without spaces or invisible marks at its ends."""
    return unicodedata.normalize("NFKC", text).strip().strip(_INVISIBLE).strip()


def caseless(text: str) -> str:
    """Return a form that is the same for the text and for its upper and lower case."""
    # Through capitals, since the dotless i of Turkish does not come back from them.
    return unicodedata.normalize("NFKC", unpadded(text).upper().casefold())


class Spellings:
    """An index of some levels by their other spellings."""

    def __init__(self, levels: Sequence[str]) -> None:
        self._by_unpadded: dict[str, list[int]] = defaultdict(list)
        self._by_caseless: dict[str, list[int]] = defaultdict(list)
        for code, level in enumerate(levels):
            self._by_unpadded[unpadded(level)].append(code)
            self._by_caseless[caseless(level)].append(code)

    def matches(self, text: str) -> list[int]:
        """Return the position of each level that is closest to `text`, if any is close."""
        return self._by_unpadded.get(unpadded(text)) or self._by_caseless.get(caseless(text), [])
