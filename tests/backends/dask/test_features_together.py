"""Text, time order and the best preset in one model, from every source and to every use."""

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow.dataset as ds
from inside import assert_same_model
from numpy.testing import assert_allclose, assert_array_equal
from partitioning import cut, fit_both
from sklearn.base import clone

import gbtrees
from gbtrees.data.disk import spool


def visits(n_rows):
    rng = np.random.default_rng(0)
    is_fine, shop, size = rng.random(n_rows) < 0.5, rng.integers(0, 30, n_rows), rng.random(n_rows)
    X = pd.DataFrame(
        {
            "day": pd.date_range("2023-01-01", periods=n_rows),
            "note": [
                f"a {'fine' if fine else 'poor'} visit, number {i}"
                for i, fine in enumerate(is_fine)
            ],
            "shop": [f"s{i}" for i in shop],
            "size": size,
        }
    )
    trend = np.arange(n_rows) / 100
    return X, pd.Series(3 * is_fine + shop % 3 + size + trend + 0.1 * rng.normal(size=n_rows))


def test_memory_disk_and_a_cluster_give_one_model_that_exports_and_learns(
    on, tmp_path, monkeypatch
):
    X, y = visits(1000)
    past, later = {"X": X[:800], "y": y[:800]}, X[900:]
    estimator = gbtrees.GBTreesRegressor(preset="best", n_estimators=12, n_bags=2)
    model = fit_both(estimator, on(2), past, X=cut(X[:800], 300), y=cut(y[:800], 300))
    assert model.time_column_ == "day" and model.forecast_ is not None

    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 3000)
    X[:800].assign(y=y).to_parquet(tmp_path / "past.parquet")
    assert_same_model(clone(estimator).fit(ds.dataset(tmp_path / "past.parquet"), "y"), model)

    model.set_params(cluster=None).partial_fit(X[800:900], y[800:900]).save(tmp_path / "model.gbt")
    expected = model.predict(later)
    # Trees alone would be 1.5 short, on average. The forecast's slope is damped.
    assert np.sqrt(np.mean((expected - y[900:]) ** 2)) < 1.25
    assert_array_equal(gbtrees.load_predictor(tmp_path / "model.gbt").predict(later), expected)
    shap = model.shap_values(later[:5])
    assert_allclose(shap.base_values + shap.values.sum(axis=1), expected[:5], atol=1e-3)

    seconds = (later[["day"]] - pd.Timestamp(0)) / pd.Timedelta(seconds=1)
    inputs = {name: later[[name]].to_numpy(object) for name in ("note", "shop")}
    inputs |= {"day": seconds.to_numpy(), "size": later[["size"]].to_numpy()}
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    # The graph adds the trend in float64, so the gap grows with the prediction.
    assert_allclose(session.run(None, inputs)[0][:, 0], expected, rtol=2e-5)
