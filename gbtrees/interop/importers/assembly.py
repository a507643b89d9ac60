"""From a `Foreign` to a gbtrees `Ensemble` that sends every row to the same leaves."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gbtrees.data.cells import level_text
from gbtrees.data.schema import Column, Columns, Schema
from gbtrees.features.block import NewFeatures
from gbtrees.features.feature_set import FeatureSet
from gbtrees.features.imputation import Imputation
from gbtrees.features.kinds.columns import Values
from gbtrees.features.kinds.levels import LevelGroups, group_edges
from gbtrees.interop.importers.foreign import Foreign, Levels, LevelSplit, refuse
from gbtrees.model.ensemble import Ensemble
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.grow.leaf_values import PRIOR_ROWS
from gbtrees.ops.trees.children import order_breadth_first, summarize_splits
from gbtrees.ops.trees.ensemble import (
    FEATURE,
    HIGH,
    LEAF,
    LEFT,
    LOW,
    NARROW,
    RIGHT,
    SET,
    WIDE,
    Trees,
    set_words,
    widened,
)
from gbtrees.tasks.losses.base import Link, Loss

_MOST_EDGES = MAX_BUCKETS - 2
_OPEN_GROUPINGS = 4  # the latest, in which a set of levels looks for room


class _Nodes(NamedTuple):
    """All trees' nodes, breadth first within each, so that siblings are side by side."""

    starts: Array
    left: Array  # counted from the tree's root
    columns: Array  # -1 at a leaf
    thresholds: Array
    blanks_left: Array
    values: Array
    covers: Array
    gains: Array
    level_splits: dict[int, LevelSplit]


def assemble(foreign: Foreign, loss: Loss) -> Ensemble:
    """Return the model. `loss` is the one that it will go on training under."""
    flat = _flatten(foreign)
    schema = _schema_of(foreign)
    leaf = widened([LEAF], WIDE if foreign.categories else NARROW)
    nodes = leaf.repeat(len(flat.left), axis=0)
    is_split = flat.left >= 0
    nodes[:, LEFT] = flat.left
    nodes[:, RIGHT] = flat.left + is_split
    features = _add_numbers(FeatureSet(schema), flat, nodes)
    for j, levels in foreign.categories.items():
        features = _add_category(features, j, levels, flat, nodes)
    if foreign.blanks:
        blanks = np.full((foreign.n_columns, 2), np.nan)
        blanks[list(foreign.blanks)] = list(foreign.blanks.values())
        features = replace(features, imputation=Imputation(blank_ranges=blanks))

    values, mean, variance = _centred(flat)
    link = _link(foreign, loss, foreign.base + mean, variance)
    n_trees = len(foreign.trees.sizes)
    covers = np.ceil(flat.covers).astype(np.int64)
    weights = np.ones(n_trees, np.float32)
    values = (values / link.scale).astype(np.float32)
    if not np.isfinite(values).all():
        raise refuse(foreign.library, "a leaf is not finite")
    # Squared gradients were not kept, so each row counts with a usual one.
    usual = 0.25 / len(mean) if loss.output.picks_one_class else 0.25
    if loss.output.has_classes and not loss.output.picks_one_class:
        usual = 0.1
    return Ensemble(
        features=features,
        link=link,
        trees=Trees(flat.starts, weights, nodes, values),
        accumulators=np.repeat((covers[:, None] + PRIOR_ROWS) * usual, len(mean), 1).astype(
            np.float32
        ),
        covers=covers,
        gains=(flat.gains / link.square_unit * is_split).astype(np.float32),
        rounds=np.arange(n_trees, dtype=np.int32),
        members=np.zeros(n_trees, np.int32),
        rates=np.ones(n_trees),
    )


def _schema_of(foreign: Foreign) -> Schema:
    names = foreign.names or [f"x{j}" for j in range(foreign.n_columns)]
    categories = {}
    for j, levels in foreign.categories.items():
        texts = sorted(map(level_text, levels.values()))
        if len(set(texts)) < len(texts):
            raise refuse(foreign.library, f"two levels of {names[j]!r} are written alike")
        categories[j] = Column(names[j], "category", levels=tuple(texts), vocabulary="exact")
    if len(set(names)) < len(names):
        raise refuse(foreign.library, "two of its columns have one name")
    return Schema(
        columns=Columns(names, categories),
        named=foreign.names is not None,
        absent_is_blank=foreign.absent_is_blank,
        array_rules=foreign.array_rules,
    )


def _flatten(foreign: Foreign) -> _Nodes:
    trees = foreign.trees
    order, left = np.empty((2, len(trees.left)), np.int64)
    starts = np.zeros(len(trees.sizes) + 1, np.int64)
    children = (np.ascontiguousarray(ids, np.int64) for ids in (trees.left, trees.right))
    if not order_breadth_first(trees.sizes.astype(np.int64), *children, starts, order, left):
        raise refuse(foreign.library, "a tree's nodes do not form a tree")
    order = order[: starts[-1]]
    left = left[: starts[-1]]
    columns = np.where(left < 0, -1, trees.columns[order].astype(np.int64, copy=False))
    if not ((columns < foreign.n_columns) & ((columns >= 0) == (left >= 0))).all():
        raise refuse(foreign.library, "a split tests a column that it does not have")
    values = trees.values_by_output(len(foreign.base)).take(order, axis=0)
    covers = trees.covers[order].astype(np.float64)
    gains = np.zeros(len(order))
    summarize_splits(starts, left, covers, values.copy(), gains)
    if foreign.n_rows is not None:
        totals = covers[starts[:-1]]
        totals = np.where(totals == 0, 1, totals).repeat(np.diff(starts))
        covers = covers * foreign.n_rows / totals
        gains *= foreign.n_rows / totals
    places = np.full(len(trees.left), -1)
    places[order] = np.arange(len(order))
    return _Nodes(
        starts=starts,
        left=left,
        columns=columns,
        thresholds=trees.thresholds[order],
        blanks_left=trees.blanks_left[order].astype(bool),
        values=values,
        covers=covers,
        gains=gains if trees.gains is None else trees.gains[order].clip(0),
        level_splits={int(places[node]): split for node, split in trees.level_splits.items()},
    )


def _add_numbers(features: FeatureSet, flat: _Nodes, nodes: Array) -> FeatureSet:
    """Add a feature for each column of numbers, and more if one cannot hold all its thresholds."""
    is_number = np.ones(features.schema.n_columns + 1, bool)
    is_number[[*features.schema.described, -1]] = False  # the last is for the leaves
    splits = np.flatnonzero(is_number[flat.columns])
    columns = flat.columns[splits]
    # Each distinct pair of a column and a threshold gets a key, in their order.
    levels, ranks = np.unique(flat.thresholds[splits], return_inverse=True)
    n_levels = max(len(levels), 1)
    keys, places = np.unique(columns * n_levels + ranks, return_inverse=True)
    key_columns = keys // n_levels
    thresholds = levels[keys % n_levels]
    is_edge = thresholds < np.inf
    n_edges = np.bincount(key_columns[is_edge], minlength=len(is_number) - 1)
    n_copies = np.maximum(-(-n_edges // _MOST_EDGES), 1) * is_number[:-1]
    # The features are every column's first copy, then the second copies, and so on.
    has_copy = n_copies > np.arange(n_copies.max())[:, None]
    feature_ids = np.cumsum(has_copy).reshape(has_copy.shape) - 1
    n_below = np.arange(len(keys)) - key_columns.searchsorted(key_columns)
    n_below = np.minimum(n_below, n_edges[key_columns])
    copies = np.minimum(n_below // _MOST_EDGES, n_copies[key_columns] - 1)
    key_features = feature_ids[copies, key_columns]
    nodes[splits, FEATURE] = key_features[places]
    nodes[splits, LOW] = ~flat.blanks_left[splits]
    nodes[splits, HIGH] = (n_below - copies * _MOST_EDGES + 1)[places]
    block = Values(np.nonzero(has_copy)[1].astype(np.int64))
    edges = thresholds[is_edge][key_features[is_edge].argsort(kind="stable")]
    ends = np.cumsum(np.bincount(key_features[is_edge], minlength=len(block)))
    return features.extended([NewFeatures(block, np.split(edges, ends)[:-1])])


def _add_category(
    features: FeatureSet, j: int, levels: Levels, flat: _Nodes, nodes: Array
) -> FeatureSet:
    """Add features whose groups of levels no split parts.

    A feature has at most 256 groups, so a column of more levels may need several.
    """
    codes = features.schema.columns[j].level_codes
    own_codes = np.array(list(levels), np.int64)
    places = np.array([codes[level_text(level)] + 2 for level in levels.values()], np.int64)
    splits = np.flatnonzero(flat.columns == j)
    groupings = [np.zeros(len(places) + 2, np.int64)]
    if len(places) + 2 < MAX_BUCKETS:  # a group for each level, so that later trees can part any
        groupings = [np.arange(len(places) + 2)]
    tested = []
    for is_right in _sides(flat, splits, own_codes, places):
        for i in range(max(len(groupings) - _OPEN_GROUPINGS, 0), len(groupings) + 1):
            # Group 0 is that of an unseen level.
            pairs = (2 * groupings[i] if i < len(groupings) else 0) + (is_right != is_right[0])
            numbers = np.cumsum(np.bincount(pairs) > 0) - 1
            if numbers[-1] < MAX_BUCKETS:
                groupings[i : i + 1] = [numbers[pairs]]
                tested.append(i)
                break
    for node, i, is_right in zip(
        splits, tested, _sides(flat, splits, own_codes, places), strict=True
    ):
        by_group = np.zeros(MAX_BUCKETS, bool)
        by_group[groupings[i][is_right]] = True
        nodes[node, [FEATURE, LOW, HIGH]] = len(features) + i, 0, max(groupings[i].max(), 1)
        nodes[node, SET:] = set_words(by_group)
    block = LevelGroups(j, np.where(np.array(groupings) > 0, groupings, np.nan).astype(np.float32))
    return features.extended([NewFeatures(block, [group_edges(g.max()) for g in groupings])])


def _sides(flat: _Nodes, splits: Array, own_codes: Array, places: Array) -> Iterator[Array]:
    """Yield for each split whether it sends each of our codes right, counted from the unseen.

    The library's `own_codes` ascend, and `places` says where each is in that count.
    """
    for node in splits.tolist():
        blanks_left = flat.blanks_left[node]
        if (split := flat.level_splits.get(node)) is None:  # a threshold on the library's codes
            split = LevelSplit(own_codes[own_codes <= flat.thresholds[node]], True, blanks_left)
        is_right = np.full(len(places) + 2, split.listed_left)
        listed = split.codes[split.codes <= own_codes.max(initial=-1)]
        is_right[places[own_codes.searchsorted(listed)]] = not split.listed_left
        is_right[:2] = not split.unseen_left, not blanks_left
        yield is_right


def _centred(flat: _Nodes) -> tuple[Array, Array, Array]:
    """Return the values less each tree's mean, and the sums of the trees' means and variances.

    Logits are float32, and would lose digits to a first tree that holds a large mean.
    """
    is_leaf = flat.left < 0
    firsts = flat.starts[:-1]
    sizes = np.diff(flat.starts)
    shares = (flat.covers * is_leaf / np.repeat(flat.covers[firsts], sizes).clip(1e-300))[:, None]
    means = np.add.reduceat(flat.values * shares, firsts)
    values = (flat.values - np.repeat(means, sizes, axis=0)) * is_leaf[:, None]
    return values, means.sum(axis=0), (values**2 * shares).sum(axis=0)


def _link(foreign: Foreign, loss: Loss, mean: Array, variance: Array) -> Link:
    """Return a link like the one that `loss` would have fitted, as far as the trees tell."""
    if loss.output.is_probability:
        return Link(mean.astype(np.float32))
    scale = np.ones(len(mean))
    if loss.is_of_errors:  # a tree at rate r explains about 2 / r times its own variance
        spreads = np.sqrt(2 * variance / min(foreign.parameters["learning_rate"], 1))
        scale[:] = foreign.parameters.get("huber_delta") or [
            2.0 ** math.frexp(x)[1] for x in spreads
        ]
    base = np.zeros(len(mean), np.float32)
    return Link(base, mean, scale) if len(mean) > 1 else Link(base, float(mean[0]), float(scale[0]))
