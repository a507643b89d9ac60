"""Running the command in this process, on small files in the current folder."""

import io
import shlex
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from gbtrees.cli.main import main

QUICK = "--set preset=plain --set n_estimators=10 --set n_jobs=1 --set verbose=0"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def frame(self, **options):
        return pd.read_csv(io.StringIO(self.out), engine="pyarrow", **options)  # to the last bit


def attempt(line):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = main(shlex.split(line))
    return Outcome(status, out.getvalue(), err.getvalue())


def run(line):
    outcome = attempt(line)
    assert outcome.status == 0, outcome.err
    return outcome


def train(line):
    return run(f"train {QUICK} --model m.gbt {line}")


def refusal(line):
    """The error, which must be one line, and must leave every file as it was."""
    before = _files()
    status, out, err = attempt(line)
    assert (status in (1, 2), out, err.count("\n")) == (True, "", 1), err
    assert err.startswith("gbtrees: error: ") and "GBTREES_TRACEBACK" not in err
    assert _files() == before
    return err


def _files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
