"""For each loss: a table, what each library calls the loss, and the metric that judges it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn import metrics

from benchmarks.suite import read_table
from gbtrees.tasks.losses.ranking import ndcg
from gbtrees.tasks.losses.survival import concordance

Settings = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    name: str
    X: pd.DataFrame
    y: Any
    metric: Callable[
        ..., float
    ]  # of (y, predictions), and groups if there are any; lower is better
    settings: dict[str, Settings]  # for each library that has the loss
    kind: str = "Regressor"
    per_row: dict[str, Any] = field(default_factory=dict)  # "offset" or "groups"


def _named(
    ours: Settings, lightgbm: Settings | None, xgboost: Settings | None
) -> dict[str, Settings]:
    by_library = {"gbtrees": ours, "lightgbm": lightgbm, "xgboost": xgboost}
    return {library: settings for library, settings in by_library.items() if settings is not None}


def _losses(ours: Any, lightgbm: Any, xgboost: Any) -> dict[str, Settings]:
    return _named({"loss": ours}, {"objective": lightgbm}, {"objective": xgboost})


def _pseudo_huber(y: Any, raw: Any) -> tuple[Any, Any]:
    root = np.sqrt(1 + (raw - y) ** 2)
    return (raw - y) / root, 1 / root


def _pinball(quantiles: Any, y: Any, predictions: Any) -> float:
    errors = y[:, None] - predictions.reshape(len(y), -1)
    return float(np.maximum(errors * quantiles, errors * np.subtract(quantiles, 1)).mean())


def of_errors(suite: Path) -> Iterator[Problem]:
    for name in ("california_housing", "bike_sharing", "diamonds"):
        table = read_table(suite, name)
        X, y = table.X, table.y / table.y.std()  # the peers' Huber loss is not free of scale
        names = _losses("absolute_error", "l1", "reg:absoluteerror")
        yield Problem(f"absolute error, {name}", X, y, metrics.mean_absolute_error, names)
        huber = _named(
            {"loss": "huber", "huber_delta": 0.3},
            {"objective": "huber", "alpha": 0.3},
            {"objective": "reg:pseudohubererror", "huber_slope": 0.3},
        )
        yield Problem(f"Huber, {name}", X, y, lambda y, p: special.huber(0.3, y - p).mean(), huber)
        for q in (0.1, 0.9, [0.1, 0.5, 0.9]):
            quantile = _named(
                {"loss": "quantile", "quantile": q},
                None if isinstance(q, list) else {"objective": "quantile", "alpha": q},
                {"objective": "reg:quantileerror", "quantile_alpha": q},
            )
            yield Problem(f"quantile {q}, {name}", X, y, partial(_pinball, q), quantile)
    own = _losses(*[_pseudo_huber] * 3)
    yield Problem(f"own function, {name}", X, y, lambda y, p: np.hypot(1, y - p).mean() - 1, own)


def of_several_targets(suite: Path) -> Iterator[Problem]:
    X = read_table(suite, "diamonds").X
    sizes = X[["x", "y", "z"]].clip(*X["x"].quantile([0.001, 0.999]))
    X, y = X.drop(columns=[*sizes]), (sizes / sizes.std()).to_numpy()
    settings = _named({}, None, {})
    yield Problem("3 targets, diamonds", X, y, metrics.root_mean_squared_error, settings)
    X = read_table(suite, "adult").X
    labels = X.select_dtypes("category").iloc[:, :4]
    X, y = X.drop(columns=[*labels]), (labels == labels.mode().iloc[0]).to_numpy(int)

    def loss(y: Any, chances: Any) -> float:
        return metrics.log_loss(y.ravel(), chances.ravel().astype(float))

    yield Problem("4 labels, adult", X, y, loss, settings, "Classifier")


def of_amounts(suite: Path) -> Iterator[Problem]:
    X = pd.read_parquet(suite / "extra" / "belgian_motor.parquet")
    counts, amounts, exposure = (
        X.pop(n).to_numpy() for n in ("target", "claim_amount", "exposure")
    )
    exposed = {"offset": np.log(exposure)}
    names = _losses("poisson", "poisson", "count:poisson")
    yield Problem(
        "Poisson, claims", X, counts, metrics.mean_poisson_deviance, names, per_row=exposed
    )
    names, metric = _losses("tweedie", "tweedie", "reg:tweedie"), metrics.mean_tweedie_deviance
    y = amounts / amounts.mean()  # with an offset, the peers start from a prediction of 1
    yield Problem("Tweedie, claims", X, y, partial(metric, power=1.5), names, per_row=exposed)
    names, paid = _losses("gamma", "gamma", "reg:gamma"), amounts > 0
    yield Problem("gamma, claims", X[paid], amounts[paid], metrics.mean_gamma_deviance, names)
    table = read_table(suite, "bike_sharing")
    names = _losses("poisson", "poisson", "count:poisson")
    yield Problem("Poisson, bike_sharing", table.X, table.y, metrics.mean_poisson_deviance, names)


def of_orders(suite: Path) -> Iterator[Problem]:
    X = pd.read_parquet(suite / "extra" / "rank_lightgbm.parquet").drop(columns="split")
    y, groups = X.pop("target").to_numpy(), pd.factorize(X.pop("query_id"))[0]

    def inverse_ndcg(y: Any, scores: Any, groups: Any) -> float:
        return 1 / ndcg(y, scores, groups, 10)

    settings = _named({}, {}, {})
    yield Problem(
        "LambdaMART, 1 / NDCG@10", X, y, inverse_ndcg, settings, "Ranker", {"groups": groups}
    )
    X = pd.read_parquet(suite / "extra" / "flchain.parquet").query("time > 0")
    y = np.c_[X.pop("event"), X.pop("time")].astype(float)

    def log_normal(y: Any, medians: Any) -> float:
        z = np.log(y[:, 1] / medians) / AFT_WIDTH
        return -np.where(y[:, 0], stats.norm.logpdf(z), stats.norm.logsf(z)).mean()

    settings = _named({"loss": "cox"}, None, {"objective": "survival:cox"})
    yield Problem(
        "Cox, 1 / concordance",
        X,
        y,
        lambda y, p: 1 / concordance(y[:, ::-1], p),
        settings,
        "Survival",
    )
    aft = {"objective": "survival:aft", "aft_loss_distribution_scale": AFT_WIDTH}
    yield Problem(
        "AFT, likelihood", X, y, log_normal, _named({"loss": "aft"}, None, aft), "Survival"
    )


def of_large_categories(suite: Path) -> Iterator[Problem]:
    sales = read_table(suite / "hard", "rossmann_sales")[::8]
    X = sales.X.assign(Date=sales.X["Date"].dt.day_of_year)
    yield from _of_every_loss("stores", X, np.exp(sales.y - sales.y.mean()))
    random = np.random.default_rng(0)
    shop, item = random.zipf(1.2, 30_000) % 500, random.integers(60, size=30_000)
    price, effects = random.normal(size=30_000), random.normal(0, 0.4, (3, 500))
    X = pd.DataFrame({"shop": pd.Categorical(shop), "item": pd.Categorical(item), "price": price})
    means = np.exp(effects[0, shop] + effects[1, item] + effects[2, shop] * price)
    yield from _of_every_loss("generated", X, random.gamma(5, means / 5))
    for folder, name in ((suite / "hard", "houston_flights"), (suite, "amazon_access")):
        table = read_table(folder, name)[:60_000]
        yield Problem(
            f"log loss, {name}",
            table.X,
            table.y,
            metrics.log_loss,
            _named({}, {}, None),
            "Classifier",
        )


def _of_every_loss(name: str, X: pd.DataFrame, y: Any) -> Iterator[Problem]:
    for ours, theirs, metric in (
        ("squared_error", "l2", metrics.root_mean_squared_error),
        ("absolute_error", "l1", metrics.mean_absolute_error),
        ("poisson", "poisson", metrics.mean_poisson_deviance),
        ("gamma", "gamma", metrics.mean_gamma_deviance),
        ("tweedie", "tweedie", partial(metrics.mean_tweedie_deviance, power=1.5)),
        ("mape", "mape", metrics.mean_absolute_percentage_error),
    ):
        yield Problem(
            f"{ours}, {name}", X, y, metric, _named({"loss": ours}, {"objective": theirs}, None)
        )
    huber = _named(
        {"loss": "huber", "huber_delta": 0.3}, {"objective": "huber", "alpha": 0.3}, None
    )
    yield Problem(f"huber, {name}", X, y, lambda y, p: special.huber(0.3, y - p).mean(), huber)
    for q in (0.1, 0.9):
        quantile = _named(
            {"loss": "quantile", "quantile": q}, {"objective": "quantile", "alpha": q}, None
        )
        yield Problem(f"quantile {q}, {name}", X, y, partial(_pinball, q), quantile)


AFT_WIDTH = 2.0  # about the likeliest for this table
FAMILIES = {
    "errors": of_errors,
    "targets": of_several_targets,
    "amounts": of_amounts,
    "orders": of_orders,
    "categories": of_large_categories,
}
