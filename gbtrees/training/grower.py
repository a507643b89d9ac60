"""Growing one tree: from the rows' derivatives to its splits and leaf values."""

import numpy as np

from gbtrees.backends.protocol import LossSummary, Rows, TreeSettings, draw_round
from gbtrees.model.ensemble import Tree
from gbtrees.ops.grow.leaf_values import finish_tree


def grow_tree(
    rows: Rows, settings: TreeSettings, summary: LossSummary, key: int, round_: int
) -> Tree:
    """Grow the tree that follows the derivatives behind `summary`, and give it leaf values."""
    draws = draw_round(settings, summary, key, round_)
    grown = rows.grow(settings, draws)
    n_nodes = len(grown.nodes)
    values = np.empty((n_nodes, settings.n_logits), np.float32)
    accumulators = np.empty((n_nodes, settings.n_logits), np.float32)
    gains = np.empty(n_nodes, np.float32)
    finish_tree(  # a kernel, which takes no keywords
        grown.nodes,
        grown.node_statistics,
        grown.sums,
        draws.quantization.gradient_scale,
        draws.quantization.hessian_scale,
        settings.l1,
        settings.l2,
        settings.step_bound,
        settings.hessians_fade,
        grown.gain_unit,
        grown.value_unit,
        values,
        accumulators,
        gains,
    )
    if settings.active_logits is not None:
        values[:, np.setdiff1d(np.arange(settings.n_logits), settings.active_logits)] = 0
    return Tree(grown.nodes, values, accumulators, grown.node_statistics["count"].copy(), gains)
