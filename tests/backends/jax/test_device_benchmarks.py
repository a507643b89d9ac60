import pandas as pd
import pytest

from benchmarks.devices import parity, speed, tpu
from datasets import make_dense


def test_the_speed_benchmark_times_both_backends(capsys):
    speed.main(["--rows", "600", "--features", "4", "--rounds", "1", "--depth", "2"])
    report = capsys.readouterr().out
    assert "4 x cpu" in report
    assert all(f"| gbtrees {name} |" in report for name in ("numba", "jax", "jax, mixed"))


def test_parity_is_a_ratio_of_test_losses():
    settings = {"preset": "plain", "n_estimators": 2, "max_depth": 2}
    splits = parity.splits_of(make_dense(600, 4, "binary"), 300, is_in_time_order=False)
    row = parity.compare(splits, settings, ["jax", "mixed"])
    assert row["splits"] == 2
    assert row["jax / numba"] == pytest.approx(1, abs=1e-6)
    assert row["mixed / numba"] == pytest.approx(1, abs=0.01)


def test_the_tpu_check_names_each_fault():
    sizes = {"arguments MB": 9000, "results MB": 0, "temporaries MB": 8000}
    row = {"program": "node_histograms", "matrix products": 0, "scatters": 1, **sizes}
    faults = " ".join(tpu.faults(pd.DataFrame([row])))
    assert "training_predict was never launched" in faults
    assert "node_histograms does not sum on the matrix unit" in faults
    assert "more memory" in faults
