"""The models that release 0.1.0 stored: how they were made, and how they are asked for answers.

``python tests/model/release_fixtures.py FOLDER`` writes such a set with the installed gbtrees.
Every later release must open a released set, so never rewrite one.
"""

import json
import pickle
import shutil
import sys
import tempfile
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import gbtrees
from gbtrees.training import booster

FOLDER = Path(__file__).parent / "fixtures" / "v1" / "release"
PRESETS = ("auto", "plain")
TASKS = (
    *("squared_error", "absolute_error", "huber", "quantiles", "poisson", "gamma", "tweedie"),
    *("targets", "own_loss", "binary", "multiclass", "multilabel", "ranking", "cox", "aft"),
)
CHECKPOINTS = ("checkpoint", "checkpoint_with_functions")
SMALL = {"n_estimators": 4, "max_depth": 3, "max_bins": 16, "n_jobs": 1}


def make_table(n_rows, seed):
    """A frame with every kind of column, and a quantity that rewards derived features.

    It uses NumPy's legacy generator, whose numbers never change.
    """
    rng = np.random.RandomState(seed)
    a, b, c = rng.normal(size=(3, n_rows)).round(3)
    town, plan, hour = (rng.randint(0, n, n_rows) for n in (4, 3, 24 * 500))
    shop = rng.geometric(0.15, n_rows)  # the last few have one row each
    when = pd.Timestamp("2022-01-03", tz="UTC") + pd.to_timedelta(hour, unit="h")
    frame = pd.DataFrame(
        {
            "a": a,
            "b": b,
            "c": c,
            "town": np.array(["Oslo", "Bern", "Riga", "東京"])[town],
            "plan": pd.Categorical.from_codes(plan, ["free", "paid", "trial"]),
            "shop": [f"s{i}" for i in shop],
            "when": when.tz_convert("Europe/Oslo"),
        }
    )
    y = 3 * (a - b) + 3 * b * c + 5 * ((town + plan) % 2) + shop % 3 + 3 * (hour % 24 > 15)
    return frame.mask(rng.rand(*frame.shape) < 0.02), y + 0.1 * rng.normal(size=n_rows)


def new_rows():
    rows = make_table(12, seed=1)[0]
    rows.loc[:2, "town"] = ["unseen", "OSLO", "Bern "]
    return rows.assign(order=[f"order {i}" for i in range(594, 606)])


def pseudo_huber(y, raw):
    root = np.sqrt(1 + (raw - y) ** 2)
    return (raw - y) / root, 1 / root


def negative_error(model, X, y):
    return -np.mean(abs(model.predict(X) - y))


def task(name, seed=0):
    """The estimator's class and own parameters, and the arguments of `fit`."""
    X, y = make_table(600, seed)
    amounts, rows = np.exp(y / 8), np.arange(len(y))
    times = np.c_[rows % 3 > 0, amounts]
    regressor, classifier = gbtrees.GBTreesRegressor, gbtrees.GBTreesClassifier
    cls, own, target = {
        "quantiles": (regressor, {"loss": "quantile", "quantile": [0.1, 0.9]}, y),
        "poisson": (regressor, {"loss": name}, amounts.round()),
        "gamma": (regressor, {"loss": name}, amounts),
        "tweedie": (regressor, {"loss": name}, amounts * (y > 0)),
        "targets": (regressor, {}, pd.DataFrame({"size": y, "amount": amounts})),
        "own_loss": (regressor, {"loss": pseudo_huber}, y),
        "binary": (classifier, {"class_weight": "balanced"}, y > 6),
        "multiclass": (classifier, {}, np.array(["low", "mid", "top"])[np.digitize(y, [2, 7])]),
        "multilabel": (classifier, {}, np.c_[y > 2, y < 7]),
        "ranking": (gbtrees.GBTreesRanker, {}, np.digitize(y, [2, 7])),
        "cox": (gbtrees.GBTreesSurvival, {"loss": name}, times),
        "aft": (gbtrees.GBTreesSurvival, {"loss": name}, times),
    }.get(name, (regressor, {"loss": name}, y))
    more = {"ranking": {"groups": rows // 10}, "poisson": {"offset": rows % 4 / 8}}
    return cls, own, {"X": X, "y": target, **more.get(name, {})}


def fitted(name, preset):
    cls, own, arguments = task(name)
    if preset == "auto":
        return cls(**own, **SMALL, n_bags=2).fit(**arguments)
    model = cls(**own, **SMALL, preset=preset, derived_features=True, early_stopping=True)
    return model.fit(**arguments)


def answers(model):
    rows, found = new_rows(), {}
    for method in ("predict", "predict_proba", "predict_interval", "predict_set"):
        if hasattr(model, method):
            found[method] = getattr(model, method)(rows).tolist()
    if hasattr(model, "predict_survival"):
        found["predict_survival"] = model.predict_survival(rows, [1.0, 2.0]).tolist()
    found["feature_importances_"] = model.feature_importances_.tolist()
    return found


def checkpointed_fit(name, folder):
    X, y = make_table(600, seed=0)
    options = SMALL | {"n_estimators": 10, "n_bags": 3, "checkpoint_dir": folder}
    if name == "checkpoint_with_functions":
        options |= {"loss": pseudo_huber, "scoring": negative_error}
    X["order"] = [f"order {i}" for i in range(len(X))]
    return gbtrees.GBTreesRegressor(**options).fit(X, y)


@contextmanager
def counting_trees(most=None):
    """Give a list that gains an item for each of the bag's trees, and press Ctrl-C after `most`."""
    grown, grow_tree = [], booster.grow_tree

    def counted(rows, settings, *arguments):
        if settings.max_depth == SMALL["max_depth"]:  # those of probes and calibration are deeper
            if len(grown) == most:
                raise KeyboardInterrupt
            grown.append(None)
        return grow_tree(rows, settings, *arguments)

    with mock.patch.object(booster, "grow_tree", counted):
        yield grown


def write_fixtures(folder):
    folder.mkdir(parents=True)
    expected = {}
    for name in TASKS:
        for preset in PRESETS:
            model = fitted(name, preset)
            model.save(folder / f"{name}_{preset}.gbt")
            expected[f"{name}_{preset}"] = answers(model)
            if name == "own_loss":  # a pickle would name this script's function
                model.set_params(loss="custom")
            (folder / f"{name}_{preset}.pickle").write_bytes(pickle.dumps(model, protocol=4))
    for name in CHECKPOINTS:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            unbroken = checkpointed_fit(name, None)
            # The first member is done, the second has 4 of its 10 trees, and the third has none.
            with suppress(KeyboardInterrupt), counting_trees(14):
                checkpointed_fit(name, "checkpoints")
            shutil.copy("checkpoints/checkpoint.gbt", folder / f"{name}.gbt")
        so_far = gbtrees.load(folder / f"{name}.gbt").predict(new_rows())
        expected[name] = {"so far": so_far.tolist(), "unbroken": answers(unbroken)}
    lines = (f"{json.dumps(name)}: {json.dumps(own)}" for name, own in expected.items())
    (folder / "answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]).resolve())
