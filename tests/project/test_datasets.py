import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge

import datasets
from datasets import HOLDOUT, load_credit, make_dense, make_sparse
from datasets.public import load_ames_houses

CREDITS = Path(datasets.__file__).with_name("README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "load", [load_credit, load_ames_houses, *HOLDOUT], ids=lambda load: load.__name__
)
def test_real_table_is_credited_and_as_described(load):
    table = load()
    rows, columns = table.X.shape
    assert re.search(rf"`{load.__name__}` \|.*\| {rows:,} x {columns} \|", CREDITS)
    assert len(table.y) == rows
    assert not pd.isna(table.y).any()
    assert (len(set(table.y)) == 2) == (table.task == "binary")


def test_demo_table_has_text_and_blanks():
    X = load_credit().X
    assert X.select_dtypes(exclude="number").shape[1] > 0
    assert X.isna().any(axis=None)


def test_split_is_stratified_and_disjoint():
    train, test = load_credit().split(seed=0)
    assert train.X.index.intersection(test.X.index).empty
    assert np.mean(train.y == "bad") == pytest.approx(np.mean(test.y == "bad"), abs=1e-3)


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_seed_fixes_a_dense_table(task):
    first, again, other = (make_dense(300, 9, task, seed) for seed in (1, 1, 2))
    assert first.X.dtype == np.float32
    assert_array_equal(first.X, again.X)
    assert_array_equal(first.y, again.y)
    assert (first.y != other.y).any()


def test_sparse_table_is_seeded_and_has_the_density_asked_for():
    first, again = (make_sparse(2000, 1000, 0.005, "binary") for _ in range(2))
    assert (first.X != again.X).nnz == 0
    assert_array_equal(first.y, again.y)
    assert first.X.nnz / (2000 * 1000) == pytest.approx(0.005, rel=0.05)


def test_dense_signal_is_nonlinear_and_noisy():
    train, test = make_dense(4000, 8, "regression").split(seed=0)
    linear, trees = (
        model.fit(train.X, train.y).score(test.X, test.y)
        for model in (Ridge(), HistGradientBoostingRegressor(max_iter=40))
    )
    assert linear + 0.1 < trees < 0.9
