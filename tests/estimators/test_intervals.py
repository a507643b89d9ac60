"""Intervals and sets cover what they promise, and follow the model's uncertainty."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from samples import estimator_for, mixed_frame, numbers, target_for
from scipy import sparse, special
from sklearn.exceptions import NotFittedError

import gbtrees
from gbtrees import GBTreesClassifier, GBTreesRegressor
from gbtrees.model.calibration.scores import Scores
from gbtrees.model.file import container

N_FIT = 4000


def quick(task="regression", **options):
    settings = {"preset": "auto", "n_estimators": 40, "derived_features": False}
    return estimator_for(task, **settings | options)


def uneven_noise(n_rows=3 * N_FIT, n_columns=3):
    """Column 0 sets the mean. The last sets only the noise, which is 5 times larger above 0."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_columns))
    return X, 3 * X[:, 0] + np.where(X[:, -1] > 0, 2.5, 0.5) * rng.normal(size=n_rows)


def drawn_classes(n_classes, sharpness):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3 * N_FIT, n_classes))
    return X, (sharpness * X + rng.gumbel(size=X.shape)).argmax(axis=1)


def inside(bounds, y):
    return (bounds[..., 0] <= y) & (y <= bounds[..., 1])


def widths(bounds):
    return bounds[..., 1] - bounds[..., 0]


def new_rows_bounds(X, y, **options):
    return quick(**options).fit(X[:N_FIT], y[:N_FIT]).predict_interval(X[N_FIT:])


@pytest.fixture(scope="module")
def regressor():
    X, y = uneven_noise()
    return GBTreesRegressor(n_jobs=1).fit(X[:N_FIT], y[:N_FIT]), X[N_FIT:], y[N_FIT:]


@pytest.fixture(scope="module")
def on_frame():
    X, y = mixed_frame(1500)
    return quick().fit(X, y), X, y


@pytest.mark.parametrize("coverage", [0.5, 0.9, 0.99])
def test_intervals_of_a_default_fit_have_their_coverage(regressor, coverage):
    model, X, y = regressor
    bounds = model.predict_interval(X, coverage)
    assert bounds.shape == (len(X), 2)
    assert inside(bounds, y).mean() == pytest.approx(coverage, abs=0.07 * (1 - coverage) ** 0.5)


def test_intervals_are_nested_around_the_prediction(regressor):
    model, X, _ = regressor
    narrow, wide = model.predict_interval(X, 0.2), model.predict_interval(X, 0.95)
    in_order = np.column_stack(
        [wide[:, 0], narrow[:, 0], model.predict(X), narrow[:, 1], wide[:, 1]]
    )
    assert (np.diff(in_order) > 0).all()


@pytest.mark.parametrize("n_columns", [3, 40])
def test_intervals_follow_a_column_that_sets_only_the_noise(n_columns):
    X, y = uneven_noise(n_columns=n_columns)
    bounds, is_noisy = new_rows_bounds(X, y, n_estimators=100), X[N_FIT:, -1] > 0
    assert 3 < widths(bounds[is_noisy]).mean() / widths(bounds[~is_noisy]).mean() < 6
    for rows in (is_noisy, ~is_noisy):
        assert 0.85 < inside(bounds, y[N_FIT:])[rows].mean() < 0.97  # one width: 0.8 and 1


@pytest.mark.parametrize("change", ["none", "new levels", "compress"])
def test_intervals_follow_a_category_that_sets_the_noise_after_any_change(change):
    X, y = mixed_frame(2 * N_FIT)
    is_noisy = X["shop"].isin([f"s{i}" for i in range(0, 40, 3)]).to_numpy()
    y = y + 5 * is_noisy * np.random.default_rng(0).normal(size=len(y))
    model = quick().fit(X[:N_FIT], y[:N_FIT])
    if change == "new levels":  # which sort first, so every code moves
        model.partial_fit(X[:10].assign(shop="a", town="aden"), y[:10])
    elif change == "compress":
        model.compress(X[:N_FIT], y[:N_FIT])
    bounds = pickle.loads(pickle.dumps(model)).predict_interval(X[N_FIT:])
    spans, is_noisy = widths(bounds), is_noisy[N_FIT:]
    assert spans[is_noisy].mean() > 3 * spans[~is_noisy].mean()
    assert 0.87 < inside(bounds, y[N_FIT:]).mean() < 0.95


@pytest.mark.parametrize("is_category", [False, True])
def test_a_blank_that_fit_never_saw_widens_the_interval_by_what_it_hides(is_category):
    X, y = uneven_noise()
    frame = pd.DataFrame(X, columns=["cause", "noise", "spread"])
    if is_category:
        frame["cause"] = pd.cut(frame["cause"], 12, labels=list("abcdefghijkl")).astype(object)
    model = pickle.loads(pickle.dumps(quick().fit(frame[:N_FIT], y[:N_FIT])))
    new = frame[N_FIT:]
    assert 0.85 < inside(model.predict_interval(new.assign(cause=None)), y[N_FIT:]).mean() < 0.97
    usual = widths(model.predict_interval(new)).mean()
    assert widths(model.predict_interval(new.assign(noise=None))).mean() < 1.1 * usual


def test_a_blank_widens_the_interval_of_a_count_alike_in_any_unit_of_exposure():
    X, _ = uneven_noise()
    y = np.random.default_rng(1).poisson(np.exp(3 + X[:, 0] / 2))
    new = X[N_FIT:] * [np.nan, 1, 1]
    for offset in (-4.0, 4.0):
        model = quick(loss="poisson").fit(X[:N_FIT], y[:N_FIT], offset=np.full(N_FIT, offset))
        bounds = model.predict_interval(new, offset=np.full(len(new), offset))
        assert 0.8 < inside(bounds, y[N_FIT:]).mean() < 0.97


def test_intervals_narrow_again_once_a_stream_has_learned_a_blank():
    X, y = uneven_noise(4 * N_FIT)
    model = quick().fit(X[:N_FIT], y[:N_FIT])
    is_blank = abs(X[:, 0]) < 0.3  # so that a blank tells nearly as much as the value did
    X[is_blank, 0] = np.nan
    for rows in np.array_split(np.arange(N_FIT, 3 * N_FIT), 20):
        model.partial_fit(X[rows], y[rows])
    bounds = model.predict_interval(X[3 * N_FIT :])
    assert 0.85 < inside(bounds, y[3 * N_FIT :])[is_blank[3 * N_FIT :]].mean() < 0.96


def test_skewed_errors_get_more_room_on_their_long_side():
    X, y = numbers(2 * N_FIT)
    y = X[:, 0] + np.random.default_rng(1).lognormal(size=len(y))
    model = quick().fit(X[:N_FIT], y[:N_FIT])
    below, above = np.abs(model.predict_interval(X).T - model.predict(X)).mean(axis=1)
    assert above > 1.5 * below


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "absolute_error"},
        {"loss": "gamma"},
        {"loss": "quantile", "quantile": 0.9},
        {"loss": "quantile", "quantile": [0.1, 0.5, 0.9]},
    ],
    ids=str,
)
def test_every_loss_has_intervals_in_the_targets_units(options):
    X, y = uneven_noise()
    y = np.exp(y / 5)
    bounds = new_rows_bounds(X, y, n_bags=1, validation_fraction=0.5, **options)
    assert inside(bounds, y[N_FIT:]).mean() == pytest.approx(0.9, abs=0.025)


def test_counts_get_whole_bounds_of_zero_or_more_that_follow_the_offset():
    rng = np.random.default_rng(0)
    X, offset = rng.normal(size=(2 * N_FIT, 2)), rng.uniform(0, 4, 2 * N_FIT)
    y = rng.poisson(np.exp(X[:, 0] / 2 + offset))
    model = quick(loss="poisson").fit(X[:N_FIT], y[:N_FIT], offset=offset[:N_FIT])
    X, y, offset = X[N_FIT:], y[N_FIT:], offset[N_FIT:]
    bounds = model.predict_interval(X, offset=offset)
    assert inside(bounds, y).mean() == pytest.approx(0.9, abs=0.02)
    assert bounds.min() == 0
    assert ((bounds % 1 == 0) | (bounds == model.predict(X, offset=offset)[:, None])).all()
    assert widths(bounds[offset > 3]).mean() > 3 * widths(bounds[offset < 1]).mean()


def test_each_of_several_targets_has_its_own_interval():
    X, y = uneven_noise()
    Y = np.column_stack([y, 1000 * (X[:, 1] + np.random.default_rng(1).normal(size=len(y)))])
    bounds, is_noisy = new_rows_bounds(X, Y), X[N_FIT:, -1] > 0
    assert bounds.shape == (2 * N_FIT, 2, 2)
    assert_allclose(inside(bounds, Y[N_FIT:]).mean(axis=0), 0.9, atol=0.02)
    ratios = widths(bounds[is_noisy]).mean(axis=0) / widths(bounds[~is_noisy]).mean(axis=0)
    assert ratios[0] > 3
    assert ratios[1] == pytest.approx(1, abs=0.15)


def test_groups_that_were_never_seen_are_covered():
    rng = np.random.default_rng(0)
    groups = np.arange(3 * N_FIT) // 5
    X = rng.normal(size=(groups[-1] + 1, 3))[groups]
    y = rng.normal(size=groups[-1] + 1)[groups] + 0.1 * rng.normal(size=len(X))
    model = quick().fit(X[:N_FIT], y[:N_FIT], groups=groups[:N_FIT])
    covered = inside(model.predict_interval(X[N_FIT:]), y[N_FIT:])
    assert covered.mean() == pytest.approx(0.9, abs=0.03)


def test_validation_rows_calibrate_a_plain_model():
    X, y = uneven_noise()
    model = estimator_for().fit(X[:1000], y[:1000], X_val=X[1000:N_FIT], y_val=y[1000:N_FIT] + 5)
    covered = inside(model.predict_interval(X[N_FIT:]), y[N_FIT:] + 5)
    assert covered.mean() == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_intervals_scale_with_the_target(scale):
    X, y = uneven_noise(N_FIT + 500)
    y, scale = y + 0.5, 2.0 ** np.round(np.log2(scale))
    assert_allclose(new_rows_bounds(X, y * scale) / scale, new_rows_bounds(X, y), atol=1e-3)


@pytest.mark.parametrize("n_rows", [1, 2, 99, 100, 101])
def test_a_few_validation_rows_are_enough_for_a_low_coverage(n_rows):
    X, y = mixed_frame(400)
    model = estimator_for().fit(X[n_rows:], y[n_rows:], X_val=X[:n_rows], y_val=y[:n_rows])
    covered = inside(model.predict_interval(X[:n_rows], 0.5), y[:n_rows])
    assert 0.45 <= covered.mean() <= 0.55 + 1 / n_rows


def test_counts_that_tie_with_a_bound_are_inside_it():
    X = np.ones((90, 1))
    for seed in range(30):
        y, held = np.random.default_rng(seed).poisson(1 + seed / 40, (2, 90))
        model = estimator_for(n_estimators=1).fit(X, y, X_val=X, y_val=held)
        assert inside(model.predict_interval(X), held).mean() >= 0.9


@pytest.mark.parametrize("n_groups", [3, 7])
def test_a_few_large_groups_still_give_intervals(n_groups):
    X, y = numbers(900)
    groups = np.minimum(np.arange(900) ** 0.3, n_groups).astype(int) % n_groups
    assert (widths(quick().fit(X, y, groups=groups).predict_interval(X, 0.5)) > 0).all()


def test_an_outlier_does_not_widen_the_other_rows_intervals():
    X, y = uneven_noise()
    held = {"X_val": X[1000:N_FIT], "y_val": y[1000:N_FIT].copy()}
    before = widths(estimator_for().fit(X[:1000], y[:1000], **held).predict_interval(X))
    held["y_val"][0] = 1e12
    after = widths(estimator_for().fit(X[:1000], y[:1000], **held).predict_interval(X))
    assert after.mean() == pytest.approx(before.mean(), rel=0.05)


def test_a_constant_target_has_intervals_of_no_width():
    X = numbers()[0]
    assert_array_equal(
        quick().fit(X, np.full(len(X), 2.5)).predict_interval(X[:3]), [[2.5] * 2] * 3
    )


def test_a_row_has_one_interval_in_any_container_or_batch(on_frame):
    model, X, _ = on_frame
    bounds = model.predict_interval(X)
    assert_array_equal(model.predict_interval(X.iloc[7].to_dict()), bounds[7:8])
    assert_array_equal(model.predict_interval(X[X.columns[::-1]][:30]), bounds[:30])
    with pytest.warns(UserWarning, match="new") as caught:
        wary = pickle.loads(pickle.dumps(model)).set_params(on_unseen="warn")
        assert np.isfinite(wary.predict_interval(X.assign(shop="new"))).all()
    assert len(caught) == 1


def test_sparse_rows_have_the_intervals_of_their_dense_form():
    X = sparse.random_array((800, 30), density=0.3, random_state=0).tocsr()
    model = quick().fit(X, X @ np.arange(30))
    assert_array_equal(model.predict_interval(X), model.predict_interval(X.toarray()))


def test_intervals_are_the_same_for_any_thread_count(on_frame):
    model, X, y = on_frame
    assert_array_equal(quick(n_jobs=3).fit(X, y).predict_interval(X), model.predict_interval(X))


@pytest.mark.parametrize(("n_classes", "sharpness"), [(2, 1), (5, 2), (2, 40), (5, 40)])
def test_sets_have_their_coverage_on_hard_and_easy_tables(n_classes, sharpness):
    X, y = drawn_classes(n_classes, sharpness)
    names = np.array([*"edcba"])[y]
    model = quick("labels").fit(X[:N_FIT], names[:N_FIT])
    sets = model.predict_set(X[N_FIT:])
    assert (sets.shape, sets.dtype) == ((2 * N_FIT, n_classes), bool)
    assert sets[model.classes_ == names[N_FIT:, None]].mean() == pytest.approx(0.9, abs=0.025)


def test_sets_are_larger_where_the_classes_are_closer():
    X, y = drawn_classes(5, 2)
    sizes = quick("labels").fit(X[:N_FIT], y[:N_FIT]).predict_set(X[N_FIT:]).sum(axis=1)
    chances = special.softmax(2 * X[N_FIT:], axis=1).max(axis=1)
    assert sizes[chances < 0.5].mean() > sizes[chances > 0.9].mean() + 1


def test_empty_sets_can_be_given_the_likeliest_class():
    X, y = drawn_classes(3, 40)
    model = quick("labels").fit(X[:N_FIT], y[:N_FIT])
    assert not model.predict_set(X).any(axis=1).all()
    assert_array_equal(
        model.predict_set(X, allow_empty=False), np.eye(3, dtype=bool)[model.predict(X)]
    )


def test_coverage_counts_rows_whatever_their_class_weights():
    X, y = drawn_classes(2, 1)
    model = quick("labels", class_weight={0: 1, 1: 8}).fit(X[:N_FIT], y[:N_FIT])
    covered = model.predict_set(X[N_FIT:])[np.arange(2 * N_FIT), y[N_FIT:]]
    assert covered.mean() == pytest.approx(0.9, abs=0.02)


def test_multilabel_sets_hold_all_of_a_rows_labels():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3 * N_FIT, 3))
    Y = (3 * X + rng.logistic(size=X.shape) > 1).astype(int)
    sets = quick("labels").fit(X[:N_FIT], Y[:N_FIT]).predict_set(X[N_FIT:])
    assert (sets >= Y[N_FIT:]).all(axis=1).mean() == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("n_rows", [9, 19, 1000, 20_000])
def test_the_bound_is_the_conformal_rank_or_just_above(n_rows):
    scores = Scores.of(np.arange(n_rows, 0, -1.0))
    for percent in (1, 50, 80, 90):
        rank = -(-(n_rows + 1) * percent // 100)
        assert rank <= scores.bound(percent / 100) <= rank + n_rows // 399


@pytest.mark.parametrize("task", ["regression", "multiclass"])
def test_calibration_survives_saving_and_pickling(task, tmp_path):
    X, y = mixed_frame(1000)
    model, method = quick(task).fit(X, target_for(task, y)), _method(task)
    model.save(tmp_path / "model.gbt")
    for copy in (gbtrees.load(tmp_path / "model.gbt"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(getattr(copy, method)(X, 0.8), getattr(model, method)(X, 0.8))


def test_a_new_fit_replaces_the_calibration():
    X, y = numbers()
    model = quick().fit(X, y)
    before = widths(model.predict_interval(X))
    assert_allclose(widths(model.fit(X, 8 * y).predict_interval(X)), 8 * before, rtol=1e-3)


def _method(task):
    return "predict_interval" if task == "regression" else "predict_set"


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_what_cannot_be_calibrated_is_explained(task):
    X, y = numbers(200)
    y, cls = target_for(task, y), GBTreesRegressor if task == "regression" else GBTreesClassifier
    with pytest.raises(NotFittedError):
        getattr(cls(), _method(task))(X)
    with pytest.raises(ValueError, match="Fit with early_stopping=True, or pass X_val"):
        getattr(estimator_for(task).fit(X, y), _method(task))(X)
    predict = getattr(estimator_for(task, early_stopping=True).fit(X, y), _method(task))
    assert len(predict(X, 20 / 21)) == len(X)
    with pytest.raises(ValueError, match=r"the 20 rows .* at most 20 / 21"):
        predict(X, 0.99)
    for coverage in (0, 1, 90, np.nan, "0.9", [0.5, 0.9]):
        with pytest.raises(ValueError, match="coverage must be a number between 0 and 1"):
            predict(X, coverage)


def words(text):
    return np.frombuffer(text.encode(), "<i4")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("ranks", lambda a: a[::-1]),
        ("ranks", lambda a: a[:-1]),
        ("scores", lambda a: a * np.inf),
        ("scores", lambda a: -a),
        ("bands", lambda a: -a),
        ("scores", None),
        ("sides", lambda a: -a),
        ("domain", lambda a: a[:1]),
        ("blanks/columns", lambda a: a + 100),
        ("blanks/variances", lambda a: -a),
        ("spread/columns", lambda a: a + 100),
        ("spread/columns", lambda a: a[:1]),
        ("spread/columns", lambda a: a * 0),
        ("spread/header", lambda a: a + 1000),
        ("spread/header", lambda a: words("[30]")),
        ("spread/header", lambda a: words("[" * 100_000)),
        ("spread/0/trees/features", lambda a: a * 1000),
        ("spread/1/features/0/columns", lambda a: a + 50),
        ("spread/1/trees/values", None),
    ],
)
def test_a_damaged_calibration_is_refused_on_loading(on_frame, name, damage, tmp_path):
    path = tmp_path / "model.gbt"
    on_frame[0].save(path)
    with path.open("rb") as file:
        header, arrays = container.unpack(file)
    array = arrays.pop(f"calibration/{name}")
    arrays |= {f"calibration/{name}": damage(array)} if damage else {}
    path.write_bytes(container.pack(header, arrays))
    with pytest.raises(ValueError, match=r"is damaged: .*(calibration|child|split|feature)"):
        gbtrees.load(path)
