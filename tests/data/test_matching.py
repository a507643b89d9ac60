"""Columns and levels are found by what they are called, or else refused."""

import collections
import sqlite3
from contextlib import closing

import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from gbtrees.data.inputs.reading import learn_table, read_table
from gbtrees.data.schema import UNSEEN

FRAME = pd.DataFrame({"a": [1.0, 2], "b c": [3.0, 4], "d": [5.0, 6]})


def read(X, like):
    return read_table(X, learn_table(like).schema).block(slice(None)).T


def kinds(X, categorical):
    return [column.kind[0] for column in learn_table(X, categorical).schema.columns]


def test_named_tuples_with_renamed_fields_are_matched_only_in_order():
    assert_array_equal(read(list(FRAME.itertuples(index=False)), FRAME), FRAME)
    with pytest.raises(ValueError, match="b c"):
        read(list(FRAME.iloc[:, ::-1].itertuples(index=False)), FRAME)


def test_database_rows_are_matched_by_their_keys():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        rows = database.execute('select 5 as d, 1 as a, 3 as "b c"').fetchall()
    assert_array_equal(read(rows, FRAME), [[1, 3, 5]])


def test_windows_of_a_series_go_by_position():
    series = pd.Series([1.0, 2, 3, 4])
    windows = [series[:3], series[1:]]
    assert_array_equal(read(windows, windows), [[1, 2, 3], [2, 3, 4]])


@pytest.mark.parametrize("form", [lambda row: collections.defaultdict(float, row), pd.Series])
def test_a_row_that_lacks_a_column_is_refused_and_left_alone(form):
    row = form({"a": 1.0, "d": 5.0})
    with pytest.raises(ValueError, match="b c"):
        read(row, FRAME)
    assert len(row) == 2


def test_labels_match_as_numbers_or_as_text():
    years = FRAME.set_axis([2021, 2022, 2023], axis=1)
    texts = years.rename(columns=str)
    assert_array_equal(read(years.iloc[:, ::-1], texts), FRAME)
    assert_array_equal(read(texts.iloc[:, ::-1], years), FRAME)
    with pytest.raises(ValueError, match="b c"):
        read(FRAME.set_axis(pd.MultiIndex.from_product([["p"], [*"xyz"]]), axis=1), FRAME)


def test_an_integer_is_a_position_and_its_text_a_label():
    X = FRAME.set_axis([1, 2, 3], axis=1)
    assert kinds(X, ["1"]) == [*"cnn"]
    with pytest.warns(UserWarning, match="1 is a position"):
        assert kinds(X, [1]) == [*"ncn"]


def test_a_mask_goes_by_its_names_and_must_hold_booleans():
    assert kinds(FRAME, pd.Series({"d": True, "a": False, "b c": False})) == [*"nnc"]
    for mask in ([0, 0, 1], {"a": False, "d": True}):
        with pytest.raises(ValueError, match="categorical_features"):
            learn_table(FRAME, mask)


def test_numbers_given_for_text_levels_are_refused():
    zips, towns = pd.DataFrame({"k": ["0112", "4020"]}), pd.DataFrame({"k": ["oslo", "bern"]})
    for X, like in (
        (zips.astype(int), zips),
        ({"k": 112}, zips),
        (pd.DataFrame({"k": [0, 1]}), towns),
    ):
        with pytest.raises(ValueError, match="'k' held text in fit"):
            read(X, like)
    assert_array_equal(read(pd.DataFrame({"k": [4020, 7]}), zips), [[1], [UNSEEN]])
