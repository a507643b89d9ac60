"""Splits on sets of levels, for a feature whose buckets have no order.

The levels are put in order of their mean gradient, and pooled into a few *ranks*. A threshold on
the ranks is then found by the ordinary split rule. Several logits, or the nodes of an oblivious
level, need one order for all of them. That is the best rank-one fit to their mean gradients.

Two things keep noise from winning. A level's mean is shrunk toward its node's, as if it had
`level_prior` more Hessian. And a set pays what chance alone would gain from so free a choice:
`level_cost`, times the number of levels, times the entropy of the share that each side gets.
"""

import numpy as np

from gbtrees.ops.arrays import Array
from gbtrees.ops.buckets import LANES, MAX_BUCKETS
from gbtrees.ops.grow.split import Record
from gbtrees.ops.runtime.intrinsics import largest, load, splat, stack_array, store, total, where
from gbtrees.ops.runtime.kernels import inlined
from gbtrees.ops.trees.ensemble import SET_WORDS

N_RANKS = 32
MAX_PLANES = 18  # of a feature: eight logits and the counts, with two halves each
RANKED_SIZE = MAX_PLANES * N_RANKS

# The rows of `sums`, float32 [N_SUMS * MAX_BUCKETS]. Each has a number for every level.
_KEYS, _GRADIENTS, _HESSIANS, _PULLS, _MASSES, _PRESENT = (i * MAX_BUCKETS for i in range(6))
SUMS_SIZE = 6 * MAX_BUCKETS

_STEPS = 256
_SHARES = np.arange(1, _STEPS) / _STEPS
ENTROPIES = np.r_[0, -_SHARES * np.log(_SHARES) - _SHARES[::-1] * np.log(_SHARES[::-1]), 0]
ENTROPIES = ENTROPIES.round(4).astype(np.float32)  # the last bits of a logarithm may vary


@inlined
def clear_sums(sums: Array, n_cells: int) -> None:
    for first in (_KEYS, _PULLS, _MASSES, _PRESENT):
        for cell in range(first, first + n_cells, LANES):
            store(sums, cell, splat(np.float32(0), LANES))


@inlined
def _read_levels(planes: Array, logit: int, n_cells: int, sums: Array) -> None:
    """Write each level's Hessian, and its gradient less its share of the node's."""
    running_h, running_g = planes[2 * logit * n_cells :], planes[(2 * logit + 1) * n_cells :]
    mean = np.float32(running_g[n_cells - 1]) / np.float32(max(running_h[n_cells - 1], 1))
    hessians, gradients = sums[_HESSIANS:], sums[_GRADIENTS:]
    hessians[0] = running_h[0]
    gradients[0] = np.float32(running_g[0]) - hessians[0] * mean
    for cell in range(np.uintp(n_cells - 1)):
        after = cell + np.uintp(1)
        hessian = hessians[after] = np.float32(running_h[after] - running_h[cell])
        gradients[after] = np.float32(running_g[after] - running_g[cell]) - hessian * mean


@inlined
def offer_keys(planes: Array, rule: Record, n_cells: int, sums: Array, best: float) -> float:
    """Take one of a node's logits for the order, if its levels differ more than `best`."""
    for logit in range(rule.n_logits):
        _read_levels(planes, logit, n_cells, sums)
        spreads = splat(np.float32(0), LANES)
        for cell in range(0, n_cells, LANES):
            hessians = load(sums, _HESSIANS + cell, LANES)
            gradients = load(sums, _GRADIENTS + cell, LANES)
            means = gradients / (hessians + rule.level_prior)
            spreads = spreads + means * gradients
            store(sums, _GRADIENTS + cell, means)
            store(sums, _PRESENT + cell, load(sums, _PRESENT + cell, LANES) + hessians)
        spread = total(spreads)
        if spread > best:
            best = spread
            for cell in range(0, n_cells, LANES):
                store(sums, _KEYS + cell, load(sums, _GRADIENTS + cell, LANES))
    return best


@inlined
def add_evidence(planes: Array, rule: Record, n_cells: int, sums: Array) -> None:
    """Add what a node says of each level's key, by how closely it follows the present keys."""
    for logit in range(rule.n_logits):
        _read_levels(planes, logit, n_cells, sums)
        products = squares = splat(np.float32(0), LANES)
        for cell in range(0, n_cells, LANES):
            keys = load(sums, _KEYS + cell, LANES)
            products = products + keys * load(sums, _GRADIENTS + cell, LANES)
            squares = squares + keys * keys * (
                load(sums, _HESSIANS + cell, LANES) + rule.level_prior
            )
        slope = total(products) / max(total(squares), np.float32(1e-30))
        for cell in range(0, n_cells, LANES):
            pulls = load(sums, _GRADIENTS + cell, LANES) * slope
            masses = load(sums, _HESSIANS + cell, LANES) * (slope * slope)
            store(sums, _PULLS + cell, load(sums, _PULLS + cell, LANES) + pulls)
            store(sums, _MASSES + cell, load(sums, _MASSES + cell, LANES) + masses)


@inlined
def refit_keys(rule: Record, n_cells: int, sums: Array) -> None:
    for cell in range(0, n_cells, LANES):
        masses = load(sums, _MASSES + cell, LANES) + rule.level_prior
        store(sums, _KEYS + cell, load(sums, _PULLS + cell, LANES) / masses)


@inlined
def rank_levels(n_cells: int, sums: Array, ranks: Array) -> None:
    """Ranks go by the key's square root, so that a far level does not crowd the rest together."""
    top = splat(np.float32(1e-30), LANES)
    for cell in range(0, n_cells, LANES):
        keys = load(sums, _KEYS + cell, LANES)
        sizes = where(keys > 0, keys, keys * -1)
        top = where(sizes > top, sizes, top)
    middle = np.float32(N_RANKS / 2)
    factor = (middle - np.float32(0.01)) / np.sqrt(largest(top))
    for cell in range(np.uintp(n_cells)):
        size = np.sqrt(abs(sums[cell])) * factor
        ranks[cell] = np.int32(middle - size if sums[cell] < 0 else middle + size) & N_RANKS - 1


@inlined
def pool_ranks(planes: Array, rule: Record, ranks: Array, ranked: Array) -> None:
    """Write one feature of a node's histogram as if its buckets were their ranks."""
    n_cells = len(planes) // (2 * rule.n_words)
    for word in range(rule.n_words):
        lows, highs = planes[2 * word * n_cells :], planes[(2 * word + 1) * n_cells :]
        pooled = ranked[2 * word * N_RANKS :]
        for cell in range(2 * N_RANKS):
            pooled[cell] = 0
        low = high = planes.dtype.type(0)
        for cell in range(np.uintp(n_cells)):
            rank = np.uintp(ranks[cell])
            pooled[rank] += lows[cell] - low
            pooled[rank + np.uintp(N_RANKS)] += highs[cell] - high
            low, high = lows[cell], highs[cell]
        for cell in range(1, N_RANKS):
            pooled[cell] += pooled[cell - 1]
            pooled[cell + N_RANKS] += pooled[cell + N_RANKS - 1]


@inlined
def charge_for_choice(rule: Record, n_cells: int, sums: Array, ranks: Array, gains: Array) -> None:
    """Take from the gain of each threshold on the ranks what its set of levels costs."""
    counts, n_levels, n_left = stack_array(N_RANKS, np.int32), 0, 0
    for rank in range(N_RANKS):
        counts[rank] = 0
    for cell in range(n_cells):
        counts[np.uintp(ranks[cell])] += sums[_PRESENT + cell] > 0
        n_levels += sums[_PRESENT + cell] > 0
    cost, step = rule.level_cost * np.float32(n_levels), np.float32(_STEPS / max(n_levels, 1))
    for rank in range(N_RANKS):
        n_left += counts[rank]
        entropy = ENTROPIES[np.uintp(np.float32(n_left) * step + np.float32(0.5))]
        gains[rank] = max(gains[rank] - cost * entropy, np.float32(0))


@inlined
def write_set(ranks: Array, n_buckets: int, split: Record) -> None:
    """Turn a threshold on the ranks into a set. Bucket 0 is for all other levels, and goes left."""
    last, is_flipped = split.high, ranks[0] > split.high
    split.low, split.high, split.saw_missing = 0, n_buckets - 1, True
    for word in range(SET_WORDS):
        bits = 0
        for bucket in range(32 * word, min(32 * word + 32, n_buckets)):
            bits |= ((ranks[bucket] > last) != is_flipped) << (bucket & 31)
        split.set[word] = bits
