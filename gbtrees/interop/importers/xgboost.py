"""XGBoost's models, from the JSON that its files hold."""

import json
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import special

from gbtrees.interop.importers.foreign import (
    Foreign,
    Forest,
    Levels,
    LevelSplit,
    below_in_float32,
    codes_as_levels,
    declared_categories,
    read_lists,
    refuse,
    taking_codes,
    up_to_in_float32,
)
from gbtrees.interop.importers.parameters import of_model
from gbtrees.ops.arrays import Array
from gbtrees.tasks.conventions import Conventions

LIBRARY = "XGBoost"

_NEWEST_KNOWN = (3, 5)
_BY_NODE = (
    *("base_weights", "default_left", "leaf_weights", "left_children", "loss_changes", "parents"),
    *("right_children", "split_conditions", "split_indices", "split_type", "sum_hessian"),
)
_LIST_BY_NODE = re.compile(rb'"(?:%b)":\[' % "|".join(_BY_NODE).encode())


def parse_json(content: bytes) -> Any:
    """As `json.loads`, but XGBoost's lists with a number for each node stay text."""
    pieces: list[bytes] = []
    start = 0
    while match := _LIST_BY_NODE.search(content, start):
        if (end := content.find(b"]", match.end())) < 0:
            break
        pieces += content[start : match.end() - 1], content[match.end() : end]
        start = end + 1
    lists = pieces[1::2]
    if any(b" " in text or b"\n" in text for text in lists):  # another program wrote it again
        return json.loads(content)
    pieces[1::2] = [b"%d" % number for number in range(len(lists))]

    def restore(members: dict[str, Any]) -> dict[str, Any]:
        names = (name for name in _BY_NODE if type(members.get(name)) is int)
        return members | {name: lists[members[name]] for name in names}

    return json.loads(b"".join([*pieces, content[start:]]), object_hook=restore)


def from_object(model: Any, X: Any) -> Foreign:
    is_wrapper = hasattr(model, "get_params")
    booster = model.get_booster() if is_wrapper else model
    if is_wrapper and callable(model.objective) and hasattr(model, "classes_"):
        raise refuse(LIBRARY, "its objective is a function, whose link is not known")
    trainer = json.loads(booster.save_config())["learner"]["gradient_booster"]
    settings = trainer.get("gbtree", trainer).get("tree_train_param", {})
    data = parse_json(bytes(booster.save_raw("json")))
    if is_wrapper:  # as its own `save_model` describes it
        kind = "classifier" if hasattr(model, "classes_") else "regressor"
        facts = {"_estimator_type": kind, "missing": model.missing and float(model.missing)}
        data["learner"]["attributes"]["scikit_learn"] = json.dumps(facts)
    return from_json(data, X, settings)


def from_json(
    data: Mapping[str, Any], X: Any, settings: Mapping[str, str] | None = None
) -> Foreign:
    try:
        return _read(data, X, settings)
    except KeyError as error:
        if tuple(data["version"][:2]) <= _NEWEST_KNOWN:
            raise
        version = ".".join(map(str, data["version"]))
        raise refuse(LIBRARY, f"version {version} no longer stores {error} as it was") from error


def _read(data: Mapping[str, Any], X: Any, settings: Mapping[str, str] | None) -> Foreign:
    learner = data["learner"]
    booster = learner["gradient_booster"]
    shape = learner["learner_model_param"]
    objective = learner["objective"]
    if booster["name"] == "gblinear":
        raise refuse(LIBRARY, "its booster is gblinear, which has no trees")
    given = dict(settings or {})
    for group in objective.values():
        if isinstance(group, dict):
            given |= group
    given = {name: _value(text) for name, text in given.items() if text}
    wrapper = json.loads(learner["attributes"].get("scikit_learn", "{}"))
    has_labels = (
        wrapper["_estimator_type"] == "classifier" if "_estimator_type" in wrapper else None
    )
    _check_output(objective["name"], has_labels, data["version"])
    given["objective"] = objective["name"]
    estimator, parameters = of_model(given, LIBRARY, classes=None, has_labels=has_labels)
    if np.size(parameters.get("quantile", 0)) > 1:
        raise refuse(LIBRARY, "its several quantiles may cross, and those of gbtrees never do")
    model = booster.get("gbtree", booster)["model"]
    n_outputs = max(int(shape["num_class"]), int(shape.get("num_target", 1)))
    n_trees = len(model["trees"])
    if {"scikit_learn", "best_iteration"} <= learner["attributes"].keys():  # as its `predict` does
        n_trees = _count_trees(model, int(learner["attributes"]["best_iteration"]) + 1, n_outputs)
    # DART's weights are beside the model in older files, and within it in newer ones.
    weights = booster.get("weight_drop") or model.get("weight_drop") or [1.0] * n_trees
    trees = _read_trees(model["trees"][:n_trees], model["tree_info"], weights)
    base_score = np.broadcast_to(np.array(_value(shape["base_score"]), np.float32), n_outputs)
    base, hessian = _raw_base(base_score.astype(float), objective["name"])
    n_columns = int(shape["num_feature"])
    categories = _categories(learner, model, trees, X)
    blanks = {}
    missing = wrapper.get("missing")
    missing = missing if missing == missing else None
    if missing is not None:
        if any(missing in levels for levels in categories.values()):
            raise refuse(LIBRARY, f"missing={missing} is also the code of a level")
        low = float(np.nextafter(below_in_float32(missing), np.inf))
        high = float(up_to_in_float32(missing))
        blanks = {j: (low, high) for j in range(n_columns) if j not in categories}
    return Foreign(
        library=LIBRARY,
        estimator=estimator,
        parameters=parameters,
        n_columns=n_columns,
        names=learner.get("feature_names") or None,
        categories=categories,
        trees=trees,
        base=base,
        classes=wrapper.get("classes_"),
        is_multilabel=int(shape.get("num_target", 1)) > 1,
        n_rows=max(float(trees.covers[0]) / max(hessian, 1e-6), 1),
        blanks=blanks,
        absent_is_blank=True,
        array_rules=taking_codes(categories, missing=missing) if categories else None,
        conventions=Conventions(replaced_base=tuple(base.tolist())),
    )


def _check_output(objective: str, has_labels: bool | None, version: list[int]) -> None:
    """Before version 3.5, a classifier took this objective's logits for probabilities."""
    is_misread = has_labels is False or (has_labels and tuple(version) < (3, 5))
    if objective == "binary:logitraw" and is_misread:
        raise refuse(LIBRARY, "under binary:logitraw it predicts logits. Import its booster")


def _count_trees(model: Mapping[str, Any], n_rounds: int, n_outputs: int) -> int:
    if "iteration_indptr" in model:
        return int(model["iteration_indptr"][n_rounds])
    return n_rounds * n_outputs * int(model["gbtree_model_param"].get("num_parallel_tree", 1))


def _raw_base(base_score: Array, objective: str) -> tuple[Array, float]:
    """Return the raw prediction before the first tree, and a row's usual Hessian there.

    The base score is a prediction, except where the objective's output is not one number's link.
    """
    if objective in ("binary:logistic", "reg:logistic"):
        return special.logit(base_score), float(np.mean(base_score * (1 - base_score)))
    if objective == "count:poisson":
        return np.log(base_score), float(base_score.mean())
    if objective in ("reg:gamma", "reg:tweedie"):
        return np.log(base_score), 1.0
    n_classes = len(base_score)
    return base_score, 2 / n_classes * (1 - 1 / n_classes) if objective.startswith("multi") else 1.0


def _value(text: str) -> Any:
    try:
        return json.loads(text.replace("(", "[").replace(",)", ")").replace(")", "]"))
    except ValueError:
        return text


def _read_trees(trees: list[Any], outputs: list[int], weights: list[float]) -> Forest:
    if not trees:
        raise refuse(LIBRARY, "it has no trees")
    left, sizes = _joined(trees, "left_children", np.int64)

    def by_node(name: str, dtype: type) -> Array:
        numbers, counts = _joined(trees, name, dtype)
        if not np.array_equal(counts, sizes):
            raise IndexError(f"A tree's {name} does not fit its nodes.")
        return numbers

    def if_stored(name: str) -> Array | None:
        return by_node(name, np.float64) if all(tree.get(name) for tree in trees) else None

    right = by_node("right_children", np.int64)
    # By way of float64, as a reader of JSON has them.
    conditions = by_node("split_conditions", np.float64).astype(np.float32)
    values = conditions[:, None]
    if (width := int(trees[0]["tree_param"]["size_leaf_vector"])) > 1:
        name = "leaf_weights" if "leaf_weights" in trees[0] else "base_weights"
        numbers, counts = _joined(trees, name, np.float64)
        values = numbers.astype(np.float32).reshape(-1, width)
        if name == "leaf_weights":  # a leaf's right child is then its number
            firsts = (np.cumsum(counts) - counts) // width
            values = values[firsts.repeat(sizes) + np.where(left < 0, right, 0)]
    factors = np.repeat(np.array(weights[: len(trees)], np.float64), sizes)
    covers = if_stored("sum_hessian")
    level_splits = {}
    for tree, root in zip(trees, (np.cumsum(sizes) - sizes).tolist(), strict=True):
        if tree.get("categories_nodes"):
            codes = np.array(tree["categories"], np.int64)
            parts = (tree[f"categories_{part}"] for part in ("nodes", "segments", "sizes"))
            for node, first, size in zip(*parts, strict=True):
                listed = codes[first : first + size]
                level_splits[root + node] = LevelSplit(listed, listed_left=False, unseen_left=True)
    thresholds = np.zeros(len(left))
    splits = np.flatnonzero(left >= 0)
    thresholds[splits] = below_in_float32(conditions[splits])
    return Forest(
        sizes=sizes,
        outputs=np.array(outputs[: len(trees)]),
        left=left,
        right=right,
        columns=by_node("split_indices", np.int64),
        thresholds=thresholds,
        blanks_left=by_node("default_left", np.bool_),
        values=np.where(left[:, None] < 0, values * factors[:, None], 0),
        covers=np.ones(len(left)) if covers is None else covers,
        gains=if_stored("loss_changes"),
        level_splits=level_splits,
    )


def _joined(trees: list[Any], name: str, dtype: type) -> tuple[Array, Array]:
    """Return a list of every tree end to end, and their lengths. `parse_json` leaves it as text."""
    lists = [tree[name] for tree in trees]
    if isinstance(lists[0], bytes):
        return read_lists(lists, ",", dtype)
    return np.concatenate([np.array(x, dtype) for x in lists]), np.array(list(map(len, lists)))


def _categories(
    learner: Mapping[str, Any], model: Mapping[str, Any], trees: Forest, X: Any
) -> dict[int, Levels]:
    stored = model.get("cats", {}).get("enc")
    declared = declared_categories(X)
    categories = {}
    for j in (j for j, kind in enumerate(learner.get("feature_types", ())) if kind == "c"):
        levels = _levels(stored[j]) if stored else None
        if levels is None and j in declared:
            levels = declared[j]
            if stored and len(levels) != len(stored[j]["offsets"]) - 1:
                raise ValueError(
                    f"Column {j} of X has other categories than the model was fitted on."
                )
        elif levels is None and (stored or (X is None and learner.get("feature_names"))):
            raise refuse(
                LIBRARY,
                f"it does not hold the whole names of the levels of column {j}. Call "
                "import_model(model, X) with a few rows of the training frame",
            )
        categories[j] = codes_as_levels(j, trees) if levels is None else dict(enumerate(levels))
    return categories


def _levels(entry: Mapping[str, Any]) -> list[Any] | None:
    """None for text that is not ASCII, whose bytes XGBoost cut short before version 3.5."""
    if "offsets" not in entry:
        return list(entry["values"])
    letters = entry["utf8_bytes"] if "utf8_bytes" in entry else entry["values"]
    if "utf8_bytes" not in entry and not all(0 <= letter < 128 for letter in letters):
        return None
    return [bytes(letters[start:stop]).decode() for start, stop in pairwise(entry["offsets"])]
