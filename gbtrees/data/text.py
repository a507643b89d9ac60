"""A text model: from the words of a value to a few floats that trees can split on.

They are, in order: a *score* for each statistic of the target, which is a linear model of the
text's TF-IDF vector; whether the text has each of a few telling words; its length; and the first
number in it. A missing value has none of them. Sums are of integers, so a text has the same floats
in any batch, and in an ONNX graph.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, get_args

import numpy as np

from gbtrees.data import tokens
from gbtrees.ops.arrays import Array

NUMBER = r"-?[0-9]{1,15}(?:\.[0-9]{1,9})?"
LARGEST = 2**31 - 1  # of a stored integer

_NUMBER = re.compile(NUMBER)


@dataclass(frozen=True, eq=False)
class Text:
    style: tokens.Style
    alphabet: dict[str, int]
    hashes: Array  # int64 [n_tokens], ascending: the vocabulary
    squares: Array  # int64 [n_tokens]: of each token's inverse document frequency
    weights: Array  # int64 [n_scores, n_tokens]: a score is their sum over the root of the squares'
    flags: dict[str, int]  # the telling words, and their places in the vocabulary

    @property
    def width(self) -> int:
        return len(self.weights) + len(self.flags) + 2

    def names(self, column: str) -> list[str]:
        """Return what each of the floats is, in words."""
        n_scores = len(self.weights)
        scores = [f"text score{f' {k + 1}' * (n_scores > 1)} of {column}" for k in range(n_scores)]
        flags = [f"{column} has {word!r}" for word in self.flags]
        return [*scores, *flags, f"length of {column}", f"first number in {column}"]

    def values(self, texts: Sequence[str]) -> Array:
        """Return float64 ``[width, len(texts)]``."""
        values = np.zeros((self.width, len(texts)))
        for chunk in tokens.chunks_of(texts):
            found, own = self.tokenize(texts[chunk]), values[:, chunk]
            places = self.places(found.hashes)
            owners, places = tokens.distinct_pairs(found.texts[places >= 0], places[places >= 0])
            norms = np.sqrt(np.bincount(owners, self.squares[places], own.shape[1]).clip(1))
            for k, weights in enumerate(self.weights):
                own[k] = np.bincount(owners, weights[places], own.shape[1]) / norms
            slots = self._flag_slots[places]
            own[slots[slots > 0], owners[slots > 0]] = 1
            own[-2] = found.lengths
        values[-1] = first_numbers(texts)
        return values

    def tokenize(self, texts: Sequence[str]) -> tokens.Tokens:
        return tokens.tokenize(texts, self._table, self.style)

    def places(self, hashes: Array) -> Array:
        """Return where in the vocabulary each token is, or -1."""
        places = self.hashes.searchsorted(hashes).clip(max=len(self.hashes) - 1)
        return np.where(self.hashes[places] == hashes, places, -1)

    @cached_property
    def _table(self) -> Array:
        return tokens.code_table(self.alphabet)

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
        hashes, squares = _integers(data["hashes"], 1, 0), _integers(data["squares"], 1, 0)
        weights = _integers(data["weights"], 2, -LARGEST)
        alphabet = _integers(data["alphabet"], 2, -1)
        flags = dict(data["flags"])
        if not (
            data["style"] in get_args(tokens.Style)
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
    if not (
        array.dtype.kind == "i"
        and array.ndim == n_axes
        and least <= array.min() <= array.max() <= LARGEST
    ):
        raise ValueError("a text model holds something other than integers in range")
    return array.astype(np.int64)
