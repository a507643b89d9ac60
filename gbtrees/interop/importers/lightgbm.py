"""LightGBM's models, from the text that its files hold. That needs no LightGBM."""

import io
import json
import re
from collections.abc import Iterable, Mapping
from itertools import combinations, islice
from typing import Any

import numpy as np

from gbtrees.interop.importers.foreign import (
    Foreign,
    Forest,
    Levels,
    LevelSplit,
    codes_as_levels,
    declared_categories,
    read_lists,
    refuse,
    set_bits,
    taking_codes,
)
from gbtrees.interop.importers.parameters import of_model
from gbtrees.ops.arrays import Array

LIBRARY = "LightGBM"

_IS_CATEGORICAL, _DEFAULT_LEFT = 1, 2  # bits of a split's decision type
_NONE_MISSING, _ZERO_MISSING = 0, 1  # its next two bits
_ZERO = float(np.float32(1e-35))  # values up to this size count as zero
_MOST_GUESSES = 10_000


def from_object(model: Any, X: Any) -> Foreign:
    wrapper = model if hasattr(model, "get_params") else None
    booster = model if wrapper is None else model.booster_
    more = {"class_weight": getattr(wrapper, "class_weight", None)}
    classes = getattr(wrapper, "classes_", None)
    has_labels = None if wrapper is None else classes is not None
    return from_text(booster.model_to_string().encode(), X, classes, more, has_labels)


def from_text(
    text: bytes,
    X: Any,
    classes: Any = None,
    more: Mapping[str, Any] | None = None,
    has_labels: bool | None = None,
) -> Foreign:
    """`classes`, `more` parameters and whether it `has_labels` are known only to an estimator."""
    file = io.BytesIO(text)
    first, *blocks = _blocks_of(file)
    head = {name.decode(): value.decode() for name, value in first.items()}
    rest = file.read().decode().replace("\r\n", "\n")
    name, *options = head.get("objective", "custom").split()
    if "sqrt" in options:
        raise refuse(LIBRARY, "reg_sqrt squares its predictions")
    settings = {k: _value(v) for k, v in re.findall(r"^\[(\w+): (.+)\]$", rest, re.M)}
    given = {**settings, **(more or {}), "objective": name}
    estimator, parameters = of_model(given, LIBRARY, classes, has_labels)
    n_outputs = int(head["num_tree_per_iteration"])
    names = head["feature_names"].split(" ")
    factor = float(dict(option.split(":") for option in options).get("sigmoid", 1))
    if "average_output" in head:
        factor /= max(len(blocks), 1) / n_outputs
    trees, zeros = _read_trees(blocks, n_outputs, factor)
    levels = json.loads(rest.partition("\npandas_categorical:")[2] or "null") or []
    infos = head["feature_infos"].split(" ")
    categories = _categories(infos, settings, levels, trees, X)
    if zeros & categories.keys():
        raise refuse(LIBRARY, "zero_as_missing applies to the codes of an ordered category")
    ordered = tuple(j for j in categories if infos[j].startswith("["))
    return Foreign(
        library=LIBRARY,
        estimator=estimator,
        parameters=parameters,
        n_columns=len(names),
        names=None if names == [f"Column_{j}" for j in range(len(names))] else names,
        categories=categories,
        trees=trees,
        base=np.zeros(n_outputs),
        classes=classes,
        blanks=dict.fromkeys(zeros, (-_ZERO, _ZERO)),
        array_rules=taking_codes(categories, ordered=ordered, rounds_integers=True),
    )


def _blocks_of(lines: Iterable[bytes]) -> list[dict[bytes, bytes]]:
    """Return the fields of the head and of each tree, and read no further than the trees' end."""
    blocks: list[dict[bytes, bytes]] = [{}]
    for line in lines:
        name, _, value = line.rstrip(b"\r\n").partition(b"=")
        if name == b"Tree":
            blocks.append({})
        elif name == b"end of trees":
            return blocks
        blocks[-1][name] = value
    raise ValueError("The LightGBM model is cut short: it has no line 'end of trees'.")


def _value(text: str) -> Any:
    try:
        return json.loads(f"[{text}]" if "," in text or text.startswith("[") else text)
    except ValueError:
        return text


def _read_trees(
    blocks: list[dict[bytes, bytes]], n_outputs: int, factor: float
) -> tuple[Forest, set[int]]:
    """Return the trees, and the columns in which zero counts as missing.

    LightGBM numbers splits and leaves apart. Here each tree's leaves follow its splits.
    """
    if not blocks:
        raise refuse(LIBRARY, "it has no trees")
    if any(block.get(b"is_linear", b"0") != b"0" for block in blocks):
        raise refuse(LIBRARY, "linear_tree gives it a linear model in each leaf")
    leaves, n_leaves = read_lists([block[b"leaf_value"] for block in blocks], " ", np.float64)
    n_splits = n_leaves - 1
    sizes = n_splits + n_leaves
    is_split = np.tile([True, False], len(blocks)).repeat(np.c_[n_splits, n_leaves].ravel())
    splits = np.flatnonzero(is_split)
    leaf_places = np.flatnonzero(~is_split)

    def of_splits(name: str, dtype: type = np.int64) -> Array:
        key = name.encode()
        numbers, counts = read_lists([block.get(key, b"") for block in blocks], " ", dtype)
        if not np.array_equal(counts, n_splits):
            raise LookupError(f"A tree's {name} does not fit its leaves.")
        return numbers

    def by_node(numbers: Array, places: Array = splits, filler: int = 0) -> Array:
        spread = np.full(len(is_split), filler, numbers.dtype)
        spread[places] = numbers
        return spread

    def children(name: str) -> Array:
        ids = of_splits(name)
        return by_node(np.where(ids < 0, n_splits.repeat(n_splits) + ~ids, ids), filler=-1)

    kinds = of_splits("decision_type")
    columns = of_splits("split_feature")
    thresholds = of_splits("threshold", np.float64)
    is_number = kinds & _IS_CATEGORICAL == 0
    blanks_left = np.where(kinds >> 2 == _NONE_MISSING, thresholds >= 0, kinds & _DEFAULT_LEFT > 0)
    counts = [block[b"leaf_count"] if block.get(b"threshold") else b"1" for block in blocks]
    owners = np.arange(len(blocks)).repeat(n_splits)
    bit_sets = {tree: _bit_sets(blocks[tree]) for tree in set(owners[~is_number].tolist())}
    level_splits = {}
    for i in np.flatnonzero(~is_number).tolist():
        codes = set_bits(bit_sets[owners[i]][int(thresholds[i])])
        level_splits[int(splits[i])] = LevelSplit(codes, listed_left=True, unseen_left=False)
    forest = Forest(
        sizes=sizes,
        outputs=np.arange(len(blocks)) % n_outputs,
        left=children("left_child"),
        right=children("right_child"),
        columns=by_node(columns),
        thresholds=by_node(thresholds),
        blanks_left=by_node(blanks_left & is_number),
        values=by_node(leaves * factor, leaf_places)[:, None],
        covers=by_node(read_lists(counts, " ", np.int64)[0], leaf_places),
        gains=by_node(of_splits("split_gain", np.float64)),
        level_splits=level_splits,
    )
    return forest, set(columns[(kinds >> 2 == _ZERO_MISSING) & is_number].tolist())


def _bit_sets(block: Mapping[bytes, bytes]) -> list[Array]:
    words = np.array(block[b"cat_threshold"].split(), np.int64)
    return np.split(words, list(map(int, block[b"cat_boundaries"].split()[1:-1])))


def _categories(
    infos: list[str],
    settings: Mapping[str, Any],
    levels: list[list[Any]],
    trees: Forest,
    X: Any,
) -> dict[int, Levels]:
    """Return the levels by column. The file lists a pandas frame's, but not their columns."""
    listed = np.atleast_1d(settings.get("categorical_feature", [])).tolist()
    known = {j for j, info in enumerate(infos) if j in listed or info[0] not in "[n"}
    seen = {j: [] if infos[j][0] in "[n" else list(map(int, infos[j].split(":"))) for j in known}
    categories = {j: codes_as_levels(j, trees, seen[j]) for j in sorted(known)}
    if not levels:
        return categories
    by_code: list[Levels] = [dict(enumerate(names)) for names in levels]
    if X is not None and len(declared := declared_categories(X)) == len(levels):
        return categories | dict(zip(declared, by_code, strict=True))

    def fits(j: int, candidates: list[Any]) -> bool:
        """An ordered category is trained on as the numbers of its codes."""
        if j in known:
            return max(seen[j], default=-1) < len(candidates)
        span = re.fullmatch(r"\[(\d+):(\d+)\]", infos[j])
        return bool(span and int(span[2]) < len(candidates))

    others = [j for j in range(len(infos)) if j not in known and any(fits(j, x) for x in levels)]
    if len(levels) >= len(known):
        guesses: Any = ((*known, *more) for more in combinations(others, len(levels) - len(known)))
    else:
        guesses = combinations(sorted(known), len(levels))
    tried = [sorted(guess) for guess in islice(guesses, _MOST_GUESSES)]
    sound = [columns for columns in tried if all(map(fits, columns, levels))]
    if len(sound) != 1 or len(tried) == _MOST_GUESSES:
        raise refuse(
            LIBRARY,
            "it does not say which of its columns were pandas categories. Call "
            "import_model(model, X) with a few rows of the training frame",
        )
    return categories | dict(zip(sound[0], by_code, strict=True))
