"""The forecast in a file of format version 2.

Its trees and the ordinary ones were one list. Each lay beneath a *gate*: a first split on whether
the row is later, with a single leaf on its other side. Trees that a stream had added had no gate.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from gbtrees.data.stored import require_sound
from gbtrees.model.editing import remove_features, take_nodes, take_trees
from gbtrees.model.ensemble import Ensemble
from gbtrees.model.forecast import Forecast, ForecastStream
from gbtrees.model.series import is_column
from gbtrees.model.stream import Evidence, Learning
from gbtrees.ops.trees.ensemble import FEATURE, LEFT, RIGHT


def split_at_gate(whole: Ensemble, stored: Any) -> tuple[Ensemble, Forecast]:
    """Return the ordinary trees, and a forecast that gives later rows the whole list as before."""
    added = np.arange(*stored["features"])  # for the forecast, starting with the gate
    is_sound = is_column(stored["column"], whole.schema) and np.isfinite(stored["end"])
    is_sound = is_sound and len(added) and 0 <= added[0] <= added[-1] < whole.features.n_direct
    require_sound(is_sound and stored["first_member"] > 0, "its forecast has no gate")
    forecast = Forecast(
        column=stored["column"],
        end=float(stored["end"]),
        ordinary_weight=0.0,
        shape=whole,
        level=None,
        stream=ForecastStream(None, None, Evidence.of([0, 0, 1]), Learning())
        if stored["is_updated"]
        else None,
    )

    trees = whole.trees
    roots = trees.starts[:-1]
    is_gated = trees.nodes[roots, FEATURE] == added[0]
    is_dropped = is_gated & (whole.members >= stored["first_member"])
    require_sound(not is_dropped.all(), "it has no trees for the past")
    other_sides = np.where(is_dropped, roots + 1, roots + 2)[is_gated]
    require_sound(
        (trees.nodes[other_sides, LEFT] < 0).all(), "a tree for the past reads the future"
    )
    # A stream may have trained the leaves that earlier rows reach in the forecast's trees.
    constants = trees.weights[is_dropped, None] * trees.values[roots[is_dropped] + 1]
    link = whole.link._replace(base=whole.link.base + constants.sum(axis=0))
    members = np.where(whole.members < stored["first_member"], whole.members, 0)
    ordinary = replace(whole, link=link, members=members, terms=())
    ordinary = _without_gates(
        take_trees(ordinary, np.flatnonzero(~is_dropped)), is_gated[~is_dropped]
    )
    ordinary = replace(
        ordinary, rounds=np.unique(ordinary.rounds, return_inverse=True)[1].astype(np.int32)
    )
    return remove_features(
        ordinary, np.setdiff1d(added, ordinary.trees.nodes[:, FEATURE])
    ), forecast


def _without_gates(model: Ensemble, is_gated: Any) -> Ensemble:
    starts = model.trees.starts
    roots = starts[:-1][is_gated]
    nodes = model.trees.nodes
    moves = np.repeat(is_gated, np.diff(starts)) & (nodes[:, LEFT] >= 0)
    nodes[:, [LEFT, RIGHT]] -= 2 * moves[:, None]
    is_kept = ~np.isin(np.arange(len(nodes)), np.r_[roots, roots + 2])
    return take_nodes(model, is_kept, starts - 2 * np.r_[0, np.cumsum(is_gated)])
