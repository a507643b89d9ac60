"""A plan: every decision that shapes a model, as plain data, with no "auto" left in it.

`gbtrees.training.recipe` makes it in two steps, since the parameters depend on the prepared rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.accepts import BOOLEAN, PENALTY, Accepts, check, integer, one_of
from gbtrees.features.feature_set import FeatureSet
from gbtrees.model.parameters import PLAIN, Parameters, read_parameters
from gbtrees.ops.arrays import Array
from gbtrees.ops.grow.sets import MAX_PLANES
from gbtrees.training.tuning import BoostingOptions, Tuning

_TYPES = {
    bool: BOOLEAN,
    int: integer(0),
    float: PENALTY,
    str: Accepts(lambda value: isinstance(value, str), "text"),
}
_RANGES = {  # of the values that are not just of their type, since kernels rely on them
    "seed": integer(0, 2**32 - 1),
    "time_column": integer(0) | one_of(None),
    "coarse_bins": integer(2, 255),
    "max_unpooled_logits": integer(1, MAX_PLANES // 2 - 1),
}


@dataclass(frozen=True)
class Preparation:
    """What is done to the rows before the parameters are chosen."""

    tuning: Tuning
    seed: int
    time_column: int | None  # that orders the rows, if the model is to have a forecast
    learns_levels: bool  # and text models; else the rows are under the model's schema already
    warns_of_outliers: bool
    sorts_rows: bool  # so that their order cannot change the model
    groups_copies: bool  # if they are many
    holds_out: bool  # whether members are to stop on some of these rows


class BagSettings(NamedTuple):
    """How the members of one bag are boosted."""

    parameters: Parameters
    options: BoostingOptions

    def changed(self, parameters: Mapping[str, Any], **options: Any) -> "BagSettings":
        return BagSettings(replace(self.parameters, **parameters), replace(self.options, **options))


class LargeTrees(NamedTuple):
    """Other settings, to take if a probe with large trees saves this share of its held-out loss."""

    settings: BagSettings
    least_gain: float


@dataclass(frozen=True)
class Plan:
    """Every decision that shapes a model.

    The feature search may still change it. Afterwards, only the rounds that a time limit allowed
    are written into its parameters.
    """

    preparation: Preparation
    parameters: Parameters  # each of its variants is a bag, which names its learner
    options: BoostingOptions
    finishing: tuple[str, ...]  # the names of the steps, in order
    large_trees: LargeTrees | None = None
    # Features that no probe chose, which only some members see: the last before any scores.
    n_spare_features: int = 0
    has_spare_scores: bool = False

    @property
    def tuning(self) -> Tuning:
        return self.preparation.tuning

    @property
    def settings(self) -> BagSettings:
        """Those of the plan itself, which each variant changes."""
        return BagSettings(self.parameters, self.options)

    def settings_of(self, variant: Mapping[str, Any]) -> BagSettings:
        parameters = {name: value for name, value in variant.items() if name in PLAIN}
        noise = variant.get("threshold_noise", self.options.threshold_noise)
        return self.settings.changed(parameters, threshold_noise=noise)

    def hedging_members(self, variant: Mapping[str, Any]) -> frozenset[int]:
        """Return the members of a variant's bag that may split on the spare features too."""
        if not self.options.hedges_features or "features" in variant:
            return frozenset()
        # Half of the depthwise ones, and half of the oblivious ones that take turns with them.
        return frozenset(n for n in range(self.parameters.n_bags) if n % 4 in (1, 2))

    def allowed_features(self, variant: Mapping[str, Any], features: FeatureSet) -> Array:
        """Return whether the trees of a variant may split on each feature."""
        choice = variant.get("features", "usual")
        if choice == "columns":
            return np.array([len(columns) == 1 for columns in features.sources])
        is_allowed = np.ones(len(features), bool)
        if choice == "usual":
            n_direct = features.n_direct
            is_allowed[max(n_direct - self.n_spare_features, 1) : n_direct] = False
            is_allowed[n_direct:] = not self.has_spare_scores
        return is_allowed

    def to_data(self) -> dict[str, Any]:
        """Return what a checkpoint stores. The model's own record has the parameters."""
        apart = ("parameters", "large_trees")
        return {name: _as_data(x) for name, x in _fields_of(self).items() if name not in apart}


def _as_data(value: Any) -> Any:
    """As `dataclasses.asdict`, whose deep copies would be a tenth of a small fit."""
    if type(value) is tuple:
        return tuple(map(_as_data, value))
    if not hasattr(value, "__dataclass_fields__"):
        return value
    return {k: x if type(x) in _TYPES else _as_data(x) for k, x in _fields_of(value).items()}


def _fields_of(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


def restore(today: Any, stored: Any, name: str = "plan") -> Any:
    """Return a part of a plan, with the values that a checkpoint `stored` in place of today's.

    A field that is newer than the checkpoint keeps today's value.
    """
    if is_dataclass(today) and not isinstance(today, type):
        names = [field.name for field in fields(today) if field.name in stored]
        return replace(today, **{n: restore(getattr(today, n), stored[n], n) for n in names})
    if isinstance(today, dict):
        checked = read_parameters({"preset": "plain"} | PLAIN | stored)
        return {parameter: getattr(checked, parameter) for parameter in stored}
    if isinstance(today, tuple):
        return tuple(restore(today[0], item, name) for item in stored)
    return check(name, stored, _RANGES[name] if name in _RANGES else _TYPES[type(today)])
