"""The commands give what the estimators give in Python."""

import csv
import io
import json
import os
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commanding import QUICK, refusal, run, train, write
from samples import estimator_for, mixed_frame, numbers, target_for, weights_for
from sklearn import metrics

import gbtrees

X, QUANTITY = mixed_frame(300)
LABELS = np.array(["low", "mid", "high"])[target_for("multiclass", QUANTITY)]
IS_HIGH = np.median(QUANTITY) < QUANTITY


def save(name="data.csv", **columns):
    frame = X.assign(**columns)
    frame.to_parquet(name) if name.endswith("parquet") else frame.to_csv(name, index=False)


@pytest.mark.parametrize("trained_on", ["data.csv", "data.parquet"])
@pytest.mark.parametrize(("task", "y"), [("regression", QUANTITY), ("multiclass", LABELS)])
def test_predictions_are_those_of_the_estimator(task, y, trained_on):
    for name in ("data.csv", "data.parquet"):
        save(name, y=y)
    train(f"{trained_on} --target y")
    expected = {"y": estimator_for(task).fit(X, y).predict(X).tolist()}
    for name in ("data.csv", "data.parquet"):
        assert run(f"predict m.gbt {name}").frame().to_dict("list") == expected


def test_the_default_recipe_trains_with_progress_on_standard_error():
    save(y=IS_HIGH)
    outcome = run("train data.csv --target y --model m.gbt --set n_estimators=20 --set n_jobs=1")
    assert outcome.out == ""
    assert "Task: classification into False, True" in outcome.err and "trees/s" in outcome.err
    assert gbtrees.load("m.gbt").verbose == 0
    assert run(f"train data.csv --target y --model m.gbt {QUICK} --set verbose=1 -q").err == ""


@pytest.mark.parametrize(
    ("y", "flags", "task"),
    [
        (IS_HIGH * 1.0, "", "classification"),
        (IS_HIGH * 100, "", "classification"),
        (np.arange(300) % 5, "", "classification"),
        (np.arange(300) % 5, "--task regression", "regression"),
        (np.arange(300) % 5, "--set loss=squared_error", "regression"),
        (np.arange(300) % 5 * 1000, "", "regression"),
        (np.arange(300) % 50, "", "regression"),
        (np.arange(300) % 3 / 2, "", "regression"),
        (np.arange(300) % 3 / 2, "--task classification", "classification"),
    ],
)
def test_the_task_is_inferred_unless_it_is_given(y, flags, task):
    save(y=y)
    assert f"Task: {task}" in train(f"data.csv --target y {flags}").err
    assert json.loads(run("info m.gbt --json").out)["task"] == task


def test_a_submission_has_the_ids_as_written_and_the_labels_as_spelled():
    ids = ["007", "1e5", "NA", "1,5", "", *map(str, range(295))]
    save(key=ids, Transported=IS_HIGH)
    train("data.csv --target transported --id key")
    assert "key" not in gbtrees.load("m.gbt").feature_names_in_
    header, *rows = csv.reader(run("predict m.gbt data.csv --id key").out.splitlines())
    assert header == ["key", "Transported"]
    assert [key for key, _ in rows] == ids and {label for _, label in rows} == {"True", "False"}


def test_large_ids_with_a_blank_survive_parquet():
    save("data.parquet", key=pd.array([None, *range(2**60, 2**60 + 299)], "Int64"), y=QUANTITY)
    train("data.parquet --target y --id key")
    lines = run("predict m.gbt data.parquet --id key").out.splitlines()
    assert [line.split(",")[0] for line in lines[:4]] == ["key", "", str(2**60), str(2**60 + 1)]
    assert lines[0] == "key,y"
    run("predict m.gbt data.parquet --id key -o out.parquet")
    assert pd.read_parquet("out.parquet", dtype_backend="pyarrow")["key"][2] == 2**60 + 1


def test_a_parquet_target_of_decimals_is_read_as_python_reads_it():
    y = [Decimal(f"{value:.2f}") for value in QUANTITY]
    save("data.parquet", y=y)
    train("data.parquet --target y")
    expected = estimator_for().fit(X, y).predict(X)
    np.testing.assert_array_equal(run("predict m.gbt data.parquet").frame()["y"], expected)


def test_probabilities_are_one_column_for_two_classes_and_else_one_for_each():
    for y, header in [(IS_HIGH * 1, ["y"]), (LABELS, ["high", "low", "mid"])]:
        save(y=y)
        train("data.csv --target y")
        assert run("predict m.gbt data.csv --probabilities --output out.csv").out == ""
        found = pd.read_csv("out.csv", engine="pyarrow")
        assert list(found) == header
        expected = estimator_for("binary").fit(X, y).predict_proba(X)[:, -len(header) :]
        np.testing.assert_array_equal(found, expected)


def test_a_column_is_read_as_in_training_whatever_it_looks_like_now():
    codes = {"007": 1.0, "7": 20.0, "A1": 300.0, "NA": 4000.0, "": -50.0}
    write("data.csv", "code,x,y\n" + "".join(f"{c},1.5,{y}\n" for c, y in codes.items()) * 20)
    train("data.csv --target y --set learning_rate=1 --set leaf_update=newton")
    write("new.csv", "X,code,y\n1,7,?\n,007,oops\nNA,NA,\n2,,\n")
    found = run("predict m.gbt new.csv").frame()["y"]
    np.testing.assert_allclose(found, [20, 1, 4000, -50], atol=0.1)


def test_a_model_from_python_takes_the_file_that_pandas_read():
    rows = [" Male,3.0,True,NA,1", " Female,07,False,a,5", " Male,,,b,9", " Female,3,False,a,2"]
    write("data.csv", "sex,code,flag,grade,y\n" + "\n".join(rows * 10))
    frame = pd.read_csv("data.csv")
    y = frame.pop("y")
    model = estimator_for(categorical_features=["code", "flag"], on_unseen="raise").fit(frame, y)
    model.save("m.gbt")
    found = run("predict m.gbt data.csv").frame()
    np.testing.assert_array_equal(found["prediction"], model.predict(frame))
    assert "--target" in refusal("evaluate m.gbt data.csv")


def assert_python_agrees(frame):
    found = run("predict m.gbt data.csv").frame()["y"]
    model = gbtrees.load("m.gbt").set_params(on_unseen="raise")
    np.testing.assert_array_equal(found, model.predict(frame))
    return found


def test_na_is_missing_among_text_where_it_is_among_numbers():
    write("data.csv", "x,alley,y\n" + "1,NA,5.5\nNA,paved,1\n1,gravel,9\nNA,NA,3\n" * 9)
    assert "pandas" not in train("data.csv --target y").err
    assert assert_python_agrees(pd.read_csv("data.csv")).nunique() == 4
    assert "category of 2 levels" in run("info m.gbt").out


def test_levels_that_pandas_would_change_are_pointed_out():
    write("data.csv", "x,land,zip,y\n" + "NA,NA,02134,5.5\n1,,10001,1\n" * 9)
    assert "read 'land', 'zip' as written" in train("data.csv --target y").err
    markers = {"x": "NA", "land": ""}
    assert_python_agrees(
        pd.read_csv("data.csv", dtype={"zip": str}, keep_default_na=False, na_values=markers)
    )


@pytest.mark.parametrize("texts", [("3.0", "4.50", "NA"), ("True", "False", "")])
def test_declared_categories_are_the_levels_that_python_gives_them(texts):
    write("data.csv", "code,y\n" + "".join(f"{t},{y}.5\n" for y, t in enumerate(texts)) * 9)
    train("data.csv --target y --categorical code")
    assert assert_python_agrees(pd.read_csv("data.csv")).nunique() == 3


def test_declared_codes_that_are_equal_as_numbers_stay_apart():
    write("data.csv", "version,y\n" + "1.1,0.5\n1.10,9\n" * 9)
    train("data.csv --target y --categorical version")
    assert assert_python_agrees(pd.read_csv("data.csv", dtype=str)).nunique() == 2


def test_a_point_is_not_taken_for_a_decimal_after_training_on_decimal_commas():
    write("data.csv", "x\ty\n" + "1.200\t9,5\n5\t0,5\n" * 9)
    train("data.csv --target y")
    write("new.csv", "x\n1.200\n")
    found = run("predict m.gbt new.csv").frame()["y"]
    np.testing.assert_array_equal(found, gbtrees.load("m.gbt").predict({"x": 1200}))
    write("new.csv", "x\ty\n1.200\t9\n")
    assert train("data.csv --target y --validation new.csv").status == 0


def test_one_column_does_not_stand_in_for_another_that_differs_in_case():
    write("data.csv", "t,T,y\n" + "1,2,0.5\n3,1,9\n" * 9)
    train("data.csv --target y")
    write("new.csv", "t,z\n1,2\n")
    assert "lacks columns of the model: 'T'" in refusal("predict m.gbt new.csv")


def test_a_model_of_an_array_matches_columns_by_position():
    matrix, y = numbers(50, 3)
    model = estimator_for().fit(matrix, y)
    model.save("m.gbt")
    pd.DataFrame(matrix, columns=list("abc")).assign(y=y).to_csv("data.csv")
    assert "--drop" in refusal("predict m.gbt data.csv")
    found = run("predict m.gbt data.csv --drop y").frame()
    np.testing.assert_array_equal(found["prediction"], model.predict(matrix))
    np.savetxt("bare.csv", matrix, delimiter=",")
    assert "column names" in refusal("predict m.gbt bare.csv")


def test_unseen_values_are_reported():
    save(y=QUANTITY)
    train("data.csv --target y")
    save(town="rome")
    assert "'town' (300, as 'rome')" in run("predict m.gbt data.csv").err
    save("data.parquet", town=7)
    assert "'town' (300, as 7)" in run("predict m.gbt data.parquet").err


def test_weights_groups_and_declared_columns_reach_the_fit():
    weights, groups = weights_for(QUANTITY), np.arange(300) // 7
    X.assign(y=QUANTITY, w=weights, g=groups, leak=QUANTITY).to_csv("data.csv")  # with its index
    flags = "--weight w --groups g --drop leak --categorical noise --set early_stopping=true"
    assert "no name" in train(f"data.csv --target y {flags}").err
    model = estimator_for(categorical_features=["noise"], early_stopping=True)
    model.fit(X, QUANTITY, weights, groups=groups)
    np.testing.assert_array_equal(run("predict m.gbt data.csv").frame()["y"], model.predict(X))


def test_a_validation_file_is_stopped_on():
    frame = X.assign(y=LABELS)
    frame[:200].to_csv("early.csv", index=False)
    frame[200:].to_csv("late.csv", index=False, sep=";", decimal=",")
    train("early.csv --target y --validation late.csv")
    model = estimator_for("multiclass").fit(
        X[:200], LABELS[:200], X_val=X[200:], y_val=LABELS[200:]
    )
    found = gbtrees.load("m.gbt").history_["validation"]
    np.testing.assert_array_equal(found, model.history_["validation"])


@pytest.mark.parametrize("labels", [("No", "Yes"), (0, 1), (False, True), ("FALSE", "TRUE")])
def test_class_weights_are_matched_to_the_classes_by_their_text(labels):
    y = np.array(labels)[IS_HIGH * 1]
    save(y=y)
    write("job.yaml", f"parameters:\n  class_weight:\n    {labels[1]}: 9\n")
    train("data.csv --target y --config job.yaml")
    model = estimator_for("binary", class_weight={labels[1]: 9}).fit(X, y)
    np.testing.assert_array_equal(gbtrees.load("m.gbt").predict_proba(X), model.predict_proba(X))


def test_evaluate_agrees_with_scikit_learn():
    weights = weights_for(QUANTITY)
    save(y=np.where(IS_HIGH, "yes", "no"), price=QUANTITY, w=weights)
    train("data.csv --target y --drop price --drop w")
    chance = gbtrees.load("m.gbt").predict_proba(X)[:, 1]
    assert json.loads(run("evaluate m.gbt data.csv --weight w --json").out) == pytest.approx(
        {
            "rows": 300,
            "accuracy": metrics.accuracy_score(IS_HIGH, chance > 0.5, sample_weight=weights),
            "log_loss": metrics.log_loss(IS_HIGH, chance, sample_weight=weights),
            "roc_auc": metrics.roc_auc_score(IS_HIGH, chance, sample_weight=weights),
        }
    )
    train("data.csv --target price --drop y --drop w")
    errors = gbtrees.load("m.gbt").predict(X) - QUANTITY
    found = dict(map(str.split, run("evaluate m.gbt data.csv").out.splitlines()))
    assert float(found["rmse"]) == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-5)
    assert float(found["mae"]) == pytest.approx(np.abs(errors).mean(), rel=1e-5)


@pytest.mark.parametrize(
    "line", ["predict m.gbt data.csv -o out.csv", "train data.csv --target y --model n.gbt"]
)
def test_a_command_imports_neither_scikit_learn_nor_another_subcommand(line):
    save(y=QUANTITY)
    train("data.csv --target y")
    code = "import sys; from gbtrees.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, *line.split()]
    environment = os.environ | {"PYTHONPATH": str(Path(gbtrees.__file__).parents[1])}
    modules = subprocess.check_output(command, env=environment, text=True).split()
    assert [name for name in modules if ".cli.commands." in name] == [
        f"gbtrees.cli.commands.{line.split()[0]}"
    ]
    assert "sklearn" not in modules
    assert "scipy.linalg" not in modules  # whose own BLAS takes tens of megabytes


def test_info_describes_the_model():
    save(y=LABELS)
    train("data.csv --target y")
    text, facts = run("info m.gbt").out, json.loads(run("info m.gbt --json").out)
    assert "'high', 'low', 'mid'" in text and "category of 6 levels" in text
    assert (facts["target"], facts["trees"], facts["parameters"]["max_depth"]) == (["y"], 10, 6)
    kinds = {feature["name"]: feature["kind"] for feature in facts["features"]}
    assert (kinds["joined"], kinds["income"]) == ("datetime", "number")


def test_data_may_be_standard_input_or_a_folder_of_parquet_files(monkeypatch):
    save(y=QUANTITY)
    train("data.csv --target y")
    expected = run("predict m.gbt data.csv").out
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path("data.csv").read_bytes())))
    assert run("predict m.gbt -").out == expected
    Path("parts").mkdir()
    X[:100].to_parquet("parts/0.parquet")
    X[100:].to_parquet("parts/1.parquet")
    assert run("predict m.gbt parts").out == expected
