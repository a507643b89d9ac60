"""The fit section: every library on every workload, in turn, bucketizing included."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import joblib
import pandas as pd

from benchmarks.libraries import ESTIMATORS, Trees, like_for_like, make_model, prepare
from benchmarks.measure import Fit, class_loss, measure_fit
from benchmarks.report import geometric_mean, print_table, progress
from benchmarks.speed.session import Session, in_fresh_process
from benchmarks.speed.workloads import WORKLOADS

# Every ratio is to the best of the peers on the same workload.
RIVALS = [library for library in ESTIMATORS if library != "gbtrees"]
FIGURES = ["rounds", "seconds", "peak MB", "test loss"]
_WARM_UP_ROWS = 2000


def run(session: Session, workloads: list[str]) -> pd.DataFrame:
    results = pd.concat([_run_workload(session, name) for name in workloads], ignore_index=True)
    print_table("Fit (ratios are to the fastest peer)", results)
    speeds = results.dropna(subset="speed-up").groupby("library", sort=False)
    summary = speeds.agg(
        workloads=("speed-up", "count"),
        **{
            "geometric mean speed-up": ("speed-up", geometric_mean),
            "least speed-up": ("speed-up", "min"),
            "worst loss ratio": ("loss ratio", "max"),
        },
    )
    if len(summary):
        print_table("Fit, over all workloads", summary.reset_index())
    return results


def time_fit(session: Session, library: str, data: Path, trees: Trees) -> dict[str, Any]:
    """Return the `FIGURES` of one fit in a process of its own."""
    fit = in_fresh_process(_fit, library, data, trees, session.threads)
    if fit.compiled:  # the warm-up missed a kernel, which is now in Numba's disk cache
        fit = in_fresh_process(_fit, library, data, trees, session.threads)
    return dict(zip(FIGURES, (trees.rounds, fit.seconds, fit.megabytes, fit.loss), strict=True))


def _fit(library: str, data: Path, trees: Trees, threads: int) -> Fit:
    train, test = (prepare(library, table) for table in joblib.load(data))
    for table, size in ((train[:_WARM_UP_ROWS], replace(trees, rounds=2)), (train, trees)):
        model = make_model(library, table, threads, **like_for_like(library, size))
        fit = measure_fit(model, table, test if table is train else table, threads)
        del model
    return fit


def _run_workload(session: Session, name: str) -> pd.DataFrame:
    """Return a row per library, with the medians over the repeats."""
    workload = WORKLOADS[name]
    skipped = workload.skipped(session)
    libraries = [library for library in session.libraries if library not in skipped]
    fits = _frame(list(_interleave(session, name, libraries)))
    results = fits.groupby("library").median().reindex(session.libraries)
    rival = _best_rival(fits, "test loss" if workload.match_loss else "seconds")
    results["speed-up"] = rival["seconds"] / results["seconds"]
    results["loss ratio"] = results["test loss"] / rival["test loss"]
    notes = {library: f"skipped: {reason}" for library, reason in skipped.items()}
    if workload.match_loss and pd.notna(rival["test loss"]):
        notes["gbtrees"] = f"run to the loss of {rival.name}, which the ratios are to"
    results["note"] = [notes.get(library, "") for library in results.index]
    results = results.reset_index()
    results.insert(0, "workload", name)
    return results


def _interleave(session: Session, name: str, libraries: list[str]) -> Iterator[dict[str, Any]]:
    """Each repeat runs every library once. gbtrees is last, so it knows the loss to match."""
    workload = WORKLOADS[name]
    sizes = dict.fromkeys(libraries, workload.scaled_trees(session))
    fits: list[dict[str, Any]] = []
    for repeat in range(session.repeats):
        for library in libraries:
            data = workload.data_file(session)
            if workload.match_loss and library == "gbtrees" and repeat == 0:
                sizes[library] = _match_rival(session, data, sizes[library], _frame(fits))
            fits.append({"library": library, **time_fit(session, library, data, sizes[library])})
            progress(f"{name}, {library}: {fits[-1]['seconds']:.2f} s")
            yield fits[-1]


def _frame(fits: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(fits, columns=["library", *FIGURES]).astype(dict.fromkeys(FIGURES, float))


def _best_rival(fits: pd.DataFrame, figure: str) -> pd.Series:
    """Return the medians of the rival with the lower `figure`: blanks if none ran."""
    return fits.groupby("library").median().reindex(RIVALS).sort_values(figure).iloc[0]


def _match_rival(session: Session, data: Path, trees: Trees, fits: pd.DataFrame) -> Trees:
    target = _best_rival(fits, "test loss")["test loss"]
    if pd.isna(target):
        return trees
    rounds = in_fresh_process(_rounds_to_reach, target, data, trees, session.threads)
    return replace(trees, rounds=rounds)


def _rounds_to_reach(target: float, data: Path, trees: Trees, threads: int) -> int:
    """Return gbtrees' first round with a test loss of at most `target`, or else its best round."""
    train, test = joblib.load(data)
    for budget in (5 * trees.rounds, 20 * trees.rounds):
        settings = like_for_like("gbtrees", replace(trees, rounds=budget))
        model = make_model("gbtrees", train, threads, **settings).fit(train.X, train.y)
        losses = []
        for probabilities in model.staged_predict_proba(test.X):
            losses.append(class_loss(model, test, probabilities))
            if losses[-1] <= target:
                return len(losses)
    progress(f"gbtrees did not reach a loss of {target:.4f} in {budget} rounds.")
    return losses.index(min(losses)) + 1
