"""The recipe: from the user's parameters and the size of the table to a plan.

Only this file knows the presets, and what every "auto" becomes. docs/accuracy.md gives what each
part is worth. The constants are round on purpose.
"""

from dataclasses import asdict, replace
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.slices import extremes_over
from gbtrees.features.bucketizer import MAX_DENSITY
from gbtrees.features.constraints import Constraints
from gbtrees.model.parameters import AUTO, BEST, MAX_OBLIVIOUS_DEPTH, PLAIN, SHAPE, Parameters
from gbtrees.ops.grow.gradients import N_POOLS
from gbtrees.ops.randomness import derive_key
from gbtrees.tasks.kappa import KAPPA
from gbtrees.training.config import Config
from gbtrees.training.dataset import Dataset, Part, PreparedData, TrainingData
from gbtrees.training.finishing import STEPS
from gbtrees.training.forecasting.time_order import choose_time_column
from gbtrees.training.plan import BagSettings, LargeTrees, Plan, Preparation
from gbtrees.training.preparation.prepare import count_rows
from gbtrees.training.splits import Splits
from gbtrees.training.start import Start
from gbtrees.training.tuning import BoostingOptions, Tuning

TREE_BUDGET = 10_000  # for all bag members together; less when a leaf holds over 10 logits

_FEWER_BINS = {600: 31, 200: 63}  # from so many columns times logits
_ROWS_PER_BIN = 128
_SMALL_ROWS = 400  # up to here, members are shallow and oblivious, and stop together
_SMALL_DEPTH = 4
_FEWEST_HELD_FROM = 10  # among fewer rows, leaving one out changes what there is to learn
_FEWEST_TO_HEDGE = 4  # members; a table that gets fewer has the rows for sound verdicts
_MOST_SLOWNESS = 100  # a rate that the user lowers gets up to this many times the rounds
_FEWEST_FOR_LARGE_TREES = 100_000
_CLEAR_GAIN = 0.005  # of a probe's loss


class Facts(NamedTuple):
    """All that the choice of the parameters knows of the data."""

    n_rows: int
    n_columns: int
    n_logits: int
    n_places: int  # rows or groups that can be held out
    median_weight: float = 1.0
    is_mostly_zeros: bool = False
    has_texts: bool = False
    has_validation: bool = False
    has_constant_target: bool = False
    needs_large_trees: bool = False
    n_turns: int = 1  # rounds that it takes to give every logit a tree


class _Size(NamedTuple):
    """The parameters for tables of up to so many rows and columns."""

    max_rows: float
    n_bags: int
    validation_fraction: float
    n_estimators: int
    learning_rate: float
    l2_regularization: float
    max_features: float
    n_iter_no_change: int
    max_leaf_nodes: int | None = None
    max_columns: float = float("inf")


# Small tables gain most from averaging, and large ones from spending the time on rounds.
_SIZES = (
    # A few columns leave few ways to overfit, and each of them is needed. Their rows are often the
    # cells of a grid, which no other row stands in for, so fewer are held out.
    _Size(100, 10, 0.1, 1_000, 0.07, 0.5, 0.7, 30, max_columns=10),
    _Size(3_000, 10, 0.1, 1_000, 0.07, 0.5, 0.7, 40, max_columns=10),
    _Size(10_000, 6, 1 / 6, 1_000, 0.1, 1.0, 0.7, 30, max_columns=10),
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


def choose_preparation(data: TrainingData, config: Config, start: Start) -> Preparation:
    """Return the first part of the plan."""
    asked = config.parameters
    tuning = start.restore(config.tuning, "preparation", "tuning")
    n_rows = count_rows(data.rows, tuning)
    is_tiny = n_rows < tuning.tiny_rows
    stops = asked.early_stopping
    if stops == AUTO:
        stops = not asked.is_plain and n_rows >= _FEWEST_HELD_FROM
    has_levels = any(column.levels for column in data.rows.schema.columns)
    return Preparation(
        tuning=tuning,
        seed=start.seed,
        time_column=time_column_of(data.rows, config, data.constraints),
        learns_levels=not start.rows_are_prepared,
        warns_of_outliers=stops and data.target.loss.is_swayed_by_outliers and not is_tiny,
        sorts_rows=is_tiny and not asked.is_plain,
        groups_copies=start.may_group_copies and (stops or has_levels or not asked.is_plain),
        holds_out=stops and data.validation is None,
    )


def time_column_of(rows: Dataset, config: Config, constraints: Constraints) -> int | None:
    """Return the column that orders the rows, if the model is to have a forecast."""
    is_open = isinstance(config.time_column, str) and config.time_column == AUTO
    if is_open and config.parameters.is_plain:
        return None
    return choose_time_column(rows, config.time_column, constraints, config.tuning)


def choose_plan(
    data: PreparedData, splits: Splits, preparation: Preparation, config: Config, start: Start
) -> Plan:
    """Return the whole plan, for rows that have been prepared."""
    asked = start.parameters(config.parameters)
    facts = _find_facts(data, splits, preparation, asked, start)
    is_shape_open = asked.grow_policy == asked.max_depth == asked.max_leaf_nodes == AUTO
    large_trees = None
    if is_shape_open and not asked.is_plain and facts.n_rows > _FEWEST_FOR_LARGE_TREES:
        large = resolve(asked, facts._replace(needs_large_trees=True))
        # A probe sees few of the largest tables' rows, so there a tie goes to large trees.
        least_gain = _CLEAR_GAIN if facts.n_rows <= _LARGE_SIZES[0].max_rows else -_CLEAR_GAIN
        options = choose_options(large, facts, preparation.tuning)
        large_trees = LargeTrees(BagSettings(large, options), least_gain)
        facts = facts._replace(needs_large_trees=start.grew_leafwise)
    parameters = resolve(asked, facts)
    if parameters.early_stopping and splits.folds is not None and facts.n_places < 2:
        raise ValueError(
            "early_stopping=True needs at least 2 rows or groups that can be held out, but "
            f"n_samples={facts.n_rows} gives {facts.n_places}. Pass X_val, or turn it off."
        )
    parameters.check_depth()

    is_small_stream = len(data.given) < preparation.tuning.tiny_rows and not start.is_warm
    is_wanted = {
        "unseen_missing": not asked.is_plain,
        "forecast": preparation.time_column is not None,
        "bias_correction": not asked.is_plain and data.target.loss.needs_balanced_totals,
        "spread_correction": not asked.is_plain and bool(data.task.output.parameter_names),
        "cut_points": config.arguments["scoring"] == KAPPA,
        "stream_rows": not asked.is_plain and is_small_stream,
    }
    return Plan(
        preparation=preparation,
        parameters=parameters,
        options=choose_options(parameters, facts, preparation.tuning),
        finishing=tuple(name for name in STEPS if is_wanted.get(name, True)),
        large_trees=large_trees,
    )


def resolve(asked: Parameters, facts: Facts) -> Parameters:
    """Give a value to every parameter that is `AUTO`."""
    given = {name: value for name, value in asdict(asked).items() if value != AUTO}
    defaults = PLAIN | ({} if asked.is_plain else _accurate_defaults(given, facts))
    defaults["n_estimators"] *= facts.n_turns
    defaults["n_iter_no_change"] *= facts.n_turns
    if given.get("max_leaf_nodes") is not None:
        defaults["grow_policy"] = "leafwise"
        if given.get("grow_policy", "leafwise") in ("leafwise", "depthwise"):
            defaults["max_depth"] = None
    resolved = replace(asked, **defaults | given)
    if asked.preset != BEST or "variants" in given or facts.has_constant_target:
        return resolved
    fixed = set(given)
    if fixed & SHAPE:
        fixed |= SHAPE
    if "learning_rate" in fixed:  # more rounds only suit a lower rate
        fixed.add("n_estimators")
    variants = [
        {name: value for name, value in variant.items() if name not in fixed}
        for variant in _best_variants(resolved)
    ]
    return replace(resolved, variants=variants)


def choose_options(parameters: Parameters, facts: Facts, tuning: Tuning) -> BoostingOptions:
    if parameters.is_plain:
        return tuning.plain_options
    is_small = facts.n_rows <= _SMALL_ROWS
    return replace(
        tuning.plain_options,
        threshold_noise=1.5,
        feature_noise=2.0 if is_small else 1.0,
        overshoot=1.25 if parameters.n_bags > 1 else 1.0,
        level_prior_rows=3.0,
        max_unpooled_logits=4,
        fewest_tree_features=16,
        breaks_ties=True,
        hedges_features=parameters.n_bags >= _FEWEST_TO_HEDGE and not parameters.takes_all_features,
        stops_outputs_apart=True,
        stops_together=is_small,
    )


def _find_facts(
    data: PreparedData, splits: Splits, preparation: Preparation, asked: Parameters, start: Start
) -> Facts:
    rows = data.rows
    facts = Facts(
        n_rows=len(rows),
        n_columns=sum(c.vector_length or 1 for c in rows.schema.columns if not c.is_id),
        n_logits=data.task.n_logits,
        n_places=len(rows) if splits.folds is None else splits.folds.n_places,
        has_texts=bool(rows.schema.texts),
        has_validation=data.validation is not None,
        n_turns=data.task.n_logits if data.constraints.directions else 1,
    )
    if asked.is_plain:
        return facts
    median_weight = max(data.mean_weight, 1)
    if rows.weights is not None:
        key = derive_key(preparation.seed, "weights")
        sample = rows.sample_rows(preparation.tuning.samples.huge, key)
        median_weight *= float(np.median(rows.weights.join(getitem, sample)))
    targets = rows.map(Part.for_loss, data.target.loss)
    may_be_constant = not (start.is_warm or targets.has_offsets)
    return facts._replace(
        median_weight=median_weight,
        is_mostly_zeros=_is_mostly_zeros(rows),
        has_constant_target=may_be_constant and np.array_equal(*extremes_over(targets.y)),
    )


def _is_mostly_zeros(rows: Dataset) -> bool:
    """This is true of a matrix that stays sparse, and of its dense form too."""
    if rows.stays_sparse:
        return True
    columns = rows.schema.columns
    sample = rows.sample(512, key=0).gather().table.block(slice(None))[: len(columns)]
    is_number = [column.kind == "number" for column in columns]
    return bool((sample[is_number] == 0).sum() > (1 - 1.5 * MAX_DENSITY) * sample.size)


def _accurate_defaults(given: dict[str, Any], facts: Facts) -> dict[str, Any]:
    sizes = _LARGE_SIZES if facts.needs_large_trees else _SIZES
    width = float("inf") if facts.has_texts else facts.n_columns
    size = next(x for x in sizes if facts.n_rows <= x.max_rows and width <= x.max_columns)
    can_hold_out = facts.n_places > 1 and facts.n_rows >= _FEWEST_HELD_FROM
    stops = given.get("early_stopping", facts.has_validation or can_hold_out)
    holds_out = stops and not facts.has_validation
    budget = max(TREE_BUDGET * 10 // max(facts.n_logits, 10), 500)
    most_bags = min(size.n_bags, max(budget // 800, 1))
    # Members that all see the same rows differ less, so fewer of them are worth their time.
    n_bags = given.get("n_bags", min(most_bags, facts.n_places if holds_out else 2))
    # A tree serves all classes at once, so it does less for each when they are many.
    rate = min(size.learning_rate * max(facts.n_logits / 4, 1) ** 0.5, 0.3)
    slowness = min(max(rate / given.get("learning_rate", rate), 1), _MOST_SLOWNESS)
    most_rounds = size.n_estimators if stops else size.n_estimators // 4
    most_rounds = round(min(most_rounds, max(budget // n_bags, 1)) * slowness)
    n_rounds = given.get("n_estimators", 1 if facts.has_constant_target else most_rounds)
    return {
        "early_stopping": stops,
        "n_bags": n_bags,
        "validation_fraction": size.validation_fraction,
        "n_estimators": n_rounds,
        "n_iter_no_change": round(size.n_iter_no_change * slowness**0.5),
        "learning_rate": min(max(rate, 8 / n_rounds), 0.5),
        "l2_regularization": size.l2_regularization * min(facts.median_weight, 1e300),
        "max_features": size.max_features,
        "max_bins": _choose_bins(facts),
        "derived_features": not facts.is_mostly_zeros,
        **_choose_shape(given, facts, size, n_bags),
    }


def _choose_shape(given: dict[str, Any], facts: Facts, size: _Size, n_bags: int) -> dict[str, Any]:
    if size.max_leaf_nodes:
        return {"grow_policy": "leafwise", "max_depth": None, "max_leaf_nodes": size.max_leaf_nodes}
    is_small = facts.n_rows <= _SMALL_ROWS
    depth = given.get("max_depth", _SMALL_DEPTH if is_small else PLAIN["max_depth"])
    if not depth or depth > MAX_OBLIVIOUS_DEPTH:
        policy = "depthwise"
    elif is_small or n_bags == size.n_bags == 1:
        policy = "oblivious"
    else:
        policy = "mixed" if n_bags > 1 else "depthwise"
    return {"grow_policy": policy, "max_depth": depth}


def _choose_bins(facts: Facts) -> int:
    """A short, wide table spends its time on buckets, most of which hold no row of a node."""
    width = facts.n_columns * min(facts.n_logits, N_POOLS)
    most = PLAIN["max_bins"]
    by_width = next((bins for least, bins in _FEWER_BINS.items() if width >= least), most)
    return int(max(by_width, min(facts.n_rows // _ROWS_PER_BIN, most)))


def _best_variants(usual: Parameters) -> list[dict[str, Any]]:
    """Return those of the "best" preset, from the most valuable. The first is the "auto" preset."""
    slow = {
        "learning_rate": 0.6 * usual.learning_rate,
        "n_estimators": round(usual.n_estimators / 0.6),
        "max_features": 0.3,
    }
    leafwise = {"grow_policy": "leafwise", "max_depth": None}
    rich = {"features": "all", "l2_regularization": usual.l2_regularization / 3}
    smooth = {  # for noisy targets, whose effects mostly add
        "grow_policy": "oblivious",
        "max_depth": 3,
        "max_leaf_nodes": None,
        "learning_rate": 0.15,
        "max_features": 0.3,
        "features": "all",
        "threshold_noise": 8.0,
    }
    deep = {"max_leaf_nodes": 48, "features": "columns", "min_samples_leaf": 5, "subsample": 0.8}
    return [
        {},
        {"learner": "gaussian_process"},
        slow | rich,
        {"hidden_units": 128},
        smooth,
        slow | leafwise | deep,
        {"learner": "deep_network"},
        {"learner": "student", **leafwise, "max_leaf_nodes": 255},
    ]
