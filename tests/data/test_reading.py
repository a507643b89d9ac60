"""A value means the same in every container, and what cannot be read is refused by name."""

import datetime as dt
import enum
import subprocess
import sys
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from gbtrees.data.inputs.reading import learn_table, read_table
from gbtrees.data.schema import MISSING, UNSEEN, Column, Schema

NAN = np.nan
NOON = dt.datetime(2022, 3, 1, 12)
LATER = NOON + dt.timedelta(days=1, milliseconds=100)
BIG = 2**60


def values(table):
    return table.block(slice(None))


def pandas(data, dtype=None):
    return pd.DataFrame({"a": pd.Series(data, dtype=dtype)})


def in_pandas(data, *dtypes):
    return [pandas(data, dtype) for dtype in dtypes]


def in_polars(data, *dtypes):
    return [pl.DataFrame({"a": pl.Series(data).cast(dtype)}) for dtype in dtypes]


def in_arrow(data, *types):
    arrays = [pa.array(data).cast(type_) for type_ in types]
    chunked = [pa.table({"a": pa.chunked_array([a[:1], a[1:]])}) for a in arrays]
    return chunked + [pandas(pd.arrays.ArrowExtensionArray(a)) for a in arrays]


def everywhere(data):
    return [
        pandas(data, object),
        pl.DataFrame({"a": data}),
        *in_arrow(data, pa.array(data).type),
        pa.RecordBatch.from_pydict({"a": data}),
        [{"a": value} for value in data],
        [[value] for value in data],
        np.array(data, object)[:, None],
    ]


def masked(data, dtype):
    return np.ma.array(np.array(data, dtype), mask=[0, 1, 0])[:, None]


TEXT, INTS, FLAGS = ["nan", None, "None"], [3, None, -1], [True, None, False]
LARGE, MOMENTS = [BIG + 1, None, BIG - 2], [LATER, None, NOON]
SPANS = [dt.timedelta(seconds=90.5), None, dt.timedelta(days=-1)]
MIDNIGHT = 1646092800  # before NOON
CASES = {
    "integers": (
        ("number", 0, ()),
        [3, NAN, -1],
        [
            *everywhere(INTS),
            *everywhere([Decimal(3), None, Decimal(-1)]),
            *everywhere([3.0, None, -1.0]),
            *in_pandas(INTS, "Int8", "Float32", "float32", "Sparse[float]"),
            *in_polars(INTS, pl.Int8, pl.Float32, getattr(pl, "Int128", pl.Int64)),
            masked([3, 9, -1], ">i2"),
            masked([3, "x", -1], object),
            np.array([[3], [NAN], [-1]], ">f2"),
            np.array([(3,), (NAN,), (-1,)], [("a", "f4")]),
            sparse.coo_array([[3], [NAN], [-1]]),
            [[np.int8(3)], [pd.NA], [-1.0]],
        ],
    ),
    "booleans": (("number", 0, ()), [1, NAN, 0], [*everywhere(FLAGS), pandas(FLAGS, "boolean")]),
    "large": (
        ("number", BIG, ()),
        [1, NAN, -2],
        [
            *everywhere(LARGE),
            *in_pandas(LARGE, "Int64", "UInt64"),
            masked([BIG + 1, 0, BIG - 2], ">u8"),
        ],
    ),
    "text": (
        ("category", 0, ("None", "nan")),
        [1, MISSING, 0],
        [
            *everywhere(TEXT),
            *everywhere([b"nan", None, b"None"]),
            *in_pandas(TEXT, "string[python]", "string[pyarrow]", "category"),
            pandas(pd.Categorical(TEXT, ["unused", "nan", "None"])),
            *in_polars(TEXT, pl.Categorical, pl.Enum(["z", "nan", "None"])),
            *in_arrow(TEXT, pa.large_string(), getattr(pa, "string_view", pa.string)()),
            *in_arrow(TEXT, pa.dictionary(pa.uint8(), pa.string())),
            pa.table({"a": pa.array(TEXT).dictionary_encode(null_encoding="encode")}),
            masked(["nan", "x", "None"], "U"),
        ],
    ),
    "coded numbers": (
        ("category", 0, ("-1", "3")),
        [1, MISSING, 0],
        [
            pandas(pd.Categorical(INTS)),
            pandas(pd.Categorical([3.0, NAN, -1.0], [3.0, 0.5, -1.0])),
            pa.table({"a": pa.array(INTS).dictionary_encode()}),
            pandas(pd.arrays.ArrowExtensionArray(pa.array(INTS).dictionary_encode())),
        ],
    ),
    "datetimes": (
        ("datetime", MIDNIGHT, ()),
        [129600.1, NAN, 43200],
        [
            *everywhere(MOMENTS),
            *in_pandas(MOMENTS, "M8[ms]", "M8[ns]"),
            pandas(pd.DatetimeIndex(MOMENTS, tz="UTC").tz_convert("Asia/Tokyo")),
            pandas(pd.DatetimeIndex(MOMENTS, tz="UTC").tz_convert("Asia/Tokyo"), object),
            *in_polars(MOMENTS, pl.Datetime("ns"), pl.Datetime("ms", "Asia/Tokyo")),
            *in_arrow(MOMENTS, pa.timestamp("ns"), pa.timestamp("ms", "Asia/Tokyo")),
            *(np.array(MOMENTS, dtype)[:, None] for dtype in (">M8[us]", "M8[10ms]")),
            list(np.array(MOMENTS, "M8[ns]")[:, None]),
        ],
    ),
    "dates": (
        ("datetime", MIDNIGHT - 2 * 86400, ()),
        [3 * 86400, NAN, 2 * 86400],
        [
            *everywhere([LATER.date(), None, NOON.date()]),
            np.array(MOMENTS, "M8[D]")[:, None],
            pandas(pd.PeriodIndex(MOMENTS, freq="D")),
        ],
    ),
    "durations": (
        ("duration", 0, ()),
        [90.5, NAN, -86400],
        [*everywhere(SPANS), *in_pandas(SPANS, "m8[ms]", "m8[ns]")],
    ),
}


@pytest.mark.parametrize(
    ("column", "expected", "X"),
    [
        pytest.param(column, expected, X, id=f"{name}-{i}")
        for name, (column, expected, forms) in CASES.items()
        for i, X in enumerate(forms)
    ],
)
def test_a_value_means_the_same_in_every_container(column, expected, X):
    table = learn_table(X)
    if table.schema.columns[0].zone:  # local clocks have tests of their own
        table = read_table(X, Schema((replace(table.schema.columns[0], zone=""),), True))
    (learned,) = table.schema.columns
    assert (learned.kind, learned.origin, learned.levels) == column
    assert_array_equal(values(table), [expected])
    assert_array_equal(values(read_table(X, Schema((Column("a", *column),), True))), [expected])


@pytest.mark.parametrize("kind", ["number", "category", "datetime", "duration"])
def test_an_all_missing_column_of_any_dtype_fits_any_kind(kind):
    schema = Schema((Column("a", kind),), True)
    dtypes = (float, "Int64", "string", "category", "M8[ns]", "m8[s]")
    forms = [*everywhere([None]), *in_pandas([None], *dtypes), {"a": pd.NaT}, np.array([[NAN]])]
    for X in forms + in_polars([None], pl.String, pl.Int8, pl.Date, pl.Categorical):
        assert_array_equal(
            values(read_table(X, schema)), [[MISSING if kind == "category" else NAN]]
        )


def test_level_texts_never_change():
    colour = enum.Enum("Colour", {"RED": "red"})
    texts = {
        "3": np.float32(3),
        "1": True,
        "0": -0.0,
        "0.1": Decimal("0.10"),
        "inf": np.inf,
        "1152921504606846977": BIG + 1,
        "é": "é".encode(),
        "red": colour.RED,
        "(0, 2.5]": pd.Interval(0.0, 2.5),
        "2022-03-01": NOON.date(),
        "2022-03-02T12:00:00.1": LATER,
        "-PT0.5S": dt.timedelta(seconds=-0.5),
    }
    table = learn_table([[value] for value in texts.values()], [0])
    levels = table.schema.columns[0].levels
    assert levels == tuple(sorted(texts))
    assert [levels[int(code)] for code in table.column(0)] == list(texts)


@pytest.mark.parametrize("features", [["b"], [1], np.array([False, True]), {"b"}])
def test_categorical_features_adds_to_the_text_columns(features):
    table = learn_table(pd.DataFrame({"a": ["u", "v", "u"], "b": [7.0, NAN, 2.0]}), features)
    assert_array_equal(values(table), [[0, 1, 0], [1, MISSING, 0]])
    for seven in (7, 7.0, np.int8(7)):
        assert_array_equal(
            values(read_table({"b": seven, "a": "w"}, table.schema)), [[UNSEEN], [1]]
        )


@pytest.mark.parametrize("features", ["a", ["z"], [2], [-1], [True], [0.5], 3])
def test_bad_categorical_features_are_refused(features):
    with pytest.raises(ValueError, match="categorical_features"):
        learn_table(pd.DataFrame({"a": [1], "b": [2]}), features)


def test_zero_weight_rows_do_not_shape_the_schema():
    X = pd.DataFrame({"a": ["z", "u"], "b": [dt.datetime(1900, 1, 1), NOON], "c": [BIG, 1]})
    table = learn_table(X, sample_weight=[0, 1])
    assert table.schema == learn_table(X[1:]).schema
    assert_array_equal(table.column(0), [UNSEEN, 0])


def test_a_sentinel_costs_other_integers_no_precision():
    low = np.iinfo(np.int64).min
    table = learn_table(np.array([[low, low], [1, BIG], [2, BIG + 1], [3, BIG + 2]]))
    assert_array_equal(values(table), [[low, 1, 2, 3], [float(low - BIG), 0, 1, 2]])
    assert_array_equal(values(read_table(np.array([[1.0, BIG]]), table.schema)), [[1], [0]])


def test_one_huge_value_gives_fractions_no_origin():
    X = [[Decimal("0.25")], [Decimal("0.5")], [Decimal("1e30")]]
    assert_array_equal(values(learn_table(X)), [[0.25, 0.5, 1e30]])


def test_columns_are_matched_by_name_when_both_sides_have_names():
    schema = learn_table(pd.DataFrame({"a": [0], "b": [0]})).schema
    row = {"extra": [[]], "b": 2, "a": 1}
    for X in (row, [row], pd.DataFrame([row]), pl.DataFrame([row]), pd.DataFrame([[1, 2]])):
        assert_array_equal(values(read_table(X, schema)), [[1], [2]])
    for X in ({"a": 1, "c": 2}, pd.DataFrame({"a": [1], "c": [2]})):
        with pytest.raises(ValueError, match=r"lacks.*\['b'\]"):
            read_table(X, schema)
    with pytest.raises(ValueError, match=r"duplicate.*'a'"):
        read_table(pd.DataFrame([[1, 2, 3]], columns=["a", "b", "a"]), schema)


def test_polars_names_are_not_patterns():
    X = pl.DataFrame({"*": [1, None], "^a.*$": ["u", None], "": [True, None]})
    assert_array_equal(values(learn_table(X)), [[1, NAN], [0, MISSING], [1, NAN]])


def test_unnamed_columns_are_matched_by_position():
    schema = learn_table(pd.DataFrame([[0, 0]])).schema
    assert (schema.names, schema.named) == (("x0", "x1"), False)
    assert_array_equal(values(read_table(pd.DataFrame({"b": [1], "a": [2]}), schema)), [[1], [2]])
    with pytest.raises(ValueError, match="X has 1 features, but Tree is expecting 2 features"):
        read_table(np.ones((3, 1)), schema, owner="Tree")


@pytest.mark.parametrize(
    "labels", [[0, 1, 2], [7, 3, 5], ["a", 0, 1.5], [("a", 1), ("a", 2), ("b", 1)], [NOON, 1, None]]
)
def test_labels_that_are_not_text_are_matched_too(labels):
    X = pd.DataFrame([[1, 2, 3]], columns=pd.Index(labels, object))
    schema = Schema.from_dict(learn_table(X).schema.to_dict())
    moved = X.iloc[:, [2, 0, 1]]
    for rows in (moved, moved.to_dict("records"), X.to_numpy(), pd.DataFrame(X.to_numpy())):
        assert_array_equal(values(read_table(rows, schema)), [[1], [2], [3]])
    with pytest.raises(ValueError, match="lacks columns"):
        read_table(moved.set_axis([*moved.columns[:2], "other"], axis=1), schema)


def test_default_labels_in_another_order_than_in_fit_are_refused():
    schema = learn_table(pd.DataFrame([[1, 2]], columns=[1, 0])).schema
    with pytest.raises(ValueError, match=r"in fit their order was \['1', '0'\]"):
        read_table(pd.DataFrame([[1, 2]]), schema)


def test_rows_that_carry_names_are_matched_by_them():
    schema = learn_table(pd.DataFrame({"a": [0], "b": [0]})).schema
    X = pd.DataFrame({"b": [2, 4], "a": [1, 3]})
    for rows in ([X.iloc[0], X.iloc[1, ::-1]], list(X.itertuples())):
        assert_array_equal(values(read_table(rows, schema)), [[1, 3], [2, 4]])
    renamed = list(pd.DataFrame({"not a name": [1], "b": [2]}).itertuples(index=False))
    assert_array_equal(values(read_table(renamed, schema)), [[1], [2]])


def test_a_dict_of_columns_is_told_apart_from_a_row():
    columns = {"a": [1, 2], "b": np.ones(2)}
    for read in (learn_table, lambda X: read_table(X, learn_table(pd.DataFrame(X)).schema)):
        with pytest.raises(ValueError, match="a dict stands for one row"):
            read(columns)


@pytest.mark.parametrize("X", [*everywhere(["u", None, "w"]), pandas(["u", None, "w"], "category")])
def test_unseen_levels_are_ignored_warned_of_or_refused(X):
    schema = learn_table(pandas(["u", "v"])).schema
    assert_array_equal(values(read_table(X, schema)), [[0, MISSING, UNSEEN]])
    with pytest.warns(UserWarning, match=r"'a'.*'w' in row 2"):
        read_table(X, schema, "warn")
    with pytest.raises(ValueError, match=r"'a'.*'w' in row 2"):
        read_table(X, schema, "raise")
    read_table(X[:2], schema, "raise")


@pytest.mark.parametrize("stray", ["tall", NOON, np.timedelta64(5, "ns")])
def test_a_value_of_another_kind_is_named_with_its_row(stray):
    schema = learn_table(pandas([1.5])).schema
    for X in (pandas([2.5, stray], object), [{"a": 2.5}, {"a": stray}]):
        with pytest.raises(ValueError, match=r"'a' held numbers in fit.* in row 1.*to_numeric"):
            read_table(X, schema)


@pytest.mark.parametrize(
    ("X", "error", "message"),
    [
        (np.ones(3), ValueError, "Reshape your data"),
        ([1, 2], ValueError, "Reshape your data"),
        (pd.Series([1]), ValueError, "Reshape your data"),
        (np.ones((0, 3)), ValueError, "0 sample"),
        ([], ValueError, "0 sample"),
        (np.ones((3, 0)), ValueError, r"0 feature\(s\) \(shape=\(3, 0\)\) while a minimum of 1"),
        (np.ones((2, 1)) * 1j, ValueError, "Complex data not supported"),
        ([[1, 2], [3]], ValueError, "row 1 has 1"),
        ([{"a": 1}, {"a": 1, "b": 2}], ValueError, r"Row 0 of X lacks the columns \['b'\]"),
        (pandas([1.0, {}]), TypeError, "'a'.*row 1.*argument must be .* string.* number"),
        (pl.DataFrame({"a": [[1.5], [1.5, 2]]}), TypeError, "'a'.*list"),
        (
            pandas(pd.arrays.ArrowExtensionArray(pa.array([[1.5], [1.5, 2]]))),
            TypeError,
            "'a'.*row 0",
        ),
        (pandas([1.5, NOON]), ValueError, "'a' mixes.*2022.* in row 1"),
        (np.ones((1, 1), "m8[M]"), ValueError, "no fixed length"),
        ("data.csv", TypeError, "found str"),
        (None, TypeError, "found NoneType"),
    ],
)
def test_unreadable_input_is_refused_with_the_cause(X, error, message):
    with pytest.raises(error, match=message):
        learn_table(X)


def test_numbers_in_a_text_array_are_numbers():
    assert_array_equal(learn_table(np.array([["u", 1.5], ["v", 2.5]])).column(1), [1.5, 2.5])


def test_polars_input_needs_no_pyarrow():
    code = """if True:
        import sys; sys.modules["pyarrow"] = None
        import datetime, polars as pl
        from gbtrees.data.inputs.reading import learn_table
        X = pl.DataFrame({"a": ["v", "u"], "b": [2, None], "c": [datetime.date.min] * 2})
        X = X.with_columns(d=pl.col("a").cast(pl.Categorical))
        assert learn_table(X).block(slice(1)).ravel().tolist() == [1, 2, 86400, 1]
    """
    subprocess.run([sys.executable, "-c", code], check=True)
