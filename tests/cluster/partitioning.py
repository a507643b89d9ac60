"""In-memory data as Dask collections, cut at given rows."""

from itertools import pairwise

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from inside import assert_same_model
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


def assert_same_fit(found, expected):
    assert_same_model(found, expected)
    found, expected = found._fitted, expected._fitted
    assert found.fit.fingerprint == expected.fit.fingerprint
    assert_array_equal(found.classes, expected.classes, strict=True)
    assert found.extras.keys() == expected.extras.keys()
    for name, array in expected.extras.items():
        assert_array_equal(found.extras[name], array, err_msg=name)


def fit_both(estimator, cluster, arguments, **lazy):
    """Fit in memory, and on `cluster` with `lazy` in place of some arguments; require one model."""
    expected = clone(estimator).fit(**arguments)
    found = clone(estimator).set_params(cluster=cluster).fit(**arguments | lazy)
    assert_same_fit(found, expected)
    return found
