"""The record of a model's training as plain data, and back, with everything checked."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from gbtrees.data.accepts import BOOLEAN, PENALTY, POSITIVE, check, integer
from gbtrees.data.stored import take
from gbtrees.features.constraints import read_constraints
from gbtrees.model.model import Model
from gbtrees.model.parameters import AUTO, PLAIN, BoostingOptions, read_parameters
from gbtrees.model.plain_data import link_from_data, link_to_data
from gbtrees.model.record import CURVES, ErrorLimits, Pace, Progress, Stream, TrainingRecord
from gbtrees.ops.arrays import Array
from gbtrees.ops.grow.growth import MAX_LEAVES
from gbtrees.ops.grow.sets import MAX_PLANES
from gbtrees.tasks.losses.base import Link


def record_to_data(record: TrainingRecord) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the header's keys and the arrays that hold `record`."""
    header = {
        "resolved": asdict(record.parameters),
        "monotonic": record.constraints.directions or None,
        "interactions": record.constraints.groups or None,
        "seed": record.seed,
        "fingerprint": record.fingerprint,
        "has_unseen_folds": record.has_unseen_folds,
        "mean_weight": record.mean_weight,
        "progress": record.progress,
        "recent": record.recent,
        "has_offset": record.has_offset,
        "error_limits": record.error_limits,
        "stream": record.stream,
        "groups_copies": record.groups_copies,
        "training_link": record.training_link and link_to_data(record.training_link),
        "style": record.style and record.style._asdict(),
    }
    return header, {f"history/{name}": curve for name, curve in record.curves.items()}


def record_from_data(
    header: Mapping[str, Any], arrays: Mapping[str, Array], model: Model
) -> TrainingRecord:
    """Raises ValueError, KeyError or TypeError unless the data is a sound record."""
    parameters = read_parameters(PLAIN | header["resolved"])  # plain, if newer than the file
    if any(value == AUTO for name, value in asdict(parameters).items() if name != "preset"):
        raise ValueError("its parameters are not resolved")
    if np.diff(model.trees.starts).max() >= 2 * MAX_LEAVES:
        raise ValueError(f"a tree has more than {MAX_LEAVES} leaves")
    n_bags = parameters.n_members
    if model.forecast is not None and model.forecast.first_member != n_bags:
        raise ValueError("its forecast does not follow its bag members")
    if not 0 <= model.members.min() <= model.members.max() < n_bags * (1 + bool(model.forecast)):
        raise ValueError("its trees do not belong to its bag members")
    asked = header["monotonic"], header["interactions"]
    return TrainingRecord(
        style=None if header["style"] is None else _read_style(header["style"]),
        parameters=parameters,
        constraints=read_constraints(*asked, model.features.schema, len(model.link.base)),
        seed=check("seed", header["seed"], integer(0, 2**32 - 1)),
        fingerprint=check("fingerprint", header["fingerprint"], integer(0, 2**32 - 1)),
        has_unseen_folds=bool(header["has_unseen_folds"]),
        mean_weight=check("mean_weight", header["mean_weight"], POSITIVE),
        curves={
            name: take(arrays, f"history/{name}", "float64", (n_bags, None), allows_nan=True)
            for name in CURVES
        },
        recent=Pace(*(check("recent", value, PENALTY) for value in header["recent"])),
        has_offset=check("has_offset", header["has_offset"], BOOLEAN),
        error_limits=_read_error_limits(header["error_limits"]),
        stream=None if header["stream"] is None else _read_stream(*header["stream"]),
        groups_copies=check("groups_copies", header["groups_copies"], BOOLEAN),
        training_link=_read_training_link(header["training_link"], model.link),
        progress=_read_progress(header["progress"], np.bincount(model.members, None, n_bags)),
    )


def _read_style(data: Mapping[str, Any]) -> BoostingOptions:
    style = BoostingOptions(**data)
    for name, default in BoostingOptions._field_defaults.items():
        check(name, getattr(style, name), BOOLEAN if isinstance(default, bool) else PENALTY)
    check("n_spare_features", style.n_spare_features, integer(0))
    check("max_unpooled_logits", style.max_unpooled_logits, integer(1, MAX_PLANES // 2 - 1))
    return style


def _read_stream(*numbers: Any) -> Stream:
    n_seen, n_tried, n_to_wait, n_grown = (
        check("a count", n, integer(0, 2**62)) for n in numbers[:-1]
    )
    return Stream(n_seen, n_tried, n_to_wait, n_grown, check("a square", numbers[-1], PENALTY))


def _read_training_link(entry: Any, corrected: Link) -> Link | None:
    if entry is None:
        return None
    if (link := link_from_data(entry)).base.shape != corrected.base.shape:
        raise ValueError("its two links differ in length")
    return link


def _read_error_limits(entries: Any) -> ErrorLimits | None:
    if entries is None:
        return None
    return ErrorLimits(*(tuple(check("a limit", x, POSITIVE) for x in row) for row in entries))


def _read_progress(entries: Any, n_trees: Array) -> tuple[Progress | None, ...]:
    def read(entry: Any, n: int) -> Progress:
        n_fixed, best, least, is_done = entry
        n_fixed = check("a member's fixed trees", n_fixed, integer(0, n))
        best = check("a member's best round", best, integer(min(n, 1), n))
        return Progress(n_fixed, best, float(least), bool(is_done))

    pairs = zip(entries, n_trees.tolist(), strict=True) if entries else ()
    return tuple(None if entry is None else read(entry, n) for entry, n in pairs)
