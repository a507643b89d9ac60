"""LightGBM as a practised user tunes it: by Optuna, on a hold-out, within a number of seconds."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.model_selection import train_test_split

from benchmarks.libraries import make_model
from datasets import Table

_MOST_ROUNDS, _PATIENCE = 3000, 50


class TunedLightGBM:
    """The best trial is then fitted on all rows, with rounds in proportion. That takes longer."""

    def __init__(self, table: Table, threads: int, seed: int, seconds: float) -> None:
        self._table, self._threads, self._seed, self._seconds = table, threads, seed, seconds

    def fit(self, X: Any, y: Any) -> Self:
        import lightgbm
        import optuna

        classes = None if self._table.task == "regression" else y
        X_fit, X_held, y_fit, y_held = train_test_split(
            X, y, test_size=0.2, random_state=self._seed, stratify=classes
        )

        def held_out_loss(trial: Any) -> float:
            trial.suggest_float("learning_rate", 0.02, 0.2, log=True)
            trial.suggest_int("num_leaves", 4, 200, log=True)
            trial.suggest_int("min_child_samples", 1, 64, log=True)
            trial.suggest_float("colsample_bytree", 0.3, 1)
            trial.suggest_float("subsample", 0.6, 1)
            trial.suggest_float("reg_lambda", 1e-3, 30, log=True)
            model = self._make(_MOST_ROUNDS, trial.params)
            stopping = lightgbm.early_stopping(_PATIENCE, verbose=False)
            with warnings.catch_warnings(action="ignore"):  # that LightGBM 4.7 renames eval_set
                model.fit(X_fit, y_fit, eval_set=[(X_held, y_held)], callbacks=[stopping])
            trial.set_user_attr("rounds", model.best_iteration_)
            return float(*model.best_score_["valid_0"].values())

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=self._seed))
        study.optimize(held_out_loss, timeout=self._seconds)
        rounds = int(np.ceil(study.best_trial.user_attrs["rounds"] * len(y) / len(y_fit)))
        self._model = self._make(rounds, study.best_params).fit(X, y)
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_model"], name)

    def _make(self, rounds: int, settings: dict[str, Any]) -> Any:
        settings = settings | {"n_estimators": rounds, "subsample_freq": 1}
        return make_model("lightgbm", self._table, self._threads, self._seed, **settings)
