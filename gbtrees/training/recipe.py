"""The recipe: what every "auto" becomes. docs/accuracy.md gives what each part is worth.

The rules look only at `Facts`. Their constants are few, and round on purpose.
"""

from dataclasses import asdict, replace
from typing import Any, NamedTuple

from gbtrees.model.parameters import (
    AUTO,
    BEST,
    MAX_OBLIVIOUS_DEPTH,
    PLAIN,
    BoostingOptions,
    Parameters,
)
from gbtrees.ops.grow.gradients import N_POOLS

TREE_BUDGET = 10_000  # for all bag members together; less when a leaf holds over 10 logits
_FEWER_BINS = (600, 31), (200, 63)  # from so many columns times logits
_ROWS_PER_BIN = 128
_SHAPE = {"grow_policy", "max_depth", "max_leaf_nodes"}  # a user who sets one chooses the trees
_SMALL_ROWS, _SMALL_DEPTH = 400, 4
_FEWEST_HELD_FROM = 10  # among fewer rows, leaving one out changes what there is to learn
_MOST_SLOWNESS = 100  # a rate that the user lowers gets up to this many times the rounds


class Facts(NamedTuple):
    """All that the recipe knows of the data."""

    n_rows: int
    n_logits: int
    n_places: int  # rows or groups that can be held out
    median_weight: float
    is_mostly_zeros: bool
    has_validation: bool
    has_constant_target: bool = False
    needs_large_trees: bool = False  # as a probe found
    n_columns: int = 0


class _Size(NamedTuple):
    max_rows: float
    n_bags: int
    validation_fraction: float
    n_estimators: int
    learning_rate: float
    l2_regularization: float
    max_features: float
    n_iter_no_change: int
    max_leaf_nodes: int | None = None


# Small tables gain most from averaging, and large ones from spending the time on rounds.
_SIZES = (
    _Size(100, 10, 0.1, 1_000, 0.07, 3.0, 0.4, 30),
    _Size(3_000, 6, 1 / 6, 1_000, 0.07, 3.0, 0.4, 40),
    _Size(10_000, 6, 1 / 6, 1_000, 0.1, 3.0, 0.4, 30),
    _Size(100_000, 4, 0.15, 1_000, 0.1, 3.0, 0.4, 30),
    _Size(400_000, 2, 0.1, 1_000, 0.1, 10.0, 0.4, 30),
    _Size(float("inf"), 1, 0.02, 850, 0.2, 200.0, 1.0, 100),
)


# The same for large, leafwise trees, which are for tables whose signal has many interactions.
_LARGE_SIZES = (
    _Size(400_000, 1, 0.05, 400, 0.15, 3.0, 0.6, 40, max_leaf_nodes=127),
    _Size(float("inf"), 1, 0.02, 400, 0.15, 3.0, 0.6, 40, max_leaf_nodes=255),
)
_FEWEST_FOR_LARGE_TREES = 100_000
_CLEAR_GAIN = 0.005  # of a probe's loss


def may_grow_large_trees(asked: Parameters, n_rows: int) -> bool:
    """Return whether a probe gets to choose the size of the trees."""
    is_open = asked.grow_policy == asked.max_depth == asked.max_leaf_nodes == AUTO
    return is_open and not asked.is_plain and n_rows > _FEWEST_FOR_LARGE_TREES


def wants_large_trees(gain: float, n_rows: int) -> bool:
    """A probe sees few of the largest tables' rows, so there a tie goes to large trees."""
    return gain > (_CLEAR_GAIN if n_rows <= _LARGE_SIZES[0].max_rows else -_CLEAR_GAIN)


def resolve(asked: Parameters, facts: Facts) -> Parameters:
    """Give a value to every parameter that is `AUTO`."""
    given = {name: value for name, value in asdict(asked).items() if value != AUTO}
    defaults = PLAIN | ({} if asked.is_plain else _accurate(given, facts))
    if given.get("max_leaf_nodes") is not None:
        defaults["grow_policy"] = "leafwise"
        if given.get("grow_policy", "leafwise") in ("leafwise", "depthwise"):
            defaults["max_depth"] = None
    resolved = replace(asked, **defaults | given)
    if asked.preset != BEST or "variants" in given or facts.has_constant_target:
        return resolved
    fixed = given.keys() | (_SHAPE if given.keys() & _SHAPE else set())
    fixed |= {"n_estimators"} if "learning_rate" in given else set()  # more only suit a lower rate
    variants = [{n: x for n, x in one.items() if n not in fixed} for one in _variants(resolved)]
    return replace(resolved, variants=variants)


def _variants(usual: Parameters) -> list[dict[str, Any]]:
    """Return those of the "best" preset, from the most valuable. The first is the "auto" preset."""
    depth, rate, n_rounds = usual.max_depth or 8, usual.learning_rate, usual.n_estimators
    oblivious = {"grow_policy": "oblivious", "max_depth": depth, "max_leaf_nodes": None}
    leafwise = {"grow_policy": "leafwise", "max_depth": None, "max_leaf_nodes": 48}
    slow = {"learning_rate": 0.6 * rate, "n_estimators": round(n_rounds / 0.6), "max_features": 0.3}
    return [
        {},
        {**slow, "features": "all", "l2_regularization": usual.l2_regularization / 3},
        {"hidden_units": 128},
        {**leafwise, **slow, "features": "columns", "min_samples_leaf": 5, "subsample": 0.8},
        {**oblivious, "features": "all", "threshold_noise": 8.0, "max_features": 0.15},
    ]


def style_of(parameters: Parameters, facts: Facts) -> BoostingOptions:
    if parameters.is_plain:
        return BoostingOptions()
    overshoot, is_small = 1.25 if parameters.n_bags > 1 else 1.0, facts.n_rows <= _SMALL_ROWS
    return BoostingOptions(
        threshold_noise=1.5,
        feature_noise=2.0 if is_small else 1.0,
        overshoot=overshoot,
        max_unpooled_logits=4,
        breaks_ties=True,
        stops_outputs_apart=True,
        stops_together=is_small,
    )


def _bins_for(facts: Facts) -> int:
    """A short, wide table spends its time on buckets, most of which hold no row of a node."""
    width = facts.n_columns * min(facts.n_logits, N_POOLS)
    bins = (bins for least_width, bins in _FEWER_BINS if width >= least_width)
    return max(next(bins, PLAIN["max_bins"]), min(facts.n_rows // _ROWS_PER_BIN, PLAIN["max_bins"]))


def _accurate(given: dict[str, Any], facts: Facts) -> dict[str, Any]:
    size = next(
        size
        for size in (_LARGE_SIZES if facts.needs_large_trees else _SIZES)
        if facts.n_rows <= size.max_rows
    )
    can_hold_out = facts.n_places > 1 and facts.n_rows >= _FEWEST_HELD_FROM
    stops = given.get("early_stopping", facts.has_validation or can_hold_out)
    holds_out = stops and not facts.has_validation
    budget = max(TREE_BUDGET * 10 // max(facts.n_logits, 10), 500)
    most_bags = min(size.n_bags, max(budget // 800, 1))
    # Members that all see the same rows differ less, so fewer of them are worth their time.
    n_bags = given.get("n_bags", min(most_bags, facts.n_places if holds_out else 2))
    most_rounds = size.n_estimators if stops else size.n_estimators // 4
    # A tree serves all classes at once, so it does less for each when they are many.
    rate = min(size.learning_rate * max(facts.n_logits / 4, 1) ** 0.5, 0.3)
    slowness = min(max(rate / given.get("learning_rate", rate), 1), _MOST_SLOWNESS)
    most_rounds = round(min(most_rounds, max(budget // n_bags, 1)) * slowness)
    n_rounds = given.get("n_estimators", 1 if facts.has_constant_target else most_rounds)
    is_small = facts.n_rows <= _SMALL_ROWS
    depth = given.get("max_depth", _SMALL_DEPTH if is_small else PLAIN["max_depth"])
    policy = "mixed" if n_bags > 1 else "oblivious" if size.n_bags == 1 else "depthwise"
    policy = "oblivious" if is_small else policy
    large = {"grow_policy": "leafwise", "max_depth": None, "max_leaf_nodes": size.max_leaf_nodes}
    return {
        "early_stopping": stops,
        "n_bags": n_bags,
        "max_depth": depth,
        "validation_fraction": size.validation_fraction,
        "n_estimators": n_rounds,
        "n_iter_no_change": round(size.n_iter_no_change * slowness**0.5),
        "learning_rate": min(max(rate, 8 / n_rounds), 0.5),
        "grow_policy": policy if depth and depth <= MAX_OBLIVIOUS_DEPTH else "depthwise",
        "l2_regularization": size.l2_regularization * min(facts.median_weight, 1e300),
        "max_features": size.max_features,
        "max_bins": _bins_for(facts),
        "derived_features": not facts.is_mostly_zeros,
    } | (large if size.max_leaf_nodes else {})
