"""Forecasts of dated tables, beside no forecast, boosting peers and classical methods.

    python -m benchmarks.forecasts DIR

`DIR` holds Parquet tables that are sorted by `date`, their index, and the peers' recorded losses.
Each table is trained up to 60, 75 and 90% of its rows, and tested on the next 10, 25 and 10%. On a
table with only a date and its series, statsforecast's ETS, theta and seasonal naive run too. That
package needs an older pandas, so it has an extra of its own: ``gbtrees[classical]``.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error

import gbtrees
from benchmarks.report import geometric_mean, print_table
from benchmarks.trust.coverage import share_inside
from gbtrees.ops.runtime.modules import require

_CUTS = {0.6: 0.7, 0.75: 1.0, 0.9: 1.0}
_LEAST_COUNTED = 0.7  # in a mean, so that one large win cannot hide the other tables
_MOST_CLASSICAL_ROWS = 3_000  # the latest of each series


def cuts_of(table: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    dates = table["date"]
    for cut, end in _CUTS.items():
        is_past = dates < dates.iloc[int(cut * len(table))]
        yield table[is_past], table[~is_past & (dates <= dates.iloc[int(end * len(table)) - 1])]


def measure_gbtrees(
    past: pd.DataFrame, future: pd.DataFrame, is_regression: bool, time_column: str | None
) -> dict[str, float]:
    estimator = gbtrees.GBTreesRegressor if is_regression else gbtrees.GBTreesClassifier
    model: Any = estimator(random_state=0, n_jobs=1, time_column=time_column)
    started_at = time.process_time()
    model.fit(past.drop(columns="target"), past["target"])
    seconds = time.process_time() - started_at
    X = future.drop(columns="target")
    y = future["target"].to_numpy()
    if not is_regression:
        return {"loss": log_loss(y, model.predict_proba(X)), "seconds": seconds, "coverage": np.nan}
    coverage = share_inside(model.predict_interval(X), y)
    loss = root_mean_squared_error(y, model.predict(X))
    return {"loss": loss, "seconds": seconds, "coverage": coverage}


def season_length(dates: pd.Series) -> int:
    """Return the rows in a year, a week or a day: the shortest cycle that the dates show."""
    gap = dates.diff().median()
    if gap > pd.Timedelta(days=2):
        return round(pd.Timedelta(days=365.25) / gap)
    if gap >= pd.Timedelta(days=1):
        return int(dates.dt.day_of_week.nunique())
    return int(dates.groupby(dates.dt.date).size().median())


def measure_classical(past: pd.DataFrame, future: pd.DataFrame) -> dict[str, float]:
    """Return each method's loss. A series with too short a past gets the mean of all the rows."""
    models = require("statsforecast.models", "classical")
    keys = [name for name in past if name not in ("date", "target")]
    past_series, future_series = (
        dict(list(rows.groupby(keys or np.zeros(len(rows)), observed=True)))
        for rows in (past, future)
    )
    methods = {"ETS": models.AutoETS, "theta": models.AutoTheta, "naive": models.SeasonalNaive}
    predictions = pd.DataFrame(past["target"].mean(), future.index, list(methods))
    for key, later in future_series.items():
        earlier = past_series.get(key, past[:0])[-_MOST_CLASSICAL_ROWS:]
        if len(earlier) < 10:
            continue
        length = season_length(earlier["date"])
        for name, method in methods.items():
            model = method(season_length=length if len(earlier) > 2 * length else 1)
            forecast = model.forecast(earlier["target"].to_numpy(float), h=len(later))
            predictions.loc[later.index, name] = forecast["mean"]
    return {name: root_mean_squared_error(future["target"], predictions[name]) for name in methods}


def has_only_series(table: pd.DataFrame) -> bool:
    X = table.drop(columns="target")
    is_key = X.drop(columns="date").dtypes == "category"
    n_series = len(X.drop(columns="date").drop_duplicates()) if len(is_key) else 1
    return bool(is_key.all() and not X.duplicated().any() and len(X) > 20 * n_series)


def measure(table: pd.DataFrame, is_regression: bool, peer: float) -> dict[str, float]:
    cuts = list(cuts_of(table))
    dated = pd.DataFrame(measure_gbtrees(*cut, is_regression, "auto") for cut in cuts)
    unordered = pd.DataFrame(measure_gbtrees(*cut, is_regression, None) for cut in cuts)
    loss = geometric_mean(dated["loss"])
    classical = np.nan
    if is_regression and has_only_series(table):
        losses = pd.DataFrame(measure_classical(*cut) for cut in cuts)
        classical = losses.apply(geometric_mean).min()
    return {
        "over the better peer": loss / peer,
        "over no forecast": loss / geometric_mean(unordered["loss"]),
        "over the best classical": loss / classical,
        "time over no forecast": dated["seconds"].sum() / unordered["seconds"].sum(),
        "coverage": dated["coverage"].mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path, help="folder of tables and the peers' recorded losses")
    folder = parser.parse_args().suite
    recorded = pd.read_csv(folder / "baselines.csv").query("library != 'unordered'")
    peers = recorded.groupby(["dataset", "library"])["loss"].agg(geometric_mean).unstack()
    results = {}
    for entry in pd.read_csv(folder / "index.csv").itertuples():
        table = pd.read_parquet(folder / f"{entry.name}.parquet")
        results[entry.name] = measure(
            table, entry.task == "regression", peers.loc[entry.name].min()
        )
    rows = pd.DataFrame(results).T
    print_table("Loss ratios, fit time, and coverage at 0.9", rows.reset_index(names="table"))
    print(f"\nMean coverage: {rows.pop('coverage').mean():.2f}")
    for name, ratios in rows.items():
        mean = geometric_mean(ratios.dropna().clip(lower=_LEAST_COUNTED))
        print(f"{name}: mean {mean:.3f}, worst {ratios.max():.2f}, on {ratios.count()} tables")


if __name__ == "__main__":
    main()
