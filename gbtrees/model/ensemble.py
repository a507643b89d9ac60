"""Features and trees: all that is needed to give logits, and to train the leaves further."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.stored import arrays_under, prefixed, require_sound, take
from gbtrees.data.table import Table
from gbtrees.features.feature_set import FeatureSet
from gbtrees.model.file.trees import read_trees, write_trees
from gbtrees.model.predictor import LogitPredictor
from gbtrees.model.terms import TERMS
from gbtrees.model.terms.term import Term
from gbtrees.ops.arrays import Array, as_float32
from gbtrees.ops.trees.ensemble import FEATURE, Trees, join_nodes
from gbtrees.tasks.losses.base import Link

LARGEST_LEAF = 1e34  # so that thousands of them add up to a float32

_FLOAT32 = np.finfo(np.float32)


class Tree(NamedTuple):
    """One finished tree. Every array has an item for each node, as in `Ensemble`."""

    nodes: Array
    values: Array
    accumulators: Array
    covers: Array
    gains: Array


@dataclass(frozen=True, eq=False)
class Ensemble:
    """One set of features and one flat list of trees, however many bag members made them.

    It is immutable, so a thread that predicts never sees half a change. The *leaf table* has a row
    for each node: its parameters are ``trees.values``, beside `accumulators`. Trees are ordered by
    round, then by member, and a split's children follow it side by side.
    """

    features: FeatureSet
    link: Link
    trees: Trees
    accumulators: Array  # float32, like trees.values: squared row gradients, plus a prior
    covers: Array  # int64 [n_nodes]: the training rows that reached each node
    gains: Array  # float32 [n_nodes]; 0 at a leaf
    rounds: Array  # int32 [n_trees]
    members: Array  # int32 [n_trees]
    rates: Array  # float64 [n_trees]: a tree's weight within its member
    terms: tuple[Term, ...] = ()

    @staticmethod
    def of(
        trees: Sequence[Sequence[Tree]],
        rates: Sequence[Sequence[float]],
        features: FeatureSet,
        link: Link,
    ) -> "Ensemble":
        """Return the mean of the members that have trees. `trees` and `rates` are by member."""
        order = sorted((round_, m) for m in range(len(trees)) for round_ in range(len(trees[m])))
        ordered = [trees[member][round_] for round_, member in order]
        tree_rates = np.array([rates[member][round_] for round_, member in order], np.float64)
        rounds, members = np.array(order, np.int32).T.copy()
        return Ensemble(
            features=features,
            link=link,
            trees=Trees(
                starts=np.cumsum([0, *(len(tree.nodes) for tree in ordered)], dtype=np.int64),
                weights=(tree_rates / sum(map(bool, trees))).astype(np.float32),
                nodes=join_nodes([tree.nodes for tree in ordered]),
                values=np.concatenate([tree.values for tree in ordered]),
            ),
            accumulators=np.concatenate([tree.accumulators for tree in ordered]),
            covers=np.concatenate([tree.covers for tree in ordered]),
            gains=np.concatenate([tree.gains for tree in ordered]),
            rounds=rounds,
            members=members,
            rates=tree_rates,
        )

    def tree(self, number: int) -> Tree:
        nodes = slice(self.trees.starts[number], self.trees.starts[number + 1])
        arrays = (self.trees.nodes, self.trees.values, self.accumulators, self.covers, self.gains)
        return Tree._make(array[nodes] for array in arrays)

    @cached_property
    def predictor(self) -> LogitPredictor:
        return LogitPredictor(self.features, self.trees, self.link.base, self.terms)

    @property
    def schema(self) -> Schema:
        return self.features.schema

    @property
    def n_rounds(self) -> int:
        return int(self.rounds.max(initial=-1)) + 1

    def raw(self, table: Table, offsets: Array | None = None, n_threads: int = 1) -> Array:
        """Return the predictions before the output's link, float64 ``[row, logit]``."""
        return self.link.raw(self.predictor.logits(table, n_threads), offsets)

    def feature_gains(self) -> Array:
        """Return the total gain of the splits on each feature."""
        tested = self.trees.nodes[:, FEATURE]
        return np.bincount(tested[tested >= 0], self.gains[tested >= 0], len(self.features))

    def with_same_splits(self, values: Array | None = None, **fields: Any) -> Self:
        """Return a changed copy, which shares what was prepared of the splits for prediction.

        Leaf `values` and any field may change, as long as the buckets and the base logits do not.
        """
        if values is not None:
            fields["trees"] = self.trees._replace(values=values)
        changed = replace(self, **fields)
        if "predictor" in vars(self):
            predictor = self.predictor.updated(
                changed.features, changed.trees.values, changed.terms
            )
            vars(changed)["predictor"] = predictor
        return changed

    def to_data(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return JSON data and arrays, as a model file stores them."""
        kinds, feature_arrays = self.features.to_data()
        header = {
            "schema": self.schema.to_dict(),
            "blocks": kinds,
            "link": link_to_data(self.link),
            "terms": [{"kind": term.kind, **term.to_data()} for term in self.terms],
        }
        names = ("accumulators", "covers", "gains", "rounds", "members", "rates")
        arrays = write_trees(self.trees, self.features) | {name: vars(self)[name] for name in names}
        return header, prefixed("features/", feature_arrays) | prefixed("trees/", arrays)

    @staticmethod
    def from_data(
        header: Mapping[str, Any], arrays: Mapping[str, Array], schema: Schema | None = None
    ) -> "Ensemble":
        """Undo `to_data`. Raise ValueError, KeyError or TypeError unless the data is sound.

        An ensemble within a model is given that model's `schema`.
        """
        schema = schema or Schema.from_dict(header["schema"])
        features = FeatureSet.from_data(schema, header["blocks"], arrays_under(arrays, "features/"))
        link = link_from_data(header["link"])
        trees = read_trees(arrays, features, n_logits=len(link.base))
        ensemble = Ensemble(
            features=features,
            link=link,
            trees=trees,
            accumulators=take(arrays, "trees/accumulators", "float32", trees.values.shape),
            covers=take(arrays, "trees/covers", "int64", (len(trees.nodes),)),
            gains=take(arrays, "trees/gains", "float32", (len(trees.nodes),)),
            rounds=take(arrays, "trees/rounds", "int32", trees.weights.shape),
            members=take(arrays, "trees/members", "int32", trees.weights.shape),
            rates=take(arrays, "trees/rates", "float64", trees.weights.shape),
            terms=tuple(_read_term(data, schema, len(link.base)) for data in header["terms"]),
        )
        ensemble._check()
        return ensemble

    def _check(self) -> None:
        require_sound(len(self.rounds) and self.rounds[0] == 0, "there is no first round")
        are_in_order = (np.diff(self.rounds) >> 1 == 0).all()
        require_sound(are_in_order, "the trees are not in the order of rounds")
        weights = np.append(self.trees.weights, self.rates)
        is_sound = weights.min() >= _FLOAT32.smallest_normal and weights.max() <= _FLOAT32.max
        require_sound(is_sound, "a tree's weight is not positive and finite")
        require_sound(self.accumulators.min() > 0, "an accumulator is not positive")
        largest = float(abs(self.trees.values).max()) * float(weights.max())
        require_sound(largest < LARGEST_LEAF, "a leaf is infinite, or nearly so")
        require_sound(self.covers.min() >= 0, "a node has a negative number of rows")


def _read_term(data: Mapping[str, Any], schema: Schema, n_logits: int) -> Term:
    classes = {term.kind: term for term in TERMS}
    require_sound(data["kind"] in classes, f"it has a term of the unknown kind {data['kind']!r}")
    return classes[data["kind"]].from_data(data, schema, n_logits)


def link_to_data(link: Link) -> dict[str, Any]:
    return {name: np.asarray(value).tolist() for name, value in link._asdict().items()}


def link_from_data(data: Mapping[str, Any]) -> Link:
    base = as_float32(data["base"], "the base logits", (None,))
    shift = np.array(data["shift"], np.float64)
    scale = np.array(data["scale"], np.float64)
    curvature = np.array(data.get("curvature", 1.0), np.float64)
    are_alike = shift.shape == scale.shape and {scale.shape, curvature.shape} <= {(), base.shape}
    require_sound(are_alike, "the link's parts differ in length")
    is_finite = np.isfinite(np.concatenate([base, shift, scale, curvature], axis=None)).all()
    require_sound(len(base) and is_finite, "the link is not finite")
    require_sound((scale > 0).all(), "the link's scale is not positive")
    require_sound((curvature > 0).all(), "the link's curvature is not positive")
    return Link(
        base=base,
        shift=shift if shift.ndim else float(shift),
        scale=scale if scale.ndim else float(scale),
        curvature=curvature if curvature.ndim else float(curvature),
        replaces_hessians=bool(data.get("replaces_hessians")),
    )
