"""Two ways to weigh bags by their held-out logits.

Bags that stay in the model are picked greedily, which leaves most with no weight, and so with no
cost in prediction. Bags that only a student learns from cost nothing, and are weighed more evenly.
"""

from collections.abc import Callable, Sequence

import numpy as np

from gbtrees.data.libraries import optimize
from gbtrees.ops.arrays import Array
from gbtrees.training.tuning import BlendSettings

_NEWTON_STEPS = 4
_WEIGHT_STEPS = 64
_FIXED = 1e4  # times the evidence: a prior on the total weight that cannot be moved


def pick_greedily(
    logits: Sequence[Array], loss_of: Callable[[Array], float], settings: BlendSettings
) -> Array:
    """Return weights, by adding in turn the candidate that lowers the loss of the mean most.

    That is the ensemble selection of Caruana and others.
    """
    counts = np.zeros(len(logits))
    counts[0] = settings.first_picks
    total = logits[0] * settings.first_picks
    for n_picks in range(settings.first_picks + 1, settings.n_picks + 1):
        losses = [loss_of((total + candidate) / n_picks) for candidate in logits]
        best = int(np.argmin(np.nan_to_num(losses, nan=np.inf)))
        counts[best] += 1
        total = total + logits[best]
    return counts / settings.n_picks


def fit_weights(
    steps: Array,
    differentiate: Callable[[Array], tuple[Array, Array]],
    may_temper: bool,
    settings: BlendSettings,
) -> Array:
    """Return weights for ``steps[bag, row, logit]``, by Newton's method, shrunk toward equal ones.

    None is negative. They add up to 1, unless the blend `may_temper` its confidence.
    """
    n_bags = len(steps)
    even = np.full(n_bags, 1 / n_bags)
    by_bag = steps.reshape(n_bags, -1).astype(np.float64)
    total_prior = settings.total_prior if may_temper else _FIXED
    prior = np.vstack([np.sqrt(settings.prior) * np.eye(n_bags), [np.sqrt(total_prior)] * n_bags])
    weights = even
    for _ in range(_NEWTON_STEPS):
        total = np.einsum("b,bi->i", weights, by_bag)
        gradients, hessians = (x.ravel() for x in differentiate(total.reshape(steps.shape[1:])))
        # In units of the noise, the loss is minus a log likelihood, as the prior is.
        noise = np.square(gradients, dtype=float).sum() / (hessians.sum(dtype=float) or 1) or 1
        curvature = np.einsum("ai,bi->ab", by_bag * hessians, by_bag) / noise
        slopes = np.einsum("bi,i->b", by_bag, gradients) / noise
        if not (np.isfinite(curvature).all() and np.isfinite(slopes).all()):
            return np.eye(n_bags)[0]
        if not may_temper:
            prior[-1] = np.sqrt(_FIXED * (1 + curvature.max()))
        slopes += prior.T @ (prior @ (weights - even))
        curvature += prior.T @ prior
        root = np.linalg.cholesky(curvature).T
        weights = optimize.nnls(root, root @ weights - np.linalg.solve(root.T, slopes))[0]
    # Rounding hides the last bits that differ between machines.
    rounded = np.rint(weights * _WEIGHT_STEPS)
    total = max(np.rint(weights.sum() * _WEIGHT_STEPS), 1) / _WEIGHT_STEPS
    return np.asarray(rounded * total / rounded.sum() if rounded.any() else np.eye(n_bags)[0])
