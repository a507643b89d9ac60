"""What other libraries call our parameters and losses, and what their defaults are.

`import_params` and `import_model` translate by this table, and the error for an unknown keyword
takes its advice from it. Lists of names are separated by spaces.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

Value = TypeVar("Value")

CLASSIFIER = "GBTreesClassifier"
REGRESSOR = "GBTreesRegressor"
RANKER = "GBTreesRanker"
SURVIVAL = "GBTreesSurvival"


def by_name(table: Mapping[str, Value]) -> dict[str, Value]:
    """Return `table` with a key for each name in its lists of names."""
    return {name: value for names, value in table.items() for name in names.split()}


class Relinked(NamedTuple):
    """An objective that gbtrees has under a log link, which a fitted model cannot take on."""

    loss: str
    without_link: str  # the nearest loss


class Dialect(NamedTuple):
    """One library's names."""

    # By our name: theirs, and their default. Of several that are given, the first listed wins.
    # A key that is not one of our parameters is taken up by `gbtrees.interop.importers.parameters`.
    names: dict[str, tuple[str, Any]]
    objectives: dict[str, tuple[str, str]]  # their names: our estimator and loss
    near_objectives: dict[str, tuple[str, str]]  # the same link, but another loss
    relinked_objectives: dict[str, Relinked]
    idle: dict[str, Any]  # with no counterpart, but doing nothing at this value
    harmless: str  # that do not shape the model


LIGHTGBM = Dialect(
    names={
        "loss": ("objective objective_type app application loss", None),
        "n_estimators": (
            "num_iterations num_iteration n_iter num_tree num_trees num_round num_rounds nrounds "
            "num_boost_round max_iter n_estimators",
            100,
        ),
        "learning_rate": ("learning_rate shrinkage_rate eta", 0.1),
        "max_leaf_nodes": ("num_leaves num_leaf max_leaves max_leaf max_leaf_nodes", 31),
        "max_depth": ("max_depth", -1),
        "min_samples_leaf": (
            "min_data_in_leaf min_data_per_leaf min_data min_samples_leaf min_child_samples",
            20,
        ),
        "min_child_weight": (
            "min_sum_hessian_in_leaf min_sum_hessian_per_leaf min_sum_hessian min_hessian "
            "min_child_weight",
            1e-3,
        ),
        "min_split_gain": ("min_gain_to_split min_split_gain", 0.0),
        "l1_regularization": ("lambda_l1 l1_regularization reg_alpha", 0.0),
        "l2_regularization": ("lambda_l2 lambda l2_regularization reg_lambda", 0.0),
        "subsample": ("bagging_fraction sub_row bagging subsample", 1.0),
        "bagging_freq": ("bagging_freq subsample_freq", 0),
        "colsample_bytree": ("feature_fraction sub_feature colsample_bytree", 1.0),
        "max_features": ("feature_fraction_bynode sub_feature_bynode colsample_bynode", 1.0),
        "max_bins": ("max_bin max_bins", 255),
        "monotonic_cst": ("monotone_constraints monotone_constraint mc monotonic_cst", None),
        "interaction_cst": ("interaction_constraints", None),
        "categorical_features": (
            "categorical_feature cat_feature categorical_column cat_column categorical_features",
            None,
        ),
        "n_iter_no_change": (
            "early_stopping_round early_stopping_rounds early_stopping n_iter_no_change",
            None,
        ),
        "scoring": ("metric metrics metric_types eval_metric", None),
        "alpha": ("alpha", 0.9),
        "poisson_delta": ("poisson_max_delta_step", None),
        "boosting": ("boosting boosting_type boost", "gbdt"),
        "tweedie_power": ("tweedie_variance_power", 1.5),
        "class_weight": ("class_weight", None),
        "scale_pos_weight": ("scale_pos_weight", None),
        "is_unbalance": ("is_unbalance unbalance unbalanced_sets", None),
        "num_class": ("num_class num_classes", None),
        "ndcg_at": ("eval_at ndcg_eval_at ndcg_at map_eval_at map_at", None),
        "gain": ("label_gain", None),
        "random_state": ("seed random_seed random_state", None),
        "n_jobs": ("num_threads num_thread nthread nthreads n_jobs", None),
    },
    objectives={
        "binary multiclass softmax": (CLASSIFIER, "log_loss"),
        "regression regression_l2 l2 mean_squared_error mse l2_root root_mean_squared_error rmse": (
            REGRESSOR,
            "squared_error",
        ),
        "regression_l1 l1 mean_absolute_error mae": (REGRESSOR, "absolute_error"),
        **{name: (REGRESSOR, name) for name in ("huber", "quantile")},
        **{name: (REGRESSOR, name) for name in ("poisson", "gamma", "tweedie")},
        "cross_entropy xentropy": (REGRESSOR, "log_loss"),
        "lambdarank": (RANKER, "lambdamart"),
    },
    near_objectives={
        "fair": (REGRESSOR, "absolute_error"),
        "rank_xendcg xendcg xe_ndcg xe_ndcg_mart xendcg_mart": (RANKER, "lambdamart"),
    },
    relinked_objectives={"mape mean_absolute_percentage_error": Relinked("mape", "absolute_error")},
    idle={
        "max_delta_step path_smooth extra_trees linear_tree": 0,
        "zero_as_missing use_quantized_grad reg_sqrt": 0,
        "boost_from_average use_missing sigmoid": 1,
        "device device_type": "cpu",
        "data_sample_strategy": "bagging",
    },
    harmless="verbose verbosity silent importance_type force_row_wise force_col_wise deterministic "
    "subsample_for_bin bin_construct_sample_cnt feature_pre_filter first_metric_only task "
    "bagging_seed feature_fraction_seed data_random_seed histogram_pool_size metric_freq",
)

XGBOOST = Dialect(
    names={
        "loss": ("objective", None),
        "n_estimators": ("n_estimators num_boost_round num_round", 100),
        "learning_rate": ("learning_rate eta", 0.3),
        "max_depth": ("max_depth", 6),
        "max_leaf_nodes": ("max_leaves", 0),
        "grow_policy": ("grow_policy", "depthwise"),
        "min_child_weight": ("min_child_weight", 1.0),
        "min_split_gain": ("gamma min_split_loss", 0.0),
        "l1_regularization": ("reg_alpha alpha", 0.0),
        "l2_regularization": ("reg_lambda lambda", 1.0),
        "subsample": ("subsample", 1.0),
        "colsample_bytree": ("colsample_bytree", 1.0),
        "max_features": ("colsample_bynode", 1.0),
        "colsample_bylevel": ("colsample_bylevel", 1.0),
        "max_bins": ("max_bin", 255),
        "monotonic_cst": ("monotone_constraints", None),
        "interaction_cst": ("interaction_constraints", None),
        "n_iter_no_change": ("early_stopping_rounds", None),
        "scoring": ("eval_metric", None),
        "quantile": ("quantile_alpha", 0.5),
        "huber_delta": ("huber_slope", 1.0),
        "tweedie_power": ("tweedie_variance_power", 1.5),
        "scale_pos_weight": ("scale_pos_weight", None),
        "num_class": ("num_class", None),
        "poisson_delta": ("max_delta_step", None),
        "num_parallel_tree": ("num_parallel_tree", 1),
        "ndcg_exp_gain": ("ndcg_exp_gain", None),
        "random_state": ("random_state seed", None),
        "n_jobs": ("n_jobs nthread", None),
    },
    objectives={
        "binary:logistic binary:logitraw multi:softprob multi:softmax": (CLASSIFIER, "log_loss"),
        "reg:squarederror reg:linear": (REGRESSOR, "squared_error"),
        "reg:absoluteerror": (REGRESSOR, "absolute_error"),
        "reg:pseudohubererror": (REGRESSOR, "huber"),
        "reg:quantileerror": (REGRESSOR, "quantile"),
        "count:poisson": (REGRESSOR, "poisson"),
        "reg:gamma": (REGRESSOR, "gamma"),
        "reg:tweedie": (REGRESSOR, "tweedie"),
        "reg:logistic": (REGRESSOR, "log_loss"),
        "rank:ndcg": (RANKER, "lambdamart"),
        "survival:cox": (SURVIVAL, "cox"),
        "survival:aft": (SURVIVAL, "aft"),
    },
    near_objectives={
        "rank:pairwise rank:map": (RANKER, "lambdamart"),
    },
    relinked_objectives={"reg:squaredlogerror": Relinked("rmsle", "squared_error")},
    idle={
        "booster": "gbtree",
        "device": "cpu",
        "sampling_method": "uniform",
    },
    harmless="verbosity silent importance_type validate_parameters tree_method enable_categorical "
    "use_label_encoder multi_strategy predictor disable_default_eval_metric",
)

CATBOOST = Dialect(
    names={
        "loss": ("loss_function objective", None),
        "n_estimators": ("iterations n_estimators num_boost_round num_trees", 1000),
        "learning_rate": ("learning_rate eta", 0.03),
        "max_depth": ("depth max_depth", 6),
        "max_leaf_nodes": ("max_leaves num_leaves", 31),
        "grow_policy": ("grow_policy", "SymmetricTree"),
        "min_samples_leaf": ("min_data_in_leaf min_child_samples", 1),
        "l2_regularization": ("l2_leaf_reg reg_lambda", 3.0),
        "subsample": ("subsample", 1.0),
        "max_features": ("rsm colsample_bylevel", 1.0),
        "max_bins": ("border_count max_bin", 254),
        "monotonic_cst": ("monotone_constraints", None),
        "categorical_features": ("cat_features", None),
        "text_features": ("text_features", None),
        "n_iter_no_change": ("early_stopping_rounds od_wait", None),
        "scoring": ("eval_metric", None),
        "class_weight": ("class_weights", None),
        "scale_pos_weight": ("scale_pos_weight", None),
        "is_unbalance": ("auto_class_weights", None),
        "num_class": ("classes_count", None),
        "random_state": ("random_seed random_state", None),
        "n_jobs": ("thread_count", None),
    },
    objectives={
        "Logloss CrossEntropy MultiClass MultiLogloss MultiCrossEntropy": (CLASSIFIER, "log_loss"),
        "RMSE MultiRMSE MultiRMSEWithMissingValues": (REGRESSOR, "squared_error"),
        "RMSEWithUncertainty": (REGRESSOR, "normal"),
        "MAE": (REGRESSOR, "absolute_error"),
        "Huber": (REGRESSOR, "huber"),
        "Quantile MultiQuantile": (REGRESSOR, "quantile"),
        "Poisson": (REGRESSOR, "poisson"),
        "Tweedie": (REGRESSOR, "tweedie"),
        "LambdaMart": (RANKER, "lambdamart"),
        "Cox": (SURVIVAL, "cox"),
        "SurvivalAft": (SURVIVAL, "aft"),
    },
    near_objectives={
        "LogCosh": (REGRESSOR, "absolute_error"),
        "Lq Expectile": (REGRESSOR, "squared_error"),
        "YetiRank YetiRankPairwise PairLogit QueryRMSE QuerySoftMax": (RANKER, "lambdamart"),
    },
    relinked_objectives={"MAPE": Relinked("mape", "absolute_error")},
    idle={
        "boosting_type": "Plain",
        "random_strength": 0,
        "task_type": "CPU",
        "leaf_estimation_method": "Newton",
        "od_type": "Iter",
    },
    harmless="verbose silent logging_level allow_writing_files train_dir metric_period "
    "use_best_model custom_metric custom_loss used_ram_limit",
)

_AS_IN_SKLEARN = (
    "class_weight monotonic_cst interaction_cst categorical_features scoring early_stopping "
    "validation_fraction n_iter_no_change random_state warm_start"
)
SKLEARN = Dialect(
    names={
        "loss": ("loss", None),
        "n_estimators": ("max_iter", 100),
        "learning_rate": ("learning_rate", 0.1),
        "max_leaf_nodes": ("max_leaf_nodes", 31),
        "max_depth": ("max_depth", None),
        "min_samples_leaf": ("min_samples_leaf", 20),
        "l2_regularization": ("l2_regularization", 0.0),
        "max_features": ("max_features", 1.0),
        "max_bins": ("max_bins", 255),
        "quantile": ("quantile", 0.5),
        **{name: (name, None) for name in _AS_IN_SKLEARN.split()},
    },
    objectives={
        "log_loss": (CLASSIFIER, "log_loss"),
        **{name: (REGRESSOR, name) for name in ("squared_error", "absolute_error", "quantile")},
        **{name: (REGRESSOR, name) for name in ("poisson", "gamma")},
    },
    near_objectives={},
    relinked_objectives={},
    idle={"tol": 1e-7},
    harmless="verbose",
)

DIALECTS = {"LightGBM": LIGHTGBM, "XGBoost": XGBOOST, "CatBoost": CATBOOST, "scikit-learn": SKLEARN}

# Their metrics, in lower case, as our `scoring`. Those of the loss itself stop as the loss does.
SCORERS = {
    "auc": "roc_auc",
    "aucpr prauc average_precision": "average_precision",
    "error merror binary_error multi_error accuracy": "accuracy",
    "f1": "f1",
    "r2": "r2",
    "l1 mae mean_absolute_error": "neg_mean_absolute_error",
    "l2 mse mean_squared_error rmse l2_root regression": "neg_root_mean_squared_error",
    "mape": "neg_mean_absolute_percentage_error",
    "rmsle": "neg_root_mean_squared_log_error",
    "logloss mlogloss binary_logloss multi_logloss binary multiclass cross_entropy ndcg loss none "
    "huber quantile poisson gamma tweedie poisson-nloglik gamma-nloglik tweedie-nloglik": "loss",
}

# Our parameters for the names that no dialect gives straight to one.
_OTHER_NAMES = {
    "alpha": "l1_regularization, quantile or huber_delta",
    "scale_pos_weight is_unbalance unbalance unbalanced_sets auto_class_weights": "class_weight",
    "ndcg_exp_gain": "gain",
    "colsample_bylevel": "max_features",
    "leaf_estimation_method max_delta_step poisson_max_delta_step": "leaf_update",
    "enable_categorical": "categorical_features",
    "num_parallel_tree": "n_bags",
    "use_best_model": "early_stopping",
    "init_model xgb_model": "warm_start",
    "device device_type task_type": "backend",
    "save_snapshot snapshot_file": "checkpoint_dir",
    "verbosity silent logging_level": "verbose",
}
_ARGUMENTS_OF_FIT = {
    "eval_set valid_sets evals eval_X eval_y": "X_val and y_val",
    "eval_sample_weight sample_weight_eval_set": "sample_weight_val",
    "group qid group_id": "groups",
    "eval_group eval_qid": "groups_val",
    "base_margin init_score baseline": "offset",
    "base_margin_eval_set eval_init_score": "offset_val",
}
# Where the same value under our name would mean something else.
_CAVEATS = {
    "group eval_group": "It takes each row's query id, not the sizes of the queries.",
    "scale_pos_weight": "It takes a weight for each class.",
    "is_unbalance auto_class_weights": 'Set it to "balanced".',
    "init_model xgb_model": "Set it on the fitted model, and raise n_estimators to the new total.",
    "early_stopping_rounds early_stopping_round od_wait": "It does not turn early_stopping on.",
    "max_delta_step": 'Its default, "adagrad", bounds each step.',
    "num_parallel_tree": "Each member is boosted on its own.",
}
NO_COUNTERPART = {
    "random_strength": 'The "auto" preset adds its own noise to the gains, and plain adds none.',
    "tree_method": "Splits are always found on histograms.",
    "booster boosting boosting_type boost": "There is no DART, ordered or linear boosting.",
    "subsample_freq bagging_freq": "subsample draws rows anew in every round.",
    "bootstrap_type bagging_temperature": "subsample draws rows evenly.",
    "num_class num_classes classes_count": "The classes are read from y.",
    "base_score boost_from_average": "The starting value is learned from y; fit takes an offset.",
    "importance_type": "Pass the kind to the method importances.",
    "max_cat_to_onehot one_hot_max_size": "Each category's encoding is chosen for you.",
    "max_cat_threshold cat_smooth cat_l2 min_data_per_group": "Levels are regularised for you.",
    "allow_writing_files train_dir": "A fit writes no log files; see checkpoint_dir.",
}


@lru_cache(maxsize=512)  # a LightGBM model lists a hundred parameters
def advice_on(name: str) -> str | None:
    """Return what to use in place of `name`, if it is another library's."""
    if instead := by_name(NO_COUNTERPART).get(name):
        return f"It has no counterpart in gbtrees. {instead}"
    caveat = by_name(_CAVEATS).get(name, "")
    if name == "callbacks":
        return "In gbtrees, use set_callbacks (a method)."
    if ours := by_name(_ARGUMENTS_OF_FIT).get(name):
        return f"In gbtrees, use {ours} (an argument of fit). {caveat}".rstrip()
    if ours := _our_parameter(name):
        return f"In gbtrees, use {ours} (a parameter of the model). {caveat}".rstrip()
    return None


def translation(name: str) -> str | None:
    """Return the error for a keyword of another library, or None for any other."""
    advice = advice_on(name)
    if advice is None:
        return None
    if name not in by_name(NO_COUNTERPART) and _our_parameter(name):
        advice += " gbtrees.import_params translates a whole dict."
    return f"{name!r} is another library's name. {advice}"


def _our_parameter(name: str) -> str | None:
    parameters: dict[str, str] = {}
    for dialect in DIALECTS.values():
        parameters |= by_name({names: ours for ours, (names, _) in dialect.names.items()})
    ours = (parameters | by_name(_OTHER_NAMES)).get(name)
    return None if ours == name else ours
