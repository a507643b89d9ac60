"""Running an exported model in onnxruntime, on the rows that an estimator takes."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd


def session_of(proto, threads=1):
    onnx.checker.check_model(proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def as_input(column, onnx_type):
    if onnx_type == "tensor(string)":
        return column.to_numpy(object)[:, None]
    if onnx_type == "tensor(int64)":
        return column.to_numpy(np.int64, na_value=-(2**63))[:, None]
    if column.dtype.kind == "M":
        column = column - pd.Timestamp(0, tz=column.dt.tz).as_unit("s")
    if column.dtype.kind == "m":
        column = column / pd.Timedelta(seconds=1).as_unit("s")
    return column.to_numpy(np.float64, na_value=np.nan)[:, None]


def run_onnx(proto, X, threads=1, **more):
    session = session_of(proto, threads)
    if not isinstance(X, pd.DataFrame):
        return session.run(None, {"X": X, **more})
    inputs = [one for one in session.get_inputs() if one.name not in more]
    return session.run(None, {i.name: as_input(X[i.name], i.type) for i in inputs} | more)
