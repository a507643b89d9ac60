"""Finding the columns that name *entities*, such as customers, of which new ones keep coming.

Each finding only adds a feature or shapes the training. No column is dropped by it.
"""

from typing import NamedTuple

import numpy as np

from gbtrees.data.libraries import pd
from gbtrees.features.block import Entities
from gbtrees.ops.arrays import Array
from gbtrees.training.dataset import Part
from gbtrees.training.plan import Plan
from gbtrees.training.training_set import TrainingSet
from gbtrees.training.tuning import EntitySettings

_LARGEST_CODE = 2.0**62
_MOST_TARGETS = 8
_GLANCED_ROWS = 50


def find_entities(rows: TrainingSet, plan: Plan) -> Entities:
    """Return the columns that name entities, and how each is to be trained on."""
    settings = rows.tuning.entities
    entities = Entities()
    if not (candidates := _candidates(rows, plan)):
        return entities
    sample = rows.data.sample(rows.tuning.samples.large, key=0).gather()
    # By their ranks, so that a heavy tail does not pass for the effect of its rows' levels.
    targets = _ranks(rows.loss.level_targets(sample.y)[:_MOST_TARGETS])
    targets -= targets.mean(axis=1, keepdims=True)
    for j in candidates:
        column = rows.schema.columns[j]
        values = sample.table.column(j)
        is_known = values >= 0 if column.levels else ~np.isnan(values)
        if not _are_whole(values):
            continue
        codes, places = np.unique(values[is_known], return_inverse=True)
        if not settings.fewest_levels <= len(codes) < len(places) - settings.fewest_levels:
            continue
        by_level = _ByLevel.of(places, targets[:, is_known])
        if not column.levels:
            if len(codes) < settings.fewest_codes or not by_level.is_rough(settings):
                continue
            entities.codes.append(j)
        n_levels = len(column.levels) or len(codes)
        share = _new_share(n_levels, len(rows), settings)
        if by_level.follows_counts(settings):
            share = settings.most_new_share
        if _names_groups(places, sample, is_known, settings):
            entities.of_groups.add(j)
            has_history = not rows.loss.is_groupwise and by_level.agrees(settings)
            share = settings.new_share_of_groups if has_history else 1.0
        elif n_levels <= settings.most_levels_by_sets and (
            len(rows) <= settings.most_rows_by_sets or not column.levels
        ):
            entities.by_sets_alone.add(j)
        if share >= settings.least_new_share:
            entities.new_shares[j] = share
    return entities


def _candidates(rows: TrainingSet, plan: Plan) -> list[int]:
    """Return the categories of many levels, and the numbers that a few rows show to be whole."""
    if rows.data.stays_sparse:
        return []
    columns = rows.schema.columns
    fewest_levels = rows.tuning.entities.fewest_levels
    chosen = [j for j, c in enumerate(columns) if len(c.levels) >= fewest_levels and not c.order]
    if plan.parameters.derived_features:
        few_rows = rows.data.sample(_GLANCED_ROWS, key=0).gather().table.block(slice(None))
        chosen += [
            j
            for j in np.flatnonzero(_are_whole(few_rows[: len(columns)])).tolist()
            if columns[j].kind == "number"
            and j != plan.preparation.time_column
            and rows.constraints.may_combine([j])
        ]
    return sorted(chosen)


def _new_share(n_levels: int, n_rows: int, settings: EntitySettings) -> float:
    """Return the share of the rows that were the first of their entity, within bounds."""
    if n_levels < settings.fewest_open_levels:
        return 0.0
    return min(n_levels / n_rows, settings.most_new_share)


class _ByLevel(NamedTuple):
    """The centred targets of some rows, summed by level."""

    counts: Array  # [level]
    sums: Array  # [target, level]
    squares: Array  # [target, level]

    @staticmethod
    def of(places: Array, targets: Array) -> "_ByLevel":
        sums = np.array([np.bincount(places, target) for target in targets])
        squares = np.array([np.bincount(places, target**2) for target in targets])
        return _ByLevel(np.bincount(places), sums, squares)

    def agrees(self, settings: EntitySettings) -> bool:
        """Return whether the rows of a level are clearly more alike than others are."""
        products = (self.sums**2 - self.squares).sum(axis=0)  # of each pair of its rows
        return bool(products.sum() > settings.least_agreement * np.sqrt((products**2).sum()))

    def follows_counts(self, settings: EntitySettings) -> bool:
        """Return whether a level's number of rows clearly tells much of its target.

        A new level has none, and would be taken for the rarest: a customer who left at once.
        """
        ranks = _ranks(self.counts[None])[0]
        ranks -= ranks.mean()
        means = self.sums / self.counts
        means -= means.mean(axis=1, keepdims=True)
        covariances = abs(means @ ranks)
        errors = np.linalg.norm(means * ranks, axis=1)
        most = np.linalg.norm(means, axis=1) * np.linalg.norm(ranks)
        is_clear = covariances > settings.least_count_evidence * errors
        return bool((is_clear & (covariances > settings.least_count_correlation * most)).any())

    def is_rough(self, settings: EntitySettings) -> bool:
        """Return whether neighbouring values differ, clearly and about as much as any two do.

        Splits by size would then need a leaf for each value.
        """
        counts = self.counts
        n_levels = len(counts)
        n_repeats = counts.sum() - n_levels
        between = (self.sums**2 / counts).sum()
        noise = max(self.squares.sum() - between, 0) / n_repeats
        weights = 1 / (1 / counts[1:] + 1 / counts[:-1])
        steps = ((np.diff(self.sums / counts) ** 2).sum(axis=0) * weights).mean()
        error = noise * np.sqrt(3 / n_levels + 2 / n_repeats)
        of_neighbours = (steps - noise) / (2 * weights.mean())
        of_any_two = (between / (n_levels - 1) - noise) / counts.mean()
        is_clear = steps - noise > settings.least_roughness * error
        return bool(is_clear and of_neighbours > settings.least_rough_share * of_any_two)


def _are_whole(values: Array) -> Array:
    """Return, along the last axis, whether all but the blanks could be codes."""
    is_code = (values == np.floor(values)) & (abs(values) <= _LARGEST_CODE)
    return np.asarray((is_code | np.isnan(values)).all(axis=-1))


def _names_groups(places: Array, sample: Part, is_known: Array, settings: EntitySettings) -> bool:
    """Return whether nearly all the rows that repeat a level have one that no other group has."""
    if sample.groups is None:
        return False
    n_rows = np.bincount(places)
    pairs = np.unique(sample.groups[is_known] * len(n_rows) + places)
    is_shared = np.bincount(pairs % len(n_rows)) > 1
    repeats = n_rows - 1
    return bool(repeats[is_shared].sum() <= settings.most_shared_repeats * repeats.sum())


def _ranks(lines: Array) -> Array:
    """Return the ranks within each line. SciPy's would load 60 MB of libraries."""
    return pd.DataFrame(lines.T).rank().to_numpy().T.copy()
