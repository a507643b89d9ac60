"""The level of a forecast follows a stream, by going on with the filter that fitted it."""

from dataclasses import replace

import numpy as np

from gbtrees.model.level import Level
from gbtrees.model.series import Series
from gbtrees.ops.arrays import Array
from gbtrees.ops.kalman import filter_levels
from gbtrees.training.dataset import Part
from gbtrees.training.forecasting.levels import bound_changes, round_states, to_cells
from gbtrees.training.forecasting.panels import labels_of
from gbtrees.training.forecasting.responses import Response
from gbtrees.training.tuning import ForecastSettings

_COMMON, _OWN = range(2)
_MOST_STEPS = 1_000  # of one batch; rows further ahead than that count as at the last of them


def follow_level(
    level: Level, response: Response, shapes: Array, settings: ForecastSettings
) -> tuple[Level, Array]:
    """Return the level after the `response`'s rows, and each row's own in hindsight."""
    table = response.rows.table
    level, is_new = _with_new_series(level, response.rows, settings)
    places = level.series.places(table)
    n_series = len(level.own)
    most_steps = min(_MOST_STEPS, max(settings.most_cells // n_series, 32))
    ahead = np.rint((table.column(level.time_column) - level.last) / level.step)
    steps = ahead.clip(0, most_steps).astype(np.int64)
    n_steps = int(steps.max()) + 1
    cells = places * n_steps + steps
    decay = np.r_[1, np.exp(-level.step / level.timescales)]
    filters = level.filters
    states = [level.common[None].copy(), level.own.copy()]
    covariances = filters.covariance.copy()

    def filter_stage(stage: int, k: int, keys: Array, values: Array, weights: Array) -> Array:
        """Start from the stored state, keep the last one, and return each row's smoothed level."""
        before = level.own[:, k] if stage == _OWN else level.common[None, k]
        observed = to_cells(keys, (len(before), n_steps), values, weights)
        priors = np.tile(filters.covariance[stage, k], (len(before), 1, 1))
        if stage == _OWN:
            priors[is_new, 0, 0] += filters.newcomer[stage, k]
        filtered = filter_levels(
            observed=observed.values[..., None],
            precisions=observed.weights / filters.noise[stage, k],
            decay=decay,
            process=filters.process[stage, k],
            states=before[..., None],
            covariances=priors,
        )
        states[stage][:, k] = filtered.states[..., 0]
        activity = observed.weights.sum(axis=1) + 1e-300
        covariances[stage, k] = np.average(filtered.covariances, axis=0, weights=activity)
        return np.asarray(filtered.smoothed.ravel()[keys])

    effects = level.effects.at(table, places)
    n_passes = settings.passes + (2 if is_new.any() else 0)  # a new series starts from far off
    horizons = steps * level.step
    own_levels = _paths(level.own[places], horizons, level)
    levels = own_levels + _paths(level.common[None], horizons, level)
    for _ in range(1 if response.is_linear or response.saturates else n_passes):
        changes, weights = response.observe(levels + effects, shapes)
        for k in range(levels.shape[1]):
            change = bound_changes(changes[:, k], weights[:, k], cells, response)
            values = levels[:, k] + change
            # A new series has no level of its own yet, so it cannot tell of the common one.
            known_weights = weights[:, k] * ~is_new[places]
            levels[:, k] = filter_stage(_COMMON, k, steps, values - own_levels[:, k], known_weights)
            if n_series > 1:
                levels[:, k] += filter_stage(_OWN, k, cells, values - levels[:, k], weights[:, k])
        levels = round_states(levels[..., None], response)[..., 0]
    updated = replace(
        level,
        last=level.last + float(horizons.max()),
        common=round_states(states[_COMMON][0], response),
        own=round_states(states[_OWN], response),
        filters=filters._replace(covariance=covariances),
    )
    return updated, levels + effects


def _paths(states: Array, horizons: Array, level: Level) -> Array:
    """Return where ``states[row, channel, state]`` lead, as the filter expects it."""
    shares = 1 - np.exp(-horizons[:, None] / level.timescales)
    return np.asarray(states[..., 0] + (states[..., 1:] * shares[:, None]).sum(axis=2))


def _with_new_series(level: Level, rows: Part, settings: ForecastSettings) -> tuple[Level, Array]:
    """Return the level with the series that these rows bring, and the mask of those."""
    series = level.series
    others = np.flatnonzero(series.places(rows.table) == len(series))
    counts: dict[tuple, int] = {}
    if series.columns and len(others):
        by_column = [labels_of(rows.table, j, others) for j in series.columns]
        for labels in zip(*by_column, strict=True):
            counts[labels] = counts.get(labels, 0) + 1
    # As with a category's level, nothing is stored of a single row.
    added = [labels for labels, count in counts.items() if count > 1 and None not in labels]
    added = added[: max(settings.most_series - len(series), 0)]
    is_new = np.repeat([False, True, False], [len(series), len(added), 1])
    if not added:
        return level, is_new
    like = np.arange(len(is_new)).clip(max=len(series))
    longer = Series(series.columns, (*series.levels, *added))
    effects = level.effects.of_series(like)
    return replace(level, series=longer, own=level.own[like], effects=effects), is_new
