import re

import jax
import pandas as pd
import pytest

from benchmarks.devices import gpu_peers, parity, speed, tpu
from benchmarks.libraries import Trees
from datasets import make_dense
from gbtrees import GBTreesClassifier


def test_the_speed_benchmark_times_both_backends_and_names_the_absent_peers(capsys, monkeypatch):
    monkeypatch.setattr(gpu_peers, "GPU_PEERS", {"xgboost": {"device": "cuda"}, "no_such": {}})
    monkeypatch.setattr(speed, "GPU_PEERS", gpu_peers.GPU_PEERS)
    monkeypatch.setattr(speed, "_LEAFWISE_LEAVES", 4)
    monkeypatch.setattr(speed, "check_parity", lambda *_: True)  # which has a test of its own
    speed.main(["--rows=600", "--features=4", "--rounds=12", "--depth=2", "--threads", "1", "2"])
    report = capsys.readouterr().out
    assert "4 x cpu" in report
    assert "| no_such | not installed |" in report
    assert "| xgboost | it finds no GPU" in report
    for name in "numba, n_jobs=2", "jax", "jax, mixed precision":
        assert f"| gbtrees {name} | 12 |" in report


def test_a_fit_past_its_share_of_the_time_gets_fewer_trees():
    table = make_dense(600, 4, "binary")
    contender = speed.Contender("numba", "gbtrees", threads=1, settings={})
    assert speed.time_fit(contender, table, table, Trees(100, 2), deadline=0)["trees"] == 10


def test_parity_is_a_ratio_of_test_losses():
    settings = {"preset": "plain", "n_estimators": 2, "max_depth": 2}
    splits = parity.splits_of(make_dense(600, 4, "binary"), 300, is_in_time_order=False)
    row = parity.compare(splits, settings, ["jax", "mixed"])
    assert row["splits"] == 2
    assert row["jax / numba"] == pytest.approx(1, abs=1e-6)
    assert row["mixed / numba"] == pytest.approx(1, abs=0.01)


def test_the_tpu_check_names_each_fault():
    sizes = {"arguments MB": 9000, "results MB": 0, "temporaries MB": 8000}
    row = {
        "program": "boost",
        "case": "plain",
        "matrix products": 0,
        "scatters of rows": 1,
        **sizes,
    }
    faults = " ".join(tpu.faults(pd.DataFrame([row])))
    assert "training_predict was never launched" in faults
    assert "boost (plain) does not sum on the matrix unit" in faults
    assert "more memory" in faults


def test_a_tpus_program_for_many_rows_has_no_scatter_of_rows_and_no_64_bit_type():
    table = make_dense(600, 4, "binary")
    model = GBTreesClassifier(preset="plain", n_estimators=1, max_depth=2, backend="jax")
    (launch,) = tpu.record_launches(lambda: model.fit(table.X, table.y))
    text = tpu.lower_for(tuple(jax.devices()), launch, n_rows=1 << 22).as_text()
    assert "dot_general" in text
    assert not re.search(
        r"x(ui|i|f)64>\)? *(,|->|$)",
        re.sub(r"dense<[^>]*> : tensor<[^>]*>", "", text),
        re.MULTILINE,
    )
    assert tpu.count_row_scatters(text, n_rows=1 << 20) == 0
    on_cpu = launch.program.compiled.lower(launch.state, *launch.arrays, **launch.options)
    assert tpu.count_row_scatters(on_cpu.as_text(), n_rows=1024) > 0
