"""The flavour, against MLflow itself on a store in a temporary folder."""

import http.client
import json
import os
import socket
import sys
import threading
from importlib import metadata

import numpy as np
import pandas as pd
import pytest
import yaml
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score

import gbtrees
from gbtrees.cli.main import main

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


@pytest.mark.filterwarnings("ignore")
def test_autolog_keeps_the_model_of_each_fit_within_one_run(mlflow):
    gbtrees.mlflow.autolog(silent=True)
    try:
        with mlflow.start_run() as run:
            for depth in (1, 2):
                gbtrees.GBTreesClassifier(**QUICK | {"max_depth": depth}).fit(X, Y)
    finally:
        gbtrees.mlflow.autolog(disable=True)
    assert len(mlflow.get_run(run.info.run_id).outputs.model_outputs) == 2


@pytest.fixture(scope="module")
def model():
    return gbtrees.GBTreesClassifier(**QUICK).fit(X, Y)


def requirements_in(folder):
    lines = (folder / "requirements.txt").read_text().splitlines()
    conda = yaml.safe_load((folder / "conda.yaml").read_text())
    assert conda["dependencies"][-1]["pip"] == lines
    return [line for line in lines if not line.startswith("mlflow")]


def installed_from(record, monkeypatch):
    gbtrees.mlflow._mlflow("pyfunc")  # whose imports may change the class of a distribution
    kind = type(metadata.distribution("gbtrees"))
    read_text = kind.read_text

    def read(self, name):
        return record and json.dumps(record) if name == "direct_url.json" else read_text(self, name)

    monkeypatch.setattr(kind, "read_text", read)


@pytest.mark.parametrize(
    ("record", "source"),
    [
        ({"url": "file:///", "dir_info": {"editable": True}}, "file:///"),
        (
            {"url": "https://example.org/g.git", "vcs_info": {"vcs": "git", "commit_id": "a1"}},
            "git+https://example.org/g.git@a1",
        ),
        (
            {"url": "https://example.org/g.whl", "archive_info": {"hashes": {"sha256": "b2"}}},
            "https://example.org/g.whl#sha256=b2",
        ),
    ],
)
def test_the_default_requirement_is_where_this_install_came_from(
    mlflow, model, record, source, tmp_path, monkeypatch
):
    installed_from(record, monkeypatch)
    gbtrees.mlflow.save_model(model, tmp_path, extra_pip_requirements=["numpy"])
    assert requirements_in(tmp_path) == [f"gbtrees @ {source}", "numpy"]


@pytest.mark.parametrize("record", [None, {"url": "file:///no/such.whl", "archive_info": {}}])
def test_an_install_with_no_source_is_copied_and_never_named(
    mlflow, model, record, tmp_path, monkeypatch
):
    installed_from(record, monkeypatch)
    gbtrees.mlflow.save_model(model, tmp_path)
    lines = requirements_in(tmp_path)
    assert any(line.startswith("numpy") for line in lines)
    assert not any("gbtrees" in line for line in lines)
    assert (tmp_path / "code" / "gbtrees" / "mlflow.py").exists()


def test_requirements_come_from_a_file_or_a_conda_environment(mlflow, model, tmp_path):
    (tmp_path / "needs.txt").write_text("numpy>=1\n")
    gbtrees.mlflow.save_model(model, tmp_path / "a", pip_requirements=str(tmp_path / "needs.txt"))
    gbtrees.mlflow.save_model(model, tmp_path / "b", conda_env=str(tmp_path / "a" / "conda.yaml"))
    mlflow.models.update_model_requirements(str(tmp_path / "b"), "add", ["scipy"])
    assert requirements_in(tmp_path / "b") == ["numpy>=1", "scipy"]


def test_code_paths_are_importable_once_the_model_is_loaded(mlflow, model, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "house_rules.py").write_text("LIMIT = 3")
    gbtrees.mlflow.save_model(model, tmp_path / "m", code_paths=[str(tmp_path / "house_rules.py")])
    gbtrees.mlflow.load_model(tmp_path / "m")
    assert __import__("house_rules").LIMIT == 3


def test_an_example_gives_the_signature_types_that_still_allow_blanks(mlflow, model, tmp_path):
    typed = X.astype({"town": "str"})
    gbtrees.mlflow.save_model(model, tmp_path, input_example=typed[:9])
    served = mlflow.pyfunc.load_model(tmp_path)
    types = [column["type"] for column in served.metadata.signature.inputs.to_dict()]
    assert types == ["long", "double", "string", "datetime"]
    rows = typed.mask(RNG.random(X.shape) < 0.2)
    assert_array_equal(served.predict(rows), model.predict(rows))
    assert len(served.predict(typed[:0])) == 0


def test_evaluate_gets_probabilities(mlflow, model):
    with mlflow.start_run():
        uri = gbtrees.mlflow.log_model(model).model_uri
        result = mlflow.models.evaluate(
            uri, X.assign(y=Y), targets="y", model_type="classifier", evaluators="classifier"
        )
    assert result.metrics["roc_auc"] == pytest.approx(
        roc_auc_score(Y, model.predict_proba(X)[:, 1])
    )


def test_the_exposure_column_of_training_is_used(mlflow, tmp_path):
    rows = X.assign(years=RNG.uniform(0.1, 1, len(X)))
    rows.to_parquet(tmp_path / "rows.parquet")
    words = ["train", f"{tmp_path}/rows.parquet", "--target", "rooms", "--exposure", "years", "-q"]
    settings = ["--set", "loss=poisson", "--set", "preset=plain"]
    assert main([*words, "--model", f"{tmp_path}/m.gbt", *settings]) == 0
    model = gbtrees.load(tmp_path / "m.gbt")
    gbtrees.mlflow.save_model(model, tmp_path / "m")
    served = mlflow.pyfunc.load_model(tmp_path / "m")
    assert_allclose(served.predict(rows), model.predict(X, offset=0) * rows.years)
    with pytest.raises(mlflow.MlflowException, match="years"):
        served.predict(X)


@pytest.mark.parametrize("is_named", [True, False])
def test_an_offset_that_was_an_array_becomes_a_column(mlflow, is_named, tmp_path):
    rows = pd.DataFrame(RNG.normal(size=(99, 2))).add_prefix("x")
    offset = RNG.normal(size=99)
    given = rows if is_named else rows.to_numpy()
    model = gbtrees.GBTreesRegressor(**QUICK).fit(given, rows.x0, offset=offset)
    gbtrees.mlflow.save_model(model, tmp_path)
    served = mlflow.pyfunc.load_model(tmp_path)
    assert_array_equal(
        served.predict(rows.assign(offset=offset)), model.predict(given, offset=offset)
    )
    with pytest.raises(mlflow.MlflowException, match="offset"):
        served.predict(rows)
