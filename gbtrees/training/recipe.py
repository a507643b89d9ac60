"""The defaults."""

from dataclasses import asdict, replace
from typing import Any, NamedTuple

from gbtrees.training.dataset import TINY_ROWS
from gbtrees.training.knobs import K
from gbtrees.training.parameters import AUTO, Parameters


class Facts(NamedTuple):
    """All that the recipe knows of the data."""

    n_rows: int
    n_columns: int
    n_logits: int
    n_places: int  # rows or groups that can be held out
    mean_weight: float
    has_validation: bool


_PLAIN: dict[str, Any] = {
    "n_estimators": 100,
    "learning_rate": 0.1,
    "max_depth": 6,
    "max_leaf_nodes": None,
    "grow_policy": "depthwise",
    "min_samples_leaf": 1,
    "l1_regularization": 0.0,
    "l2_regularization": 1.0,
    "leaf_update": "adagrad",
    "subsample": 1.0,
    "max_features": 1.0,
    "max_bins": 255,
    "derived_features": False,
    "n_bags": 1,
    "early_stopping": False,
    "validation_fraction": 0.1,
    "n_iter_no_change": 50,
}


def resolve(asked: Parameters, facts: Facts) -> Parameters:
    """Give every parameter that is `AUTO` a value."""
    given = {name: value for name, value in asdict(asked).items() if value != AUTO}
    defaults = dict(_PLAIN)
    if asked.preset == AUTO and facts.n_rows >= TINY_ROWS:
        defaults |= _tuned(given, facts)
    if given.get("max_leaf_nodes") is not None:
        defaults["grow_policy"] = "leafwise"
        if given.get("grow_policy", "leafwise") in ("leafwise", "depthwise"):
            defaults["max_depth"] = None
    return replace(asked, **defaults | given)


def split_noise(parameters: Parameters, n_rows: int) -> float:
    return K.noise if parameters.preset == AUTO and n_rows >= TINY_ROWS else 0.0


def _tuned(given: dict[str, Any], facts: Facts) -> dict[str, Any]:
    stops = given.get("early_stopping", facts.has_validation or facts.n_places > 1)
    n_bags = given.get("n_bags", K.bags if stops else 1)
    n_rounds = given.get("n_estimators", K.rounds if stops else 300)
    return {
        "n_estimators": n_rounds,
        "learning_rate": min(max(K.lr, 8 / n_rounds), 0.5),
        "max_depth": K.depth,
        "grow_policy": K.policy,
        "min_samples_leaf": K.min_leaf,
        "l2_regularization": K.l2 * max(facts.mean_weight, 1),
        "subsample": K.sub,
        "max_features": K.mf,
        "max_bins": K.bins,
        "n_bags": n_bags,
        "derived_features": bool(K.arith or K.pairs or K.score),
        "early_stopping": stops,
        "validation_fraction": min(1 / n_bags, 0.25) if n_bags > 1 else 0.15,
        "n_iter_no_change": K.patience,
    }
