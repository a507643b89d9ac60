"""From a table's columns to an ensemble's logits, written once for every exporter."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.features.block import BucketBlock, ColumnBlock
from gbtrees.features.expressions import Expression
from gbtrees.features.feature_set import FeatureSet
from gbtrees.model.ensemble import Ensemble
from gbtrees.ops.arrays import Array
from gbtrees.ops.trees.ensemble import FEATURE, Trees


class FeatureValues(NamedTuple):
    """What trees test. Feature ``f`` is ``values[:, places[f]]``, not yet bucketized."""

    values: Any  # the exporter's own kind of `Expression`
    places: Array
    features: FeatureSet

    @property
    def width(self) -> int:
        return int(self.places.max()) + 1


class TableExpressions(ABC):
    """The `Expressions` of a table's floats, ``[row, width]``. An exporter supplies the trees."""

    feature_values: FeatureValues  # those that a `BucketBlock` may read

    def __init__(self, schema: Schema, table: Expression) -> None:
        self.schema = schema
        self._table = table

    def columns(self, positions: Any) -> Expression:
        return self._table.select(positions)

    @abstractmethod
    def concatenate(self, parts: Sequence[Any]) -> Expression: ...

    @abstractmethod
    def by_bucket(self, features: Array, tables: Sequence[Array]) -> Expression: ...

    @abstractmethod
    def sum_by_bucket(self, features: Array, tables: Sequence[Array]) -> Expression: ...

    @abstractmethod
    def add_trees(self, inputs: FeatureValues, trees: Trees, base: Array) -> Expression:
        """Return `base` plus each of the `trees`, float64 ``[row, logit]``."""

    def logits(self, ensemble: Ensemble) -> Expression:
        tested = np.unique(ensemble.trees.nodes[:, FEATURE].clip(0))  # never none at all
        inputs = self.express_features(ensemble.features, tested)
        logits = self.add_trees(inputs, ensemble.trees, ensemble.link.base)
        for term in ensemble.terms:
            logits += term.express(self)
        return logits

    def express_features(self, features: FeatureSet, tested: Array) -> FeatureValues:
        """Return the `tested` features and those that they read, from the imputed columns."""
        width = self.schema.width
        imputed = copy.copy(self)
        imputed._table = features.imputation.express(self._table, width)
        wanted = features.with_their_inputs(tested)
        places = np.zeros(len(features), np.int64)
        parts: list[Expression] = []
        n_expressed = 0
        for family in (ColumnBlock, BucketBlock):
            for block, ids in features.of_kind(family):
                if len(chosen := np.flatnonzero(np.isin(ids, wanted))):
                    parts.append(block.express(imputed, chosen))
                    places[ids[chosen]] = n_expressed + np.arange(len(chosen))
                    n_expressed += len(chosen)
            parts = [self.concatenate(parts)]
            imputed.feature_values = FeatureValues(parts[0], places.copy(), features)
        return imputed.feature_values
