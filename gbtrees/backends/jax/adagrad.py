"""Proximal Adagrad on a sharded table, with the semantics of `gbtrees.ops.adagrad`.

A row is named by its *place*, ``(device, row in that device's shard)``; device -1 pads a list.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from gbtrees.backends.jax.state import AXIS, SHARED, SPLIT, DeviceArray, DeviceState, Slots, program


class Rule(NamedTuple):
    """float32 scalars."""

    lr: DeviceArray
    l1: DeviceArray
    l2: DeviceArray


def descend(slots: Slots, rule: Rule, gradients: DeviceArray) -> Slots:
    """Step at the rate that the accumulators give, and apply both penalties."""
    rates = rule.lr / jnp.sqrt(slots.accumulators)
    moved = slots.parameters - rates * gradients
    # Not maximum(): that could hide the NaN which a zero accumulator gives.
    sizes = abs(moved) - rates * rule.l1
    moved = jnp.where(rule.l1 > 0, jnp.where(sizes <= 0, 0, jnp.copysign(sizes, moved)), moved)
    return slots._replace(parameters=jnp.where(rule.l2 > 0, moved / (1 + rates * rule.l2), moved))


def proximal_step(slots: Slots, rule: Rule, gradients: DeviceArray) -> Slots:
    return descend(slots._replace(accumulators=slots.accumulators + gradients**2), rule, gradients)


def update_rows(
    slots: Any, rows: DeviceArray, is_due: DeviceArray, update: Callable[[Slots], Slots]
) -> Slots:
    """In a program: change those of `rows` that are due. A repeated row must get the same."""
    rows = jnp.where(is_due, rows, len(slots.parameters))
    new = update(Slots(*(jnp.take(array, rows, axis=0, mode="clip") for array in slots)))
    return Slots(*(a.at[rows].set(b, mode="drop") for a, b in zip(slots, new, strict=True)))


def read_parameters(state: DeviceState, places: DeviceArray) -> DeviceArray:
    """In a program: ``[len(places[0]), dimension]`` on every device, from those that hold them."""
    assert state.optimizer is not None
    rows = jnp.take(state.optimizer.parameters, places[1], axis=0, mode="clip")
    return lax.psum(jnp.where((places[0] == state.id)[:, None], rows, 0), AXIS)


@program(SHARED, gives=SHARED)
def gather_parameters(state: DeviceState, places: DeviceArray) -> DeviceArray:
    """Return ``[dimension, len(places[0])]``."""
    return read_parameters(state, places).T


@program(SHARED, SHARED, SHARED, SHARED, gives=SPLIT)
def sparse_apply(
    state: DeviceState, places: DeviceArray, turns: DeviceArray, gradients: DeviceArray, rule: Rule
) -> Slots:
    """Update the rows at `places`. A row's n-th update has turn n, so a turn names no row twice."""

    def take_turn(turn: DeviceArray, slots: Slots) -> Slots:
        is_due = (places[0] == state.id) & (turns == turn)
        return update_rows(
            slots, places[1], is_due, lambda old: proximal_step(old, rule, gradients)
        )

    return lax.fori_loop(0, turns.max() + 1, take_turn, state.optimizer)
