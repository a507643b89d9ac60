"""How closely onnxruntime reproduces a model, and what its ONNX form costs."""

import pickle
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd

from datasets import Table


def measure_agreement(model: Any, test: Table, threads: int) -> dict[str, Any]:
    """The largest difference is in deviations of the target, or for classes in probability."""
    data, options = model.to_onnx().SerializeToString(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(data, options)
    inputs = {one.name: _input(test.X[one.name], one.type) for one in session.get_inputs()}
    is_regression = test.task == "regression"
    predict = model.predict if is_regression else model.predict_proba
    predict(test.X)  # prepares the model, as making the session did
    expected, own_seconds = _timed(lambda: predict(test.X))
    outputs, seconds = _timed(lambda: session.run(None, inputs))
    difference = np.abs(outputs[-1].reshape(expected.shape) - expected).max()
    return {
        "largest difference": difference / (test.y.std() if is_regression else 1),
        "other labels": None if is_regression else str((outputs[0] != model.predict(test.X)).sum()),
        "MB": len(data) / 1e6,
        "size / model file": len(data) / len(pickle.dumps(model)),
        "µs per row": seconds / len(test) * 1e6,
        "time / predict": seconds / own_seconds,
    }


def _input(column: pd.Series, onnx_type: str) -> np.ndarray:
    """A column as docs/export.md feeds it, with no help from gbtrees."""
    if onnx_type == "tensor(string)":
        return column.to_numpy(object)[:, None]
    if column.dtype.kind == "M":
        column = (column - pd.Timestamp(0, tz=column.dt.tz)).dt.total_seconds()
    return column.to_numpy(np.float64, na_value=np.nan)[:, None]


def _timed(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start
