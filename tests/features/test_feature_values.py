import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from stages import training_set

from gbtrees.data.inputs.reading import learn_table, read_table
from gbtrees.data.slices import PerSlice
from gbtrees.features.kinds.arithmetic import Arithmetic
from gbtrees.features.kinds.calendar import CalendarParts
from gbtrees.features.kinds.levels import Indicators
from gbtrees.features.kinds.statistic import Statistics
from gbtrees.features.levels import LevelTargets
from gbtrees.ops import features as kinds


def computed(table, block):
    return np.array([block.values_of(table, feature) for feature in range(len(block))])


@pytest.mark.parametrize("origin_row", [0, 100_000, -2])
def test_calendar_parts_equal_those_of_pandas(origin_row):
    days = np.arange("1599-01-01", "2402-01-01", dtype="datetime64[D]")
    seconds = np.random.default_rng(0).choice([0, 1, 43_200, 86_399], len(days))
    dates = pd.Series(np.append(days + seconds.astype("m8[s]"), np.datetime64("NaT", "s")))
    frame = dates.to_frame("when")
    table = read_table(frame, learn_table(frame.iloc[[origin_row]]).schema)
    expected = {
        kinds.TIME_OF_DAY: (dates - dates.dt.normalize()).dt.total_seconds(),
        kinds.WEEKDAY: dates.dt.day_of_week,
        kinds.DAY_OF_MONTH: dates.dt.day,
        kinds.MONTH_AND_DAY: dates.dt.month * 100 + dates.dt.day,
    }
    found = computed(table, CalendarParts.of([(0, part) for part in expected]))
    assert_array_equal(found, list(expected.values()))


def test_arithmetic_equals_numpys_with_zeros_blanks_and_infinities():
    a, b = np.reshape(np.meshgrid(*[[0, 1.5, -4, np.nan, np.inf]] * 2), (2, -1))
    table = learn_table(np.column_stack([a, b]))
    found = computed(table, Arithmetic.of_pairs(table.schema, [(0, 1)]))
    with np.errstate(all="ignore"):
        assert_array_equal(found, [a - b, a * b, a / b])


def test_an_indicator_tells_missing_from_unseen():
    schema = learn_table(pd.DataFrame({"c": ["a", "b", None]})).schema
    table = read_table(pd.DataFrame({"c": ["a", "b", None, "new"]}), schema)
    found = computed(table, Indicators.of([(0, 1), (0, -1)]))
    assert_array_equal(found, [[0, 1, np.nan, np.nan], [0, 0, 1, np.nan]])


def learned(rows, columns):
    return Statistics.learn_each(rows, [columns], of_residuals=False)[0].block


@pytest.mark.parametrize("columns", [(0,), (0, 1), (2, 0, 1)])
def test_lookups_give_each_levels_share_and_smoothed_mean(columns):
    rng = np.random.default_rng(0)
    distinct = rng.choice([*"abcdefg", None], (350, 3))
    frame = pd.DataFrame(np.vstack([distinct, distinct]))  # so that every key has two rows
    rows = training_set(frame, rng.normal(size=700))
    part = rows.data.gather()
    block = learned(rows, columns)
    levels = pd.Series(part.y).groupby([frame[j].fillna("blank") for j in columns])
    sizes = levels.transform("size")
    prior = block.prior_weight
    means = (levels.transform("sum") + prior * part.y.mean()) / (sizes + prior)
    assert_allclose(computed(part.table, block), [sizes / 700, means], atol=1e-5)
    unseen = read_table([["new"] * 3], rows.schema)
    assert_allclose(computed(unseen, block), [[0], [part.y.mean()]], atol=1e-5)


@pytest.mark.parametrize("group_size", [1, 10])
def test_a_training_rows_statistic_ignores_its_own_groups_targets(group_size):
    rng = np.random.default_rng(0)
    y = rng.normal(size=300).astype(np.float32)
    groups = np.arange(300) // group_size
    frame = pd.DataFrame({"c": rng.choice([*"abc"], 300)})
    rows = training_set(frame, y, groups=groups if group_size > 1 else None)

    def ordered(y):
        targets = LevelTargets(PerSlice.of(y[None]), None)
        targets.means[:] = 0
        return targets.average_in_stages(rows.levels((0,)), rows.stages, 3.0)[1].items[0][1]

    for first in range(0, 300, 30):
        is_changed = groups == groups[first]
        changed = np.where(is_changed, y + 100, y)
        assert_array_equal(ordered(changed)[is_changed], ordered(y)[is_changed])
