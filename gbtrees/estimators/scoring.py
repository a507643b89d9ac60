"""Stopping on a scikit-learn scorer."""

import copy
import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.base import is_regressor
from sklearn.metrics import check_scoring
from sklearn.utils import _safe_indexing

from gbtrees.backends.dask.partitions import joined
from gbtrees.data.disk.frame import SpooledFrame
from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.data.slices import PerSlice
from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.base import Link
from gbtrees.tasks.losses.custom import CUSTOM
from gbtrees.tasks.targets import Labels, Target
from gbtrees.training.arguments import Reading
from gbtrees.training.bag import Scorer
from gbtrees.training.dataset import Dataset


def scorer_of(
    estimator: Any,
    training: RowArguments,
    held: RowArguments,
    reading: Reading,
    loaded: PerSlice[RowArguments] | None,
) -> Scorer | None:
    """Return what scores held-out rows, if the estimator has a `scoring`.

    The scorer gets a stand-in for the estimator, which answers from the logits that the rows keep.
    For Dask collections, `loaded` is the parts of the arguments whose rows may be held out.
    """
    scoring = estimator.scoring
    if not (scoring is None or isinstance(scoring, str) or callable(scoring)):
        raise ValueError(f'scoring must be "loss", a scorer or its name; found {scoring!r}.')
    if scoring == "loss":
        return None
    if scoring == CUSTOM:
        raise ValueError("A model file holds no code. Set scoring to your function again.")
    given, data = (
        (training, reading.data) if reading.validation is None else (held, reading.validation)
    )
    parts, target = PerSlice.of(given) if loaded is None else loaded, reading.target
    metric = check_scoring(estimator, scoring)
    takes_weights = scoring is None or _takes_weights(metric)
    source = parts.map(lambda own: own.X.tocsr() if sparse.issparse(own.X) else own.X)

    def score_rows(held_out: Dataset, link: Link) -> Callable[[Array], float]:
        rows = held_out.table.origins
        X, codes = (_rows_at(values, data.spans, rows) for values in (source, data.y))
        y = target.as_given(codes)
        is_weighted = held_out.weights is not None and takes_weights
        options: dict[str, Any] = {"sample_weight": held_out.weights} if is_weighted else {}
        offsets = None
        if data.has_offsets and held_out.offsets is None:  # they were taken off the targets
            offsets = _rows_at(data.parts.map(attrgetter("offsets")), data.spans, rows)
        stand_in: Any = copy.copy(estimator)
        stand_in._fitted_state = SimpleNamespace(task=reading.task)
        # The logits already have their offsets.
        stand_in._scored_rows = lambda given: given._replace(groups=held_out.groups)

        n_added, absent = 0, _absent_classes(target, codes)

        def evaluate(logits: Array) -> float:
            def raw(asked: Any, *_: Any) -> Array:
                if asked is not X:
                    raise ValueError("A scorer for stopping must predict the very X it is given.")
                return np.vstack([link.raw(logits, offsets), link.start(n_added)])

            stand_in._raw = raw
            return apply_scorer(metric, stand_in, X, y, options)

        def score(logits: Array) -> float:
            nonlocal X, y, options, n_added
            may_add, value = takes_weights and len(absent) > n_added, math.nan
            with suppress(*[ValueError] * may_add):
                value = evaluate(logits)
            if may_add and math.isnan(value):
                # Such a scorer needs a row of every class. Those added weigh next to nothing.
                n_added, weights = len(absent), options.get("sample_weight", np.ones(len(rows)))
                X = _rows_at(source, data.spans, np.append(rows, rows[:1].repeat(n_added)))
                y = target.as_given(np.append(codes, absent))
                options = {"sample_weight": np.append(weights, np.full(n_added, 1e-9))}
                value = evaluate(logits)
            if math.isnan(value):
                raise ValueError(f"scoring={scoring!r} gave NaN on {len(rows)} held-out rows.")
            return value

        return score

    return score_rows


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
    own = spans.map(lambda s: distinct[(s.start <= distinct) & (distinct < s.stop)] - s.start)
    pieces = values.only(own.collect(len)).collect(_safe_indexing, own)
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
