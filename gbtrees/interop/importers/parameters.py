"""Translating another library's parameters into ours, with its defaults for those not given."""

import json
import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gbtrees.interop.importers.dialects import (
    ADVICE,
    CLASSIFIER,
    DIALECTS,
    RANKER,
    REGRESSOR,
    SCORERS,
    SURVIVAL,
    Dialect,
)
from gbtrees.interop.importers.foreign import refuse
from gbtrees.model.parameters import MAX_OBLIVIOUS_DEPTH
from gbtrees.ops.grow.growth import MAX_LEAVES

Value = TypeVar("Value")

_SPELLINGS = {name.lower(): name for name in DIALECTS} | {
    "sklearn": "scikit-learn",
    "xgb": "XGBoost",
    "lgbm": "LightGBM",
}
_POLICIES = {"lossguide": "leafwise", "symmetrictree": "oblivious", "depthwise": "depthwise"}
_OF_A_LOSS = {"quantile": "quantile", "huber": "huber_delta", "tweedie": "tweedie_power"}
_OPTIONS = {"alpha": "quantile", "delta": "huber_delta", "variance_power": "tweedie_power"}
# These say how a fit is run or stopped, so an imported model does not take them over.
_OF_A_RUN = (
    "n_jobs",
    "scoring",
    "early_stopping",
    "n_iter_no_change",
    "validation_fraction",
    "categorical_features",
    "text_features",
    "warm_start",
    "ndcg_at",
)


class Translation(NamedTuple):
    estimator: str | None  # None if the objective does not tell
    parameters: dict[str, Any]
    notes: dict[str, str]  # by their name: what was dropped or changed


def import_params(params: Mapping[str, Any], library: str) -> dict[str, Any]:
    """Translate another library's parameters into keyword arguments for a gbtrees estimator.

    Aliases are understood, and that library's defaults fill in what is not given, so the result
    does the same job under ``preset="plain"``. Everything without a counterpart is left out and
    named in one warning.

    Parameters
    ----------
    params : dict
        As given to the library's ``train``, or as its ``get_params`` returns them.
    library : {"lightgbm", "xgboost", "catboost", "sklearn"}

    Examples
    --------
    >>> import gbtrees
    >>> ours = gbtrees.import_params({"num_leaves": 63, "reg_lambda": 2}, "lightgbm")
    >>> ours["max_leaf_nodes"], ours["l2_regularization"], ours["min_samples_leaf"]
    (63, 2, 20)
    """
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict; found {type(params).__name__}.")
    if not (isinstance(library, str) and library.lower() in _SPELLINGS):
        raise ValueError(
            f'library must be "lightgbm", "xgboost", "catboost" or "sklearn"; found {library!r}.'
        )
    library = _SPELLINGS[library.lower()]
    _, parameters, notes = translate(params, library)
    if notes:
        lines = "".join(f"\n- {name}: {note}." for name, note in notes.items())
        warnings.warn(
            f"These {library} parameters have no exact counterpart in gbtrees:{lines}", stacklevel=2
        )
    return parameters


def of_model(params: Mapping[str, Any], library: str, classes: Any) -> tuple[str, dict[str, Any]]:
    """Return the estimator for a fitted model, and the parameters that it goes on training with."""
    estimator, parameters, _ = translate(params, library, classes)
    objective = _take(dict(params), DIALECTS[library], {})["objective"]
    name = _split_objective(objective, library)[0]
    if estimator is None or estimator == SURVIVAL or name == "MultiQuantile":
        raise refuse(library, f"no gbtrees estimator predicts as its objective {name!r} does")
    if name in _by_name(DIALECTS[library].near_objectives):
        warnings.warn(
            f"gbtrees lacks the objective {name!r}. The predictions are the same, but further "
            f"training uses loss={parameters['loss']!r}.",
            stacklevel=6,
        )
    if classes is not None and parameters["loss"] == "log_loss":
        estimator = CLASSIFIER
    if parameters.get("class_weight") == "balanced":
        del parameters["class_weight"]
        warnings.warn(
            "The model balanced its classes, but did not keep the weights. Before partial_fit, set "
            "class_weight to a dict of them.",
            stacklevel=6,
        )
    return estimator, {name: value for name, value in parameters.items() if name not in _OF_A_RUN}


def translate(params: Mapping[str, Any], library: str, classes: Any = None) -> Translation:
    dialect, notes = DIALECTS[library], dict[str, str]()
    rest = {
        name: value
        for name, value in params.items()
        if value is not None or library == "scikit-learn"
    }
    ours = _take(rest, dialect, notes)
    for name, value in rest.items():
        is_idle = name in dialect.idle and np.ndim(value) == 0 and value == dialect.idle[name]
        if not (
            is_idle or name in dialect.harmless.split() or (name == "missing" and value != value)
        ):
            notes[name] = "left out" + (
                f"; {advice}" if (advice := _by_name(ADVICE).get(name)) else ""
            )
    estimator = _settle_loss(ours, library, notes)
    _settle_trees(ours, library, notes)
    _settle_constraints(ours, library, notes)
    _settle_stopping(ours, library, notes)
    _settle_weights(ours, estimator, classes, notes)
    kept = {
        name: value
        for name, value in ours.items()
        if value is not None or name in ("max_depth", "max_leaf_nodes")
    }
    return Translation(estimator, {"preset": "plain", "leaf_update": "newton", **kept}, notes)


def _by_name(table: Mapping[str, Value]) -> dict[str, Value]:
    return {name: value for names, value in table.items() for name in names.split()}


def _take(given: dict[str, Any], dialect: Dialect, notes: dict[str, str]) -> dict[str, Any]:
    """Move the parameters that the dialect knows out of `given`, under our names."""
    ours = {}
    for name, (aliases, default) in dialect.names.items():
        found = [(alias, given.pop(alias)) for alias in aliases.split() if alias in given]
        ours[name] = found[0][1] if found else default
        for alias, value in found[1:]:
            if not np.array_equal(value, ours[name]) and value != default:
                notes[alias] = f"left out, as {found[0][0]} means the same"
    return ours


def _split_objective(objective: Any, library: str) -> tuple[str, dict[str, str]]:
    if library != "CatBoost":
        return str(objective), {}
    name, _, options = str(objective).partition(":")
    return name, dict(option.partition("=")[::2] for option in options.split(";"))


def _settle_loss(ours: dict[str, Any], library: str, notes: dict[str, str]) -> str | None:
    dialect = DIALECTS[library]
    objective = ours.pop("objective")
    n_classes = ours.pop("num_class", None)
    name, options = _split_objective(objective, library)
    near = _by_name(dialect.near_objectives)
    estimator, loss = (_by_name(dialect.objectives) | near).get(name, (None, None))
    if name in near:
        notes["objective"] = f"{name!r} becomes the nearest loss, {loss!r}"
    elif loss is None and objective is not None:
        notes["objective"] = (
            f"{name!r:.60} is left out; loss also takes a function of (y, raw predictions)"
        )
    if (alpha := ours.pop("alpha", None)) is not None:
        ours["quantile"] = ours["huber_delta"] = alpha
    ours |= {_OPTIONS[k]: json.loads(f"[{v}]") for k, v in options.items() if k in _OPTIONS}
    for owner, setting in _OF_A_LOSS.items():
        value = ours.pop(setting, None)
        if loss == owner and value is not None:
            ours[setting] = np.ravel(value).item() if np.size(value) == 1 else list(value)
    if ours.pop("ndcg_exp_gain", None) not in (None, True):
        ours["gain"] = "linear"
    if ours.get("ndcg_at") is not None:
        ours["ndcg_at"] = int(np.ravel(ours["ndcg_at"])[0])
    if estimator != RANKER:
        ours["gain"] = ours["ndcg_at"] = None
    # Both libraries inflate the Hessian of many classes, which shortens their Newton step.
    factor = 2 if name.startswith("multi:") else 1
    if library == "LightGBM" and name in ("multiclass", "softmax") and (n_classes or 0) > 1:
        factor = n_classes / (n_classes - 1)
    for setting in (
        ("learning_rate", "l2_regularization", "min_child_weight") if factor != 1 else ()
    ):
        ours[setting] /= factor
    ours["loss"] = loss
    return estimator


def _settle_trees(ours: dict[str, Any], library: str, notes: dict[str, str]) -> None:
    policy = _POLICIES.get(
        str(ours.get("grow_policy", "lossguide")).lower(), ours.get("grow_policy")
    )
    depth, n_leaves = ours["max_depth"], ours["max_leaf_nodes"]
    if library == "CatBoost":
        n_leaves = n_leaves if policy == "leafwise" else None
        ours["max_bins"] = ours["max_bins"] + 1
        if policy == "oblivious":
            ours["min_samples_leaf"] = 1
        if policy == "oblivious" and depth > MAX_OBLIVIOUS_DEPTH:
            policy = "depthwise"
            notes["depth"] = f"oblivious trees end at {MAX_OBLIVIOUS_DEPTH}, so they are depthwise"
    ours["grow_policy"], ours["max_depth"] = policy, depth if depth and depth > 0 else None
    ours["max_leaf_nodes"] = min(n_leaves, MAX_LEAVES) if n_leaves and n_leaves > 1 else None
    if ours.pop("bagging_freq", 1) <= 0 and ours["subsample"] != 1:
        ours["subsample"] = 1.0
        notes["bagging_fraction"] = "left out, as LightGBM ignores it without bagging_freq"
    if (by_level := ours.pop("colsample_bylevel", 1)) != 1:
        ours["max_features"] *= by_level
        notes["colsample_bylevel"] = "it multiplies max_features, which draws for each node"
    if ours["max_bins"] > 256:
        notes["max_bin"] = "lowered to 255, the most"
    ours["max_bins"] = min(ours["max_bins"], 255)
    if "min_samples_leaf" in ours:
        ours["min_samples_leaf"] = max(ours["min_samples_leaf"], 1)
    if isinstance(seed := ours["random_state"], int):
        ours["random_state"] = seed % 2**32
    if ours.get("n_jobs") == 0:
        ours["n_jobs"] = None


def _settle_constraints(ours: dict[str, Any], library: str, notes: dict[str, str]) -> None:
    """Constraints and lists of columns may come as text."""
    directions, groups, columns = (
        ours.get(name) for name in ("monotonic_cst", "interaction_cst", "categorical_features")
    )
    if isinstance(directions, str) and ":" in directions:
        directions = {
            k.strip(): int(v) for k, v in (pair.split(":") for pair in directions.split(","))
        }
    elif isinstance(directions, str):
        directions = [int(one) for one in re.findall(r"-?\d", directions)]
    if isinstance(directions, Mapping):
        directions = {int(k) if str(k).isdigit() else k: v for k, v in directions.items()} or None
    elif directions is not None:
        directions = np.ravel(directions).tolist() if np.any(directions) else None
    if isinstance(groups, str) and "[" in groups:
        groups = json.loads(groups if groups.lstrip().startswith("[[") else f"[{groups}]")
    if groups and library == "LightGBM":
        notes["interaction_constraints"] = (
            "columns in no list form one more, where LightGBM drops them"
        )
    if isinstance(columns, str):
        names = [
            x if columns.startswith("name:") else int(x)
            for x in columns.removeprefix("name:").split(",")
            if x not in ("auto", "from_dtype", "")
        ]
        columns = names or None
    ours |= {
        "monotonic_cst": directions,
        "interaction_cst": groups or None,
        "categorical_features": columns,
    }


def _settle_stopping(ours: dict[str, Any], library: str, notes: dict[str, str]) -> None:
    if library == "scikit-learn":
        if ours["early_stopping"] == "auto":
            ours["early_stopping"] = None
            notes["early_stopping"] = '"auto" is left out; set it to True above 10,000 rows'
        return
    patience, metrics = ours["n_iter_no_change"], ours["scoring"]
    ours["n_iter_no_change"], ours["early_stopping"] = (
        (patience, True) if patience and patience > 0 else (None, None)
    )
    metrics = (
        metrics.split(",")
        if isinstance(metrics, str)
        else metrics
        if np.iterable(metrics)
        else [metrics]
    )
    metric = [None, *metrics][
        -1 if library == "XGBoost" or not metrics else 1
    ]  # the one that stops
    ours["scoring"] = _by_name(SCORERS).get(re.split("[@:]", str(metric).lower())[0])
    if ours["scoring"] is None:
        notes["metric"] = f"{metric!r:.60} is left out; scoring takes any scikit-learn scorer"
    if ours["scoring"] == "loss" or not ours["early_stopping"]:  # it would only cost time
        ours["scoring"] = None


def _settle_weights(
    ours: dict[str, Any], estimator: str | None, classes: Any, notes: dict[str, str]
) -> None:
    weights, positive = ours.pop("class_weight", None), ours.pop("scale_pos_weight", None)
    if (balances := ours.pop("is_unbalance", None)) in (True, "true", "Balanced"):
        weights = "balanced"
    elif balances not in (None, False, "false", "None"):
        notes["auto_class_weights"] = 'left out; class_weight takes a dict or "balanced"'
    if weights is None and positive not in (None, 1):
        weights = [1.0, positive]
    if isinstance(weights, list | tuple | np.ndarray):
        labels = range(len(weights)) if classes is None else np.asarray(classes).tolist()
        weights = dict(zip(labels, weights, strict=False))
    if weights is not None and estimator in (REGRESSOR, RANKER, SURVIVAL):
        weights, notes["scale_pos_weight"] = None, "left out; pass sample_weight to fit"
    ours["class_weight"] = weights
