"""A text model: from the words of a value to a few floats that trees can split on.

This is a stored format, and ONNX graphs repeat it: never change a meaning.

The floats are, in order: a *score* for each statistic of the target, which is a linear model of the
text's TF-IDF vector; whether the text has each of a few telling words; its length; and the first
number in it. A missing value has none of them. Sums are of integers, so a text has the same floats
in any batch, and in an ONNX graph.

A *token* is a word, a pair of words or a run of characters, as a 31-bit hash. An *alphabet* gives
each character a code. Letter case and Latin accents make no difference. Any character that it lacks
is a gap between words. In a script without spaces, and among symbols, each character is a word by
itself. In a column of tags, only `TAG_SEPARATOR` is a gap.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np

from gbtrees.ops.arrays import Array

# A text's tokens: its words and their pairs, those and its runs of characters, or its tags.
Style = Literal["words", "characters", "tags"]

TAG_SEPARATOR = "|"
GAP = 0
IGNORED = -1  # any other code is twice a code point, plus 1 if it is a word by itself

MODULUS = 2**31 - 1
PLACE_FACTORS = np.array([pow(1_103_515_245, i + 1, MODULUS) for i in range(32)])
PAIR_FACTOR = 950_706_376
RUN_FACTOR = 742_938_285
RUN_LENGTHS = (3, 4)
NUMBER = r"-?[0-9]{1,15}(?:\.[0-9]{1,9})?"
LARGEST = 2**31 - 1  # of a stored integer

_NUMBER = re.compile(NUMBER)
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
    category = unicodedata.category(character)
    folded = character.upper().casefold()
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
    forms = {case(character) for character in characters for case in (str, str.lower, str.upper)}
    forms |= set(map(chr, range(0x370)))  # Latin letters and accents
    coded = ((form, code_of(form, style)) for form in sorted(forms) if len(form) == 1)
    return {form: code for form, code in coded if code == IGNORED or (code and code in codes)}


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
    ends = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + 2)
    start = 0
    while start < len(texts):
        stop = max(int(ends.searchsorted(ends[start] + _CHUNK_CHARACTERS)), start + 1)
        yield slice(start, stop)
        start = stop


def tokenize(texts: Sequence[str], table: Array, style: Style) -> Tokens:
    points, owners = code_points(texts)
    codes = table.take(points, mode="clip")
    places = np.flatnonzero(codes != IGNORED)
    is_gap = codes[places] == GAP
    is_repeat = is_gap[1:] & is_gap[:-1] & (np.diff(owners[places]) == 0)
    places = places[np.append(True, ~is_repeat)]
    text_starts = owners.searchsorted(np.arange(len(texts)))
    codes = codes[places]
    owners = owners[places]

    previous = np.append(GAP, codes[:-1])
    is_letter = codes != GAP
    is_start = is_letter & ((previous == GAP) | ((codes | previous) & 1 == 1))
    starts = np.flatnonzero(is_start)
    word_at = (np.cumsum(is_start) - 1).clip(0)
    lengths = np.bincount(owners[is_letter], minlength=len(texts))
    if not len(starts):
        return Tokens(starts, starts, np.empty((2, 0), int), np.empty((2, 0), int), lengths)
    factors = PLACE_FACTORS[(np.arange(len(codes)) - starts[word_at]) % len(PLACE_FACTORS)]
    hashes = np.add.reduceat(codes * factors % MODULUS, starts) % MODULUS
    stops = starts + np.add.reduceat(is_letter, starts, dtype=np.int64)
    spans = np.stack([places[starts], places[stops]]) - text_starts[owners[starts]] - 1

    words = np.arange(len(starts))
    groups = [(hashes, words, words)]  # of tokens, each with its first word and its last
    if style != "tags":
        first = np.flatnonzero(owners[starts[1:]] == owners[starts[:-1]])
        pairs = (hashes[first] * PAIR_FACTOR + hashes[first + 1]) % MODULUS
        groups.append((pairs, first, first + 1))
    if style == "characters":
        runs = codes + 1
        for length in range(2, max(RUN_LENGTHS) + 1):
            runs = (runs[:-1] * RUN_FACTOR + codes[length - 1 :]) % MODULUS
            if length in RUN_LENGTHS:
                first = np.flatnonzero(owners[: len(runs)] == owners[length - 1 :])
                groups.append((runs[first], word_at[first + 1], word_at[first + length - 2]))
    hashes, firsts, lasts = map(np.concatenate, zip(*groups, strict=True))
    return Tokens(owners[starts][firsts], hashes, np.stack([firsts, lasts]), spans, lengths)


def distinct_pairs(texts: Array, hashes: Array) -> tuple[Array, Array]:
    """Return each pair of a text and a token once, in order."""
    keys = np.sort(texts << 31 | hashes)
    keys = keys[np.diff(keys, prepend=-1) > 0]
    return keys >> 31, keys & MODULUS


@dataclass(frozen=True, eq=False)
class Text:
    """The learned text model of one column."""

    style: Style
    alphabet: dict[str, int]
    hashes: Array  # int64 [n_tokens], ascending: the vocabulary
    squares: Array  # int64 [n_tokens]: of each token's inverse document frequency
    weights: Array  # int64 [n_scores, n_tokens]: a score is their sum over the root of the squares'
    flags: dict[str, int]  # the telling words, and their places in the vocabulary

    @property
    def width(self) -> int:
        return len(self.weights) + len(self.flags) + 2

    @property
    def reads_digits(self) -> bool:
        """Whether digits count. If not, trees have no use for the first number either."""
        return any(map(str.isdigit, self.alphabet))

    def names(self, column: str) -> list[str]:
        """Return what each of the floats is, in words."""
        scores = [f"text score {k + 1} of {column}" for k in range(len(self.weights))]
        if len(scores) == 1:
            scores = [f"text score of {column}"]
        flags = [f"{column} has {word!r}" for word in self.flags]
        return [*scores, *flags, f"length of {column}", f"first number in {column}"]

    def values(self, texts: Sequence[str]) -> Array:
        """Return float64 ``[width, len(texts)]``."""
        values = np.zeros((self.width, len(texts)))
        for chunk in chunks_of(texts):
            tokens = self.tokenize(texts[chunk])
            block = values[:, chunk]
            places = self.places(tokens.hashes)
            owners, places = distinct_pairs(tokens.texts[places >= 0], places[places >= 0])
            norms = np.sqrt(np.bincount(owners, self.squares[places], block.shape[1]).clip(1))
            for k, weights in enumerate(self.weights):
                block[k] = np.bincount(owners, weights[places], block.shape[1]) / norms
            slots = self._flag_slots[places]
            block[slots[slots > 0], owners[slots > 0]] = 1
            block[-2] = tokens.lengths
        values[-1] = first_numbers(texts)
        return values

    def tokenize(self, texts: Sequence[str]) -> Tokens:
        return tokenize(texts, self._table, self.style)

    def places(self, hashes: Array) -> Array:
        """Return where in the vocabulary each token is, or -1."""
        places = self.hashes.searchsorted(hashes).clip(max=len(self.hashes) - 1)
        return np.where(self.hashes[places] == hashes, places, -1)

    @cached_property
    def _table(self) -> Array:
        return code_table(self.alphabet)

    @cached_property
    def _flag_slots(self) -> Array:
        slots = np.zeros(len(self.hashes), np.int64)
        slots[list(self.flags.values())] = len(self.weights) + np.arange(len(self.flags))
        return slots

    def to_dict(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name).tolist() for name in ("hashes", "squares", "weights")}
        alphabet = [[ord(character), code] for character, code in self.alphabet.items()]
        return {"style": self.style, "alphabet": alphabet, "flags": [*self.flags.items()], **arrays}

    @classmethod
    def from_dict(cls, data: Any) -> Self:
        """Rebuild a model from `to_dict`'s data, or raise an error if it is not sound."""
        hashes = _integers(data["hashes"], n_axes=1, least=0)
        squares = _integers(data["squares"], n_axes=1, least=0)
        weights = _integers(data["weights"], n_axes=2, least=-LARGEST)
        alphabet = _integers(data["alphabet"], n_axes=2, least=-1)
        flags = dict(data["flags"])
        if not (
            data["style"] in get_args(Style)
            and (np.diff(hashes) > 0).all()
            and len(hashes) == len(squares) == weights.shape[1]
            and alphabet[:, 0].min() > 0
            and all(type(word) is str and type(place) is int for word, place in flags.items())
            and all(0 <= place < len(hashes) for place in flags.values())
        ):
            raise ValueError("the parts of a text model do not fit together")
        letters = {chr(point): code for point, code in alphabet.tolist()}
        return cls(data["style"], letters, hashes, squares, weights, flags)


def first_numbers(texts: Sequence[str]) -> Array:
    matches = map(_NUMBER.search, texts)
    return np.fromiter((float(m[0]) if m else np.nan for m in matches), np.float64, len(texts))


def _integers(data: Any, n_axes: int, least: int) -> Array:
    array = np.array(data)
    fits = array.dtype.kind == "i" and array.ndim == n_axes
    if not (fits and least <= array.min() <= array.max() <= LARGEST):
        raise ValueError("a text model holds something other than integers in range")
    return array.astype(np.int64)
