"""The record of a model's training: what a warm start, a checkpoint or an update goes on from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from gbtrees.data.accepts import BOOLEAN, POSITIVE, check, integer
from gbtrees.data.stored import require_sound, take
from gbtrees.features.constraints import Constraints, read_constraints
from gbtrees.model.ensemble import Ensemble, link_from_data, link_to_data
from gbtrees.model.parameters import AUTO, PLAIN, Parameters, read_parameters
from gbtrees.model.stream import LOG_FIELDS, Learning
from gbtrees.ops.arrays import Array
from gbtrees.ops.grow.growth import MAX_LEAVES
from gbtrees.tasks.losses.base import Link

TRAIN, VALIDATION, SCORE = CURVES = ("train", "validation", "score")


class Progress(NamedTuple):
    """Where early stopping started from for one member. The member's curves tell the rest."""

    n_fixed: int  # trees of an earlier fit, which are kept in any case
    best: int  # the trees that had done best on the held-out rows
    least: float  # their loss there, or their score negated
    is_done: bool = False


class ErrorLimits(NamedTuple):
    """For each target, in its own units. A survival time counts by its logarithm."""

    least: tuple[float, ...]
    present: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """All that a model knows of its training, beyond what it needs to predict."""

    parameters: Parameters  # resolved
    constraints: Constraints
    seed: int
    fingerprint: int  # of the rows that the features were learned from
    has_unseen_folds: bool  # each member holds out some of those rows, and never trained on them
    mean_weight: float  # the user's weight of a row that counts as 1 in the model's sums
    curves: dict[str, Array]  # each [member, round]; one that was not taken has no rounds
    # These two are in an unfinished model only.
    progress: tuple[Progress | None, ...] = ()  # by member
    plan: dict[str, Any] | None = None  # see `gbtrees.training.plan`, which also checks it
    has_offset: bool = False  # the training rows had offsets, which other rows then need too
    error_limits: ErrorLimits | None = None
    learning: Learning = field(default_factory=Learning)
    stream_log: Array | None = None  # float32 [batch, field]: see `LOG_FIELDS`
    groups_copies: bool = False  # copies of a row were kept together, as a warm start must too
    # The features that only some members saw, as in the plan. A warm start keeps it so.
    n_spare_features: int = 0
    has_spare_scores: bool = False
    training_link: Link | None = None  # that a warm start goes on under, if a bias was corrected
    stream_rows: Any = None  # the latest rows of a stream, which no file or pickle gets

    def to_data(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the header's keys and the arrays that a model file stores."""
        header = {
            "resolved": vars(self.parameters),
            "monotonic": self.constraints.directions or None,
            "interactions": self.constraints.groups or None,
            "training_link": self.training_link and link_to_data(self.training_link),
        }
        apart = (
            "parameters",
            "constraints",
            "training_link",
            "curves",
            "learning",
            "stream_log",
            "stream_rows",
        )
        header |= {name: value for name, value in vars(self).items() if name not in apart}
        learning_header, arrays = self.learning.to_data()
        arrays |= {f"history/{name}": curve for name, curve in self.curves.items()}
        if self.stream_log is not None:
            arrays["stream_log"] = _without_single_rows(self.stream_log)
        return header | learning_header, arrays

    @classmethod
    def from_data(
        cls, header: Mapping[str, Any], arrays: Mapping[str, Array], model: Ensemble
    ) -> Self:
        """Undo `to_data`. Raise ValueError, KeyError or TypeError unless it suits the `model`."""
        parameters = read_parameters(PLAIN | header["resolved"])  # plain, if newer than the file
        is_open = [value == AUTO for name, value in vars(parameters).items() if name != "preset"]
        require_sound(not any(is_open), "its parameters are not resolved")
        _check_members(model, parameters.n_members)
        curves_shape = (parameters.n_members, None)
        n_trees = np.bincount(model.members, minlength=parameters.n_members)
        return cls(
            parameters=parameters,
            constraints=read_constraints(
                header["monotonic"], header["interactions"], model.schema, len(model.link.base)
            ),
            seed=check("seed", header["seed"], integer(0, 2**32 - 1)),
            fingerprint=check("fingerprint", header["fingerprint"], integer(0, 2**32 - 1)),
            has_unseen_folds=bool(header["has_unseen_folds"]),
            mean_weight=check("mean_weight", header["mean_weight"], POSITIVE),
            curves={
                name: take(arrays, f"history/{name}", "float64", curves_shape, allows_nan=True)
                for name in CURVES
            },
            progress=_read_progress(header["progress"], n_trees.tolist()),
            plan=None if header["plan"] is None else dict(header["plan"]),
            has_offset=check("has_offset", header["has_offset"], BOOLEAN),
            error_limits=_read_error_limits(header["error_limits"]),
            learning=Learning.from_data(header, arrays, model.trees.starts, len(model.link.base)),
            stream_log=_read_log(arrays),
            groups_copies=check("groups_copies", header["groups_copies"], BOOLEAN),
            n_spare_features=check("n_spare_features", header["n_spare_features"], integer(0)),
            has_spare_scores=check("has_spare_scores", header["has_spare_scores"], BOOLEAN),
            training_link=_read_training_link(header["training_link"], model.link),
        )


def _check_members(model: Ensemble, n_members: int) -> None:
    is_small = np.diff(model.trees.starts).max() < 2 * MAX_LEAVES
    require_sound(is_small, f"a tree has more than {MAX_LEAVES} leaves")
    do_belong = 0 <= model.members.min() <= model.members.max() < n_members
    require_sound(do_belong, "its trees do not belong to its bag members")


def _without_single_rows(log: Array) -> Array:
    """The loss of a batch of one row is that row's error, which would give away its target."""
    log = log.copy()
    is_single = log[:, LOG_FIELDS.index("rows")] == 1
    for name in ("loss", "frozen_loss"):
        log[is_single, LOG_FIELDS.index(name)] = np.nan
    return log


def _read_log(arrays: Mapping[str, Array]) -> Array | None:
    if "stream_log" not in arrays:
        return None
    return take(arrays, "stream_log", "float32", (None, len(LOG_FIELDS)), allows_nan=True)


def _read_training_link(entry: Any, corrected: Link) -> Link | None:
    if entry is None:
        return None
    link = link_from_data(entry)
    require_sound(link.base.shape == corrected.base.shape, "its two links differ in length")
    return link


def _read_error_limits(entries: Any) -> ErrorLimits | None:
    if entries is None:
        return None
    return ErrorLimits._make(tuple(check("a limit", x, POSITIVE) for x in row) for row in entries)


def _read_progress(entries: Any, n_trees: list[int]) -> tuple[Progress | None, ...]:
    def read(entry: Any, n_grown: int) -> Progress | None:
        if entry is None:
            return None
        n_fixed, best, least, is_done = entry
        n_fixed = check("a member's fixed trees", n_fixed, integer(0, n_grown))
        best = check("a member's best round", best, integer(0, n_grown))
        return Progress(n_fixed, best, float(least), bool(is_done))

    if not entries:
        return ()
    return tuple(read(entry, n) for entry, n in zip(entries, n_trees, strict=True))
