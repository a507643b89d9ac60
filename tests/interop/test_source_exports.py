"""Exported SQL, in real databases, and exported C give what the estimator gives."""

import os
import sqlite3
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from export_runs import DIALECTS, STRICT_C, database_of, run_c, run_sql
from inside import model_of
from numpy.testing import assert_allclose, assert_array_equal
from onnx_runs import run_onnx
from samples import TASKS, estimator_for, fitted, mixed_frame, numbers

from benchmarks.suite import read_table, read_tasks
from gbtrees import GBTreesClassifier, GBTreesRegressor

TARGETS = ["c", *DIALECTS]
SUITE = Path(os.environ.get("GBTREES_TEST_SUITE") or Path(__file__).parents[3] / "shared/suite")
SUITE_TABLES = list(read_tasks(SUITE)) if (SUITE / "index.csv").exists() else []
if not os.environ.get("GBTREES_TEST_SUITE"):  # all of them take minutes
    SUITE_TABLES = [name for name in SUITE_TABLES if name in ("abalone", "german_credit")]
HOSTILE = [
    "it's",
    'a "b"',
    "--x",
    "/* y",
    "*/ z",
    "back\\",
    "a\nb",
    "??/",
    "%s ?",
    "';DROP TABLE t;",
    "東京",
]


def estimates(model, X, **options):
    method = getattr(model, "predict_proba", model.predict)
    return method(X, **options).reshape(len(X), -1)


def exported(target, model, X, **options):
    if target == "c":
        return run_c(model, X, **options)[1]
    result = run_sql(model, X, target, **options)
    return result.filter(
        like="probability" if hasattr(model, "classes_") else "prediction"
    ).to_numpy(float)


def assert_agrees(target, model, X):
    assert_allclose(exported(target, model, X), estimates(model, X), rtol=1e-9, atol=1e-12)


def by_level(column):
    """A target that tells every level, and the blanks, from all others."""
    codes = pd.factorize(column, use_na_sentinel=False)[0]
    return np.random.default_rng(0).permutation(codes.max() + 1)[codes].astype(float)


@pytest.mark.parametrize("name", SUITE_TABLES)
def test_the_default_model_of_a_real_table_agrees_everywhere(name):
    table = read_table(SUITE, name)
    X = table.X.rename(columns=lambda column: column.replace("_maxis", "_minor"))  # and "_Maxis"
    cls = GBTreesRegressor if table.task == "regression" else GBTreesClassifier
    is_new = np.arange(len(X)) % (len(X) // 200) == 0
    model = cls().fit(X[~is_new], table.y[~is_new])
    expected = estimates(model, X[is_new])
    for target in TARGETS:
        assert_allclose(exported(target, model, X[is_new]), expected, rtol=1e-5, err_msg=target)


@pytest.mark.parametrize("task", TASKS)
def test_a_raw_frame_agrees_with_unseen_levels_and_new_blanks(task):
    model = fitted(task, *mixed_frame(), preset="auto", n_estimators=40)
    X = mixed_frame(200, seed=1)[0].astype({"shop": object, "noise": float})
    X.loc[::7, ["town", "shop", "plan"]] = "new"
    X.loc[::11, ["shop", "plan", "noise"]] = None
    for target in TARGETS:
        assert_agrees(target, model, X)


@pytest.mark.parametrize("target", TARGETS)
def test_many_trees_are_rounded_as_predict_rounds_them(target):
    X, y = numbers(100, missing=0.1)
    X = pd.DataFrame(X).add_prefix("x")
    assert_agrees(target, fitted("regression", X, np.exp(y), n_estimators=600, max_depth=2), X)


@pytest.mark.parametrize("target", TARGETS)
def test_values_on_and_beside_an_edge_go_the_same_way(target):
    X = pd.DataFrame({"x": 0.1 + np.arange(200) * 1e-3})
    model = fitted("regression", X, np.sin(np.arange(200)), n_estimators=40)
    edges = model_of(model).features.edges
    probes = [edges, np.nextafter(edges, np.inf), np.nextafter(edges, 0), [np.inf, -np.inf, np.nan]]
    assert_agrees(target, model, pd.DataFrame({"x": np.concatenate(probes)}))


def test_derived_features_agree_on_zeros_and_infinities():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(1, 9, (2000, 2)), columns=["a", "b"])
    model = fitted("regression", X, X.a / X.b + X.a * X.b / 9, preset="auto", n_estimators=30)
    assert "arithmetic" in {block.kind for block in model_of(model).features.blocks}
    odd = [0.0, -0.0, np.inf, -np.inf, np.nan, -7.0, 3.0]
    for target in TARGETS:
        assert_agrees(target, model, pd.DataFrame([{"a": a, "b": b} for a in odd for b in odd]))


@pytest.mark.parametrize(
    "values",
    [
        pd.Series(["blå", "東京", "Aa", "AA", "owner", "owner ", None], dtype="str"),
        pd.Series([3, 10, -1], dtype="category"),
        pd.Series([3.0, 0.1, None], dtype="category"),
        pd.Series([True, False], dtype="category"),
        pd.Series([True, False, None], dtype="boolean"),
        pd.Series([2**62, 2**62 + 1, 2**62 + 2, 2**62 + 3, -(2**63) + 1, None], dtype="Int64"),
        pd.Series(pd.to_timedelta([1, 2, 3, -5, None], unit="us")),
        pd.Series(pd.date_range("1969-12-31 23:59:59.999998", periods=5, freq="us")),
        pd.Series(pd.date_range("2024-03-31", periods=5, freq="h", tz="Europe/Oslo")),
    ],
    ids=lambda values: str(values.dtype),
)
def test_each_type_of_column_is_told_apart_as_in_predict(values):
    X = pd.concat([values] * 30, ignore_index=True).to_frame("value")
    model = fitted("regression", X, by_level(X["value"]), n_estimators=30)
    assert len(set(model.predict(X))) >= len(values) - 1
    for target in TARGETS:
        assert_agrees(target, model, X[: len(values)])


@pytest.mark.parametrize("target", TARGETS)
def test_a_level_is_found_in_the_spellings_that_predict_knows(target):
    X = pd.DataFrame({"town": ["Oslo", "Århus", "Aa", "AA", None] * 30})
    model = fitted("regression", X, by_level(X["town"]))
    texts = ["oSLo", " Oslo\t", "ÅRHUS", "århus", "A\u030arhus", "Aa ", "AA ", "", "NA", "Lima"]
    assert_agrees(target, model, pd.DataFrame({"town": texts}))


@pytest.mark.parametrize("words", [("yes", "no"), ("N", "Y"), ("t", "f"), ("Yes", None)])
def test_a_yes_that_became_a_boolean_is_still_that_level(words):
    """DuckDB's `read_csv` makes booleans of such a column."""
    X = pd.DataFrame({"owns": list(words) * 30})
    model = fitted("regression", X, by_level(X["owns"]))
    expected = estimates(model, X[:2])
    truths = [word and word[0] in "yYt" for word in words]
    booleans = pd.DataFrame({"owns": pd.array(truths, "boolean")})
    assert expected[0] != expected[1]
    assert_array_equal(estimates(model, booleans), expected)
    assert_array_equal(model.predict({"owns": truths[0]}), expected[0])
    assert_allclose(run_onnx(model.to_onnx(), booleans.astype(str))[0], expected, rtol=1e-6)
    for target in TARGETS:
        assert_allclose(exported(target, model, booleans), expected, err_msg=target)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_time_without_a_zone_is_by_the_clock_of_fit(dialect):
    X = pd.DataFrame({"at": pd.date_range("2024-03-20", periods=600, freq="h", tz="Europe/Oslo")})
    model = fitted("regression", X, np.arange(600) % 24.0, preset="auto", time_column=None)
    assert_agrees(dialect, model, X.assign(at=X["at"].dt.tz_localize(None))[::7])
    assert_agrees(dialect, model, X.assign(at=X["at"].dt.tz_convert("Asia/Tokyo"))[::7])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_table_of_texts_gives_the_typed_answers(dialect):
    X, y = mixed_frame()
    X["is_new"] = y > 2
    model = fitted("regression", X, y)
    texts = X[:50].astype(object).map(str, na_action="ignore")
    texts[["income", "joined"]] = texts[["income", "joined"]].fillna("")
    assert_allclose(exported(dialect, model, texts), estimates(model, X[:50]), rtol=1e-9)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(("column", "text"), [("income", "12 kg"), ("joined", "01/02/2023")])
def test_a_text_that_the_database_would_misread_is_an_error(dialect, column, text):
    X, y = mixed_frame()
    model = fitted("regression", X, y, n_estimators=30)
    with pytest.raises(Exception, match=text):
        run_sql(model, X[:3].assign(**{column: text}), dialect)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_an_absent_column_is_an_error(dialect):
    X, y = mixed_frame()
    with pytest.raises(Exception, match="town"):
        run_sql(fitted("regression", X, y), X.drop(columns="town"), dialect)


@pytest.mark.parametrize("target", TARGETS)
def test_names_and_levels_stay_text(target):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({name: rng.choice(HOSTILE, 400) for name in HOSTILE}).astype("category")
    y = np.array(HOSTILE)[sum(X[name].cat.codes for name in X) % 3]
    model = estimator_for("labels").fit(X, y)
    if target == "c":
        returned, probabilities = run_c(model, X)
        labels = model.classes_[returned]
    else:
        result = run_sql(model, X, target, table='gbtrees_step0"; --', keep=HOSTILE[:2])
        assert list(result) == [
            *HOSTILE[:2],
            "prediction",
            *(f"probability_{x}" for x in sorted(set(y))),
        ]
        labels = result["prediction"]
        probabilities = result.iloc[:, 3:]
    assert_array_equal(labels, model.predict(X))
    assert_allclose(probabilities, model.predict_proba(X), rtol=1e-9)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_kept_columns_come_first_under_their_own_names(dialect):
    X, y = mixed_frame()
    model = fitted("binary", X, y)
    rows = X.assign(Prediction=np.arange(len(X))).rename(columns={"town": "city"})
    result = run_sql(model, rows, dialect, keep=["Prediction", "plan"], rename={"town": "city"})
    assert list(result) == ["Prediction", "plan", "prediction_", "probability_0", "probability_1"]
    assert_array_equal(result["Prediction"], rows["Prediction"])
    assert_array_equal(result["prediction_"], model.predict(X))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_query_can_make_a_view_of_a_table_in_a_schema(dialect):
    X, y = mixed_frame()
    model = fitted("regression", X, y)
    schema = "pg_temp" if dialect == "postgresql" else "main"
    with database_of(dialect, X) as database:
        query = model.to_sql(f"{schema}.rows", dialect=dialect)
        database.execute(f"CREATE TEMPORARY VIEW scores AS {query}")
        ((total,),) = database.execute("SELECT sum(prediction) FROM scores").fetchall()
    assert total == pytest.approx(model.predict(X).sum())


def test_sqlite_agrees_in_a_database_of_utf_16():
    X, y = mixed_frame()
    model = fitted("regression", X, y)
    database = sqlite3.connect(":memory:")
    database.execute("PRAGMA encoding = 'UTF-16'")
    X.to_sql("rows", database)
    found = pd.read_sql(model.to_sql("rows", dialect="sqlite"), database)
    database.close()
    assert_allclose(found["prediction"], model.predict(X), rtol=1e-9)


@pytest.mark.parametrize("target", TARGETS)
def test_an_offset_is_added_before_the_link(target):
    X, y = mixed_frame()
    offset = np.random.default_rng(0).normal(size=len(X))
    model = estimator_for(loss="poisson").fit(X, np.exp(y / 4), offset=offset)
    options = {"offset": True if target == "c" else "offset_0"}
    found = exported(target, model, X.assign(offset_0=offset), **options)
    assert_allclose(found, estimates(model, X, offset=offset), rtol=1e-9)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("growth", [1.0, 1.02], ids=["full", "lopsided"])
def test_a_very_deep_tree_agrees(target, growth):
    X = pd.DataFrame({"high": np.arange(2048) // 64, "low": np.arange(2048) % 64})
    y = np.arange(2048) * growth ** np.arange(2048)
    settings = {"max_depth": None, "max_leaf_nodes": 2048, "l2_regularization": 0}
    model = fitted("regression", X, y, n_estimators=2, leaf_update="newton", **settings)
    assert model.trees_to_dataframe()["depth"].max() > 10
    assert_agrees(target, model, X[::9])


@pytest.mark.parametrize("target", TARGETS)
def test_a_model_without_splits_gives_its_constant(target):
    X = mixed_frame(50)[0]
    assert_agrees(target, fitted("regression", X, np.full(50, 2.5)), X)


@pytest.mark.parametrize("style", ["words", "characters", "tags"])
def test_c_reads_a_text_as_predict_does(style):
    rng = np.random.default_rng(0)
    words = [
        "Late",
        "café",
        "CAFE\u0301",
        "東京",
        "ok!",
        "-3.25",
        "x" * 40,
        "12345678901234567.5",
        "😀",
    ]
    chosen = [list(rng.choice(words, 2 if style == "characters" else 60)) for _ in range(400)]
    cells = [row[:3] for row in chosen] if style == "tags" else list(map("  ".join, chosen))
    X = pd.DataFrame({"note": [*cells, None]})
    y = np.append(
        rng.normal(size=400) + [("Late" in row[:2]) + len(row[0]) / 9 for row in chosen], 0
    )
    model = fitted("regression", X, y, text_features=["note"], n_estimators=30)
    assert model_of(model).schema.texts[0].style == style
    assert_agrees("c", model, pd.concat([X, pd.DataFrame({"note": ["", " ", "ж", "Late|ok!"]})]))


def test_two_models_link_into_one_program(tmp_path):
    X, y = numbers()
    models = {"low": fitted("regression", X, y), "high": fitted("regression", X, y + 9)}
    for name, model in models.items():
        (tmp_path / f"{name}.c").write_text(model.to_c(name=name))
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        int low_predict(const double *, const char *const *, double *);
        int high_predict(const double *, const char *const *, double *);
        int main(void) {
            double row[] = {1, 2, 3, 4, 5}, results[2];
            low_predict(row, NULL, results);
            high_predict(row, NULL, results + 1);
            return printf("%.17g %.17g", results[0], results[1]) < 0;
        }
    """)
    subprocess.run(["cc", *STRICT_C, "low.c", "high.c", "main.c", "-lm"], cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "a.out"], text=True)
    expected = [model.predict([[1, 2, 3, 4, 5]])[0] for model in models.values()]
    assert_allclose(list(map(float, printed.split())), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dialect": "oracle"}, "dialect must be"),
        ({"table": ""}, "table must name"),
        ({"keep": [1]}, "keep must be"),
        ({"rename": {"tonw": "city"}}, "'tonw', which is not a column"),
        ({"rename": {"town": "Income"}}, r"cannot tell apart the columns \['Income', 'income'\]"),
        ({"rename": {"town": "a\0b"}}, "cannot hold the text"),
        ({"offset": ["a", "b"]}, "offset must name 1"),
    ],
)
def test_what_sql_cannot_take_is_named(arguments, message):
    model = fitted("regression", *mixed_frame())
    with pytest.raises((TypeError, ValueError), match=message):
        model.to_sql(**{"table": "rows", "dialect": "sqlite"} | arguments)


def test_a_name_for_c_must_be_an_identifier():
    with pytest.raises(ValueError, match="identifier"):
        fitted("regression", *numbers()).to_c(name="a(); b")
