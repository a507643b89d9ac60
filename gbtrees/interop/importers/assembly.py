"""From a `Foreign` to a gbtrees `Ensemble` that sends every row to the same leaves."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gbtrees.data.cells import level_text
from gbtrees.data.schema import Column, Schema
from gbtrees.features.block import NewFeatures
from gbtrees.features.feature_set import FeatureSet
from gbtrees.features.imputation import Imputation
from gbtrees.features.kinds.columns import Values
from gbtrees.features.kinds.levels import LevelGroups, group_edges
from gbtrees.interop.importers.foreign import Foreign, ForeignTree, Levels, LevelSplit, refuse
from gbtrees.model.ensemble import Ensemble
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.grow.leaf_values import PRIOR_ROWS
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
    nodes = widened(np.tile(LEAF, (len(flat.left), 1)), WIDE if foreign.categories else NARROW)
    is_split = flat.left >= 0
    nodes[is_split, LEFT] = flat.left[is_split]
    nodes[is_split, RIGHT] = flat.left[is_split] + 1
    features = _add_numbers(FeatureSet(schema), flat, nodes)
    for j, levels in foreign.categories.items():
        features = _add_category(features, j, levels, flat, nodes)
    if foreign.blanks:
        blanks = np.full((foreign.n_columns, 2), np.nan)
        blanks[list(foreign.blanks)] = list(foreign.blanks.values())
        features = replace(features, imputation=Imputation(blank_ranges=blanks))

    values, mean, variance = _centred(flat)
    link = _link(foreign, loss, foreign.base + mean, variance)
    n_trees = len(foreign.trees)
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
    columns = [Column(name, "number") for name in names]
    for j, levels in foreign.categories.items():
        texts = sorted(map(level_text, levels.values()))
        if len(set(texts)) < len(texts):
            raise refuse(foreign.library, f"two levels of {names[j]!r} are written alike")
        columns[j] = Column(names[j], "category", levels=tuple(texts), vocabulary="exact")
    if len(set(names)) < len(names):
        raise refuse(foreign.library, "two of its columns have one name")
    return Schema(
        columns=tuple(columns),
        named=foreign.names is not None,
        absent_is_blank=foreign.absent_is_blank,
        array_rules=foreign.array_rules,
    )


def _flatten(foreign: Foreign) -> _Nodes:
    if not foreign.trees:
        raise refuse(foreign.library, "it has no trees")
    parts = []
    level_splits = dict[int, LevelSplit]()
    starts = [0]
    for tree in foreign.trees:
        order, left = _breadth_first(tree, foreign)
        values = np.zeros((len(order), len(foreign.base)))
        values[:, tree.output : tree.output + tree.values.shape[1]] = tree.values[order]
        covers = _covers(tree.covers[order].astype(np.float64), left, foreign.n_rows)
        gains = _gains(values, covers, left) if tree.gains is None else tree.gains[order]
        columns = np.where(left < 0, -1, tree.columns[order])
        tests = tree.thresholds[order], tree.blanks_left[order].astype(bool)
        parts.append((left, columns, *tests, values, covers, gains.clip(0)))
        places = {node: starts[-1] + i for i, node in enumerate(order.tolist())}
        level_splits |= {places[n]: split for n, split in tree.level_splits.items() if n in places}
        starts.append(starts[-1] + len(order))
    left, columns, thresholds, blanks_left, values, covers, gains = map(
        np.concatenate, zip(*parts, strict=True)
    )
    if not ((columns < foreign.n_columns) & ((columns >= 0) == (left >= 0))).all():
        raise refuse(foreign.library, "a split tests a column that it does not have")
    return _Nodes(
        np.array(starts),
        left,
        columns,
        thresholds,
        blanks_left,
        values,
        covers,
        gains,
        level_splits,
    )


def _breadth_first(tree: ForeignTree, foreign: Foreign) -> tuple[Array, Array]:
    """Return the nodes that can be reached, and the place among them of each one's left child."""
    order = [0]
    lefts = tree.left.tolist()
    rights = tree.right.tolist()
    for node in order:
        if lefts[node] >= 0:
            order += lefts[node], rights[node]
        if len(order) > len(lefts):
            raise refuse(foreign.library, "a tree's nodes do not form a tree")
    is_split = tree.left[order] >= 0
    return np.array(order), np.where(is_split, 2 * np.cumsum(is_split) - 1, -1)


def _covers(covers: Array, left: Array, n_rows: float | None) -> Array:
    """Return those of the leaves summed upward, as numbers of rows."""
    for node in np.flatnonzero(left >= 0)[::-1].tolist():
        covers[node] = covers[left[node]] + covers[left[node] + 1]
    return covers if n_rows is None else covers * n_rows / (covers[0] or 1)


def _gains(values: Array, covers: Array, left: Array) -> Array:
    """Return how much each split adds to the variance of the tree's values, times its rows."""
    means = values.copy()
    gains = np.zeros(len(left))
    for node in np.flatnonzero(left >= 0)[::-1].tolist():
        a = left[node]
        b = left[node] + 1
        share = covers[b] / (covers[node] or 1)
        gap = means[b] - means[a]
        means[node] = means[a] + share * gap
        gains[node] = covers[a] * share * (gap @ gap)
    return gains


def _add_numbers(features: FeatureSet, flat: _Nodes, nodes: Array) -> FeatureSet:
    """Add a feature for each column of numbers, and more if one cannot hold all its thresholds."""
    columns = features.schema.columns
    order = np.argsort(flat.columns, kind="stable")
    ends = flat.columns[order].searchsorted(np.arange(len(columns) + 1))
    parts = []  # each the number of the copy, the column, its edges, and the splits on them
    for j in (j for j, column in enumerate(columns) if column.kind == "number"):
        splits = order[ends[j] : ends[j + 1]]
        thresholds = flat.thresholds[splits]
        edges = np.unique(thresholds[thresholds < np.inf])
        copies = edges.searchsorted(thresholds).clip(max=max(len(edges) - 1, 0)) // _MOST_EDGES
        for copy in range(int(copies.max(initial=0)) + 1):
            parts.append(
                (copy, j, edges[copy * _MOST_EDGES :][:_MOST_EDGES], splits[copies == copy])
            )
    parts.sort(key=lambda part: part[:2])
    for feature, (_, _, edges, splits) in enumerate(parts):
        nodes[splits, FEATURE] = feature
        nodes[splits, LOW] = ~flat.blanks_left[splits]
        nodes[splits, HIGH] = edges.searchsorted(flat.thresholds[splits]) + 1
    block = Values.of([(j,) for _, j, _, _ in parts])
    return features.extended([NewFeatures(block, [edges for _, _, edges, _ in parts])])


def _add_category(
    features: FeatureSet, j: int, levels: Levels, flat: _Nodes, nodes: Array
) -> FeatureSet:
    """Add features that put levels in one group only if no split of theirs parts them.

    A feature has at most 256 groups, so a column of more levels may need several.
    """
    codes = features.schema.columns[j].level_codes
    own_codes = np.array(list(levels), np.int64)
    places = np.array([codes[level_text(level)] + 2 for level in levels.values()], np.int64)
    splits = np.flatnonzero(flat.columns == j)
    groupings = [np.zeros(len(places) + 2, np.int64)]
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
