"""Write the fixtures of the present format version: ``python tests/model/make_fixture.py``.

Every later release must open them and predict the same, so never rewrite a released version's.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd

from gbtrees import GBTreesClassifier, GBTreesRegressor
from gbtrees.model.file.container import VERSION

FIXTURES = Path(__file__).parent / "fixtures"


def make_table(n_rows, seed):
    """A frame, and a quantity that rewards every kind of derived feature."""
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(3, n_rows)).round(3)
    town, shop, plan, day = (rng.integers(0, n, n_rows) for n in (4, 6, 2, 700))
    frame = pd.DataFrame({"a": a, "b": b, "c": c, "plan": np.array(["free", "paid"])[plan]})
    frame["town"] = np.array(["oslo", "bern", "riga", "東京"])[town]
    frame["shop"] = [f"s{i}" for i in shop]
    frame["when"] = pd.Timestamp("2022-01-03") + pd.to_timedelta(day, unit="D")
    y = 2 * (a - b) + 2 * b * c + 3 * ((town + shop) % 2) + town + plan + 3 * (day % 7 >= 5)
    return frame.mask(rng.random(frame.shape) < 0.04), y + 0.1 * rng.normal(size=n_rows)


def read_rows(folder):
    frame = pd.DataFrame(json.loads((folder / "rows.json").read_text()))
    return frame.assign(when=pd.to_datetime(frame["when"]))


def outputs(model, frame):
    methods = (name for name in ("predict", "decision_function") if hasattr(model, name))
    return {name: getattr(model, name)(frame).tolist() for name in methods}


def write_fixtures(folder):
    folder.mkdir(parents=True, exist_ok=True)
    rows = make_table(40, seed=1)[0]
    rows.loc[0, ["town", "plan"]] = "unseen"
    (folder / "rows.json").write_text(rows.to_json(orient="records", date_format="iso") + "\n")

    frame, y = make_table(3000, seed=0)
    labels = np.array(["low", "middle", "high"])[np.digitize(y, np.quantile(y, [0.3, 0.7]))]
    options = {"n_estimators": 12, "max_depth": 4, "max_bins": 32, "n_bags": 2}
    options |= {"learning_rate": 0.4, "early_stopping": True, "derived_features": True}
    models = {
        "classifier": GBTreesClassifier(class_weight={"low": 2}, **options).fit(frame, labels),
        "regressor": GBTreesRegressor(**options).fit(frame, y),
    }
    for name, model in models.items():
        model.save(folder / f"{name}.gbt")
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(model, protocol=4))
        (folder / f"{name}.json").write_text(json.dumps(outputs(model, read_rows(folder))) + "\n")


if __name__ == "__main__":
    write_fixtures(FIXTURES / f"v{VERSION}")
