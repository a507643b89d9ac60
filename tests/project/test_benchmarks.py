"""The benchmark programs run and their arithmetic is right."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyRegressor

from benchmarks import arena, disk
from benchmarks.accuracy import __main__ as accuracy
from benchmarks.accuracy.protocol import add_recorded
from benchmarks.accuracy.summary import compare
from benchmarks.libraries import _text_columns, prepare
from benchmarks.measure import measure_fit
from benchmarks.speed import __main__ as speed
from datasets import Table, make_dense


def runs_of(*rows):
    return pd.DataFrame(rows, columns=["table", "seed", "library", "loss"]).assign(seconds=1.0)


def test_losses_are_averaged_over_seeds_before_the_geometric_mean():
    runs = runs_of(
        ("a", 0, "gbtrees", 1.0),
        ("a", 1, "gbtrees", 3.0),
        ("a", 0, "peer", 4.0),
        ("a", 1, "peer", 12.0),
        ("b", 0, "gbtrees", 9.0),
        ("b", 0, "peer", 4.0),
    )
    summary = compare(runs, [("gbtrees", "peer")])[1].iloc[0]
    assert summary["loss ratio"] == pytest.approx(0.75)
    assert (summary["wins"], summary["worst table"]) == ("1 of 2", "b")


def test_recorded_losses_are_used_only_for_the_same_seeds_and_absent_peers():
    runs = runs_of(
        *[(table, seed, "gbtrees", 1.0) for table in "ab" for seed in (0, 1)], ("a", 0, "live", 1.0)
    )
    baselines = runs_of(
        *[("a", seed, peer, 2.0) for seed in (0, 1, 2) for peer in ("live", "recorded")],
        ("b", 0, "recorded", 2.0),
    )
    added = add_recorded(runs, baselines.drop(columns="seconds"))[len(runs) :]
    assert added[["table", "seed", "library"]].to_numpy().tolist() == [
        ["a", 0, "recorded"],
        ["a", 1, "recorded"],
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_counts_a_fits_temporaries_and_nothing_earlier():
    class Hungry(DummyRegressor):
        def fit(self, X, y):
            np.ones(100_000_000, np.uint8)
            return super().fit(X, y)

    table = make_dense(50, 3, "regression")
    np.ones(300_000_000, np.uint8)
    assert measure_fit(Hungry(), table, table, threads=1).megabytes == pytest.approx(100, abs=20)


@pytest.mark.parametrize("peer", ["xgboost", "lightgbm", "catboost", "sklearn_hgb"])
def test_a_peer_gets_text_columns_as_categories(peer):
    X = pd.DataFrame({"size": [1.0, 2.0, 3.0], "town": ["oslo", None, "riga"]})
    assert _text_columns(prepare(peer, Table("toy", "binary", X, np.array([0, 1, 0]))).X) == [
        "town"
    ]


@pytest.fixture
def suite(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.measure.BATCH_CELLS", 1)
    table = make_dense(400, 4, "binary")
    frame = pd.DataFrame(table.X, columns=list("abcd")).assign(target=table.y)
    frame.to_parquet(tmp_path / "toy.parquet")
    (tmp_path / "index.csv").write_text("name,task\ntoy,binary\n")
    (tmp_path / "baselines.csv").write_text("dataset,seed,library,loss\ntoy,0,catboost,9\n")
    return [str(tmp_path), "--seeds", "0", "--set", "n_estimators=5", "leaf_update=newton"]


def test_accuracy_compares_with_recorded_and_live_peers(suite, capsys):
    accuracy.main([*suite, "--run", "sklearn_hgb"])
    report = capsys.readouterr().out
    assert "| gbtrees / catboost |" in report
    assert "| speed-up, gbtrees / sklearn_hgb |" in report


def test_accuracy_compares_the_best_preset_with_a_tuned_peer(suite, capsys):
    accuracy.main([*suite, "--set", "n_bags=2", "--best", "--tuned"])
    assert "| best / tuned |" in capsys.readouterr().out


def test_the_arena_divides_by_published_errors(suite, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(arena._PRESETS, "best", "plain")
    np.savez(tmp_path / "folds.npz", toy=[np.arange(400) % 3])
    error = arena.measure(tmp_path, "toy", "auto")[0]
    published = f"dataset,method,error,train_seconds\ntoy,CatBoost (default),{4 * error},7\n"
    (tmp_path / "published.csv").write_text(published)
    arena.main([suite[0], "--chart", str(tmp_path / "chart.png")])
    assert "| CatBoost (default) | 7 | 0.25 | 0.25 |" in capsys.readouterr().out
    assert (tmp_path / "chart.png").exists()


def test_the_commands_memory_is_measured(capsys):
    disk.main(["--rows", "500", "--formats", "csv", "--presets", "plain"])
    assert "| csv | predict | 500 |" in capsys.readouterr().out


def test_a_cut_table_is_not_compared_with_losses_recorded_on_the_whole(suite, capsys):
    accuracy.main([*suite, "--rows", "40", "--run", "sklearn_hgb"])
    report = capsys.readouterr().out
    assert "| gbtrees / sklearn_hgb |" in report
    assert "catboost" not in report


def test_accuracy_measures_useless_columns(suite, capsys):
    accuracy.main([*suite, "--useless-columns"])
    assert "| text id / gbtrees |" in capsys.readouterr().out


def test_accuracy_takes_each_part_out_of_the_recipe(suite, tmp_path):
    accuracy.main([*suite[:3], "--parts", "--output", str(tmp_path / "runs.csv")])
    losses = pd.read_csv(tmp_path / "runs.csv").set_index("library")["loss"]
    assert len(losses) == 11
    assert (losses[["one member", "no split noise", "no overshoot"]] != losses["gbtrees"]).all()


def test_speed_fits_a_workload(capsys):
    speed.main(["--only", "small", "multiclass", "--libraries", "gbtrees", "--scale", "0.01"])
    report = capsys.readouterr().out
    assert "| small | gbtrees | 5 |" in report
    assert "needs --suite" in report


def test_speed_times_every_predict_case(tmp_path):
    options = ["--only", "predict", "--libraries", "gbtrees", "--scale", "0.01"]
    speed.main([*options, "--output", str(tmp_path)])
    cases = [row["case"] for row in json.loads((tmp_path / "speed.json").read_text())["predict"]]
    assert {"batch", "one NumPy row", "one dict"} <= set(cases)


def test_demo_prints_both_scores(capsys):
    from benchmarks import demo

    demo.main()
    report = capsys.readouterr().out
    assert "| gbtrees |" in report
    assert "| HistGradientBoosting |" in report
