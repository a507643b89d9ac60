"""A text model as graph nodes. `gbtrees.data.text` defines each step.

No standard operator takes a text apart into its characters, so this uses onnxruntime's `Tokenizer`.
That pads all rows to the most tokens that one has, so it is never asked for many from each row.
"""

from typing import Any

import numpy as np

from gbtrees.data.numbers import NUMBER as CELL_NUMBER
from gbtrees.data.text import (
    GAP,
    IGNORED,
    MODULUS,
    NUMBER,
    PAIR_FACTOR,
    PLACE_FACTORS,
    RUN_FACTOR,
    RUN_LENGTHS,
    TAG_SEPARATOR,
    Style,
    Text,
)
from gbtrees.interop.export.onnx.graph import Tensor, concatenate

_MOST_PIECES = 8  # between the marks in a text, up to the end of its first number


def text_values(strings: Tensor, is_blank: Tensor, text: Text) -> Tensor:
    """Return ``[N, text.width]`` for the `strings`, which are ``[N, 1]``."""
    # A last text gives every step something to work on, whatever the others hold.
    letter = next(character for character, code in text.alphabet.items() if code > 0)
    last = letter * 4 + " 0"
    strings = concatenate([strings.flat(), strings.graph.constant([last], object)], axis=0)
    zeros = strings.apply("Shape", dtype=np.int64).apply(
        "ConstantOfShape", value=np.zeros(1, np.int64)
    )
    codes, owners = _characters(strings, letter, text)
    token_owners, hashes = _tokens(codes, owners, text.style)
    size = len(text.hashes)
    places = hashes.look_up(text.hashes, np.arange(size), -1)
    pairs = (token_owners * size + places).where(places > -1)
    pairs = pairs.graph.apply("Unique", [pairs], np.int64, {})
    holders = pairs // size
    places = pairs % size

    def total(table: np.ndarray) -> Tensor:
        return zeros.added(holders, zeros.like(table).take(places, axis=0)).astype(np.float64)

    norms = total(text.squares).apply("Max", 1).apply("Sqrt")
    columns = [total(weights) / norms for weights in text.weights]
    columns += [
        zeros.added(holders, places.equals(f).astype(np.int64)) for f in text.flags.values()
    ]
    columns += [zeros.added(owners, (codes > GAP).astype(np.int64))]
    columns += [_first_match(strings, NUMBER).take(0, axis=1)]
    values = concatenate(
        [column.astype(np.float64).along("Unsqueeze", [1]) for column in columns], axis=1
    )
    return values.between(0, -1).put(is_blank, np.nan)


def first_number(strings: Tensor, decimal_mark: str) -> Tensor:
    """Return ``[N, 1]``, as `gbtrees.data.numbers.numbers_in` does."""
    # A last text gives every step as many pieces as are taken, whatever the others hold.
    last = strings.graph.constant([",.".join("0" * _MOST_PIECES)], object)
    strings = concatenate([strings.flat(), last], axis=0)
    for old, new in [(".", ""), (",", ".")] if decimal_mark == "," else [(",", "")]:
        how = {"delimiter": old, "maxsplit": _MOST_PIECES - 1}
        pieces = strings.graph.apply("StringSplit", [strings], object, how, n_outputs=2)
        strings = pieces.take(0, axis=1)
        for i in range(1, _MOST_PIECES):
            joined = strings.apply("StringConcat", strings.graph.constant([new], object))
            strings = joined.apply("StringConcat", pieces.take(i, axis=1))
    numbers = _first_match(strings, CELL_NUMBER)
    return numbers.between(0, -1).astype(np.float64)


def _split(strings: Tensor, padding: str, **how: Any) -> Tensor:
    return strings.apply("Tokenizer", mark=0, mincharnum=1, pad_value=padding, **how)


def _first_match(strings: Tensor, pattern: str) -> Tensor:
    """Return ``[N, 1]``: each text's first number, or "nan". Each pattern can match only once."""
    rest = _split(strings, "nan", tokenexp=f"(?s)(?:{pattern}).*").take(0, axis=1)
    return _split(rest, "nan", tokenexp=f"^(?:{pattern})").take([0], axis=1)


def _join_pairs(strings: Tensor) -> tuple[Tensor, Tensor]:
    """Join every second row of two columns to the one before. Say whether several remain."""
    graph = strings.graph
    even = concatenate([strings, graph.constant([["", ""]], object)], axis=0)
    firsts, seconds = (
        even.apply("Slice", *(graph.constant([x], np.int64) for x in (start, stop, 0, 2)))
        for start, stop in ((0, -1), (1, np.iinfo(np.int64).max))
    )
    joined = firsts.apply("StringConcat", seconds)
    return joined, joined.apply("Size", dtype=np.int64) > 2


def _characters(strings: Tensor, letter: str, text: Text) -> tuple[Tensor, Tensor]:
    """Return the codes of the characters that count, end to end, and the text that each is in.

    The texts are joined twice: each after a gap, and each after a `letter`. A text starts wherever
    the two differ, which no character of its own can bring about.
    """
    graph = strings.graph
    space = " " if text.style != "tags" else TAG_SEPARATOR
    ended = strings.along("Unsqueeze", [1]).apply("StringConcat", graph.constant([space], object))
    padded = graph.constant([space, letter], object).apply("StringConcat", ended)
    joined = graph.repeat(padded, _join_pairs).flat()
    letters = np.array(
        [letter.encode("utf-8", "surrogatepass") for letter in ["", *text.alphabet]], object
    )
    known = np.array([IGNORED, *text.alphabet.values()])
    both = _split(joined, "", separators=("",)).look_up(letters, known, GAP)
    codes = both.take(0, axis=0)
    owners = (both.take(1, axis=0) > codes).astype(np.int64).along("CumSum", 0) - 1
    is_counted = codes > IGNORED
    codes = codes.where(is_counted)
    owners = owners.where(is_counted)
    is_new = (codes + _previous(codes) > GAP).apply("Or", owners > _previous(owners, -1))
    return codes.where(is_new), owners.where(is_new)


def _tokens(codes: Tensor, owners: Tensor, style: Style) -> tuple[Tensor, Tensor]:
    """Return the text of each token, and its hash."""
    previous = _previous(codes)
    positions = _count(codes)
    follows_break = previous.equals(GAP).apply("Or", codes % 2 + previous % 2 > 0)
    is_start = (codes > GAP).apply("And", follows_break)
    starts = positions.where(is_start)
    words = (is_start.astype(np.int64).along("CumSum", 0) - 1).apply("Max", 0)
    places = (positions - starts.take(words, axis=0)) % len(PLACE_FACTORS)
    factors = codes.like(PLACE_FACTORS).take(places, axis=0)
    hashes = (starts * 0).added(words, codes * factors % MODULUS) % MODULUS
    word_owners = owners.take(starts, axis=0)
    tokens = [(word_owners, hashes)]
    if style != "tags":
        pairs = (hashes.between(0, -1) * PAIR_FACTOR + hashes.between(1)) % MODULUS
        tokens.append(_within_texts(word_owners, pairs, 2))
    if style == "characters":
        runs = codes + 1
        for length in range(2, max(RUN_LENGTHS) + 1):
            runs = (runs.between(0, -1) * RUN_FACTOR + codes.between(length - 1)) % MODULUS
            if length in RUN_LENGTHS:
                tokens.append(_within_texts(owners, runs, length))
    token_owners, token_hashes = zip(*tokens, strict=True)
    return concatenate(token_owners, 0), concatenate(token_hashes, 0)


def _within_texts(owners: Tensor, hashes: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Keep the hashes of those runs of `length` items that begin and end in one text."""
    firsts = owners.between(0, 1 - length)
    is_within = firsts.equals(owners.between(length - 1))
    return firsts.where(is_within), hashes.where(is_within)


def _previous(values: Tensor, first: int = GAP) -> Tensor:
    return concatenate([values.like([first]), values.between(0, -1)], axis=0)


def _count(like: Tensor) -> Tensor:
    """Return 0, 1, 2 and so on, in the shape of a vector of integers."""
    return (like * 0 + 1).along("CumSum", 0) - 1
