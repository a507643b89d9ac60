import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from inside import leaf_counts
from numpy.testing import assert_allclose, assert_array_equal
from samples import PRESETS, TASKS, fitted, mixed_frame, numbers, raw
from scipy import special

FRAME, Y = mixed_frame()


@pytest.fixture(scope="module", params=[(t, p) for t in TASKS for p in PRESETS], ids="-".join)
def model(request):
    task, preset = request.param
    return fitted(task, FRAME, Y, preset=preset, derived_features=preset == "auto")


def test_a_rows_prediction_does_not_depend_on_its_batch(model):
    frame = mixed_frame(9000, seed=1)[0]
    whole = raw(model, frame)
    for rows in (slice(1), slice(5, 37), slice(5, 38), slice(256), slice(8743, 9000)):
        assert_array_equal(raw(model, frame[rows]), whole[rows])


def test_a_dict_or_a_list_of_dicts_predicts_as_the_frame_does(model):
    expected, records = raw(model, FRAME), FRAME.to_dict("records")
    assert_array_equal(raw(model, records), expected)
    plain = FRAME.astype(object).where(FRAME.notna(), None).to_dict("records")
    for i in range(60):
        assert_array_equal(raw(model, records[i]), expected[i : i + 1])
        shuffled = {"extra": 1} | dict(reversed(plain[i].items()))
        assert_array_equal(raw(model, shuffled), expected[i : i + 1])


def test_a_dict_that_lacks_a_column_is_refused_by_name(model):
    with pytest.raises(ValueError, match="town"):
        model.predict(FRAME.drop(columns="town").iloc[0].to_dict())


def test_every_frame_library_predicts_alike_in_any_column_order(model):
    frame = FRAME[FRAME.columns[::-1]]
    for table in (frame, pl.from_pandas(frame), pa.Table.from_pandas(frame)):
        assert_array_equal(raw(model, table), raw(model, FRAME))


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function"])
def test_stages_end_at_the_prediction(model, method):
    assert hasattr(model, f"staged_{method}") == hasattr(model, method)
    if hasattr(model, method):
        stages = list(getattr(model, f"staged_{method}")(FRAME))
        assert len(stages) == model.n_iter_
        assert_array_equal(stages[-1], getattr(model, method)(FRAME))


@pytest.mark.parametrize("task", TASKS)
def test_each_stage_is_a_shorter_fit(task):
    options = {"n_bags": 2, "subsample": 0.7}
    model = fitted(task, FRAME, Y, n_estimators=4, **options)
    stages = list(getattr(model, "staged_decision_function", model.staged_predict)(FRAME))
    for n, stage in enumerate(stages, 1):
        assert_array_equal(stage, raw(fitted(task, FRAME, Y, n_estimators=n, **options), FRAME))


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_labels_probabilities_and_logits_agree(task):
    model = fitted(task, FRAME, Y)
    logits, found = model.decision_function(FRAME), model.predict_proba(FRAME)
    if task == "binary":
        logits = np.column_stack([np.zeros(len(logits)), logits])
    assert_allclose(found, special.softmax(logits, axis=1), rtol=1e-12)
    assert_array_equal(model.predict(FRAME), model.classes_[found.argmax(axis=1)])


@pytest.mark.parametrize("task", ["regression", "multiclass"])
@pytest.mark.parametrize("n_leaves", [256, 257, 700])
def test_large_trees_predict_alike_in_batches_rows_and_stages(task, n_leaves):
    X, y = numbers(4000, missing=0.1)
    y += np.random.default_rng(1).normal(0, 3, len(y))
    model = fitted(task, X, y, max_leaf_nodes=n_leaves, n_estimators=5, l2_regularization=0)
    assert max(leaf_counts(model)) == n_leaves
    whole = raw(model, X)
    assert_array_equal(np.concatenate([raw(model, part) for part in np.split(X, 200)]), whole)
    *_, last = getattr(model, "staged_decision_function", model.staged_predict)(X)
    assert_array_equal(last, whole)


def test_one_row_of_a_frame_is_read_as_a_dict():
    X, y = mixed_frame()
    model = fitted("regression", X, y)
    assert_array_equal(model.predict(X.iloc[3]), model.predict(X[3:4]))
    assert_array_equal(model.shap_values(X.iloc[3]).values, model.shap_values(X[3:4]).values)
