"""From a `Foreign` to a gbtrees `Model` that sends every row to the same leaves."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gbtrees.data.cells import level_text
from gbtrees.data.schema import Column, Schema
from gbtrees.features.feature_set import Features, append_features, append_level_tables, no_features
from gbtrees.features.kinds.levels import group_edges
from gbtrees.interop.importers.foreign import Foreign, ForeignTree, LevelSplit, refuse
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.features import LEVELS, VALUE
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


def assemble(foreign: Foreign, loss: Loss) -> Model:
    """Return the model. `loss` is the one that it will go on training under."""
    found, schema = _flatten(foreign), _schema_of(foreign)
    nodes = widened(np.tile(LEAF, (len(found.left), 1)), WIDE if foreign.categories else NARROW)
    is_split = found.left >= 0
    nodes[is_split, LEFT], nodes[is_split, RIGHT] = found.left[is_split], found.left[is_split] + 1
    features = _add_numbers(no_features(schema), found, nodes)
    for j, levels in foreign.categories.items():
        features = _add_category(features, j, levels, found, nodes)
    if foreign.blanks:
        blanks = np.full((foreign.n_columns, 2), np.nan)
        blanks[list(foreign.blanks)] = list(foreign.blanks.values())
        features = replace(features, blank_ranges=blanks)

    values, mean, variance = _centred(found)
    link = _link(foreign, loss, foreign.base + mean, variance)
    n_trees, covers = len(foreign.trees), np.ceil(found.covers).astype(np.int64)
    weights, values = np.ones(n_trees, np.float32), (values / link.scale).astype(np.float32)
    if not np.isfinite(values).all():
        raise refuse(foreign.library, "a leaf is not finite")
    # Squared gradients were not kept, so each row counts with a usual one.
    usual = 0.1 if loss.output.has_classes else 0.25
    if loss.output.picks_one_class:
        usual = 0.25 / len(mean)
    return Model(
        features=features,
        link=link,
        trees=Trees(found.starts, weights, nodes, values),
        accumulators=np.repeat((covers[:, None] + PRIOR_ROWS) * usual, len(mean), 1).astype(
            np.float32
        ),
        covers=covers,
        gains=(found.gains / link.square_unit * is_split).astype(np.float32),
        rounds=np.arange(n_trees, dtype=np.int32),
        members=np.zeros(n_trees, np.int32),
        rates=np.ones(n_trees),
    )


def _schema_of(foreign: Foreign) -> Schema:
    names = foreign.names or [f"x{j}" for j in range(foreign.n_columns)]
    columns = [Column(name, "number") for name in names]
    for j, levels in foreign.categories.items():
        texts = sorted(map(level_text, levels))
        if len(set(texts)) < len(texts):
            raise refuse(foreign.library, f"two levels of {names[j]!r} are written alike")
        columns[j] = Column(names[j], "category", levels=tuple(texts), vocabulary="exact")
    if len(set(names)) < len(names):
        raise refuse(foreign.library, "two of its columns have one name")
    return Schema(
        tuple(columns), foreign.names is not None, absent_is_blank=foreign.absent_is_blank
    )


def _flatten(foreign: Foreign) -> _Nodes:
    if not foreign.trees:
        raise refuse(foreign.library, "it has no trees")
    parts, level_splits, starts = [], dict[int, LevelSplit](), [0]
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
    order, lefts, rights = [0], tree.left.tolist(), tree.right.tolist()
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
    means, gains = values.copy(), np.zeros(len(left))
    for node in np.flatnonzero(left >= 0)[::-1].tolist():
        a, b = left[node], left[node] + 1
        share, gap = covers[b] / (covers[node] or 1), means[b] - means[a]
        means[node], gains[node] = means[a] + share * gap, covers[a] * share * (gap @ gap)
    return gains


def _add_numbers(features: Features, found: _Nodes, nodes: Array) -> Features:
    """Add a feature for each column of numbers, and more if one cannot hold all its thresholds."""
    columns, order = features.schema.columns, np.argsort(found.columns, kind="stable")
    ends = found.columns[order].searchsorted(np.arange(len(columns) + 1))
    parts = []  # each the number of the copy, the column, its edges, and the splits on them
    for j in (j for j, column in enumerate(columns) if column.kind == "number"):
        splits = order[ends[j] : ends[j + 1]]
        thresholds = found.thresholds[splits]
        edges = np.unique(thresholds[thresholds < np.inf])
        copies = edges.searchsorted(thresholds).clip(max=max(len(edges) - 1, 0)) // _MOST_EDGES
        for copy in range(int(copies.max(initial=0)) + 1):
            parts.append(
                (copy, j, edges[copy * _MOST_EDGES :][:_MOST_EDGES], splits[copies == copy])
            )
    parts.sort(key=lambda part: part[:2])
    for feature, (_, _, edges, splits) in enumerate(parts):
        nodes[splits, FEATURE], nodes[splits, LOW] = feature, ~found.blanks_left[splits]
        nodes[splits, HIGH] = edges.searchsorted(found.thresholds[splits]) + 1
    return append_features(
        features, [(VALUE, part[1], 0) for part in parts], [part[2] for part in parts]
    )


def _add_category(
    features: Features, j: int, levels: Sequence[object], found: _Nodes, nodes: Array
) -> Features:
    """Add features that put levels in one group only if no split of theirs parts them.

    A feature has at most 256 groups, so a column of more levels may need several.
    """
    codes = features.schema.columns[j].level_codes
    places = np.array([codes[level_text(level)] + 2 for level in levels], np.int64)
    splits = np.flatnonzero(found.columns == j)
    groupings, tested = [np.zeros(len(places) + 2, np.int64)], []
    for is_right in _sides(found, splits, places):
        for i in range(max(len(groupings) - _OPEN_GROUPINGS, 0), len(groupings) + 1):
            # Group 0 is that of an unseen level.
            pairs = (2 * groupings[i] if i < len(groupings) else 0) + (is_right != is_right[0])
            numbers = np.cumsum(np.bincount(pairs) > 0) - 1
            if numbers[-1] < MAX_BUCKETS:
                groupings[i : i + 1] = [numbers[pairs]]
                tested.append(i)
                break
    for node, i, is_right in zip(splits, tested, _sides(found, splits, places), strict=True):
        by_group = np.zeros(MAX_BUCKETS, bool)
        by_group[groupings[i][is_right]] = True
        nodes[node, [FEATURE, LOW, HIGH]] = len(features) + i, 0, max(groupings[i].max(), 1)
        nodes[node, SET:] = set_words(by_group)
    tables = [np.where(groups > 0, groups, np.nan) for groups in groupings]
    return append_level_tables(
        features, LEVELS, j, tables, [group_edges(g.max()) for g in groupings]
    )


def _sides(found: _Nodes, splits: Array, places: Array) -> Iterator[Array]:
    """Yield for each split whether it sends each code right, counted from that of the unseen."""
    for node in splits.tolist():
        blanks_left = found.blanks_left[node]
        if (split := found.level_splits.get(node)) is None:  # a threshold on the library's codes
            split = LevelSplit(
                np.flatnonzero(np.arange(len(places)) <= found.thresholds[node]), True, blanks_left
            )
        is_right = np.full(len(places) + 2, split.listed_left)
        is_right[places[split.codes[split.codes < len(places)]]] = not split.listed_left
        is_right[:2] = not split.unseen_left, not blanks_left
        yield is_right


def _centred(found: _Nodes) -> tuple[Array, Array, Array]:
    """Return the values less each tree's mean, and the sums of the trees' means and variances.

    Logits are float32, and would lose digits to a first tree that holds a large mean.
    """
    is_leaf, firsts, sizes = found.left < 0, found.starts[:-1], np.diff(found.starts)
    shares = (found.covers * is_leaf / np.repeat(found.covers[firsts], sizes).clip(1e-300))[:, None]
    means = np.add.reduceat(found.values * shares, firsts)
    values = (found.values - np.repeat(means, sizes, axis=0)) * is_leaf[:, None]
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
