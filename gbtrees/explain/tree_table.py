"""The trees, and the terms of the linear scores that they split on, as data frames."""

from typing import Any

import numpy as np
import pandas as pd

from gbtrees.explain.conditions import Condition, Conditions
from gbtrees.explain.subject import Subject, check_position
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import SCORE
from gbtrees.ops.trees.ensemble import LEFT, RIGHT, parents_of


def trees_frame(subject: Subject, tree: Any = None) -> pd.DataFrame:
    """Return a row for each node, of all trees or of one. docs/explain.md describes the columns."""
    model, trees = subject.model, subject.model.trees
    nodes, parents = np.arange(len(trees.nodes)), parents_of(trees)
    if tree is not None:
        tree = check_position("tree", tree, len(trees.weights))
        nodes = nodes[trees.starts[tree] : trees.starts[tree + 1]]
    owners = np.searchsorted(trees.starts, nodes, "right") - 1
    roots, is_leaf = trees.starts[owners], trees.nodes[nodes, LEFT] < 0
    values = trees.values[nodes] * trees.weights[owners, None].astype(np.float64) * model.link.scale
    values[~is_leaf] = np.nan
    names = [f"value_{output}" for output in subject.outputs] if values.shape[1] > 1 else ["value"]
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
    depths, above = np.zeros(len(nodes), np.int64), parents[nodes]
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
    features, rows = model.features, []
    conditions, starts = Conditions(features), features.term_starts.tolist()
    scores = [
        conditions.name(int(f))
        for f in np.flatnonzero((features.definitions[:, 0] == SCORE) & ~features.are_units)
    ]
    for feature in range(len(starts) - 1) if scores else ():
        terms = features.terms[:, starts[feature] : starts[feature + 1]]
        if not terms.any():
            continue
        name, buckets = conditions.name(feature), conditions.buckets(feature)
        for score, own in zip(scores, terms.astype(float), strict=True):
            rows += [(score, name, feature, *one, own[bucket]) for bucket, one in buckets.items()]
    frame = pd.DataFrame(
        rows, columns=["score", "feature", "part", "up_to", "levels", "term"], dtype=object
    )
    frame["part"] = frame.groupby(["score", "feature"])["part"].transform(
        lambda f: pd.factorize(f)[0]
    )
    return frame.astype({"part": int, "term": float}).sort_values(
        "score", kind="stable", ignore_index=True
    )
