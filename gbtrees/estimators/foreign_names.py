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
    "min_samples_leaf": "min_child_samples min_data_in_leaf",
    "min_child_weight": "min_sum_hessian_in_leaf",
    "min_split_gain": "gamma min_split_loss min_gain_to_split",
    "l1_regularization": "reg_alpha lambda_l1",
    "l2_regularization": "reg_lambda lambda lambda_l2 l2_leaf_reg",
    "leaf_update": "leaf_estimation_method max_delta_step",
    "subsample": "bagging_fraction",
    "max_features": "colsample_bylevel colsample_bynode feature_fraction_bynode rsm",
    "colsample_bytree": "feature_fraction",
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
    "backend": "device device_type task_type",
    "checkpoint_dir": "save_snapshot snapshot_file",
    "verbose": "verbosity silent logging_level",
    "ndcg_at": "eval_at ndcg_eval_at",
    "gain": "label_gain ndcg_exp_gain",
    "X_val and y_val": "eval_set valid_sets evals eval_X eval_y",
    "sample_weight_val": "eval_sample_weight sample_weight_eval_set",
    "groups": "group qid group_id",
    "groups_val": "eval_group eval_qid",
    "offset": "base_margin init_score baseline",
    "offset_val": "base_margin_eval_set eval_init_score",
    "set_callbacks": "callbacks",
}
# Where the same value under our name would mean something else.
_CAVEATS = {
    "group eval_group": "It takes each row's query id, not the sizes of the queries.",
    "scale_pos_weight": "It takes a dict from label to weight.",
    "is_unbalance auto_class_weights": 'Set it to "balanced".',
    "init_model xgb_model": "Set it on the fitted model, and raise n_estimators to the new total.",
    "early_stopping_rounds early_stopping_round od_wait": "It does not turn early_stopping on.",
    "max_delta_step": 'Its default, "adagrad", bounds each step.',
    "num_parallel_tree": "Each member is boosted on its own.",
}
NO_COUNTERPART = {
    "random_strength": 'The "auto" preset adds its own noise to the gains, and plain adds none.',
    "tree_method": "Splits are always found on histograms.",
    "booster boosting boosting_type": "There is no DART, ordered or linear boosting.",
    "subsample_freq bagging_freq bootstrap_type": "subsample draws rows anew in every round.",
    "num_class classes_count": "The classes are read from y.",
    "base_score boost_from_average": "The starting value is learned from y; fit takes an offset.",
    "importance_type": "Pass the kind to the method importances.",
    "max_cat_to_onehot one_hot_max_size": "Each category's encoding is chosen for you.",
    "allow_writing_files train_dir": "A fit writes no log files; see checkpoint_dir.",
}


def _by_name(notes: dict[str, str]) -> dict[str, str]:
    return {name: note for names, note in notes.items() for name in names.split()}


_OUR_NAMES = _by_name({theirs: ours for ours, theirs in THEIR_NAMES.items()})
_OUR_NAMES["alpha"] = "l1_regularization, quantile or huber_delta"
_OF_FIT = ("X_val", "sample_weight", "groups", "offset")


def translation(name: str) -> str | None:
    """Return what to use in place of `name`, if it is another library's."""
    if ours := _OUR_NAMES.get(name):
        place = "an argument of fit" if ours.startswith(_OF_FIT) else "a parameter of the model"
        place = "a method" if ours == "set_callbacks" else place
        use = f"use {ours} ({place}). {_by_name(_CAVEATS).get(name, '')}".rstrip()
        whole = " gbtrees.import_params translates a whole dict." * place.endswith("model")
        return f"{name!r} is another library's name. In gbtrees, {use}{whole}"
    if instead := _by_name(NO_COUNTERPART).get(name):
        return f"{name!r} is another library's name, with no counterpart in gbtrees. {instead}"
    return None


def advice(names: Iterable[str], known: Collection[str]) -> str | None:
    """Return what is wrong with the first of `names` that is not `known`, if anything."""
    for name in (name for name in names if name not in known):
        nearest = difflib.get_close_matches(name, known, 1)
        guess = f" Did you mean {nearest[0]}?" if nearest else ""
        return translation(name) or f"Invalid parameter {name!r}.{guess}"
    return None


def naming_ours(method: Method) -> Method:
    """Make `method` answer an unknown keyword with the name that was meant."""
    known = [*inspect.signature(method).parameters]

    @functools.wraps(method)
    def checked(self: Any, *args: Any, **keywords: Any) -> Any:
        if fault := advice(keywords, known):
            name = next(name for name in keywords if name not in known)
            if name in self._get_param_names():
                fault = f"{name!r} is a parameter of the model. Give it to the constructor."
            raise TypeError(f"{type(self).__name__}.{method.__name__}: {fault}")
        return method(self, *args, **keywords)

    return cast(Method, checked)
