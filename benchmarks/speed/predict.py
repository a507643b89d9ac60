"""The predict section: probabilities from raw floats, by each library's quickest public call."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.libraries import Trees, like_for_like, make_model
from benchmarks.report import print_table, progress
from benchmarks.speed.session import Session, in_fresh_process
from datasets import Table, make_dense

Predictor = Callable[[Any], Any]

_SHALLOW, _DEEP = Trees(500, depth=6), Trees(100, leaves=255)
_TRAIN_ROWS, _BATCH_ROWS, _RECORDS = 20_000, 100_000, 100
_ROW = "one NumPy row"
_SECONDS_PER_CASE = 0.5


def run(session: Session) -> pd.DataFrame:
    timings = []
    for library in session.libraries * session.repeats:
        progress(f"predict, {library}")
        cases = in_fresh_process(_time_cases, library, session)
        timings += [(case, library, 1e6 * seconds) for case, seconds in cases.items()]
    frame = pd.DataFrame(timings, columns=["case", "library", "µs per row"])
    costs = frame.groupby(["case", "library"], sort=False)["µs per row"].median()
    results = costs.loc[list(frame["case"].unique())].reset_index()
    for peer in ("xgboost", "catboost"):
        peer_costs = pd.Series([costs.get((case, peer)) for case in results["case"]], dtype=float)
        results[f"speed-up on {peer}"] = peer_costs / results["µs per row"]
    row_costs = results["library"].map(costs[_ROW]).where(results["case"].str.contains("dict"))
    results["cost in NumPy rows"] = results["µs per row"] / row_costs
    print_table("Predict (500 trees of depth 6; leaf-wise: 100 trees of 255 leaves)", results)
    return results


def _time_cases(library: str, session: Session) -> dict[str, float]:
    """Return the seconds per row of each case that the library supports."""
    rows = session.rows(_TRAIN_ROWS)
    table = make_dense(rows + session.rows(_BATCH_ROWS), 28, "binary")
    train, batch = table[:rows], table[rows:].X
    model = _fit(library, train, _SHALLOW, session)
    with threadpool_limits(session.threads):
        cases = {"batch": _seconds(_predictor(library, model, session.threads), batch) / len(batch)}
        if library != "catboost":  # its leaf-wise trees are slow to fit and not its fast path
            deep = _predictor(library, _fit(library, train, _DEEP, session), session.threads)
            cases["batch, leaf-wise"] = _seconds(deep, batch) / len(batch)
    with threadpool_limits(1):
        singles = [batch[row : row + 1] for row in range(_RECORDS)]
        cases[_ROW] = _seconds(_predictor(library, model, threads=1), *singles)
    return cases | (_time_dicts(train, batch, session) if library == "gbtrees" else {})


def _time_dicts(train: Table, batch: Any, session: Session) -> dict[str, float]:
    names = [f"x{column}" for column in range(batch.shape[1])]
    named = replace(train, X=pd.DataFrame(train.X, columns=names))
    predict = _fit("gbtrees", named, _SHALLOW, session).predict_proba
    records = [dict(zip(names, row, strict=True)) for row in batch[:_RECORDS].tolist()]
    return {
        "one dict": _seconds(predict, *records),
        f"list of {_RECORDS} dicts": _seconds(predict, records) / _RECORDS,
    }


def _fit(library: str, train: Table, trees: Trees, session: Session) -> Any:
    settings = like_for_like(library, replace(trees, rounds=session.rounds(trees.rounds)))
    return make_model(library, train, session.threads, **settings).fit(train.X, train.y)


def _predictor(library: str, model: Any, threads: int) -> Predictor:
    """Peers are called beneath their scikit-learn wrappers where that is quicker."""
    if library == "xgboost":
        return model.set_params(n_jobs=threads).get_booster().inplace_predict
    if library == "lightgbm":
        return partial(model.booster_.predict, num_threads=threads)
    if library == "catboost":
        return partial(model.predict_proba, thread_count=threads)
    return model.predict_proba


def _seconds(predict: Predictor, *inputs: Any) -> float:
    """Return the median time of a call, going round `inputs`, after one call to warm up."""
    predict(inputs[0])
    times: list[float] = []
    deadline = time.perf_counter() + _SECONDS_PER_CASE
    while (start := time.perf_counter()) < deadline or not times:
        predict(inputs[len(times) % len(inputs)])
        times.append(time.perf_counter() - start)
    return statistics.median(times)
