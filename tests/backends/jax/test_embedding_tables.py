import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gbtrees import embedding
from gbtrees.backends.jax.config import TableConfig
from gbtrees.backends.jax.state import Slots
from gbtrees.backends.jax.tables import DeviceRule, descend
from gbtrees.embedding import load_proximal_adagrad_parameters as load
from gbtrees.embedding import retrieve_proximal_adagrad_parameters as retrieve

REFERENCE = json.loads((Path(__file__).parents[2] / "reference/adagrad.json").read_text())
CASES = [case for case in REFERENCE["cases"] if case["dtype"] == "float32"]
TABLE = TableConfig("leaves", 10, 2)
PARAMETERS = np.arange(20, dtype=np.float32).reshape(10, 2)


@pytest.fixture(autouse=True)
def unconfigured():
    yield
    embedding.reset()


def load_all(table, parameters, accumulators, n_shards):
    for shard in range(n_shards):
        rows = table.shard_rows(n_shards, shard)
        load(parameters[rows], accumulators[rows], n_shards, shard, table_name=table.name)


def as_table(values, case):
    n_rows = case["shape"][0] if case["op"].startswith("Sparse") else 1
    width = int(np.prod(case["shape"])) // n_rows
    return np.array(values, dtype=object).astype(np.float32).reshape(-1, width)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_adagrad_on_devices_matches_tensorflow(case):
    slots = Slots(as_table(case["var"], case), as_table(case["accum"], case))
    table = TableConfig("t", *slots.parameters.shape, sharding="mod")
    embedding.configure(table)
    load_all(table, *slots, 3)
    for step in case["steps"]:
        rule = DeviceRule(*np.array([step["lr"], step.get("l1", 0), step.get("l2", 0)], np.float32))
        gradients, indices = as_table(step["grad"], case), step.get("indices", [0])
        if case.get("update_slots", True):
            embedding.sparse_apply_proximal_adagrad(*rule, gradients, indices, table_id=0)
            slots = Slots(*retrieve(1, 0, table_id=0))
        else:  # a table always keeps its accumulators up, so this is the step without that
            for row, gradient in zip(indices, gradients, strict=True):
                row_slots = Slots(slots.parameters[row], slots.accumulators[row])
                slots.parameters[row] = jax.jit(descend)(row_slots, rule, gradient).parameters
        for actual, name in zip(slots, ("var", "accum"), strict=True):
            assert_allclose(actual, as_table(step["expected"][name], case), rtol=2e-6, atol=2e-6)


def test_shards_have_the_promised_rows():
    def shards(table):
        return [table.shard_rows(4, shard).tolist() for shard in range(4)]

    assert shards(TABLE) == [[0, 1, 2], [3, 4, 5], [6, 7], [8, 9]]
    assert shards(TableConfig("t", 10, 1, "mod")) == [[0, 4, 8], [1, 5, 9], [2, 6], [3, 7]]
    assert shards(TableConfig("t", 2, 1)) == [[0], [1], [], []]


@pytest.mark.parametrize("sharding", ["contiguous", "mod"])
@pytest.mark.parametrize(("n_loaded", "n_retrieved"), [(4, 4), (1, 3), (7, 2), (12, 13)])
def test_a_table_comes_back_in_any_number_of_shards(sharding, n_loaded, n_retrieved):
    table = TableConfig("leaves", 10, 2, sharding)
    embedding.configure([TableConfig("other", 3, 1), table])
    load_all(table, PARAMETERS, PARAMETERS + 1, n_loaded)
    for shard in range(n_retrieved):
        parameters, accumulators = retrieve(n_retrieved, shard, table_id=1)
        assert_array_equal(
            parameters, PARAMETERS[table.shard_rows(n_retrieved, shard)], strict=True
        )
        assert_array_equal(accumulators, parameters + 1, strict=True)
    assert_array_equal(embedding.lookup([9, 0, 9], table_id=1), PARAMETERS[[9, 0, 9]], strict=True)


def test_each_device_holds_a_copy_of_its_own_shard():
    embedding.configure(TABLE)
    given = PARAMETERS.copy()
    load_all(TABLE, given, jax.numpy.asarray(given), 4)
    given[:] = -1
    held = embedding._tables.find(0).whole("test").optimizer.parameters.addressable_shards
    assert [shard.device for shard in held] == jax.devices()
    assert [float(shard.data[0, 0]) for shard in held] == [0, 6, 12, 16]


def test_nothing_is_loaded_before_configuring_unless_it_brings_a_config():
    with pytest.raises(ValueError, match="No tables are configured"):
        load(PARAMETERS, PARAMETERS, 1, 0, table_id=0)
    load(PARAMETERS, PARAMETERS, 1, 0, table_id=0, config=TABLE)
    embedding.configure([TABLE])
    assert_array_equal(retrieve(1, 0, table_id=0, config=TABLE)[0], PARAMETERS)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"table_name": ""}, "exactly one of table_id and table_name"),
        ({"table_id": 0}, "exactly one of table_id and table_name"),
        ({"table_name": "roots"}, "no table 'roots'.*0: 'leaves'"),
        ({"table_name": "", "table_id": 1}, "no table 1"),
        ({"table_name": "", "table_id": -2}, "table_id must be"),
        ({"shard_id": 4}, "shard_id must be an integer from 0 to 3"),
        ({"shard_id": -1}, "shard_id must be"),
        ({"shard_id": 1.0}, "shard_id must be"),
        ({"num_shards": 0}, "num_shards must be"),
        ({"shard_id": 2}, r"must have shape \(2, 2\)"),
        ({"accumulators": np.ones((3, 1), np.float32)}, r"accumulators has shape \(3, 1\)"),
        ({"accumulators": np.ones((3, 2))}, "accumulators must be a float32 array"),
        ({"parameters": [[1, 2]] * 3}, "parameters must be a float32 array, but is list"),
        ({"parameters": np.ones(6, np.float32)}, "rank 2"),
        ({"config": TableConfig("leaves", 10, 2, "mod")}, "conflicts"),
        ({"config": "leaves"}, "A config is a TableConfig"),
    ],
)
def test_a_bad_load_says_why_and_changes_nothing(change, words):
    load(PARAMETERS, PARAMETERS, 1, 0, table_id=0, config=TABLE)
    ones = np.ones((3, 2), np.float32)
    sound = {"parameters": ones, "accumulators": ones, "num_shards": 4, "shard_id": 0}
    with pytest.raises(ValueError, match=words):
        load(**sound | {"table_name": "leaves"} | change)
    assert_array_equal(retrieve(1, 0, table_id=0), [PARAMETERS, PARAMETERS])


def test_a_first_call_that_fails_configures_nothing():
    wrong = TableConfig("leaves", 11, 2)
    with pytest.raises(ValueError, match="must have shape"):
        load(PARAMETERS, PARAMETERS, 1, 0, table_id=0, config=wrong)
    load(PARAMETERS, PARAMETERS, 1, 0, table_id=0, config=TABLE)
    assert_array_equal(embedding.lookup([3], table_id=0), PARAMETERS[[3]])


def test_a_pickled_config_and_shard_name_no_private_module():
    load(PARAMETERS, PARAMETERS, 1, 0, table_id=0, config=TABLE)
    stored = pickle.dumps((TABLE, retrieve(1, 0, table_id=0)))
    assert b"backends" not in stored
    assert pickle.loads(stored)[0] == TABLE


def test_a_missing_shard_is_named():
    for shard in 0, 2:
        rows = TABLE.shard_rows(3, shard)
        load(PARAMETERS[rows], PARAMETERS[rows], 3, shard, table_id=0, config=TABLE)
    with pytest.raises(ValueError, match="Cannot train: table 'leaves' is missing shard 1 of 3"):
        embedding.sparse_apply_proximal_adagrad(0.1, 0, 0, [[1, 1]], [0], table_id=0)
    with pytest.raises(ValueError, match="missing shard 1 of 3"):
        retrieve(2, 0, table_id=0)
    assert_array_equal(retrieve(3, 0, table_id=0)[0], PARAMETERS[:4])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((0, 0, 0, [[1, 1]], [0]), "lr must be above 0"),
        ((1, -1, 0, [[1, 1]], [0]), "at least 0"),
        ((1, 0, 0, [[1, 1]], [10]), r"indices\[0\] is 10"),
        ((1, 0, 0, [[1, 1]], [True]), "indices must hold integers"),
        ((1, 0, 0, [[1]], [0]), "grad has shape"),
    ],
)
def test_a_bad_step_says_why(arguments, words):
    load(PARAMETERS, PARAMETERS, 1, 0, table_id=0, config=TABLE)
    with pytest.raises(ValueError, match=words):
        embedding.sparse_apply_proximal_adagrad(*arguments, table_id=0)


@pytest.mark.parametrize(
    ("configure", "words"),
    [
        (lambda: TableConfig("", 1, 1), "name"),
        (lambda: TableConfig("t", 0, 1), "vocabulary_size"),
        (lambda: TableConfig("t", 1, 1, "div"), "sharding"),
        (lambda: embedding.configure([TABLE, TABLE]), "name of its own"),
        (lambda: embedding.configure(TABLE, devices=[]), "at least one of"),
        (lambda: embedding.configure(TABLE, devices=[0, 1]), "at least one of"),
        (lambda: embedding.configure(TABLE, devices=jax.devices()[0]), "at least one of"),
        (lambda: embedding.configure({TABLE}), "a list of them"),
        (lambda: embedding.configure(None), "a list of them"),
        (lambda: [embedding.configure(TABLE, devices=[d]) for d in jax.devices()], "conflict"),
    ],
)
def test_a_bad_configuration_says_why(configure, words):
    with pytest.raises(ValueError, match=words):
        configure()
