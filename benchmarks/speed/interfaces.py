"""The interfaces section: many small jobs on one thread, each beside the quickest peer at it.

A job is a function that takes a library's name, prepares what it needs, and returns the call to
time. Peers are called through their scikit-learn estimators.
"""

import io
import pickle
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import GridSearchCV
from threadpoolctl import threadpool_limits

import gbtrees
from benchmarks.libraries import Trees, like_for_like, make_model, prepare
from benchmarks.report import geometric_mean, print_table, progress
from benchmarks.speed.session import Session
from datasets import Table, make_dense, make_sparse

Call = Callable[[], Any]

_TREES = Trees(60, depth=6)
_QUICKEST = ("bonsai", "hessboost", "lightgbm")
_LIGHTGBM = ("lightgbm",)
_LEAST_SECONDS = 0.05  # of one timing; a quicker call is repeated
_CHANCES = np.array([0.05, 0.5, 0.95])


class Job(NamedTuple):
    prepare: Callable[[str], Call]
    peers: Sequence[str] = _QUICKEST


def run(session: Session) -> pd.DataFrame:
    rows = []
    with threadpool_limits(1):
        for name, job in (_fits(session) | _uses(session)).items():
            peers = [peer for peer in job.peers if peer in session.libraries]
            if not peers:
                continue
            progress(f"interfaces, {name}")
            seconds = {library: _seconds(job.prepare(library)) for library in [*peers, "gbtrees"]}
            peer = min(peers, key=seconds.__getitem__)
            rows.append((name, 1e3 * seconds["gbtrees"], peer, seconds["gbtrees"] / seconds[peer]))
    results = pd.DataFrame(rows, columns=["job", "ms", "quickest peer", "time over the peer's"])
    print_table("Interfaces, in CPU time on one thread", results)
    if rows:
        print(f"\nGeometric mean: {geometric_mean(results.iloc[:, -1]):.2f}")
    return results


def _seconds(call: Call) -> float:
    timer = timeit.Timer(call, timer=time.process_time)
    number = int(_LEAST_SECONDS / (timer.timeit(1) + 1e-5)) + 1
    return min(timer.repeat(repeat=3, number=number)) / number


def _fits(session: Session) -> dict[str, Job]:
    dense = make_dense(session.rows(30_000), 40, "binary")
    numbers = make_dense(session.rows(20_000), 15, "regression")
    sparse = make_sparse(session.rows(20_000), 5_000, 0.005, "binary")
    ranks = pd.qcut(numbers.y, 10, labels=False)
    ranked = replace(numbers, task="multiclass", y=ranks)
    frame = pd.DataFrame(numbers.X).add_prefix("x")
    words = (frame.iloc[:, :5] * 30).round().astype(int).astype(str).add("w")
    strings = replace(numbers, X=frame.assign(**words))
    half_of_rows: dict[str, Any] = {"subsample": 0.5}
    tenth_of_columns: dict[str, Any] = {"colsample_bytree": 0.1}
    with_samples = ("hessboost", "xgboost")
    return {
        "fit stumps": Job(partial(_fit, dense, Trees(300, depth=1))),
        "fit on half of the rows": Job(partial(_fit, dense, _TREES, **half_of_rows), with_samples),
        "fit on a tenth of the columns": Job(
            partial(_fit, dense, _TREES, **tenth_of_columns), (*with_samples, "lightgbm")
        ),
        "fit strings": Job(partial(_fit, strings, _TREES), ("hessboost", "lightgbm")),
        "fit a sparse matrix": Job(partial(_fit, sparse, _TREES), _LIGHTGBM),
        "fit ten ordered classes": Job(partial(_fit_ordered, ranked)),
        "a grid search on 100 rows": Job(partial(_search, dense[:100])),
    }


def _uses(session: Session) -> dict[str, Job]:
    narrow = _as_frame(make_dense(session.rows(5_000), 15, "regression"))
    wide = _as_frame(make_dense(500, session.rows(10_000) // 20, "regression"))
    widest = make_sparse(1_000, session.rows(20_000), 0.002, "regression")
    return {
        "predict a frame": Job(partial(_predict, narrow, n_rows=len(narrow))),
        "predict one row of a frame": Job(partial(_predict, narrow, n_rows=1)),
        "predict one row of a wide frame": Job(partial(_predict, wide, n_rows=1)),
        "predict one sparse row": Job(partial(_predict, widest, n_rows=1), _LIGHTGBM),
        "pickle and unpickle": Job(partial(_pickle, narrow), ("hessboost", "lightgbm")),
        "load a model of many columns": Job(partial(_load, widest), _LIGHTGBM),
        "reasons for 1,000 rows": Job(partial(_reasons, narrow), _LIGHTGBM),
        "three quantiles of a distribution": Job(partial(_quantiles, narrow), _LIGHTGBM),
    }


def _as_frame(table: Table) -> Table:
    return replace(table, X=pd.DataFrame(table.X).add_prefix("x"))


def _model(library: str, table: Table, trees: Trees = _TREES, **settings: Any) -> Any:
    return make_model(library, table, threads=1, **like_for_like(library, trees) | settings)


def _fitted(library: str, table: Table, **settings: Any) -> Any:
    return _model(library, table, **settings).fit(table.X, table.y)


def _fit(table: Table, trees: Trees, library: str, **settings: Any) -> Call:
    """A peer's time includes declaring its categories."""
    return lambda: _fitted(library, prepare(library, table), trees=trees, **settings)


def _fit_ordered(table: Table, library: str) -> Call:
    """The peers have no ordinal loss, and fit the classes as unordered."""
    settings = {"loss": "ordinal"} if library == "gbtrees" else {}
    return _fit(table, _TREES, library, **settings)


def _search(table: Table, library: str) -> Call:
    model = _model(library, table, Trees(20, depth=3))
    search = GridSearchCV(model, {"learning_rate": [0.03, 0.1, 0.3]}, cv=3)
    return partial(search.fit, table.X, table.y)


def _predict(table: Table, library: str, n_rows: int) -> Call:
    return partial(_fitted(library, table).predict, table.X[:n_rows])


def _pickle(table: Table, library: str) -> Call:
    model = _fitted(library, table)
    return lambda: pickle.loads(pickle.dumps(model))


def _load(table: Table, library: str) -> Call:
    model = _fitted(library, table)
    if library == "lightgbm":
        text = model.booster_.model_to_string()
        return lambda: model.booster_.model_from_string(text)
    model.save(file := io.BytesIO())
    return lambda: gbtrees.load(io.BytesIO(file.getvalue()))


def _reasons(table: Table, library: str) -> Call:
    """LightGBM only gives the contributions, and does not rank them."""
    model = _fitted(library, table)
    if library == "lightgbm":
        return partial(model.predict, table.X[:1000], pred_contrib=True)
    return partial(model.reasons, table.X[:1000])


def _quantiles(table: Table, library: str) -> Call:
    """LightGBM needs a model for each."""
    if library == "lightgbm":
        models = [_fitted(library, table, objective="quantile", alpha=q) for q in _CHANCES]
        return lambda: [model.predict(table.X) for model in models]
    model = _fitted(library, table, early_stopping=True)
    return lambda: model.predict_distribution(table.X).ppf(_CHANCES[:, None])
