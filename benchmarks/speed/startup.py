"""The start-up section: new processes that import, fit the default and predict, or that serve.

Each has an empty Numba cache, and starts outside the checkout.
"""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

import joblib
import numpy as np
import pandas as pd

from benchmarks.libraries import ESTIMATORS, Trees, like_for_like, make_model
from benchmarks.report import print_table, progress
from benchmarks.speed.session import Session
from datasets import Table, make_dense, make_sparse

_FIT = """
import joblib, pandas
from {module} import {prefix}Classifier

X, y = {reading}
{prefix}Classifier(**{settings!r}).fit(X, y).predict_proba(X)
"""
_FROM_CSV = "(X := pandas.read_csv('small.csv')), X.pop('y')"
_COMMAND = """
from gbtrees.cli.main import main
assert not main("train small.csv --target y --model small.gbt --quiet".split())
assert not main("predict small.gbt small.csv --output out.csv".split())
"""
_SERVE = {
    "gbtrees": "import gbtrees; gbtrees.load_predictor('{name}.gbt').predict({row!r})",
    "lightgbm": """
import sys
sys.modules.update(dict.fromkeys(["sklearn", "pandas", "pyarrow", "polars", "matplotlib", "dask"]))
import lightgbm
lightgbm.Booster(model_file="{name}.txt").predict([list({row!r}.values())])
""",
}
_PEAK = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


def run(session: Session) -> pd.DataFrame:
    found = []
    for case, programs in [*_fits(session).items(), *_serving(session).items()] * session.repeats:
        for library in programs.keys() & set(session.libraries):
            progress(f"start-up, {case}, {library}")
            found.append((case, library, *_measure(programs[library], session)))
    frame = pd.DataFrame(found, columns=["case", "library", "seconds", "MB"])
    medians = frame.groupby(["case", "library"], sort=False).median().unstack()
    results = pd.DataFrame({f"{b}, {a}": medians[a, b] for a, b in medians}).reset_index()
    print_table("Start-up", results)
    return results


def _fits(session: Session) -> dict[str, dict[str, str]]:
    tables = {
        "small": make_dense(1000, 10, "binary"),
        "large": make_dense(session.rows(100_000), 10, "binary"),
        "sparse": make_sparse(session.rows(5_000), 1000, 0.01, "binary"),
    }
    for name, table in tables.items():
        joblib.dump((table.X, table.y), session.scratch / name)
    small = pd.DataFrame(tables["small"].X).add_prefix("x").assign(y=tables["small"].y)
    small.to_csv(session.scratch / "small.csv", index=False)

    def program(library: str, reading: str, **settings: object) -> str:
        module, prefix = ESTIMATORS[library]
        settings |= {"n_jobs": session.threads, "verbose": -1}
        return _FIT.format(module=module, prefix=prefix, reading=reading, settings=settings)

    both, alike = ("gbtrees", "lightgbm"), Trees(100, depth=6)
    cases = {
        f"default, {name}": {one: program(one, f"joblib.load({name!r})") for one in both}
        for name in tables
    }
    return cases | {
        "plain, large": {
            one: program(one, "joblib.load('large')", **like_for_like(one, alike)) for one in both
        },
        "command": {"gbtrees": _COMMAND, "lightgbm": program("lightgbm", _FROM_CSV)},
    }


def _serving(session: Session) -> dict[str, dict[str, str]]:
    """A default model, and LightGBM's of as many trees, each answer one row."""
    table = make_dense(session.rows(20_000), 10, "binary")
    X = pd.DataFrame(table.X).add_prefix("x")
    # Splits on sets of levels make every node wider, and little noise makes the trees many.
    grades = pd.qcut(X["x0"], 40, labels=False)
    sizes = np.exp(X["x4"] / 2 + X["x2"] * X["x3"] / 4) * (1 + grades * 7 % 11)
    graded = Table("graded", "regression", X.assign(x0=grades.astype("category")), sizes.to_numpy())
    return _serve(replace(table, X=X), "numbers", session) | _serve(graded, "categories", session)


def _serve(table: Table, name: str, session: Session) -> dict[str, dict[str, str]]:
    files = [session.scratch / f"{name}.gbt"]
    model = make_model("gbtrees", table, session.threads).fit(table.X, table.y)
    model.save(files[0])
    if "lightgbm" in session.libraries:
        files.append(session.scratch / f"{name}.txt")
        peer = make_model("lightgbm", table, session.threads, n_estimators=model.n_trees_)
        peer.fit(table.X, table.y).booster_.save_model(files[1])
    sizes = " and ".join(f"{file.stat().st_size / 1e6:.2f}" for file in files)
    case = f"serving {model.n_trees_} trees of {name}, from files of {sizes} MB"
    row = table.X.iloc[0].to_dict()
    return {case: {library: one.format(name=name, row=row) for library, one in _SERVE.items()}}


def _measure(program: str, session: Session) -> tuple[float, float]:
    """Return the seconds of a process, and on Linux its peak memory in MB."""
    command = [sys.executable, "-c", program + _PEAK * (sys.platform == "linux")]
    environment = os.environ | {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=session.scratch)}
    start = time.perf_counter()
    peak = subprocess.check_output(command, cwd=session.scratch, env=environment)
    return time.perf_counter() - start, float(peak or "nan") * 1024 / 1e6
