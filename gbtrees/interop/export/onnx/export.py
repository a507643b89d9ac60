"""A whole model as one graph, ending in what the estimator's `predict` returns."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from gbtrees.data.cells import level_text
from gbtrees.features.block import BucketBlock, ColumnBlock
from gbtrees.features.feature_set import FeatureSet
from gbtrees.interop.export.onnx.graph import Graph, Tensor, concatenate
from gbtrees.interop.export.onnx.inputs import input_names, read_columns
from gbtrees.interop.export.onnx.trees import Inputs, add_trees, leaf_values, search_trees
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import FEATURE


def export(model: Model, has_offset: bool, name: str) -> Any:
    """Return the ``onnx.ModelProto``. Without classes, its one output is the prediction."""
    task = model.task
    graph = Graph(input_names(model.schema))
    ops = _GraphExpressions(read_columns(graph, model.schema), model.features)
    raw = _express_raw(ops, model)
    if has_offset:
        description = "Added before the link."
        raw += graph.input(graph.free_name("offset"), np.float64, task.n_targets, description)
    predictions: Any = task.output.express(ops, raw, task.n_logits)
    if task.classes is None:
        graph.output("prediction", predictions, [task.n_logits])
        return graph.finish(name, {})
    labels = _as_tensor_values(task.classes)
    if task.is_multilabel:
        graph.output("label", (raw > 0).astype(np.int64), [task.n_logits])
    else:
        logits = raw if task.n_logits > 1 else concatenate([raw * 0, raw], axis=1)
        likeliest = logits.apply("ArgMax", dtype=np.int64, axis=1, keepdims=0)
        graph.output("label", graph.constant(labels).take(likeliest, axis=0), [])
    graph.output("probabilities", predictions, [len(labels)])
    return graph.finish(name, {"classes": json.dumps(labels.tolist())})


class _GraphExpressions:
    """The `Expressions` of an ONNX graph, on the floats of a table, ``[N, width]``."""

    def __init__(self, table: Tensor, features: FeatureSet) -> None:
        self.schema = features.schema
        self._table = table
        self._features = features
        self._inputs: Any = None  # the features that have been expressed

    def columns(self, positions: Any) -> Any:
        return self._table.select(positions)

    def concatenate(self, parts: Sequence[Any]) -> Any:
        return concatenate(parts, axis=1)

    def by_bucket(self, features: Array, tables: Sequence[Array]) -> Any:
        n_buckets = self._features.n_buckets
        by_feature = {f: x[: n_buckets[f], None] for f, x in zip(features, tables, strict=True)}
        values = leaf_values(self._inputs, search_trees(by_feature), np.dtype(np.float64))
        return values.along("Squeeze", [2]).apply("Transpose")

    def sum_by_bucket(self, features: Array, tables: Sequence[Array]) -> Any:
        trees = search_trees(dict(zip(features, tables, strict=True)))
        return add_trees(self._inputs, trees, np.zeros(tables[0].shape[1]))

    def express_features(self, tested: Array) -> Inputs:
        """Return the `tested` features and those that they read, from the imputed columns."""
        features = self._features
        width = len(self.schema.columns) + sum(text.width for text in self.schema.texts.values())
        imputed: Any = features.imputation.express(self._table, width)
        ops = _GraphExpressions(imputed, features)
        wanted = features.with_their_inputs(tested)
        places = np.zeros(len(features), np.int64)
        parts: list[Any] = []
        n_expressed = 0
        for family in (ColumnBlock, BucketBlock):
            for block, ids in features.of_kind(family):
                if len(chosen := np.flatnonzero(np.isin(ids, wanted))):
                    parts.append(block.express(ops, chosen))
                    places[ids[chosen]] = n_expressed + np.arange(len(chosen))
                    n_expressed += len(chosen)
            parts = [concatenate(parts, axis=1)]
            ops._inputs = Inputs(parts[0], places.copy(), features)
        return ops._inputs


def _express_raw(ops: _GraphExpressions, model: Model) -> Tensor:
    link = model.link
    tested = np.unique(model.trees.nodes[:, FEATURE].clip(0))  # never none at all
    logits = add_trees(ops.express_features(tested), model.trees, link.base).astype(np.float64)
    for term in model.terms:
        logits += term.express(ops)
    # onnxruntime drops an Add of what rounds to a float32 0, and a Mul by what rounds to 1.
    is_near_one = np.abs(np.subtract(link.scale, 1)).max() < 0.1
    scaled = logits * (2 * link.scale) / 2 if is_near_one else logits * link.scale
    return scaled.apply("Sum", link.shift)


def _as_tensor_values(classes: Array) -> Array:
    """Return labels as bool, int64 or float64 if they are such, and otherwise as their text."""
    values = classes if classes.dtype.kind in "Mm" else np.array(classes.tolist())
    if values.dtype.kind == "b":
        return values
    if values.dtype.kind in "if" and values.tolist() == classes.tolist():
        return values.astype(f"{values.dtype.kind}8")
    return np.array([level_text(label) for label in classes], object)
