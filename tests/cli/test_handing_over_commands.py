import lightgbm
import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import gbtrees
from gbtrees.cli.main import main

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {"@size": RNG.normal(size=400), "town": pd.Categorical(RNG.choice(list("abc"), 400))}
)
Y = X["@size"] + (X.town == "a")


def test_a_lightgbm_file_goes_through_import_predict_report_and_drift(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    theirs = lightgbm.LGBMRegressor(n_estimators=9, verbose=-1).fit(X, Y)
    theirs.booster_.save_model("theirs.txt")
    X.assign(y=Y).to_csv("old.csv", index=False)
    X.assign(**{"@size": X["@size"] + 2}).to_csv("new.csv", index=False)
    for line in (
        "import theirs.txt --model m.gbt",
        "predict m.gbt old.csv -o p.csv",
        "report m.gbt old.csv --target y -o scored.html",
        "drift m.gbt new.csv --reference old.csv -o drift.csv",
        "train old.csv --target y --model own.gbt --set preset=plain",
        "report own.gbt new.csv -o unscored.html",
        "drift own.gbt new.csv -o own.csv",
    ):
        assert main(line.split()) == 0, capsys.readouterr().err
    assert_allclose(pd.read_csv("p.csv").prediction, theirs.predict(X), atol=1e-5)
    assert "RMSE" in (tmp_path / "scored.html").read_text(encoding="utf-8")
    assert "Stability index" in (tmp_path / "unscored.html").read_text(encoding="utf-8")
    for name in ("drift.csv", "own.csv"):
        found = pd.read_csv(name)
        assert found.column[0] == "'@size" and found.drift[0] > 1 > 0.1 > found.drift[1]


def test_the_file_of_a_cross_fit_is_refused_by_name(tmp_path, capsys):
    gbtrees.cross_fit(gbtrees.GBTreesRegressor(preset="plain"), X, Y, cv=2).save(
        tmp_path / "folds.gbt"
    )
    assert main(["info", str(tmp_path / "folds.gbt")]) == 1
    assert "cross_fit" in capsys.readouterr().err
