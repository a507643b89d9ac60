"""The parameters that shape a model, and the values that each accepts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gbtrees.data.accepts import BOOLEAN, FRACTION, PENALTY, Accepts, check, integer, number, one_of
from gbtrees.ops.grow.growth import MAX_LEAVES, POLICIES

AUTO = "auto"
BEST = "best"
CALENDAR_ONLY = "calendar"
SHAPE = {"grow_policy", "max_depth", "max_leaf_nodes"}  # a user who sets one chooses the trees
MAX_OBLIVIOUS_DEPTH = 10  # a whole level's histograms are held at once


@dataclass(frozen=True)
class Parameters:
    """Each may be `AUTO` until `gbtrees.training.recipe.resolve` has seen the data."""

    preset: str
    n_estimators: Any
    learning_rate: Any
    max_depth: Any
    max_leaf_nodes: Any
    grow_policy: Any
    min_samples_leaf: Any
    min_child_weight: Any
    min_split_gain: Any
    l1_regularization: Any
    l2_regularization: Any
    leaf_update: Any
    subsample: Any
    max_features: Any
    colsample_bytree: Any
    max_bins: Any
    derived_features: Any
    n_bags: Any
    early_stopping: Any
    validation_fraction: Any
    n_iter_no_change: Any
    variants: Any

    @property
    def is_plain(self) -> bool:
        return self.preset == "plain"

    # The rest is for parameters that have been resolved.

    @property
    def bags(self) -> list[dict[str, Any]]:
        """The variant of each bag."""
        return self.variants or [{}]

    @property
    def takes_all_features(self) -> bool:
        """Whether some variant sees every feature. It is weighed, so harmful ones cost little."""
        return any(variant.get("features") == "all" for variant in self.bags)

    @property
    def n_members(self) -> int:
        return int(self.n_bags * len(self.bags))

    def check_depth(self) -> None:
        is_oblivious = self.grow_policy in ("oblivious", "mixed")
        if is_oblivious and not 0 < (self.max_depth or 0) <= MAX_OBLIVIOUS_DEPTH:
            raise ValueError(
                f"grow_policy={self.grow_policy!r} needs a max_depth of at most "
                f"{MAX_OBLIVIOUS_DEPTH}; found {self.max_depth}."
            )


_SHARE = number(lambda x: 0 < x <= 1, "above 0 and at most 1")

_RESOLVED = {
    "preset": one_of("plain", BEST),
    "n_estimators": integer(1),
    "learning_rate": number(lambda x: 1e-30 <= x <= 1e30, "from 1e-30 to 1e30"),
    "max_depth": integer(1) | one_of(None),
    "max_leaf_nodes": integer(2, MAX_LEAVES) | one_of(None),
    "grow_policy": one_of(*POLICIES, "mixed"),
    "min_samples_leaf": integer(1),
    "min_child_weight": PENALTY,
    "min_split_gain": PENALTY,
    "l1_regularization": PENALTY,
    "l2_regularization": PENALTY,
    "leaf_update": one_of("adagrad", "newton"),
    "subsample": _SHARE,
    "max_features": _SHARE,
    "colsample_bytree": _SHARE,
    "max_bins": integer(2, 255),
    "derived_features": BOOLEAN | one_of(CALENDAR_ONLY),
    "n_bags": integer(1, 1000),
    "early_stopping": BOOLEAN,
    "validation_fraction": FRACTION,
    "n_iter_no_change": integer(1),
}
_ACCEPTED = {name: accepts | one_of(AUTO) for name, accepts in _RESOLVED.items()}

_MOST_VARIANTS = 100
_SHARED = (
    "preset",
    "max_bins",
    "derived_features",
    "n_bags",
    "early_stopping",
    "validation_fraction",
)
_OF_VARIANTS = {name: accepts for name, accepts in _RESOLVED.items() if name not in _SHARED} | {
    "learner": Accepts(lambda x: isinstance(x, str), "the name of a learner"),
    "features": one_of("usual", "columns", "all"),
    "threshold_noise": PENALTY,
    "hidden_units": integer(0, 1024),
    "rounds": Accepts(
        lambda x: type(x) is list and all(type(n) is int and n >= 0 for n in x),
        "a list with a whole number for each bag member",
    ),
}


def read_parameters(values: Mapping[str, Any]) -> Parameters:
    """Return those among `values`, after checking each."""
    checked = {name: check(name, values[name], accepts) for name, accepts in _ACCEPTED.items()}
    return Parameters(**checked, variants=read_variants(values["variants"]))


def read_variants(variants: Any) -> Any:
    if variants is None or (isinstance(variants, str) and variants == AUTO):
        return variants
    is_list = isinstance(variants, list | tuple) and 0 < len(variants) <= _MOST_VARIANTS
    if not (is_list and all(isinstance(variant, Mapping) for variant in variants)):
        raise ValueError(
            f'variants must be "auto", None, or a list of 1 to {_MOST_VARIANTS} dicts; '
            f"found {variants!r:.80}."
        )
    if unknown := {name for variant in variants for name in variant} - _OF_VARIANTS.keys():
        raise ValueError(
            f"A variant cannot set {sorted(map(str, unknown))}, only {[*_OF_VARIANTS]}."
        )
    if variants[0].get("hidden_units") or variants[0].get("learner", "trees") != "trees":
        raise ValueError("The first of the variants must be of trees, not a network or such.")
    return [
        {name: check(f"a variant's {name}", x, _OF_VARIANTS[name]) for name, x in variant.items()}
        for variant in variants
    ]


PLAIN: dict[str, Any] = {
    "n_estimators": 100,
    "learning_rate": 0.1,
    "max_depth": 6,
    "max_leaf_nodes": None,
    "grow_policy": "depthwise",
    "min_samples_leaf": 1,
    "min_child_weight": 0.0,
    "min_split_gain": 0.0,
    "l1_regularization": 0.0,
    "l2_regularization": 1.0,
    "leaf_update": "adagrad",
    "subsample": 1.0,
    "max_features": 1.0,
    "colsample_bytree": 1.0,
    "max_bins": 255,
    "derived_features": False,
    "n_bags": 1,
    "early_stopping": False,
    "validation_fraction": 0.1,
    "n_iter_no_change": 50,
    "variants": None,
}
