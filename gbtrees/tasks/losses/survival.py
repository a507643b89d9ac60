"""Losses for right-censored times. `y` is ``[n_rows, (TIME, EVENT)]``, and 0 is censored."""

import math
from functools import partial

import numpy as np

from gbtrees.data.libraries import optimize, special
from gbtrees.ops.arrays import Array, Array1, Array2
from gbtrees.ops.runtime.kernels import Scalar, kernel
from gbtrees.ops.sums import mean, mean_and_deviation
from gbtrees.tasks.losses.base import ABOVE_ZERO, NON_NEGATIVE, BoundLoss, Floats, Link, Loss
from gbtrees.tasks.outputs import Exp, Identity

TIME, EVENT = range(2)

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


@kernel
def _cox(
    order: Array1[np.int64],
    tie_ends: Array1[np.int64],
    events: Array1[np.float64],
    weights: Array1[np.float64],
    risks: Array1[np.float64],
    totals: Array1[np.float64],
    logits: Floats,
    gradients: Floats,
    hessians: Floats,
    losses: Floats,
) -> None:
    """`order` lists the rows by time; `events`, `weights` and `risks` follow it."""
    top = logits[0]
    for row in range(len(logits)):
        top = max(top, logits[row])
    at_risk = 0.0
    for i in range(len(order) - 1, -1, -1):
        risks[i] = math.exp(max(np.float64(logits[order[i]] - top), -300.0))
        at_risk += weights[i] * risks[i]
        totals[i] = at_risk
    start, hazard, square = np.int64(0), 0.0, 0.0
    for stop in tie_ends:
        died, log_total = 0.0, 0.0
        for i in range(start, stop):
            died += weights[i] * events[i]
        if died:
            share = 1 / totals[start]
            hazard, square = hazard + died * share, square + died * share * share
            log_total = math.log(totals[start]) + top
        for i in range(start, stop):
            row, expected = order[i], risks[i] * hazard
            gradients[row] = expected - events[i]
            hessians[row] = max(expected - weights[i] * risks[i] * risks[i] * square, 0.0)
            losses[row] = events[i] * (log_total - logits[row])
        start = stop


@kernel
def _log_normal(
    logits: Floats, targets: Array2[np.float32], gradients: Floats, hessians: Floats, losses: Floats
) -> None:
    for row in range(len(logits)):
        z: Scalar = np.float64(targets[row, TIME] - logits[row])
        if targets[row, EVENT]:
            hazard, hessian, loss = z, 1.0, 0.5 * z * z + _LOG_ROOT_TWO_PI
        elif z > 30:  # the chance to survive underflows
            hazard, hessian, loss = z + 1 / z, 1.0, 0.5 * z * z + math.log(z) + _LOG_ROOT_TWO_PI
        else:
            survival = 0.5 * math.erfc(z / math.sqrt(2))
            hazard = math.exp(-0.5 * z * z - _LOG_ROOT_TWO_PI) / survival
            hessian, loss = hazard * (hazard - z), -math.log(survival)
        gradients[row], hessians[row], losses[row] = -hazard, hessian, loss


class LogHazardRatio(Identity):
    """A row's risk beside a baseline. Higher is sooner."""

    raw_name = predicted_name = "log hazard ratio"
    estimates_y = False


class MedianTime(Exp):
    """It cannot be compared with a time that was censored."""

    raw_name = "log median time"
    predicted_name = "median time"
    estimates_y = False


class Cox(Loss):
    """The negative log partial likelihood, with Breslow's rule for ties."""

    name = "cox"
    problem = "survival"
    domain = NON_NEGATIVE._replace(description="a time of at least 0")
    output = LogHazardRatio()
    metric_name = "cox loss"
    is_pointwise = False
    time_model = "proportional hazards"

    def check(self, y: Array, name: str) -> None:
        super().check(y[:, TIME], name)

    def fit_link(self, y: Array, weights: Array | None, offsets: Array | None = None) -> Link:
        _require_an_event(y, self.name)
        return Link(np.zeros(1, np.float32))

    def bind(
        self, targets: Array, weights: Array | None, groups: Array | None, n_threads: int
    ) -> BoundLoss:
        order = np.argsort(targets[:, TIME], kind="stable")
        tie_ends = np.flatnonzero(np.diff(targets[order, TIME], append=np.inf)) + 1
        weights = np.ones(len(order)) if weights is None else weights[order].astype(np.float64)
        risks, totals = np.empty((2, len(order)))
        return partial(_cox, order, tie_ends, targets[order, EVENT], weights, risks, totals)

    def level_targets(self, targets: Array) -> Array:
        """Events less those expected by then of an average row."""
        times, hazards = cumulative_hazard(targets, np.zeros(len(targets)), None)
        expected = np.append(0, hazards)[times.searchsorted(targets[:, TIME], "right")]
        return (targets[:, EVENT] - expected).astype(np.float32)[None]


class AcceleratedFailureTime(Loss):
    """The log of the time is normal about the raw prediction, with the width of the best constant.

    Reported as the negative log likelihood of the log time, in units of that width.
    """

    name = "aft"
    problem = "survival"
    domain = ABOVE_ZERO._replace(description="a time above 0")
    output = MedianTime()
    metric_name = "aft loss"
    max_step = 4.0
    time_model = "log-normal"
    derivatives = staticmethod(_log_normal)

    def check(self, y: Array, name: str) -> None:
        super().check(y[:, TIME], name)

    def fit_link(self, y: Array, weights: Array | None, offsets: Array | None = None) -> Link:
        _require_an_event(y, self.name)
        typical = 0.0 if offsets is None else mean(offsets[:, 0], weights)
        # The shift stays near the log times, which `level_targets` takes with no offsets.
        logs = np.log(y[:, TIME]) - (0 if offsets is None else offsets[:, 0] - typical)
        shift, scale = fit_censored_normal(logs, y[:, EVENT], weights)
        return Link(np.array([0 - typical / scale], np.float32), shift, scale)

    def targets(self, y: Array, link: Link) -> Array:
        standardised = (np.log(y[:, TIME]) - link.shift) / link.scale
        return np.stack([standardised, y[:, EVENT]], axis=1, dtype=np.float32)

    def level_targets(self, targets: Array) -> Array:
        """Return the expected log time, given what was seen of it."""
        gradients, hessians, losses = np.empty((3, len(targets)), np.float32)
        _log_normal(np.zeros(len(targets), np.float32), targets, gradients, hessians, losses)
        return -gradients[None]


def _require_an_event(y: Array, loss: str) -> None:
    if not y[:, EVENT].any():
        raise ValueError(f"loss={loss!r} needs at least one event, but every row is censored.")


def fit_censored_normal(values: Array, events: Array, weights: Array | None) -> tuple[float, float]:
    """Return the likeliest mean and standard deviation, where a censored value is a lower bound."""
    center, deviation = mean_and_deviation(values, weights)
    if not deviation:
        return center, 1.0
    standardised = (values - center) / deviation
    is_seen = events > 0

    def loss(point: Array) -> tuple[float, Array]:
        z = (standardised - point[0]) / math.exp(point[1])
        losses = 0.5 * z * z + point[1]
        slopes = z.copy()
        losses[~is_seen] = tails = -special.log_ndtr(-z[~is_seen])
        slopes[~is_seen] = np.exp(tails - 0.5 * z[~is_seen] ** 2 - _LOG_ROOT_TWO_PI)
        gradient = -mean(slopes, weights) / math.exp(point[1]), mean(is_seen - slopes * z, weights)
        return mean(losses, weights), np.array(gradient)

    best = optimize.minimize(loss, [0.0, 0.0], jac=True, bounds=[(-50, 50), (-3, 3)]).x
    shift, log_scale = np.rint(best * 1024) / 1024  # hides the last bits, in which builds differ
    return center + deviation * float(shift), deviation * math.exp(log_scale)


def cumulative_hazard(y: Array, raw: Array, weights: Array | None) -> tuple[Array, Array]:
    """Breslow's estimate for a raw prediction of 0: the times of events, and the hazard by each."""
    times, places = np.unique(y[:, TIME], return_inverse=True)
    weights = np.ones(len(y)) if weights is None else weights
    died = np.bincount(places, weights * y[:, EVENT])
    at_risk = np.cumsum(np.bincount(places, weights * np.exp(raw.clip(-300, 300)))[::-1])[::-1]
    return times[died > 0], np.cumsum(died / at_risk)[died > 0]


@kernel
def _count_pairs(
    times: Array1[np.float64],
    events: Array1[np.float64],
    ranks: Array1[np.int64],
    weights: Array1[np.float64],
    tree: Array1[np.float64],
) -> tuple[float, float]:
    """Rows come latest first, the censored before the events of their time. `tree` is Fenwick's."""
    agreeing, comparable, later, n_added = 0.0, 0.0, 0.0, 0
    for i in range(len(times)):
        while events[i] and n_added < i and (times[n_added] > times[i] or not events[n_added]):
            node, later = ranks[n_added] + 1, later + weights[n_added]
            while node < len(tree):
                tree[node] += weights[n_added]
                node += node & -node
            n_added += 1
        comparable += events[i] * weights[i] * later
        for node in (ranks[i], ranks[i] + 1):  # the lower risks count twice, and the equal once
            while events[i] and node > 0:
                agreeing += 0.5 * weights[i] * tree[node]
                node -= node & -node
    return agreeing, comparable


def concordance(y: Array, risks: Array, weights: Array | None = None) -> float:
    """Harrell's index: of the pairs whose order is known, the share that `risks` gets right."""
    order = np.lexsort((y[:, EVENT], -y[:, TIME]))
    ranks = np.unique(risks, return_inverse=True)[1][order]
    weights = np.ones(len(y)) if weights is None else weights[order].astype(np.float64)
    tree = np.zeros(len(y) + 1)
    agreeing, comparable = _count_pairs(y[order, TIME], y[order, EVENT], ranks, weights, tree)
    if not comparable:
        raise ValueError("Concordance needs an event before some other row's time, but has none.")
    return agreeing / comparable
