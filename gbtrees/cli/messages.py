"""What the commands say on standard error: a line at a time, and short."""

import difflib
import reprlib
import sys
from collections.abc import Collection

_LISTED = 12
_SHORTENER = reprlib.Repr()
_SHORTENER.maxstring, _SHORTENER.maxlevel = 80, 2


def say(message: str) -> None:
    print(" ".join(filter(None, map(str.strip, message.splitlines()))), file=sys.stderr)


def brief(value: object) -> str:
    return _SHORTENER.repr(value)


def listed(values: Collection[object]) -> str:
    shown = ", ".join(map(brief, list(values)[:_LISTED]))
    return shown if len(values) <= _LISTED else f"{shown} and {len(values) - _LISTED:,} more"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def nearest(word: str, options: Collection[str]) -> str:
    """Return the one of `options` that is most like `word`."""
    folded = {option.casefold(): option for option in options}
    return folded[difflib.get_close_matches(word[:200].casefold(), folded, 1, cutoff=0)[0]]
