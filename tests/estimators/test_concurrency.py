import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numba
import numpy as np
import pytest
from inside import assert_same_model
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock
from numpy.testing import assert_array_equal
from samples import PRESETS, TASKS, fitted, mixed_frame, numbers, raw, weights_for

import gbtrees
from gbtrees.model.cores import count_threads
from gbtrees.ops.runtime import threads
from gbtrees.ops.runtime.kernels import load_jit
from gbtrees.training import booster


def assert_same_for_any_thread_count(task, X, y, weights=None, **options):
    expected = fitted(task, X, y, weights, n_jobs=1, **options)
    for n_jobs in (2, 3, 8):
        model = fitted(task, X, y, weights, n_jobs=n_jobs, **options)
        assert_same_model(model, expected)
        assert_array_equal(raw(model, X), raw(expected, X))


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("task", TASKS)
def test_the_model_is_the_same_for_any_thread_count(preset, task):
    X, y = mixed_frame(11_000)
    assert_same_for_any_thread_count(task, X, y, weights_for(y), preset=preset, n_estimators=4)


@pytest.mark.parametrize("policy", ["depthwise", "leafwise", "oblivious"])
def test_a_wide_sampled_model_is_the_same_for_any_thread_count(policy):
    options = {"subsample": 0.7, "max_features": 0.5, "min_samples_leaf": 5, "n_estimators": 3}
    X, y = numbers(7000, 70, missing=0.1)
    assert_same_for_any_thread_count("binary", X, y, grow_policy=policy, **options)


@pytest.mark.parametrize(("preset", "n_rows"), [("plain", 210_000), ("auto", 100_000)])
def test_a_large_tables_model_is_the_same_for_any_thread_count(preset, n_rows):
    X, y = numbers(n_rows, 4, missing=0.05)
    X[:, 3] = np.round(10 * X[:, 3])
    options = {"preset": preset, "n_estimators": 2, "categorical_features": [3]}
    assert_same_for_any_thread_count("binary", X, y, weights_for(y), **options)


@pytest.mark.parametrize(
    ("n_jobs", "limit", "expected"),
    [(None, "", 6), (-1, "", 6), (-2, "", 5), (-99, "", 1), (9, "2", 9), (None, "2", 2)],
)
def test_n_jobs_counts_from_the_available_cores(monkeypatch, n_jobs, limit, expected):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 6)
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert count_threads(n_jobs) == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
def test_n_jobs_defaults_to_the_cores_in_the_affinity_mask():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert count_threads(gbtrees.GBTreesRegressor().n_jobs) == 1
    finally:
        os.sched_setaffinity(0, cores)


def predictions(seed=0):
    X, y = numbers(9000, seed=seed)
    return fitted("regression", X, y, n_estimators=4, n_jobs=2).predict(X)


def at_once(work, n_threads):
    gate = threading.Barrier(n_threads)
    with ThreadPoolExecutor(n_threads) as pool:
        return list(pool.map(lambda i: (gate.wait(), work(i))[1], range(n_threads)))


def test_threads_may_fit_at_once():
    assert_array_equal(at_once(predictions, 4), [predictions(seed) for seed in range(4)])


def test_threads_may_share_a_model_from_its_first_prediction():
    X, y = mixed_frame(9000)
    model, twin = (fitted("multiclass", X, y, n_estimators=3, n_jobs=2) for _ in "ab")
    for i, found in enumerate(at_once(lambda i: raw(model, X[i:]), 6)):
        assert_array_equal(found, raw(twin, X[i:]))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_fits_and_predicts():
    expected = predictions()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(predictions).get(timeout=120), expected)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
@pytest.mark.parametrize(("n_jobs", "n_bags"), [(1, 1), (2, 1), (2, 4)])
def test_ctrl_c_stops_every_thread_and_keeps_the_earlier_model(monkeypatch, n_jobs, n_bags):
    X, y = numbers(5000)
    model = fitted("regression", X, y, n_jobs=n_jobs, n_bags=n_bags, max_depth=2)
    before, grow_tree, rounds = model.predict(X), booster.grow_tree, []

    def interrupted(*arguments):
        rounds.append(None)
        if len(rounds) > 5 and once.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return grow_tree(*arguments)

    once = threading.Lock()
    with monkeypatch.context() as patch, ThreadPoolExecutor(8) as pool:
        patch.setattr(booster, "grow_tree", interrupted)
        patch.setattr(threads, "_pool", pool)  # leaving the block waits for its threads
        with pytest.raises(KeyboardInterrupt):
            model.set_params(n_estimators=20_000).fit(X, y)
    assert len(rounds) < 20_000
    assert_array_equal(model.predict(X), before)
    assert_array_equal(model.set_params(n_estimators=10).fit(X, y).predict(X), before)


def test_a_users_own_compiled_function_is_left_alone(monkeypatch):
    load_jit("compiler")

    def add_one(x):
        return x + 1

    add_one.__module__ = None  # as SymPy's lambdify leaves it
    for listener in event._registered["numba:compile"]:
        monkeypatch.setattr(listener, "said", False, raising=False)
    assert numba.njit(add_one)(1) == 2


def test_the_classes_that_a_user_holds_are_not_the_models():
    X, y = numbers()
    model = fitted("binary", X, y)
    before = model.predict(X)
    model.classes_[:] = model.classes_[::-1].copy()
    assert_array_equal(model.predict(X), before)


def run_python(script, folder, **environment):
    environment = os.environ | {"PYTHONPATH": str(Path(gbtrees.__file__).parents[1])} | environment
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_thread_that_outlives_the_main_one_still_gets_its_work_done(tmp_path):
    script = """
import threading
import time
from gbtrees.ops.runtime.threads import parallel_map

def work():
    threading.main_thread().join()
    print(parallel_map(abs, [-1, -2, -3], 2))

threading.Thread(target=work).start()
"""
    result = run_python(script, tmp_path)
    assert result.stdout.strip() == "[1, 2, 3]", result.stderr


@pytest.mark.skipif(
    not hasattr(numba.config, "CACHE_LOCATOR_CLASSES"),
    reason="needs a newer Numba",
)
def test_without_a_writable_cache_it_works_and_says_once_that_it_compiles(tmp_path):
    script = """
import numpy as np
from gbtrees.ops import apply_adagrad
from gbtrees.ops.runtime import kernels

kernels.shipped_code = lambda: None
for dtype in (np.float32, np.float64):
    print(apply_adagrad(np.ones(1, dtype), np.full(1, 9, dtype), 0.625, [4.0]))
"""
    blocked = tmp_path / "file"  # no folder can be made beneath a file, even by root
    blocked.touch()
    folders = dict.fromkeys(("NUMBA_CACHE_DIR", "HOME", "XDG_CACHE_HOME"), str(blocked / "cache"))
    only_that_folder = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    result = run_python(script, tmp_path, **folders, **only_that_folder)
    assert result.stdout.splitlines() == ["[0.5]"] * 2, result.stderr
    assert result.stderr.count("compiling its kernels") == 1
    assert list(tmp_path.iterdir()) == [blocked]


def can_compile():
    return numba.njit(lambda: 7)()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_while_a_thread_compiles_can_compile():
    load_jit("compiler")
    is_held = threading.Event()

    def compile_slowly():
        with global_compiler_lock:
            is_held.set()
            time.sleep(0.5)

    threading.Thread(target=compile_slowly).start()
    is_held.wait()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(can_compile).get(timeout=60) == 7


def test_progress_needs_no_standard_error(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert fitted("regression", *numbers(), verbose=1).n_iter_ == 10


def test_the_limit_that_dask_sets_for_its_workers_does_not_bind_this_process(monkeypatch):
    import dask
    import distributed  # noqa: F401

    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    for name, value in dask.config.get("distributed.nanny.pre-spawn-environ").items():
        monkeypatch.setenv(name, str(value))
    assert count_threads(None) == 8
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_")  # so the limit is the user's own
    assert count_threads(None) == 1
