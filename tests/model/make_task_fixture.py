"""Write a small file of each further kind of model: ``python tests/model/make_task_fixture.py``.

As with `make_fixture`, never rewrite those of a released version.
"""

import contextlib
import json
import shutil
import tempfile

import numpy as np
from make_fixture import FIXTURES, make_table, outputs, read_rows

import gbtrees
from gbtrees.model.file.container import VERSION

NAMES = ("quantiles", "targets", "labels", "updated", "ranker", "cox", "aft", "checkpoint")
OPTIONS = {"n_estimators": 3, "max_depth": 2, "max_bins": 8, "n_bags": 2, "derived_features": False}


def all_outputs(model, frame):
    found = outputs(model, frame)
    if hasattr(model, "predict_survival"):
        found["survival"] = model.predict_survival(frame, [1.0]).tolist()
    elif getattr(model, "loss", None) == "tweedie":
        found["interval"] = model.predict_interval(frame).tolist()
    return found


def checkpointed_fit(folder):
    return gbtrees.GBTreesRegressor(checkpoint_dir=folder, **OPTIONS).fit(*make_table(300, seed=0))


def write_fixtures(folder):
    frame, y = make_table(300, seed=0)
    amounts, times = np.exp(y / 5), np.c_[np.arange(300) % 3 > 0, np.exp(y / 5)]
    constraints = {"monotonic_cst": {"a": 1}, "interaction_cst": [["a", "b"]]}
    updated = gbtrees.GBTreesRegressor(loss="tweedie", **constraints, **OPTIONS).fit(frame, amounts)
    quantiles = gbtrees.GBTreesRegressor(loss="quantile", quantile=[0.1, 0.9], **OPTIONS)
    models = {
        "quantiles": quantiles.fit(frame, y),
        "targets": gbtrees.GBTreesRegressor(**OPTIONS).fit(frame, np.c_[y, amounts]),
        "labels": gbtrees.GBTreesClassifier(**OPTIONS).fit(frame, np.c_[y > 2, y < 6]),
        "updated": updated.partial_fit(frame[:50].assign(town="unseen"), amounts[:50]),
        "ranker": gbtrees.GBTreesRanker(**OPTIONS).fit(frame, y > 5, groups=np.arange(300) // 10),
        **{n: gbtrees.GBTreesSurvival(loss=n, **OPTIONS).fit(frame, times) for n in ("cox", "aft")},
    }
    for name, model in models.items():
        model.save(folder / f"{name}.gbt")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        models["checkpoint"] = checkpointed_fit("checkpoints")
        shutil.copy("checkpoints/checkpoint.gbt", folder)
    expected = {name: all_outputs(model, read_rows(folder)[:8]) for name, model in models.items()}
    (folder / "tasks.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write_fixtures(FIXTURES.resolve() / f"v{VERSION}")
