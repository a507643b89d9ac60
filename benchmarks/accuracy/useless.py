"""Columns that say nothing about the label, and so should cost a model nothing."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from datasets import Table

Column = Callable[[np.random.Generator, int], Any]

# Ids are shuffled: the row order of a real table often does say something.
_COLUMNS: dict[str, Column] = {
    "integer id": lambda random, rows: random.permutation(rows),
    "text id": lambda random, rows: [f"row-{number}" for number in random.permutation(rows)],
    "noise": lambda random, rows: random.normal(size=rows),
}


def _add_column(column: Column, table: Table) -> Table:
    # With a split's seed, the permutation would be the very one that picks the test rows.
    values = column(np.random.default_rng(987_654_321), len(table))
    return replace(table, X=pd.DataFrame(table.X).rename(columns=str).assign(useless=values))


ALTERATIONS = {name: partial(_add_column, column) for name, column in _COLUMNS.items()}
