"""From texts to tokens: words, pairs of words, and runs of characters. Each is a 31-bit hash.

This is a stored format, and ONNX graphs repeat it: never change a meaning.

An *alphabet* gives each character a code. Letter case and Latin accents make no difference. Any
character that it lacks is a gap between words. In a script without spaces, and among symbols, each
character is a word by itself. In a column of tags, only `TAG_SEPARATOR` is a gap.
"""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array

# A text's tokens: its words and their pairs, those and its runs of characters, or its tags.
Style = Literal["words", "characters", "tags"]

TAG_SEPARATOR = "|"
GAP, IGNORED = 0, -1  # any other code is twice a code point, plus 1 if it is a word by itself

MODULUS = 2**31 - 1
PLACE_FACTORS = np.array([pow(1_103_515_245, i + 1, MODULUS) for i in range(32)])
PAIR_FACTOR, RUN_FACTOR = 950_706_376, 742_938_285
RUN_LENGTHS = (3, 4)

_CHUNK_CHARACTERS = 1 << 18
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "HANGUL")


class Tokens(NamedTuple):
    """Every occurrence of a token in some texts."""

    texts: Array  # the number of its text
    hashes: Array
    words: Array  # ``[2, token]``: its first word and its last, numbered across the texts
    spans: Array  # ``[2, word]``: where a word starts and stops in its text
    lengths: Array  # of each text, in the characters that count


def code_of(character: str, style: Style) -> int:
    """Return the code that a character gets if it is in an alphabet."""
    category, folded = unicodedata.category(character), character.upper().casefold()
    if "\u0300" <= character <= "\u036f" or "\ufe00" <= character <= "\ufe0f":  # accents, variants
        return IGNORED
    name = unicodedata.name(character, "")
    if name.startswith(("LATIN", "GREEK", "CYRILLIC", "FULLWIDTH")):
        folded = unicodedata.normalize("NFKD", folded)
    if style == "tags":
        return GAP if character == TAG_SEPARATOR or category[0] == "C" else 2 * ord(folded[0])
    if category[0] == "S" or character in "!?%#@" or name.startswith(_UNSPACED):
        return 2 * ord(character) + 1
    return 2 * ord(folded[0]) if category[0] in "LMN" else GAP


def alphabet_of(characters: Iterable[str], style: Style) -> dict[str, int]:
    """Return the codes of some characters, and of their other forms, apart from gaps."""
    codes = {code_of(character, style) for character in characters}
    forms = {
        form for one in characters for form in (one, one.lower(), one.upper()) if len(form) == 1
    }
    forms |= set(map(chr, range(0x370)))  # Latin letters and accents
    found = ((form, code_of(form, style)) for form in sorted(forms))
    return {form: code for form, code in found if code == IGNORED or (code and code in codes)}


def code_table(alphabet: dict[str, int]) -> Array:
    """Return the code of each code point. The last entry stands for all higher ones."""
    points = np.array([ord(character) for character in alphabet], np.int64)
    table = np.full(points.max(initial=0) + 2, GAP, np.int64)
    table[points] = list(alphabet.values())
    return table


def code_points(texts: Sequence[str]) -> tuple[Array, Array]:
    """Return the texts end to end, each between two nulls, and the text that each point is in."""
    joined = "\0" + "\0\0".join(texts) + "\0"
    sizes = np.fromiter(map(len, texts), np.int64, len(texts)) + 2
    points = np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), "<u4")
    return points, np.repeat(np.arange(len(texts)), sizes)


def chunks_of(texts: Sequence[str]) -> Iterator[slice]:
    """Yield runs of the texts that are short enough to be worked on at once."""
    ends, start = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + 2), 0
    while start < len(texts):
        stop = max(int(ends.searchsorted(ends[start] + _CHUNK_CHARACTERS)), start + 1)
        yield slice(start, stop)
        start = stop


def tokenize(texts: Sequence[str], table: Array, style: Style) -> Tokens:
    points, owners = code_points(texts)
    codes = table.take(points, mode="clip")
    places = np.flatnonzero(codes != IGNORED)
    is_gap, kept_owners = codes[places] == GAP, owners[places]
    is_repeat = is_gap[1:] & is_gap[:-1] & (kept_owners[1:] == kept_owners[:-1])
    places = places[np.append(True, ~is_repeat)]
    text_starts = owners.searchsorted(np.arange(len(texts)))
    codes, owners = codes[places], owners[places]

    previous, is_letter = np.append(GAP, codes[:-1]), codes != GAP
    is_start = is_letter & ((previous == GAP) | ((codes | previous) & 1 == 1))
    starts, word_at = np.flatnonzero(is_start), (np.cumsum(is_start) - 1).clip(0)
    lengths = np.bincount(owners[is_letter], minlength=len(texts))
    if not len(starts):
        return Tokens(starts, starts, np.empty((2, 0), int), np.empty((2, 0), int), lengths)
    factors = PLACE_FACTORS[(np.arange(len(codes)) - starts[word_at]) % len(PLACE_FACTORS)]
    hashes = np.add.reduceat(codes * factors % MODULUS, starts) % MODULUS
    stops = starts + np.add.reduceat(is_letter, starts, dtype=np.int64)
    spans = np.stack([places[starts], places[stops]]) - text_starts[owners[starts]] - 1

    words = np.arange(len(starts))
    found = [(hashes, words, words)]
    if style != "tags":
        first = np.flatnonzero(owners[starts[1:]] == owners[starts[:-1]])
        found.append(
            ((hashes[first] * PAIR_FACTOR + hashes[first + 1]) % MODULUS, first, first + 1)
        )
    runs = codes + 1
    for length in range(2, max(RUN_LENGTHS) + 1 if style == "characters" else 0):
        runs = (runs[:-1] * RUN_FACTOR + codes[length - 1 :]) % MODULUS
        if length in RUN_LENGTHS:
            first = np.flatnonzero(owners[: len(runs)] == owners[length - 1 :])
            found.append((runs[first], word_at[first + 1], word_at[first + length - 2]))
    hashes, firsts, lasts = map(np.concatenate, zip(*found, strict=True))
    return Tokens(owners[starts][firsts], hashes, np.stack([firsts, lasts]), spans, lengths)


def distinct_pairs(texts: Array, hashes: Array) -> tuple[Array, Array]:
    """Return each pair of a text and a token once, in order."""
    keys = np.sort(texts << 31 | hashes)
    keys = keys[np.diff(keys, prepend=-1) > 0]
    return keys >> 31, keys & MODULUS
