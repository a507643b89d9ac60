"""A model that was trained with an exposure or offset column uses it on every route."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from export_runs import run_c, run_sql
from numpy.testing import assert_allclose
from onnx_runs import run_onnx

import gbtrees
from gbtrees.cli.main import main

RNG = np.random.default_rng(0)
X = pd.DataFrame({"age": RNG.integers(18, 80, 300), "years": RNG.uniform(0.05, 1, 300)})
CLAIMS = RNG.poisson(X.years * 200 / X.age)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("claims")
    X.assign(claims=CLAIMS).to_csv(folder / "rows.csv", index=False)
    words = ["train", f"{folder}/rows.csv", "--target", "claims", "--exposure", "years", "-q"]
    settings = ["--set", "loss=poisson", "--set", "n_estimators=9"]
    assert main([*words, "--model", f"{folder}/model.gbt", *settings]) == 0
    return folder / "model.gbt"


def shap_total(model):
    explanation = model.shap_values(X)
    return np.exp(explanation.base_values + explanation.values.sum(axis=1))


def on_dask(model):
    import dask.dataframe as dd

    return model.predict(dd.from_pandas(X, 2)).compute(scheduler="sync")


ROUTES = {
    "frame": lambda model: model.predict(X),
    "records": lambda model: model.predict(X.to_dict("records")),
    "source": lambda model: model.predict(ds.dataset(pa.table(X))),
    "dask": on_dask,
    "stages": lambda model: list(model.staged_predict(X))[-1],
    "shap": shap_total,
    "onnx": lambda model: run_onnx(model.to_onnx(), X)[0][:, 0],
    "sql": lambda model: run_sql(model, X, "sqlite")["prediction"],
    "c": lambda model: run_c(model, X)[1][:, 0],
}


@pytest.mark.parametrize("route", ROUTES)
def test_the_exposure_is_read_from_its_column(path, route):
    model = gbtrees.load(path)
    rates = model.predict(X[["age"]], offset=0)
    assert_allclose(ROUTES[route](model), rates * X.years, rtol=1e-5)


@pytest.mark.parametrize("rows", [X[["age"]], X[["age"]].to_numpy(), {"age": 30}])
def test_rows_without_the_column_are_refused(path, rows):
    with pytest.raises(ValueError, match="exposure column 'years'"):
        gbtrees.load_predictor(path).predict(rows)


@pytest.mark.parametrize("years", [0, None])
def test_an_exposure_must_be_above_zero(path, years):
    with pytest.raises(ValueError, match=r"'years' holds (0|a blank) in row 0"):
        gbtrees.load_predictor(path).predict({"age": 30, "years": years})


def test_a_fit_remembers_the_column_of_a_source_that_held_the_offset():
    rows = X.assign(years=np.log(X.years))
    source = ds.dataset(pa.table(rows.assign(claims=CLAIMS)))
    model = gbtrees.GBTreesRegressor(loss="poisson", preset="plain", n_estimators=9)
    model.fit(source, "claims", offset="years")
    assert_allclose(model.predict(rows), model.predict(rows, offset=rows.years))
