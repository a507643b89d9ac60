"""The methods that change a fitted model: `partial_fit` and `compress`."""

import copy
import os
import threading
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.base import is_classifier

from gbtrees.backends.cluster.partitions import computed
from gbtrees.data.accepts import FRACTION, PENALTY, check, integer, one_of
from gbtrees.data.relevelling import features_with_levels, opened, unseen_levels, with_levels
from gbtrees.estimators.arguments import Given
from gbtrees.estimators.callbacks import with_callbacks
from gbtrees.estimators.cores import count_threads
from gbtrees.estimators.fitting import fit_estimator, read_rows
from gbtrees.estimators.foreign_names import naming_ours
from gbtrees.estimators.parameters import Auto
from gbtrees.estimators.placement import local_backend, run_update
from gbtrees.estimators.state import Fitted
from gbtrees.estimators.targets import Target
from gbtrees.training.admission import admit
from gbtrees.training.batches import RecentRows
from gbtrees.training.compression import compress
from gbtrees.training.dataset import Dataset
from gbtrees.training.fit import Job, fit
from gbtrees.training.held_out import HeldOut
from gbtrees.training.new_levels import add_level_stumps
from gbtrees.training.online import admit_classes, limit_influence, update
from gbtrees.training.parameters import AUTO, read_parameters
from gbtrees.training.record import Fit, Stream
from gbtrees.training.sliced import Sliced, normalize_weights
from gbtrees.training.stream_growth import grow_as_needed, stream_of
from gbtrees.training.wild_targets import has_error_limits

_FEWEST_REFITTED = 8  # new rows

# Two threads that update one estimator take turns, so that neither's rows are lost.
_LOCKS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_LOCKS.clear)


class Updating:
    @naming_ours
    @with_callbacks
    def partial_fit(
        self: Any,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        offset: Any = None,
        n_new_trees: int | Auto = "auto",
        pace: float = 1.0,
    ) -> Any:
        """Learn from new rows, with none of the old. An unfitted estimator is fitted.

        The leaves take Adagrad steps from their stored accumulators, and new category levels are
        learned. Intervals, sets and survival curves follow the stream. The model changes in one
        step, or not at all.

        Parameters
        ----------
        X, y, sample_weight, groups, offset : as for `fit`
        classes : array-like, optional
            Every label of a classifier, if its first rows may lack some.
        n_new_trees : int, default="auto"
            Trees to grow on these rows afterwards, for a pattern that no old tree can express.
            Under the "auto" preset, "auto" grows the buckets and trees that the stream calls for,
            up to 2,000 trees in all. Under "plain" it grows none.
        pace : float, default=1.0
            A factor on the size of the steps. More follows a drift sooner, but is noisier.
        """
        n_new_trees = check("n_new_trees", n_new_trees, integer(0) | one_of(AUTO))
        if classes is not None and not is_classifier(self):
            raise ValueError("classes is only for a classifier. Pass sample_weight by name.")
        pace, given = check("pace", pace, PENALTY), Given(X, y, sample_weight, groups, offset)
        with _LOCKS.setdefault(self, threading.RLock()):
            if not self.__sklearn_is_fitted__():
                fit_estimator(self, given, Given(None, None, suffix="_val"), classes)
                return self
            self._fitted_state = _updated(
                self, Given(*computed(*given)), classes, n_new_trees, pace
            )
        return self

    def compress(
        self: Any,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        offset: Any = None,
        size: float = 0.5,
    ) -> Any:
        """Shrink the model in place, keeping its predictions on rows like these as well as it can.

        Parameters
        ----------
        X, y, sample_weight, groups, offset : as for `fit`
            The training rows will do. The more there are, the less is lost.
        size : float, default=0.5
            The share of the nodes to keep, at most.
        """
        size, given = check("size", size, FRACTION), Given(X, y, sample_weight, groups, offset)
        with _LOCKS.setdefault(self, threading.RLock()):
            fitted = self._fitted
            data, target, _ = read_rows(self, given, fitted)
            record = replace(fitted.fit, training_link=None)
            record = compress(record, data, target.loss, size, count_threads(self.n_jobs))
            self._fitted_state = fitted._replace(fit=record)
        return self


def _updated(estimator: Any, given: Given, classes: Any, n_new_trees: Any, pace: float) -> Fitted:
    """Return the estimator's state after it has learned a batch."""
    old, n_threads = estimator._fitted, count_threads(estimator.n_jobs)
    start = old._replace(fit=replace(old.fit, training_link=None))
    fitted, data, target = _read_with_new_levels(estimator, given, start, classes)
    data = data if data.weights is None else data.take(np.flatnonzero(data.weights))
    model = add_level_stumps(fitted.fit.model, old.fit.model.features.schema, data)
    stream = stream_of(old.fit)
    model = admit_classes(model, data.y, old.output, stream.n_seen + len(data))
    record = replace(
        fitted.fit, model=model, stream=stream._replace(n_seen=stream.n_seen + len(data))
    )
    grows = n_new_trees == AUTO and record.parameters.preset == AUTO and pace > 0
    may_refit = grows and _may_refit(old, stream)

    batch, recent = None, old.recent_rows if grows else RecentRows()
    if has_error_limits(target.loss) or old.extras:
        batch = HeldOut(
            data, model.link.raw(model.predictor.logits(data.table, n_threads), data.offsets)
        )
        record, tamed = limit_influence(record, batch, target.loss)
    else:
        tamed = data
    if grows:
        recent = recent.adding(data if may_refit else tamed)
    if may_refit and _is_time_to_refit(record, recent):
        return _refitted(estimator, fitted._replace(fit=record, recent_rows=recent), target)
    if grows and not may_refit:
        backend = local_backend(estimator)
        record = grow_as_needed(record, recent, len(data), target.loss, backend, n_threads)
    settings = n_threads, pace, 0 if n_new_trees == AUTO else n_new_trees
    record = run_update(
        estimator, lambda backend: update(record, tamed, target.loss, backend, *settings)
    )
    new = fitted._replace(fit=record, recent_rows=recent)
    if batch is None or _is_the_fit_again(old.fit, data, target):
        return new
    return new._replace(extras=estimator._follow_extras(old, new, batch, n_threads))


def _may_refit(fitted: Fitted, stream: Stream) -> bool:
    """Return whether a new fit would lose nothing: every row is at hand, or none taught a split."""
    return fitted.recent_rows.n_rows >= stream.n_seen or not fitted.fit.model.gains.any()


def _is_time_to_refit(record: Fit, recent: RecentRows) -> bool:
    """Return whether the rows have doubled. A model without a split tries sooner."""
    stream = stream_of(record)
    n_since = stream.n_seen - stream.n_tried
    enough = stream.n_tried if record.model.gains.any() else min(stream.n_tried, stream.n_to_wait)
    y = recent.latest(recent.n_rows).y if n_since >= max(enough, _FEWEST_REFITTED) else None
    return y is not None and bool((y != y[0]).any())


def _refitted(estimator: Any, fitted: Fitted, target: Target) -> Fitted:
    """Return the state of a fit to the recent rows, with what it knows of its columns."""
    old, rows = fitted.fit, Sliced.of(fitted.recent_rows.latest(fitted.recent_rows.n_rows))
    n_threads = count_threads(estimator.n_jobs)
    job = Job(
        loss=target.loss,
        parameters=read_parameters(vars(estimator)),
        constraints=old.constraints,
        seed=old.seed,
        n_threads=n_threads,
        backend=local_backend(estimator),
    )
    record, held_out = fit(rows, None, job)
    stream = stream_of(record, len(rows))._replace(
        n_to_wait=min(2 * stream_of(old).n_to_wait, 2**60)
    )
    stream = stream_of(record, len(rows)) if record.model.gains.any() else stream
    fitted = fitted._replace(fit=replace(record, stream=stream, has_offset=old.has_offset))
    return fitted._replace(extras=estimator._learn_extras(fitted, rows, held_out, n_threads))


def _is_the_fit_again(record: Fit, data: Dataset, target: Target) -> bool:
    """Return whether a batch is the very rows of the fit, whose errors would calibrate nothing."""
    if len(data) < record.model.covers[0]:
        return False
    link = record.training_link or record.model.link
    rows = normalize_weights(Sliced.of(data))[0].map(
        Dataset.with_targets, target.loss.linked(link), link
    )
    return rows.fingerprint() == record.fingerprint


def _read_with_new_levels(
    estimator: Any, given: Given, fitted: Fitted, classes: Any
) -> tuple[Fitted, Dataset, Target]:
    """Return the state with the new levels that it admits, and the rows to train it on."""
    reader, model = copy.copy(estimator), fitted.fit.model
    reader.on_unseen = "ignore"
    schema = model.features.schema
    data, target, _ = read_rows(reader, given, fitted, classes, opened(schema))
    X, keep = estimator._with_groups(given).X, None if data.weights is None else data.weights > 0
    if not (new_levels := unseen_levels(X, data.table, keep)):
        return fitted, data.recoded(schema), target
    table = reader._read_as(X, with_levels(data.table.schema, new_levels))
    admitted, data, waiting = admit(replace(data, table=table), new_levels, fitted.waiting)
    features = features_with_levels(model.features, admitted)
    record = replace(fitted.fit, model=model.with_features(features))
    return fitted._replace(fit=record, waiting=waiting), data.recoded(features.schema), target
