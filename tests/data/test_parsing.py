"""Text that holds numbers, dates, durations or booleans is those values."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from gbtrees import GBTreesClassifier, GBTreesRegressor, load
from gbtrees.cli.main import main
from gbtrees.data.inputs.reading import learn_table, read_table

AMOUNTS = np.random.default_rng(0).uniform(-900, 3_000_000, 60).round(2)
DAYS = pd.date_range("2023-11-20", periods=60)


def table_of(cells, name="x", **options):
    return learn_table(pd.DataFrame({name: cells}), **options)


def european(number):
    return f"{number:,.2f}".translate(str.maketrans(",.", ".,"))


@pytest.mark.parametrize(
    "spell",
    [
        *(form.format for form in ["{:.2f}", " {:,.2f} ", "{:.2f} bhp", "{:.2f}km/h"]),
        *(form.format for form in ["USD {:.2f}", "{:.2f} EUR", "R$ {:,.2f}", "{:.2f} m²"]),
        european,
        lambda number: f"{european(number)}\N{NO-BREAK SPACE}€",
    ],
)
def test_numbers_are_read_in_fit_and_one_at_a_time(spell):
    table = table_of([*map(spell, AMOUNTS), " ", "?", None])
    assert_array_equal(table.column(0), [*AMOUNTS, np.nan, np.nan, np.nan])
    for value in (spell(12.5), 12.5):
        assert read_table({"x": value}, table.schema).column(0) == 12.5


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5 year", "2 years", "10 years"], [1.5, 2, 10]),
        (["74 bhp", " bhp", "null bhp", "0"], [74, np.nan, np.nan, 0]),
        (["987", "1,230", "12,345"], [987, 1230, 12345]),
        (["$1,234", "$5"], [1234, 5]),
        (["True", "false", "?"], [1, 0, np.nan]),
        ([1.5, "2.5", "n/a", 3], [1.5, 2.5, np.nan, 3]),
        (["0:01:30", "1 days 00:00:00", "PT5M"], [90, 86400, 300]),
    ],
)
def test_other_spellings(cells, expected):
    assert_array_equal(table_of(cells).column(0), expected)


@pytest.mark.parametrize(
    "layout", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%y/%m/%d", "%d/%m/%y", "%d.%m.%Y", "%b %d, %Y"]
)
def test_dates_are_read_and_their_order_is_remembered(layout):
    table, typed = table_of(DAYS.strftime(layout)), table_of(DAYS)
    assert table.schema.columns[0].origin == typed.schema.columns[0].origin
    assert_array_equal(table.column(0), typed.column(0))
    for value in (DAYS[12].strftime(layout), "2023-12-02T01:00:00+01:00", DAYS[12]):
        assert read_table({"x": value}, table.schema).column(0) == typed.column(0)[12]


@pytest.mark.parametrize("layout", ["%Y-%m", "%b %Y", "%B %Y", "%m/%Y"])
def test_a_month_is_its_first_day(layout):
    months = pd.date_range("2020", periods=30, freq="MS")
    assert_array_equal(table_of(months.strftime(layout)).column(0), table_of(months).column(0))


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("x", ["007", "012", "100"]),
        ("x", ["7", "80331"] * 9),
        ("x", ["+447946095812", "+15551234567"]),
        ("x", ["555-123-4567", "555-987-6543"]),
        ("x", ["5551234567", "5559876543"]),
        ("x", ["SKU 12", "SKU 13"]),
        ("x", ["12A", "13A"]),
        ("x", ["shop 1", "shop 2"]),
        ("x", ["2010-11", "2011-12", "2012-13"]),
        ("x", ["950", "870", "1.2k", "3k"]),
        ("x", ["5 kg", "7 lb"]),
        ("x", pd.Categorical(["1.5", "2.5"])),
    ],
)
def test_codes_stay_codes(name, cells):
    assert table_of(cells, name).schema.columns[0].levels == tuple(sorted(set(cells)))


def test_every_container_parses_text_unless_it_is_declared():
    cells = ["1.5 kg", "2.5 kg", None]
    for X in (pl.DataFrame({"x": cells}), pa.table({"x": cells}), [[cell] for cell in cells]):
        assert_array_equal(learn_table(X).column(0), [1.5, 2.5, np.nan])
        assert learn_table(X, [0]).schema.columns[0].kind == "category"


def test_two_readings_are_refused_unless_another_column_decides():
    with pytest.raises(ValueError, match=r"'x' is ambiguous: '1,234' may be 1234.0 or 1.234"):
        table_of(["1,234", "5"])
    with pytest.raises(ValueError, match=r"'x' is ambiguous: '01/02/2024'.*to_datetime"):
        table_of(["01/02/2024", "03/01/2024"])
    assert learn_table(pd.DataFrame({"x": ["1,234"], "z": ["0,5"]})).column(0) == 1.234
    with pytest.raises(ValueError, match=r"ambiguous: '01/02/2024' in row 0"):
        read_table({"x": "01/02/2024"}, table_of(DAYS).schema)


def test_another_unit_is_refused_at_predict():
    schema = table_of(["5.5 kg", "7 kg"]).schema
    with pytest.raises(ValueError, match="held numbers in 'kg' in fit, but holds '9 lb' in row 1"):
        read_table(pd.DataFrame({"x": ["1 kg", "9 lb"]}), schema)


def test_labels_that_differ_only_by_padding_are_one_class():
    X, y = np.arange(40.0)[:, None], ["ill\t", "ill"] * 10 + [" well"] * 20
    model = GBTreesClassifier(preset="plain").fit(X, y).partial_fit(X[:1], ["ill "])
    assert model.classes_.tolist() == [" well", "ill"]


def test_the_command_and_python_give_one_model_from_one_file(tmp_path):
    rng = np.random.default_rng(1)
    power, day = rng.uniform(40, 400, 300).round(1), rng.integers(0, 200, 300)
    colour, word = rng.choice(["red", "red ", "blue"], 300), rng.choice(["good", "bad"], 300)
    pd.DataFrame(
        {
            "power": [f"{one} bhp".replace(".", ",") if one > 50 else "?" for one in power],
            "sold": (DAYS[0] + pd.to_timedelta(day, "D")).strftime("%d/%m/%Y"),
            "colour": colour,
            "note": [f"a {one} car number {i}" for i, one in enumerate(word)],
            "y": (power + day + 80 * (colour == "blue") + 200 * (word == "good")).round(),
        }
    ).to_csv(data := tmp_path / "cars.csv", index=False)
    options = [
        "--target",
        "y",
        "--model",
        str(tmp_path / "m.gbt"),
        "-q",
        "--set",
        "n_estimators=20",
    ]
    assert main(["train", str(data), *options]) == 0
    X = pd.read_csv(data)
    y, trained = X.pop("y"), load(tmp_path / "m.gbt")
    fitted = pickle.loads(pickle.dumps(GBTreesRegressor(n_estimators=20).fit(X, y)))
    assert_array_equal(trained.predict(X), fitted.predict(X))
    row = {"power": "1,234 bhp", "sold": "01/02/2024", "colour": "red", "note": "good"}
    typed = row | {"power": 1.234, "sold": pd.Timestamp("2024-02-01")}
    assert trained.predict(row) == fitted.predict(row) == fitted.predict(typed)
