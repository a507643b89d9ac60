"""A whole model as one graph, ending in what the estimator's `predict` returns."""

import json
from typing import Any

import numpy as np

from gbtrees.data.cells import level_text
from gbtrees.data.schema import Schema
from gbtrees.interop.onnx.features import compute_inputs
from gbtrees.interop.onnx.graph import Graph, Tensor, concatenate
from gbtrees.interop.onnx.inputs import input_names, read_columns
from gbtrees.interop.onnx.trees import add_trees
from gbtrees.model.forecast import Forecast, Trend
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import FEATURE
from gbtrees.tasks.outputs import (
    Exp,
    Expm1,
    Identity,
    Output,
    Share,
    Sigmoid,
    Softmax,
    SortedQuantiles,
)


def export(model: Model, has_offset: bool, name: str) -> Any:
    """Return the ``onnx.ModelProto``. Without classes, its one output is the prediction."""
    output, classes = model.task.output, model.task.classes
    graph, width = Graph(input_names(model.features.schema)), len(model.link.base)
    raw = _raw(graph, model)
    if has_offset:
        size = model.task.n_targets
        raw += graph.input(graph.free_name("offset"), np.float64, size, "Added before the link.")
    if classes is None:
        graph.output("prediction", _predictions(raw, output, width), [width])
        return graph.finish(name, {})
    labels = _as_tensor_values(classes)
    if not isinstance(output, Sigmoid | Softmax):
        raise ValueError(f"ONNX has no formula for the output {output.name!r}.")
    if model.task.is_multilabel:
        graph.output("label", (raw > 0).astype(np.int64), [width])
        graph.output("probabilities", _sigmoid(raw), [width])
    else:
        logits = raw if width > 1 else concatenate([raw * 0, raw], axis=1)
        likeliest = logits.apply("ArgMax", dtype=np.int64, axis=1, keepdims=0)
        graph.output("label", graph.constant(labels).take(likeliest, axis=0), [])
        graph.output("probabilities", logits.apply("Softmax", axis=1), [len(labels)])
    return graph.finish(name, {"classes": json.dumps(labels.tolist())})


def _raw(graph: Graph, model: Model) -> Tensor:
    features, link = model.features, model.link
    tested = np.unique(model.trees.nodes[:, FEATURE].clip(0))  # never none at all
    columns = read_columns(graph, features.schema)
    logits = add_trees(compute_inputs(columns, features, tested), model.trees, link.base)
    logits = logits.astype(np.float64)
    if model.forecast is not None and model.forecast.trend is not None:
        logits += _trend(columns, model.forecast, model.forecast.trend, features.schema)
    # onnxruntime drops an Add of what rounds to a float32 0, and a Mul by what rounds to 1.
    is_near_one = np.abs(np.subtract(link.scale, 1)).max() < 0.1
    scaled = logits * (2 * link.scale) / 2 if is_near_one else logits * link.scale
    return scaled.apply("Sum", link.shift)


def _trend(columns: Tensor, forecast: Forecast, trend: Trend, schema: Schema) -> Tensor:
    """As `Forecast.trend_logits`."""
    horizons = columns.take([forecast.column], axis=1) - forecast.end
    places = columns.take(forecast.column, axis=1).equals(np.nan).astype(np.int64)  # zeros
    for j, values in zip(trend.columns, trend.values(schema), strict=True):
        digits = columns.take(j, axis=1).look_up(values, np.arange(len(values)), len(values))
        places = places * (len(values) + 1) + digits
    if trend.columns:
        places = places.look_up(trend.keys, np.arange(len(trend.keys)), len(trend.keys))
    levels, slopes = (
        columns.like(one).take(places, axis=0) for one in (trend.levels, trend.slopes)
    )
    durations = horizons.like(trend.reach) / (horizons.like(trend.reach) / horizons + 1)
    return (levels + slopes * durations).put((horizons > 0).apply("Not"), 0)


def _predictions(raw: Tensor, output: Output, width: int) -> Tensor:
    if isinstance(output, SortedQuantiles):
        inputs = [raw, raw.graph.constant([width], np.int64)]
        return raw.graph.apply("TopK", inputs, raw.dtype, {"largest": 0}, n_outputs=2)
    if isinstance(output, Share):
        return _sigmoid(raw)
    if isinstance(output, Expm1):
        return raw.apply("Max", 0).apply("Exp") - 1
    if isinstance(output, Exp):
        return raw.apply("Exp")
    if isinstance(output, Identity):
        return raw
    raise ValueError(f"ONNX has no formula for the output {output.name!r}.")


def _sigmoid(raw: Tensor) -> Tensor:
    """Not the operator, which runtimes approximate: small probabilities would lose their digits."""
    return (raw.apply("Neg").apply("Exp") + 1).apply("Reciprocal")


def _as_tensor_values(classes: Array) -> Array:
    """Labels as bool, int64 or float64 if they are such, and otherwise as their text."""
    values = classes if classes.dtype.kind in "Mm" else np.array(classes.tolist())
    if values.dtype.kind == "b":
        return values
    if values.dtype.kind in "if" and values.tolist() == classes.tolist():
        return values.astype(f"{values.dtype.kind}8")
    return np.array([level_text(label) for label in classes], object)
