"""The trees, and the terms of the linear scores that they split on, as data frames."""

from typing import Any

import numpy as np
import pandas as pd

from gbtrees.explain.conditions import Condition, Conditions
from gbtrees.explain.explained_model import ExplainedModel, check_position
from gbtrees.features.kinds.ridge import RidgeScores
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import LEFT, RIGHT, parents_of


def trees_frame(explained: ExplainedModel, tree: Any = None) -> pd.DataFrame:
    """Return a row for each node, of all trees or of one. docs/explain.md describes the columns."""
    model = explained.model
    trees = model.trees
    nodes = np.arange(len(trees.nodes))
    parents = parents_of(trees)
    if tree is not None:
        tree = check_position("tree", tree, len(trees.weights))
        nodes = nodes[trees.starts[tree] : trees.starts[tree + 1]]
    owners = np.searchsorted(trees.starts, nodes, "right") - 1
    roots = trees.starts[owners]
    is_leaf = trees.nodes[nodes, LEFT] < 0
    values = trees.values[nodes] * trees.weights[owners, None].astype(np.float64) * model.link.scale
    values[~is_leaf] = np.nan
    names = (
        [f"value_{output}" for output in explained.outputs] if values.shape[1] > 1 else ["value"]
    )
    with np.errstate(over="ignore", invalid="ignore"):
        gains = model.gains[nodes] * np.square(model.link.unit)
    frame = pd.DataFrame(
        {
            "tree": owners,
            "round": model.rounds[owners],
            "member": model.members[owners],
            "node": nodes - roots,
            "depth": _depths(parents, nodes),
            "parent": np.maximum(parents[nodes] - roots, -1),
            "left": trees.nodes[nodes, LEFT],
            "right": trees.nodes[nodes, RIGHT],
            **_conditions(model, nodes, is_leaf),
            "cover": model.covers[nodes],
            "gain": np.where(is_leaf, np.nan, gains),
            **dict(zip(names, values.T, strict=True)),
        }
    )
    frame.attrs["base"] = model.link.raw(model.link.base).squeeze().tolist()
    return frame


def _depths(parents: Array, nodes: Array) -> Array:
    depths = np.zeros(len(nodes), np.int64)
    above = parents[nodes]
    while (is_below := above >= 0).any():
        depths += is_below
        above[is_below] = parents[above[is_below]]
    return depths


def _conditions(model: Model, nodes: Array, is_leaf: Array) -> dict[str, Any]:
    """Each distinct split is described once."""
    splits = model.trees.nodes[nodes[~is_leaf]]
    splits[:, [LEFT, RIGHT]] = 0
    keys = splits.view(f"V{splits.itemsize * splits.shape[1]}")[:, 0]
    keys, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    conditions = Conditions(model.features)
    described = [conditions.describe(split) for split in splits[firsts]]
    places = np.full(len(nodes), len(keys))
    places[~is_leaf] = inverse
    fields = zip(*described, [None] * len(Condition._fields), strict=True)
    dtypes: dict[str, Any] = {"threshold": object, "levels": object}
    dtypes |= {"missing_left": "boolean", "unseen_left": "boolean"}
    return {
        name: pd.Series(np.fromiter(field, object)[places], dtype=dtypes.get(name))
        for name, field in zip(Condition._fields, fields, strict=True)
    }


def linear_terms(model: Model) -> pd.DataFrame:
    """Return a row for each bucket of each input of each linear score."""
    conditions = Conditions(model.features)
    rows = []
    for block, ids in model.features.of_kind(RidgeScores):
        scores = [conditions.name(feature) for feature in ids.tolist()]
        by_input = np.split(block.terms.astype(float), block.term_starts[1:-1], axis=1)
        for feature, terms in zip(block.inputs.tolist(), by_input, strict=True):
            if not terms.any():
                continue
            name = conditions.name(feature)
            buckets = conditions.buckets(feature).items()
            for score, line in zip(scores, terms, strict=True):
                rows += [(score, name, feature, *span, line[bucket]) for bucket, span in buckets]
    frame = pd.DataFrame(
        rows, columns=["score", "feature", "part", "up_to", "levels", "term"], dtype=object
    )
    frame["part"] = frame.groupby(["score", "feature"])["part"].transform(
        lambda f: pd.factorize(f)[0]
    )
    return frame.astype({"part": int, "term": float}).sort_values(
        "score", kind="stable", ignore_index=True
    )
