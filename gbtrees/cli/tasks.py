"""What differs between tasks: reading the target, laying out predictions, and scoring them."""

from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from sklearn import metrics

from gbtrees.cli.messages import brief, counted, listed
from gbtrees.cli.reading.roles import Roles, read_quantity, require
from gbtrees.cli.reading.sheet import Sheet
from gbtrees.data.cells import level_text
from gbtrees.estimators.base import model_of, settings_of
from gbtrees.estimators.classifier import GBTreesClassifier
from gbtrees.estimators.ranker import GBTreesRanker
from gbtrees.estimators.regressor import GBTreesRegressor
from gbtrees.estimators.survival import GBTreesSurvival
from gbtrees.tasks.targets import mean_over_targets

Columns = list[tuple[str, Any]]
Scores = dict[str, Any]

_POWERS = {"poisson": 1, "gamma": 2}
_RELATIVE_ERRORS = {
    "rmsle": metrics.root_mean_squared_log_error,
    "mape": metrics.mean_absolute_percentage_error,
}


class Scored(NamedTuple):
    """The rows that a model is evaluated on."""

    X: pa.Table
    y: np.ndarray
    sample_weight: Any = None
    groups: Any = None
    offset: Any = None


class CommandTask:
    name: ClassVar[str]
    estimator: ClassVar[Any]
    needs: ClassVar[tuple[str, ...]] = ()  # roles besides the target; then it has one target only

    @property
    def parameter_names(self) -> set[str]:
        return set(self.estimator().get_params())

    @property
    def losses(self) -> dict[str, tuple[str, ...]]:
        """The names of its losses, and the outputs that each may have."""
        return settings_of(self.estimator()).problem.losses

    def check_exposure(self, roles: Roles, loss: str) -> None:
        if "exposure" in roles and "exp" not in self.losses.get(str(loss), ()):
            raise ValueError(
                f"--exposure needs a loss with a log link, such as poisson, not {loss}."
            )

    def check_roles(self, roles: Roles, loss: str) -> None:
        self.check_exposure(roles, loss)
        if "event" in roles and "event" not in self.needs:
            raise ValueError(f"--event is for survival, not for {self.name}.")
        for role in self.needs:
            if role not in roles or len(roles["target"]) > 1:
                raise ValueError(f"The task {self.name} needs one --target column and --{role}.")

    def read_target(self, sheet: Sheet, roles: Roles, classes: Any = None) -> np.ndarray:
        """Return `y`. Labels must be among `classes`, if those are known."""
        columns = [read_quantity(sheet, name, len(roles["target"]) > 1) for name in roles["target"]]
        return columns[0] if len(columns) == 1 else np.column_stack(columns)

    def headers(self, model: Any) -> list[str]:
        """Return a name for each column of predictions, or one that stands for them all."""
        return model_of(model).task.target_names or ["prediction"]

    def predictions(self, model: Any, X: Any, offset: Any = None) -> Columns:
        return _named(model.predict(X, offset=offset), self.headers(model))

    def probabilities(self, model: Any, X: Any, offset: Any = None) -> Columns:
        raise ValueError(f"--probabilities is for classification, not for {self.name}.")

    def survival(self, model: Any, X: Any, times: list[float], offset: Any = None) -> Columns:
        raise ValueError(f"--survival-at is for survival, not for {self.name}.")

    def scores(self, model: Any, rows: Scored) -> Scores:
        raise NotImplementedError


class ClassificationTask(CommandTask):
    name, estimator = "classification", GBTreesClassifier

    def read_target(self, sheet: Sheet, roles: Roles, classes: Any = None) -> np.ndarray:
        name, *others = roles["target"]
        if others:
            return np.column_stack([_read_flags(sheet, name, True) for name in roles["target"]])
        if classes is None:
            return sheet.complete(name, sheet.infer_labels(name)).to_numpy()
        known = list(map(level_text, classes))
        labels = sheet.complete(name, sheet.levels(name, known))
        texts = pa.array(map(level_text, labels.to_pylist()), pa.string())
        codes = pc.index_in(texts, pa.array(known))
        if codes.null_count:
            row = pc.index(codes.is_null(), True).as_py()
            raise ValueError(
                f"Column {name!r} has {brief(labels[row].as_py())} in {sheet.place(row)}, which is "
                f"not among the model's classes, {listed(classes.tolist())}."
            )
        return classes[codes.to_numpy()]

    def probabilities(self, model: Any, X: Any, offset: Any = None) -> Columns:
        found = model.predict_proba(X, offset=offset)
        if model_of(model).task.output == "softmax":
            return _named(found, list(map(level_text, model.classes_)))
        return _named(
            found if model_of(model).task.is_multilabel else found[:, 1], self.headers(model)
        )

    def scores(self, model: Any, rows: Scored) -> Scores:
        found, weights = model.predict_proba(rows.X, offset=rows.offset), rows.sample_weight
        _require_targets(rows.y, found.shape[1] if model_of(model).task.is_multilabel else 1)
        if model_of(model).task.is_multilabel:
            is_right, of_truth = (found > 0.5) == rows.y, np.where(rows.y, found, 1 - found)
            is_right[np.isnan(rows.y)], of_truth[np.isnan(rows.y)] = True, 1
        else:
            codes = pd.Index(model.classes_).get_indexer(rows.y)[:, None]
            is_right = found.argmax(axis=1, keepdims=True) == codes
            of_truth = np.take_along_axis(found, codes, axis=1)
        losses = -np.log(np.maximum(of_truth, np.finfo(float).eps))
        scores = {
            "accuracy": np.average(is_right.all(axis=1), weights=weights),
            "log_loss": np.average(losses.mean(axis=1), weights=weights),
        }
        is_binary = rows.y.ndim == 1 and len(model.classes_) == 2
        if is_binary and np.ptp(codes if weights is None else codes[weights > 0]):
            scores["roc_auc"] = metrics.roc_auc_score(codes, found[:, 1], sample_weight=weights)
        return scores


class RegressionTask(CommandTask):
    name, estimator = "regression", GBTreesRegressor

    def headers(self, model: Any) -> list[str]:
        names = super().headers(model)
        if model_of(model).task.output == "sorted":
            return [
                f"{names[0]}_q{quantile:g}"
                for quantile in model_of(model).task.settings["quantile"]
            ]
        return names

    def scores(self, model: Any, rows: Scored) -> Scores:
        fitted, y = model_of(model).task, rows.y
        found = model.predict(rows.X, offset=rows.offset).reshape(len(y), -1)
        is_sorted = fitted.output == "sorted"
        _require_targets(y, 1 if is_sorted else found.shape[1])
        y = y.reshape(len(y), -1)

        def score(metric: Any, part: np.ndarray = found, **settings: Any) -> float:
            each = zip(y.T[..., None], part.T[..., None], strict=True)
            metric = partial(metric, **settings)
            return float(
                np.mean([mean_over_targets(metric, *one, rows.sample_weight) for one in each])
            )

        if fitted.loss == "quantile":
            quantiles = np.atleast_1d(fitted.settings["quantile"]).tolist()
            parts = found.T[..., None] if is_sorted else [found]
            return {
                f"pinball_{q:g}": score(metrics.mean_pinball_loss, part, alpha=q)
                for q, part in zip(quantiles, parts, strict=True)
            }
        scores = {
            "rmse": score(metrics.root_mean_squared_error),
            "mae": score(metrics.mean_absolute_error),
        }
        if len(y) > 1:
            scores["r2"] = score(metrics.r2_score)
        if power := _POWERS.get(fitted.loss, fitted.settings.get("tweedie_power")):
            scores[f"{fitted.loss}_deviance"] = score(metrics.mean_tweedie_deviance, power=power)
        if fitted.loss in _RELATIVE_ERRORS:
            scores[fitted.loss] = score(_RELATIVE_ERRORS[fitted.loss])
        return scores


class RankingTask(CommandTask):
    name, estimator, needs = "ranking", GBTreesRanker, ("groups",)

    def headers(self, model: Any) -> list[str]:
        return ["score"]

    def scores(self, model: Any, rows: Scored) -> Scores:
        model.group_column = None  # X has the features only
        name = "ndcg" if model.ndcg_at is None else f"ndcg@{model.ndcg_at}"
        return {name: model.score(**rows._asdict())}


class SurvivalTask(CommandTask):
    name, estimator, needs = "survival", GBTreesSurvival, ("event",)

    def read_target(self, sheet: Sheet, roles: Roles, classes: Any = None) -> np.ndarray:
        times = super().read_target(sheet, roles)
        return np.rec.fromarrays([_read_flags(sheet, roles["event"][0]) > 0, times])

    def headers(self, model: Any) -> list[str]:
        return ["log_hazard_ratio" if model_of(model).task.loss == "cox" else "median_time"]

    def survival(self, model: Any, X: Any, times: list[float], offset: Any = None) -> Columns:
        names = [f"survival_at_{level_text(time)}" for time in times]
        return _named(model.predict_survival(X, times, offset=offset), names)

    def scores(self, model: Any, rows: Scored) -> Scores:
        return {"concordance": model.score(rows.X, rows.y, rows.sample_weight, offset=rows.offset)}


TASKS: dict[str, CommandTask] = {
    task.name: task
    for task in (ClassificationTask(), RegressionTask(), RankingTask(), SurvivalTask())
}


def task_of(model: Any) -> CommandTask:
    return next(task for task in TASKS.values() if isinstance(model, task.estimator))


def _read_flags(sheet: Sheet, name: str, allows_gaps: bool = False) -> np.ndarray:
    flags = read_quantity(sheet, name, allows_gaps)
    require(sheet, name, flags, np.isin(flags, (0, 1)) | np.isnan(flags), "0 or 1")
    return flags


def _require_targets(y: np.ndarray, n_targets: int) -> None:
    if y.size != len(y) * n_targets:
        raise ValueError(f"The model has {counted(n_targets, 'target')}. Give --target for each.")


def _named(values: np.ndarray, names: list[str]) -> Columns:
    columns = values.reshape(len(values), -1).T
    if len(names) != len(columns):
        names = [f"{names[0]}_{j}" for j in range(len(columns))]
    return list(zip(names, columns, strict=True))
