"""The features whose effects are fitted beside a level, so that it takes no credit for them."""

from collections.abc import Collection
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from gbtrees.data.libraries import stats
from gbtrees.data.table import Table
from gbtrees.model.level import Effects
from gbtrees.model.model import Model
from gbtrees.model.series import Series
from gbtrees.ops.arrays import Array
from gbtrees.training.tuning import ForecastSettings

_RECENT_SHARE = 0.25  # of a series' rows
_N_INNER_KNOTS = 9
_OUTER_KNOTS = np.array([1 / 8, 1 / 4, 1 / 2, 1])  # beyond each end, in the range of the inner ones
_N_KNOTS = _N_INNER_KNOTS + 2 * len(_OUTER_KNOTS)


class _Basis(NamedTuple):
    """From a feature to two standardised inputs: its value, and its distance from the median."""

    is_logged: bool
    median: float
    width: float
    means: Array
    deviations: Array

    @classmethod
    def of(cls, finite: Array, is_logged: bool) -> Self:
        values = np.log(finite) if is_logged else finite / 2  # so that no difference overflows
        basis = cls(is_logged, float(np.median(values)), float(np.ptp(values)) or 1.0, *np.eye(2))
        inputs = basis._replace(means=np.zeros(2), deviations=np.ones(2)).inputs(finite)
        deviations = np.where(np.ptp(inputs, axis=1), inputs.std(axis=1), np.inf)
        return basis._replace(means=inputs.mean(axis=1), deviations=deviations)

    def inputs(self, values: Array) -> Array:
        """Return ``[input, row]``. A blank counts as the median."""
        values = np.log(values) if self.is_logged else values / 2
        centred = np.nan_to_num((values - self.median) / self.width)
        return (np.array([centred, abs(centred)]) - self.means[:, None]) / self.deviations[:, None]


class _Curve(NamedTuple):
    """A numeric column whose effect the forecast keeps."""

    place: int  # of its first input
    column: int
    knots: Array
    inputs: Array  # [input, knot]
    usual: Array  # [series + 1]: what a later row's blank counts as
    values: Array  # of the training rows, with their blanks filled


class Covariates(NamedTuple):
    """Two inputs for each feature. The effects of those without a curve are left to the trees."""

    inputs: Array  # [input, row]
    curves: list[_Curve]
    n_series: int

    @classmethod
    def of(
        cls,
        model: Model,
        table: Table,
        times: Array,
        series: Series,
        unwanted: Collection[int],
        settings: ForecastSettings,
        are_factors: bool,
    ) -> Self:
        """Take the features that gained most, among those with an order.

        If their effects `are_factors`, a positive one counts by its logarithm, as a lag should.
        """
        features = model.features
        gains = model.feature_gains()[: features.n_direct]
        directions = model.record.constraints.directions
        inputs: list[Array] = []
        curves = []
        places = series.places(table)
        for feature in np.argsort(-gains, kind="stable")[: np.count_nonzero(gains)].tolist():
            block, place = features.locate(feature)
            columns = features.sources[feature]
            if block.is_set or block.reads_targets or not set(columns).isdisjoint(unwanted):
                continue
            values = block.values_of(table, place)
            if not len(finite := values[np.isfinite(values)]):
                continue
            low, high = np.quantile(finite, [0.001, 0.999], method="nearest")
            basis = _Basis.of(finite.clip(low, high), is_logged=are_factors and low > 0)
            # The knots are bucket edges, so that they reveal no more than those do.
            edges = features.edges_of(feature)
            edges = edges[(low < edges) & (edges < high) & (abs(edges) < 1e300)]
            is_free = not (directions and directions[columns[0]])
            is_column = features.of_values.get(columns[0]) == feature
            if is_column and is_free and len(edges) >= _N_INNER_KNOTS:
                knots = _knots_of(edges, basis.is_logged)
                usual = _usual_values(values.clip(low, high), times, places, len(series), edges)
                values = _fill_from_neighbours(values, times, places, usual)
                at_knots = basis.inputs(knots)
                curves.append(_Curve(len(inputs), columns[0], knots, at_knots, usual, values))
            elif _correlation(values, times) > settings.clock_correlation:
                continue  # such as a serial number: it would take the trend, and trees drop it
            inputs += list(basis.inputs(values.clip(low, high)))
            if len(inputs) >= 2 * settings.most_covariates:
                break
        return cls(np.array(inputs).reshape(len(inputs), table.n_rows), curves, len(series))

    @property
    def curve_values(self) -> Array:
        """``[curve, row]``."""
        values = np.array([curve.values for curve in self.curves])
        return values.reshape(len(self.curves), self.inputs.shape[1])

    def to_effects(self, slopes: Array) -> Effects:
        """Return the curves, given the fitted ``slopes[input, channel]``."""
        curves = self.curves
        heights = [curve.inputs.T @ slopes[curve.place : curve.place + 2] for curve in curves]
        return Effects(
            columns=np.array([curve.column for curve in curves], np.int64),
            knots=np.array([curve.knots for curve in curves]).reshape(len(curves), _N_KNOTS),
            heights=np.array(heights).reshape(len(curves), _N_KNOTS, slopes.shape[1]),
            usual=np.array([curve.usual for curve in curves]).reshape(-1, self.n_series + 1),
        )


def _usual_values(values: Array, times: Array, places: Array, n_series: int, edges: Array) -> Array:
    """Return the bucket edge nearest to each series' recent median, and last that to all rows'.

    The series of a panel may differ a hundredfold, so one value could not stand for all blanks.
    """
    known = pd.DataFrame({"value": values, "time": times, "series": places}).dropna()
    recency = known.groupby("series")["time"].rank(method="max", pct=True)
    recent = known[recency > 1 - _RECENT_SHARE]
    medians = recent.groupby("series")["value"].median().reindex(range(n_series + 1))
    medians = medians.fillna(recent["value"].median()).to_numpy()
    return np.asarray(edges[(edges[1:] / 2 + edges[:-1] / 2).searchsorted(medians)])


def _fill_from_neighbours(values: Array, times: Array, places: Array, usual: Array) -> Array:
    """Give a blank its series' last value, or else its next. A jump would pass for an effect."""
    if not np.isnan(values).any():
        return values
    in_order = pd.Series(values).iloc[np.argsort(times, kind="stable")]
    series = places[in_order.index]
    filled = in_order.groupby(series).ffill().groupby(series).bfill().sort_index().to_numpy()
    return np.where(np.isnan(filled), usual[places], filled)


def _correlation(values: Array, times: Array) -> float:
    """Return the size of the correlation of their ranks."""
    is_known = np.isfinite(values)
    x, y = (stats.rankdata(z[is_known]) - (is_known.sum() + 1) / 2 for z in (values, times))
    return float(abs(x @ y) / np.sqrt((x @ x) * (y @ y)).clip(1))


def _knots_of(edges: Array, is_positive: bool) -> Array:
    inner = edges[np.rint(np.linspace(0, len(edges) - 1, _N_INNER_KNOTS)).astype(int)]
    reach = inner[-1] - inner[0]
    below = inner[0] - reach * _OUTER_KNOTS
    if is_positive:
        below = np.maximum(below, inner[0] / (1 + 4 * _OUTER_KNOTS))
    return np.r_[below[::-1], inner, inner[-1] + reach * _OUTER_KNOTS]
