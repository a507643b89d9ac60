"""python -m benchmarks.distributions SUITE: distributions and ordered classes, beside peers.

Every library has its defaults and one thread. "normal" needs the package ngboost.
"""

import argparse
import time
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.metrics import cohen_kappa_score, log_loss

from benchmarks.libraries import prepare
from benchmarks.report import print_table, progress
from benchmarks.suite import read_table, read_tasks
from datasets import Table
from gbtrees import GBTreesClassifier, GBTreesRegressor

_LEVELS = np.arange(1, 20)[:, None] / 20
_OURS: dict[str, Any] = {"n_jobs": 1, "random_state": 0}
_MOST_ROWS = 10_000  # NGBoost takes minutes on more
_CLARITIES = ["I1", "SI2", "SI1", "VS2", "VS1", "VVS2", "VVS1", "IF"]
_N_SEEDS = 3

Rows = Iterator[dict[str, Any]]


def _regressions(suite: Path) -> Iterator[Table]:
    names = (name for name, task in read_tasks(suite).items() if task == "regression")
    return (read_table(suite, name) for name in names)


def _pinball(y: Any, quantiles: Any) -> float:
    return float(((y - quantiles) * (_LEVELS - (y < quantiles))).mean())


def of_calibration(suite: Path) -> Rows:
    """The default's 19 quantiles, beside a LightGBM model for each."""
    for table in _regressions(suite):
        train, test = table.split(seed=0)
        model = GBTreesRegressor(**_OURS).fit(train.X, train.y)
        ours = model.predict_distribution(test.X).ppf(_LEVELS)
        train, test = prepare("lightgbm", table).split(seed=0)
        peer = import_module("lightgbm").LGBMRegressor(objective="quantile", n_jobs=1, verbose=-1)
        theirs = [
            peer.set_params(alpha=level).fit(train.X, train.y).predict(test.X)
            for level in _LEVELS[:, 0]
        ]
        # A level is met if it lies between the shares below its quantile, and at or below it.
        too_high = (test.y < ours).mean(axis=1) - _LEVELS[:, 0]
        too_low = _LEVELS[:, 0] - (test.y <= ours).mean(axis=1)
        yield {
            "table": table.name,
            "pinball / LightGBM's": _pinball(test.y, ours) / _pinball(test.y, np.array(theirs)),
            "worst coverage, points": 100 * max(too_high.max(), too_low.max(), 0),
        }


def of_normal(suite: Path) -> Rows:
    """Test log likelihoods. CatBoost stops early on a sixth of its rows, or it would overfit."""
    for whole in _regressions(suite):
        step = -(-len(whole) // _MOST_ROWS)
        train, test = whole[::step].split(seed=0)
        started = time.process_time()
        model = GBTreesRegressor(loss="normal", **_OURS).fit(train.X, train.y)
        seconds = time.process_time() - started
        ours = model.predict_distribution(test.X).logpdf(test.y).mean()

        numbers = pd.get_dummies(whole[::step].X).astype(float)
        coded = Table(whole.name, whole.task, numbers.fillna(numbers.median()), whole[::step].y)
        train, test = coded.split(seed=0)
        started = time.process_time()
        ngboost = import_module("ngboost").NGBRegressor(verbose=False, random_state=0)
        ngboost.fit(train.X, train.y)
        speed_up = (time.process_time() - started) / seconds
        of_ngboost = ngboost.pred_dist(test.X).logpdf(test.y).mean()

        catboost = import_module("catboost").CatBoostRegressor(
            loss_function="RMSEWithUncertainty",
            verbose=0,
            thread_count=1,
            allow_writing_files=False,
        )
        held, rest = train[: len(train) // 6], train[len(train) // 6 :]
        catboost.fit(rest.X.to_numpy(), rest.y, eval_set=(held.X.to_numpy(), held.y))
        means, variances = catboost.predict(test.X.to_numpy()).T
        yield {
            "table": whole.name,
            "gbtrees": ours,
            "NGBoost": of_ngboost,
            "CatBoost": stats.norm.logpdf(test.y, means, np.sqrt(variances)).mean(),
            "speed-up on NGBoost": speed_up,
        }


def _ordered_tables(suite: Path) -> Iterator[Table]:
    wine = read_table(suite, "wine_quality")
    yield Table(wine.name, "multiclass", wine.X, wine.y.astype(int) - 3)
    houses = read_table(suite, "ames_housing").X
    quality = houses.pop("OverallQual").to_numpy().clip(3).astype(int) - 3
    yield Table("ames_housing, quality", "multiclass", houses, quality)
    diamonds = read_table(suite, "diamonds")[::6]
    clarity = pd.Categorical(diamonds.X["clarity"].astype(str), _CLARITIES).codes
    X = diamonds.X.drop(columns="clarity").assign(price=diamonds.y)
    yield Table("diamonds, clarity", "multiclass", X, clarity)


def of_ordinal(suite: Path) -> Rows:
    """Means over a few splits."""
    for table in _ordered_tables(suite):
        runs = [_ordinal_scores(*table.split(seed)) for seed in range(_N_SEEDS)]
        yield {"table": table.name, **pd.DataFrame(runs).mean()}


def _ordinal_scores(train: Table, test: Table) -> dict[str, float]:
    classifiers = {
        "ordinal, on kappa": GBTreesClassifier(loss="ordinal", scoring="kappa", **_OURS),
        "ordinal": GBTreesClassifier(loss="ordinal", **_OURS),
        "unordered": GBTreesClassifier(**_OURS),
    }
    labels = {name: m.fit(train.X, train.y).predict(test.X) for name, m in classifiers.items()}
    numbers = GBTreesRegressor(**_OURS).fit(train.X, train.y).predict(test.X)
    labels["rounded regressor"] = np.rint(numbers).clip(0, train.y.max())
    scores = {
        f"kappa: {name}": cohen_kappa_score(test.y, predicted, weights="quadratic")
        for name, predicted in labels.items()
    }
    for name, model in classifiers.items():
        probabilities = model.predict_proba(test.X)
        scores[f"log loss: {name}"] = log_loss(test.y, probabilities, labels=model.classes_)
    return scores


_SECTIONS = {"calibration": of_calibration, "normal": of_normal, "ordinal": of_ordinal}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--only", nargs="+", choices=_SECTIONS, default=list(_SECTIONS))
    options = parser.parse_args()
    for name in options.only:
        rows = []
        for row in _SECTIONS[name](options.suite):
            progress(str(row))
            rows.append(row)
        print_table(name.capitalize(), pd.DataFrame(rows))


if __name__ == "__main__":
    main()
