"""Seeded float32 tables of any size, with a signal that takes many trees to learn.

Rows are independent, so any slice of a table serves as a test set for the rest.
"""

from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from datasets.table import Table, Task

Floats = NDArray[np.float32]

_BLOCK_CELLS = 1 << 21
_MOST_INFORMATIVE = 40
_CURVES = (np.tanh, np.abs, lambda x: np.sin(2 * x), lambda x: x > 0.5, lambda x: np.maximum(x, 0))


def make_dense(rows: int, features: int, task: Task, seed: int = 0) -> Table:
    """Correlated columns, some skewed and some discrete. At most 40 carry the signal."""
    random = np.random.default_rng(seed)
    informative = random.permutation(features)[:_MOST_INFORMATIVE]
    X, signal = np.empty((rows, features), np.float32), np.empty(rows, np.float32)
    step = max(_BLOCK_CELLS // features, 1)
    for start in range(0, rows, step):
        block = X[start : start + step]
        random.standard_normal(dtype=np.float32, out=block)
        block[:, 1:] += 0.4 * block[:, :-1]
        signal[start : start + step] = _signal(block.T[informative])
        _distort(block)
    return Table("dense", task, X, _labels(signal, task, random))


def make_sparse(rows: int, features: int, density: float, task: Task, seed: int = 0) -> Table:
    """A CSR matrix like weighted word counts: positive values, and columns of unequal fill."""
    random = np.random.default_rng(seed)
    popularity = random.permutation(1 / (np.arange(features) + 0.01 * features))
    starts = np.append(0, random.poisson(density * features, rows).cumsum())
    columns = random.choice(features, starts[-1], p=popularity / popularity.sum())
    values = random.lognormal(0, 0.7, starts[-1]).astype(np.float32)
    X = scipy.sparse.csr_matrix((values, columns, starts), shape=(rows, features))
    X.sum_duplicates()
    loadings = random.normal(size=(features, 3)) * (random.random((features, 3)) < 0.1)
    first, second, third = (X.log1p() @ (loadings * np.sqrt(popularity)[:, None])).T
    signal = first + np.abs(second) + np.tanh(first / first.std()) * third
    return Table("sparse", task, X, _labels(signal, task, random))


def _signal(columns: Floats) -> Floats:
    """A curve of each column plus interactions of two and three, with falling weights."""
    total = np.zeros(columns.shape[1], np.float32)
    for rank, column in enumerate(columns):
        second, third = (columns[(rank + offset) % len(columns)] for offset in (1, 3))
        term = _CURVES[rank % len(_CURVES)](column) + 0.5 * column * np.tanh(second) * (third > 0)
        total += (-1) ** rank * (rank + 1) ** -0.5 * term
    return total


def _distort(block: Floats) -> None:
    """Make a quarter of the columns log-normal, and a seventh whole numbers of few levels."""
    block[:, 1::4] = np.exp(block[:, 1::4])
    block[:, 6::7] = np.clip(np.round(block[:, 6::7]), -3, 3)


def _labels(signal: Floats, task: Task, random: np.random.Generator) -> NDArray[Any]:
    score = (signal - signal.mean()) / signal.std()
    if task == "regression":
        return (score + 0.4 * random.standard_t(6, len(score))).astype(np.float32)
    thresholds = [0.0] if task == "binary" else [-2.5, -0.5, 1.0, 3.0]
    return np.digitize(2.5 * score + random.logistic(size=len(score)), thresholds).astype(np.int32)
