"""Each stage of a fit by itself, in the order of `fit_model`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from inside import model_of
from numpy.testing import assert_allclose, assert_array_equal
from samples import mixed_frame, numbers
from stages import CONTEXT, planned, read

from gbtrees import GBTreesClassifier, GBTreesRegressor
from gbtrees.data.slices import PerSlice
from gbtrees.features.feature_set import FeatureSet
from gbtrees.model.record import VALIDATION
from gbtrees.ops.trees.ensemble import FEATURE
from gbtrees.training.bag import split_members
from gbtrees.training.blending import blend
from gbtrees.training.config import Clock, OutOfTimeError
from gbtrees.training.dataset import Dataset
from gbtrees.training.duplicates import find_originals
from gbtrees.training.feature_search.pilot import add_residuals
from gbtrees.training.feature_search.search import search_features
from gbtrees.training.finishing import STEPS
from gbtrees.training.finishing.step import Fit
from gbtrees.training.learners import learner_of
from gbtrees.training.learners.trees import quick_fit
from gbtrees.training.members import make_bags
from gbtrees.training.preparation.prepare import normalize_weights
from gbtrees.training.start import Start
from gbtrees.training.training_set import to_training_set
from gbtrees.training.tuning import Tuning

X, Y = numbers()
TUNING = Tuning()


class Staged:
    """A fit, up to the point where its features are searched for."""

    def __init__(self, X=X, y=Y, **options):
        estimator = GBTreesRegressor(**{"n_estimators": 20, "n_bags": 3} | options)
        self.data, self.splits, self.plan = planned(X, y, estimator)
        self.rows = to_training_set(self.data, self.plan, n_threads=1)
        self.features = FeatureSet.learn(self.rows)

    def quick_fit(self, context=CONTEXT, **options):
        return quick_fit(self.rows, self.features, self.plan.settings, context, **options)

    def trained_bags(self):
        bags = make_bags(
            self.data, self.rows, self.splits.folds, self.features, self.plan, Start(seed=0)
        )
        for bag in bags:
            learner_of(bag.variant)(bag, None if bag is bags[0] else bags[0]).fit_bag(CONTEXT)
        return bags


def test_classes_are_read_as_codes():
    data, _ = read(X[:4], ["b", "a", "c", "a"], GBTreesClassifier())
    assert data.rows.gather().y.tolist() == [1, 0, 2, 0]


def test_a_dataset_gives_the_same_answers_however_it_is_parted():
    whole = read(X, Y)[0].rows
    parts = [whole.gather().take(rows) for rows in np.split(np.arange(len(X)), [100, 100, 350])]
    parted = Dataset(PerSlice(dict(enumerate(parts))), whole.schema)
    assert (parted.checksum(), parted.fingerprint()) == (whole.checksum(), whole.fingerprint())
    assert_array_equal(parted.sample(50, key=1).gather().y, whole.sample(50, key=1).gather().y)


def test_weights_are_scaled_to_a_mean_of_one():
    weights = np.linspace(1, 9, len(X))
    rows, mean_weight = normalize_weights(read(X, Y, sample_weight=weights)[0].rows, TUNING)
    assert mean_weight == pytest.approx(5)
    assert_allclose(rows.gather().weights, weights / 5, rtol=1e-6)


def test_in_a_tiny_table_a_weight_is_so_many_copies():
    rows, _ = normalize_weights(read(X[:3], Y[:3], sample_weight=[2, 1, 3])[0].rows, TUNING)
    assert_array_equal(rows.gather().y, Y[:3].repeat([2, 1, 3]))


def test_a_level_of_one_row_is_pooled():
    towns = pd.DataFrame({"town": ["oslo", "lima"] * 100 + ["doha"]})
    assert planned(towns, Y[:201])[0].rows.schema.columns[0].levels == ("lima", "oslo")


def test_a_copy_knows_its_original():
    rows = np.r_[np.arange(len(X)), 5, 5, 9]
    assert find_originals(read(X[rows], Y[rows])[0].rows, TUNING)[-3:].tolist() == [5, 5, 9]


def test_the_pilot_takes_other_columns_out_of_what_levels_average():
    frame, y = mixed_frame(2000)
    staged = Staged(frame, y)
    residuals = add_residuals(staged.rows, staged.plan.settings, CONTEXT, None).data.gather()
    income = frame["income"].fillna(0)
    assert abs(np.corrcoef(residuals.residuals[:, 0], income)[0, 1]) < 0.2


def test_the_search_keeps_the_feature_that_the_target_follows():
    columns = np.random.default_rng(0).normal(size=(3000, 4))
    staged = Staged(columns, np.sin(2 * columns[:, 0] * columns[:, 1]), n_estimators=200)
    features, _ = search_features(staged.rows, staged.plan, CONTEXT)
    assert {0, 1} in map(set, features.sources)


def test_a_quick_fit_keeps_off_the_features_that_are_masked():
    bag = Staged().quick_fit(allowed=np.array([False, True, False, True, False]))
    assert set(bag.ensemble().trees.nodes[:, FEATURE]) == {-1, 1, 3}


def test_a_quick_fit_ends_when_its_clock_runs_out():
    with pytest.raises(OutOfTimeError):
        Staged().quick_fit(replace(CONTEXT, clock=Clock(-1)))


def test_a_members_curve_is_the_loss_of_its_held_out_rows():
    staged = Staged(early_stopping=False)
    bag = staged.quick_fit(held_out=staged.rows.data.sample(100, key=0))
    part = bag.rows_of(0, n_threads=1).held_out.gather()
    losses = part.derivatives(staged.rows.loss, part.logits(bag.ensemble_of(0), 1))[2]
    expected = np.sqrt(losses.mean()) * staged.rows.link.scale
    assert bag.members[0].curves[VALIDATION][-1] == pytest.approx(expected, rel=1e-4)


def test_a_bag_is_the_mean_of_its_members():
    staged = Staged()
    bag = staged.quick_fit(held_out=staged.splits.folds)
    table = staged.data.rows.gather().table
    members = [bag.ensemble_of(number).raw(table) for number in range(3)]
    assert_allclose(bag.ensemble().raw(table), np.mean(members, axis=0), atol=1e-5)


def test_a_model_splits_into_the_members_that_it_was_joined_from():
    model = model_of(GBTreesRegressor(n_estimators=20, n_bags=3).fit(X, Y))
    members = split_members(model, model.record.curves)
    assert [len(member.trees) for member in members] == np.bincount(model.members).tolist()


def test_blending_gives_a_useless_bag_no_weight():
    staged = Staged(variants=[{}, {"learning_rate": 1e-4}])
    members, _ = blend(staged.trained_bags(), staged.data)
    assert [bool(member.trees) for member in members] == [True] * 3 + [False] * 3


def test_blending_predicts_no_row_by_a_member_that_trained_on_it():
    noise = np.random.default_rng(0).normal(size=len(X))
    staged = Staged(y=noise, learning_rate=1.0)
    _, held_out = blend(staged.trained_bags(), staged.data)
    assert abs(np.corrcoef(held_out.raw[:, 0], held_out.rows.y)[0, 1]) < 0.15


def test_an_unknown_learner_is_refused_by_name():
    with pytest.raises(ValueError, match="forest"):
        learner_of({"learner": "forest"})


def test_a_warm_start_keeps_what_the_first_fit_decided():
    estimator = GBTreesRegressor(n_estimators=5, n_bags=2, random_state=None).fit(X, Y)
    previous = model_of(estimator)
    start = Start.of(read(X, Y, estimator)[1], previous)
    assert start.seed == previous.record.seed
    assert start.features is previous.features
    assert [len(member.trees) for member in start.members(2)] == [5, 5]


@pytest.mark.parametrize("name", sorted(STEPS.keys() - {"bias_correction", "cut_points"}))
def test_a_finishing_step_keeps_the_predictions_of_complete_rows(name):
    staged = Staged()
    model = model_of(GBTreesRegressor(n_estimators=20, derived_features=False).fit(X, Y))
    _, held_out = blend(staged.trained_bags(), staged.data)
    finished, _ = STEPS[name](model, held_out, Fit(staged.data, staged.rows, staged.plan, CONTEXT))
    table = staged.data.rows.gather().table
    assert_array_equal(finished.raw(table), model.raw(table))


def test_bias_correction_balances_the_totals():
    y = np.exp(Y / 2)
    staged = Staged(y=y, loss="gamma")
    model = model_of(GBTreesRegressor(loss="gamma", preset="plain", n_estimators=3).fit(X, y))
    fit = Fit(staged.data, staged.rows, staged.plan, CONTEXT)
    corrected, _ = STEPS["bias_correction"](model, None, fit)
    table = staged.data.rows.gather().table
    assert np.exp(model.raw(table)).sum() != pytest.approx(y.sum(), rel=0.01)
    assert np.exp(corrected.raw(table)).sum() == pytest.approx(y.sum(), rel=0.001)
