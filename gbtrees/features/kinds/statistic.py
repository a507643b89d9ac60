"""What each level of a category, or each combination of levels, says about the target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import getitem
from typing import Self

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.data.slices import PerSlice, mean_over, totals_over
from gbtrees.data.stored import require_sound, take
from gbtrees.features.block import FeatureRows, NewFeatures
from gbtrees.features.edges import edges_of
from gbtrees.features.expressions import Expression, Expressions
from gbtrees.features.formulas import FormulaWriter, KernelBlock, definitions_of, take_columns
from gbtrees.features.kinds.levels import blank_and_levels, large_categories
from gbtrees.features.levels import MAX_KEYS, LevelTargets, key_factors
from gbtrees.ops.arrays import Array
from gbtrees.ops.features import LOOKUP, MAX_COMBINED
from gbtrees.ops.runtime.threads import parallel_map
from gbtrees.ops.sums import UNIT

SHARE = 0  # the feature that is a level's share of the rows; the mean targets follow


@dataclass(frozen=True, eq=False)
class Statistics(KernelBlock):
    """The share of the rows and the mean targets of each key: see `gbtrees.features.levels`."""

    kind = "statistics"
    reads_targets = True
    is_of_levels = True

    columns: tuple[int, ...]
    keys: Array  # int64, ascending
    statistics: Array  # float32 [feature, key], with one more key for all that are not listed
    counts: Array  # float32 [key]: the weight behind each mean
    prior_weight: float  # a mean starts as if this many rows had had the overall mean
    of_residuals: bool = False  # it averages what a pilot model leaves, not the targets

    @classmethod
    def learn(cls, rows: FeatureRows) -> list[NewFeatures]:
        large = large_categories(rows.schema, rows.settings)
        singles = [(j,) for j in large if j not in rows.entities.by_sets_alone]
        learned = []
        for of_residuals in rows.averages_residuals:
            learned += cls.learn_each(rows, singles, of_residuals)
        return learned

    @classmethod
    def learn_each(
        cls, rows: FeatureRows, combinations: Sequence[tuple[int, ...]], of_residuals: bool
    ) -> list[NewFeatures]:
        """Return a block for each combination of category columns."""
        if not combinations:
            return []
        targets = rows.level_targets(of_residuals)
        max_bins = min(rows.max_bins, rows.settings.coarse_bins)

        def learn_block(columns: tuple[int, ...]) -> NewFeatures:
            is_category = len(columns) == 1 and rows.schema.columns[columns[0]].kind == "category"
            levels = rows.levels(columns).pooled(rows.support_weights, lists_every_key=is_category)
            sums = targets.sum_by_level(levels)
            counts = totals_over(levels.places, None, len(levels.keys) + 1)
            shares = np.append(counts[:-1] / counts.sum(), 0)
            prior_weight = _estimate_prior_weight(sums, targets, rows)
            block = cls(columns, levels.keys, shares[None], counts, prior_weight, of_residuals)
            block = block._with_means(sums, targets.means)
            # Edges lie between the levels' final statistics. Finer ones would only let trees
            # split on the noise in training rows' statistics.
            values = block.statistics[:, levels.places.join(getitem, rows.edge_sample)]
            return NewFeatures(block, [edges_of(x.astype(np.float64), max_bins) for x in values])

        return parallel_map(learn_block, combinations, rows.n_threads)

    def for_training(self, rows: FeatureRows) -> tuple[Self, PerSlice[Array]]:
        levels = rows.levels(self.columns).among(self.keys)
        targets = rows.level_targets(self.of_residuals)
        sums, values = targets.average_in_stages(levels, rows.stages, self.prior_weight)
        block = self._with_means(sums, targets.means)
        shares = self.statistics[SHARE]
        unseen = self.statistics[:, -1]
        # Held-out rows must learn no more from a single row than new rows will.
        if rows.schema.columns[self.columns[0]].vocabulary != "exact":
            shares = _shares_of_other_rows(shares, rows)
            if len(rows) < rows.n_all_rows:  # the shares count the held-out rows too
                block.statistics[SHARE] = shares
            is_supported = levels.supported(rows.support_weights)
            statistics = np.where(np.append(is_supported, False), block.statistics, unseen[:, None])
            block = replace(block, statistics=statistics, counts=block.counts * is_supported)
        values.collect(_complete_values, levels.places, shares, unseen)
        return block, values

    def __len__(self) -> int:
        return len(self.statistics)

    def sources(self, feature: int) -> tuple[int, ...]:
        return self.columns

    def write_formulas(self, writer: FormulaWriter) -> Array:
        columns, factors = np.zeros((2, MAX_COMBINED), np.int64)
        columns[: len(self.columns)] = writer.places(self.columns)
        factors[: len(self.columns)] = key_factors(writer.schema, self.columns)[:-1]
        number = writer.add_encoder(columns, factors, self.keys, self.statistics)
        return definitions_of(LOOKUP, number, np.arange(len(self)))

    def express(self, ops: Expressions, chosen: Array) -> Expression:
        *factors, n_possible = key_factors(ops.schema, self.columns)
        digits = [ops.columns([column]).astype(np.int64) + 1 for column in self.columns]
        keys = least_digit = digits[0]
        for digit, factor in zip(digits[1:], factors[1:], strict=True):
            keys = keys + digit * factor
            least_digit = least_digit.minimum(digit)
        unlisted = len(self.keys)
        if unlisted < n_possible:
            keys = keys.look_up(self.keys, np.arange(unlisted, dtype=np.int64), unlisted)
        places = keys.put(least_digit < 0, unlisted)
        return places.pick_rows(self.statistics[chosen].T).astype(np.float64)

    def describe(self, schema: Schema, feature: int) -> str:
        names = [schema.names[column] for column in self.columns]
        return names[0] if len(names) == 1 else f"({', '.join(names)})"

    def level_values(self, schema: Schema, feature: int) -> tuple[Array, Array]:
        parts = [
            blank_and_levels(schema.columns[column])[codes + 1]
            for column, codes in zip(self.columns, self.codes(schema), strict=True)
        ]
        levels = parts[0] if len(parts) == 1 else np.fromiter(zip(*parts, strict=True), object)
        return levels, self.statistics[feature]

    def codes(self, schema: Schema) -> Array:
        """Return ``[column of the block, key]``: the code of the level, or `MISSING`."""
        factors = np.array(key_factors(schema, self.columns))[:, None]
        return np.asarray(self.keys % factors[1:] // factors[:-1] - 1)

    def with_keys(self, keys: Array) -> Self:
        """Return this block, also listing `keys`, which ascend. New ones start as the unseen do."""
        places = self.keys.searchsorted(keys)
        is_new = np.append(self.keys, -1)[places] != keys
        if not is_new.any():
            return self
        return replace(
            self,
            keys=np.insert(self.keys, places[is_new], keys[is_new]),
            statistics=np.insert(self.statistics, places[is_new], self.statistics[:, -1:], axis=1),
            counts=np.insert(self.counts, places[is_new], 0),
        )

    def relevelled(self, old: Schema, new: Schema, moves: Mapping[int, Array]) -> Self:
        if moves.keys().isdisjoint(self.columns):
            return self
        *factors, n_possible = key_factors(new, self.columns)
        keys = np.zeros_like(self.keys)
        for column, digits, factor in zip(self.columns, self.codes(old) + 1, factors, strict=True):
            keys += (moves[column][digits] if column in moves else digits) * factor
        block = replace(self, keys=keys)
        return block.with_keys(np.arange(n_possible)) if len(self.columns) == 1 else block

    def fits_targets(self, n_statistics: int) -> bool:
        return len(self) == 1 + n_statistics

    def to_arrays(self) -> dict[str, Array]:
        return {
            "columns": np.array(self.columns, np.int64),
            "keys": self.keys,
            "statistics": self.statistics,
            "counts": self.counts,
            "settings": np.array([self.prior_weight, self.of_residuals], np.float64),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], schema: Schema) -> Self:
        columns = tuple(take_columns(arrays, "columns", schema, ["category"]).tolist())
        n_possible = key_factors(schema, columns)[-1]
        is_sound = len(columns) <= MAX_COMBINED and n_possible < MAX_KEYS
        require_sound(is_sound, "a table of statistics has bad columns")
        keys = take(arrays, "keys", "int64", (None,))
        is_whole = len(keys) == n_possible or (len(keys) > 0 and len(columns) > 1)
        is_sound = is_whole and keys[0] >= 0 and keys[-1] < n_possible
        require_sound(is_sound and (keys[1:] > keys[:-1]).all(), "statistics have bad keys")
        statistics = take(arrays, "statistics", "float32", (None, len(keys) + 1))
        counts = take(arrays, "counts", "float32", keys.shape)
        is_finite = np.isfinite(statistics).all() and np.isfinite(counts).all()
        require_sound(is_finite and counts.min() >= 0, "a category has bad statistics")
        prior_weight, of_residuals = take(arrays, "settings", "float64", (2,)).tolist()
        is_sound = 1e-6 < prior_weight < 1e6 and of_residuals in (0, 1)
        require_sound(is_sound, "statistics have bad settings")
        return cls(columns, keys, statistics, counts, prior_weight, bool(of_residuals))

    def _with_means(self, sums: Array, overall: Array) -> Self:
        totals, counts = np.moveaxis(sums * UNIT, 2, 0)
        totals[:, -1] = counts[:, -1] = 0
        means = (totals + overall[:, None] * self.prior_weight) / (counts + self.prior_weight)
        statistics = np.vstack([self.statistics[SHARE], means], dtype=np.float32)
        return replace(self, statistics=statistics, counts=counts[0, :-1].astype(np.float32))


def _estimate_prior_weight(sums: Array, targets: LevelTargets, rows: FeatureRows) -> float:
    """Return the variance of rows within a level over that of the levels' true means."""
    totals, weights = np.moveaxis(sums * UNIT, 2, 0)
    is_seen = weights[0] > 0
    totals = totals[:, is_seen]
    weights = weights[0, is_seen]
    n_levels = len(weights)
    if not 1 < n_levels < len(rows):
        return rows.settings.default_prior_weight
    between = ((totals - targets.means[:, None] * weights) ** 2 / weights).sum()
    whole = len(rows) * mean_over(targets.values.map(_squares, targets.weights, targets.means))
    within = max(whole - between, 0) / (len(rows) - n_levels)
    effective_rows = weights.sum() - (weights**2).sum() / weights.sum()
    of_means = (between - (n_levels - 1) * within) / effective_rows
    ratio = within / of_means if of_means > 0 else np.inf
    ratio = np.clip(ratio, rows.settings.least_prior_weight, rows.settings.most_prior_weight)
    return float(np.float32(ratio))


def _squares(targets: Array, weights: Array, means: Array) -> Array:
    squares = sum((target - mean) ** 2 for target, mean in zip(targets, means, strict=True))
    return np.asarray(squares * weights)


def _shares_of_other_rows(shares: Array, rows: FeatureRows) -> Array:
    """Return the shares of the keys, in which a rare one counts all its rows but one.

    A new row is not among its level's rows either. Trees tell by the share how far to trust a mean.
    """
    counts = np.rint(shares * rows.n_all_rows)
    is_rare = counts <= rows.settings.rare_level_rows
    return np.where(is_rare, (counts - 1).clip(0) / rows.n_all_rows, shares).astype(np.float32)


def _complete_values(values: Array, places: Array, shares: Array, unseen: Array) -> None:
    """Write each row's share. The rows of pooled levels get the mean targets of the `unseen`."""
    values[:, places == len(shares) - 1] = unseen[:, None]
    values[SHARE] = shares[places]
