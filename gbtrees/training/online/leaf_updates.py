"""Training the leaves of a fitted model on new rows, at several paces, and judging each."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gbtrees.backends.leaf_table import MINI_BATCH_ROWS, LeafStep, add_leaves
from gbtrees.backends.protocol import Backend
from gbtrees.model.ensemble import LARGEST_LEAF
from gbtrees.model.model import Model
from gbtrees.model.monotone import restore_order
from gbtrees.model.stream import N_PACES, Candidates, Evidence, Pace
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import row_hashes
from gbtrees.ops.runtime.threads import parallel_map
from gbtrees.tasks.losses.base import Loss
from gbtrees.training.dataset import Part
from gbtrees.training.tuning import StreamSettings

_COUPLED_BATCH_ROWS = 256  # for a loss that compares rows with one another
_N_AVERAGED = 4
_FEWEST_THREADED_TREES = 500  # with fewer, the threads mostly wait for the interpreter
_CHUNK_LEAVES = 1 << 23  # found at once


class Update(NamedTuple):
    """How one batch is to be learned, and where."""

    loss: Loss  # not yet linked
    settings: StreamSettings
    pace: float  # the user's factor on the steps
    backend: Backend  # keeps the leaf table, and grows the trees that the user asks for
    local: Backend  # finds the rows' leaves
    n_threads: int


class _MiniBatch(NamedTuple):
    """Some of a batch's shuffled rows."""

    positions: Array
    rows: Part
    leaves: Array  # [tree, row]


Walk = Iterable[list[_MiniBatch]]


class _Runner(NamedTuple):
    """The leaves at one pace, as far as they have come in a batch."""

    rate: float
    values: Array
    accumulators: Array
    pace: Pace


def candidates_of(model: Model, settings: StreamSettings) -> Candidates:
    """Return the model's candidates. Before its first update they all have its own leaves."""
    values = model.trees.values
    if (candidates := model.record.learning.candidates) is not None:
        return candidates.extended(values)
    return Candidates(
        tables=np.tile(values, (1 + N_PACES, 1, 1)),
        evidence=Evidence.of(settings.prior_weights),
        trial_start=len(values),
        trial=values[:0],
        trial_evidence=Evidence.of([1, 0]),
    )


def with_candidates(model: Model, candidates: Candidates) -> Model:
    """Return the model that serves the blend of these candidates."""
    return model.with_same_splits(values=candidates.blended()).with_learning(candidates=candidates)


def weigh(
    evidence: Evidence,
    predictions: Array,
    derivatives: tuple[Array, ...],
    settings: StreamSettings,
    most_of_first: float = 1.0,
) -> Evidence:
    """Return the evidence after a batch, whose rows are in their own order."""
    n_rows = predictions.shape[1]
    return evidence.after(
        predictions=predictions,
        gradients=derivatives[0],
        hessians=derivatives[1],
        memory=0.5 ** min(n_rows / settings.remembered_rows, 1 / settings.remembered_batches),
        run_rows=max(-(-n_rows // settings.runs_per_batch), settings.fewest_run_rows),
        freedom=settings.freedom,
        most_of_first=most_of_first,
    )


def walk_rows(model: Model, rows: Part, loss: Loss, update: Update) -> Walk:
    """Return the rows' leaves: a list if there is room, and else chunks that can be read once."""
    chunks = _chunks(model, rows, loss, update)
    return list(chunks) if len(rows) * len(model.rounds) <= _CHUNK_LEAVES else chunks


def judge_candidates(
    model: Model, rows: Part, walk: Walk, loss: Loss, update: Update
) -> tuple[Model, Array]:
    """Return the model that is weighed by rows that it has not learned, and their frozen logits.

    The rows are `in_model_units`, and the `loss` is linked.
    """
    settings = update.settings
    before = candidates_of(model, settings)
    start = _start_logits(model, rows)
    predictions = np.empty((len(before.tables), *start.shape))
    of_trial = np.zeros_like(start)

    def predict(mini_batch: _MiniBatch) -> None:
        positions, _, leaves = mini_batch
        for prediction, table in zip(predictions, before.tables, strict=True):
            prediction[positions] = add_leaves(model.trees._replace(values=table), leaves)
        of_trial[positions] = _trial_logits(model, before, leaves)

    for chunk in walk:
        parallel_map(predict, chunk, _threads_for(model, update))
    predictions[1:] += before.trial_evidence.weights[1] * of_trial
    served = start + np.tensordot(before.evidence.weights, predictions, 1)
    derivatives = rows.derivatives(loss, served)
    with_and_without = np.stack([0 * of_trial, (1 - before.evidence.weights[0]) * of_trial])
    candidates = replace(
        before,
        evidence=weigh(before.evidence, predictions, derivatives, settings),
        trial_evidence=weigh(before.trial_evidence, with_and_without, derivatives, settings),
    )
    return model.with_learning(candidates=candidates), start + predictions[0]


def train_leaves(model: Model, rows: Part, walk: Walk, loss: Loss, update: Update) -> Model:
    """Return the model after a pass over the `rows` at each pace, serving the blend of them."""
    before = candidates_of(model, update.settings)
    fixed = _start_logits(model, rows)
    # What brand-new trees explain is left to them, or it would be learned twice.
    is_judged = before.trial_evidence.curvature.any()
    trial_weight = before.trial_evidence.weights[1] if is_judged else 1
    runners = [
        _Runner(rate, values, model.accumulators, model.record.learning.pace)
        for rate, values in zip(_rates(model, loss, update), before.tables[1:], strict=True)
    ]
    # A pace that has a thread to itself keeps its leaves in that core's cache.
    n_at_once = min(_threads_for(model, update), N_PACES)
    of_one_pace = update._replace(n_threads=update.n_threads // n_at_once)
    for chunk in walk:
        for positions, _, leaves in chunk:
            fixed[positions] += trial_weight * _trial_logits(model, before, leaves)
        descend = partial(
            _descend, chunk=chunk, fixed_logits=fixed, model=model, loss=loss, update=of_one_pace
        )
        runners = parallel_map(descend, runners, n_at_once)

    tables = np.stack([before.tables[0], *(runner.values for runner in runners)])
    accumulators = runners[0].accumulators
    directions = model.record.constraints.feature_directions(model.features)
    for table in tables[1:]:
        table[before.trial_nodes] = 0
        restore_order(model.trees._replace(values=table), accumulators, directions)
    largest = float(np.maximum(tables[1:].max(), -tables[1:].min()))
    is_in_range = largest * float(model.trees.weights.max()) < LARGEST_LEAF
    if not (is_in_range and np.isfinite(accumulators).all()):
        raise ValueError("These rows are too far out of the model's scale. Nothing was changed.")
    model = model.with_same_splits(accumulators=accumulators).with_learning(pace=runners[0].pace)
    return with_candidates(model, replace(before, tables=tables))


def in_model_units(data: Part, model: Model, loss: Loss) -> Part:
    """Without its rows of weight 0, and with targets and weights on the scales of `model`."""
    if data.weights is not None and not data.weights.all():
        data = data.take(np.flatnonzero(data.weights))
    with np.errstate(over="ignore"):
        weights = np.ones(len(data)) if data.weights is None else data.weights
        weights = (weights / model.record.mean_weight).astype(np.float32)
        data = replace(data, weights=weights).with_targets(loss, model.link)
    for name, values in (("y", data.y), ("sample_weight", weights)):
        if values.dtype == np.float32 and (abs(values) >= 1e12).any():
            raise ValueError(f"{name} is far out of the scale that the model was fitted on.")
    if weights.max() < 1e-12:
        raise ValueError("sample_weight is far out of the scale that the model was fitted on.")
    return data


def _threads_for(model: Model, update: Update) -> int:
    """Return how many threads may work on several tables of leaves at once."""
    is_worth_it = len(model.rounds) >= _FEWEST_THREADED_TREES
    return update.n_threads if is_worth_it and update.backend.trains_members_at_once else 1


def _start_logits(model: Model, rows: Part) -> Array:
    start = model.link.start(len(rows), rows.offsets).astype(np.float64)
    for term in model.terms:
        start += term.logits(rows.table)
    return start


def _rates(model: Model, loss: Loss, update: Update) -> list[float]:
    """Return each pace's rate, in Newton steps of a typical recent row.

    Adagrad's accumulators hold every row so far. A pace with a shorter memory steps as if they held
    only that many, so an old stream follows a change as soon as a young one does.
    """
    settings = update.settings
    growth = model.record.learning.growth
    n_seen = int(model.covers[0]) if growth is None else growth.n_seen
    # Under a logit or log link a few surprising rows make most of a step, so less of it is taken.
    rate = update.pace * (1 if loss.is_of_errors else settings.rate_under_link)
    return [
        rate * pace * max(n_seen / memory, 1) ** 0.5
        for pace, memory in zip(settings.rates, settings.memory_rows, strict=True)
    ]


def _descend(
    runner: _Runner,
    chunk: list[_MiniBatch],
    fixed_logits: Array,
    model: Model,
    loss: Loss,
    update: Update,
) -> _Runner:
    """Return the runner after an Adagrad step on each mini-batch."""
    parameters = model.record.parameters
    trees = model.trees._replace(values=runner.values)
    table = update.backend.leaf_table(trees, runner.accumulators, update.n_threads)
    row_share = 1 / max(model.record.mean_weight, 1) / max(int(model.covers[0]), 1)  # of a penalty
    pace = runner.pace
    # The last mini-batch is no newer than the others, so its luck is averaged away.
    averaged = np.linspace((len(chunk) + 1) // 2, len(chunk) - 1, _N_AVERAGED).round()
    earlier = []
    for i, (positions, batch, leaves) in enumerate(chunk):
        logits = fixed_logits[positions] + table.partial_logits(leaves)
        gradients, hessians, _ = batch.derivatives(loss, logits)
        kept = update.settings.pace_rows / (update.settings.pace_rows + len(batch))
        pace = Pace._make(np.multiply(pace, kept) + Pace.of(gradients, hessians))
        if pace.squares > 0 and pace.hessians > 0:
            step = LeafStep(
                share=1 / len(leaves),
                rate=min(runner.rate * (pace.squares * pace.rows) ** 0.5 / pace.hessians, 1e12),
                bound=np.inf if loss.is_of_errors else loss.step_bound(batch.y),
                l1=parameters.l1_regularization / model.link.unit * row_share * len(batch),
                l2=parameters.l2_regularization * row_share * len(batch),
            )
            table.descend(leaves, gradients, hessians, step)
        if i in averaged and i < len(chunk) - 1:
            earlier.append(table.retrieve()[0].copy())
    values, accumulators = table.retrieve()
    if earlier:
        values = values + sum(other - values for other in earlier) / np.float32(len(earlier) + 1)
    return _Runner(runner.rate, values, accumulators, Pace._make(map(float, pace)))


def _trial_logits(model: Model, candidates: Candidates, leaves: Array) -> Array | float:
    if not len(candidates.trial):
        return 0.0
    nodes = candidates.trial_nodes
    first, stop = model.trees.starts.searchsorted([nodes.start, nodes.stop])
    trees = model.trees._replace(
        starts=model.trees.starts[first : stop + 1] - nodes.start,
        weights=model.trees.weights[first:stop],
        values=candidates.trial,
    )
    return add_leaves(trees, leaves[first:stop])


def _chunks(model: Model, rows: Part, loss: Loss, update: Update) -> Iterator[list[_MiniBatch]]:
    """Yield mini-batches, as many at once as memory allows.

    They are shuffled, so that sorted rows leave no bias. A group stays in one mini-batch.
    """
    size = MINI_BATCH_ROWS if loss.is_pointwise else _COUPLED_BATCH_ROWS
    groups = np.arange(len(rows)) if rows.groups is None or loss.is_pointwise else rows.groups
    hashes = row_hashes(len(rows), int(groups.max()) + 1)[groups]
    order = np.argsort(hashes, kind="stable")
    evenly = np.linspace(0, len(rows), -(-len(rows) // size) + 1)[:-1].astype(np.int64)
    ends = [*np.unique(hashes[order].searchsorted(hashes[order][evenly])).tolist(), len(rows)]
    per_chunk = max(_CHUNK_LEAVES // len(model.rounds) // size, 1)
    for i in range(0, len(ends) - 1, per_chunk):
        first, *others = ends[i : i + per_chunk + 1]
        positions = order[first : others[-1]]
        leaves = update.local.leaves(model, rows.table.take(positions), update.n_threads)
        yield [
            _MiniBatch(order[a:b], rows.take(order[a:b]), leaves[:, a - first : b - first].copy())
            for a, b in pairwise([first, *others])
        ]
