"""One ensemble learns one batch: its statistics, its new levels, its leaves, and new trees."""

from dataclasses import replace
from typing import NamedTuple

from gbtrees.data.schema import Schema
from gbtrees.model.editing import append_trees
from gbtrees.model.model import Model
from gbtrees.ops.arrays import Array
from gbtrees.training.config import Context
from gbtrees.training.dataset import Part
from gbtrees.training.online.leaf_updates import (
    Update,
    candidates_of,
    in_model_units,
    judge_candidates,
    train_leaves,
    walk_rows,
    with_candidates,
)
from gbtrees.training.online.new_buckets import add_new_buckets
from gbtrees.training.online.new_levels import (
    absorb_statistics,
    add_level_stumps,
    find_stumps,
    for_leaves,
    train_stumps,
)
from gbtrees.training.online.new_trees import boost_further, grow_as_needed, growth_of
from gbtrees.training.online.stream_rows import RecentRows


class Lesson(NamedTuple):
    """What a batch asks of an ensemble."""

    update: Update
    old_schema: Schema  # without the levels that the batch has brought
    grows: bool  # whether to grow the trees that the stream calls for
    n_new_trees: int  # to grow in any case


def learn_rows(
    model: Model, given: Part, lesson: Lesson, as_foreseen: Part | None = None
) -> tuple[Model, Array]:
    """Return the model after some rows, and the raw predictions of its frozen leaves for them.

    If the `given` targets or offsets rest on hindsight, the candidates are judged `as_foreseen`.
    """
    update = lesson.update
    settings = update.settings
    loss = update.loss.linked(model.link)
    rows = in_model_units(given, model, loss)
    growth = growth_of(model, settings)
    model = model.with_learning(growth=growth._replace(n_seen=growth.n_seen + len(rows)))
    model = add_level_stumps(model, lesson.old_schema, rows)
    walk = walk_rows(model, rows, loss, update)
    tested = rows if as_foreseen is None else in_model_units(as_foreseen, model, loss)
    model, frozen_logits = judge_candidates(model, tested, walk, loss, update)
    judged = model

    # Trees come first. Beneath a gate they learn a new range, and the old leaves keep the old one.
    recent = None
    if lesson.grows:
        recent = (model.record.learning.recent_rows or RecentRows()).adding(given)
        model = grow_as_needed(model, recent, len(rows), update)
    if lesson.n_new_trees:
        model = add_new_buckets(model, rows.table, settings)

    stumps = find_stumps(model, rows)
    features, later_features = absorb_statistics(model, stumps, rows, loss, update.n_threads)
    model = model.with_same_splits(features=features)
    if stumps:  # every candidate, the frozen one too, gets to know a new level
        candidates = candidates_of(model, settings)
        trained = train_stumps(model, stumps, rows, loss, update.n_threads)
        tables = candidates.tables + (trained.trees.values - model.trees.values)
        model = trained.with_learning(candidates=replace(candidates, tables=tables))

    settled = for_leaves(model, stumps, rows)
    is_unchanged = model.features is judged.features and model.trees.nodes is judged.trees.nodes
    if stumps or not (is_unchanged and isinstance(walk, list)):
        walk = walk_rows(model, settled, loss, update)
    model = train_leaves(model, settled, walk, loss, update)
    if lesson.n_new_trees:
        changes = {"n_estimators": lesson.n_new_trees, "early_stopping": False}
        context = Context(update.backend, update.n_threads)
        model = append_trees(model, boost_further(model, rows, None, loss, context, changes))
        model = with_candidates(model, candidates_of(model, settings))
    model = model.with_same_splits(features=later_features)
    frozen_logits -= model.link.start(len(rows), tested.offsets) - model.link.base.astype(float)
    return model.with_learning(recent_rows=recent), model.link.raw(frozen_logits)
