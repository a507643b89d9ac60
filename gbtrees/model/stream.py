"""What a model keeps of its stream of updates. No row is among it.

Every batch is predicted before it is learned. So a stream knows how each of several *candidates*
does on rows that it has not seen, and serves the blend of them that has done best of late.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np

from gbtrees.data.accepts import PENALTY, check, integer
from gbtrees.data.stored import arrays_under, prefixed, require_sound, take
from gbtrees.ops.arrays import Array

N_PACES = 2  # a slower one is a blend of these with the frozen leaves
LOG_FIELDS = ("rows", "loss", "frozen_loss", "frozen_weight", "pace", "new_trees", "is_refit")

_WEIGHT_STEPS = 16


class Pace(NamedTuple):
    """Fading sums over the latest rows of online updates, which set the size of the next step."""

    rows: float = 0.0
    squares: float = 0.0  # of their gradients
    hessians: float = 0.0

    @staticmethod
    def of(gradients: Array, hessians: Array) -> "Pace":
        """Return the sums over some rows, whose derivatives are ``[row, logit]``."""
        n_rows, n_logits = gradients.shape
        squares = float(np.square(gradients, dtype=np.float64).sum())
        return Pace(n_rows, squares / n_logits, float(hessians.sum(dtype=float)) / n_logits)

    @property
    def mean_square(self) -> float:
        return self.squares / self.rows if self.rows else 0.0


class Growth(NamedTuple):
    """What decides when a stream tries new trees. The first three count rows."""

    n_seen: int  # in the fit and since
    n_tried: int  # that had been seen at the last attempt
    n_to_wait: int  # after that
    n_grown: int  # trees
    usual_square: float  # of a row's gradient; 0 if it is unknown


class Evidence(NamedTuple):
    """How any blend of some candidates would have done on recent batches, to second order.

    With weights ``w``, its extra loss is ``slopes @ w + w @ curvature @ w / 2``.
    """

    prior: Array  # the weights to stay near while the evidence is thin
    slopes: Array
    curvature: Array
    scatter: Array  # one number: the sum of the squared slopes of short runs of rows
    weights: Array  # that are served

    @classmethod
    def of(cls, prior: Any) -> Self:
        prior = np.array(prior, np.float64)
        n = len(prior)
        return cls(prior, np.zeros(n), np.zeros((n, n)), np.zeros(1), prior)

    def after(
        self,
        predictions: Array,
        gradients: Array,
        hessians: Array,
        memory: float,
        run_rows: int,
        freedom: float,
        most_of_first: float = 1.0,
    ) -> Self:
        """Return it after a batch, given its ``predictions[candidate, row, logit]``.

        The derivatives are at the served blend. A share `memory` of the older evidence is kept.
        Neighbouring rows share their luck, so only runs of `run_rows` count as independent. The
        weights are expected to lie about `freedom` from the prior, and the first is kept within
        `most_of_first`.
        """
        gaps = predictions - np.tensordot(self.weights, predictions, 1)
        by_row = (gaps * gradients).sum(axis=2)
        by_run = np.add.reduceat(by_row, np.arange(0, by_row.shape[1], run_rows), axis=1)
        flat = gaps.reshape(len(gaps), -1)
        evidence = self._replace(
            slopes=memory * self.slopes + by_run.sum(axis=1),
            curvature=memory * self.curvature + (flat * hessians.ravel()) @ flat.T,
            scatter=memory * self.scatter + np.vdot(by_run, by_run),
        )
        if not all(np.isfinite(part).all() for part in evidence) or not evidence.curvature.any():
            return self
        blends = _blends(len(gaps))
        blends = blends[blends[:, 0] <= most_of_first + 0.5 / _WEIGHT_STEPS]
        penalty = evidence.scatter / np.trace(evidence.curvature) / freedom**2
        losses = blends @ evidence.slopes + ((blends @ evidence.curvature) * blends).sum(axis=1) / 2
        losses += penalty * ((blends - self.prior) ** 2).sum(axis=1) / 2
        return evidence._replace(weights=blends[losses.argmin()])

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], n: int) -> Self:
        shapes = {"curvature": (n, n), "scatter": (1,)}
        evidence = cls._make(take(arrays, x, "float64", shapes.get(x, (n,))) for x in cls._fields)
        is_blend = evidence.weights.min() >= 0 and abs(evidence.weights.sum() - 1) < 1e-6
        is_finite = all(np.isfinite(part).all() for part in evidence)
        require_sound(is_blend and is_finite, "the weights of its stream's candidates are no blend")
        return evidence


@dataclass(frozen=True, eq=False)
class Candidates:
    """Several tables of leaves for the same trees: the frozen one, and one for each pace.

    The latest trees that the stream grew are on *trial*. They are 0 in those tables, and join every
    pace as far as they have helped on later rows.
    """

    tables: Array  # float32 [1 + N_PACES, node, logit]
    evidence: Evidence
    trial_start: int  # the first of those trees' nodes
    trial: Array  # float32 [node, logit]: their leaves
    trial_evidence: Evidence  # on leaving them out, and on taking them

    def blended(self) -> Array:
        """Return the leaves to serve."""
        frozen, *learned = self.tables
        values = frozen.copy()
        for weight, table in zip(self.evidence.weights[1:].tolist(), learned, strict=True):
            if weight:
                values += np.float32(weight) * (table - frozen)
        share = (1 - self.evidence.weights[0]) * self.trial_evidence.weights[1]
        values[self.trial_nodes] += np.float32(share) * self.trial
        return values

    @property
    def trial_nodes(self) -> slice:
        return slice(self.trial_start, self.trial_start + len(self.trial))

    def extended(self, values: Array) -> Self:
        """Return these for a model with more trees at its end, whose leaves are among `values`."""
        added = values[self.tables.shape[1] :]
        if not len(added):
            return self
        return replace(
            self, tables=np.hstack([self.tables, np.tile(added, (len(self.tables), 1, 1))])
        )

    def to_arrays(self) -> dict[str, Array]:
        arrays = {"tables": self.tables, "trial": self.trial}
        arrays["trial_start"] = np.array([self.trial_start], np.int64)
        arrays |= prefixed("evidence/", self.evidence._asdict())
        return arrays | prefixed("trial_evidence/", self.trial_evidence._asdict())

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], starts: Array, n_logits: int) -> Self:
        """`starts` are those of the model's trees."""
        candidates = cls(
            tables=take(arrays, "tables", "float32", (1 + N_PACES, starts[-1], n_logits)),
            evidence=Evidence.from_arrays(arrays_under(arrays, "evidence/"), 1 + N_PACES),
            trial_start=int(take(arrays, "trial_start", "int64", (1,))[0]),
            trial=take(arrays, "trial", "float32", (None, n_logits)),
            trial_evidence=Evidence.from_arrays(arrays_under(arrays, "trial_evidence/"), 2),
        )
        nodes = candidates.trial_nodes
        is_sound = nodes.start > 0 and np.isin([nodes.start, nodes.stop], starts).all()
        is_sound = (
            is_sound
            and np.isfinite(candidates.tables).all()
            and np.isfinite(candidates.trial).all()
        )
        require_sound(is_sound, "its stream's candidates do not fit its trees")
        return candidates


@dataclass(frozen=True, eq=False)
class Learning:
    """Where one ensemble stands in a stream."""

    pace: Pace = Pace()  # noqa: RUF009
    growth: Growth | None = None
    candidates: Candidates | None = None  # None until the first update
    recent_rows: Any = None  # which new trees grow on, and which no file or pickle gets

    def to_data(self) -> tuple[dict[str, Any], dict[str, Array]]:
        arrays = {} if self.candidates is None else self.candidates.to_arrays()
        return {"recent": self.pace, "stream": self.growth}, prefixed("candidates/", arrays)

    @classmethod
    def from_data(
        cls, header: Mapping[str, Any], arrays: Mapping[str, Array], starts: Array, n_logits: int
    ) -> Self:
        """Undo `to_data`, for trees with these `starts`."""
        growth = None
        if header["stream"] is not None:
            *counts, square = header["stream"]
            counts = [check("a count", count, integer(0, 2**62)) for count in counts]
            growth = Growth._make([*counts, check("a square", square, PENALTY)])
        stored = arrays_under(arrays, "candidates/")
        return cls(
            pace=Pace(*(check("recent", value, PENALTY) for value in header["recent"])),
            growth=growth,
            candidates=Candidates.from_arrays(stored, starts, n_logits) if stored else None,
        )


@cache
def _blends(n_candidates: int) -> Array:
    """Return every blend in whole steps, which hide the last bits of the evidence."""
    counts = np.array(list(product(range(_WEIGHT_STEPS + 1), repeat=n_candidates - 1)))
    counts = counts[counts.sum(axis=1) <= _WEIGHT_STEPS]
    return np.column_stack([_WEIGHT_STEPS - counts.sum(axis=1), counts]) / _WEIGHT_STEPS
