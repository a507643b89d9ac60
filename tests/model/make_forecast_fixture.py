"""Write a small model of raw, dated rows: ``python tests/model/make_forecast_fixture.py``.

It has text, tags, a unit, a zone and a trend. Never rewrite those of a released version.
"""

import json

import numpy as np
import pandas as pd
from make_fixture import FIXTURES

import gbtrees
from gbtrees.model.file.container import VERSION


def raw_rows():
    """Return 240 days of two shops, of which the last 40 come after those of the fit."""
    row = np.arange(480)
    day, shop, is_glad = row // 2, row % 2, row * row % 7 > 1
    frame = pd.DataFrame(
        {
            "at": pd.date_range("2024-01-01 09:00", periods=240, tz="Europe/Oslo")[day],
            "shop": np.array(["north", "south"])[shop],
            "weight": [f"{i % 9},5 kg" for i in row],
            "note": [f"{'glad' if is_glad[i] else 'sorry'} to see w{i % 29} {i}" for i in row],
            "tags": [["sale", "new"][: i % 3] for i in row],
        }
    )
    return frame, (1 + shop) * day / 4 + 30 * is_glad + row % 9 + 5 * (row % 3)


def answers(model, frame):
    rows = frame[::23]
    return {
        "predict": model.predict(rows).tolist(),
        "interval": model.predict_interval(rows).tolist(),
    }


if __name__ == "__main__":
    frame, y = raw_rows()
    options = {"n_estimators": 8, "max_depth": 3, "max_bins": 16, "n_bags": 2}
    model = gbtrees.GBTreesRegressor(**options).fit(frame[:400], y[:400])
    model.save(FIXTURES / f"v{VERSION}" / "forecast.gbt")
    (FIXTURES / f"v{VERSION}" / "forecast.json").write_text(
        json.dumps(answers(model, frame)) + "\n"
    )
