"""The recipe decides everything at the start, and a checkpoint keeps what it decided."""

import json
from dataclasses import asdict, fields, is_dataclass, replace

import numpy as np
import pytest
import second_release_fixtures as tables
from inside import assert_same_model, calibration_of, model_of
from release_fixtures import counting_trees
from samples import mixed_frame, numbers
from stages import planned

from gbtrees import GBTreesRegressor
from gbtrees.training import config, recipe
from gbtrees.training.plan import restore
from gbtrees.training.tuning import Tuning


def retuned(value):
    """Another value of the same type, or settings in which every value is another."""
    if is_dataclass(value):
        return replace(value, **{f.name: retuned(getattr(value, f.name)) for f in fields(value)})
    if isinstance(value, dict):
        return value | {"n_estimators": 3, "learning_rate": 0.11}
    if isinstance(value, tuple):
        return tuple(map(retuned, value))
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value // 2 + 1
    return 0.7 * value + 0.01 if value < 1 else 1.3 * value  # a share stays one, as does a factor


@pytest.mark.parametrize("preset", ["plain", "auto", "best"])
def test_a_plan_has_nothing_left_open(preset):
    plan = planned(*mixed_frame(), GBTreesRegressor(preset=preset))[2]
    parameters = asdict(plan.parameters)
    del parameters["preset"]
    assert '"auto"' not in json.dumps([parameters, plan.to_data()])


def test_the_plain_preset_leaves_the_rows_as_they_are():
    preparation = planned(*numbers(50), GBTreesRegressor(preset="plain"))[2].preparation
    assert not (preparation.sorts_rows or preparation.warns_of_outliers or preparation.holds_out)


@pytest.mark.parametrize(("loss", "is_corrected"), [("poisson", True), ("squared_error", False)])
def test_the_loss_decides_whether_totals_are_corrected(loss, is_corrected):
    X, y = numbers()
    plan = planned(X, np.exp(y / 4), GBTreesRegressor(loss=loss))[2]
    assert ("bias_correction" in plan.finishing) == is_corrected


def test_every_tuned_value_is_restored_from_its_stored_form():
    stored = json.loads(json.dumps(asdict(Tuning())))
    assert restore(retuned(Tuning()), stored) == Tuning()


def test_a_value_that_is_newer_than_the_checkpoint_is_todays():
    assert restore(Tuning(), {"tiny_rows": 7}) == Tuning(tiny_rows=7)


def test_a_stored_value_of_another_type_is_refused():
    with pytest.raises(ValueError, match="tiny_rows"):
        restore(Tuning(), {"tiny_rows": "many"})


@pytest.mark.parametrize("kind", tables.CHECKPOINTS)
def test_a_checkpoint_resumes_after_every_tuned_value_has_changed(kind, tmp_path, monkeypatch):
    X, y = tables.rows_of(kind)
    y = np.r_[1e6, y[1:]]  # so that the bounds for outliers matter
    model = tables.estimator_for(kind, checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match="so far out"):
        unbroken = tables.estimator_for(kind).fit(X, y)
        with pytest.raises(KeyboardInterrupt), counting_trees(14):
            model.fit(X, y)
        monkeypatch.setattr(config, "_tuning", retuned(Tuning()))
        sizes = [size._replace(l2_regularization=50.0) for size in recipe._SIZES]
        monkeypatch.setattr(recipe, "_SIZES", sizes)
        monkeypatch.setattr(recipe, "_SMALL_ROWS", 10_000)
        model.fit(X, y)
        afresh = tables.estimator_for(kind).fit(X, y)
    assert_same_model(model, unbroken)
    np.testing.assert_equal(calibration_of(model), calibration_of(unbroken))
    assert not np.array_equal(model_of(afresh).trees.values, model_of(unbroken).trees.values)


def test_the_largest_seed_is_restored():
    plan = planned(*numbers())[2]
    assert restore(plan, {"preparation": {"seed": 2**32 - 1}}).preparation.seed == 2**32 - 1
