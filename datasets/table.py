"""A supervised learning problem: features, labels, and the kind of task."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from sklearn.model_selection import train_test_split

Task = Literal["binary", "multiclass", "regression"]


@dataclass(frozen=True)
class Table:
    """`X` is a pandas frame, a NumPy array or a SciPy sparse matrix; `y` is a NumPy vector."""

    name: str
    task: Task
    X: Any
    y: Any

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Any) -> "Table":
        """`rows` is a slice or a mask."""
        return replace(self, X=self.X[rows], y=self.y[rows])

    def split(self, seed: int) -> tuple["Table", "Table"]:
        """Return a random 75% for training and 25% for testing, stratified by class."""
        classes = None if self.task == "regression" else self.y
        X_train, X_test, y_train, y_test = train_test_split(
            self.X, self.y, test_size=0.25, random_state=seed, stratify=classes
        )
        return replace(self, X=X_train, y=y_train), replace(self, X=X_test, y=y_test)
