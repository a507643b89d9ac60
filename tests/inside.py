"""The one place where tests look inside a fitted estimator."""

import io
import json
import pickle
from itertools import pairwise

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from gbtrees.estimators.base import adopt, file_of, model_of
from gbtrees.estimators.parameters import config_of
from gbtrees.model.file import container
from gbtrees.ops.trees.ensemble import LEFT, RIGHT

__all__ = ["adopt", "config_of", "file_of", "model_of"]


def uncompressed(data):
    """All that a model file holds."""
    header, arrays = container.unpack(io.BytesIO(data))
    return json.dumps(header).encode() + b"".join(array.tobytes() for array in arrays.values())


def pickled(estimator):
    """All that an estimator's pickle holds."""
    state = estimator.__getstate__()
    return uncompressed(state.pop("_fitted_state")) + pickle.dumps(state)


def table_of(estimator, X):
    return config_of(estimator).reader.read(X, model_of(estimator).schema)


def blocks_of(features, kind):
    return [block for block, _ in features.of_kind(kind)]


def formulas_of(estimator):
    """The name of each feature."""
    features = model_of(estimator).features
    located = map(features.locate, range(len(features)))
    return [block.describe(features.schema, place) for block, place in located]


def calibration_of(estimator):
    calibration = model_of(estimator).calibration
    return {} if calibration is None else calibration.to_arrays()


def tree_slices(estimator):
    return [slice(*ends) for ends in pairwise(model_of(estimator).trees.starts)]


def nodes_by_tree(estimator):
    return [model_of(estimator).trees.nodes[part] for part in tree_slices(estimator)]


def depths_of(nodes):
    depths = np.zeros(len(nodes), int)
    for node in np.flatnonzero(nodes[:, LEFT] >= 0):
        depths[nodes[node, [LEFT, RIGHT]]] = depths[node] + 1
    return depths


def leaf_counts(estimator):
    return [int((nodes[:, LEFT] < 0).sum()) for nodes in nodes_by_tree(estimator)]


def assert_same_model(found, expected, history_tolerance=0):
    """Features, trees, leaf table and history are all the same, bit for bit."""
    header, arrays = model_of(found).to_data()
    expected_header, expected_arrays = model_of(expected).to_data()
    assert header == expected_header
    assert arrays.keys() == expected_arrays.keys()
    for name, array in arrays.items():
        assert_array_equal(array, expected_arrays[name], err_msg=name, strict=True)
    assert found.history_.keys() == expected.history_.keys()
    for name, losses in found.history_.items():
        assert_allclose(losses, expected.history_[name], rtol=history_tolerance, err_msg=name)
