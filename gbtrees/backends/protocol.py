"""The Backend and Rows protocols: all that training and prediction ask of whoever holds the rows.

A backend keeps, for each row, its buckets, target, weight, logits and cached ``(tree id, node
id)``. Every answer is a maximum or an integer sum, so answers from slices of the rows merge
exactly, in any order.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from gbtrees.backends.leaf_table import LeafTable
from gbtrees.data.table import Table
from gbtrees.model.ensemble import Tree
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import Buckets
from gbtrees.ops.grow.gradients import BITS_FOR_COUNTS, N_POOLS, fine_scale
from gbtrees.ops.grow.layout import list_drawn
from gbtrees.ops.randomness import derive_key, row_hashes
from gbtrees.ops.trees.ensemble import TreeEnsemble, Trees
from gbtrees.tasks.losses.base import Loss

_ROUNDING, _ROW_SAMPLE, _SEARCH, _POOLS, _FEATURE_SAMPLE = range(5)  # the uses of a round's key


class RowData(NamedTuple):
    """Bucketized rows, as a backend receives them."""

    buckets: Buckets
    targets: Array  # as the loss takes them
    weights: Array | None  # float32
    logits: Array  # float32 [n_rows, logits_dimension], before the first tree; the backend's own
    groups: Array | None = None  # for a loss that is not pointwise


@dataclass(frozen=True, kw_only=True)
class TreeSettings:
    """How trees are grown. The penalties are in the units of the rows' gradients and Hessians.

    Only `subsample` and `active_logits` may change from one tree of the same rows to the next.
    """

    n_buckets: Array  # of each feature
    are_sets: Array  # whether each feature's buckets have no order, and so are split by sets
    directions: Array  # int8 [n_features]: monotone constraints; empty for none
    groups: Array  # int64 [n_features, n_words]: a bit for each of its interaction groups
    n_logits: int
    pools_logits: bool  # search splits on a few random signed sums of the logits' derivatives
    policy: str
    max_depth: int | None
    max_leaves: int | None
    min_rows: int
    l1: float
    l2: float
    step_bound: float  # infinite for Newton leaves
    subsample: float
    feature_fraction: float
    threshold_noise: float  # on a gain's square root, in standard deviations of one row's step
    feature_noise: float
    feature_noise_halved_at: float  # a round
    level_prior_rows: float  # a level is ordered as if it had so many more rows of its node's mean
    rounds_to_nearest: bool
    hessians_count_rows: bool  # every row's Hessian is 1
    hessians_fade: bool  # as the error grows
    active_logits: Array | None = None  # the others stay zero, and do not count in any pool
    min_hessian: float = 0.0
    min_gain: float = 0.0
    tree_feature_fraction: float = 1.0
    level_cost: float = 0.0  # see `gbtrees.ops.grow.sets`
    has_gaps: bool = False  # a row may have no Hessian for some logit
    may_pack_counts: bool = False  # see `gbtrees.ops.grow.histogram`

    @property
    def counts_rows(self) -> bool:
        """Whether histograms must count rows, beside their Hessians."""
        return not self.hessians_count_rows and (self.min_rows > 1 or self.has_gaps)

    @property
    def packs_counts(self) -> bool:
        return self.may_pack_counts and self.n_logits == 1 and self.counts_rows

    @property
    def headroom(self) -> float:
        """The factor by which the integers of gradients and Hessians stay below their limit."""
        return 2.0**BITS_FOR_COUNTS if self.packs_counts else 1.0


class LossSummary(NamedTuple):
    """The loss and its largest derivatives over all rows, weighted, at the present logits."""

    loss: int  # the sum, in `gbtrees.ops.grow.gradients.LOSS_UNIT`
    largest_gradient: float
    largest_hessian: float


class Pools(NamedTuple):
    """Many logits summed into a few for the split search, by `gbtrees.ops.grow.gradients.pool`."""

    logits: Array  # uint32 [pool size, N_POOLS]
    factors: Array  # float32, the same shape: for gradients. Hessians take their magnitudes


class Quantization(NamedTuple):
    """How a round turns gradients into integers, and which rows it uses."""

    gradient_scale: float  # to fine integers
    hessian_scale: float
    rounding_key: int  # negative: round to nearest
    subsample: float
    sampling_key: int
    pools: Pools | None


class RoundDraws(NamedTuple):
    """All that is drawn for one round's tree. A key seeds hashes: see `gbtrees.ops.randomness`."""

    round_: int  # which is also the tree's id
    quantization: Quantization
    search_key: int  # for each node's sample of features, and for the noise on its gains
    feature_key: int  # for the whole tree's sample of features


class GrownTree(NamedTuple):
    """A tree's splits, and all that `gbtrees.ops.grow.leaf_values.finish_tree` needs to value it.

    Of `node_statistics`, only count, gain, saw_missing, lower and upper need be set. That array
    may be overwritten by the next tree.
    """

    nodes: Array  # int32 [n_nodes, NARROW or WIDE], as in an ensemble
    node_statistics: Array  # [n_nodes] of `gbtrees.ops.grow.growth.NODE_STATISTICS`
    sums: Array  # int64 [n_nodes, (gradient, Hessian, square), n_logits]: fine, and 0 at a split
    gain_unit: float  # of the statistics' gains
    value_unit: float  # of their bounds


class FinishedRound(NamedTuple):
    """A round's tree, and how the rows did once they had it."""

    tree: Tree
    training: LossSummary
    held_out: LossSummary | None


class Rows(Protocol):
    """The training rows of one bag member, or its held-out rows, wherever they are kept.

    Training rows are also either `TreeRows` or `RoundRows`.
    """

    total_weight: float

    def restore(self, ensemble: TreeEnsemble, accumulators: Array) -> None:
        """Take in the trees of an earlier fit, with their whole leaf table, before `advance`."""
        return None  # `advance` brings the trees, and most backends need no more

    def advance(self, ensemble: TreeEnsemble) -> LossSummary:
        """Add the new trees to the logits, as `training_predict` does, and take the derivatives."""

    def logits(self) -> Array:
        """Return every row's present logits. Only a user's own stopping metric asks for them."""


class TreeRows(Rows, Protocol):
    """Rows that find one tree's splits and sums at a time. The host does the rest of a round."""

    def grow(self, settings: TreeSettings, draws: RoundDraws) -> GrownTree:
        """Grow the tree that follows the derivatives of the last `advance`."""


class RoundRows(Rows, ABC):
    """Rows that run whole rounds where they are, several before the host hears of any."""

    @abstractmethod
    def boost(
        self,
        ensemble: TreeEnsemble,
        settings: TreeSettings,
        keys: Sequence[int],
        rate: float,
        held_out: Rows | None,
    ) -> list[FinishedRound]:
        """Run the rounds that follow `ensemble`, one for each of the first one or more `keys`.

        The logits, and those of `held_out`, are left as they are after the last round. The next
        call's `ensemble` need have only the first few of these trees: the others are forgotten.
        """


class Backend(Protocol):
    """A place to train and predict. Unless a subclass says otherwise, it predicts on the CPU."""

    trains_members_at_once: bool  # else each bag member has the whole backend in turn

    def rows(
        self, data: RowData, loss: Loss, n_threads: int, settings: TreeSettings | None = None
    ) -> Rows:
        """Take in rows. Those that grow no trees need no `settings`."""

    def leaf_table(self, trees: Trees, accumulators: Array, n_threads: int) -> LeafTable:
        """Take in a copy of a model's leaf table, to train it on new rows."""

    def for_probes(self) -> "Backend":
        """Return where to run quick fits on a bounded sample of the rows."""

    def predict(self, model: Model, table: Table, n_threads: int) -> Array:
        """Return the logits, float32 ``[n_rows, logits_dimension]``."""
        return model.predictor.logits(table, n_threads)

    def leaves(self, model: Model, table: Table, n_threads: int) -> Array:
        """Return int32 ``[n_trees, n_rows]``: each row's leaves, counted from their roots."""
        return model.predictor.leaves(table, n_threads)


def draw_round(settings: TreeSettings, summary: LossSummary, key: int, round_: int) -> RoundDraws:
    """Return what every backend must use for a round, so that all grow the same tree."""
    quantization = Quantization(
        gradient_scale=fine_scale(summary.largest_gradient) / settings.headroom,
        hessian_scale=fine_scale(summary.largest_hessian) / settings.headroom,
        rounding_key=-1 if settings.rounds_to_nearest else derive_key(key, _ROUNDING),
        subsample=settings.subsample,
        sampling_key=derive_key(key, _ROW_SAMPLE),
        pools=_draw_pools(settings, derive_key(key, _POOLS)) if settings.pools_logits else None,
    )
    search_key = derive_key(key, _SEARCH)
    feature_key = derive_key(key, _FEATURE_SAMPLE)
    return RoundDraws(round_, quantization, search_key, feature_key)


def count_share(n_features: int, fraction: float) -> int:
    return max(math.ceil(fraction * n_features - 1e-9), 1)


def draw_features(settings: TreeSettings, key: int) -> Array:
    """Return the features of a tree, in ascending order."""
    n_features = len(settings.n_buckets)
    drawn = np.empty(count_share(n_features, settings.tree_feature_fraction), np.int64)
    list_drawn(key, n_features, drawn)
    return drawn


def _draw_pools(settings: TreeSettings, key: int) -> Pools:
    """Deal the logits into pools with random signs, scaled so that no sum outgrows its terms."""
    active = settings.active_logits
    if active is None:
        active = np.arange(settings.n_logits)
    hashes = row_hashes(key, len(active))
    if len(settings.directions):  # a constrained tree has one active logit, and needs its sign
        hashes = np.ones_like(hashes)
    size = -(-len(active) // N_POOLS)
    logits = np.zeros(size * N_POOLS, np.uint32)
    logits[: len(active)] = active[np.argsort(hashes)]
    factors = np.zeros(size * N_POOLS, np.float32)
    factors[: len(active)] = np.where(hashes & 1, 1, -1) / size
    return Pools(logits.reshape(size, N_POOLS), factors.reshape(size, N_POOLS))
