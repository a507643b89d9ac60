"""A fitted model: one set of features and one flat ensemble, however many members made it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gbtrees.data.features import Features
from gbtrees.losses.base import Link
from gbtrees.model.forecast import Forecast
from gbtrees.model.predictor import Predictor
from gbtrees.ops.buckets import Array
from gbtrees.ops.ensemble import FEATURE, Trees


@dataclass(frozen=True, eq=False)
class Model:
    """Immutable, so a thread that predicts never sees half a change.

    The *leaf table* has a row per node: its parameters are ``trees.values``, beside `accumulators`.
    Trees are ordered by round, then by member, and a split's children follow it side by side.
    """

    features: Features
    link: Link
    trees: Trees
    accumulators: Array  # float32, like trees.values: squared row gradients, plus a prior
    covers: Array  # int64 [n_nodes]: the training rows that reached each node
    gains: Array  # float32 [n_nodes]; 0 at a leaf
    rounds: Array  # int32 [n_trees]
    members: Array  # int32 [n_trees]
    rates: Array  # float64 [n_trees]: a tree's weight within its member
    forecast: Forecast | None = None
    trust: Array | None = None  # float32 [n_columns]: the share of its gain that held up

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.features, self.trees, self.link.base, self.forecast)

    @property
    def n_rounds(self) -> int:
        return int(self.rounds.max(initial=-1)) + 1

    def with_leaves(
        self, values: Array, accumulators: Array, covers: Array | None = None
    ) -> "Model":
        trees, covers = (
            self.trees._replace(values=values),
            self.covers if covers is None else covers,
        )
        return self._like(replace(self, trees=trees, accumulators=accumulators, covers=covers))

    def with_features(self, features: Features) -> "Model":
        """`features` must have the same buckets."""
        return self if features is self.features else self._like(replace(self, features=features))

    def _like(self, other: "Model") -> "Model":
        """`other` has the same splits, so it shares what was prepared of them."""
        if "predictor" in vars(self):
            other.__dict__["predictor"] = self.predictor.updated(other.features, other.trees.values)
        return other

    def feature_gains(self) -> Array:
        """The total gain of the splits on each feature."""
        tested = self.trees.nodes[:, FEATURE]
        return np.bincount(tested[tested >= 0], self.gains[tested >= 0], len(self.features))

    def column_gains(self) -> Array:
        """The total gain that is credited to each input column.

        Columns share a derived feature by what each gains alone. An equal share would credit a
        useless column with half of every difference that it is carried along in. A large
        category's gain is discounted by its `trust`.
        """
        gains, shares = self.feature_gains(), self.features.source_shares()
        alone = (gains * ((shares > 0) @ np.ones(shares.shape[1]) == 1)) @ shares
        return (
            gains @ self.features.source_shares(alone) * (1 if self.trust is None else self.trust)
        )
