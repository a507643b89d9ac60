"""What holds for any loss, table and parameters."""

import pickle

import numpy as np
from drawn_fits import fit_naively, fits
from hypothesis import given, settings
from hypothesis import strategies as st
from inside import assert_same_model
from numpy.testing import assert_allclose, assert_array_equal
from sample_tasks import KINDS
from samples import mixed_frame, raw
from sklearn.base import clone

import gbtrees

STORABLE = [kind for kind in KINDS if not kind.startswith("own")]


@given(fits())
def test_the_kernels_give_the_naive_boosters_model(fit):
    model, arguments = fit
    assert_same_model(model.fit(**arguments), fit_naively(model, arguments), 1e-12)


@settings(max_examples=40)
@given(fits(STORABLE), st.lists(st.sampled_from(["partial_fit", "compress"]), max_size=2))
def test_a_loaded_model_predicts_and_learns_as_the_saved_one(tmp_path_factory, fit, steps):
    (model, arguments), path = fit, tmp_path_factory.getbasetemp() / "drawn.gbt"
    model.fit(**arguments)
    for step in [*steps, "partial_fit"]:
        model.save(path)
        loaded = gbtrees.load(path)
        assert_array_equal(raw(loaded, arguments["X"]), raw(model, arguments["X"]))
        assert_same_model(getattr(loaded, step)(**arguments), getattr(model, step)(**arguments))


@settings(max_examples=40)
@given(fits(STORABLE), st.integers(1, 3))
def test_a_warm_start_equals_one_long_fit(fit, n_more):
    model, arguments = fit
    longer = clone(model).set_params(n_estimators=model.n_estimators + n_more).fit(**arguments)
    model = pickle.loads(pickle.dumps(model.fit(**arguments)))
    model.set_params(n_estimators=longer.n_estimators, warm_start=True)
    assert_same_model(model.fit(**arguments), longer)


@settings(max_examples=10)
@given(
    seed=st.integers(0, 99),
    n_levels=st.sampled_from([3, 40, 300]),
    policy=st.sampled_from(["depthwise", "leafwise", "oblivious"]),
    n_units=st.sampled_from([0, 16]),
)
def test_every_route_agrees_on_sets_words_and_units(
    tmp_path_factory, seed, n_levels, policy, n_units
):
    (X, y), path = mixed_frame(900, seed), tmp_path_factory.getbasetemp() / "routes.gbt"
    level = np.random.default_rng(seed).integers(0, n_levels, len(y))
    X["code"], y = [f"c{i}" for i in level], y + 3 * (level % 3)
    X["note"] = [f"a {'fine' if own > 4 else 'poor'} visit, number {i}" for i, own in enumerate(y)]
    options = {"preset": "plain", "n_estimators": 8, "early_stopping": True, "grow_policy": policy}
    model = gbtrees.GBTreesRegressor(variants=[{}, {"hidden_units": n_units}], **options)
    model.fit(X[:700], y[:700]).partial_fit(X[700:800], y[700:800]).save(path)
    rows, predictor = X[600:].assign(code=X["code"].mask(level == 1)), gbtrees.load_predictor(path)
    expected, shap = model.predict(rows), model.shap_values(rows[:5])
    assert_array_equal(predictor.predict(rows), expected)
    assert_array_equal(
        [predictor.predict(row)[0] for row in rows[:9].to_dict("records")], expected[:9]
    )
    assert_array_equal([*model.staged_predict(rows)][-1], expected)
    assert_allclose(shap.base_values + shap.values.sum(axis=1), expected[:5], atol=1e-3)
