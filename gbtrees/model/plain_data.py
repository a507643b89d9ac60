"""A model as plain data, and back. Kernels check no bounds, so reading checks everything."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.stored import require_sound, take
from gbtrees.features.catalog import ALL_KINDS
from gbtrees.features.feature_set import DONOR, N_FILL_FIELDS, Features, no_features
from gbtrees.features.kinds.kind import KINDS
from gbtrees.model.forecast import Forecast
from gbtrees.model.model import Model
from gbtrees.ops import features as kinds
from gbtrees.ops.arrays import Array, as_float32
from gbtrees.ops.buckets import MAX_BUCKETS
from gbtrees.ops.trees.ensemble import (
    FEATURE,
    HIGH,
    LEFT,
    LOW,
    NARROW,
    RIGHT,
    SET,
    SET_WORDS,
    WIDE,
    Trees,
    check_trees,
    roots_of,
    widened,
)
from gbtrees.tasks.losses.base import Link

_FEATURE_ARRAYS = ("definitions", "edges", "edge_starts", "fills")
_MODEL_ARRAYS = ("accumulators", "covers", "gains", "rounds", "members", "rates")
LARGEST_LEAF = 1e34  # so that thousands of them add up to a float32
_FLOAT32 = np.finfo(np.float32)


def model_to_data(model: Model) -> tuple[dict[str, Any], dict[str, Array]]:
    features, link = model.features, model.link
    header: dict[str, Any] = {
        "schema": features.schema.to_dict(),
        "link": link_to_data(link),
    }
    if model.forecast is not None:
        header["forecast"] = model.forecast.to_dict()
    arrays = {f"features/{name}": getattr(features, name) for name in _FEATURE_ARRAYS}
    for kind in ALL_KINDS:
        kind.store(features, header, arrays)
    arrays |= {f"trees/{name}": array for name, array in model.trees._asdict().items()}
    arrays |= {f"trees/{name}": getattr(model, name) for name in _MODEL_ARRAYS}
    nodes = model.trees.nodes
    if features.blank_ranges is not None:
        arrays["features/blank_ranges"] = features.blank_ranges
    if model.trust is not None:
        arrays["trust"] = model.trust
    if features.are_sets.any():
        arrays["trees/sets"] = widened(nodes[_tests_sets(nodes, features)], WIDE)[:, SET:].copy()
    arrays["trees/nodes"] = np.ascontiguousarray(nodes[:, :NARROW])
    return header, arrays


def _tests_sets(nodes: Array, features: Features) -> Array:
    return np.isin(nodes[:, FEATURE], np.flatnonzero(features.are_sets))


def _read_nodes(arrays: Mapping[str, Array], features: Features) -> Array:
    nodes = take(arrays, "trees/nodes", "int32", (None, NARROW))
    if features.are_sets.any():
        nodes, is_set = widened(nodes, WIDE), _tests_sets(nodes, features)
        nodes[is_set, SET:] = take(arrays, "trees/sets", "int32", (int(is_set.sum()), SET_WORDS))
    return nodes


def link_to_data(link: Link) -> dict[str, Any]:
    return {name: np.asarray(value).tolist() for name, value in link._asdict().items()}


def model_from_data(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Model:
    """Raises ValueError, KeyError or TypeError unless the data is a sound model."""
    features = _read_features(header, arrays)
    link = link_from_data(header["link"])
    weights = take(arrays, "trees/weights", "float32", (None,))
    nodes = _read_nodes(arrays, features)
    n_trees, n_nodes, table = len(weights), len(nodes), (len(nodes), len(link.base))
    starts = take(arrays, "trees/starts", "int64", (n_trees + 1,))
    trees = Trees(starts, weights, nodes, take(arrays, "trees/values", "float32", table))
    check_trees(trees)
    _check_splits(trees, features)
    rounds = take(arrays, "trees/rounds", "int32", (n_trees,))
    require_sound(n_trees > 0 and rounds[0] == 0, "there is no first round")
    require_sound(
        np.isin(np.diff(rounds), (0, 1)).all(), "the trees are not in the order of rounds"
    )
    model = Model(
        features=features,
        link=link,
        trees=trees,
        accumulators=take(arrays, "trees/accumulators", "float32", table),
        covers=take(arrays, "trees/covers", "int64", (n_nodes,)),
        gains=take(arrays, "trees/gains", "float32", (n_nodes,)),
        rounds=rounds,
        members=take(arrays, "trees/members", "int32", (n_trees,)),
        rates=take(arrays, "trees/rates", "float64", (n_trees,)),
        forecast=_read_forecast(header, features, link),
        trust=take(arrays, "trust", "float32", (len(features.schema.columns),))
        if "trust" in arrays
        else None,
    )
    _check_numbers(model)
    return model


def link_from_data(data: Mapping[str, Any]) -> Link:
    base = as_float32(data["base"], "the base logits", (None,))
    shift, scale = (np.array(data[name], np.float64) for name in ("shift", "scale"))
    require_sound(
        shift.shape == scale.shape in ((), base.shape), "the link's parts differ in length"
    )
    require_sound(
        len(base) > 0 and np.isfinite(np.r_[base, shift, scale]).all(), "the link is not finite"
    )
    require_sound((scale > 0).all(), "the link's scale is not positive")
    curvature = np.array(data.get("curvature", 1.0), np.float64)
    is_sound = (
        curvature.shape in ((), base.shape) and ((curvature > 0) & (curvature < np.inf)).all()
    )
    require_sound(is_sound, "the link's curvature is not positive")
    numbers: list[Any] = [part if part.ndim else float(part) for part in (shift, scale, curvature)]
    return Link(base, numbers[0], numbers[1], numbers[2], bool(data.get("replaces_hessians")))


def _read_forecast(header: Mapping[str, Any], features: Features, link: Link) -> Forecast | None:
    if "forecast" not in header:
        return None
    forecast = Forecast.from_dict(header["forecast"], features.schema, len(link.base))
    added, gate = forecast.features, [kinds.VALUE, forecast.column, 0]
    is_sound = 0 <= added.start < added.stop <= len(features) and added.step == 1
    require_sound(is_sound and features.definitions[added.start].tolist() == gate, "it has no gate")
    return forecast


def _read_features(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Features:
    schema = Schema.from_dict(header["schema"])
    definitions = take(arrays, "features/definitions", "int32", (None, 3))
    edges = take(arrays, "features/edges", "float64", (None,))
    starts = take(arrays, "features/edge_starts", "int64", (len(definitions) + 1,))
    counts = np.diff(starts)
    is_bounded = (starts >= 0).all() and ((counts >= 0) & (counts <= MAX_BUCKETS - 2)).all()
    require_sound(
        len(counts) and is_bounded and (starts[0], starts[-1]) == (0, len(edges)), "bad edge counts"
    )
    is_first = np.isin(np.arange(1, len(edges)), starts)
    require_sound(((edges[1:] > edges[:-1]) | is_first).all(), "a feature's edges do not ascend")
    fills = _read_fills(arrays, len(schema.columns))
    features = replace(
        no_features(schema), definitions=definitions, edges=edges, edge_starts=starts, fills=fills
    )
    for kind in ALL_KINDS:
        features = kind.restore(features, header, arrays)
    if "features/blank_ranges" in arrays:
        ranges = take(arrays, "features/blank_ranges", "float64", (len(schema.columns), 2), True)
        is_category = [column.kind == "category" for column in schema.columns]
        require_sound(
            np.isnan(ranges[is_category]).all() and not schema.texts, "a category has blank values"
        )
        features = replace(features, blank_ranges=ranges)
    _check_donors(features)
    for feature, (code, first, second) in enumerate(definitions.tolist()):
        is_sound = code in KINDS and KINDS[code].is_sound(features, first, second)
        require_sound(is_sound, f"feature {feature} has a kind or source out of range")
    return features


def _read_fills(arrays: Mapping[str, Array], n_columns: int) -> Array:
    fills = take(arrays, "features/fills", "float64", (None, N_FILL_FIELDS), allows_nan=True)
    require_sound(len(fills) in (0, n_columns), "the values for blanks do not fit the columns")
    require_sound(
        np.isin(fills[:, DONOR], np.arange(n_columns)).all(), "a blank's donor is no column"
    )
    return fills


def _check_donors(features: Features) -> None:
    """A category's values are codes that kernels look up, so none may be computed."""
    filled = (features.schema.columns[j] for j in features.imputed_columns)
    require_sound(all(column.kind != "category" for column in filled), "a category has a donor")


def _check_numbers(model: Model) -> None:
    for weights in (model.trees.weights, model.rates):
        is_sound = weights.min() >= _FLOAT32.smallest_normal and weights.max() <= _FLOAT32.max
        require_sound(is_sound, "a tree's weight is not positive and finite")
    require_sound(model.accumulators.min() > 0, "an accumulator is not positive")
    largest = float(abs(model.trees.values).max()) * max(
        float(model.trees.weights.max()), float(model.rates.max())
    )
    require_sound(largest < LARGEST_LEAF, "a leaf is infinite, or nearly so")
    require_sound(
        model.trust is None or 0 < model.trust.min() <= model.trust.max() <= 1, "bad trust"
    )
    require_sound(model.covers.min() >= 0, "a node has a negative number of rows")


def _check_splits(trees: Trees, features: Features) -> None:
    ids = np.arange(len(trees.nodes)) - roots_of(trees)
    is_split = trees.nodes[:, LEFT] >= 0
    splits = trees.nodes[is_split]
    require_sound((splits[:, FEATURE] < len(features)).all(), "a split tests an unknown feature")
    in_range = np.isin(splits[:, LOW], (0, 1)) & (
        splits[:, HIGH] < features.n_buckets[splits[:, FEATURE]]
    )
    require_sound(in_range.all(), "a split tests a bucket out of range")
    require_sound((splits[:, LEFT] > ids[is_split]).all(), "a child precedes its parent")
    require_sound((splits[:, RIGHT] == splits[:, LEFT] + 1).all(), "two siblings are apart")
