"""A feature block, a learner, a term and a loss, each written wholly here and added to one list."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from inside import formulas_of, model_of
from numpy.testing import assert_allclose, assert_array_equal
from onnx_runs import run_onnx
from samples import rmse

import gbtrees
from gbtrees import GBTreesRegressor
from gbtrees.features.block import ColumnBlock
from gbtrees.features.kinds import KINDS
from gbtrees.model.ensemble import Tree
from gbtrees.model.terms import TERMS
from gbtrees.model.terms.term import Term
from gbtrees.ops.trees.ensemble import LEAF
from gbtrees.tasks.losses import LOSSES
from gbtrees.tasks.losses.base import Elementwise, LogitLink
from gbtrees.training.bag import Member
from gbtrees.training.finishing import STEPS
from gbtrees.training.learners import LEARNERS
from gbtrees.training.learners.learner import Learner


def rows(n_rows, seed):
    X = np.random.default_rng(seed).normal(size=(n_rows, 4))
    return X, 3.0 * (np.hypot(X[:, 0], X[:, 1]) > 1) + 2.0 * (X[:, 2] > 0) + X[:, 3]


X, Y = rows(600, seed=0)
NEW, NEW_Y = rows(200, seed=1)


@dataclass(frozen=True, eq=False)
class Radius(ColumnBlock):
    """The squared distance of two columns from the origin."""

    kind = "radius"
    columns: np.ndarray

    @classmethod
    def learn(cls, rows):
        return [cls(np.array([0, 1])).with_edges(rows)]

    def __len__(self):
        return 1

    def sources(self, feature):
        return tuple(self.columns.tolist())

    def compute(self, schema, feature, columns):
        return columns[0] * columns[0] + columns[1] * columns[1]

    def express(self, ops, chosen):
        first, second = (ops.columns([column]) for column in self.columns)
        return first * first + second * second

    def describe(self, schema, feature):
        return "radius"

    @classmethod
    def from_arrays(cls, arrays, schema):
        return cls(arrays["columns"])


class Stumps(Learner):
    """Each member is one split of the third feature, at its middle bucket."""

    name = "stump"

    def fit(self, rows, context):
        middle = rows.features.n_buckets[2] // 2
        is_right = rows.buckets.join(np.asarray)[2] > middle
        y = rows.training.data.gather().y - rows.training.link.base
        tree = Tree(
            nodes=np.array([[2, 0, middle, 1, 2], LEAF, LEAF], np.int32),
            values=np.array([[0], [y[~is_right].mean()], [y[is_right].mean()]], np.float32),
            accumulators=np.ones((3, 1), np.float32),
            covers=np.array([len(y), (~is_right).sum(), is_right.sum()]),
            gains=np.array([1, 0, 0], np.float32),
        )
        return Member(trees=[tree], rates=[1.0])


@dataclass(frozen=True)
class Slope(Term):
    """A straight line in the last column."""

    kind = "slope"
    slope: float

    def logits(self, table):
        return self.slope * table.column(3)[:, None]

    def express(self, ops):
        return ops.columns([3]) * self.slope

    def attribute(self, table):
        return {3: self.logits(table)}

    def to_data(self):
        return {"slope": self.slope}

    @classmethod
    def from_data(cls, data, schema, n_logits):
        return cls(float(data["slope"]))


def add_slope(model, held_out, fit):
    """A finishing step, which fits the line to what the trees have left."""
    part = fit.rows.data.gather()
    residuals = part.y - part.logits(model, n_threads=1)[:, 0]
    slope = np.polyfit(part.table.column(3), residuals, 1)[0]
    return replace(model, terms=(Slope(float(slope)),)), held_out


class LogCosh(Elementwise):
    name = "log_cosh"
    metric_name = "log cosh"

    def fit_column(self, y, weights, offsets):
        return LogitLink(base=np.median(y))

    def compare(self, logits, targets, gradients, hessians, losses):
        gradients[:] = np.tanh(logits - targets)
        hessians[:] = 1
        losses[:] = self.row_losses(targets, logits)

    def row_losses(self, y, predictions):
        return np.log(np.cosh(predictions - y))


@pytest.fixture(autouse=True)
def registered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(STEPS, "slope", add_slope)
    toys = [(KINDS, Radius), (LEARNERS, Stumps), (TERMS, Slope), (LOSSES, LogCosh)]
    for registry, toy in toys:
        registry.append(toy)
    yield
    for registry, toy in toys:
        if toy in registry:
            registry.remove(toy)


@pytest.fixture
def model():
    """Without a hold-out the two bags get equal weights, so both are sure to be in the model."""
    return GBTreesRegressor(
        loss="log_cosh",
        preset="plain",
        n_estimators=40,
        learning_rate=0.5,
        max_depth=1,
        variants=[{}, {"learner": "stump"}],
    ).fit(X, Y)


def test_trees_split_on_the_new_block(model):
    gains = model_of(model).feature_gains()
    assert formulas_of(model)[gains.argmax()] == "radius"


def test_the_new_learners_member_is_in_the_model(model):
    assert np.bincount(model_of(model).members).tolist() == [40, 1]


def test_the_new_term_goes_on_where_trees_are_flat(model):
    (term,) = model_of(model).terms
    far = np.array([[0, 0, 0, 100.0], [0, 0, 0, 101.0]])
    assert term.slope > 0.3
    assert_allclose(np.diff(model.predict(far)), term.slope, rtol=1e-4)


def test_the_model_has_learned(model):
    assert rmse(model.predict(NEW), NEW_Y) < 0.5 * NEW_Y.std()


@pytest.mark.parametrize("load", [gbtrees.load, gbtrees.load_predictor])
def test_a_saved_model_predicts_the_same(model, load):
    model.save("toy.gbt")
    assert_array_equal(load("toy.gbt").predict(NEW), model.predict(NEW))


@pytest.mark.parametrize(("registry", "toy"), [(KINDS, Radius), (TERMS, Slope)])
def test_without_a_kind_its_file_is_refused_by_name(model, registry, toy):
    model.save("toy.gbt")
    registry.remove(toy)
    with pytest.raises(ValueError, match=toy.kind):
        gbtrees.load("toy.gbt")


def test_shap_values_add_up_to_the_prediction(model):
    explanation = model.shap_values(NEW)
    total = explanation.base_values + explanation.values.sum(axis=1)
    assert_allclose(total, model.predict(NEW), atol=1e-5)


def test_shap_values_credit_the_columns_behind_the_block_and_the_term(model):
    values = model.shap_values(NEW).values
    assert np.corrcoef(values[:, 3], NEW[:, 3])[0, 1] > 0.95
    assert np.corrcoef(values[:, :2].sum(axis=1), np.hypot(*NEW.T[:2]) > 1)[0, 1] > 0.9


def test_the_table_of_trees_names_the_new_feature(model):
    assert "radius" in set(model.trees_to_dataframe()["feature"])


def test_onnx_gives_the_same_prediction(model):
    assert_allclose(run_onnx(model.to_onnx(), NEW)[0][:, 0], model.predict(NEW), atol=1e-5)


def test_a_stream_goes_on_learning(model):
    before = rmse(model.predict(NEW), NEW_Y)
    assert rmse(model.partial_fit(X, Y).predict(NEW), NEW_Y) < before
