"""A model as plain data, and back. Kernels check no bounds, so reading checks everything."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gbtrees.data.encoders import MAX_KEYS, Encoder, key_factors
from gbtrees.data.features import DONOR, N_FILL_FIELDS, Features
from gbtrees.data.schema import Schema
from gbtrees.losses.base import Link
from gbtrees.model.forecast import Forecast
from gbtrees.model.model import Model
from gbtrees.ops import features as kinds
from gbtrees.ops.buckets import MAX_BUCKETS, Array
from gbtrees.ops.checks import Shape, as_float32
from gbtrees.ops.ensemble import (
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

_FEATURE_ARRAYS = ("definitions", "edges", "edge_starts", "term_starts", "terms", "fills")
_MODEL_ARRAYS = ("accumulators", "covers", "gains", "rounds", "members", "rates")
LARGEST_LEAF = 1e34  # so that thousands of them add up to a float32
_FLOAT32 = np.finfo(np.float32)


def model_to_data(model: Model) -> tuple[dict[str, Any], dict[str, Array]]:
    features, link = model.features, model.link
    header: dict[str, Any] = {
        "schema": features.schema.to_dict(),
        "encoders": [list(encoder.columns) for encoder in features.encoders],
        "link": link_to_data(link),
    }
    if model.forecast is not None:
        header["forecast"] = model.forecast.to_dict()
    arrays = {f"features/{name}": getattr(features, name) for name in _FEATURE_ARRAYS}
    for i, encoder in enumerate(features.encoders):
        arrays |= {
            f"encoders/{i}/{n}": getattr(encoder, n) for n in ("keys", "statistics", "counts")
        }
        arrays[f"encoders/{i}/settings"] = np.array(
            [encoder.prior_weight, encoder.of_residuals], np.float64
        )
    arrays |= {f"trees/{name}": array for name, array in model.trees._asdict().items()}
    arrays |= {f"trees/{name}": getattr(model, name) for name in _MODEL_ARRAYS}
    nodes = model.trees.nodes
    if features.blank_ranges is not None:
        arrays["features/blank_ranges"] = features.blank_ranges
    if model.trust is not None:
        arrays["trust"] = model.trust
    if features.level_tables:
        arrays["features/level_tables"] = features.formulas.tables
        arrays["features/table_starts"] = features.formulas.table_starts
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
    _require(n_trees > 0 and rounds[0] == 0, "there is no first round")
    _require(np.isin(np.diff(rounds), (0, 1)).all(), "the trees are not in the order of rounds")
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


def take(
    arrays: Mapping[str, Array], name: str, dtype: str, shape: Shape, allows_nan: bool = False
) -> Array:
    """The array of that name, if it has that dtype and shape."""
    array = arrays[name]
    fits = array.ndim == len(shape) and all(
        s in (None, n) for n, s in zip(array.shape, shape, strict=True)
    )
    _require(array.dtype == dtype and fits, f"{name} is {array.dtype} of shape {array.shape}")
    _require(allows_nan or not np.isnan(array).any(), f"{name} holds NaN")
    return array


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def link_from_data(data: Mapping[str, Any]) -> Link:
    base = as_float32(data["base"], "the base logits", (None,))
    shift, scale = (np.array(data[name], np.float64) for name in ("shift", "scale"))
    _require(shift.shape == scale.shape in ((), base.shape), "the link's parts differ in length")
    _require(
        len(base) > 0 and np.isfinite(np.r_[base, shift, scale]).all(), "the link is not finite"
    )
    _require((scale > 0).all(), "the link's scale is not positive")
    curvature = np.array(data.get("curvature", 1.0), np.float64)
    is_sound = (
        curvature.shape in ((), base.shape) and ((curvature > 0) & (curvature < np.inf)).all()
    )
    _require(is_sound, "the link's curvature is not positive")
    numbers: list[Any] = [part if part.ndim else float(part) for part in (shift, scale, curvature)]
    return Link(base, numbers[0], numbers[1], numbers[2], bool(data.get("replaces_hessians")))


def _read_forecast(header: Mapping[str, Any], features: Features, link: Link) -> Forecast | None:
    if "forecast" not in header:
        return None
    forecast = Forecast.from_dict(header["forecast"], features.schema, len(link.base))
    added, gate = forecast.features, [kinds.VALUE, forecast.column, 0]
    is_sound = 0 <= added.start < added.stop <= len(features) and added.step == 1
    _require(is_sound and features.definitions[added.start].tolist() == gate, "it has no gate")
    return forecast


def _read_features(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Features:
    schema = Schema.from_dict(header["schema"])
    definitions = take(arrays, "features/definitions", "int32", (None, 3))
    edges = take(arrays, "features/edges", "float64", (None,))
    starts = take(arrays, "features/edge_starts", "int64", (len(definitions) + 1,))
    counts = np.diff(starts)
    is_bounded = (starts >= 0).all() and ((counts >= 0) & (counts <= MAX_BUCKETS - 2)).all()
    _require(
        len(counts) and is_bounded and (starts[0], starts[-1]) == (0, len(edges)), "bad edge counts"
    )
    is_first = np.isin(np.arange(1, len(edges)), starts)
    _require(((edges[1:] > edges[:-1]) | is_first).all(), "a feature's edges do not ascend")
    term_starts = take(arrays, "features/term_starts", "int64", (None,))
    expected = np.cumsum([0, *counts + 2])[: max(len(term_starts), 1)]
    _require(np.array_equal(term_starts, expected), "the scores' terms do not fit their inputs")
    terms = take(arrays, "features/terms", "float32", (None, int(term_starts[-1])))
    encoders = tuple(
        _read_encoder(schema, tuple(columns), arrays, f"encoders/{i}")
        for i, columns in enumerate(header["encoders"])
    )
    fills = _read_fills(arrays, len(schema.columns))
    features = Features(
        schema,
        definitions,
        encoders,
        edges,
        starts,
        term_starts,
        terms,
        fills,
        _read_level_tables(arrays),
    )
    if "features/blank_ranges" in arrays:
        ranges = take(arrays, "features/blank_ranges", "float64", (len(schema.columns), 2), True)
        is_category = [column.kind == "category" for column in schema.columns]
        _require(
            np.isnan(ranges[is_category]).all() and not schema.texts, "a category has blank values"
        )
        features = replace(features, blank_ranges=ranges)
    _check_donors(features)
    _check_definitions(features)
    _check_runs(features)
    return features


def _read_level_tables(arrays: Mapping[str, Array]) -> tuple[Array, ...]:
    if "features/level_tables" not in arrays:
        return ()
    values = take(arrays, "features/level_tables", "float32", (None,), allows_nan=True)
    return tuple(np.split(values, take(arrays, "features/table_starts", "int64", (None,))[1:-1]))


def _read_fills(arrays: Mapping[str, Array], n_columns: int) -> Array:
    fills = take(arrays, "features/fills", "float64", (None, N_FILL_FIELDS), allows_nan=True)
    _require(len(fills) in (0, n_columns), "the values for blanks do not fit the columns")
    _require(np.isin(fills[:, DONOR], np.arange(n_columns)).all(), "a blank's donor is no column")
    return fills


def _check_donors(features: Features) -> None:
    """A category's values are codes that kernels look up, so none may be computed."""
    filled = (features.schema.columns[j] for j in features.imputed_columns)
    _require(all(column.kind != "category" for column in filled), "a category has a donor")


def _read_encoder(
    schema: Schema, columns: tuple[int, ...], arrays: Mapping[str, Array], name: str
) -> Encoder:
    is_sound = 0 < len(columns) <= kinds.MAX_COMBINED and all(
        type(j) is int and 0 <= j < len(schema.columns) and schema.columns[j].kind == "category"
        for j in columns
    )
    _require(is_sound and key_factors(schema, columns)[-1] < MAX_KEYS, f"{name} has bad columns")
    keys = take(arrays, f"{name}/keys", "int64", (None,))
    n_possible = key_factors(schema, columns)[-1]
    is_sound = len(keys) > 0 and (len(columns) > 1 or len(keys) == n_possible)
    is_sound = is_sound and keys[0] >= 0 and keys[-1] < n_possible
    _require(is_sound and (keys[1:] > keys[:-1]).all(), f"{name} has bad keys")
    statistics = take(arrays, f"{name}/statistics", "float32", (None, len(keys) + 1))
    counts = take(arrays, f"{name}/counts", "float32", keys.shape)
    is_finite = np.isfinite(statistics).all() and np.isfinite(counts).all()
    _require(is_finite and counts.min() >= 0, f"{name} has bad statistics")
    prior_weight, of_residuals = take(arrays, f"{name}/settings", "float64", (2,)).tolist()
    _require(1e-6 < prior_weight < 1e6 and of_residuals in (0, 1), f"{name} has bad settings")
    return Encoder(columns, keys, statistics, counts, prior_weight, bool(of_residuals))


def _check_definitions(features: Features) -> None:
    n_inputs = len(features.term_starts) - 1
    is_score = features.definitions[:, 0] == kinds.SCORE
    _require((is_score[1:] >= is_score[:-1]).all(), "a score comes before another kind of feature")
    tables = features.definitions[np.isin(features.definitions[:, 0], kinds.BY_LEVEL), 2]
    _require(
        np.array_equal(tables, np.arange(len(features.level_tables))),
        "the level tables do not fit their features",
    )
    _require(not is_score.any() or 0 < n_inputs <= (~is_score).sum(), "the scores' inputs are bad")
    plain = set(features.definitions[features.definitions[:, 0] == kinds.VALUE, 1].tolist())
    for feature, definition in enumerate(features.definitions.tolist()):
        is_sound = _is_sound_definition(features, plain, *definition)
        _require(is_sound, f"feature {feature} has a kind or source out of range")


def _is_sound_definition(
    features: Features, plain: set[int], kind: int, first: int, second: int
) -> bool:
    """`plain` is the columns that are features as they stand, which are checked in their turn."""
    columns, encoders = features.schema.columns, features.encoders
    if kind == kinds.SCORE:
        return 0 <= first < len(features.terms)
    if kind == kinds.LOOKUP:
        return 0 <= first < len(encoders) and 0 <= second < len(encoders[first].statistics)
    if kinds.has_two_columns(kind):
        return first in plain and second in plain
    if not 0 <= first < len(columns):
        return False
    if kind == kinds.TEXT:
        return second in features.schema.text_places.get(first, ())
    if kind in kinds.BY_LEVEL:
        tables, size = features.level_tables, len(columns[first].levels) + 2
        return (
            columns[first].kind == "category"
            and 0 <= second < len(tables)
            and len(tables[second]) == size
        )
    if columns[first].kind == "category":
        return kind == kinds.INDICATOR and -1 <= second < len(columns[first].levels)
    is_calendar = kind == kinds.CALENDAR and columns[first].kind == "datetime"
    return kind == kinds.VALUE or (is_calendar and second in kinds.CALENDAR_PARTS)


def _check_runs(features: Features) -> None:
    """Training writes the buckets of an encoder's slots, and of the scores, as one run each."""
    definitions = features.definitions
    lookups = np.flatnonzero(definitions[:, 0] == kinds.LOOKUP)
    slots = [[i, k] for i, one in enumerate(features.encoders) for k in range(len(one.statistics))]
    _require(definitions[lookups, 1:].tolist() == slots, "the encoders do not fit their features")
    is_next = (np.diff(lookups) == 1) | (definitions[lookups[1:], 2] == 0)
    _require(is_next.all(), "an encoder's features are apart")
    scores = definitions[definitions[:, 0] == kinds.SCORE, 1]
    is_sound = len(scores) == len(features.terms) and (scores == np.arange(len(scores))).all()
    _require(is_sound and np.isfinite(features.terms).all(), "the scores do not fit their terms")


def _check_numbers(model: Model) -> None:
    for weights in (model.trees.weights, model.rates):
        is_sound = weights.min() >= _FLOAT32.smallest_normal and weights.max() <= _FLOAT32.max
        _require(is_sound, "a tree's weight is not positive and finite")
    _require(model.accumulators.min() > 0, "an accumulator is not positive")
    largest = float(abs(model.trees.values).max()) * max(
        float(model.trees.weights.max()), float(model.rates.max())
    )
    _require(largest < LARGEST_LEAF, "a leaf is infinite, or nearly so")
    _require(model.trust is None or 0 < model.trust.min() <= model.trust.max() <= 1, "bad trust")
    _require(model.covers.min() >= 0, "a node has a negative number of rows")


def _check_splits(trees: Trees, features: Features) -> None:
    ids = np.arange(len(trees.nodes)) - roots_of(trees)
    is_split = trees.nodes[:, LEFT] >= 0
    splits = trees.nodes[is_split]
    _require((splits[:, FEATURE] < len(features)).all(), "a split tests an unknown feature")
    in_range = np.isin(splits[:, LOW], (0, 1)) & (
        splits[:, HIGH] < features.n_buckets[splits[:, FEATURE]]
    )
    _require(in_range.all(), "a split tests a bucket out of range")
    _require((splits[:, LEFT] > ids[is_split]).all(), "a child precedes its parent")
    _require((splits[:, RIGHT] == splits[:, LEFT] + 1).all(), "two siblings are apart")
