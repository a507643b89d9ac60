import sqlite3
from contextlib import closing
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
from commanding import refusal, run, train
from numpy.testing import assert_allclose

import gbtrees
from gbtrees.cli.main import main

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {"@size": RNG.normal(size=400), "town": pd.Categorical(RNG.choice(list("abc"), 400))}
)
Y = X["@size"] + (X.town == "a")


def test_a_lightgbm_file_goes_through_import_predict_report_and_drift(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    theirs = lightgbm.LGBMRegressor(n_estimators=9, verbose=-1).fit(X, Y)
    theirs.booster_.save_model("theirs.txt")
    X.assign(y=Y).to_csv("old.csv", index=False)
    X.assign(**{"@size": X["@size"] + 2}).to_csv("new.csv", index=False)
    for line in (
        "import theirs.txt --model m.gbt",
        "predict m.gbt old.csv -o p.csv",
        "report m.gbt old.csv --target y -o scored.html",
        "drift m.gbt new.csv --reference old.csv -o drift.csv",
        "train old.csv --target y --model own.gbt --set preset=plain",
        "report own.gbt new.csv -o unscored.html",
        "drift own.gbt new.csv -o own.csv",
    ):
        assert main(line.split()) == 0, capsys.readouterr().err
    assert_allclose(pd.read_csv("p.csv").prediction, theirs.predict(X), atol=1e-5)
    assert "RMSE" in (tmp_path / "scored.html").read_text(encoding="utf-8")
    assert "Stability index" in (tmp_path / "unscored.html").read_text(encoding="utf-8")
    for name in ("drift.csv", "own.csv"):
        found = pd.read_csv(name)
        assert found.column[0] == "'@size" and found.drift[0] > 1 > 0.1 > found.drift[1]


def test_the_file_of_a_cross_fit_is_refused_by_name(tmp_path, capsys):
    gbtrees.cross_fit(gbtrees.GBTreesRegressor(preset="plain"), X, Y, cv=2).save(
        tmp_path / "folds.gbt"
    )
    assert main(["info", str(tmp_path / "folds.gbt")]) == 1
    assert "cross_fit" in capsys.readouterr().err


@pytest.fixture
def model():
    X.assign(y=Y, twice=2 * Y).to_csv("rows.csv", index=False)
    train("rows.csv --target y --drop twice --set early_stopping=true")
    return gbtrees.load("m.gbt")


def test_a_level_keeps_the_padding_that_it_had_in_fit():
    rows = X.assign(town=X.town.cat.rename_categories(["owner ", "owner", " nurse"]))
    theirs = lightgbm.LGBMRegressor(n_estimators=9, verbose=-1).fit(rows, Y)
    gbtrees.import_model(theirs).save("m.gbt")
    rows.to_csv("rows.csv", index=False)
    assert_allclose(
        run("predict m.gbt rows.csv").frame().prediction, theirs.predict(rows), atol=1e-5
    )


def test_export_writes_what_the_methods_give(model):
    run("export m.gbt -o m.onnx")
    assert Path("m.onnx").read_bytes() == model.to_onnx().SerializeToString()
    assert run("export m.gbt --format c --name homes").out == model.to_c(name="homes")
    run("export m.gbt -o m.sql --dialect sqlite --table rows --keep city --rename town city")
    with closing(sqlite3.connect(":memory:")) as database:
        X.rename(columns={"town": "city"}).to_sql("rows", database)
        result = pd.read_sql(Path("m.sql").read_text(encoding="utf-8"), database)
    assert list(result) == ["city", "prediction"]
    assert_allclose(result["prediction"], model.predict(X))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("export m.gbt", "Give --format"),
        ("export m.gbt -o m.sql --table rows", "needs --dialect"),
        ("export m.gbt -o m.c --table rows", "--table is for sql"),
        ("export m.gbt --format onnx", "give --output"),
        ("export m.gbt --format c -o m.gbt", "also an input"),
        ("predict m.gbt rows.csv --interval 90", "coverage must be"),
        ("predict m.gbt rows.csv --reasons 0", "must be"),
    ],
)
def test_options_that_do_not_fit_are_named(model, line, message):
    assert message in refusal(line)


def test_predict_adds_intervals(model):
    result = run("predict m.gbt rows.csv --interval 0.8").frame()
    assert list(result) == ["y", "y_lower", "y_upper"]
    assert_allclose(result.iloc[:, 1:], model.predict_interval(X, 0.8))


def test_predict_adds_reasons_that_a_spreadsheet_does_not_compute(model):
    result = run("predict m.gbt rows.csv --reasons 1").frame()
    assert list(result) == ["y", "reason_1", "reason_1_value", "reason_1_contribution"]
    expected = pd.DataFrame([reason for (reason,) in model.reasons(X, top=1)])
    assert list(result["reason_1"]) == list(expected["column"].replace("@size", "'@size"))
    assert list(result["reason_1_value"]) == list(map(str, expected["value"]))
    assert_allclose(result["reason_1_contribution"], expected["contribution"])


def test_each_target_has_its_own_bounds_and_contributions(model):
    train("rows.csv --target y --target twice --set early_stopping=true")
    run("predict m.gbt rows.csv --interval 0.8 --reasons 1 -o out.parquet")
    result = pd.read_parquet("out.parquet")
    assert_allclose(
        result[["twice_lower", "twice_upper"]], gbtrees.load("m.gbt").predict_interval(X, 0.8)[:, 1]
    )
    assert list(result)[-2:] == ["reason_1_contribution_0", "reason_1_contribution_1"]


def test_update_does_what_partial_fit_does(model):
    batch = X.assign(town=X.town.cat.rename_categories({"a": "new"}), y=Y + 1)
    batch.to_csv("batch.csv", index=False)
    before = Path("m.gbt").read_bytes()
    assert "Learned 400 rows" in run("update m.gbt batch.csv -o next.gbt").err
    assert Path("m.gbt").read_bytes() == before
    run("update m.gbt batch.csv")
    assert Path("m.gbt").read_bytes() == Path("next.gbt").read_bytes()
    model.partial_fit(batch[list(X)], batch["y"])
    assert_allclose(run("predict m.gbt batch.csv").frame()["y"], model.predict(batch[list(X)]))


def test_a_refused_update_leaves_the_model(model):
    X.assign(y="none").to_csv("batch.csv", index=False)
    assert "'y'" in refusal("update m.gbt batch.csv")
    assert "also an input" in refusal("update m.gbt rows.csv -o rows.csv")
