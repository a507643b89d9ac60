"""The features of `gbtrees.ops.features` as graph nodes, with the very same float64 values."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from gbtrees.features.feature_set import DONOR, INTERCEPT, SLOPE, Features, key_factors
from gbtrees.interop.onnx.graph import Tensor, concatenate
from gbtrees.interop.onnx.trees import Inputs, add_trees, leaf_values, search_trees
from gbtrees.ops import features as kinds
from gbtrees.ops.arrays import Array

_DAY = 86400


def compute_inputs(columns: Tensor, features: Features, tested: Array) -> Inputs:
    """Return the `tested` features, and those that their scores read, from `columns`."""
    wanted = features.with_their_inputs(tested)
    is_score, is_unit = features.definitions[wanted, 0] == kinds.SCORE, features.are_units[wanted]
    groups, columns = _group(features, wanted[~is_score]), _imputed(columns, features)
    parts = [_compute(columns, features, features.definitions[group]) for group in groups]
    places, numbers = np.zeros(len(features), np.int64), features.definitions[wanted, 1]
    places[np.concatenate([*groups, wanted[is_score]])] = np.arange(len(wanted))
    inputs, sums = Inputs(concatenate(parts, axis=1), places, features), []
    if len(scores := numbers[is_score & ~is_unit]):
        terms = np.split(features.terms[scores].T, features.term_starts[1:-1])
        sums.append(add_trees(inputs, search_trees(dict(enumerate(terms))), np.zeros(len(scores))))
    if is_unit.any() and (units := features.units) is not None:
        pairs = zip(units.inputs.tolist(), units.tables, strict=True)
        tables = {f: table[: features.n_buckets[f], None] for f, table in pairs}
        standardised = leaf_values(inputs, search_trees(tables), np.dtype(np.float64))
        loadings = units.loadings[:, numbers[is_unit]]
        sums.append(standardised.along("Squeeze", [2]).apply("Gemm", loadings, transA=1))
    return Inputs(concatenate([inputs.values, *sums], axis=1), places, features)


def _imputed(columns: Tensor, features: Features) -> Tensor:
    if (ranges := features.blank_ranges) is not None:
        from_least = columns.apply("GreaterOrEqual", ranges[:, 0], dtype=bool)
        is_blank = from_least.apply("And", columns.apply("LessOrEqual", ranges[:, 1], dtype=bool))
        columns = columns.put(is_blank, np.nan)
    if not len(features.imputed_columns):
        return columns
    donors, slopes, intercepts = features.fills[:, [DONOR, SLOPE, INTERCEPT]].T
    n_more = sum(text.width for text in features.schema.texts.values())
    donors, slopes, intercepts = (
        np.append(one, [value] * n_more)
        for one, value in ((donors, 0), (slopes, np.nan), (intercepts, 0))
    )
    return _filled(columns, columns.take(donors.astype(np.int64), axis=1) * slopes + intercepts)


def _filled(values: Tensor, fills: Tensor | Array) -> Tensor:
    return values.put(values.apply("IsNaN", dtype=bool), fills)


def _group(features: Features, wanted: Array) -> list[list[int]]:
    """Return the features that one expression can compute together."""
    groups = defaultdict(list)
    for feature in wanted.tolist():
        kind, first, second = features.definitions[feature].tolist()
        groups[kind, {kinds.LOOKUP: first, kinds.CALENDAR: second}.get(kind)].append(feature)
    return list(groups.values())


def _compute(columns: Tensor, features: Features, definitions: Array) -> Tensor:
    kind, firsts, seconds = int(definitions[0, 0]), definitions[:, 1], definitions[:, 2]
    return _FORMULAS[kind](columns, features, firsts, seconds)


def _values(columns: Tensor, features: Features, firsts: Array, seconds: Array) -> Tensor:
    return columns.take(firsts, axis=1)


def _text_values(columns: Tensor, features: Features, firsts: Array, places: Array) -> Tensor:
    return columns.take(places, axis=1)


def _indicators(columns: Tensor, features: Features, firsts: Array, levels: Array) -> Tensor:
    codes = columns.take(firsts, axis=1)
    return codes.equals(levels).astype(np.float64).put(codes < np.minimum(levels, 0), np.nan)


def _statistics(columns: Tensor, features: Features, firsts: Array, slots: Array) -> Tensor:
    encoder = features.encoders[firsts[0]]
    *factors, n_possible = key_factors(features.schema, encoder.columns)
    digits = [columns.take(j, axis=1).astype(np.int64) + 1 for j in encoder.columns]
    keys, least = digits[0], digits[0]
    for digit, factor in zip(digits[1:], factors[1:], strict=True):
        keys, least = keys + digit * factor, least.apply("Min", digit)
    unlisted = len(encoder.keys)
    if unlisted < n_possible:
        keys = keys.look_up(encoder.keys, np.arange(unlisted, dtype=np.int64), unlisted)
    table = columns.graph.constant(encoder.statistics[slots].T)
    return table.take(keys.put(least < 0, unlisted), axis=0).astype(np.float64)


def _by_level(columns: Tensor, features: Features, firsts: Array, tables: Array) -> Tensor:
    places = columns.take(firsts, axis=1).astype(np.int64) + (
        features.formulas.table_starts[tables] + 2
    )
    return columns.graph.constant(features.formulas.tables).take(places, axis=0).astype(np.float64)


def _calendar_parts(columns: Tensor, features: Features, firsts: Array, parts: Array) -> Tensor:
    seconds, origins = columns.take(firsts, axis=1), features.formulas.origins[firsts]
    is_missing = ((seconds + origins).apply("Abs") < 1e17).apply("Not")
    whole = seconds.put(is_missing, 0).apply("Floor").astype(np.int64) + origins
    return _calendar_part(whole, int(parts[0])).astype(np.float64).put(is_missing, np.nan)


def _calendar_part(seconds: Tensor, part: int) -> Tensor:
    time_of_day = seconds % _DAY
    if part == kinds.TIME_OF_DAY:
        return time_of_day
    day = (seconds - time_of_day) // _DAY
    if part == kinds.WEEKDAY:
        return (day + 3) % 7
    # Counted from 1 March of the year 0, so that leap days end their years and centuries.
    day = (day + 719468) % 146097
    day = (day - (day // 36524).apply("Min", 3) * 36524) % 1461
    day -= (day // 365).apply("Min", 3) * 365
    month = (day * 5 + 2) // 153
    day -= (month * 153 + 2) // 5 - 1
    return day if part == kinds.DAY_OF_MONTH else ((month + 2) % 12 + 1) * 100 + day


def _pairs(
    operator: str, columns: Tensor, features: Features, firsts: Array, seconds: Array
) -> Tensor:
    fills = features.formulas.fills
    left = _filled(columns.take(firsts, axis=1), fills[firsts, 0])
    right = _filled(columns.take(seconds, axis=1), fills[seconds, int(operator == "Div")])
    if operator == "Div":  # -0.0 is zero too, and an optimiser would drop a `+ 0.0`
        right = right.put(right.equals(0), 0)
    return left.apply(operator, right)


_FORMULAS: dict[int, Callable[[Tensor, Features, Array, Array], Tensor]] = {
    kinds.VALUE: _values,
    kinds.INDICATOR: _indicators,
    kinds.LOOKUP: _statistics,
    kinds.TEXT: _text_values,
    kinds.LEVELS: _by_level,
    kinds.RANK: _by_level,
    kinds.CALENDAR: _calendar_parts,
    kinds.DIFFERENCE: partial(_pairs, "Sub"),
    kinds.PRODUCT: partial(_pairs, "Mul"),
    kinds.RATIO: partial(_pairs, "Div"),
}
