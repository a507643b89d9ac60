"""A suite is a folder of tables with the peers' recorded results.

- `index.csv`: a row per table, with its `name` and `task` (binary, multiclass or regression).
- `<name>.parquet`: the features, with the label in the column `target`.
- `baselines.csv`: rows of `dataset`, `seed`, `library` and `loss`.
"""

from pathlib import Path

import pandas as pd

from datasets import Table, Task


def read_tasks(suite: Path) -> dict[str, Task]:
    return dict(pd.read_csv(suite / "index.csv", index_col="name")["task"])


def read_table(suite: Path, name: str) -> Table:
    frame = pd.read_parquet(suite / f"{name}.parquet")
    X, y = frame.drop(columns="target"), frame["target"].to_numpy()
    return Table(name, read_tasks(suite)[name], X, y)


def read_baselines(suite: Path) -> pd.DataFrame:
    baselines = pd.read_csv(suite / "baselines.csv").rename(columns={"dataset": "table"})
    return baselines[["table", "seed", "library", "loss"]]
