import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gbtrees.data.inputs.reading import learn_table
from gbtrees.training.dataset import Dataset, Part
from gbtrees.training.splits import hold_outs
from gbtrees.training.tuning import Tuning


def split(n_rows, classes, groups, *member):
    y = np.zeros(n_rows) if classes is None else classes
    data = Dataset.of(Part(learn_table(np.zeros((n_rows, 1))), y, None, groups))
    folds = hold_outs(data, 0, Tuning())
    return [rows.items[0] for rows in folds.split(*member)]


def test_members_hold_out_every_row_exactly_once():
    splits = [split(100, None, None, member, 4, 0.25) for member in range(4)]
    for training, held_out in splits:
        assert sorted([*training, *held_out]) == list(range(100))
    assert sorted(np.concatenate([held_out for _, held_out in splits])) == list(range(100))


@pytest.mark.parametrize("member", range(4))
def test_a_hold_out_has_its_share_of_each_class_but_never_a_lone_row(member):
    classes = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 3], [160, 32, 8, 1]))
    held_out = split(len(classes), classes, None, member, 4, 0.25)[1]
    assert_array_equal(np.bincount(classes[held_out], minlength=4), [40, 8, 2, 0])


@pytest.mark.parametrize(("fraction", "n_held"), [(0.001, 1), (0.3, 6), (0.999, 19)])
def test_a_group_is_never_on_both_sides(fraction, n_held):
    groups = np.random.default_rng(0).integers(0, 20, 500)
    for member in range(3):
        training, held_out = split(500, None, groups, member, 3, fraction)
        assert not set(groups[training]) & set(groups[held_out])
        assert len(set(groups[held_out])) == n_held


def test_many_rows_are_held_out_once_each_but_never_a_rare_class():
    classes = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [200_000, 50_000, 7]))
    held = [split(len(classes), classes, None, member, 4, 0.25)[1] for member in range(4)]
    assert_array_equal(np.sort(np.concatenate(held)), np.flatnonzero(classes < 2))
    for rows in held:
        assert np.bincount(classes[rows]) == pytest.approx([50_000, 12_500], rel=0.03)
