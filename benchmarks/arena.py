"""Both presets on TabArena's tables, beside the results that it has published.

DIR holds NAME.parquet with a `target` column; index.csv (`name`, `task`); folds.npz, with each
table's fold numbers as ``[repeat, row]``; and published.csv (`dataset`, `method`, `error`,
`train_seconds`), which is for the first fold of the first repeat.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.accuracy.chart import draw_points, save_picture
from benchmarks.libraries import make_model
from benchmarks.measure import measure_fit
from benchmarks.report import geometric_mean, print_table, progress
from benchmarks.suite import read_table, read_tasks

_PRESETS = {"gbtrees": "auto", "best": "best"}
_REFERENCE = "CatBoost (default)"
_LABELS = {
    "gbtrees": "gbtrees",
    "best": 'gbtrees, "best"',
    _REFERENCE: "CatBoost",
    "LightGBM (default)": "LightGBM",
    "XGBoost (default)": "XGBoost",
    "CatBoost (tuned + ensemble)": "CatBoost+",
    "LightGBM (tuned + ensemble)": "LightGBM+",
    "XGBoost (tuned + ensemble)": "XGBoost+",
    "TabPrep LightGBM (tuned + ensemble)": "TabPrep LightGBM+",
    "RealMLP (tuned + ensemble)": "RealMLP+",
    "TabPFN-3 (default)": "TabPFN-3",
}
# Two of its columns being equal nearly gives the label away, so its ratios would swamp a mean.
_LEFT_OUT = "polish_companies_bankruptcy"


def measure(folder: Path, name: str, preset: str) -> tuple[float, float]:
    """Return TabArena's error, and the seconds of the fit on one thread."""
    table = read_table(folder, name)
    is_training = np.load(folder / "folds.npz")[name][0] != 0
    test = table[~is_training]
    model = make_model("gbtrees", table, threads=1, preset=preset)
    fit = measure_fit(model, table[is_training], test, threads=1)
    if table.task == "binary":
        return 1 - roc_auc_score(test.y, model.predict_proba(test.X)[:, 1]), fit.seconds
    return fit.loss, fit.seconds


def compare(results: pd.DataFrame) -> pd.DataFrame:
    """Return each preset's error over each method's, and each method's median seconds."""
    errors = results.pivot(index="dataset", columns="method", values="error")
    table = results.groupby("method")["train_seconds"].median().to_frame("seconds")
    for preset in _PRESETS:
        ratios = errors.rdiv(errors[preset], axis="index")
        table[f"{preset} over it"] = ratios.agg(geometric_mean)
        table[f"{preset}, worst"] = ratios.max()
    return table.sort_values("gbtrees over it")


def draw(table: pd.DataFrame, axes: Any) -> None:
    points = table[table.index.isin(list(_LABELS))].copy()
    points["loss"] = table.at[_REFERENCE, "gbtrees over it"] / points["gbtrees over it"]
    points["label"] = points.index.map(_LABELS)
    axes.set_xlabel("Median seconds to fit")
    axes.set_ylabel("Error / default CatBoost's")
    axes.set_title("Error and time on TabArena's tables", loc="left", fontweight="bold")
    axes.margins(0.25, 0.1)
    draw_points(points, axes)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arena", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="picture of error against time")
    options = parser.parse_args(arguments)
    names = [name for name in read_tasks(options.folder) if name != _LEFT_OUT]
    runs = []
    for name in names:
        for method, preset in _PRESETS.items():
            error, seconds = measure(options.folder, name, preset)
            progress(f"{name}, {preset}: {error:.5g} in {seconds:.1f} s")
            runs.append((name, method, error, seconds))
    own = pd.DataFrame(runs, columns=["dataset", "method", "error", "train_seconds"])
    published = pd.read_csv(options.folder / "published.csv")
    table = compare(pd.concat([own, published[published["dataset"].isin(names)]]))
    print_table(f"Errors on {len(names)} tables", table.reset_index())
    if options.chart:
        caption = (
            "+ is tuned and ensembled. gbtrees had one core, and the others TabArena's machines."
        )
        save_picture(partial(draw, table), caption, options.chart)


if __name__ == "__main__":
    main()
