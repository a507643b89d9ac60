"""Bringing the header of a file of an earlier format version up to date.

docs/format.md describes each version. A migration keeps every prediction as it was.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from gbtrees.data.profile import N_MARKS, Bins
from gbtrees.data.stored import arrays_under, prefixed, require_sound, take
from gbtrees.model.file.container import json_from_array, json_to_array
from gbtrees.ops.arrays import Array

Header = dict[str, Any]

_NEW_IN_VERSION_2 = "min_child_weight", "min_split_gain", "colsample_bytree", "variants"
_SPREAD = "calibration/spread/header"  # JSON with a schema of its own
_WIDENING = "calibration/future/widening"
# The kinds of feature of version 2, by their codes.
_VALUE, _INDICATOR, _LOOKUP, _CALENDAR, _SCORE, _DIFFERENCE, _PRODUCT, _RATIO = range(8)
_TEXT, _LEVELS, _RANK = range(8, 11)

_TUNING_OF_VERSION_2 = {  # where it differs from today's, for a checkpoint to go on as it began
    "text": {"most_distinct_names": 0.0, "most_prefixes": 0.0},
    "features": {"rounds_edges": False},
}
_OPTIONS_OF_VERSION_2 = {  # likewise
    "level_prior_rows": 10.0,
    "packs_counts_from": 2**31 - 1,
    "fewest_tree_features": 2**31 - 1,
    "hedges_features": False,
}


def migrate(header: Header, arrays: dict[str, Array]) -> None:
    """Change `header` and `arrays` in place, from their own version to the present one."""
    for step in _STEPS[header["version"] - 1 :]:
        step(header, arrays)


def migrate_arguments(arguments: Header) -> Header:
    """Return a stored estimator's arguments, with each value as it is now spelled."""
    declared = arguments.get("categorical_features")
    is_old = isinstance(declared, str) and declared == "from_dtype"
    return arguments | {"categorical_features": "auto"} if is_old else arguments


def _from_version_1(header: Header, arrays: dict[str, Array]) -> None:
    _fill_in_early_keys(header, arrays)
    _match_levels_exactly(header["model"]["schema"])
    if _SPREAD in arrays:
        spread = json_from_array(arrays[_SPREAD])
        _match_levels_exactly(spread["schema"] or {"columns": []})
        arrays[_SPREAD] = json_to_array(spread)
    if "calibration/ranks" in arrays:
        _split_scores(arrays)
    if "survival/center" in arrays or "survival/width" in arrays:
        _complete_baseline(arrays)
    if header["roles"].pop("decimal", None):
        for column in header["model"]["schema"]["columns"]:
            column["convention"] = "," if column["kind"] == "number" else ""
    # Only the command line recorded that there was an offset.
    header["has_offset"] = not {"offset", "exposure"}.isdisjoint(header["roles"])
    header |= {"error_limits": None, "groups_copies": False, "training_link": None}
    header["stream"] = header["style"] = None
    header["arguments"] = migrate_arguments(header["arguments"])
    if header["checkpoint"] is not None:
        header["checkpoint"] |= dict.fromkeys(_NEW_IN_VERSION_2, "auto")
    for name in [name for name in arrays if name.endswith("features/terms")]:
        arrays[name.removesuffix("terms") + "fills"] = np.empty((0, 5))
    for name in [name for name in arrays if re.search(r"encoders/\d+/counts$", name)]:
        arrays[name.removesuffix("counts") + "settings"] = np.array([3.0, 0.0])


def _fill_in_early_keys(header: Header, arrays: dict[str, Array]) -> None:
    """Add what the first files of version 1 lack. They had squared error and log loss only."""
    classes = header["classes"]
    output = "identity" if classes is None else "softmax" if classes["values"][2:] else "sigmoid"
    defaults: Header = {"output": output, "settings": {}, "roles": {}, "checkpoint": None}
    defaults |= {"monotonic": None, "interactions": None, "progress": [], "recent": []}
    defaults |= {"mean_weight": 1.0, "has_unseen_folds": header["resolved"]["early_stopping"]}
    header.update(defaults | header)
    arrays.setdefault("history/score", arrays["history/train"][:, :0])


def _split_scores(arrays: dict[str, Array]) -> None:
    """Give each output a table of scores of its own. Its tables by band or class are empty."""
    ranks = arrays["calibration/ranks"]
    scores = arrays["calibration/scores"]
    n_outputs = scores.shape[1]
    sizes = [len(ranks)]
    if "calibration/sides" in arrays:
        arrays["calibration/edges"] = np.empty((n_outputs, 0))
        arrays["calibration/zero_shares"] = np.zeros((n_outputs, 2))
        sizes += [0, 0, 0]
    arrays["calibration/starts"] = np.cumsum([0, *sizes * n_outputs], dtype=np.int64)
    arrays["calibration/ranks"] = np.tile(ranks, n_outputs)
    arrays["calibration/scores"] = scores.T.ravel()


def _complete_baseline(arrays: dict[str, Array]) -> None:
    """Add what a stream needs of a baseline. With no risk sets, the curves stay as they were."""
    arrays |= {"survival/at_risk": np.empty(0), "survival/rows": np.array([4_000.0])}
    if "survival/width" in arrays:
        arrays |= {"survival/times": np.empty(0), "survival/hazards": np.empty(0)}
        arrays["survival/moments"] = np.zeros(2)


def _match_levels_exactly(schema: Header) -> None:
    for column in schema["columns"]:
        if column["kind"] == "category":
            column["vocabulary"] = "exact"


def _from_version_2(header: Header, arrays: dict[str, Array]) -> None:
    _convert_ensemble(header["model"], arrays, prefix="")
    _convert_forecast(header, arrays)
    for name in [name for name in arrays if name.endswith("spread/header")]:
        spread = json_from_array(arrays[name])
        for i, model in enumerate(spread["models"]):
            _convert_ensemble(model, arrays, prefix=f"{name.removesuffix('header')}{i}/")
        arrays[name] = json_to_array(spread)
    _complete_profile(arrays)
    header |= {"plan": None, "n_spare_features": 0, "has_spare_scores": False}
    if options := header["style"]:
        moved = options.keys() & {"n_spare_features", "has_spare_scores"}
        spare = {name: options.pop(name) for name in moved}
        header["plan"] = {"options": options | _OPTIONS_OF_VERSION_2, **spare}
    if header["checkpoint"] is not None:
        header["plan"] = header["plan"] or {"options": _OPTIONS_OF_VERSION_2}
        header["plan"]["preparation"] = {"tuning": _TUNING_OF_VERSION_2}
    time_column = header["arguments"].get("time_column", "auto")
    if header["checkpoint"] is not None and time_column != "auto":
        header["checkpoint"]["time_column"] = str(time_column)


def _complete_profile(arrays: dict[str, Array]) -> None:
    """It had no bins of familiarity or predictions. Any level without a bin may be unseen."""
    if "profile/counts" not in arrays:
        return
    counts = take(arrays, "profile/counts", "int32", (None, N_MARKS + 2))
    arrays["profile/usual_unseen"] = counts[:, -1] / counts[:, 1:].sum(axis=1).clip(1)
    for name in ("familiarity", "predictions", "fitted"):
        arrays |= prefixed(f"profile/{name}/", Bins.of_numbers([])._asdict())


def _convert_forecast(header: Header, arrays: dict[str, Array]) -> None:
    """Turn its trend into a term. `gbtrees.model.gated_forecast` then parts its trees."""
    header["gate"] = gate = header["model"].pop("forecast", None)
    if gate is None:
        return
    if trend := gate["trend"]:
        when = {"time_column": gate["column"], "end": gate["end"]}
        header["model"]["terms"] = [{"kind": "trend", **when, **trend}]
    if _WIDENING in arrays:  # widths were hypot(1 + rate * horizon, drift * horizon)
        last, rate = take(arrays, _WIDENING, "float64", (2,)).tolist()
        require_sound(rate > 0, "the widening of intervals is not positive")
        relative_drift = min(float(gate["drift"]) / rate, 1e12)
        arrays[_WIDENING] = np.array([last, 1 / rate, 2, 1 + relative_drift**2])


def _convert_ensemble(model: Header, arrays: dict[str, Array], prefix: str) -> None:
    """Turn the list of features into blocks."""
    model["terms"] = []
    names = [
        name for name in arrays if name.startswith((f"{prefix}features/", f"{prefix}encoders/"))
    ]
    old = {name.removeprefix(prefix).removeprefix("features/"): arrays.pop(name) for name in names}
    new = {"edges": old["edges"], "edge_starts": old["edge_starts"]}
    new["owners"] = np.full(len(old["definitions"]), -1, np.int32)
    model["blocks"] = []
    for kind, is_member, block in _blocks_of_version_2(model["encoders"], old):
        if is_member.any():
            new["owners"][is_member] = len(model["blocks"])
            new |= prefixed(f"{len(model['blocks'])}/", block)
            model["blocks"].append(kind)
    require_sound((new["owners"] >= 0).all(), "a feature has a kind or source out of range")
    fills = old["fills"]  # by column: mean, divisor, donor, slope and intercept
    if len(columns := np.flatnonzero(~np.isnan(fills[:, 3]))):
        new["imputation/columns"] = columns
        new["imputation/donors"] = fills[columns, 2].astype(np.int64)
        new["imputation/lines"] = fills[columns, 3:]
    if "blank_ranges" in old:
        new["imputation/blank_ranges"] = old["blank_ranges"]
    arrays |= prefixed(f"{prefix}features/", new)


def _blocks_of_version_2(
    encoders: list[list[int]], old: dict[str, Array]
) -> Iterator[tuple[str, Array, dict[str, Array]]]:
    """Yield each block's kind, the mask of its features, and its arrays."""
    code, first, second = old["definitions"].astype(np.int64).T
    is_ridge = (code == _SCORE) & (second == 0)
    is_unit = (code == _SCORE) & (second == 1)
    slots = [second[(code == _LOOKUP) & (first == i)] for i in range(len(encoders))]
    for numbers in (first[is_ridge], first[is_unit], *slots):
        require_sound((numbers == np.arange(len(numbers))).all(), "some features are out of turn")
    yield "values", code == _VALUE, {"columns": first[code == _VALUE]}
    for kind, kind_code, name in (
        ("indicators", _INDICATOR, "codes"),
        ("calendar", _CALENDAR, "parts"),
        ("text", _TEXT, "places"),
    ):
        mask = code == kind_code
        yield kind, mask, {"columns": first[mask], name: second[mask]}

    mask = np.isin(code, (_DIFFERENCE, _PRODUCT, _RATIO))
    fills = np.full((mask.sum(), 2), np.nan)
    if len(old["fills"]):
        fills[:, 0] = old["fills"][first[mask], 0]
        fills[:, 1] = old["fills"][second[mask], np.where(code[mask] == _RATIO, 1, 0)]
    operands = {"columns": first[mask], "others": second[mask]}
    yield "arithmetic", mask, operands | {"operators": code[mask], "fills": fills}

    for i, columns in enumerate(encoders):
        block = arrays_under(old, f"encoders/{i}/") | {"columns": np.array(columns, np.int64)}
        yield "statistics", (code == _LOOKUP) & (first == i), block
    for kind, kind_code in (("groups", _LEVELS), ("ranks", _RANK)):
        for column in np.unique(first[code == kind_code]):
            mask = (code == kind_code) & (first == column)
            tables = np.split(old["level_tables"], old["table_starts"][1:-1])
            stacked = np.stack([tables[i] for i in second[mask]])
            yield kind, mask, {"columns": np.array([column]), "tables": stacked}
    term_starts = take(old, "term_starts", "int64", (None,))
    terms = take(old, "terms", "float32", (is_ridge.sum(), term_starts[-1]))
    inputs = np.arange(len(term_starts) - 1)
    yield "ridge", is_ridge, {"inputs": inputs, "term_starts": term_starts, "terms": terms}
    yield "hidden_units", is_unit, arrays_under(old, "units/")


_STEPS = (_from_version_1, _from_version_2)
