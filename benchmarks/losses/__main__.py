"""python -m benchmarks.losses SUITE: 100 trees of depth 6 at rate 0.1, on random 75/25 splits."""

import argparse
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.libraries import ESTIMATORS, Trees, like_for_like
from benchmarks.losses.problems import FAMILIES, Problem
from benchmarks.report import describe_machine, print_machine, print_table, progress

_PEERS = ("lightgbm", "xgboost")
_RUNNING: dict[str, dict[str, Any]] = {
    "lightgbm": {"verbose": -1},
    "xgboost": {"enable_categorical": True},
}
_PER_ROW = {
    "gbtrees": {"offset": "offset", "groups": "groups"},
    "lightgbm": {"offset": "init_score", "groups": "group"},
    "xgboost": {"offset": "base_margin", "groups": "qid"},
}

Predict = Callable[[Any, dict[str, Any]], Any]


def _fit(library: str, problem: Problem, rows: Any, threads: int) -> Predict:
    settings = like_for_like(library, Trees(100, depth=6)) | problem.settings[library]
    settings |= {"n_jobs": threads, **_RUNNING.get(library, {})}
    X, y, kind = problem.X[rows], problem.y[rows], problem.kind
    per_row = {_PER_ROW[library][name]: values[rows] for name, values in problem.per_row.items()}
    if "group" in per_row:
        per_row["group"] = np.unique(per_row["group"], return_counts=True)[1]
    if kind == "Survival" and library == "xgboost":
        return _fit_xgboost_survival(settings, X, y)
    module, prefix = ESTIMATORS[library]
    model = getattr(import_module(module), prefix + kind)(**settings).fit(X, y, **per_row)

    def predict(X: Any, per_row: dict[str, Any]) -> Any:
        if "offset" not in per_row:
            return getattr(model, "predict_proba", model.predict)(X)
        if library == "lightgbm":
            return model.predict(X) * np.exp(per_row["offset"])
        return model.predict(X, **{_PER_ROW[library]["offset"]: per_row["offset"]})

    return predict


def _fit_xgboost_survival(settings: dict[str, Any], X: Any, y: Any) -> Predict:
    """Its estimators do not take intervals."""
    xgboost, (events, times) = import_module("xgboost"), y.T
    n_rounds, _ = settings.pop("n_estimators"), settings.pop("enable_categorical")
    data = xgboost.DMatrix(X, np.where(events, times, -times), enable_categorical=True)
    if settings["objective"] == "survival:aft":
        data.set_info(label_lower_bound=times, label_upper_bound=np.where(events, times, np.inf))
    booster = xgboost.train(settings, data, n_rounds)
    return lambda X, _: booster.predict(xgboost.DMatrix(X, enable_categorical=True))


def compare(problem: Problem, seeds: int, threads: int) -> dict[str, Any]:
    """Mean losses and least times, over those of the better peer in each."""
    groups, runs = problem.per_row.get("groups", np.arange(len(problem.y))), []
    for seed in range(seeds):
        is_test = (np.random.default_rng(seed).random(groups.max() + 1) < 0.25)[groups]
        per_row = {name: values[is_test] for name, values in problem.per_row.items()}
        more = [per_row["groups"]] if "groups" in per_row else []
        for library in problem.settings:
            start = time.perf_counter()
            predict = _fit(library, problem, ~is_test, threads)
            seconds = time.perf_counter() - start
            loss = problem.metric(problem.y[is_test], predict(problem.X[is_test], per_row), *more)
            runs.append({"library": library, "loss": loss, "seconds": seconds})
    by_library = pd.DataFrame(runs).groupby("library").agg({"loss": "mean", "seconds": "min"})
    ours, peers = by_library.loc["gbtrees"], by_library.drop("gbtrees")
    sound = peers[peers["loss"] < 10 * peers["loss"].min()]  # one that diverges grows no trees
    progress(f"{problem.name}\n{by_library}")
    return {
        "loss": problem.name,
        "gbtrees": ours["loss"],
        **{peer: peers["loss"].get(peer) for peer in _PEERS},
        "over the better": ours["loss"] / peers["loss"].min(),
        "speed-up on the faster": sound["seconds"].min() / ours["seconds"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    print_machine(describe_machine(["gbtrees", *_PEERS], options.threads))
    problems = (problem for name in options.only for problem in FAMILIES[name](options.suite))
    rows = [compare(problem, options.seeds, options.threads) for problem in problems]
    print_table("Test loss and fit time", pd.DataFrame(rows))


if __name__ == "__main__":
    main()
