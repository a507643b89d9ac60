"""Targets, labels, weights and groups read the same from any container."""

import datetime as dt
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.exceptions import DataConversionWarning

from gbtrees.data.inputs.targets import (
    learn_labels,
    read_groups,
    read_labels,
    read_numbers,
    read_weights,
)
from gbtrees.data.stored import labels_from_dict, labels_to_dict

CONTAINERS = [
    list,
    tuple,
    np.array,
    pd.Series,
    pd.array,
    pd.Categorical,
    pl.Series,
    pa.array,
    lambda values: np.array(values, object),
    lambda values: pa.chunked_array([values[:1], values[1:]]),
]


@pytest.mark.parametrize("wrap", CONTAINERS)
def test_numbers_are_float64_from_any_container(wrap):
    assert_array_equal(read_numbers(wrap([2, 0, 1]), 3), [2.0, 0.0, 1.0], strict=True)
    with pytest.raises(ValueError, match=r"NaN.*row 1"):
        read_numbers(wrap([2, None, 1]), 3)


@pytest.mark.parametrize("wrap", CONTAINERS)
@pytest.mark.parametrize(
    ("low", "high", "kinds"),
    [(9, 10, "i"), (False, True, "b"), ("a", "b", "OU"), (2**60, 2**60 + 1, "i")],
)
def test_labels_and_groups_are_ranked_from_any_container(wrap, low, high, kinds):
    y = wrap([high, low, high])
    classes, codes = learn_labels(y, 3)
    assert classes.tolist() == [low, high] and classes.dtype.kind in kinds
    assert_array_equal(codes, np.array([1, 0, 1], np.int32), strict=True)
    assert_array_equal(read_labels(y, classes, 3, "y_val"), codes, strict=True)
    assert_array_equal(read_groups(y, 3), codes.astype(np.int64), strict=True)
    with pytest.raises(ValueError, match=r"missing.*row 1"):
        learn_labels(wrap([high, None, low]), 3)


def test_labels_span_chunks():
    y = np.arange(150_000)[::-1] // 500 * 2.0
    classes, codes = learn_labels(y, len(y))
    assert_array_equal(classes, np.arange(300) * 2.0)
    assert_array_equal(classes[codes], y)


def test_unused_categories_are_not_classes():
    classes, codes = learn_labels(pd.Categorical.from_codes([0, 2], ["z", "unused", "a"]), 2)
    assert (classes.tolist(), codes.tolist()) == (["a", "z"], [1, 0])


def test_validation_labels_are_matched_by_value():
    assert_array_equal(read_labels([7.0, 3.0], np.array([3, 7]), 2, "y_val"), [1, 0])
    with pytest.raises(ValueError, match="y_val holds the label 5 in row 1"):
        read_labels([7, 5], np.array([3, 7]), 2, "y_val")


@pytest.mark.parametrize(
    "y", [[[1], [2]], pd.DataFrame({"y": [1, 2]}), pl.DataFrame({"y": [1, 2]})]
)
def test_a_column_vector_is_accepted_with_a_warning(y):
    with pytest.warns(DataConversionWarning, match="A column-vector y was passed"):
        assert_array_equal(read_numbers(y, 2), [1, 2])


@pytest.mark.parametrize(
    ("read", "data", "message"),
    [
        (read_numbers, None, "requires y to be passed, but the target y is None"),
        (read_numbers, [1.0], "inconsistent"),
        (read_numbers, np.ones((2, 2)), "1d array"),
        (read_numbers, [1, np.inf], "infinity in row 1"),
        (read_numbers, [1, "2"], "'2' in row 1"),
        (read_numbers, np.array([1j, 2]), "Complex data not supported"),
        (learn_labels, [1.0, 0.5], "Unknown label type: continuous"),
        (learn_labels, [1, np.inf], "finite"),
        (learn_labels, [1.0, np.nan], "NaN"),
        (learn_labels, [1, "a"], "Unknown label type: y mixes int and str"),
        (learn_labels, [1, {}], "Unknown label type"),
        (read_weights, [1, -1], r"Negative.*sample_weight.*row 1"),
        (read_weights, [0, 0], r"weight.*zero"),
        (read_weights, [1, np.nan], "sample_weight contains NaN"),
        (read_groups, ["a", None], "groups contains NaN"),
    ],
)
def test_bad_values_are_refused_with_the_cause(read, data, message):
    with pytest.raises(ValueError, match=message):
        read(data, 2)


@pytest.mark.parametrize(
    "y",
    [
        *(np.array([0, 1], dtype) for dtype in ("?", "i1", ">i4", "f2", "f8", "M8[ns]", "m8[D]")),
        np.array([0, 2**64 - 1], np.uint64),
        np.array(["a", "größe"]),
        np.array([b"a", b"\xff"]),
        ["a", "b"],
        [b"a", b"\xff"],
        [1, 2**70],
        [Decimal(1), Decimal(2)],
        [dt.date(2020, 1, 1), dt.date(2021, 1, 1)],
        [dt.timedelta(1), dt.timedelta(2)],
        [pd.Timestamp(1, tz="UTC"), pd.Timestamp(2, tz="UTC")],
        pd.cut([1, 2], [0, 1.5, 3]),
    ],
)
def test_classes_round_trip_through_json(y):
    classes = learn_labels(y, 2)[0]
    assert list(classes) == list(y)
    restored = labels_from_dict(json.loads(json.dumps(labels_to_dict(classes), allow_nan=False)))
    assert_array_equal(restored, classes, strict=True)
    assert_array_equal(read_labels(y, restored, 2, "y_val"), [0, 1])


@pytest.mark.parametrize(
    ("dtype", "values"),
    [("U999999999", ["a"]), ("i1", [300]), ("i8", [[1]]), ("O", [["eval", "1"]]), (None, [])],
)
def test_damaged_classes_are_refused(dtype, values):
    with pytest.raises(ValueError, match="Invalid class labels"):
        labels_from_dict({"dtype": dtype, "values": values})
