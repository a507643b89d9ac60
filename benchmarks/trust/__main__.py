"""Fit default gbtrees on each table of a suite, then check its ONNX form, intervals and sets."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.libraries import make_model
from benchmarks.report import describe_machine, print_machine, print_table, progress
from benchmarks.suite import read_table, read_tasks
from benchmarks.trust.agreement import measure_agreement
from benchmarks.trust.coverage import measure_intervals, measure_sets
from datasets import Table


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trust", description=__doc__)
    add = parser.add_argument
    add("suite", type=Path, help="folder of tables")
    add("--tables", nargs="+", help="only the tables of these names")
    add("--coverage", type=float, default=0.9, help="default: 0.9")
    add("--seed", type=int, default=0, help="of the split and the fit; default: 0")
    add("--threads", type=int, default=2, help="default: 2")
    add("--no-onnx", action="store_true", help="only the intervals and sets")
    return parser


def measure(table: Table, options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    """The table's row in each of the reports that it belongs in."""
    train, test = table.split(options.seed)
    model = make_model("gbtrees", train, options.threads, options.seed).fit(train.X, train.y)
    if not options.no_onnx:
        yield "onnxruntime beside predict", measure_agreement(model, test, options.threads)
    if table.task == "regression":
        settings = options.coverage, options.seed, options.threads
        yield "Intervals", measure_intervals(model, table, *settings)
    else:
        yield "Sets", measure_sets(model, test, options.coverage)


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if not (options.suite / "index.csv").exists():
        parser.error(f"{options.suite} is not a suite: it has no index.csv")
    names = list(read_tasks(options.suite))
    if unknown := sorted(set(options.tables or []) - set(names)):
        parser.error(f"no table is called {unknown[0]!r}. There are: {', '.join(names)}")
    reports: dict[str, list[dict[str, Any]]] = {}
    for name in options.tables or names:
        progress(name)
        table = read_table(options.suite, name)
        for title, row in measure(table, options):
            reports.setdefault(title, []).append({"table": name, "rows": len(table), **row})
    print_machine(describe_machine(["gbtrees", "lightgbm"], options.threads))
    for title, rows in reports.items():
        print_table(title, pd.DataFrame(rows))


if __name__ == "__main__":
    main()
