"""Every kind of model gives the same predictions by every route. New ones join the two lists."""

import pickle
from functools import cache, partial, update_wrapper

import numpy as np
import pandas as pd
import pytest
import second_release_fixtures as tables
from export_runs import DIALECTS, run_c, run_sql
from inside import model_of
from numpy.testing import assert_allclose
from onnx_runs import run_onnx
from sample_tasks import KINDS, task

import gbtrees
from gbtrees.cli.main import main


def of_task(kind, **options):
    model, X, y, more = task(kind, **{"preset": "auto"} | options)
    return model.fit(X, y, **more), task(kind, n_rows=20, seed=1)[1]


def of_table(kind):
    return tables.fitted(kind), tables.new_rows(kind)


def with_two_readings():
    X, y = tables.rows_of("sets")
    X = X.assign(a=X["a"].map(lambda a: "<-1" if a < -1 else f"{a:.2f}"))
    X["layout"] = [f"{n} bed" for n in np.digitize(y, [0, 5, 10])]
    return tables.estimator_for("sets").fit(X[30:], y[30:]), X[:30].replace("2 bed", "7 bed")


def of_loss(loss):
    model, X, y, _ = task("poisson", preset="auto")
    return model.set_params(loss=loss).fit(X, y), task("poisson", n_rows=20, seed=1)[1]


def with_entities(has_groups):
    """Numbered items and named customers, of which some of the new rows have new ones."""
    rng = np.random.default_rng(0)
    item = rng.integers(300, size=1500)
    customer = rng.integers(150, size=1500)
    X = pd.DataFrame({"item": item * 7.0, "customer": [f"c{n:x}" for n in customer]})
    X.loc[::25, "item"] = np.nan
    y = rng.normal(size=300)[item] + rng.normal(size=150)[customer]
    model = gbtrees.GBTreesRegressor(n_estimators=20, n_bags=2, text_features=None)
    rows = X[:30].copy()
    rows.loc[::3, "item"] += 1
    rows.loc[::4, "customer"] = "new"
    return model.fit(X, y, groups=customer if has_groups else None), rows


def with_equal_columns():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(1030, 3)), columns=[*"abc"])
    X.loc[::5, "b"] = X["a"]
    model = gbtrees.GBTreesRegressor(n_estimators=20, n_bags=4)
    model.fit(X[30:], X["c"][30:] + 3 * (X["a"] == X["b"])[30:])
    assert "distance" in {block.kind for block in model_of(model).features.blocks}
    return model, X[:30].mask(np.eye(30, 3, dtype=bool))


def compressed():
    model, rows = of_task("squared_error")
    return model.compress(*task("squared_error")[1:3]), rows


# Each returns a fitted estimator, and some new rows.
MODELS = {
    **{kind: partial(of_task, kind) for kind in KINDS},
    **{kind: partial(of_table, kind) for kind in tables.KINDS},
    "plain": partial(of_task, "multiclass", preset="plain"),
    "monotone": partial(of_task, "squared_error", monotonic_cst={"income": 1}),
    **{loss: partial(of_loss, loss) for loss in ("student_t", "lognormal", "zero_inflated_gamma")},
    "ordinal": partial(of_task, "multiclass", loss="ordinal", scoring="kappa"),
    "compressed": compressed,
    "equal columns": with_equal_columns,
    "two readings": with_two_readings,
    "entities": partial(with_entities, has_groups=False),
    "entities in groups": partial(with_entities, has_groups=True),
}


@cache
def fitted(name):
    return MODELS[name]()


def estimates(model, rows):
    """Probabilities of a classifier, or else predictions."""
    return model.predict_proba(rows) if hasattr(model, "classes_") else model.predict(rows)


def saved_and_loaded(model, rows):
    model.save("model.gbt")
    return estimates(gbtrees.load("model.gbt"), rows)


def pickled(model, rows):
    return estimates(pickle.loads(pickle.dumps(model)), rows)


def one_row_at_a_time(model, rows):
    return np.concatenate([estimates(model, rows[i : i + 1]) for i in range(len(rows))])


def last_stage(model, rows):
    staged = model.staged_predict_proba if hasattr(model, "classes_") else model.staged_predict
    return list(staged(rows))[-1]


def shap_total(model, rows):
    explanation = model.shap_values(rows)
    raw = explanation.base_values + explanation.values.sum(axis=1)
    task = model_of(model).task
    raw = raw.reshape(len(rows), -1)
    return task.output.inverse_link(raw) if hasattr(model, "classes_") else task.predictions(raw)


def onnx(model, rows):
    return run_onnx(model.to_onnx(), rows)[-1]


def compiled_c(model, rows):
    return run_c(model, rows)[1]


def sql(dialect, model, rows):
    if model_of(model).schema.texts:
        with pytest.raises(ValueError, match="text model"):
            model.to_sql("rows", dialect=dialect)
        pytest.skip("SQL refuses a text model")
    result = run_sql(model, rows, dialect)
    return result.filter(
        like="probability" if hasattr(model, "classes_") else "prediction"
    ).to_numpy(float)


def predictor_on_records(model, rows):
    model.save("model.gbt")
    predictor = gbtrees.load_predictor("model.gbt")
    return np.concatenate([estimates(predictor, record) for record in rows.to_dict("records")])


def command(model, rows):
    model.save("model.gbt")
    rows.to_csv("rows.csv", index=False)
    options = ["--probabilities"] if hasattr(model, "classes_") else []
    assert main(["predict", "model.gbt", "rows.csv", "-o", "predictions.csv", *options]) == 0
    written = pd.read_csv("predictions.csv").to_numpy()
    has_second_class_only = options and written.shape[1] == 1
    return np.c_[1 - written, written] if has_second_class_only else written


SQL_ROUTES = [update_wrapper(partial(sql, dialect), sql) for dialect in DIALECTS]
ROUTES = [
    saved_and_loaded,
    pickled,
    one_row_at_a_time,
    last_stage,
    shap_total,
    onnx,
    compiled_c,
    *SQL_ROUTES,
    predictor_on_records,
    command,
]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", MODELS)
def test_every_route_gives_the_same_prediction(name, route, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, rows = fitted(name)
    expected = estimates(model, rows).reshape(len(rows), -1)
    found = np.reshape(route(model, rows), expected.shape)
    # These add in float64 some of what a prediction adds in float32.
    tolerances = {shap_total: 1e-5} | dict.fromkeys([onnx, compiled_c, *SQL_ROUTES], 1e-6)
    tolerance = tolerances.get(route, 1e-12)
    assert_allclose(found, expected, rtol=tolerance, atol=tolerance * abs(expected).max())
