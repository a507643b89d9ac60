"""In-memory data as Dask collections, cut at given rows."""

from itertools import pairwise

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from inside import assert_same_model, calibration_of, model_of
from numpy.testing import assert_array_equal
from sklearn.base import clone


def cut(data, *cuts):
    ends = [0, *cuts, data.shape[0]]
    if not isinstance(data, pd.DataFrame | pd.Series):
        chunks = tuple(np.diff(ends).tolist()), *data.shape[1:]
        return da.from_array(data, chunks, asarray=False)
    return from_partitions(*(data.iloc[start:stop] for start, stop in pairwise(ends)))


def from_partitions(*parts):
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed([*map(dask.delayed, parts)], parts[0].iloc[:0], verify_meta=False)


def assert_same_fit(actual, expected):
    assert_same_model(actual, expected)
    assert model_of(actual).record.fingerprint == model_of(expected).record.fingerprint
    assert_array_equal(model_of(actual).task.classes, model_of(expected).task.classes, strict=True)
    np.testing.assert_equal(calibration_of(actual), calibration_of(expected))


def fit_both(estimator, cluster, arguments, **lazy):
    """Fit in memory, and on `cluster` with `lazy` in place of some arguments; require one model."""
    expected = clone(estimator).fit(**arguments)
    actual = clone(estimator).set_params(cluster=cluster).fit(**arguments | lazy)
    assert_same_fit(actual, expected)
    return actual
