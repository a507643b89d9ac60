"""The benchmark of ONNX agreement and coverage runs, and reports sound figures."""

import pandas as pd
import pytest
from samples import mixed_frame, target_for

from benchmarks.trust.__main__ import main


def test_the_report_has_agreement_and_coverage_for_each_table(tmp_path, capsys):
    pytest.importorskip("lightgbm")
    X, y = mixed_frame(800)
    tasks = ["regression", "binary"]
    pd.DataFrame({"name": tasks, "task": tasks}).to_csv(tmp_path / "index.csv")
    for task in tasks:
        table = X.drop(columns="joined").assign(target=target_for(task, y))
        table.to_parquet(tmp_path / f"{task}.parquet")
    main([str(tmp_path), "--threads", "1", "--coverage", "0.8"])
    lines = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if " 800 " in line]
    assert [line[0] for line in lines] == ["| regression", "| binary"] * 2
    assert [float(line[2]) for line in lines[:2]] == pytest.approx([0, 0], abs=1e-12)
    assert [float(line[2]) for line in lines[2:]] == pytest.approx([0.8, 0.8], abs=0.1)
