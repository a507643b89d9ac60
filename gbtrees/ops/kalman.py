"""A Kalman filter for the levels of many series, on one regular grid of times.

A state is a level, followed by some *pending changes*. In each step, a share ``1 - decay[i]`` of
pending change ``i`` moves into the level, and random shocks with the covariance `process` are
added. What is observed is the level plus noise. A step's *volatility* is a factor on the shocks of
the first few states.
"""

import math
from typing import NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array, Array1, Array2, Array3
from gbtrees.ops.runtime.kernels import inlined, kernel


class Filtered(NamedTuple):
    """What the filter writes. It takes several *columns* of observations through at once."""

    states: Array3[np.float64]  # [series, state, column]: given at the first step, left at the last
    covariances: Array3[np.float64]  # [series, state, state]: likewise
    innovations: Array3[np.float64]  # [series, step, column]: one-step errors over their deviation
    precisions: Array2[np.float64]  # [series, step]: of those errors; 0 with no observation
    smoothed: Array2[np.float64]  # [series, step]: the first column's level, given all the steps


def filter_levels(
    observed: Array,
    precisions: Array,
    decay: Array,
    process: Array,
    states: Array,
    covariances: Array,
    volatilities: Array | float = 1.0,
    n_volatile: int = 0,
) -> Filtered:
    """Filter ``observed[series, step, column]``. A step with a precision of 0 has no observation.

    `states` and `covariances` are broadcast to the shapes of `Filtered`.
    """
    n_series, n_steps, n_columns = observed.shape
    n_states = len(decay)
    result = Filtered(
        states=np.zeros((n_series, n_states, n_columns)),
        covariances=np.zeros((n_series, n_states, n_states)),
        innovations=np.zeros((n_series, n_steps, n_columns)),
        precisions=np.zeros((n_series, n_steps)),
        smoothed=np.zeros((n_series, n_steps)),
    )
    result.states[:] = states
    result.covariances[:] = covariances
    observed, precisions, decay, process = (
        np.ascontiguousarray(array, np.float64) for array in (observed, precisions, decay, process)
    )
    memory = np.zeros((n_steps + 1, n_states + 1))
    volatilities = np.ones(precisions.shape) * volatilities
    _filter(observed, precisions, volatilities, n_volatile, decay, process, result, memory)
    return result


@inlined
def _advance(state: Array, covariance: Array, decay: Array) -> None:
    n_states = len(decay)
    for i in range(1, n_states):
        for column in range(state.shape[1]):
            state[0, column] += (1 - decay[i]) * state[i, column]
            state[i, column] *= decay[i]
        for j in range(n_states):
            covariance[0, j] += (1 - decay[i]) * covariance[i, j]
            covariance[i, j] *= decay[i]
    for i in range(n_states):
        for j in range(1, n_states):
            covariance[i, 0] += (1 - decay[j]) * covariance[i, j]
            covariance[i, j] *= decay[j]


@inlined
def _observe(
    state: Array, covariance: Array, observed: Array, remembered: Array, innovations: Array
) -> None:
    """`remembered` has each state's covariance with the level, then the innovation's precision."""
    n_states = len(state)
    precision = remembered[n_states]
    for column in range(len(observed)):
        innovations[column] = observed[column] - state[0, column]
    for i in range(n_states):
        gain = remembered[i] * precision
        for column in range(len(observed)):
            state[i, column] += gain * innovations[column]
        for j in range(n_states):
            covariance[i, j] -= gain * remembered[j]
    root = math.sqrt(precision)
    for column in range(len(observed)):
        innovations[column] *= root


@inlined
def _smooth(smoothed: Array, innovations: Array, decay: Array, memory: Array) -> None:
    """Correct each step's predicted level by all later innovations, as Durbin and Koopman do."""
    n_states = len(decay)
    pull = memory[len(smoothed)]
    for i in range(n_states):
        pull[i] = 0
    for step in range(len(smoothed) - 1, -1, -1):
        for i in range(1, n_states):
            pull[i] = decay[i] * pull[i] + (1 - decay[i]) * pull[0]
        precision = memory[step, n_states]
        change = innovations[step, 0] * math.sqrt(precision)
        for i in range(n_states):
            change -= memory[step, i] * precision * pull[i]
        pull[0] += change
        for i in range(n_states):
            smoothed[step] += memory[step, i] * pull[i]


@kernel
def _filter(
    observed: Array3[np.float64],
    precisions: Array2[np.float64],
    volatilities: Array2[np.float64],
    n_volatile: int,
    decay: Array1[np.float64],
    process: Array2[np.float64],
    result: Filtered,
    memory: Array2[np.float64],
) -> None:
    n_states = len(decay)
    for series in range(len(observed)):
        state = result.states[series]
        covariance = result.covariances[series]
        innovations = result.innovations[series]
        for step in range(observed.shape[1]):
            if step:
                _advance(state, covariance, decay)
                for i in range(n_states):
                    factor = volatilities[series, step] if i < n_volatile else 1.0
                    for j in range(n_states):
                        covariance[i, j] += factor * process[i, j]
            result.smoothed[series, step] = state[0, 0]
            for i in range(n_states):
                memory[step, i] = covariance[i, 0]
            precision = precisions[series, step]
            memory[step, n_states] = precision / (1 + precision * max(covariance[0, 0], 0.0))
            result.precisions[series, step] = memory[step, n_states]
            if precision > 0:
                _observe(state, covariance, observed[series, step], memory[step], innovations[step])
        _smooth(result.smoothed[series], innovations, decay, memory)
