"""The models that release 0.2.0 stored: how they were made, and how they are asked for answers.

``python tests/model/second_release_fixtures.py FOLDER`` writes such a set with the installed
gbtrees. Every later release must open a released set, so never rewrite one.
"""

import json
import pickle
import shutil
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import pandas as pd
from release_fixtures import SMALL, counting_trees

import gbtrees

FOLDER = Path(__file__).parent / "fixtures" / "v2" / "release"
KINDS = ("text", "forecast", "sets", "best", "stream", "imported")
CHECKPOINTS = ("sets", "text", "forecast", "best")
WORDS = ("fine", "late", "broken", "cheap", "lovely", "noisy", "small", "bright")


def make_table(n_rows, seed, first_day=0):
    """Every kind of column, and a target that follows each. The legacy generator never changes."""
    rng = np.random.RandomState(seed)
    a, b, c = rng.normal(size=(3, n_rows)).round(3)
    store = np.arange(n_rows) % 3
    day = first_day + np.arange(n_rows) // 3
    product = rng.randint(0, 20, n_rows)
    size = rng.randint(0, 3, n_rows)
    words = rng.randint(0, len(WORDS), (n_rows, 6))
    frame = pd.DataFrame(
        {
            "a": a,
            "b": b,
            "c": c,
            "store": np.array(["north", "south", "west"])[store],
            "product": [f"p{code}" for code in product],
            "size": pd.Categorical.from_codes(size, ["S", "M", "L"], ordered=True),
            "review": [" ".join(WORDS[word] for word in row) for row in words],
            "day": pd.Timestamp("2021-01-04") + pd.to_timedelta(day, unit="D"),
        }
    )
    effects = {
        "numbers": 4 * np.sin(a + b - c) + 2 * a * b,
        "product": 3.0 * (product * 7 % 5) + size,
        "review": 4.0 * (words == 2).any(axis=1),
        "day": day * (1 + store) / 20 + 2 * (day % 7 == 5),
    }
    return frame, effects, 0.2 * rng.normal(size=n_rows)


def rows_of(kind, n_rows=900, seed=0, first_day=0):
    """Return `X` and `y` for a kind of model."""
    frame, effects, noise = make_table(n_rows, seed, first_day)
    columns, effect = {
        "text": (["a", "store", "review"], effects["review"] + frame["a"]),
        "forecast": (["a", "store", "day"], effects["day"] + frame["a"]),
        "best": (["a", "b", "c", "store"], effects["numbers"]),
    }.get(kind, (["a", "b", "product", "size"], effects["product"] + 2 * frame["a"] * frame["b"]))
    return frame[columns], np.asarray(effect + noise)


def new_rows(kind):
    """Some are past the last day of training, one has a blank, and one a new level."""
    X = rows_of(kind, n_rows=30, seed=1, first_day=295)[0].copy()
    X.loc[0, "a"] = np.nan
    X.loc[1, "product" if "product" in X else "store"] = "unseen"
    return as_categories(X) if kind == "imported" else X


def as_categories(X):
    products = [f"p{code}" for code in range(20)]
    known = X["product"].where(X["product"].isin(products))
    return X.drop(columns="size").assign(product=pd.Categorical(known, products))


def estimator_for(kind, **options):
    options = SMALL | {"n_estimators": 10, "n_bags": 2} | options
    if kind == "best":
        options |= {"preset": "best", "n_estimators": 6}
    if kind == "text":
        options |= {"text_features": ["review"]}
    return gbtrees.GBTreesRegressor(**options)


def fitted(kind):
    X, y = rows_of(kind)
    if kind == "imported":
        import lightgbm

        foreign = lightgbm.LGBMRegressor(n_estimators=8, num_leaves=6, verbose=-1, n_jobs=1)
        return gbtrees.import_model(foreign.fit(as_categories(X), y))
    model = estimator_for(kind).fit(X, y)
    if kind == "stream":
        for seed in range(2, 8):
            X, y = rows_of(kind, n_rows=300, seed=seed)
            X = X.assign(a=X["a"] + 5, product=X["product"].replace("p3", "newcomer"))
            model.partial_fit(X, y + 10)
    return model


def answers(model, kind):
    rows = new_rows(kind)
    found = {
        "predict": model.predict(rows),
        "feature_importances_": model.feature_importances_,
        "shap_base": model.shap_values(rows).base_values,
    }
    if kind != "imported":
        found["predict_interval"] = model.predict_interval(rows)
    return {name: values.tolist() for name, values in found.items()}


def checkpointed_fit(kind, folder):
    X, y = rows_of(kind)
    return estimator_for(kind, checkpoint_dir=folder).fit(X, y)


def write_fixtures(folder):
    folder.mkdir(parents=True)
    expected = {}
    for kind in KINDS:
        model = fitted(kind)
        model.save(folder / f"{kind}.gbt")
        (folder / f"{kind}.pickle").write_bytes(pickle.dumps(model, protocol=4))
        expected[kind] = answers(model, kind)
    for kind in CHECKPOINTS:
        path = folder / f"{kind}_checkpoint.gbt"
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            with suppress(KeyboardInterrupt), counting_trees(14):
                checkpointed_fit(kind, "checkpoints")
            shutil.copy("checkpoints/checkpoint.gbt", path)
        expected[path.stem] = {"predict": gbtrees.load(path).predict(new_rows(kind)).tolist()}
    lines = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in expected.items())
    (folder / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]).resolve())
