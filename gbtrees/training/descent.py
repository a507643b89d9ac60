"""Training any network by Adam on mini-batches, and keeping the weights that held-out rows like."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from gbtrees.ops.arrays import Array
from gbtrees.ops.network import adam_step
from gbtrees.ops.randomness import derive_key, row_hashes
from gbtrees.ops.runtime.threads import chunks_of
from gbtrees.training.config import Clock
from gbtrees.training.dataset import Part
from gbtrees.training.training_set import TrainingSet

_CHUNK_ROWS = 512


class Examples(NamedTuple):
    """Some rows, as a network reads them."""

    inputs: Array  # float32 [row, input]
    part: Part

    def take(self, rows: Array) -> "Examples":
        return Examples(self.inputs[rows], self.part.take(rows))


class Schedule(NamedTuple):
    """The rate rises to `rate`, and then falls to nearly nothing."""

    batch_rows: int
    n_steps: int
    rate: float
    decay: float  # of the weights
    key: int


class Network(ABC):
    """Its logits are steps from the base."""

    weights: Array  # float32, all of them in one array
    n_undecayed = 0  # the first so many are spared the weight decay

    @abstractmethod
    def forward(self, inputs: Array, logits: Array, is_training: bool) -> None:
        """Add to ``logits[row, logit]``. In training, keep what `backward` will need."""

    @abstractmethod
    def backward(self, gradients: Array, changes: Array) -> None:
        """Write the weights' gradients to `changes`, from those of the last batch's logits."""

    def add_logits(self, inputs: Array, logits: Array) -> Array:
        """Add to `logits` in place, and return them."""
        for rows in chunks_of(len(logits), _CHUNK_ROWS):
            self.forward(inputs[rows], logits[rows], is_training=False)
        return logits


def descend(
    network: Network,
    rows: TrainingSet,
    training: Examples,
    held_out: Examples,
    schedule: Schedule,
    clock: Clock,
) -> None:
    """Train the network in place. `rows` only gives the loss and the settings."""
    settings = rows.tuning.descent
    part = training.part
    size = min(schedule.batch_rows, len(part))
    per_epoch = len(part) // size
    n_steps = schedule.n_steps
    start = rows.link.start(len(part), part.offsets)
    held_start = rows.link.start(len(held_out.part), held_out.part.offsets)
    weights = network.weights.ravel()
    changes = np.zeros_like(network.weights)
    means, squares = np.zeros((2, len(weights)), np.float32)
    gradients, hessians = np.empty((2, size, start.shape[1]), np.float32)
    losses = np.empty(size, np.float32)
    decays = [(slice(network.n_undecayed), 0.0), (slice(network.n_undecayed, None), schedule.decay)]
    least_loss = np.inf
    best_done = 0.0
    best_weights = weights.copy()
    for step in range(n_steps):
        if step % per_epoch == 0:
            order = np.argsort(row_hashes(derive_key(schedule.key, step), len(part)))
        batch = order[step % per_epoch * size :][:size]
        logits = start.take(batch, axis=0)
        network.forward(training.inputs.take(batch, axis=0), logits, is_training=True)
        y = part.y.take(batch, axis=0)
        rows.loss.derivatives(logits.ravel(), y, gradients.ravel(), hessians.ravel(), losses)
        if part.weights is not None:
            gradients *= part.weights[batch, None]
        network.backward(gradients, changes)
        done = (step + 1) / n_steps
        rate = schedule.rate * min(done / settings.warm_up, 1.01 - done)
        for run, decay in decays:
            adam_step(weights[run], changes.ravel()[run], means[run], squares[run], rate, decay)
        if (n_steps - 1 - step) % max(n_steps // settings.n_checks, 1) == 0:
            clock.check()
            held_logits = network.add_logits(held_out.inputs, held_start.copy())
            loss = held_out.part.derivatives(rows.loss, held_logits)[2].mean(dtype=float)
            if loss < least_loss:
                least_loss = loss
                best_weights = weights.copy()
                best_done = done
            elif done > 2 * best_done + settings.patience:
                break
    weights[:] = best_weights
