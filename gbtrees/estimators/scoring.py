"""Stopping on a scikit-learn scorer."""

import copy
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn import config_context
from sklearn.base import is_regressor
from sklearn.metrics import check_scoring
from sklearn.utils import _safe_indexing

from gbtrees.backends.dask.partitions import joined
from gbtrees.data.disk.spool import SpooledFrame
from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.data.slices import PerSlice
from gbtrees.model.predictions import PredictionSettings, Predicts
from gbtrees.ops.arrays import Array
from gbtrees.tasks.conventions import Conventions
from gbtrees.tasks.kappa import KAPPA, CutPoints, kappa
from gbtrees.tasks.losses.base import Link
from gbtrees.tasks.losses.custom import CUSTOM
from gbtrees.tasks.metrics import METRICS, compare
from gbtrees.tasks.outputs import Exp, Expm1, Identity, Share, Sigmoid, Softmax
from gbtrees.tasks.targets import Labels, Target
from gbtrees.tasks.task import Task
from gbtrees.training.dataset import Part, Scorer, TrainingData

# By scikit-learn's name for a scorer: its key in `METRICS`, and its sign. None is `score`.
_Names = dict[str | None, tuple[str, int]]
_OF_CLASSES: _Names = {"accuracy": ("accuracy", 1), None: ("accuracy", 1)}
_OF_QUANTITIES: _Names = {
    "r2": ("r2", 1),
    None: ("r2", 1),
    "neg_mean_absolute_error": ("mae", -1),
    "neg_root_mean_squared_error": ("rmse", -1),
    "neg_mean_squared_error": ("rmse", -1),
}


def scorer_of(estimator: Any, data: TrainingData, parts: PerSlice[RowArguments]) -> Scorer | None:
    """Return what scores held-out rows, if the estimator has a `scoring`.

    `parts` are the user's own arguments, of the rows that may be held out.
    """
    scoring = estimator.scoring
    if not (scoring is None or isinstance(scoring, str) or callable(scoring)):
        raise ValueError(f'scoring must be "loss", a scorer or its name; found {scoring!r}.')
    if scoring == "loss":
        return None
    if scoring == CUSTOM:
        raise ValueError("A model file holds no code. Set scoring to your function again.")
    if scoring == KAPPA:
        if (ranks := data.target.ranks) is None:
            raise ValueError('scoring="kappa" is for a GBTreesClassifier, of ordered classes.')
        return lambda held_out, link: partial(_best_kappa, data.task, ranks, held_out, link)
    metric = check_scoring(estimator, scoring)
    frames = parts.map(lambda part: part.X.tocsr() if sparse.issparse(part.X) else part.X)
    return lambda held_out, link: _HeldOutScore(estimator, metric, data, frames, held_out, link)


def _best_kappa(task: Task, ranks: Array, held_out: Part, link: Link, logits: Array) -> float:
    """Return the kappa of held-out rows, at the cut points that they call for."""
    probabilities = task.output.inverse_link(link.raw(logits))
    cut_points = CutPoints.fit(ranks, probabilities, held_out.y, held_out.weights)
    return kappa(ranks[held_out.y], ranks[cut_points.choose(probabilities)], held_out.weights)


@dataclass
class _KnownPredictions(Predicts):
    """Stands in for a model that is still being trained, on the one `X` that it has predicted."""

    task: Task
    X: Any
    raw: Array

    def predict_raw(self, X: Any, settings: PredictionSettings, offset: Any = None) -> Array:
        if X is not self.X:
            raise ValueError("A scorer for stopping must predict the very X it is given.")
        return self.raw.copy()


class _HeldOutScore:
    """Scores the logits of one member's held-out rows, through a stand-in for the estimator."""

    def __init__(
        self,
        estimator: Any,
        metric: Any,
        data: TrainingData,
        frames: PerSlice[Any],
        held_out: Part,
        link: Link,
    ) -> None:
        rows = data.validation or data.rows
        self._metric = metric
        self._data = data
        self._link = link
        self._frames = frames
        self._spans = rows.spans
        self._positions = held_out.table.origins
        self._X = _rows_at(frames, rows.spans, self._positions)
        self._codes = _rows_at(rows.y, rows.spans, self._positions)
        self._y = data.target.as_given(self._codes)
        self._takes_weights = estimator.scoring is None or _takes_weights(metric)
        self._weights = held_out.weights if self._takes_weights else None
        self._offsets = None
        if rows.has_offsets and held_out.offsets is None:  # they were taken off the targets
            offsets = rows.parts.map(attrgetter("offsets"))
            self._offsets = _rows_at(offsets, rows.spans, self._positions)
        self._stand_in = copy.copy(estimator)
        # The logits already have their offsets.
        self._stand_in._scored_rows = lambda given: given._replace(groups=held_out.groups)
        self._absent = _absent_classes(data.target, self._codes)
        self._own = _own_metric(estimator, data.task, self._y, self._weights, self._absent)

    def __call__(self, logits: Array) -> float:
        if self._own is not None:
            score = self._own(self._link.raw(logits, self._offsets))
            if math.isfinite(score):
                return score
        may_add_classes = self._takes_weights and len(self._y) < len(logits) + len(self._absent)
        try:
            score = self._evaluate(logits)
        except ValueError:
            if not may_add_classes:
                raise
            score = math.nan
        if may_add_classes and math.isnan(score):
            self._add_absent_classes()
            score = self._evaluate(logits)
        if math.isnan(score):
            scoring = self._stand_in.scoring
            raise ValueError(f"scoring={scoring!r} gave NaN on {len(logits)} held-out rows.")
        return score

    def _evaluate(self, logits: Array) -> float:
        added = self._link.start(len(self._y) - len(logits))
        raw = np.vstack([self._link.raw(logits, self._offsets), added])
        self._stand_in._fitted_state = _KnownPredictions(self._data.task, self._X, raw)
        options = {} if self._weights is None else {"sample_weight": self._weights}
        with config_context(skip_parameter_validation=True):
            return apply_scorer(self._metric, self._stand_in, self._X, self._y, options)

    def _add_absent_classes(self) -> None:
        """Some scorers need a row of every class. Those added weigh next to nothing."""
        positions = np.append(self._positions, self._positions[:1].repeat(len(self._absent)))
        weights = np.ones(len(self._y)) if self._weights is None else self._weights
        self._X = _rows_at(self._frames, self._spans, positions)
        self._y = self._data.target.as_given(np.append(self._codes, self._absent))
        self._weights = np.append(weights, np.full(len(self._absent), 1e-9))


def _own_metric(
    estimator: Any, task: Task, y: Any, weights: Array | None, absent_classes: Array
) -> Callable[[Array], float] | None:
    """Return the score of raw predictions, if `METRICS` has the estimator's scorer.

    scikit-learn's checks its arguments anew in each round, which takes longer than growing a tree.
    """
    is_subclass = not type(estimator).__module__.startswith("gbtrees")  # it may predict otherwise
    if is_subclass or not isinstance(estimator.scoring, str | None) or len(absent_classes):
        return None
    output = task.output
    is_binary = isinstance(output, Sigmoid) and task.n_logits == 1
    is_quantity = isinstance(output, Identity | Exp | Expm1 | Share) and task.n_logits == 1
    names = _OF_QUANTITIES if is_quantity else {}
    if is_binary:
        names = _OF_CLASSES | {"roc_auc": ("roc_auc", 1)}
    elif isinstance(output, Softmax):
        names = _OF_CLASSES
    is_usual = task.loss_class.problem in ("regression", "classification")
    if not (is_usual and estimator.scoring in names and task.conventions == Conventions()):
        return None
    key, sign = names[estimator.scoring]
    power = 2 if estimator.scoring == "neg_mean_squared_error" else 1
    rows = compare(task, y, task.respond(np.zeros((len(y), task.n_logits))), weights)

    def score(raw: Array) -> float:
        # An order is taken from the logits, since probabilities may round to a tie.
        predicted = rows._replace(predictions=raw if key == "roc_auc" else task.respond(raw))
        with np.errstate(all="ignore"):
            return sign * METRICS[key].prepare(predicted)(rows.weights) ** power

    return score


def apply_scorer(scorer: Any, model: Any, X: Any, y: Array, options: dict[str, Any]) -> float:
    """Return a score, also where a scorer such as RMSLE refuses predictions below zero.

    If no target is negative, those are then scored as zero, as they would be submitted.
    """
    try:
        return float(scorer(model, X, y, **options))
    except ValueError:
        if not (is_regressor(model) and (y >= 0).all()):
            raise

    def predict(X: Any, **arguments: Any) -> Array:
        return model.predict(X, **arguments).clip(np.finfo(float).tiny)

    clipped = copy.copy(model)
    clipped.predict = predict
    return float(scorer(clipped, X, y, **options))


def _rows_at(values: PerSlice[Any], spans: PerSlice[range], rows: Array) -> Any:
    """Bring here the `rows`, counted among all, of slices that hold these `spans`."""
    if len(values) == 1:
        return values.collect(_take, rows)[0]
    distinct, places = np.unique(rows, return_inverse=True)
    local = spans.map(lambda s: distinct[(s.start <= distinct) & (distinct < s.stop)] - s.start)
    pieces = values.only(local.collect(len)).collect(_safe_indexing, local)
    return _safe_indexing(joined(pieces), places)


def _take(values: Any, rows: Array) -> Any:
    if isinstance(values, SpooledFrame):
        return values.load(rows)
    return values.take(rows) if isinstance(values, pa.Table) else _safe_indexing(values, rows)


def _absent_classes(target: Target, y: Array) -> Array:
    """Return the codes of the classes that some rows lack, as held-out ones lack a class of one."""
    return np.setdiff1d(np.arange(len(target.classes) if isinstance(target, Labels) else 0), y)


def _takes_weights(metric: Any) -> bool:
    if hasattr(metric, "_accept_sample_weight"):
        return metric._accept_sample_weight()
    return "sample_weight" in inspect.signature(getattr(metric, "_score_func", metric)).parameters
