"""Time SHAP values beside XGBoost and LightGBM, and check those of default models."""

import argparse
from pathlib import Path

from benchmarks.explain import soundness, speed
from benchmarks.report import describe_machine, print_machine, print_table
from benchmarks.suite import read_table, read_tasks


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.explain", description=__doc__)
    add = parser.add_argument
    add("--suite", type=Path, help="check default models on these tables instead of timing")
    add("--tables", nargs="+", help="of the suite (default: all)")
    add("--threads", type=int, default=2, help="default: 2")
    options = parser.parse_args(arguments)
    libraries = ["gbtrees"] if options.suite else speed.LIBRARIES
    print_machine(describe_machine(libraries, options.threads))
    if options.suite is None:
        print_table("SHAP values of like models, ms per row", speed.run(options.threads))
        return
    tables = (read_table(options.suite, n) for n in options.tables or read_tasks(options.suite))
    print_table("SHAP values of default models", soundness.run(tables, options.threads))


if __name__ == "__main__":
    main()
