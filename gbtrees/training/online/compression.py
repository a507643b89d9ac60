"""Making a fitted model smaller.

A leaf's parameter here is its value less the mean of it and its sibling. Tree by tree, each takes a
proximal Adagrad step toward the original logits, with an L1 penalty. Two siblings that reach
zero fold into their parent, which is then a leaf with a parameter of its own. The other leaves make
up for what is lost. The penalty rises over a few sweeps, until few enough nodes are left.

Aiming at the original logits rather than at the targets keeps the training rows from being
overfitted. The targets give each row's Hessian, which is how much its logits matter.
"""

from dataclasses import replace

import numpy as np

from gbtrees.model.editing import keep_nodes
from gbtrees.model.model import Model
from gbtrees.model.monotone import restore_order
from gbtrees.ops.trees.compression import Sweep, take_sweep
from gbtrees.ops.trees.ensemble import LEFT, parents_of, roots_of
from gbtrees.tasks.losses.base import Loss
from gbtrees.training.dataset import Part, sample_of
from gbtrees.training.online.leaf_updates import in_model_units

_MOST_ROWS = 50_000
_MOST_LEAVES = 1 << 28  # rows times trees, held at once
_N_STAGES = 4
_MOST_SWEEPS = 30


def compress(model: Model, data: Part, loss: Loss, share: float, n_threads: int) -> Model:
    """Return `model` with at most `share` of its nodes, or with one."""
    if (forecast := model.forecast) is not None:
        shape = Model.from_ensemble(forecast.shape, model.task, model.record)
        shape = compress(shape, data, loss, share, n_threads)
        stream = forecast.stream and forecast.stream._replace(
            learning=replace(forecast.stream.learning, candidates=None)
        )
        model = replace(model, forecast=replace(forecast, shape=shape.to_ensemble(), stream=stream))
    loss = loss.linked(model.link)
    size = min(_MOST_ROWS, _MOST_LEAVES // max(len(model.rounds), 16 * len(model.link.base)))
    data = in_model_units(data, model, loss)
    sweep = _start(model, data.take(sample_of(len(data), size, model.record.seed)), loss, n_threads)
    n_nodes = len(sweep.nodes)
    l1 = 0.0
    for stage in range(1, _MOST_SWEEPS):
        take_sweep(sweep, l1)
        n_left = sweep.is_kept.sum() - (sweep.nodes[sweep.starts[:-1], LEFT] < 0).sum()
        levels = np.sort(sweep.levels[sweep.is_kept & (sweep.nodes[:, LEFT] >= 0)])
        if n_left <= share * n_nodes:
            break
        excess = (n_left - n_nodes * share ** min(stage / _N_STAGES, 1)) / 2
        l1 = levels[int(np.clip(excess + len(levels) / 500, 0, len(levels) - 1))] * 1.001 + 1e-30
        l1 *= 2 ** max(stage - 2 * _N_STAGES, 0)
    take_sweep(sweep, 0.0)  # lets the survivors grow back
    weights = np.repeat(model.trees.weights, np.diff(sweep.starts))[:, None]
    values = np.where(sweep.nodes[:, LEFT, None] < 0, sweep.values / weights, 0).astype(np.float32)
    trees = model.trees._replace(nodes=sweep.nodes, values=values)
    model = keep_nodes(replace(model, trees=trees), sweep.is_kept)
    directions = model.record.constraints.feature_directions(model.features)
    restore_order(model.trees, model.accumulators, directions)
    return model.with_learning(candidates=None)  # what it serves now is the frozen model


def _start(model: Model, data: Part, loss: Loss, n_threads: int) -> Sweep:
    trees = model.trees
    sizes = np.diff(trees.starts)
    logits = data.logits(model, n_threads)
    hessians = data.derivatives(loss, logits)[1].astype(np.float64) + 1e-30
    hessians += hessians.mean()  # a row that is certain now may not stay so
    hessians /= hessians.mean() * len(data)
    roots = roots_of(trees)
    parents = (parents_of(trees) - roots).clip(0).astype(np.int32)
    covers = model.covers.clip(1)
    values = trees.values.astype(np.float64) * np.repeat(trees.weights, sizes)[:, None]
    return Sweep(
        starts=trees.starts,
        nodes=trees.nodes.copy(),
        parents=parents,
        is_kept=np.ones(len(parents), bool),
        values=values,
        priors=covers / covers[roots],
        levels=np.zeros(len(parents)),
        leaves=model.predictor.leaves(data.table, n_threads),
        hessians=hessians.astype(np.float32),
        errors=np.zeros((len(data), logits.shape[1]), np.float32),
        sums=np.empty((3, sizes.max(), logits.shape[1])),
        owners=np.empty(sizes.max(), np.int32),
    )
