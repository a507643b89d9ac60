"""From a table to the SHAP values of its columns."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from gbtrees.data.schema import UNSEEN
from gbtrees.data.table import Table
from gbtrees.explain.shap.contrasts import Contrasts
from gbtrees.explain.shap.paths import flow_of, lone_effects, paths_of
from gbtrees.explain.shap.scores import ScoreEffects
from gbtrees.explain.shap.sharing import Reallocation, plan_reallocations
from gbtrees.explain.shap.treeshap import LANES, TreeShap
from gbtrees.features.bucketizer import Bucketizer
from gbtrees.features.feature_set import Sources
from gbtrees.model.ensemble import Ensemble
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.threads import chunks_of, parallel_map
from gbtrees.ops.trees.ensemble import FEATURE

Result = TypeVar("Result")
Threads = Callable[[], int]  # counting them takes as long as a small model's one row
Conversion = Callable[[Array, slice, int], Array]  # of the values of some rows against one other

_CHUNK_VALUES = 1 << 20
_CHUNK_WORK = 1 << 27  # rows times leaf values: a second or so, which is how long Ctrl-C waits
_MOST_BATCHES = 32


class Transfer(NamedTuple):
    """A `Reallocation` for some rows, with its players by their numbers."""

    giver: int
    takers: Array
    shares: Array  # [taker]: of what the solo effects leave
    solos: Array  # [row, taker, logit]


class Explainer:
    """An ensemble prepared for SHAP. Results are in the units of its raw predictions."""

    def __init__(self, model: Ensemble) -> None:
        features = model.features
        trees = model.trees
        sources = self._sources = features.sources
        flow = flow_of(trees, model.covers)
        tested = np.unique(trees.nodes[:, FEATURE])
        tested = tested[tested >= 0].tolist()
        derived = [f for f in tested if len(sources[f]) != 1]
        expected, effects = lone_effects(trees, flow, np.array(derived, np.int64))
        self.base_values: Array = model.link.shift + model.link.scale * (model.link.base + expected)
        self._scale = model.link.scale
        self._size = trees.values.size
        self._terms = model.terms
        self._reallocations = plan_reallocations(
            features, trees, flow, dict(zip(derived, effects, strict=True))
        )
        solos = [solo for reallocation in self._reallocations for solo in reallocation.solo_effects]
        wanted = [0, *tested, *(solo.source for solo in solos if not solo.is_by_level)]
        self._bucketizer = Bucketizer(features, np.unique(wanted))
        self._places = np.searchsorted(self._bucketizer.wanted, np.arange(len(features)))

        players = sorted({sources[f] for f in tested} | {solo.taker for solo in solos})
        players.sort(key=lambda player: len(player) != 1)
        self._players = {player: i for i, player in enumerate(players)}
        self._columns = np.array([player[0] for player in players if len(player) == 1], np.int64)
        owners = np.array([self._players.get(player, 0) for player in sources], np.int64)
        paths = paths_of(trees, flow, self._places, owners)
        self._shap = TreeShap(trees, paths, len(players))
        self._contrasts = Contrasts(
            trees, self._places, owners, len(players), int(paths.n_players.max())
        )

    def values(self, table: Table, places: Array, out: Array, threads: Threads) -> None:
        """Write to zeros, ``out[row, places[column], logit]``."""

        def explain(rows: slice) -> None:
            out[rows, places[self._columns]] = self._values(table.block(rows))
            for j, effects in self._term_effects(table, rows).items():
                out[rows, places[j]] += effects

        self._map(explain, table, len(self._players), threads)

    def interactions(self, table: Table, places: Array, out: Array, threads: Threads) -> None:
        """Write to zeros, ``out[row, places[column], places[column], logit]``."""
        used = places[self._columns]

        def explain(rows: slice) -> None:
            out[rows, used[:, None], used] = self._interactions(table.block(rows))
            for j, effects in self._term_effects(table, rows).items():
                out[rows, places[j], places[j]] += effects

        self._map(explain, table, len(self._players) ** 2, threads)

    def against(
        self,
        table: Table,
        background: Table,
        places: Array,
        out: Array,
        threads: Threads,
        convert: Conversion,
    ) -> None:
        """As `values`, but the mean of those against each row of `background`."""
        references, reference_transfers, reference_terms = self._prepared(
            background, slice(0, background.n_rows)
        )

        def between(buckets: Array, number: int, scores: ScoreEffects, inputs: Array) -> Array:
            return scores.against(buckets.T[inputs], references.T[inputs], number)

        def explain(rows: slice) -> None:
            buckets, transfers, terms = self._prepared(table, rows)
            columns = np.union1d(self._columns, list(terms)).astype(np.int64)
            total = np.zeros((len(buckets), len(columns), out.shape[-1]))
            for i, reference in enumerate(references):
                values = self._contrasts.values(buckets, reference)
                pairs = zip(transfers, reference_transfers, strict=True)
                changes = [own._replace(solos=own.solos - other.solos[i]) for own, other in pairs]
                for transfer in self._through_scores(changes, partial(between, buckets, i)):
                    _hand_over(values, transfer)
                contrast = np.zeros_like(total)
                contrast[:, columns.searchsorted(self._columns)] = (
                    values[:, : len(self._columns)] * self._scale
                )
                for j, effects in terms.items():
                    contrast[:, columns.searchsorted(j)] += effects - reference_terms[j][i]
                total += convert(contrast, rows, i)
            out[rows, places[columns]] = total / len(references)

        self._map(explain, table, len(self._players), threads)

    def _prepared(
        self, table: Table, rows: slice
    ) -> tuple[Array, list[Transfer], dict[int, Array]]:
        block = table.block(rows)
        buckets = self._buckets(block)
        by_row = np.ascontiguousarray(buckets.T[: block.shape[1]])
        return by_row, list(self._transfers(block, buckets)), self._term_effects(table, rows)

    def mean_sizes(self, table: Table, threads: Threads) -> Array:
        """Return each column's mean absolute value over the rows and the logits.

        No value is kept.
        """

        def total(rows: slice) -> Array:
            values = self._values(table.block(rows))
            effects = dict(zip(self._columns.tolist(), values.swapaxes(0, 1), strict=True))
            for j, solo in self._term_effects(table, rows).items():
                effects[j] = effects.get(j, 0) + solo
            sizes = np.zeros(len(table.schema.columns))
            sizes[list(effects)] = [np.abs(solo).mean(axis=1).sum() for solo in effects.values()]
            return sizes

        return np.sum(self._map(total, table, len(self._players), threads), axis=0) / table.n_rows

    def _term_effects(self, table: Table, rows: slice) -> dict[int, Array]:
        """Return what the model's terms add to some columns' values, ``[row, logit]``."""
        effects: dict[int, Array] = {}
        for term in self._terms:
            for j, logits in term.attribute(table.take(np.arange(rows.start, rows.stop))).items():
                effects[j] = effects.get(j, 0) + logits * self._scale
        return effects

    def _map(
        self, function: Callable[[slice], Result], table: Table, width: int, threads: Threads
    ) -> list[Result]:
        width = max(width * len(self.base_values), len(table.schema.columns))
        n_rows = min(_CHUNK_VALUES // width, _CHUNK_WORK // self._size, table.n_rows // 8)
        n_batches = min(max(n_rows // LANES, 1), _MOST_BATCHES)
        chunks = chunks_of(table.n_rows, n_batches * LANES)
        return parallel_map(function, chunks, threads() if len(chunks) > 1 else 1)

    def _values(self, block: Array) -> Array:
        buckets = self._buckets(block)
        values = self._shap.values(buckets)[: block.shape[1]]
        for transfer in self._all_transfers(block, buckets):
            _hand_over(values, transfer)
        return values[:, : len(self._columns)] * self._scale

    def _interactions(self, block: Array) -> Array:
        buckets = self._buckets(block)
        pairs = self._shap.interactions(buckets)[: block.shape[1]]
        for giver, takers, shares, solos in self._all_transfers(block, buckets):
            rest = pairs[:, giver, giver] - solos.sum(axis=1)
            pairs[:, giver, giver] = 0
            with_others = shares[:, None, None] * pairs[:, giver, None]
            pairs[:, giver] = pairs[:, :, giver] = 0
            pairs[:, takers] += with_others
            pairs[:, :, takers] += with_others.swapaxes(1, 2)
            pairs[:, takers[:, None], takers] += _among(shares)[..., None] * rest[:, None, None]
            pairs[:, takers, takers] += solos
        return pairs[:, : len(self._columns), : len(self._columns)] * self._scale

    def _buckets(self, block: Array) -> Array:
        width = -(-block.shape[1] // LANES) * LANES
        buckets = np.zeros((len(self._bucketizer.wanted), width), np.uint8)
        self._bucketizer.fill(block, buckets, 0)
        return buckets

    def _transfers(self, block: Array, buckets: Array) -> Iterator[Transfer]:
        for reallocation in self._reallocations:
            shares = reallocation.shares()
            takers = np.array([self._players[taker] for taker in shares])
            solos = self._solo_effects(
                reallocation, list(shares), block, buckets[:, : block.shape[1]]
            )
            giver = self._players[reallocation.giver]
            yield Transfer(giver, takers, np.array([*shares.values()]), solos)

    def _solo_effects(
        self, reallocation: Reallocation, takers: list[Sources], block: Array, buckets: Array
    ) -> Array:
        solos = np.zeros((block.shape[1], len(takers), len(self.base_values)))
        for solo in reallocation.solo_effects:
            if solo.is_by_level:
                cells = (block[solo.source] - UNSEEN).astype(np.intp)
            else:
                cells = buckets[self._places[solo.source]]
            solos[:, takers.index(solo.taker)] += solo.table[cells]
        return solos

    def _through_scores(
        self, transfers: list[Transfer], effects_of: Callable[[ScoreEffects, Array], Array]
    ) -> list[Transfer]:
        """Return the transfers with what the scores, whose own is the first, give their inputs.

        `effects_of` gets some scores, and the places of their inputs' buckets.
        """
        if not (transfers and self._reallocations[0].scores):
            return transfers
        solos = transfers[0].solos.copy()
        takers = list(self._reallocations[0].shares())
        for scores in self._reallocations[0].scores:
            effects = effects_of(scores, self._places[scores.inputs])
            for i, feature in enumerate(scores.inputs):
                solos[:, takers.index(self._sources[feature])] += effects[:, i]
        return [transfers[0]._replace(solos=solos), *transfers[1:]]

    def _all_transfers(self, block: Array, buckets: Array) -> list[Transfer]:
        return self._through_scores(
            list(self._transfers(block, buckets)),
            lambda scores, places: scores.of(buckets[places, : block.shape[1]]),
        )


def _hand_over(values: Array, transfer: Transfer) -> None:
    solos = transfer.solos
    rest = values[:, transfer.giver] - solos.sum(axis=1)
    values[:, transfer.takers] += solos + transfer.shares[:, None] * rest[:, None]


def _among(shares: Array) -> Array:
    """Return a symmetric matrix whose rows add up to `shares`.

    Equal shares leave its diagonal empty.
    """
    pairs = np.outer(shares, shares) * len(shares) / max(len(shares) - 1, 1)
    return pairs + np.diag(shares - pairs.sum(axis=1))
