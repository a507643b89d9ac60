import json
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose, assert_array_equal

from gbtrees.ops.adagrad import (
    apply_adagrad,
    apply_proximal_adagrad,
    sparse_apply_adagrad,
    sparse_apply_proximal_adagrad,
)

CASES = json.loads((Path(__file__).parents[1] / "reference/adagrad.json").read_text())["cases"]
OPS = {
    "ApplyAdagrad": apply_adagrad,
    "ApplyProximalAdagrad": apply_proximal_adagrad,
    "SparseApplyAdagrad": sparse_apply_adagrad,
    "SparseApplyProximalAdagrad": sparse_apply_proximal_adagrad,
}
TOLERANCES = {"float32": 2e-6, "float64": 1e-14}


def floats(values, dtype):
    return np.array(values, dtype=object).astype(dtype)


def strided(array):
    view = np.zeros((*array.shape, 2), array.dtype)[..., 1]
    view[...] = array
    return view


def read_only(array):
    array.flags.writeable = False
    return array


LAYOUTS = {
    "contiguous": np.array,
    "fortran": lambda array: np.array(array, order="F"),
    "strided": strided,
    "reversed": lambda array: array[::-1].copy()[::-1] if array.ndim else array,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_matches_tensorflow(case, layout):
    dtype, lay_out = case["dtype"], LAYOUTS[layout]
    state = {name: lay_out(floats(case[name], dtype)) for name in ("var", "accum")}
    options = {name: case[name] for name in ("use_locking", "update_slots") if name in case}
    for step in case["steps"]:
        arguments = {name: step[name] for name in ("lr", "l1", "l2", "indices") if name in step}
        grad = read_only(lay_out(floats(step["grad"], dtype)))
        assert OPS[case["op"]](**state, **arguments, **options, grad=grad) is state["var"]
        for name, actual in state.items():
            expected = floats(step["expected"][name], dtype)
            assert_allclose(actual, expected, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


def test_interleaved_views_of_one_table_are_not_aliases():
    table = np.array([[1.0, 9.0, 7.0]] * 2)
    apply_adagrad(table[:, 0], table[:, 1], 0.5, [4, 0])
    assert_allclose(table, [[0.6, 25, 7], [1, 9, 7]])


def test_empty_arrays_are_accepted():
    assert apply_adagrad(np.ones((3, 0)), np.ones((3, 0)), 0.1, np.ones((3, 0))).shape == (3, 0)


def valid_arguments(op):
    arguments = {"var": np.ones((3, 2)), "accum": np.ones((3, 2)), "grad": np.ones((3, 2))}
    arguments["lr"] = 0.1
    if "Proximal" in op:
        arguments |= {"l1": 0.1, "l2": 0.1}
    if "Sparse" in op:
        arguments["indices"] = [0, 2, 0]
    return arguments


def assert_refused(op, arguments, name):
    before = {key: np.array(arguments[key]) for key in ("var", "accum")}
    with pytest.raises(ValueError, match=name):
        OPS[op](**arguments)
    for key, values in before.items():
        assert_array_equal(arguments[key], values)


BAD_ARGUMENTS = [
    ("var", [[1.0, 1.0]] * 3),
    ("var", np.ones((3, 2), np.int64)),
    ("var", np.ones((3, 2), np.float16)),
    ("var", read_only(np.ones((3, 2)))),
    ("var", as_strided(np.ones(4), (3, 2), (8, 8))),
    ("accum", np.ones((3, 2), np.float32)),
    ("accum", np.ones((2, 3))),
    ("accum", read_only(np.ones((3, 2)))),
    ("grad", np.ones((3, 2), np.float32)),
    ("grad", np.ones((2, 2))),
    ("grad", np.ones(2)),
    ("grad", [["a", "b"]] * 3),
    ("grad", None),
    *[("lr", value) for value in (-0.1, np.nan, np.inf, [0.1], "0.1", None, 1j)],
    *[(name, value) for name in ("l1", "l2") for value in (-1, np.nan, np.ones(2))],
    *[("indices", value) for value in ([0, 1, 3], [0, 1, -1], [0.0, 1.0, 2.0], [[0, 1, 2]], 0)],
    ("indices", [True, False, True]),
    ("indices", np.array([0, 1, 2**63], np.uint64)),
]


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        (op, name, value)
        for op in OPS
        for name, value in BAD_ARGUMENTS
        if name in valid_arguments(op)
    ],
)
def test_bad_argument_is_named_and_changes_nothing(op, name, value):
    assert_refused(op, valid_arguments(op) | {name: value}, name)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("name", "other"), [("accum", "var"), ("grad", "var"), ("grad", "accum")])
def test_aliased_arrays_are_refused(op, name, other):
    arguments = valid_arguments(op)
    assert_refused(op, arguments | {name: arguments[other][::-1]}, "memory")


def test_proximal_step_needs_a_positive_rate():
    op = "ApplyProximalAdagrad"
    assert_refused(op, valid_arguments(op) | {"lr": 0}, "lr")


def test_sparse_op_refuses_a_scalar():
    op = "SparseApplyAdagrad"
    assert_refused(op, valid_arguments(op) | {"var": np.ones(()), "accum": np.ones(())}, "scalar")


def test_locked_updates_through_different_views_equal_serial_ones():
    size, steps = 20_000, 100
    var, accum, grad = np.zeros(size), np.ones(size), np.ones(size)
    views = [np.s_[:], np.s_[::-1], np.s_[:], np.s_[::-1]]
    start = threading.Barrier(len(views))

    def train(view):
        start.wait()
        for _ in range(steps):
            apply_adagrad(var[view], accum[view], 0.1, grad, use_locking=True)

    with ThreadPoolExecutor(len(views)) as pool:
        list(pool.map(train, views))

    serial_var, serial_accum = np.zeros(()), np.ones(())
    for _ in range(steps * len(views)):
        apply_adagrad(serial_var, serial_accum, 0.1, 1.0)
    assert_array_equal(accum, serial_accum)
    assert_array_equal(var, serial_var)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_gets_a_free_lock_and_whole_updates():
    var, accum, grad = np.zeros(200_000), np.ones(200_000), np.ones(200_000)
    done = threading.Event()

    def step():
        apply_adagrad(var, accum, 0.1, grad, use_locking=True)

    def train():
        while not done.is_set():
            step()

    def child():
        step()
        assert accum.min() == accum.max()

    step()
    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        for _ in range(3):
            process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
            process.start()
            process.join(60)
            assert process.exitcode == 0
    finally:
        done.set()
        trainer.join()
