"""From the arguments of `fit` and its kin to datasets."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gbtrees.data.limits import MAX_CLASSES, MAX_OFFSET
from gbtrees.data.matching import categorical_positions
from gbtrees.data.row_order import require_same_order
from gbtrees.data.schema import Schema
from gbtrees.data.table import Table
from gbtrees.data.targets import read_groups, read_offsets
from gbtrees.estimators.state import Fitted
from gbtrees.estimators.targets import Target
from gbtrees.losses.base import Output
from gbtrees.losses.custom import CUSTOM
from gbtrees.ops.buckets import Array
from gbtrees.training.constraints import Constraints, read_constraints
from gbtrees.training.dataset import Dataset
from gbtrees.training.sliced import Sliced
from gbtrees.training.time_order import find_time_column
from gbtrees.training.trainer import Scorer

if TYPE_CHECKING:
    from gbtrees.estimators.base import GBTrees


_OWN_UNITS = CUSTOM, "identity"  # such a loss judges its offsets by the size of its steps


class Given(NamedTuple):
    """Some rows as the user gave them."""

    X: Any
    y: Any
    sample_weight: Any = None
    groups: Any = None
    offset: Any = None
    suffix: str = ""  # that the arguments' names have in errors

    def require_same_order(self) -> None:
        """Refuse pandas arguments whose indexes and positions match the rows differently."""
        names = self._fields[:-1]
        require_same_order(**{name + self.suffix: getattr(self, name) for name in names})


class Reading(NamedTuple):
    """The arguments of `fit`, read."""

    data: Sliced
    validation: Sliced | None
    target: Target
    constraints: Constraints
    scorer: Scorer | None = None


def has_validation(held: Given, has_offsets: bool) -> bool:
    if all(argument is None for argument in held[:-1]):
        return False
    if held.X is None or held.y is None:
        raise ValueError("Validation needs both X_val and y_val, but one of them is None.")
    if (held.offset is not None) != has_offsets:
        raise ValueError("With X_val, give both offset and offset_val, or neither.")
    return True


def dataset_of(
    given: Given, table: Table, target: Target, y: Array, weights: Array | None
) -> Dataset:
    """`table`, `y` and `weights` have been read from `given`."""
    loss, n_rows = target.loss, table.n_rows
    loss.check(y, f"y{given.suffix}")
    if loss.name == CUSTOM and np.isnan(y).any():
        raise ValueError(f"y{given.suffix} has NaN (a gap), which only the built-in losses take.")
    if loss.n_logits(y) > MAX_CLASSES:
        raise ValueError(f"y needs {loss.n_logits(y)} outputs, over the limit of {MAX_CLASSES}.")
    groups = read_groups(given.groups, n_rows, f"groups{given.suffix}")
    offsets = offsets_of(given.offset, n_rows, loss.n_logits(y), loss.output, given.suffix)
    if offsets is not None and not (loss.is_of_errors or (loss.name, loss.output) == _OWN_UNITS):
        is_sound, name = abs(offsets) <= MAX_OFFSET, f"offset{given.suffix}"
        loss.require(is_sound, offsets, name, f"offsets within ±{MAX_OFFSET:g}")
    return Dataset(table, y, target.weigh(y, weights), groups, offsets)


def offsets_of(
    offset: Any, n_rows: int, n_logits: int, output: Output, suffix: str = ""
) -> Array | None:
    """Quantiles share one offset; to give all classes the same one would change nothing."""
    offsets = read_offsets(offset, n_rows, 1 if output == "sorted" else n_logits, f"offset{suffix}")
    if offsets is not None and output == "softmax" and offsets.shape[1] == 1:
        raise ValueError(f"offset{suffix} must have a column for each of the {n_logits} classes.")
    return offsets


def constraints_of(
    estimator: "GBTrees", schema: Schema, target: Target, n_logits: int, previous: Fitted | None
) -> Constraints:
    """With `previous`, they and the target must be those of that model."""
    asked = estimator.monotonic_cst, estimator.interaction_cst
    constraints = read_constraints(*asked, schema, n_logits)
    if previous is not None:
        _check_continuity(previous, target, n_logits, constraints)
        _check_categories(estimator.categorical_features, schema)
    return constraints


def time_column_of(estimator: "GBTrees", data: Sliced, constraints: Constraints) -> int | None:
    """Return the column that orders the rows, if the model is to have a forecast."""
    is_auto = isinstance(estimator.time_column, str) and estimator.time_column == "auto"
    if is_auto and estimator.preset != "auto":
        return None
    j = find_time_column(data, estimator.time_column)
    if j is None or not (
        constraints.groups or (constraints.directions and constraints.directions[j])
    ):
        return j
    if is_auto:
        return None
    raise ValueError(
        "time_column puts the time in every branch of the trees, so it cannot go with "
        "interaction_cst, or with monotonic_cst on that column."
    )


def _check_categories(asked: Any, schema: Schema) -> None:
    for j in sorted(categorical_positions(asked, schema.heading)):
        if schema.columns[j].kind != "category":
            raise ValueError(
                "A fitted model cannot go on training after categorical_features changed: "
                f"{schema.names[j]!r} was not a category. Change it back, or fit a clone."
            )


def _check_continuity(
    previous: Fitted, target: Target, n_logits: int, constraints: Constraints
) -> None:
    old = previous.fit.constraints
    pairs = {
        "loss": (previous.loss, target.loss.name),
        **{name: (previous.settings.get(name), new) for name, new in target.settings.items()},
        "gain": (previous.settings.get("gain"), target.settings.get("gain")),
        "the number of targets": (len(previous.fit.model.link.base), n_logits),
        "monotonic_cst": (old.directions, constraints.directions),
        "interaction_cst": (old.groups, constraints.groups),
    }
    for name, (before, now) in pairs.items():
        if before != now:
            raise ValueError(
                f"A fitted model cannot go on training after {name} changed, from {before!r:.80} "
                f"to {now!r:.80}. Change it back, or fit a clone."
            )
