"""LightGBM's models, from the text that its files hold. That needs no LightGBM."""

import json
import re
from collections.abc import Mapping
from itertools import combinations, islice
from typing import Any

import numpy as np

from gbtrees.interop.importers.foreign import (
    Foreign,
    ForeignTree,
    Levels,
    LevelSplit,
    codes_as_levels,
    declared_categories,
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
    return from_text(booster.model_to_string(), X, classes, more, has_labels)


def from_text(
    text: str,
    X: Any,
    classes: Any = None,
    more: Mapping[str, Any] | None = None,
    has_labels: bool | None = None,
) -> Foreign:
    """`classes`, `more` parameters and whether it `has_labels` are known only to an estimator."""
    body, is_whole, rest = text.replace("\r\n", "\n").partition("\nend of trees")
    if not is_whole:
        raise ValueError("The LightGBM model is cut short: it has no line 'end of trees'.")
    head, *blocks = (_fields(block) for block in re.split(r"\nTree=\d+\n", body))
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
        factor /= len(blocks) / n_outputs
    trees = [_tree(block, i % n_outputs, factor) for i, block in enumerate(blocks)]
    zeros = set()  # the columns in which zero counts as missing
    for block in blocks:
        kinds = _numbers(block, "decision_type")
        is_zero_missing = (kinds >> 2 == _ZERO_MISSING) & (kinds & _IS_CATEGORICAL == 0)
        zeros.update(_numbers(block, "split_feature")[is_zero_missing].tolist())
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


def _fields(block: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in block.split("\n"))


def _value(text: str) -> Any:
    try:
        return json.loads(f"[{text}]" if "," in text or text.startswith("[") else text)
    except ValueError:
        return text


def _numbers(block: Mapping[str, str], name: str, dtype: type = np.int64) -> Array:
    return np.array(block.get(name, "").split(), dtype)


def _tree(block: Mapping[str, str], output: int, factor: float) -> ForeignTree:
    """LightGBM numbers splits and leaves apart. Here the leaves follow the splits."""
    if block.get("is_linear", "0") != "0":
        raise refuse(LIBRARY, "linear_tree gives it a linear model in each leaf")
    leaves = _numbers(block, "leaf_value", float)
    kinds = _numbers(block, "decision_type")
    thresholds = _numbers(block, "threshold", float)
    n_splits = len(kinds)

    def padded(of_splits: Array, filler: Any = 0) -> Array:
        return np.append(of_splits, np.full(len(leaves), filler, of_splits.dtype))

    left, right = (_numbers(block, name) for name in ("left_child", "right_child"))
    bit_sets = np.split(_numbers(block, "cat_threshold"), _numbers(block, "cat_boundaries")[1:-1])
    level_splits = {}
    for node in np.flatnonzero(kinds & _IS_CATEGORICAL).tolist():
        codes = set_bits(bit_sets[int(thresholds[node])])
        level_splits[node] = LevelSplit(codes, listed_left=True, unseen_left=False)
    blanks_left = np.where(kinds >> 2 == _NONE_MISSING, thresholds >= 0, kinds & _DEFAULT_LEFT > 0)
    return ForeignTree(
        left=padded(np.where(left < 0, n_splits + ~left, left), -1),
        right=padded(np.where(right < 0, n_splits + ~right, right), -1),
        columns=padded(_numbers(block, "split_feature")),
        thresholds=padded(thresholds),
        blanks_left=padded(blanks_left & (kinds & _IS_CATEGORICAL == 0)),
        values=np.append(np.zeros(n_splits), leaves * factor)[:, None],
        covers=np.append(np.zeros(n_splits), _numbers(block, "leaf_count") if n_splits else 1),
        gains=padded(_numbers(block, "split_gain", float)),
        output=output,
        level_splits=level_splits,
    )


def _categories(
    infos: list[str],
    settings: Mapping[str, Any],
    levels: list[list[Any]],
    trees: list[ForeignTree],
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
