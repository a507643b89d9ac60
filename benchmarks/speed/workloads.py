"""The fit workloads: which data, how many trees, and which peers sit one out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import joblib

from benchmarks.libraries import Trees
from benchmarks.speed.session import Session
from benchmarks.suite import read_table
from datasets import Table, Task, make_dense, make_sparse

_MOST_TEST_ROWS = 200_000
_TYPICAL_HESSIAN = 0.2  # of the log loss, which is at most 0.25


@dataclass(frozen=True)
class Synthetic:
    rows: int
    features: int
    task: Task
    density: float | None = None

    def split(self, session: Session) -> tuple[Table, Table]:
        train_rows = session.rows(self.rows)
        rows = train_rows + min(train_rows, _MOST_TEST_ROWS)
        if self.density is None:
            table = make_dense(rows, self.features, self.task)
        else:
            table = make_sparse(rows, self.features, self.density, self.task)
        return table[:train_rows], table[train_rows:]


@dataclass(frozen=True)
class FromSuite:
    name: str

    def split(self, session: Session) -> tuple[Table, Table]:
        assert session.suite is not None
        train, test = read_table(session.suite, self.name).split(seed=0)
        return train[: session.rows(len(train))], test


@dataclass(frozen=True)
class Workload:
    data: Synthetic | FromSuite
    trees: Trees
    unable: Mapping[str, str] = field(default_factory=dict)  # library: reason
    slow: Sequence[str] = ()
    # A round is one tree in gbtrees but a tree per class in its rivals, so losses are matched:
    # the rival is the one with the lower loss, and gbtrees runs until it has reached that.
    match_loss: bool = False

    def skipped(self, session: Session) -> dict[str, str]:
        """Return the reason for each library that does not run."""
        if isinstance(self.data, FromSuite) and session.suite is None:
            return dict.fromkeys(session.libraries, "needs --suite")
        slow = () if session.slow_peers else self.slow
        return {**dict.fromkeys(slow, "slow, needs --slow-peers"), **self.unable}

    def scaled_trees(self, session: Session) -> Trees:
        return replace(self.trees, rounds=session.rounds(self.trees.rounds))

    def data_file(self, session: Session) -> Path:
        """Write the training and test tables once, so that no measured process makes them."""
        path = session.scratch / f"{joblib.hash(self.data)}.joblib"
        if not path.exists():
            joblib.dump(self.data.split(session), path)
        return path


def _with_larger_leaves(workload: Workload) -> Workload:
    """LightGBM, scikit-learn and bonsai keep 20 rows in a leaf by default."""
    assert isinstance(workload.data, Synthetic)
    hessian = 1.0 if workload.data.task == "regression" else _TYPICAL_HESSIAN
    return replace(workload, trees=replace(workload.trees, leaf_rows=20, hessian_of_a_row=hessian))


_SMALL_LEAVES = {
    "tall": Workload(Synthetic(1_000_000, 28, "binary"), Trees(100, depth=6)),
    "leaf-wise": Workload(
        Synthetic(600_000, 36, "binary"), Trees(60, leaves=255), slow=["catboost", "sklearn_hgb"]
    ),
    "wide": Workload(Synthetic(40_000, 600, "regression"), Trees(60, depth=6)),
    "small": Workload(Synthetic(6_000, 24, "regression"), Trees(500, depth=6)),
}
SHAPES = _SMALL_LEAVES | {
    f"{name}-20": _with_larger_leaves(shape) for name, shape in _SMALL_LEAVES.items()
}
WORKLOADS = {
    **SHAPES,
    "multiclass": Workload(FromSuite("letter"), Trees(100, depth=6), match_loss=True),
    "real-frame": Workload(
        FromSuite("belgian_motor_claim"),
        Trees(300, depth=6),
        {"sklearn_hgb": "takes at most 255 categories", "bonsai": "takes numbers only"},
    ),
    "sparse": Workload(
        Synthetic(200_000, 5_000, "binary", density=0.005),
        Trees(100, depth=6),
        dict.fromkeys(["sklearn_hgb", "bonsai"], "takes no sparse input"),
        slow=["xgboost", "catboost", "hessboost"],
    ),
}
