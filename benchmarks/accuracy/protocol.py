"""The protocol: per seed, fit on a random 75% of a table and take the loss on the rest.

Its result is a frame of runs, with the columns `table`, `seed`, `library`, `loss`, the `seconds`
of the fit, and those that it takes to `predict` a large batch.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.accuracy.tuning import TunedLightGBM
from benchmarks.libraries import make_model, prepare
from benchmarks.measure import Fit, measure_fit, time_batch
from benchmarks.report import progress
from datasets import Table, make_dense

_MOST_ROWS_FOR_ALL_SEEDS = 20_000
_TEST_ROWS_OF_A_CUT_TABLE = 3_000


@dataclass(frozen=True)
class Contender:
    """A library at its defaults but for `settings`, on the table as `alter` leaves it."""

    library: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    alter: Callable[[Table], Table] = lambda table: table
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # held during the fit
    is_tuned: bool = False  # LightGBM, for as long as the contender before it took


def run_protocol(
    tables: Iterable[Table],
    contenders: Mapping[str, Contender],
    seeds: Sequence[int],
    threads: int,
    n_rows: int | None = None,
) -> pd.DataFrame:
    """The contenders take turns on each split, so a slow spell of the machine hits them alike.

    With `n_rows`, they train on only so many of the rows.
    """
    for library in {contender.library for contender in contenders.values()}:
        _fit(Contender(library), make_dense(400, 5, "binary"), 0, threads)  # loads its code
    runs: list[tuple[str, int, str, float, float, float]] = []
    for table in tables:
        for seed in seeds if (n_rows or len(table)) <= _MOST_ROWS_FOR_ALL_SEEDS else seeds[:1]:
            for name, contender in contenders.items():
                if contender.is_tuned:
                    contender = replace(contender, settings={"seconds": runs[-1][4]})
                fit = _fit(contender, table, seed, threads, n_rows)
                if fit.compiled:
                    fit = _fit(contender, table, seed, threads, n_rows)
                progress(
                    f"{table.name}, seed {seed}, {name}: {fit.loss:.5g} in {fit.seconds:.2f} s"
                )
                runs.append((table.name, seed, name, fit.loss, fit.seconds, fit.predict_seconds))
    return pd.DataFrame(runs, columns=["table", "seed", "library", "loss", "seconds", "predict"])


def add_recorded(runs: pd.DataFrame, baselines: pd.DataFrame) -> pd.DataFrame:
    """Add the recorded losses of peers that did not run, on the tables where every seed has one."""
    splits = runs[["table", "seed"]].drop_duplicates()
    recorded = splits.merge(baselines[~baselines["library"].isin(runs["library"])])
    seeds_recorded = recorded.groupby(["table", "library"])["seed"].transform("size")
    seeds_run = recorded["table"].map(splits["table"].value_counts())
    return pd.concat([runs, recorded[seeds_recorded == seeds_run]], ignore_index=True)


def _fit(
    contender: Contender, table: Table, seed: int, threads: int, n_rows: int | None = None
) -> Fit:
    train, test = prepare(contender.library, contender.alter(table)).split(seed)
    if n_rows is not None:
        train, test = _first_rows(train, n_rows), test[:_TEST_ROWS_OF_A_CUT_TABLE]
    make = TunedLightGBM if contender.is_tuned else partial(make_model, contender.library)
    model = make(train, threads, seed, **contender.settings)
    with contender.context():
        fit = measure_fit(model, train, test, threads)
    return replace(fit, predict_seconds=time_batch(model, test))


def _first_rows(table: Table, n_rows: int) -> Table:
    """Return the first row of each class, and then the first of the others."""
    order = np.arange(len(table))
    if table.task != "regression":
        firsts = np.unique(table.y, return_index=True)[1]
        order = np.r_[firsts, np.setdiff1d(order, firsts)]
    rows = np.sort(order[:n_rows])
    return replace(table, X=table.X.take(rows, axis=0), y=table.y[rows])
