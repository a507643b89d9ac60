"""How the library that a model was imported from reads an array of numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from gbtrees.data.libraries import is_sparse

_NUMBERS = (int, float, np.number, np.bool_, type(None))


@dataclass(frozen=True)
class ArrayRules:
    """In an array, a category holds the library's codes, which it cuts to whole numbers."""

    categories: tuple[int, ...] = ()
    # The texts of the levels by code, for the categories whose levels are not the codes themselves.
    levels: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    ordered: tuple[int, ...] = ()  # those of them that it compares as numbers, even out of range
    missing: float | None = None  # a code that stands for a blank
    rounds_integers: bool = False  # an array of them, to float32

    def apply(self, X: Any, names: tuple[str, ...]) -> Any:
        """Return rows that gbtrees reads as the library reads `X`. Only numbers are changed."""
        if is_sparse(X) and self.levels:
            raise ValueError("This model was imported with categories, so X cannot be sparse.")
        matrix = _as_numbers(X) if self.categories or type(X) is np.ndarray else None
        if matrix is None or matrix.shape[1:] != (len(names),):
            return X
        if self.rounds_integers and matrix.dtype.kind in "iu":
            matrix = matrix.astype(np.float32)
        if not self.categories:
            return matrix
        dtypes = [(name, object if j in self.levels else float) for j, name in enumerate(names)]
        rows = np.empty(len(matrix), dtypes)
        for j, name in enumerate(names):
            rows[name] = self._decode(j, matrix[:, j]) if j in self.categories else matrix[:, j]
        return rows

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"levels": list(self.levels.items())}

    @classmethod
    def from_dict(cls, data: Any) -> Self:
        """Undo `to_dict`. Raise ValueError, KeyError or TypeError unless the data is sound."""
        return cls(
            categories=tuple(map(int, data["categories"])),
            levels={int(j): tuple(map(str, texts)) for j, texts in data["levels"]},
            ordered=tuple(map(int, data["ordered"])),
            missing=None if data["missing"] is None else float(data["missing"]),
            rounds_integers=bool(data["rounds_integers"]),
        )

    def _decode(self, j: int, numbers: np.ndarray) -> np.ndarray:
        codes = np.where(numbers == self.missing, np.nan, np.trunc(numbers.astype(float)))
        if j not in self.levels:
            return codes
        levels = self.levels[j]
        if j in self.ordered:
            codes = codes.clip(0, len(levels) - 1)
        distinct, places = np.unique(codes, return_inverse=True)
        return np.array([_level_of(code, levels) for code in distinct.tolist()], object)[places]


def _level_of(code: float, levels: tuple[str, ...]) -> str | None:
    if code != code:
        return None
    return levels[int(code)] if 0 <= code < len(levels) else f"the code {code:g}"


def _as_numbers(X: Any) -> np.ndarray | None:
    """Return an array or a list of lists as a matrix, if it holds nothing but numbers."""
    if type(X) is np.ndarray and X.dtype != object:
        return X if X.dtype.kind in "biuf" else None
    if type(X) not in (np.ndarray, list, tuple):
        return None
    cells = (
        np.array(X, object) if all(type(row) in (np.ndarray, list, tuple) for row in X) else None
    )
    if cells is None or not all(isinstance(cell, _NUMBERS) for cell in cells.flat):
        return None
    return cells.astype(float)
