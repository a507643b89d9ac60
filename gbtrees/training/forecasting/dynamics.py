"""How a level moves: as noise, a random walk, shocks that wear off, and slopes that fade.

The variance of each is read off the *variogram*, which is the mean squared change over each lag.
That pools every origin in the history, where a few forward splits could not tell them apart. A
Kalman filter then blends the latest level, the older ones and the slope as those variances imply.
Times are counted in steps of a regular grid.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from gbtrees.data.libraries import ndimage, optimize, special
from gbtrees.ops.arrays import Array
from gbtrees.ops.kalman import Filtered, filter_levels
from gbtrees.training.tuning import ForecastSettings

_N_LAGS = 24
_LEAST_VARIANCE = 1e-12  # of standardised values
_EVIDENCE_STEPS = 8


class Cells(NamedTuple):
    """The rows of some series, averaged by step. Each array is ``[series, step]``."""

    values: Array
    weights: Array  # 0 where there is no row
    least_noise: float = 0.0  # the variance that a cell of weight 1 is known to have at least


class Scatter(NamedTuple):
    """How rows differ from the means of their cells, which no level can explain.

    An input such as the hour hardly varies between cells. Without this, it could get any effect.
    """

    products: Array  # the weighted sums of products, of the values first and then of the inputs
    evidence: float  # in independent rows

    def without(self, effects: Array) -> "Scatter":
        """Return that of the other inputs, and of what these `effects` of the first ones leave."""
        identity = np.eye(len(self.products))
        left = identity[0] - effects @ identity[1 : 1 + len(effects)]
        change = np.vstack([left, identity[1 + len(effects) :]])
        return self._replace(products=change @ self.products @ change.T)

    @classmethod
    def none(cls, n_inputs: int) -> "Scatter":
        return cls(np.zeros((1 + n_inputs, 1 + n_inputs)), evidence=0.0)


@dataclass(frozen=True)
class Dynamics:
    """Its states are those of `gbtrees.model.level`: the level, the shocks and then the slopes."""

    shock_steps: Array  # the timescales
    slope_steps: Array
    noise: float  # the variance of a cell of weight 1
    variances: Array  # of one step of the walk, then of each shock, then of each slope
    newcomer: float  # the variance of a level that has not been observed
    volatilities: Array | float = 1.0  # [series, step]: factors on all variances but the slopes'

    @classmethod
    def of(cls, cells: Cells, importances: Array, settings: ForecastSettings) -> Self:
        """Return those that fit the variogram. Series count by their `importances`."""
        n_steps = cells.values.shape[1]
        shock_steps = np.multiply(settings.shock_spans, n_steps)
        slope_steps = np.multiply(settings.slope_spans, n_steps)
        lags, squares, noises, evidence = _variogram(cells, importances, settings)
        spread = np.average(cells.values**2, weights=(cells.weights > 0) + 1e-300)
        newcomer = max(settings.newcomer_factor * float(spread), _LEAST_VARIANCE)
        if not len(lags):
            n_parts = 1 + len(shock_steps) + len(slope_steps)
            return cls(shock_steps, slope_steps, newcomer, np.zeros(n_parts), newcomer)

        design = np.column_stack([noises, _mean_squared_changes(lags, shock_steps, slope_steps)])
        design[:, 2 : 2 + len(shock_steps)] *= shock_steps >= 1  # a shorter shock is noise
        sizes = design.max(axis=0).clip(1e-300)
        floor = max(1e-9 * squares.max(), _LEAST_VARIANCE)
        expected = squares.clip(floor)
        for _ in range(2):  # each lag's error counts relative to its size
            factors = np.sqrt(evidence / evidence.max()) / expected
            weighted = design / sizes * factors[:, None]
            scaled = optimize.nnls(weighted, squares * factors, maxiter=1000)[0]
            variances = scaled / sizes
            expected = ((design @ variances + squares) / 2).clip(floor)
        noise = max(variances[0], max(settings.least_noise * squares[0], floor) / noises[0])
        noise = max(noise, cells.least_noise)
        fitted = cls(shock_steps, slope_steps, noise, variances[1:], newcomer)
        fitted = fitted._keep_lasting_shocks(cells, importances, settings)
        return fitted._with_volatilities(cells, settings)

    @cached_property
    def timescales(self) -> Array:
        return np.r_[self.shock_steps, self.slope_steps]

    @cached_property
    def decay(self) -> Array:
        return np.r_[1, np.exp(-1 / self.timescales)]

    @cached_property
    def process(self) -> Array:
        return self._covariance(self.variances * np.r_[1, 1 - self.decay[1:] ** 2])

    def filter(self, observed: Array, weights: Array) -> Filtered:
        """Filter ``observed[series, step, column]`` from the start."""
        return filter_levels(
            observed=observed,
            precisions=weights / self.noise / self.volatilities,
            decay=self.decay,
            process=self.process,
            states=np.zeros(1),
            covariances=self._covariance(np.r_[self.newcomer, self.variances[1:]]),
            volatilities=self.volatilities,
            n_volatile=1 + len(self.shock_steps),
        )

    def unforeseen_variances(self, horizons: Array) -> Array:
        """Return the variance of the changes, over so many steps, that no state foretells."""
        shocks = 1 - np.exp(-2 * horizons[:, None] / self.shock_steps)
        x = horizons[:, None] / self.slope_steps
        slopes = self.slope_steps**2 * (2 * x - 3 + 4 * np.exp(-x) - np.exp(-2 * x))
        return np.asarray(np.column_stack([horizons, shocks, slopes]) @ self.variances)

    def passing_share(self, lag: float) -> float:
        """Return the share of the level's changes over a `lag` that is due to passing shocks."""
        squares = _mean_squared_changes(np.array([lag]), self.shock_steps, self.slope_steps)[0]
        squares *= self.variances
        is_passing = np.r_[False, self.shock_steps < lag / 2, self.slope_steps < 0]
        return float(squares[is_passing].sum() / (squares.sum() or 1))

    def _keep_lasting_shocks(
        self, cells: Cells, importances: Array, settings: ForecastSettings
    ) -> Self:
        """Take each shock for a step of the walk, as far as the rows do not show it to wear off.

        The variogram cannot tell that of a late jump, as no long lag starts after it. The more
        such shocks it has seen, the more its own word counts.
        """
        variances = self.variances.copy()
        likelihood = self._log_likelihood(cells, importances)
        for i in np.flatnonzero(variances[1 : 1 + len(self.shock_steps)]) + 1:
            moved = np.zeros_like(variances)
            moved[0] = self.variances[i] * (1 - self.decay[i] ** 2)
            moved[i] = -self.variances[i]
            lasting = replace(self, variances=self.variances + moved)
            gain = lasting._log_likelihood(cells, importances) - likelihood
            n_shocks = _count_shocks(cells, lag=max(round(self.shock_steps[i - 1]), 1))
            prior = settings.lasting_log_odds - settings.lasting_doubt * n_shocks
            variances += moved * special.expit(gain + prior)
        return replace(self, variances=variances)

    def _with_volatilities(self, cells: Cells, settings: ForecastSettings) -> Self:
        """Follow the size of each series' errors through time.

        A price that has stopped moving then shows for certain that its slope is gone, and the
        collapse of one series does not make the others look restless.
        """
        is_known = (cells.weights > 0).astype(np.float64)
        squares = self.filter(cells.values[..., None], cells.weights).innovations[..., 0] ** 2
        width = max(round(settings.volatility_span * is_known.shape[1]), 5)
        totals = ndimage.uniform_filter1d(squares, width, axis=1).clip(0) * width
        counts = ndimage.uniform_filter1d(is_known, width, axis=1) * width
        logs = np.log(((totals + 1e-12) / (counts + 1e-12)).clip(1e-4, 1e4))
        # Mild changes are left alone: following them overfits.
        logs *= counts / (counts + settings.volatility_prior)
        logs -= logs.clip(-settings.mild_volatility, settings.mild_volatility)
        volatilities = np.exp(2 * logs).clip(cells.least_noise / self.noise)
        return replace(self, volatilities=volatilities)

    def _log_likelihood(self, cells: Cells, importances: Array) -> float:
        """Return it for the best common factor on all the variances, up to a constant."""
        filtered = self.filter(cells.values[..., None], cells.weights)
        shares = (cells.weights > 0) * (importances / importances.mean())[:, None]
        square = np.vdot(shares, filtered.innovations**2) / shares.sum()
        with np.errstate(over="ignore"):  # a channel may have no changes at all
            logs = np.log((filtered.precisions / (square + 1e-300)).clip(1e-300, 1e300))
        return float(np.vdot(shares, logs) / 2)

    def _covariance(self, variances: Array) -> Array:
        """From independent parts to states: a shock is a level that will be given back."""
        n_shocks = len(self.shock_steps)
        loadings = np.diag(np.r_[1, -np.ones(n_shocks), self.slope_steps])
        loadings[0, 1 : 1 + n_shocks] = 1
        return np.asarray((loadings * variances) @ loadings.T)


def first_effects(cells: Cells, inputs: Array, scatter: Scatter) -> Array:
    """Return ``[series, input]``, by least squares, as if the level never moved.

    A random walk and its own lag explain a series equally well, but only the lag foretells it. So
    the inputs start with all the credit that they can take.
    """
    design = np.concatenate([inputs, np.ones((*inputs.shape[:2], 1))], axis=2)
    weighted = design.swapaxes(1, 2) * cells.weights[:, None]
    penalties = 1e-4 * cells.weights.sum(axis=1) + 1e-12
    gram = weighted @ design + penalties[:, None, None] * np.eye(design.shape[2])
    gram[:, :-1, :-1] += scatter.products[1:, 1:]
    moments = weighted @ cells.values[..., None]
    moments[:, :-1] += scatter.products[1:, :1]
    return np.linalg.solve(gram, moments)[:, :-1, 0]


def fit_effects(cells: Cells, inputs: Array, scatter: Scatter, dynamics: Dynamics) -> Array:
    """Return ``[series, input]``: the effects of ``inputs[series, step, input]`` beside a level.

    The filter turns the values and the inputs into independent errors, on which a ridge regression
    is then exact. Inputs come in pairs, such as a sine and its cosine. Each pair gets the penalty
    that the evidence favours, by MacKay's rule, so a season that chance made is dropped.
    """
    observed = np.concatenate([cells.values[..., None], inputs], axis=2)
    errors = dynamics.filter(observed, cells.weights).innovations
    products = errors.swapaxes(1, 2) @ errors
    products += scatter.products * scatter.evidence / (scatter.products[0, 0] + _LEAST_VARIANCE)
    penalties = np.full(inputs.shape[2], 4 / dynamics.newcomer)
    least_penalty = 1e-10 * products.max()  # two inputs may be the same
    for _ in range(_EVIDENCE_STEPS):
        penalties = penalties.clip(least_penalty + 1e-6, 1e16)
        inverses = np.linalg.inv(products[:, 1:, 1:] + np.diag(penalties))
        effects = (inverses @ products[:, 1:, :1])[..., 0]
        freedoms = (1 - penalties * inverses.diagonal(axis1=1, axis2=2)).clip(0)
        penalties = (_sum_by_pair(freedoms) + 1e-9) / (_sum_by_pair(effects**2) + 1e-18)
    return effects


def pool_effects(
    cells: Cells, inputs: Array, scatter: Scatter, effects: Array, first: int, share: float
) -> Array:
    """Move the `effects` from the `first` on, by a `share`, toward those of plain least squares.

    A column that is made of past targets takes each shock in after a while. Beside a level that
    follows such shocks its effect comes out wrong, once they have passed.
    """
    fixed = (inputs[..., :first] @ effects[:, :first, None])[..., 0]
    pooled = first_effects(
        cells=cells._replace(values=cells.values - fixed),
        inputs=inputs[..., first:],
        scatter=scatter.without(effects[0, :first]),
    )
    return np.hstack([effects[:, :first], effects[:, first:] * (1 - share) + pooled * share])


def _count_shocks(cells: Cells, lag: int) -> float:
    """Return about how many separate moves make up the changes over a `lag`."""
    weights = np.minimum(cells.weights[:, lag:], cells.weights[:, :-lag])
    squares = weights * (cells.values[:, lag:] - cells.values[:, :-lag]) ** 2
    squares /= squares.max(initial=1e-300)
    return float(squares.sum() ** 2 / np.vdot(squares, squares).clip(1e-300) / lag)


def _sum_by_pair(values: Array) -> Array:
    return np.asarray(values.sum(axis=0).reshape(-1, 2).sum(axis=1).repeat(2))


def _variogram(cells: Cells, importances: Array, settings: ForecastSettings) -> Array:
    """Return rows of lags, mean squared changes, their noise over a cell's, and their evidence."""
    values = cells.values
    weights = cells.weights
    n_steps = values.shape[1]
    is_known = weights > 0
    typical = weights[is_known].mean() if is_known.any() else 1.0
    noises = np.divide(typical, weights, out=np.full(weights.shape, np.inf), where=is_known)
    recency = np.exp2((np.arange(n_steps) / n_steps - 1) / settings.variogram_half_life)
    longest = max(n_steps * settings.longest_lag, 2)
    rows = []
    for lag in np.unique(np.rint(np.geomspace(1, longest, _N_LAGS)).astype(int)).tolist():
        pair_noises = noises[:, lag:] + noises[:, :-lag]
        shares = importances[:, None] * recency[lag:] / pair_noises.clip(2)
        if (total := shares.sum()) > 0:
            square = np.vdot(shares, (values[:, lag:] - values[:, :-lag]) ** 2) / total
            noise = np.vdot(shares, np.where(shares > 0, pair_noises, 0)) / total / typical
            rows.append((lag, square, noise, total / lag))  # pairs that overlap tell the same
    return np.array(rows, np.float64).reshape(-1, 4).T


def _mean_squared_changes(lags: Array, shock_steps: Array, slope_steps: Array) -> Array:
    """Return ``[lag, part]``, for a variance of 1 in each part."""
    shocks = 2 * (1 - np.exp(-lags[:, None] / shock_steps))
    x = lags[:, None] / slope_steps
    return np.column_stack([lags, shocks, 2 * slope_steps**2 * (x + np.expm1(-x))])
