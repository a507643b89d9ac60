"""The arguments of `fit` as slices on a cluster's workers: sent from memory, or read there."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter, getitem
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import _safe_indexing

from gbtrees.backends.cluster.backend import Session, open_cluster
from gbtrees.backends.cluster.joining import count_rows
from gbtrees.backends.cluster.loading import Runs, load, run_starts, share_out
from gbtrees.data.interpretation import interpreted
from gbtrees.data.merging import ROW_IN_ERROR, end_to_end, merge_groups, merge_schemas, survey
from gbtrees.data.schema import Schema
from gbtrees.data.slices import Slices
from gbtrees.data.targets import has_columns, learn_labels, read_weights
from gbtrees.estimators.arguments import Given, Reading, constraints_of, dataset_of, has_validation
from gbtrees.estimators.lazy import bare_copy
from gbtrees.estimators.state import Fitted
from gbtrees.estimators.targets import Labels, Target, check_labels_repeat
from gbtrees.losses.base import Loss
from gbtrees.ops.buckets import Array
from gbtrees.training.dataset import Dataset
from gbtrees.training.preparation import awaiting_texts
from gbtrees.training.sliced import Sliced

if TYPE_CHECKING:
    from gbtrees.estimators.base import GBTrees

__all__ = ["open_cluster", "reader_on_workers", "sender"]

_ARGUMENTS = Given._fields[:-1]

# Two `catch_warnings` that overlap leave the process swallowing all warnings for good.
_CATCHING = threading.Lock()


def sender(reading: Reading) -> Callable[[Session], Reading]:
    """How to share out rows that were read in this process."""
    _check_loss(reading.target.loss)
    return partial(_send, reading)


def reader_on_workers(estimator: "GBTrees", *arguments: Any) -> Callable[[Session], Reading]:
    """How to read arguments among which are Dask collections, as they would be read in memory."""
    if not (isinstance(estimator.scoring, str) and estimator.scoring == "loss"):
        raise ValueError(
            f"scoring={estimator.scoring!r} needs all the held-out rows in one process, so it "
            'cannot be used with Dask collections. Leave it at "loss".'
        )
    return partial(_read_on_workers, estimator, *arguments)


def _check_loss(loss: Loss) -> None:
    if not (loss.is_pointwise or loss.is_groupwise):
        name = "A function as loss" if loss.is_path_dependent else f"loss={loss.name!r}"
        raise ValueError(
            f"{name} needs all the rows in one process, so it cannot train on a cluster. Choose "
            "another loss, or pass data in memory and leave cluster unset."
        )


def _send(reading: Reading, session: Session) -> Reading:
    def send(sliced: Sliced, suffix: str) -> Sliced:
        data, keeps_groups = sliced.gather(), reading.target.loss.is_groupwise
        workers, spans = share_out(
            session, len(data), run_starts(data.groups) if keeps_groups else None
        )
        parts = spans.map(lambda span: data.take(np.arange(span.start, span.stop)))
        sliced = Sliced(workers.map(lambda _, part: part, parts), sliced.schema)
        if keeps_groups:
            _require_whole_groups(sliced, suffix)
        return sliced

    validation = None if reading.validation is None else send(reading.validation, "_val")
    return reading._replace(data=send(reading.data, ""), validation=validation)


def _read_on_workers(
    estimator: "GBTrees",
    given: Given,
    held: Given,
    previous: Fitted | None,
    classes: Any,
    session: Session,
) -> Reading:
    is_validated = has_validation(held, given.offset is not None)
    if previous is not None:
        estimator._require_offset(given.offset)
    rows = _Spread(session, estimator, given)
    schema = (
        rows.learn_schema()
        if previous is None
        else awaiting_texts(previous.fit.model.features.schema)
    )
    schema = schema if estimator._keeps_zones else schema.without_zones()
    target, example = rows.learn_target(estimator, previous, classes)
    _check_loss(target.loss)
    constraints = constraints_of(estimator, schema, target, target.loss.n_logits(example), previous)
    data = rows.read(schema, target, "ignore" if previous is None else estimator.on_unseen)
    if previous is None:  # a slice may have listed the texts of its rows of weight 0
        data = data.recoded(schema)
    target = target.settled(data.y)
    if isinstance(target, Labels):
        choice = estimator.get_params(deep=False)["class_weight"]
        kept = previous and previous.settings.get("class_weight")
        target = target.with_class_weights(choice, data.y, data.weights, kept)
    validation = None
    if is_validated:
        validation = _Spread(session, estimator, held).read(schema, target, estimator.on_unseen)
        if (shape := validation.y.collect(np.shape)[0][1:]) != example.shape[1:]:
            raise ValueError(f"A row of y_val has shape {shape}, but one of y {example.shape[1:]}.")
        validation = _with_class_weights(validation, target)
    return Reading(_with_class_weights(data, target), validation, target, constraints)


class _Spread:
    """The user's own objects, a slice on each worker."""

    def __init__(self, session: Session, estimator: "GBTrees", given: Given) -> None:
        self._reader, self._suffix = bare_copy(estimator), given.suffix
        named = {name + given.suffix: getattr(given, name) for name in _ARGUMENTS}
        loaded, self._spans = load(session, named, _queries(self._reader, given))
        givens = loaded.map(_given_of, given.suffix)
        self._givens = self._map(givens, self._reader._with_groups)
        self._weights = self._map(self._givens, _weights_of)
        if given.sample_weight is not None and not any(self._weights.collect(np.any)):
            read_weights(0.0, 1, f"sample_weight{given.suffix}")  # which raises

    def learn_schema(self) -> Schema:
        X = self._givens.map(attrgetter("X"))
        keep = self._weights.map(lambda weights: None if weights is None else weights > 0)
        asked = self._reader.categorical_features, self._reader.text_features
        schema = merge_schemas(self._map(X, survey, *asked, keep).collect(tuple), X, keep)
        return interpreted(schema, self._reader.text_features, sum(self._spans.collect(len)))

    def learn_target(
        self, estimator: "GBTrees", previous: Fitted | None, classes: Any
    ) -> tuple[Target, Array]:
        """The target and an example, from the first row of `y` and the labels of all its rows."""
        y = self._givens.collect(_first_target)[0]
        if is_classifier(estimator) and previous is None and classes is None and not has_columns(y):
            labels = self._map(self._givens, lambda own: learn_labels(own.y, count_rows(own.X))[0])
            found = end_to_end(labels.collect(np.asarray))
            classes = learn_labels(found, len(found))[0]
            check_labels_repeat(classes, sum(self._spans.collect(len)))
        return estimator._read_target(y, 1, None, previous, classes)

    def read(self, schema: Schema, target: Target, on_unseen: str) -> Sliced:
        """The rows, still without class weights."""
        reader = bare_copy(self._reader, on_unseen=on_unseen)
        target = replace(target, class_weights=None) if isinstance(target, Labels) else target
        parts = self._map(
            self._givens, _dataset, reader, schema, target, self._weights, self._spans
        )
        data = Sliced(parts, schema)
        if data.has_groups:
            groups = self._givens.map(attrgetter("groups"))
            ranks = merge_groups(groups, parts.map(attrgetter("groups")))
            data = data.map(lambda part, own: replace(part, groups=own[part.groups]), ranks)
        if target.loss.is_groupwise:
            _require_whole_groups(data, self._suffix)
        return data

    def _map(self, slices: Slices[Any], function: Callable[..., Any], *args: Any) -> Slices[Any]:
        """`Slices.map`, with warnings given here, and rows counted from the first of all."""
        outcomes = slices.map(_reporting, self._spans, function, *args)
        found = (warning for own in outcomes.collect(getitem, 1) for warning in own)
        for category, message in dict.fromkeys(found):
            warnings.warn(message, category, stacklevel=2)
        return outcomes.map(getitem, 0)


def _reporting(item: Any, span: range, function: Callable[..., Any], *args: Any) -> Any:
    def recounted(message: Any) -> str:
        return ROW_IN_ERROR.sub(lambda row: f" in row {span.start + int(row[1])}", str(message))

    with _CATCHING, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            result = function(item, *args)
        except (TypeError, ValueError) as error:
            error.args = (recounted(error),)
            raise
    return result, [(warning.category, recounted(warning.message)) for warning in caught]


def _queries(reader: Any, given: Given) -> Runs | None:
    """Where to find a ranker's queries."""
    if not hasattr(reader, "group_column"):
        return None
    if given.groups is not None or reader.group_column is None:
        return Runs(f"groups{given.suffix}", np.asarray)
    return Runs(f"X{given.suffix}", partial(_group_column, reader))


def _group_column(reader: "GBTrees", X: Any) -> Any:
    return reader._with_groups(Given(X, None)).groups


def _given_of(loaded: dict[str, Any], suffix: str) -> Given:
    return Given._make([*(loaded[name + suffix] for name in _ARGUMENTS), suffix])


def _first_target(given: Given) -> Any:
    return None if given.y is None else _safe_indexing(given.y, [0])


def _weights_of(given: Given) -> Array | None:
    name = f"sample_weight{given.suffix}"
    return read_weights(given.sample_weight, count_rows(given.X), name, is_whole=False)


def _dataset(
    given: Given,
    reader: "GBTrees",
    schema: Schema,
    target: Target,
    weights: Array | None,
    span: range,
) -> Dataset:
    try:
        table = reader._read_as(given.X, schema).starting_at(span.start)
    except ValueError as error:
        raise ValueError(f"In X{given.suffix}: {error}") from error
    y = target.read(given.y, table.n_rows, f"y{given.suffix}")
    return dataset_of(given, table, target, y, weights)


def _with_class_weights(data: Sliced, target: Target) -> Sliced:
    if not isinstance(target, Labels) or target.class_weights is None:
        return data
    data = data.map(lambda part: replace(part, weights=target.weighted(part.y, part.weights)))
    target.require_weight(any(data.parts.collect(lambda part: np.any(part.weights))))
    return data


def _require_whole_groups(data: Sliced, suffix: str) -> None:
    groups = data.parts.join(lambda part: np.unique(part.groups))
    if len(np.unique(groups)) < len(groups):
        raise ValueError(
            f"On a cluster, the rows of a query must be adjacent. Sort X{suffix} by its queries."
        )
