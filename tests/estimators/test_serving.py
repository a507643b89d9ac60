"""`load_predictor` gives the estimator's answers, and loads none of the heavy libraries."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import polars as pl
import pytest
from numpy.testing import assert_array_equal
from sample_tasks import KINDS, task
from samples import fitted, mixed_frame, numbers

import gbtrees

METHODS = {
    "predict": (),
    "predict_proba": (),
    "decision_function": (),
    "predict_set": (0.8,),
    "predict_interval": (0.8,),
    "predict_survival": ([1.0, 2.0],),
}


def served(model, folder):
    model.save(folder / "model.gbt")
    return gbtrees.load_predictor(folder / "model.gbt")


@pytest.mark.parametrize("kind", KINDS)
def test_it_answers_as_the_estimator_does(kind, tmp_path):
    model, X, y, more = task(kind, early_stopping=True)
    predictor, n_compared = served(model.fit(X, y, **more), tmp_path), 0
    for name, arguments in METHODS.items():
        if not hasattr(model, name):
            with pytest.raises(TypeError, match=f"{name} is for a"):
                getattr(predictor, name)(X, *arguments)
            continue
        for rows in (X, X.iloc[0].to_dict(), X[:3].to_dict("records"), pl.from_pandas(X)):
            with suppress(ValueError):  # not every loss has intervals
                expected = getattr(model, name)(rows, *arguments)
                assert_array_equal(getattr(predictor, name)(rows, *arguments), expected)
                n_compared += 1
    assert n_compared >= 4


def test_many_threads_may_share_it_from_its_first_answer(tmp_path):
    X, y = numbers()
    model = fitted("multiclass", X, y)
    predictor, batches = served(model, tmp_path), [X[i : i + 1 + i % 3 * 150] for i in range(60)]
    with ThreadPoolExecutor(8) as pool:
        for rows, found in zip(batches, pool.map(predictor.predict_proba, batches), strict=True):
            assert_array_equal(found, model.predict_proba(rows))


def test_a_new_process_answers_with_numpy_alone(tmp_path):
    X, y = mixed_frame()
    X["note"] = [f"a {'fine' if own > 1 else 'poor'} visit, number {i}" for i, own in enumerate(y)]
    model = fitted("regression", X, y, preset="auto", n_bags=2)
    row = json.loads(X.iloc[1].to_json()) | {"joined": "2022-03-04"}
    served(model, tmp_path)
    script = f"""
import sys, gbtrees
print(gbtrees.load_predictor("model.gbt").predict_interval({row!r}).tolist())
print([name for name in ("sklearn", "pandas", "scipy", "numba", "pyarrow") if name in sys.modules])
"""
    lines = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert lines.splitlines() == [str(model.predict_interval(row).tolist()), "[]"]


def test_other_files_are_refused_by_name(tmp_path):
    (path := tmp_path / "model.gbt").write_text("a,b\n")
    with pytest.raises(ValueError, match=r"model\.gbt' is not a gbtrees model"):
        gbtrees.load_predictor(path)
    model = gbtrees.GBTreesRegressor(preset="plain", n_estimators=3)
    gbtrees.cross_fit(model, *numbers(), cv=2).save(path)
    with pytest.raises(ValueError, match="cross_fit"):
        gbtrees.load_predictor(path)
