"""XGBoost's models, from the JSON that its files hold."""

import json
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import special

from gbtrees.interop.importers.foreign import (
    Foreign,
    ForeignTree,
    Levels,
    LevelSplit,
    below_in_float32,
    codes_as_levels,
    declared_categories,
    refuse,
    taking_codes,
    up_to_in_float32,
)
from gbtrees.interop.importers.parameters import of_model
from gbtrees.ops.arrays import Array
from gbtrees.tasks.conventions import Conventions

LIBRARY = "XGBoost"

_NEWEST_KNOWN = (3, 5)


def from_object(model: Any, X: Any) -> Foreign:
    is_wrapper = hasattr(model, "get_params")
    booster = model.get_booster() if is_wrapper else model
    if is_wrapper and callable(model.objective) and hasattr(model, "classes_"):
        raise refuse(LIBRARY, "its objective is a function, whose link is not known")
    trainer = json.loads(booster.save_config())["learner"]["gradient_booster"]
    settings = trainer.get("gbtree", trainer).get("tree_train_param", {})
    data = json.loads(booster.save_raw("json"))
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
    trees = list(map(_tree, model["trees"][:n_trees], model["tree_info"], weights))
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
        n_rows=max(float(trees[0].covers[0]) / max(hessian, 1e-6), 1) if trees else None,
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


def _tree(tree: Mapping[str, Any], output: int, weight: float) -> ForeignTree:
    left = np.array(tree["left_children"])
    conditions = np.array(tree["split_conditions"], np.float32)
    values = conditions[:, None]
    if (width := int(tree["tree_param"]["size_leaf_vector"])) > 1:
        values = np.array(tree["base_weights"], np.float32).reshape(-1, width)
        if "leaf_weights" in tree:  # a leaf's right child is then its number
            leaves = np.array(tree["leaf_weights"], np.float32).reshape(-1, width)
            values = leaves[np.where(left < 0, tree["right_children"], 0)]
    codes = np.array(tree.get("categories", ()), np.int64)
    parts = zip(
        *(tree.get(f"categories_{k}", ()) for k in ("nodes", "segments", "sizes")), strict=True
    )
    return ForeignTree(
        left=left,
        right=np.array(tree["right_children"]),
        columns=np.array(tree["split_indices"]),
        thresholds=below_in_float32(conditions),
        blanks_left=np.array(tree["default_left"]),
        values=np.where(left[:, None] < 0, values.astype(np.float64) * weight, 0),
        covers=np.array(tree.get("sum_hessian") or np.ones(len(left))),
        gains=np.array(tree["loss_changes"]) if tree.get("loss_changes") else None,
        output=output,
        level_splits={
            node: LevelSplit(codes[first : first + size], listed_left=False, unseen_left=True)
            for node, first, size in parts
        },
    )


def _categories(
    learner: Mapping[str, Any], model: Mapping[str, Any], trees: list[ForeignTree], X: Any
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
