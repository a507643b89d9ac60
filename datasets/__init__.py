"""Real public tables and seeded synthetic ones, for the demo, the tests and the benchmarks."""

from datasets.public import HOLDOUT, load_credit
from datasets.synthetic import make_dense, make_sparse
from datasets.table import Table, Task

__all__ = ["HOLDOUT", "Table", "Task", "load_credit", "make_dense", "make_sparse"]
