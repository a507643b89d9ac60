"""The flavour, against MLflow itself on a store in a temporary folder."""

import http.client
import json
import os
import socket
import threading

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gbtrees

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "rooms": RNG.integers(1, 6, 300),
        "area": np.where(RNG.random(300) < 0.2, np.nan, RNG.random(300)),
        "town": pd.Categorical(RNG.choice(["bern", "oslo", None], 300)),
        "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(0, 99, 300), "D"),
    }
)
Y = np.where(X.rooms + (X.town == "oslo") > 3, "dear", "cheap")
QUICK = {"n_estimators": 20, "n_bags": 1, "time_column": None}


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    import mlflow

    folder = tmp_path_factory.mktemp("store")
    mlflow.set_tracking_uri(f"sqlite:///{folder}/runs.db")
    mlflow.set_experiment(experiment_id=mlflow.create_experiment("own", folder.as_uri()))
    return mlflow


def test_a_model_is_logged_loaded_and_served(mlflow):
    import uvicorn
    from mlflow.pyfunc import scoring_server

    model = gbtrees.GBTreesClassifier(**QUICK).fit(X, Y)
    with mlflow.start_run():
        info = gbtrees.mlflow.log_model(model, input_example=X[:3], registered_model_name="prices")
    assert info.signature.inputs.input_names() == list(X)
    assert_array_equal(
        gbtrees.mlflow.load_model("models:/prices/1").predict_proba(X), model.predict_proba(X)
    )
    served = mlflow.pyfunc.load_model(info.model_uri)
    assert_array_equal(served.predict(X), model.predict(X))
    with pytest.raises(mlflow.MlflowException, match="rooms"):
        served.predict(X.drop(columns="rooms"))

    records = json.loads(X[:40].to_json(orient="records", date_format="iso"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(scoring_server.init(served), log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        connection = http.client.HTTPConnection(*listener.getsockname(), timeout=60)
        for method in ("predict_proba", "decision_function"):
            body = json.dumps({"dataframe_records": records, "params": {"method": method}})
            connection.request("POST", "/invocations", body, {"Content-Type": "application/json"})
            reply = json.load(connection.getresponse())
            assert_allclose(reply["predictions"], getattr(model, method)(X[:40]), rtol=1e-6)
        connection.close()
        server.should_exit = True
        thread.join()


def test_a_model_of_an_array_is_served(mlflow, tmp_path):
    numbers = RNG.normal(size=(200, 3))
    model = gbtrees.GBTreesRegressor(**QUICK).fit(numbers, numbers[:, 0])
    gbtrees.mlflow.save_model(model, tmp_path / "model")
    assert_array_equal(
        mlflow.pyfunc.load_model(tmp_path / "model").predict(numbers), model.predict(numbers)
    )


def test_autolog_records_parameters_curves_and_the_model_until_it_is_disabled(mlflow):
    gbtrees.mlflow.autolog()
    try:
        model = gbtrees.GBTreesClassifier(**QUICK).fit(X, Y)
    finally:
        gbtrees.mlflow.autolog(disable=True)
    run = mlflow.last_active_run()
    assert run.data.params["max_depth"] == str(model.params_["max_depth"])
    curve = mlflow.MlflowClient().get_metric_history(run.info.run_id, "validation_loss")
    assert_allclose(
        [one.value for one in sorted(curve, key=lambda one: one.step)], model.history_["validation"]
    )
    loaded = gbtrees.mlflow.load_model(f"runs:/{run.info.run_id}/model")
    assert_array_equal(loaded.predict(X), model.predict(X))
    gbtrees.GBTreesClassifier(**QUICK).fit(X, Y)
    assert mlflow.last_active_run().info.run_id == run.info.run_id
