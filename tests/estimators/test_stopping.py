import numpy as np
import pytest
from inside import assert_same_model, model_of
from numpy.testing import assert_allclose, assert_array_equal
from samples import (
    PRESETS,
    TASKS,
    estimator_for,
    fitted,
    mixed_frame,
    numbers,
    raw,
    target_for,
    weights_for,
)
from sklearn.metrics import log_loss, root_mean_squared_error

from gbtrees import GBTreesRegressor


def staged_losses(task, model, X, y, weights):
    if task == "regression":
        stages, metric = model.staged_predict(X), root_mean_squared_error
    else:
        stages, metric = model.staged_predict_proba(X), log_loss
    return [metric(y, stage, sample_weight=weights) for stage in stages]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_history_is_the_loss_after_each_round(task, is_weighted):
    X, y = numbers(missing=0.1)
    y = target_for(task, 100 * y)
    training, validation = (
        (X[rows], y[rows], weights_for(y[rows]) if is_weighted else None)
        for rows in (slice(400), slice(400, None))
    )
    extras = dict(zip(("X_val", "y_val", "sample_weight_val"), validation, strict=True))
    model = estimator_for(task).fit(*training, **extras)
    for name, rows in (("train", training), ("validation", validation)):
        assert_allclose(model.history_[name], staged_losses(task, model, *rows), rtol=1e-5)
    assert_array_equal(raw(model, X), raw(estimator_for(task).fit(*training), X))


def test_validation_rows_are_encoded_as_new_rows_will_be():
    (X, y), (X_val, y_val) = mixed_frame(), mixed_frame(seed=1)
    X_val.loc[:50, "town"] = "paris"
    model = estimator_for().fit(X, y, X_val=X_val[X.columns[::-1]], y_val=y_val)
    expected = staged_losses("regression", model, X_val, y_val, None)
    assert_allclose(model.history_["validation"], expected, rtol=1e-5)


@pytest.mark.parametrize("patience", [1, 7])
def test_stopping_on_x_val_keeps_the_trees_up_to_the_best_round(patience):
    (X, y), (X_val, y_val) = numbers(), numbers(seed=1)
    options = {"early_stopping": True, "n_iter_no_change": patience, "n_estimators": 500}
    model = estimator_for(learning_rate=0.8, **options).fit(X, y, X_val=X_val, y_val=y_val)
    losses = model.history_["validation"]
    assert model.n_iter_ == losses.argmin() + 1 == len(losses) - patience
    shorter = estimator_for(learning_rate=0.8, n_estimators=model.n_iter_).fit(X, y)
    assert_array_equal(model.predict(X_val), shorter.predict(X_val))


def test_the_defaults_stop_early_on_noise():
    X, y = numbers()[0], np.random.default_rng(1).normal(size=600)
    model = GBTreesRegressor(n_jobs=1).fit(X, y)
    assert len(model.history_["validation"]) < model.params_["n_estimators"]
    assert model.predict(numbers(seed=2)[0]).std() < 0.3


def test_a_member_trains_on_all_but_the_validation_fraction():
    model = fitted("regression", *numbers(), early_stopping=True, validation_fraction=0.3)
    assert model_of(model).covers[0] == 420


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("column", ["number", "category"])
def test_a_hold_out_by_groups_cannot_be_memorised(preset, column):
    rng, groups = np.random.default_rng(0), np.arange(2000) % 200
    X, y = rng.normal(size=(200, 1))[groups], rng.choice([-1.0, 1.0], 200)[groups]
    options = {"early_stopping": True, "validation_fraction": 0.25, "learning_rate": 0.5}
    options["categorical_features"] = [0] if column == "category" else "auto"
    model = estimator_for(preset=preset, n_estimators=25, **options)
    assert model.fit(X, y).history_["validation"].min() < 0.7
    names = [f"patient {group}" for group in groups]
    model.fit(X, y, groups=names)
    if preset == "auto" and column == "category":  # half of the held-out groups have a history
        assert model.predict(rng.normal(size=(200, 1))) == pytest.approx(0, abs=0.25)
    else:
        assert model.history_["validation"].min() > 0.9


def test_one_group_cannot_be_held_out():
    X, y = numbers()
    with pytest.raises(ValueError, match="early_stopping"):
        estimator_for(early_stopping=True).fit(X, y, groups=np.zeros(600))
    assert list(estimator_for(preset="auto").fit(X, y, groups=np.zeros(600)).history_) == ["train"]


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"X_val": np.zeros((2, 5))}, "y_val"),
        ({"y_val": [0, 1]}, "X_val"),
        ({"X_val": np.zeros((2, 4)), "y_val": [0, 1]}, "X_val"),
        ({"X_val": np.zeros((2, 5)), "y_val": [0]}, "y_val"),
        ({"X_val": np.zeros((2, 5)), "y_val": [0, 7]}, "y_val"),
        ({"X_val": np.zeros((1, 5)), "y_val": [0], "sample_weight_val": [-1]}, "sample_weight_val"),
        ({"groups": [1, 2]}, "groups"),
    ],
)
def test_bad_validation_data_is_refused_by_name(extras, message):
    X, y = numbers()
    with pytest.raises(ValueError, match=message):
        estimator_for("binary").fit(X, (y > 0).astype(int), **extras)


@pytest.mark.parametrize("preset", PRESETS)
def test_verbose_shows_a_bar_and_changes_nothing_else(capsys, preset):
    X, y = numbers()
    options = {"preset": preset, "early_stopping": True, "n_bags": 2, "n_jobs": 2}
    quiet = fitted("regression", X, y, **options)
    assert capsys.readouterr() == ("", "")
    assert_same_model(fitted("regression", X, y, verbose=1, **options), quiet)
    out, err = capsys.readouterr()
    assert not out
    assert all(text in err.split("\r")[-1] for text in ("20/20", "train=", "validation="))
