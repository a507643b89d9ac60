"""`load_predictor` gives the estimator's answers, and loads none of the heavy libraries."""

import gzip
import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from inside import table_of
from numpy.testing import assert_allclose, assert_array_equal
from sample_tasks import KINDS, task
from samples import estimator_for, fitted, mixed_frame, numbers

import gbtrees

METHODS = {
    "predict": (),
    "predict_proba": (),
    "decision_function": (),
    "predict_set": (0.8,),
    "predict_interval": (0.8,),
    "predict_survival": ([1.0, 2.0],),
}


BATCHES = {
    "records": lambda X: X.to_dict("records"),
    "pandas": lambda X: X,
    "polars": pl.from_pandas,
    "arrow": pa.table,
}


def served(model, folder, **options):
    model.save(folder / "model.gbt")
    return gbtrees.load_predictor(folder / "model.gbt", **options)


@pytest.mark.parametrize("kind", KINDS)
def test_it_answers_as_the_estimator_does(kind, tmp_path):
    model, X, y, more = task(kind, early_stopping=True)
    predictor, n_compared = served(model.fit(X, y, **more), tmp_path), 0
    for name, arguments in METHODS.items():
        if not hasattr(model, name):
            with pytest.raises(TypeError, match=f"{name} is for a"):
                getattr(predictor, name)(X, *arguments)
            continue
        for rows in (X, X.iloc[0].to_dict(), X[:3].to_dict("records"), pl.from_pandas(X)):
            with suppress(ValueError):  # not every loss has intervals
                expected = getattr(model, name)(rows, *arguments)
                assert_array_equal(getattr(predictor, name)(rows, *arguments), expected)
                n_compared += 1
    assert n_compared >= 4


def test_many_threads_may_share_it_from_its_first_answer(tmp_path):
    X, y = numbers()
    model = fitted("multiclass", X, y)
    predictor, batches = served(model, tmp_path), [X[i : i + 1 + i % 3 * 150] for i in range(60)]
    with ThreadPoolExecutor(8) as pool:
        for rows, found in zip(batches, pool.map(predictor.predict_proba, batches), strict=True):
            assert_array_equal(found, model.predict_proba(rows))


def test_a_new_process_answers_with_numpy_alone(tmp_path):
    X, y = mixed_frame()
    X["note"] = [f"a {'fine' if own > 1 else 'poor'} visit, number {i}" for i, own in enumerate(y)]
    model = fitted("regression", X, y, preset="auto", n_bags=2)
    row = json.loads(X.iloc[1].to_json()) | {"joined": "2022-03-04"}
    served(model, tmp_path)
    script = f"""
import sys, gbtrees
print(gbtrees.load_predictor("model.gbt").predict_interval({row!r}).tolist())
print([name for name in ("sklearn", "pandas", "scipy", "numba", "pyarrow") if name in sys.modules])
"""
    lines = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert lines.splitlines() == [str(model.predict_interval(row).tolist()), "[]"]


def test_other_files_are_refused_by_name(tmp_path):
    (path := tmp_path / "model.gbt").write_text("a,b\n")
    with pytest.raises(ValueError, match=r"model\.gbt' is not a gbtrees model"):
        gbtrees.load_predictor(path)
    model = gbtrees.GBTreesRegressor(preset="plain", n_estimators=3)
    gbtrees.cross_fit(model, *numbers(), cv=2).save(path)
    with pytest.raises(ValueError, match="cross_fit"):
        gbtrees.load_predictor(path)


def test_columns_say_what_each_input_is(tmp_path):
    X, y = mixed_frame()
    X["price"] = [f"{i},5 kg" for i in range(len(X))]
    X["joined"] = X["joined"].dt.tz_localize("Europe/Oslo")
    columns = json.loads(json.dumps(served(fitted("regression", X, y), tmp_path).columns))
    assert [column["name"] for column in columns] == list(X)
    by_name = {column.pop("name"): column for column in columns}
    assert by_name["plan"] == {
        "kind": "category",
        "reading": {"spelling": "loose"},
        "levels": ["guest", "member"],
        "required": True,
    }
    assert by_name["price"]["reading"] == {"decimal": ",", "unit": "kg"}
    assert by_name["joined"]["reading"] == {"zone": "Europe/Oslo"}


@pytest.mark.parametrize("form", BATCHES)
def test_an_absent_column_can_be_read_as_blanks(form, tmp_path):
    X, y = mixed_frame()
    model = fitted("regression", X, y)
    rows = BATCHES[form](X[:9].drop(columns=["income", "town", "joined"]))
    expected = model.predict(X[:9].assign(income=None, town=None, joined=None))
    assert_array_equal(served(model, tmp_path, absent="missing").predict(rows), expected)
    with pytest.raises(ValueError, match="income"):
        served(model, tmp_path).predict(rows)


@pytest.mark.parametrize("form", BATCHES)
def test_the_good_rows_of_a_batch_are_answered(form, tmp_path):
    X, y = mixed_frame()
    model = fitted("multiclass", X, y)
    predictor = served(model, tmp_path)
    is_bad = np.isin(np.arange(20), [0, 7, 8])
    rows = BATCHES[form](X[:20].assign(noise=np.where(is_bad, "lots", X["noise"][:20].map(str))))
    found = predictor.predict_proba(rows, errors="nan")
    assert np.isnan(found[is_bad]).all()
    assert_array_equal(found[~is_bad], model.predict_proba(X[:20])[~is_bad])
    assert [fault is not None and "'lots'" in fault for fault in predictor.check(rows)] == [*is_bad]


def test_check_says_what_is_wrong_with_each_row(tmp_path):
    X, y = mixed_frame()
    predictor = served(fitted("regression", X, y), tmp_path)
    good = X.iloc[1].to_dict()
    rows = [good, good | {"income": {"a": 1}}, {"income": 1}, None, good]
    faults = predictor.check(rows)
    assert faults[0] is faults[4] is None
    assert "'income' holds {'a': 1}" in faults[1]
    assert faults[2].startswith("The row lacks the columns ['town'")
    assert "NoneType" in faults[3]


def test_a_fault_of_the_whole_call_is_still_raised(tmp_path):
    X, y = mixed_frame()
    predictor = served(fitted("regression", X, y, early_stopping=True), tmp_path)
    with pytest.raises(ValueError, match="income"):
        predictor.predict(X.drop(columns="income"), errors="nan")
    with pytest.raises(ValueError, match="coverage"):
        predictor.predict_interval(X.to_dict("records"), 2, errors="nan")
    with pytest.raises(ValueError, match="errors must be"):
        predictor.predict(X, errors="ignore")


@pytest.mark.parametrize("labels", [["no", "yes"], [3, 7], [False, True]])
def test_a_bad_row_has_nan_for_its_label(labels, tmp_path):
    X, y = numbers()
    model = estimator_for("binary").fit(X, np.array(labels)[(y > 0) * 1])
    first, second = served(model, tmp_path).predict([list(X[0]), [1, 2]], errors="nan")
    assert first == model.predict(X[:1])[0]
    assert np.isnan(second)


@pytest.mark.parametrize("kind", ["squared_error", "multiclass", "quantiles", "cox"])
def test_zero_rows_give_zero_answers(kind, tmp_path):
    model, X, y, _ = task(kind, early_stopping=True)
    predictor = served(model.fit(X, y), tmp_path)
    for rows in ([], X[:0], pl.from_pandas(X[:0]), np.empty((0, 6))):
        assert predictor.check(rows) == predictor.reasons(rows) == []
        for name in (name for name in METHODS if hasattr(model, name)):
            expected = getattr(model, name)(X[:1], *METHODS[name])[:0]
            found = getattr(predictor, name)(rows, *METHODS[name])
            assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("form", BATCHES)
def test_reasons_are_the_largest_shap_values_with_the_rows_own_cells(form, tmp_path):
    X, y = mixed_frame()
    model = fitted("regression", X, y, preset="auto")
    X = X[:30][X.columns[::-1]]
    rows = BATCHES[form](X)
    found = json.loads(json.dumps(served(model, tmp_path).reasons(rows, top=3), allow_nan=False))
    assert found == model.reasons(rows, top=3)
    values = pd.DataFrame(model.shap_values(X).values, columns=X.columns)
    for i, reasons in enumerate(found):
        names = list(values.loc[i].abs().nlargest(3).index)
        assert [reason["column"] for reason in reasons] == names
        assert_allclose([reason["contribution"] for reason in reasons], values.loc[i, names])
        for reason in reasons:
            cell = X.loc[i, reason["column"]]
            cell = cell.date().isoformat() if isinstance(cell, pd.Timestamp) else cell
            assert reason["value"] == (None if pd.isna(cell) else cell)


def test_reasons_are_for_the_predicted_class_or_the_one_that_is_named():
    X, y = mixed_frame()
    model = fitted("multiclass", X, y)
    for row, label in zip(X[:9].to_dict("records"), model.predict(X[:9]), strict=True):
        assert model.reasons(row) == model.reasons(row, output=label)
    model = fitted("binary", X, y)
    first, second = (model.reasons(X[:1], output=label)[0][0] for label in (0, 1))
    assert first["contribution"] == -second["contribution"] != 0
    assert second == model.reasons(X[:1])[0][0]


def test_a_model_is_saved_to_and_loaded_from_file_objects():
    X, y = numbers()
    model = fitted("regression", X, y)
    buffer = io.BytesIO()
    with gzip.open(buffer, "wb") as file:
        model.save(file)
    for load in (gbtrees.load, gbtrees.load_predictor):
        with gzip.open(io.BytesIO(buffer.getvalue())) as file:
            assert_array_equal(load(file).predict(X), model.predict(X))
    with pytest.raises(TypeError, match='mode "wb"'):
        model.save(io.StringIO())
    with pytest.raises(ValueError, match="The file is not a gbtrees model"):
        gbtrees.load(io.BytesIO(b"a,b"))


def test_json_strings_are_answered_where_nothing_but_numpy_is_installed(tmp_path):
    X, y = mixed_frame()
    X["is_new"] = y > 2
    model = fitted("regression", X, y, preset="auto", n_bags=2)
    served(model, tmp_path)
    typed = X[:20].assign(joined=X["joined"].dt.strftime("%Y-%m-%dT%H:%M:%S"))
    rows = typed.astype(object).fillna("").map(str).to_dict("records")
    rows.append(rows[0] | {"income": "1 lot"})
    packages = tmp_path / "packages"
    packages.mkdir()
    folder = Path(np.__file__).parents[1]
    for package in (Path(gbtrees.__file__).parent, *folder.glob("numpy"), *folder.glob("numpy.*")):
        (packages / package.name).symlink_to(package)
    script = f"""
import json, sys
sys.path.append("packages")
import gbtrees
predictor = gbtrees.load_predictor("model.gbt", absent="missing")
rows = {rows!r}
print(json.dumps([predictor.predict(rows, errors="nan").tolist(), predictor.check(rows)]))
"""
    output = subprocess.check_output([sys.executable, "-I", "-S", "-c", script], cwd=tmp_path)
    found, faults = json.loads(output)
    assert_array_equal(found, [*model.predict(X[:20]), np.nan])
    assert "'income' holds '1 lot'" in faults[-1]


@pytest.mark.parametrize("fitted_on", ["{}", "{}.5", "{},5", "1,{:03}.5", "{} kg", "{}%"])
def test_a_plain_string_in_a_dict_is_read_as_in_a_frame(fitted_on):
    model = fitted("regression", [{"x": fitted_on.format(i)} for i in range(300)], np.arange(300))
    for text in [
        "7",
        "-0",
        "007",
        "1.25",
        "1.250",
        "2e2",
        "1E-2",
        "True",
        "false",
        "",
        "NA",
        "lots",
        "Inf",
        "1" * 19,
    ]:
        outcomes = []
        for rows in ({"x": text}, pd.DataFrame({"x": [text]})):
            try:
                outcomes.append(table_of(model, rows).column(0))
            except ValueError:
                outcomes.append("refused")
        assert_array_equal(*outcomes, err_msg=text)
