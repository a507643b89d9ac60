"""Translating another library's parameters into ours, with its defaults for those not given."""

import json
import math
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import distributions
from typing import Any

import numpy as np

from gbtrees.interop.importers.foreign import refuse
from gbtrees.interop.parameter_names import (
    CLASSIFIER,
    DIALECTS,
    RANKER,
    REGRESSOR,
    SCORERS,
    SURVIVAL,
    advice_on,
    by_name,
)
from gbtrees.model.parameters import MAX_OBLIVIOUS_DEPTH
from gbtrees.ops.grow.growth import MAX_LEAVES

_SPELLINGS = {name.lower(): name for name in DIALECTS}
_SPELLINGS |= {"sklearn": "scikit-learn", "xgb": "XGBoost", "lgbm": "LightGBM"}
_POLICIES = {"lossguide": "leafwise", "symmetrictree": "oblivious", "depthwise": "depthwise"}
_OF_A_LOSS = {"quantile": "quantile", "huber": "huber_delta", "tweedie": "tweedie_power"}
_OPTIONS = {"alpha": "quantile", "delta": "huber_delta", "variance_power": "tweedie_power"}
_OF_MANY_CLASSES = ("multi:softprob", "multi:softmax", "multiclass", "softmax", "MultiClass")
_POISSON_DELTA = 0.7
# Those that are texts, whatever they look like.
_TEXTS = ("loss", "scoring", "monotonic_cst", "interaction_cst", "categorical_features")
_XGBOOST_FOREST = {"learning_rate": 1.0, "l2_regularization": 1e-5}  # the defaults of XGBRF
_MOST_MEMBERS = 1000
# These say how a fit is run or stopped, so an imported model does not take them over.
_OF_A_RUN = (
    "n_jobs scoring early_stopping n_iter_no_change validation_fraction categorical_features "
    "text_features warm_start ndcg_at"
)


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
    translation = Translation(params, _SPELLINGS[library.lower()])
    if translation.notes:
        lines = "".join(f"\n- {name}: {note}." for name, note in translation.notes.items())
        warnings.warn(
            f"These {translation.library} parameters have no exact counterpart in gbtrees:{lines}",
            stacklevel=2,
        )
    return translation.parameters


def of_model(
    params: Mapping[str, Any], library: str, classes: Any, has_labels: bool | None = None
) -> tuple[str, dict[str, Any]]:
    """Return the estimator for a fitted model, and the parameters that it goes on training with.

    `has_labels` says whether its own `predict` gives labels, if that is known.
    """
    translation = Translation(params, library, classes, is_fitted=True)
    estimator = translation.estimator
    name = translation.objective
    if estimator is None or estimator == SURVIVAL or name == "MultiQuantile":
        raise refuse(library, f"no gbtrees estimator predicts as its objective {name!r} does")
    parameters = translation.parameters
    for setting in _OF_A_RUN.split():
        parameters.pop(setting, None)
    if translation.has_other_loss:
        warnings.warn(
            f"gbtrees lacks the objective {name!r}. The predictions are the same, but further "
            f"training uses loss={parameters['loss']!r}.",
            stacklevel=7,
        )
    if (has_labels or classes is not None) and parameters["loss"] == "log_loss":
        estimator = CLASSIFIER
    elif has_labels or (has_labels is False and name in _OF_MANY_CLASSES):
        kind = "classifier" if has_labels else "regressor"
        raise refuse(library, f"it is a {kind} with the objective {name!r}. Import its booster")
    elif has_labels is False and estimator == CLASSIFIER:  # it predicts shares
        estimator = REGRESSOR
        parameters.pop("class_weight", None)
    if parameters.get("class_weight") == "balanced":
        del parameters["class_weight"]
        warnings.warn(
            "The model balanced its classes, but did not keep the weights. Before partial_fit, set "
            "class_weight to a dict of them.",
            stacklevel=6,
        )
    return estimator, parameters


class Translation:
    """One library's parameters as ours.

    `notes` says, by their name, what was dropped or changed. `estimator` is the name of our class,
    or None if the objective does not tell.
    """

    def __init__(
        self, params: Mapping[str, Any], library: str, classes: Any = None, is_fitted: bool = False
    ) -> None:
        """A model that `is_fitted` must keep its link, and its trees as they are."""
        self.library = library
        self.notes: dict[str, str] = {}
        self.has_other_loss = False
        self._is_fitted = is_fitted
        self._ours = self._rename(params)
        self._settle_forest()
        self.objective, self.estimator = self._settle_loss()
        self._settle_step()
        self._settle_trees()
        self._settle_constraints()
        self._settle_stopping()
        self._settle_weights(classes)

    @property
    def parameters(self) -> dict[str, Any]:
        limits = ("max_depth", "max_leaf_nodes")  # for which None is a value
        kept = {k: value for k, value in self._ours.items() if value is not None or k in limits}
        return {"preset": "plain", "leaf_update": "newton", **kept}

    def _rename(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Return what the library's dialect knows, under our names, and note the rest."""
        dialect = DIALECTS[self.library]
        given = dict(params)
        if self.library != "scikit-learn":  # elsewhere None stands for the default
            given = {name: value for name, value in params.items() if value is not None}
        elif "criterion" in params:
            raise ValueError(
                "Of scikit-learn's estimators, only the parameters of HistGradientBoosting can be "
                "translated. These have \"criterion\", so they are a random forest's or another's."
            )
        texts = {alias for name in _TEXTS for alias in dialect.names.get(name, ("",))[0].split()}
        given = {name: x if name in texts else _parsed(x) for name, x in given.items()}
        ours = {}
        for name, (aliases, default) in dialect.names.items():
            used = [alias for alias in aliases.split() if alias in given]
            ours[name] = given.pop(used[0]) if used else default
            for alias in used[1:]:
                value = given.pop(alias)
                if not np.array_equal(value, ours[name]) and value != default:
                    self.notes[alias] = f"left out, as {used[0]} means the same"
        idle = by_name(dialect.idle)
        harmless = set(dialect.harmless.split())
        for name, value in given.items():
            is_idle = name in idle and np.ndim(value) == 0 and value == idle[name]
            is_usual_missing = name == "missing" and value != value
            if not (is_idle or is_usual_missing or name in harmless):
                self.notes[name] = f"left out. {advice_on(name) or ''}".rstrip(". ")
        return ours

    def _settle_forest(self) -> None:
        """A random forest is a bag whose members have one tree each."""
        ours = self._ours
        boosting = ours.pop("boosting", "gbdt")
        n_parallel = ours.pop("num_parallel_tree", 1)
        if self._is_fitted:
            return
        is_xgboosts = self.library == "XGBoost" and _XGBOOST_FOREST.items() <= ours.items()
        if boosting in ("rf", "random_forest") or (is_xgboosts and n_parallel == 1):
            n_parallel = ours["n_estimators"]
            ours |= {"n_estimators": 1, "learning_rate": 1.0}
        elif boosting != "gbdt":
            self.notes["boosting_type"] = f"left out. {advice_on('boosting_type')}".rstrip(".")
        if n_parallel > 1:
            ours["n_bags"] = min(n_parallel, _MOST_MEMBERS)
        if n_parallel > 1 and ours["n_estimators"] > 1:
            self.notes["num_parallel_tree"] = "it is n_bags, whose members are boosted apart"

    def _settle_loss(self) -> tuple[str, str | None]:
        """Return the name of their objective, and that of our estimator."""
        ours = self._ours
        name = str(ours["loss"])
        if (alpha := ours.pop("alpha", None)) is not None:
            ours["quantile"] = ours["huber_delta"] = alpha
        if self.library == "CatBoost":  # as in "Quantile:alpha=0.9"
            name, _, options = name.partition(":")
            for option in options.split(";"):
                key, _, text = option.partition("=")
                if key in _OPTIONS:
                    ours[_OPTIONS[key]] = json.loads(f"[{text}]")
        dialect = DIALECTS[self.library]
        near = by_name(dialect.near_objectives)
        estimator, loss = (by_name(dialect.objectives) | near).get(name, (None, None))
        if relinked := by_name(dialect.relinked_objectives).get(name):
            estimator = REGRESSOR
            loss = relinked.without_link if self._is_fitted else relinked.loss
            self.notes["objective"] = f"{name!r} becomes {loss!r}, which has a log link"
        self.has_other_loss = name in near or relinked is not None
        if name in near:
            self.notes["objective"] = f"{name!r} becomes the nearest loss, {loss!r}"
        elif loss is None and ours["loss"] is not None:
            self.notes["objective"] = (
                f"{name!r:.60} is left out; loss also takes a function of (y, raw predictions)"
            )
        ours["loss"] = loss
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
        return name, estimator

    def _settle_step(self) -> None:
        """The libraries have larger Hessians for some losses, which shorten their steps."""
        ours = self._ours
        n_classes = ours.pop("num_class", None) or 0
        delta = ours.pop("poisson_delta", None)
        factor = 1.0
        if self.objective.startswith("multi:"):
            factor = 2.0
        elif self.objective in _OF_MANY_CLASSES and n_classes > 1:
            factor = n_classes / (n_classes - 1)
        elif ours["loss"] == "poisson" and _scales_poisson_hessians(self.library):
            factor = math.exp(_POISSON_DELTA if delta is None else delta)
        if delta and self.library == "XGBoost" and ours["loss"] != "poisson":
            self.notes["max_delta_step"] = f"left out. {advice_on('max_delta_step')}".rstrip(".")
        if factor != 1:
            for setting in {"learning_rate", "l2_regularization", "min_child_weight"} & ours.keys():
                ours[setting] /= factor
        if factor != 1 and "min_split_gain" in ours:
            ours["min_split_gain"] *= factor

    def _settle_trees(self) -> None:
        ours = self._ours
        policy = ours.get("grow_policy", "lossguide")
        policy = _POLICIES.get(str(policy).lower(), policy)
        depth = ours["max_depth"]
        n_leaves = ours["max_leaf_nodes"]
        if self.library == "CatBoost":
            n_leaves = n_leaves if policy == "leafwise" else None
            ours["max_bins"] = ours["max_bins"] + 1
            # Its limit is on a node that may split, which has two leaves' rows.
            ours["min_samples_leaf"] = 1 if policy == "oblivious" else ours["min_samples_leaf"] // 2
            if policy == "oblivious" and depth > MAX_OBLIVIOUS_DEPTH:
                policy = "depthwise"
                note = f"oblivious trees end at {MAX_OBLIVIOUS_DEPTH}, so they are depthwise"
                self.notes["depth"] = note
        ours["grow_policy"] = policy
        ours["max_depth"] = depth if depth and depth > 0 else None
        ours["max_leaf_nodes"] = min(n_leaves, MAX_LEAVES) if n_leaves and n_leaves > 1 else None
        if ours.pop("bagging_freq", 1) <= 0 and ours["subsample"] != 1:
            ours["subsample"] = 1.0
            self.notes["bagging_fraction"] = "left out, as it is ignored without bagging_freq"
        if (by_level := ours.pop("colsample_bylevel", 1)) != 1:
            ours["max_features"] *= by_level
            self.notes["colsample_bylevel"] = "it multiplies max_features, which is drawn by node"
        if ours["max_bins"] > 256:
            self.notes["max_bin"] = "lowered to 255, the most"
        ours["max_bins"] = min(ours["max_bins"], 255)
        if "min_samples_leaf" in ours:
            ours["min_samples_leaf"] = max(ours["min_samples_leaf"], 1)
        if isinstance(seed := ours["random_state"], int):
            ours["random_state"] = seed % 2**32
        if ours.get("n_jobs") == 0:
            ours["n_jobs"] = None

    def _settle_constraints(self) -> None:
        """Constraints and lists of columns may come as text."""
        ours = self._ours
        ours["monotonic_cst"] = _read_directions(ours["monotonic_cst"])
        groups = ours.get("interaction_cst")
        if isinstance(groups, str) and "[" in groups:
            groups = json.loads(groups if groups.lstrip().startswith("[[") else f"[{groups}]")
        ours["interaction_cst"] = groups or None
        if groups and self.library == "LightGBM":
            note = "columns in no list form one more, where LightGBM drops them"
            self.notes["interaction_constraints"] = note
        if isinstance(text := ours.get("categorical_features"), str):
            items = text.removeprefix("name:").split(",")
            names = [item for item in items if item not in ("auto", "from_dtype", "")]
            columns = names if text.startswith("name:") else list(map(int, names))
            ours["categorical_features"] = columns or None

    def _settle_stopping(self) -> None:
        ours = self._ours
        if self.library == "scikit-learn":
            if ours["early_stopping"] == "auto":
                ours["early_stopping"] = None
                note = '"auto" is left out; set it to True above 10,000 rows'
                self.notes["early_stopping"] = note
            return
        metrics = ours.pop("scoring")
        if isinstance(metrics, str):
            metrics = metrics.split(",")
        metrics = list(metrics) if np.iterable(metrics) else [metrics]
        # XGBoost stops on its last metric, and the others on their first.
        metric = (metrics or [None])[-1 if self.library == "XGBoost" else 0]
        scoring = by_name(SCORERS).get(re.split("[@:]", str(metric).lower())[0])
        if scoring is None:
            note = f"{metric!r:.60} is left out; scoring takes any scikit-learn scorer"
            self.notes["metric"] = note
        patience = ours.pop("n_iter_no_change")
        if patience and patience > 0:  # without stopping, a scorer would only cost time
            ours["early_stopping"] = True
            ours["n_iter_no_change"] = patience
            ours["scoring"] = None if scoring == "loss" else scoring

    def _settle_weights(self, classes: Any) -> None:
        weights = self._ours.pop("class_weight", None)
        of_positives = self._ours.pop("scale_pos_weight", None)
        balances = self._ours.pop("is_unbalance", None)
        if balances in (True, "true", "Balanced"):
            weights = "balanced"
        elif balances not in (None, False, "false", "None"):
            self.notes["auto_class_weights"] = 'left out; class_weight takes a dict or "balanced"'
        if weights is None and of_positives not in (None, 1):
            weights = [1.0, of_positives]
        if isinstance(weights, list | tuple | np.ndarray):
            weights = np.asarray(weights, float).tolist()  # by position, unless labels are known
            if classes is not None:
                weights = dict(zip(np.asarray(classes).tolist(), weights, strict=False))
        if self.estimator in (CLASSIFIER, None):
            self._ours["class_weight"] = weights
        elif weights is not None:
            self.notes["scale_pos_weight"] = "left out; pass sample_weight to fit"


def _parsed(value: Any) -> Any:
    """Return a number, a truth or a list that is written as text, as in a configuration file."""
    if not isinstance(value, str):
        return value
    for parse in (int, float, json.loads):
        with suppress(ValueError):
            return parse(value.lower())
    with suppress(ValueError):
        return json.loads(f"[{value}]") or value
    return value


def _read_directions(given: Any) -> dict[Any, int] | None:
    """Return monotone constraints, which may come as "0,1,-1" or as "age:1,2:-1".

    A list may leave out the last columns, so it becomes a dict.
    """
    if isinstance(given, str) and ":" in given:
        pairs = (pair.split(":") for pair in given.split(","))
        given = {column.strip(): int(sign) for column, sign in pairs}
    elif isinstance(given, str):
        given = [int(sign) for sign in re.findall(r"-?\d", given)]
    if isinstance(given, Mapping):
        return {int(k) if str(k).isdigit() else k: sign for k, sign in given.items()} or None
    return {j: sign for j, sign in enumerate(np.ravel(given).tolist()) if sign} or None


def _scales_poisson_hessians(library: str) -> bool:
    """XGBoost stopped in 3.5. Parameters name no version, so the installed one speaks for them."""
    if library != "XGBoost":
        return library == "LightGBM"
    installed = [*distributions(name="xgboost"), *distributions(name="xgboost-cpu")]
    releases = [tuple(map(int, package.version.split(".")[:2])) for package in installed]
    return all(release < (3, 5) for release in releases)
