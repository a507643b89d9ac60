"""The Rows protocol: all that the booster asks of whoever holds the rows.

A backend keeps, for each row, its buckets, target, weight, logits and cached ``(tree id, node
id)``. Every answer is a maximum or an integer sum, so answers from slices of the rows merge
exactly, in any order.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

from gbtrees.backends.leaf_table import LeafTable
from gbtrees.data.table import Table
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import Buckets
from gbtrees.ops.grow.growth import Growth
from gbtrees.ops.grow.steps import choose_step, plan_step, search_step
from gbtrees.ops.trees.ensemble import TreeEnsemble, Trees
from gbtrees.tasks.losses.base import Loss


class RowData(NamedTuple):
    """Bucketized rows, as a backend receives them."""

    buckets: Buckets
    targets: Array  # as the loss takes them
    weights: Array | None  # float32
    logits: Array  # float32 [n_rows, logits_dimension], before the first tree; the backend's own
    groups: Array | None = None  # for a loss that is not pointwise


class Measure(NamedTuple):
    """Over all rows, weighted, at the present logits."""

    loss: int  # the sum, in `gbtrees.ops.grow.gradients.LOSS_UNIT`
    largest_gradient: float
    largest_hessian: float


class Pools(NamedTuple):
    """Many logits summed into a few for the split search, by `gbtrees.ops.grow.gradients.pool`."""

    logits: Array  # uint32 [pool size, N_POOLS]
    factors: Array  # float32, the same shape: for gradients. Hessians take their magnitudes


class Draw(NamedTuple):
    """How a round turns gradients into integers, and which rows it uses."""

    gradient_scale: float  # to fine integers
    hessian_scale: float
    rounding_key: int  # negative: round to nearest
    subsample: float
    sampling_key: int
    pools: Pools | None


class Rows(Protocol):
    total_weight: float

    def restore(self, ensemble: TreeEnsemble, accumulators: Array) -> None:
        """Take in the trees of an earlier fit, with their whole leaf table, before `advance`."""
        return None  # `advance` brings the trees, and most backends need no more

    def advance(self, ensemble: TreeEnsemble) -> Measure:
        """Bring the logits up to date by `training_predict`, and take the loss's derivatives."""

    def start_tree(self, draw: Draw) -> tuple[int, int]:
        """Quantise the derivatives and put the sampled rows in the root.

        Returns the sums of all squared coarse gradients and of all coarse Hessians.
        """

    def grow(self, growth: Growth) -> None:
        """Take `growth` through its steps until the tree is whole."""

    def leaf_sums(self, nodes: Array, draw: Draw, tree_id: int) -> Array:
        """Return the last tree's fine sums, as `gbtrees.ops.grow.leaf_values.sum_leaves` does."""

    def logits(self) -> Array:
        """Return every row's present logits. Only a user's own stopping metric asks for them."""


class Backend(Protocol):
    """A place to keep rows."""

    trains_members_at_once: bool  # else each bag member has the whole backend in turn

    def rows(self, data: RowData, loss: Loss, n_threads: int, growth: Growth | None = None) -> Rows:
        """Take in rows. Those that are only measured need no `growth`."""

    def leaf_table(self, trees: Trees, accumulators: Array, n_threads: int) -> LeafTable:
        """Take in a copy of a model's leaf table, to train it on new rows."""

    def for_probes(self) -> "Backend":
        """Return where to run quick fits on a bounded sample of the rows."""


class LocalBackend(Backend, Protocol):
    """A backend on this machine. The rows of an update are always here, even with a cluster."""

    def leaves(self, model: Model, table: Table, n_threads: int) -> Array:
        """Return int32 ``[n_trees, n_rows]``: each row's leaves, counted from their roots."""


class SteppedRows(Rows, ABC):
    """The base of a backend whose rows are elsewhere: growing takes one call per level."""

    @abstractmethod
    def step(self, tree: Array, splits: Array, nodes: Array) -> tuple[Array, Array]:
        """Partition the rows of `splits`, then sum those of `nodes`; both are ids into `tree`.

        Returns the row counts of the children of `splits`, left then right (of the root, on the
        first step), and a histogram for each of `nodes`, as in `gbtrees.ops.grow.histogram`.
        """

    def grow(self, growth: Growth) -> None:
        state, is_first = growth.state[0], True
        while is_first or state["n_splits"]:
            plan_step(growth, is_first)
            tree = growth.nodes[: state["n_nodes"]]
            built = growth.builds["node"][: state["n_builds"]]
            counts, histograms = self.step(tree, growth.splits[: state["n_splits"]], built)
            growth.node_statistics["count"][state["first_new"] : state["n_nodes"]] = counts
            growth.histograms[growth.node_statistics["slot"][built]] = histograms
            search_step(growth)
            choose_step(growth)
            is_first = False
