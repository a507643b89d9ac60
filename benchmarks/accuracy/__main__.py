"""Compare the test loss of default gbtrees with its peers' defaults, and print Markdown tables."""

import argparse
import ast
from dataclasses import replace
from pathlib import Path
from typing import Any

from sklearn.datasets import make_classification

from benchmarks.accuracy.chart import REFERENCE, save_chart
from benchmarks.accuracy.parts import PARTS
from benchmarks.accuracy.protocol import Contender, add_recorded, run_protocol
from benchmarks.accuracy.summary import print_comparison
from benchmarks.accuracy.useless import ALTERATIONS
from benchmarks.libraries import PEERS
from benchmarks.report import describe_machine, print_machine
from benchmarks.suite import read_baselines, read_table, read_tasks
from datasets import HOLDOUT, Table, make_dense


def parse_setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, but found {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return name, value


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("suite", nargs="?", type=Path, help="folder of tables and the peers' recorded losses")
    source("--holdout", action="store_true", help="the tables of datasets.HOLDOUT")
    source("--large", action="store_true", help="a synthetic table of 1M x 28 training rows")
    source("--shapes", action="store_true", help="synthetic tables: narrow, wide, of many classes")
    add = parser.add_argument
    add("--best", action="store_true", help='also preset="best"')
    add("--tuned", action="store_true", help="also LightGBM, tuned for as long as the last gbtrees")
    add("--run", nargs="*", choices=PEERS, help="peers to fit (without a suite: catboost lightgbm)")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], help="above 20,000 rows, the first only")
    add("--tables", nargs="+", help="only the tables of these names")
    add("--rows", type=int, help="train on only so many rows; the peers are then fitted too")
    add("--set", nargs="+", action="extend", type=parse_setting, default=[], metavar="NAME=VALUE")
    add("--useless-columns", action="store_true", help="the cost of an id or a noise column")
    add("--parts", action="store_true", help="what each part of the default recipe is worth")
    add("--threads", type=int, default=2, help="default: 2")
    add("--scale", type=float, default=1.0, help="share of the rows of --large, for a trial run")
    add("--output", type=Path, help="CSV file for the loss and time of every fit")
    add("--chart", type=Path, metavar="FILE", help="picture of loss against time; needs catboost")
    return parser


def shapes() -> list[Table]:
    """Three quarters of their rows are 45,000 x 9, 500 x 5,000, 2,000 x 216 and 8,000 x 20."""

    def of_classes(n_classes: int, *size: int, **more: int) -> Table:
        settings = {"n_classes": n_classes, "n_clusters_per_class": 1, "random_state": 0} | more
        return Table(f"{n_classes} classes", "multiclass", *make_classification(*size, **settings))

    return [
        replace(make_dense(60_000, 9, "regression"), name="narrow"),
        replace(make_dense(667, 5_000, "binary"), name="wide"),
        of_classes(10, 2_667, 216, n_informative=30, n_redundant=120),
        of_classes(200, 10_667, 20, n_informative=15, class_sep=2),
    ]


def load_tables(options: argparse.Namespace) -> list[Table]:
    if options.large:
        tables = [make_dense(round(options.scale * 1_000_000 / 0.75), 28, "binary")]
    elif options.shapes:
        tables = shapes()
    elif options.holdout:
        tables = [load() for load in HOLDOUT]
    else:
        tables = [read_table(options.suite, name) for name in read_tasks(options.suite)]
    names = [table.name for table in tables]
    if unknown := sorted(set(options.tables or []) - set(names)):
        raise SystemExit(f"No table is called {unknown[0]!r}. There are: {', '.join(names)}.")
    return [table for table in tables if table.name in (options.tables or names)]


def choose_contenders(options: argparse.Namespace) -> dict[str, Contender]:
    settings = dict(options.set)
    contenders = {"gbtrees": Contender("gbtrees", settings)}
    if options.best:
        contenders["best"] = Contender("gbtrees", settings | {"preset": "best"})
    if options.tuned:
        contenders["tuned"] = Contender("lightgbm", is_tuned=True)
    if options.useless_columns:
        contenders |= {x: Contender("gbtrees", settings, alter) for x, alter in ALTERATIONS.items()}
    if options.parts:
        contenders |= PARTS
    peers = options.run
    if peers is None:
        is_recorded = options.suite and not options.rows
        peers = (
            []
            if is_recorded or options.useless_columns or options.parts
            else ["catboost", "lightgbm"]
        )
    return contenders | {peer: Contender(peer) for peer in peers}


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if options.suite and not (options.suite / "index.csv").exists():
        parser.error(f"{options.suite} is not a suite: it has no index.csv")
    contenders = choose_contenders(options)
    if options.chart and REFERENCE not in contenders:
        parser.error(f"--chart divides by the figures of {REFERENCE}, so add that to --run")
    for path in (options.output, options.chart):
        if path and not path.parent.is_dir():
            parser.error(f"{path} cannot be written: there is no folder {path.parent}")
    tables = load_tables(options)
    machine = describe_machine([c.library for c in contenders.values()], options.threads)
    print_machine(machine)
    runs = timed = run_protocol(tables, contenders, options.seeds, options.threads, options.rows)
    if options.suite and not (options.useless_columns or options.parts or options.rows):
        runs = add_recorded(runs, read_baselines(options.suite))
    variants = {*ALTERATIONS, *PARTS, "best"}
    others = [name for name in runs["library"].unique() if name != "gbtrees"]
    pairs = [("gbtrees", x) if x not in variants else (x, "gbtrees") for x in others]
    pairs += [("best", x) for x in others if options.best and x in (REFERENCE, "tuned")]
    print_comparison(runs, pairs)
    if options.output:
        runs.to_csv(options.output, index=False)
    if options.chart:
        save_chart(timed, f"{options.threads} threads, {machine['processor']}", options.chart)


if __name__ == "__main__":
    main()
