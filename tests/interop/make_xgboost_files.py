"""Run this under another release of XGBoost, to store a model of it and what it predicts."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import xgboost


def table_for_xgboost():
    """The legacy generator never changes."""
    rng = np.random.RandomState(0)
    codes = rng.randint(0, 4, 200)
    towns = pd.Categorical.from_codes(codes, ["oslo", "århus", "東京", "bern"])
    X = pd.DataFrame({"size": rng.normal(size=200), "town": towns})
    return X, np.digitize(X["size"] + codes % 2 * 2 + rng.normal(size=200), [0, 2])


if __name__ == "__main__":
    X, y = table_for_xgboost()
    model = xgboost.XGBClassifier(
        max_depth=2,
        learning_rate=1.5,
        early_stopping_rounds=1,
        tree_method="hist",
        enable_categorical=True,
    )
    model.fit(X[:100], y[:100], eval_set=[(X[100:], y[100:])], verbose=False)
    stem = Path(__file__).parent / "xgboost_files" / xgboost.__version__
    model.save_model(f"{stem}.json")
    model.save_model(f"{stem}.ubj")
    Path(f"{stem}.predictions.json").write_text(json.dumps(model.predict_proba(X[:10]).tolist()))
