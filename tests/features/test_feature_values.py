import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gbtrees.data.inputs.reading import learn_table, read_table
from gbtrees.data.slices import PerSlice
from gbtrees.features.feature_set import formulas_of
from gbtrees.features.kinds import statistic
from gbtrees.ops import features as kinds
from gbtrees.training.dataset import Dataset
from gbtrees.training.folds import Splitter
from gbtrees.training.sliced_dataset import SlicedDataset


def computed(table, definitions, known=()):
    formulas = formulas_of(table.schema, np.array(definitions, np.int32), known)
    values = np.empty((len(definitions), table.n_rows))
    kinds.compute_features(formulas, np.arange(len(values)), table.block(slice(None)), values)
    return values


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
    found = computed(table, [(kinds.CALENDAR, 0, part) for part in expected])
    assert_array_equal(found, list(expected.values()))


def test_arithmetic_equals_numpys_with_zeros_blanks_and_infinities():
    a, b = np.reshape(np.meshgrid(*[[0, 1.5, -4, np.nan, np.inf]] * 2), (2, -1))
    operations = kinds.DIFFERENCE, kinds.PRODUCT, kinds.RATIO
    found = computed(learn_table(np.column_stack([a, b])), [(kind, 0, 1) for kind in operations])
    with np.errstate(all="ignore"):
        assert_array_equal(found, [a - b, a * b, a / b])


def test_an_indicator_tells_missing_from_unseen():
    schema = learn_table(pd.DataFrame({"c": ["a", "b", None]})).schema
    table = read_table(pd.DataFrame({"c": ["a", "b", None, "new"]}), schema)
    found = computed(table, [(kinds.INDICATOR, 0, 1), (kinds.INDICATOR, 0, -1)])
    assert_array_equal(found, [[0, 1, np.nan, np.nan], [0, 0, 1, np.nan]])


def encoded(table, columns, y):
    targets = statistic.level_targets(PerSlice.of(y[None].astype(np.float32)), None)
    return statistic.encode(columns, statistic.find_levels(PerSlice.of(table), columns), targets)


@pytest.mark.parametrize("columns", [(0,), (0, 1), (2, 0, 1)])
def test_lookups_give_each_levels_share_and_smoothed_mean(columns):
    rng = np.random.default_rng(0)
    frame, y = pd.DataFrame(rng.choice([*"abcdefg", None], (700, 3))), rng.normal(size=700)
    table = learn_table(frame)
    known = (encoded(table, columns, y),)
    definitions = [(kinds.LOOKUP, 0, statistic.COUNT), (kinds.LOOKUP, 0, statistic.COUNT + 1)]
    levels = pd.Series(y).groupby([frame[j].fillna("blank") for j in columns])
    sizes, prior = levels.transform("size"), known[0].prior_weight
    means = (levels.transform("sum") + prior * y.mean()) / (sizes + prior)
    assert_allclose(computed(table, definitions, known), [sizes / 700, means], atol=1e-5)
    unseen = read_table([["new"] * 3], table.schema)
    assert_allclose(computed(unseen, definitions, known), [[0], [y.mean()]], atol=1e-5)


@pytest.mark.parametrize("group_size", [1, 10])
def test_a_training_rows_statistic_ignores_its_own_groups_targets(group_size):
    rng = np.random.default_rng(0)
    table, y = learn_table(pd.DataFrame({"c": rng.choice([*"abc"], 300)})), rng.normal(size=300)
    groups = np.arange(300) // group_size if group_size > 1 else None

    def ordered(y):
        targets = statistic.level_targets(PerSlice.of(y[None].astype(np.float32)), None)
        rows = statistic.find_levels(PerSlice.of(table), (0,)), targets._replace(priors=np.zeros(1))
        stages = Splitter(SlicedDataset.of(Dataset(table, y, None, groups))).stages(0)
        return statistic.encode_in_stages(encoded(table, (0,), y), *rows, stages)[1].items[0][0]

    for first in range(0, 300, 30):
        own = np.arange(300) // group_size == first // group_size
        assert_array_equal(ordered(y + 100 * own)[own], ordered(y)[own])
