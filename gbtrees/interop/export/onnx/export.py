"""A whole model as one graph, ending in what the estimator's `predict` returns."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from gbtrees.interop.export.ensembles import FeatureValues, TableExpressions
from gbtrees.interop.export.onnx.graph import Graph, concatenate
from gbtrees.interop.export.onnx.inputs import input_names, read_columns
from gbtrees.interop.export.onnx.trees import add_trees, leaf_values, search_trees
from gbtrees.interop.export.outputs import express_offset, express_outputs, plain_labels
from gbtrees.model.model import Model
from gbtrees.model.offsets import offset_columns
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import Trees


def export(model: Model, has_offset: bool, name: str) -> Any:
    """Return the ``onnx.ModelProto``. Without classes, its one output is the prediction."""
    task = model.task
    sources = [] if has_offset else offset_columns(task)
    graph = Graph([*input_names(model.schema), *(source.name for source in sources)])
    ops = GraphExpressions(model.schema, read_columns(graph, model.schema))
    columns = [graph.input(x.name, np.float64, 1, f"The {x.role} of the row.") for x in sources]
    offset = express_offset(sources, columns)
    if has_offset:
        description = "Added before the link."
        offset = graph.input(graph.free_name("offset"), np.float64, task.n_targets, description)
    outputs: Any = express_outputs(ops, model, offset)
    if task.classes is None:
        graph.output("prediction", outputs.predictions, [task.n_predictions])
        return graph.finish(name, {})
    plain = plain_labels(task.classes)
    labels = np.array(plain, object if isinstance(plain[0], str) else None)
    if task.is_multilabel:
        graph.output("label", outputs.decisions, [task.n_logits])
    else:
        graph.output("label", graph.constant(labels).take(outputs.decisions.flat(), axis=0), [])
    graph.output("probabilities", outputs.predictions, [len(labels)])
    return graph.finish(name, {"classes": json.dumps(plain)})


class GraphExpressions(TableExpressions):
    """The `Expressions` of an ONNX graph."""

    def concatenate(self, parts: Sequence[Any]) -> Any:
        return concatenate(parts, axis=1)

    def by_bucket(self, features: Array, tables: Sequence[Array]) -> Any:
        n_buckets = self.feature_values.features.n_buckets
        by_feature = {f: x[: n_buckets[f], None] for f, x in zip(features, tables, strict=True)}
        values = leaf_values(self.feature_values, search_trees(by_feature), np.dtype(np.float64))
        return values.along("Squeeze", [2]).apply("Transpose")

    def sum_by_bucket(self, features: Array, tables: Sequence[Array]) -> Any:
        trees = search_trees(dict(zip(features, tables, strict=True)))
        return add_trees(self.feature_values, trees, np.zeros(tables[0].shape[1]))

    def add_trees(self, inputs: FeatureValues, trees: Trees, base: Array) -> Any:
        return add_trees(inputs, trees, base).astype(np.float64)
