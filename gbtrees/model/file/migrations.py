"""Bringing the header of a file of an earlier format version up to date.

docs/format.md describes each version. A migration keeps every prediction as it was.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.ops.arrays import Array

Header = dict[str, Any]

_NEW_IN_VERSION_2 = "min_child_weight", "min_split_gain", "colsample_bytree", "variants"
_SPREAD = "calibration/spread/header"  # JSON with a schema of its own, four bytes to an integer


def migrate(header: Header, arrays: dict[str, Array]) -> None:
    """Change `header` and `arrays` in place, from their own version to the present one."""
    for step in _STEPS[header["version"] - 1 :]:
        step(header, arrays)


def migrate_arguments(arguments: Header) -> Header:
    """Return a stored estimator's arguments, with each value as it is now spelled."""
    declared = arguments.get("categorical_features")
    is_old = isinstance(declared, str) and declared == "from_dtype"
    return arguments | {"categorical_features": "auto"} if is_old else arguments


def reading_of_version_1(schema: Schema) -> Header:
    """Return the arguments with which a checkpoint of version 1 reads its rows as it did.

    It took all text for categories, and all times in UTC and in no order.
    """
    is_category = [column.kind == "category" for column in schema.columns]
    return {"categorical_features": is_category, "time_column": None}


def _from_version_1(header: Header, arrays: dict[str, Array]) -> None:
    _fill_in_early_keys(header, arrays)
    _match_levels_exactly(header["model"]["schema"])
    if _SPREAD in arrays:
        spread = json.loads(arrays[_SPREAD].astype("<i4").tobytes())
        _match_levels_exactly(spread["schema"] or {"columns": []})
        text = json.dumps(spread).encode()
        arrays[_SPREAD] = np.frombuffer(text + b" " * (-len(text) % 4), "<i4").astype(np.int32)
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
    classes, resolved = header["classes"], header["resolved"]
    output = "identity" if classes is None else "softmax" if classes["values"][2:] else "sigmoid"
    defaults: Header = {"output": output, "settings": {}, "roles": {}, "checkpoint": None}
    defaults |= {"monotonic": None, "interactions": None, "progress": [], "recent": []}
    defaults |= {"mean_weight": 1.0, "has_unseen_folds": resolved["early_stopping"]}
    header.update(defaults | header)
    arrays.setdefault("history/score", arrays["history/train"][:, :0])


def _split_scores(arrays: dict[str, Array]) -> None:
    """Give each output a table of scores of its own. Its tables by band or class are empty."""
    ranks, scores = arrays["calibration/ranks"], arrays["calibration/scores"]
    n_outputs, sizes = scores.shape[1], [len(ranks)]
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


_STEPS: tuple[Callable[[Header, dict[str, Array]], None], ...] = (_from_version_1,)
