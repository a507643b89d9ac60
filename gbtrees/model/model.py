"""A fitted model: the whole of what `fit` learns, with no estimator or training code."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from gbtrees.data.profile import Profile
from gbtrees.data.schema import Schema
from gbtrees.data.table import Table
from gbtrees.features.catalog import source_shares
from gbtrees.features.feature_set import Features
from gbtrees.model.forecast import Forecast
from gbtrees.model.predictor import Predictor
from gbtrees.model.record import TRAIN, TrainingRecord
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import FEATURE, Trees
from gbtrees.tasks.losses.base import Link
from gbtrees.tasks.task import Task


class Calibration(Protocol):
    """What was learned after the trees: see `gbtrees.model.calibration`."""

    def to_arrays(self) -> dict[str, Array]:
        """Return the arrays that a model file stores, by name."""


@dataclass(frozen=True, eq=False)
class Model:
    """Immutable, so a thread that predicts never sees half a change.

    It has one set of features and one flat ensemble, however many bag members made it.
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
    task: Task = field(default_factory=Task)
    calibration: Calibration | None = None  # for intervals, sets or survival curves
    profile: Profile | None = None  # of the training rows
    training: TrainingRecord | None = None  # None for a model that serves inside a fit

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.features, self.trees, self.link.base, self.forecast)

    @property
    def schema(self) -> Schema:
        return self.features.schema

    @property
    def record(self) -> TrainingRecord:
        """`training`, for callers that need it."""
        if self.training is None:
            raise ValueError("This model has no record of its training.")
        return self.training

    @property
    def history(self) -> dict[str, Array]:
        """Each curve of the training, averaged over the boosted members that have trees."""
        record = self.record
        is_boosted = ~np.all(np.isnan(record.curves[TRAIN]), axis=1)
        started = np.unique(self.members % record.parameters.n_members)
        started = (
            started[is_boosted[started]]
            if is_boosted[started].any()
            else np.flatnonzero(is_boosted)
        )
        return {name: one[started].mean(axis=0) for name, one in record.curves.items() if one.size}

    def raw(self, table: Table, offsets: Array | None = None, n_threads: int = 1) -> Array:
        """Return the predictions before the link, float64 ``[n_rows, logits_dimension]``."""
        return self.link.raw(self.predictor.logits(table, n_threads), offsets)

    def require_offset(self, offset: Any) -> None:
        """Refuse to score or train on rows without an offset, if the model was fitted with one."""
        if offset is None and self.record.has_offset:
            raise ValueError(
                "The model was fitted with an offset, so rows that it is scored or trained on need "
                "theirs. Pass offset, or offset=0 if they have none. In a search or in "
                "cross_val_score, route it with set_score_request(offset=True)."
            )

    def annotated(self, **fields: Any) -> "Model":
        """Return this model with changes to fields that its logits do not depend on."""
        other = replace(self, **fields)
        if "predictor" in vars(self):
            vars(other)["predictor"] = self.predictor
        return other

    def with_record(self, **fields: Any) -> "Model":
        """Return this model with changes to the record of its training."""
        return self.annotated(training=replace(self.record, **fields))

    @property
    def n_rounds(self) -> int:
        return int(self.rounds.max(initial=-1)) + 1

    def with_leaves(
        self, values: Array, accumulators: Array, covers: Array | None = None
    ) -> "Model":
        trees = self.trees._replace(values=values)
        covers = self.covers if covers is None else covers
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
        """Return the total gain of the splits on each feature."""
        tested = self.trees.nodes[:, FEATURE]
        return np.bincount(tested[tested >= 0], self.gains[tested >= 0], len(self.features))

    def column_gains(self) -> Array:
        """Return the total gain that is credited to each input column.

        Columns share a derived feature by what each gains alone. An equal share would credit a
        useless column with half of every difference that it is carried along in. A large
        category's gain is discounted by its `trust`.
        """
        gains, shares = self.feature_gains(), source_shares(self.features)
        alone = (gains * ((shares > 0) @ np.ones(shares.shape[1]) == 1)) @ shares
        return (
            gains @ source_shares(self.features, alone) * (1 if self.trust is None else self.trust)
        )
