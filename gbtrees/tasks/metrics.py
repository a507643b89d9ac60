"""The one table of metrics, for the estimators' `score`, the report and ``gbtrees evaluate``.

A metric is prepared once for some rows, and can then be taken under many weightings of them, which
is how the report resamples. Several targets are each scored on the rows that have them, and their
scores are averaged.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.inputs.targets import read_groups, read_numbers, read_survival, read_weights
from gbtrees.ops.arrays import Array, Array1
from gbtrees.ops.runtime.kernels import kernel
from gbtrees.tasks.distribution import Distribution
from gbtrees.tasks.kappa import KAPPA, kappa
from gbtrees.tasks.losses.base import Loss
from gbtrees.tasks.losses.classification import LogLoss
from gbtrees.tasks.losses.ranking import ndcg
from gbtrees.tasks.losses.regression import AbsoluteError, Quantile, SquaredError
from gbtrees.tasks.losses.survival import concordance
from gbtrees.tasks.task import Task

Scorer = Callable[[Array], float]  # of the rows' weights


class Comparison(NamedTuple):
    """Some rows' targets and weights, beside what a model predicted for them."""

    task: Task
    loss: Any  # the task's `Loss`. That of a ranker has a `cutoff` and a `gain`
    y: Array  # like `predictions`, if those estimate it
    predictions: Array  # [row, output]
    weights: Array
    groups: Array | None
    log_likelihoods: Array | None = None  # of each row's target, if the loss names a distribution

    def take(self, rows: Array) -> "Comparison":
        parts: list[Any] = [part[rows] if isinstance(part, np.ndarray) else part for part in self]
        return Comparison(*parts)

    def with_distribution(self, distribution: Distribution) -> "Comparison":
        return self._replace(log_likelihoods=distribution.logpdf(self.y[:, 0]))


def compare(
    task: Task,
    y: Any,
    predictions: Array,
    sample_weight: Any,
    groups: Any = None,
    ndcg_at: int | None = None,
) -> Comparison:
    """Read the user's arguments. `predictions` are numbers, or a classifier's probabilities."""
    loss = task.make_loss(ndcg_at=ndcg_at)
    n_rows = len(predictions)
    if task.output.estimates_y:
        y = task.observe(y, n_rows)
    elif loss.time_model is not None:
        y = read_survival(y, n_rows)
    else:
        y = read_numbers(y, n_rows)
    weights = read_weights(sample_weight, n_rows)
    return Comparison(
        task=task,
        loss=loss,
        y=y,
        predictions=predictions.reshape(n_rows, -1)[:, -task.n_logits :],
        weights=np.ones(n_rows) if weights is None else weights,
        groups=read_groups(groups, n_rows),
    )


class Metric(NamedTuple):
    """What a reader calls a metric, and how it is prepared for some rows."""

    title: str
    prepare: Callable[[Comparison], Scorer]
    is_gain: bool = False  # higher is better, and 1 is perfect


def metrics_for(rows: Comparison) -> dict[str, Metric]:
    """Return the metrics that suit a model, by the names that the command prints."""
    task = rows.task
    loss = rows.loss
    if loss.problem == "ranking":
        at = "" if loss.cutoff is None else f"@{loss.cutoff}"
        return {f"ndcg{at}": METRICS["ndcg"]._replace(title=f"NDCG{at}")}
    if loss.problem == "survival":
        return {"concordance": METRICS["concordance"]}
    if task.quantiles:
        metrics = {
            f"pinball_{quantile:g}": Metric(f"pinball loss at {quantile:g}", partial(_pinball, k))
            for k, quantile in enumerate(task.quantiles)
        }
    elif task.classes is None:
        keys = ["rmse", "mae", "r2"] if len(rows.y) > 1 else ["rmse", "mae"]
        metrics = {key: METRICS[key] for key in keys}
    else:
        metrics = {key: METRICS[key] for key in ("accuracy", "log_loss")}
        if task.n_logits == 1 and np.ptp(rows.y[rows.weights > 0]):
            metrics["roc_auc"] = METRICS["roc_auc"]
        if task.ranks is not None:
            metrics[KAPPA] = METRICS[KAPPA]
    if rows.log_likelihoods is not None:
        metrics["negative_log_likelihood"] = METRICS["negative_log_likelihood"]
    metrics.setdefault(loss.metric_key, Metric(loss.metric_name, partial(_mean_loss, loss)))
    return metrics


def main_key(rows: Comparison) -> str:
    """Return which of `metrics_for` is the model's loss, or stands in for it."""
    if not rows.task.output.estimates_y or rows.loss.problem == "ranking":
        return next(iter(metrics_for(rows)))
    return rows.loss.metric_key if rows.log_likelihoods is None else "negative_log_likelihood"


def default_score(rows: Comparison) -> float:
    """Return the `score` of a regressor, a ranker or a survival model."""
    key = {"ranking": "ndcg", "survival": "concordance"}.get(rows.loss.problem, "r2")
    metric = METRICS["d2_pinball" if rows.task.output.sorts_logits else key]
    return metric.prepare(rows)(rows.weights)


def accuracy(y: Array, labels: Array, weights: Array | None) -> float:
    """Return the `score` of a classifier, from the codes of its classes or its columns of flags."""
    return float(np.average(_is_right(y, labels), weights=weights))


def _is_right(y: Array, labels: Array) -> Array:
    """A multilabel row is right if all its known labels are."""
    return ((labels == y) | np.isnan(y)).reshape(len(y), -1).all(axis=1)


def _mean_loss(loss: Loss, rows: Comparison) -> Scorer:
    losses = loss.row_losses(rows.y, rows.predictions)
    is_known = ~np.isnan(rows.y[:, : losses.shape[1]])
    losses = np.where(is_known, losses, 0.0)
    counts = is_known.astype(np.float64)

    def score(weights: Array) -> float:
        totals = weights @ counts
        means = (weights @ losses)[totals > 0] / totals[totals > 0]
        return float(np.mean(np.sqrt(means) if loss.metric_is_root else means))

    return score


def _log_loss(rows: Comparison) -> Scorer:
    return _mean_loss(LogLoss(rows.task.n_logits if rows.task.output.picks_one_class else 2), rows)


def _pinball(k: int, rows: Comparison) -> Scorer:
    if rows.task.output.sorts_logits:
        rows = rows._replace(y=rows.y[:, [k]], predictions=rows.predictions[:, [k]])
    return _mean_loss(Quantile(rows.task.quantiles[k]), rows)


def _accuracy(rows: Comparison) -> Scorer:
    if rows.task.is_multilabel:
        is_right = _is_right(rows.y, rows.predictions > 0.5)
    else:
        is_right = _is_right(*class_codes(rows))
    return lambda weights: float(np.average(is_right, weights=weights))


def class_codes(rows: Comparison) -> tuple[Array, Array]:
    """Return the code of each row's class, and that of the class that `predict` gives it."""
    y = rows.y
    probabilities = rows.predictions
    if rows.task.n_logits == 1 and rows.task.cut_points is None:
        return (y[:, 0] > 0.5).astype(np.intp), (probabilities[:, 0] > 0.5).astype(np.intp)
    if not rows.task.output.picks_one_class:
        y = np.hstack([1 - y, y])
        probabilities = np.hstack([1 - probabilities, probabilities])
    if (cut_points := rows.task.cut_points) is not None:
        return y.argmax(axis=1), cut_points.choose(probabilities)
    return y.argmax(axis=1), probabilities.argmax(axis=1)


def _kappa(rows: Comparison) -> Scorer:
    ranks = rows.task.ranks
    assert ranks is not None
    observed, predicted = class_codes(rows)
    return partial(kappa, ranks[observed], ranks[predicted])


def _negative_log_likelihood(rows: Comparison) -> Scorer:
    log_likelihoods = rows.log_likelihoods
    assert log_likelihoods is not None
    return lambda weights: -float(np.average(log_likelihoods, weights=weights))


def _roc_auc(rows: Comparison) -> Scorer:
    """scikit-learn's would sort the rows again for each weighting."""
    predictions = np.ascontiguousarray(rows.predictions[:, 0], np.float64)
    y = np.ascontiguousarray(rows.y[:, 0], np.float64)
    order = predictions.argsort()
    return lambda weights: _area_under_roc(order, predictions, y, weights.astype(np.float64))


@kernel
def _area_under_roc(
    order: Array1[np.int64],
    predictions: Array1[np.float64],
    y: Array1[np.float64],
    weights: Array1[np.float64],
) -> float:
    """Return the share of the pairs of a negative and a positive row that are in order."""
    ordered_pairs = all_positives = negatives_below = 0.0
    positives = negatives = 0.0  # among the rows that tie with this one
    for i in range(len(order)):
        row = order[i]
        positives += weights[row] * y[row]
        negatives += weights[row] * (1 - y[row])
        if i + 1 == len(order) or predictions[order[i + 1]] != predictions[row]:
            ordered_pairs += positives * (negatives_below + negatives / 2)
            all_positives += positives
            negatives_below += negatives
            positives = negatives = 0.0
    all_pairs = all_positives * negatives_below
    return ordered_pairs / all_pairs if all_pairs else np.nan


def _r2(rows: Comparison) -> Scorer:
    """scikit-learn's formula. Its own function would check the rows again for each weighting."""
    targets = []
    for y, predictions in zip(rows.y.T, rows.predictions.T, strict=True):
        known = ~np.isnan(y) if np.isnan(y).any() else slice(None)
        targets.append((known, y[known].copy(), (y - predictions)[known] ** 2))

    def score(all_weights: Array) -> float:
        scores = []
        for known, y, squared_errors in targets:
            weights = all_weights[known]
            if total_weight := weights.sum():
                residual = (weights * squared_errors).sum()
                total = (weights * (y - (weights * y).sum() / total_weight) ** 2).sum()
                scores.append(1 - residual / total if total else float(residual == 0))
        return float(np.mean(scores)) if len(all_weights) > 1 else np.nan

    return score


def _d2_pinball(rows: Comparison) -> Scorer:
    from sklearn.metrics import d2_pinball_score  # which the command does without

    def score(weights: Array) -> float:
        scores = [
            d2_pinball_score(rows.y[:, k], rows.predictions[:, k], sample_weight=weights, alpha=q)
            for k, q in enumerate(rows.task.quantiles)
        ]
        return float(np.mean(scores))

    return score


def _ndcg(rows: Comparison) -> Scorer:
    assert rows.groups is not None
    loss = rows.loss
    loss.check(rows.y, "y")
    return partial(ndcg, rows.y, rows.predictions[:, 0], rows.groups, loss.cutoff, gain=loss.gain)


def _concordance(rows: Comparison) -> Scorer:
    """A model predicts either a risk, or a time, which is the longer the lower the risk."""
    sign = 1 if rows.loss.time_model == "proportional hazards" else -1
    return partial(concordance, rows.y, sign * rows.predictions[:, 0])


METRICS = {
    "rmse": Metric("RMSE", partial(_mean_loss, SquaredError())),
    "mae": Metric("mean absolute error", partial(_mean_loss, AbsoluteError())),
    "r2": Metric("R²", _r2, is_gain=True),
    "d2_pinball": Metric("share of the pinball loss explained", _d2_pinball, is_gain=True),
    "accuracy": Metric("accuracy", _accuracy, is_gain=True),
    "log_loss": Metric("log loss", _log_loss),
    "roc_auc": Metric("ROC AUC", _roc_auc, is_gain=True),
    KAPPA: Metric("quadratic weighted kappa", _kappa, is_gain=True),
    "negative_log_likelihood": Metric("negative log likelihood", _negative_log_likelihood),
    "ndcg": Metric("NDCG", _ndcg, is_gain=True),
    "concordance": Metric("concordance", _concordance, is_gain=True),
}
