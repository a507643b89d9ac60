"""What XGBoost, LightGBM, CatBoost and scikit-learn call our parameters, for a helpful error."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])

THEIR_NAMES = {
    "loss": "objective loss_function",
    "quantile": "quantile_alpha",
    "tweedie_power": "tweedie_variance_power",
    "huber_delta": "huber_slope",
    "class_weight": "scale_pos_weight is_unbalance class_weights auto_class_weights",
    "n_estimators": "num_boost_round num_iterations num_round num_trees iterations max_iter",
    "learning_rate": "eta shrinkage_rate",
    "max_depth": "depth",
    "max_leaf_nodes": "num_leaves max_leaves",
    "min_samples_leaf": "min_child_samples min_data_in_leaf min_child_weight",
    "l1_regularization": "reg_alpha lambda_l1",
    "l2_regularization": "reg_lambda lambda lambda_l2 l2_leaf_reg",
    "leaf_update": "leaf_estimation_method max_delta_step",
    "subsample": "bagging_fraction",
    "max_features": "colsample_bytree colsample_bylevel colsample_bynode feature_fraction "
    "feature_fraction_bynode rsm",
    "max_bins": "max_bin border_count",
    "monotonic_cst": "monotone_constraints",
    "interaction_cst": "interaction_constraints",
    "categorical_features": "categorical_feature cat_features enable_categorical",
    "n_bags": "num_parallel_tree",
    "early_stopping": "use_best_model",
    "n_iter_no_change": "early_stopping_rounds early_stopping_round od_wait",
    "scoring": "eval_metric metric",
    "warm_start": "init_model xgb_model",
    "random_state": "seed random_seed",
    "n_jobs": "nthread num_threads thread_count",
    "backend": "device device_type task_type tree_method",
    "checkpoint_dir": "save_snapshot snapshot_file",
    "verbose": "verbosity silent logging_level",
    "ndcg_at": "eval_at ndcg_eval_at",
    "X_val and y_val": "eval_set valid_sets evals",
    "sample_weight_val": "eval_sample_weight sample_weight_eval_set",
    "groups": "group qid group_id",
    "groups_val": "eval_group eval_qid",
    "offset": "base_margin init_score baseline",
    "offset_val": "base_margin_eval_set eval_init_score",
    "set_callbacks": "callbacks",
}
_OUR_NAMES = {name: ours for ours, theirs in THEIR_NAMES.items() for name in theirs.split()}
_OUR_NAMES["alpha"] = "quantile or l1_regularization"
_OF_FIT = ("X_val", "sample_weight", "groups", "offset")


def advice(names: Iterable[str], known: Collection[str]) -> str | None:
    """What is wrong with the first of `names` that is not `known`, if anything."""
    for name in (name for name in names if name not in known):
        if ours := _OUR_NAMES.get(name):
            place = "an argument of fit" if ours.startswith(_OF_FIT) else "a parameter of the model"
            place = "a method" if ours == "set_callbacks" else place
            return f"{name!r} is another library's name. In gbtrees, use {ours} ({place})."
        nearest = difflib.get_close_matches(name, known, 1)
        return f"Invalid parameter {name!r}." + (f" Did you mean {nearest[0]}?" if nearest else "")
    return None


def naming_ours(method: Method) -> Method:
    """Make `method` answer an unknown keyword with the name that was meant."""
    known = [*inspect.signature(method).parameters]

    @functools.wraps(method)
    def checked(self: Any, *args: Any, **keywords: Any) -> Any:
        if fault := advice(keywords, known):
            raise TypeError(f"{type(self).__name__}.{method.__name__}: {fault}")
        return method(self, *args, **keywords)

    return cast(Method, checked)
