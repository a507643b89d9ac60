"""CatBoost's models of numbers, from the JSON that it exports."""

import json
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gbtrees.interop.importers.foreign import Foreign, Forest, refuse, up_to_in_float32
from gbtrees.interop.importers.parameters import of_model
from gbtrees.ops.arrays import Array
from gbtrees.tasks.conventions import Conventions

LIBRARY = "CatBoost"

_NOT_NUMBERS = "it has {} features, which need CatBoost's own hashes and counters"


def from_object(model: Any, X: Any) -> Foreign:
    for kind in ("cat", "text", "embedding"):
        if getattr(model, f"get_{kind}_feature_indices")():
            raise refuse(LIBRARY, _NOT_NUMBERS.format(kind.replace("cat", "categorical")))
    with tempfile.TemporaryDirectory() as folder:
        model.save_model(str(path := Path(folder, "model.json")), "json")
        return from_json(json.loads(path.read_bytes()))


def from_json(data: Mapping[str, Any]) -> Foreign:
    if other_kinds := data["features_info"].keys() - {"float_features"}:
        raise refuse(LIBRARY, _NOT_NUMBERS.format(min(other_kinds).removesuffix("_features")))
    columns = data["features_info"].get("float_features", [])
    stored = data["model_info"]["params"]
    loss = stored["loss_function"]
    objective = f"{loss['type']}:" + ";".join(f"{k}={v}" for k, v in loss["params"].items())
    given = {**stored.get("boosting_options", {}), **stored.get("tree_learner_options", {})}
    given["class_weights"] = stored.get("data_processing_options", {}).get("class_weights") or None
    labels = data["model_info"].get("class_params", {})
    is_multilabel = loss["type"] in ("MultiLogloss", "MultiCrossEntropy")
    classes = None if is_multilabel else labels.get("class_names") or None
    if classes is not None and labels.get("class_label_type") == "Float":
        classes = np.array(classes, float)
    estimator, parameters = of_model(given | {"loss_function": objective}, LIBRARY, classes)
    scale, base = data["scale_and_bias"]
    blanks_left = np.array([column["nan_value_treatment"] != "AsTrue" for column in columns])
    trees = [_oblivious(tree) for tree in data.get("oblivious_trees", ())]
    trees += [_nested(tree) for tree in data.get("trees", ())]
    names = [column.get("feature_id", "") for column in columns]
    is_named = all(names) and names != [str(j) for j in range(len(names))]
    return Foreign(
        library=LIBRARY,
        estimator=estimator,
        parameters=parameters,
        n_columns=len(columns),
        names=names if is_named else None,
        categories={},
        trees=Forest.joined([_tree(*tree, blanks_left, scale) for tree in trees], LIBRARY),
        base=np.broadcast_to(np.array(base, float), trees[0][2].shape[1] if trees else 1),
        classes=classes,
        is_multilabel=is_multilabel,
        conventions=Conventions(_raw_threshold(data["model_info"], is_multilabel)),
    )


def _raw_threshold(info: Mapping[str, Any], is_multilabel: bool) -> float:
    probability = float(info.get("binclass_probability_threshold", 0.5))
    if not 0 < probability < 1 or (is_multilabel and probability != 0.5):
        raise refuse(LIBRARY, f"its probability threshold is {probability}")
    return math.log(probability / (1 - probability))


_Parts = tuple[Array, list[Any], Array, Array]  # by node: left child, split, values and weight


def _oblivious(tree: Mapping[str, Any]) -> _Parts:
    """Each split gives one bit of the leaf's number, the last the highest."""
    splits = tree["splits"] or []
    n_leaves = len(tree["leaf_weights"])
    levels = [split for depth, split in enumerate(splits[::-1]) for _ in range(2**depth)]
    left = np.append(2 * np.arange(n_leaves - 1) + 1, [-1] * n_leaves)
    values = np.pad(np.reshape(tree["leaf_values"], (n_leaves, -1)), ((n_leaves - 1, 0), (0, 0)))
    return left, levels + [None] * n_leaves, values, np.pad(tree["leaf_weights"], (n_leaves - 1, 0))


def _nested(root: Mapping[str, Any]) -> _Parts:
    nodes = [root]
    left = []
    for node in nodes:
        left.append(len(nodes) if "split" in node else -1)
        if "split" in node:
            nodes += [node["left"], node["right"]]
    width = np.size(nodes[-1]["value"])
    values = np.array([np.broadcast_to(node.get("value", 0.0), width) for node in nodes])
    weights = np.array([node.get("weight", 0) for node in nodes])
    return np.array(left), [node.get("split") for node in nodes], values, weights


def _tree(
    left: Array, splits: list[Any], values: Array, weights: Array, blanks_left: Array, scale: float
) -> Forest:
    columns = np.array([split["float_feature_index"] if split else 0 for split in splits])
    borders = up_to_in_float32([split["border"] if split else 0 for split in splits])
    return Forest(
        sizes=np.array([len(left)]),
        outputs=np.array([0]),
        left=left,
        right=left + 1,
        columns=columns,
        thresholds=borders,
        blanks_left=blanks_left[columns],
        values=values * scale,
        covers=weights,
        gains=None,
    )
