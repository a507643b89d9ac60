"""Where a column has two readings it keeps both, and a row is read alike in any batch and route."""

import csv

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from export_runs import DIALECTS, run_c, run_sql
from numpy.testing import assert_allclose, assert_array_equal
from samples import estimator_for, rmse

import gbtrees
from gbtrees.cli.main import main
from gbtrees.data.inputs.reading import learn_table, read_table

RNG = np.random.default_rng(0)
LAB = RNG.lognormal(1, 1, 400).round(3)


def table_of(cells):
    return learn_table(pd.DataFrame({"x": cells}))


def read(cells, schema):
    return read_table(pd.DataFrame({"x": cells}), schema).block(slice(None))


def fitted(cells, y):
    X = pd.DataFrame({"x": cells})
    return estimator_for(preset="auto", n_estimators=60).fit(X, y), X


def by_onnx(model, values):
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    return session.run(None, {"x": np.reshape(values, (len(values), -1))})[0][:, 0]


def assert_exports_agree(model, cells):
    X = pd.DataFrame({"x": cells})
    assert_allclose(run_c(model, X)[1][:, 0], model.predict(X), rtol=1e-6)
    for dialect in DIALECTS:
        assert_allclose(run_sql(model, X, dialect).iloc[:, 0], model.predict(X), rtol=1e-6)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1 bed", "2 beds", "3 beds"], [1, 2, 3]),
        (["1 bed", "2 bed", "Studio"], [1, 2, np.nan]),
        (["3.1", "3.9", "3.10"] * 4, [3.1, 3.9, 3.1] * 4),
        (["<0.5", "0.75", "1,200.5"], [0.5, 0.75, 1200.5]),
        (["<0,5", "0,75", "-1.200,5"], [0.5, 0.75, -1200.5]),
        ([1.5, "<1e-16", 2.5], [1.5, 1e-16, 2.5]),
        (["250.01", "V57", "401.9"], [250.01, 57, 401.9]),
        (["7", "80331"] * 4, [7, 80331] * 4),
    ],
)
def test_labels_that_hold_numbers_are_both(cells, numbers):
    codes, found = table_of(cells).block(slice(None))
    assert len(set(codes)) == len(set(cells))
    assert_array_equal(found, numbers)


def test_a_new_label_is_predicted_by_its_number():
    rooms = RNG.choice([1, 2, 4, 5], 400)
    model, _ = fitted([f"{n} bed" for n in rooms], rooms)
    studio, large = model.predict([["Studio"], ["9 bed"]])
    assert 1 < studio < large


@pytest.mark.parametrize("mark", [".", ","])
def test_numbers_beside_words_give_one_answer_on_every_route(mark):
    cells = np.where(LAB < 1, "<1", [f"{value:.2f}".replace(".", mark) for value in LAB])
    model, _ = fitted([*cells, *["failed"] * 20], np.log([*LAB.clip(1), *[100] * 20]))
    new = np.array(
        ["<1", f"2{mark}345", "failed", "other", "", "n/a", f"1{mark}5e1", f"-{mark}5", None],
        object,
    )
    expected = model.predict(pd.DataFrame({"x": new}))
    assert_allclose(expected[:3], np.log([1, 2.345, 100]), atol=0.2)
    assert_array_equal([model.predict({"x": cell})[0] for cell in new], expected)
    assert_array_equal(by_onnx(model, new), expected)
    assert_exports_agree(model, new)
    assert model.predict({"x": 2.345}) == expected[1]


def test_a_lone_word_among_numbers_gives_the_clean_column():
    assert_array_equal(table_of(["ask us", *map(str, LAB)]).column(0), [np.nan, *LAB])


def test_words_that_first_come_at_predict_are_blanks_and_bounds_are_numbers():
    schema = table_of([f"{value} mg" for value in LAB]).schema
    assert_array_equal(read(["pending", "<0.5 mg", "2 mg"], schema), [[np.nan, 0.5, 2]])


def test_a_column_of_other_things_is_refused_at_predict():
    with pytest.raises(ValueError, match="'x' held numbers in fit, but holds 'a'"):
        read(list("abcdefgh"), table_of(LAB.astype(str)).schema)


def test_a_constrained_column_of_counts_is_a_number():
    rooms = RNG.integers(1, 4, 200)
    model = estimator_for(monotonic_cst={"x": 1}).fit([{"x": f"{n} bed"} for n in rooms], rooms)
    assert model.predict({"x": 3}) > model.predict({"x": "1 bed"})


def test_a_column_that_was_blank_in_fit_takes_anything():
    schema = table_of([np.nan] * 3).schema
    assert np.isnan(read(["wet road", pd.Timestamp("2020"), None], schema)).all()


@pytest.mark.parametrize(
    ("layout", "step"),
    [
        ("%YQ{quarter}", "QS"),
        ("%Y Q{quarter}", "QS"),
        ("Q{quarter} %Y", "QS"),
        ("%YM%m", "MS"),
        ("%Y %b", "MS"),
        ("%m/%d/%Y", "MS"),
        ("%d/%m/%Y", "MS"),
        ("%G-W%V", "W-MON"),
        ("%G-W%V-%u", "D"),
        ("%d%b%Y", "D"),
        ("%d%b%y", "D"),
        ("%A, %d %B %Y", "D"),
        ("%d%b%Y:%H:%M:%S", "7h"),
        ("%d/%b/%Y:%H:%M:%S +0000", "7h"),
        ("%a %b %d %H:%M:%S %Y", "7h"),
        ("%a, %d %b %Y %H:%M:%S GMT", "7h"),
        ("%Y%m%dT%H%M%SZ", "7h"),
    ],
)
def test_a_written_series_is_its_dates(layout, step):
    dates = pd.date_range("2019-01-01", periods=40, freq=step)
    cells = [date.strftime(layout.format(quarter=date.quarter)) for date in dates]
    table = table_of(cells)
    assert_array_equal(table.column(0), table_of(dates).column(0))
    assert read(cells[5:6], table.schema) == table.column(0)[5]


@pytest.mark.parametrize("zone", ["America/New_York", "Europe/Oslo", "Australia/Sydney"])
@pytest.mark.parametrize(
    "layout", ["%Y-%m-%dT%H:%M%z", "%d %b %Y %H:%M %Z", "%Y-%m-%d %H:%M {}", None]
)
def test_zoned_text_keeps_the_clock_of_its_place(zone, layout):
    times = pd.date_range("2023-01-01 12:00", periods=80, freq="5D", tz=zone)
    cells = pd.Series([pd.Timestamp(time.isoformat()) for time in times], dtype=object)
    table = table_of(cells if layout is None else times.strftime(layout.format(zone)))
    assert set(table.column(0) % 86400) == {12 * 3600}
    assert_array_equal(read(times.tz_convert("UTC"), table.schema)[0], table.column(0))


def test_readings_that_sort_alike_are_not_refused():
    assert_array_equal(table_of(["70,000", "9,500"]).column(0), [70_000, 9_500])


@pytest.mark.parametrize("others", [[], ["25/01/2021", "01/26/2021"], ["2021-05-05"]])
def test_a_date_is_read_as_in_fit_whatever_is_beside_it(others):
    schema = table_of(["12/31/2020", "01/30/2021"]).schema
    assert read(["02/11/2021", *others], schema)[0, 0] == read([pd.Timestamp("2021-02-11")], schema)


@pytest.mark.parametrize("training", [["12/31/2020"], ["2020-12-31"]])
def test_a_batch_in_another_order_is_refused_if_it_matters(training):
    with pytest.raises(ValueError, match="ambiguous: '02/11/2021' in row 0"):
        read(["02/11/2021", "25/01/2021"], table_of(training).schema)


def test_a_mistyped_date_is_named_and_costs_no_other():
    days = pd.date_range("2024", periods=40)
    with pytest.warns(UserWarning, match="'2024-02-30'"):
        table = table_of([*days.strftime("%Y-%m-%d"), "2024-02-30"])
    assert_array_equal(table.column(0), [*table_of(days).column(0), np.nan])


@pytest.mark.parametrize("by_command", [False, True])
def test_words_for_a_blank_get_one_answer_on_every_route(by_command, tmp_path):
    plan = RNG.choice(["basic", "none", "", "Unknown"], 300)
    frame = pd.DataFrame({"x": plan, "y": pd.factorize(plan)[0] + 0.5})
    frame.to_csv(data := tmp_path / "data.csv", index=False)
    fitted(plan, frame["y"])[0].save(path := tmp_path / "m.gbt")
    if by_command:
        main(["train", str(data), "--target", "y", "--model", str(path), "-q"])
    cells = ["", "NA", " ", "None", "NONE", "unknown", "?", "new", "Basic"]
    pd.DataFrame({"x": cells, "other": 1}).to_csv(data, index=False)
    main(["predict", str(path), str(data), "-o", str(tmp_path / "out.parquet"), "-q"])
    expected = pd.read_parquet(tmp_path / "out.parquet").iloc[:, -1]
    model = gbtrees.load(path)
    with data.open() as file:
        assert_array_equal(model.predict(list(csv.DictReader(file))), expected)
    assert_array_equal(by_onnx(model, np.array(cells, object)), expected)
    assert model.predict({"x": None}) == expected[0] == expected[1]


VECTORS = RNG.integers(0, 10, (400, 4))
IN_CELLS = {
    "whole numbers": lambda rows: pd.DataFrame({"x": list(rows)}),
    "floats": lambda rows: pd.DataFrame({"x": (rows + 0.0).tolist()}),
    "JSON": lambda rows: pd.DataFrame({"x": map(str, rows.tolist())}),
    "polars": lambda rows: pl.DataFrame({"x": rows.astype(np.float32)}),
    "Arrow": lambda rows: pa.table({"x": [*(rows + 0.0)]}),
}


@pytest.mark.parametrize("form", IN_CELLS)
def test_a_vector_is_its_numbers_by_position(form):
    y = VECTORS[:, 3] - VECTORS[:, 0]
    model = estimator_for(n_estimators=100).fit(IN_CELLS[form](VECTORS[:300]), y[:300])
    predictions = model.predict(IN_CELLS[form](VECTORS[300:]))
    assert rmse(predictions, y[300:]) < 1
    assert model.predict({"x": VECTORS[300].tolist()}) == predictions[0]
    assert_array_equal(by_onnx(model, VECTORS[300:] + 0.0), predictions)
    assert_exports_agree(
        model, [*map(str, VECTORS[300:310].tolist()), "[1.5, -2e-1, null, 4]", None]
    )


def test_whole_numbers_that_never_repeat_in_a_list_are_tags_too():
    lists = RNG.permuted(np.tile(np.arange(12), (400, 1)), axis=1)[:, :3]
    model, _ = fitted(list(lists), 10 * (lists == 7).any(axis=1) + lists[:, 0])
    assert_allclose(model.predict([[[1, 7, 2]], [[9, 3, 2]]]), [11, 9], atol=1.5)
    assert model.predict({"x": [7]}) > model.predict({"x": [3]}) + 3


def test_a_vector_of_another_length_is_refused_with_its_row():
    schema = table_of([[0.5, 1.5], None, [2.5, None]]).schema
    assert_array_equal(read([[1, 2], None], schema)[1:], [[1, np.nan], [2, np.nan]])
    with pytest.raises(ValueError, match=r"vectors of 2 numbers .* in row 1, which has 3"):
        read([[1, 2], [1, 2, 3]], schema)


DATES = list(pd.date_range("2021-01-01", periods=100).strftime("%Y-%m-%d"))


@pytest.mark.parametrize("others", [["ongoing", "never"], ["ongoing", None]])
def test_words_among_dates_are_not_merged_in_silence(others):
    with pytest.warns(UserWarning, match="all count as blanks"):
        table_of([*others, *DATES])


@pytest.mark.filterwarnings("error")
def test_a_lone_word_among_dates_needs_no_warning():
    assert np.isnan(table_of(["ongoing", *DATES]).column(0)).sum() == 1
