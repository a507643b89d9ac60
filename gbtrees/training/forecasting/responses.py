"""How a target responds to a level: by a sum, by a factor, or through its loss's link.

Each turns the rows into weighted observations of the level, as a step of Newton's method does. So
one filter serves every loss. Arrays are ``[row, channel]``.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
import pandas as pd

from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.base import Link, Loss
from gbtrees.training.dataset import Part

_LARGEST_RATIO = 4.0  # beyond it, a row counts by its logarithm


class Response(ABC):
    """`rows` have the user's `y`. A *shape* is what the other columns give a row."""

    is_factor = False
    is_linear = False  # then one step is exact
    # A run of equal labels would drive a level that follows it to infinity. So such rows are always
    # observed from a coarse level, and with no less noise than their loss implies.
    saturates = False
    units: Array  # [channel]: see `gbtrees.model.level.Level`

    def __init__(self, rows: Part, loss: Loss, link: Link) -> None:
        self.rows = rows.for_loss(loss)
        self.loss = loss
        self.link = link
        self.weights = np.ones((len(rows), 1))
        if rows.weights is not None:
            self.weights = rows.weights[:, None].astype(np.float64)

    def ignore_slips(self, series: Array, share: float, n_ranges: float) -> None:  # noqa: B027
        """Observe no target as further from its series' inner quantiles than so many ranges."""

    @abstractmethod
    def observe(self, levels: Array, shapes: Array) -> tuple[Array, Array]:
        """Return the change to each row's level that the row asks for, and its weight."""

    @abstractmethod
    def shapes_of(self, raw: Array) -> Array:
        """Return the `shapes` for some raw predictions of the shape's trees."""

    @abstractmethod
    def without(self, levels: Array) -> Part:
        """Return the rows as the shape's trees learn them."""


class _OfErrors(Response):
    """A quantity. Whatever its loss, its level is a mean, from which trees find its quantiles."""

    def __init__(self, rows: Part, loss: Loss, link: Link) -> None:
        super().__init__(rows, loss, link)
        y = self.rows.y.reshape(len(rows), -1)
        self.units = np.resize(link.scale, y.shape[1]).astype(np.float64)
        self.weights = self.weights * ~np.isnan(y)
        self.y = np.nan_to_num(y)

    def ignore_slips(self, series: Array, share: float, n_ranges: float) -> None:
        targets = pd.DataFrame(np.where(self.weights > 0, self.y, np.nan)).groupby(series)
        low = targets.transform("quantile", share, interpolation="higher").to_numpy()
        high = targets.transform("quantile", 1 - share, interpolation="lower").to_numpy()
        with np.errstate(over="ignore"):
            reach = np.where(high > low, n_ranges * (high - low), np.nan)
            self.y = np.fmin(np.fmax(self.y, low - reach), high + reach)

    def _by_channel(self, raw: Array) -> Array:
        return raw if raw.shape[1] == len(self.units) else raw.mean(axis=1, keepdims=True)


class Sum(_OfErrors):
    """A quantity of either sign."""

    is_linear = True

    def observe(self, levels: Array, shapes: Array) -> tuple[Array, Array]:
        centres = np.resize(self.link.shift, len(self.units))
        return (self.y - centres) / self.units - levels - shapes, self.weights

    def shapes_of(self, raw: Array) -> Array:
        return (self._by_channel(raw) - np.resize(self.link.shift, len(self.units))) / self.units

    def without(self, levels: Array) -> Part:
        y = self.rows.y
        return replace(self.rows, y=y - (levels * self.units).reshape(y.shape))


class Factor(_OfErrors):
    """A quantity that is never negative. Growth scales it, so a closed day's zero stays zero."""

    is_factor = True

    def __init__(self, rows: Part, loss: Loss, link: Link, sizes: Array) -> None:
        super().__init__(rows, loss, link)
        self.units = sizes  # the target at a level of 0

    def observe(self, levels: Array, shapes: Array) -> tuple[Array, Array]:
        ratios = (self.y / self.units).clip(0) / np.exp(levels + shapes)
        excess = np.log(ratios.clip(_LARGEST_RATIO) / _LARGEST_RATIO)
        # A row that is near zero, as was expected, says little of the level. One that is far above
        # what was expected must keep its weight, or the effect that wronged it grows unchecked.
        weights = self.weights * np.exp((shapes + excess).clip(-5, 0.5))
        return excess + ratios.clip(max=_LARGEST_RATIO) - 1, weights

    def shapes_of(self, raw: Array) -> Array:
        return np.log((self._by_channel(raw) / self.units).clip(1e-3))

    def without(self, levels: Array) -> Part:
        y = self.rows.y
        return replace(self.rows, y=y / np.exp(levels).reshape(y.shape))


class Logits(Response):
    """Any other loss of single rows. Its level is added to its logits."""

    def __init__(self, rows: Part, loss: Loss, link: Link) -> None:
        super().__init__(rows, loss, link)
        self.units = np.resize(link.scale, len(link.base)).astype(np.float64)
        self.saturates = loss.output.has_classes
        self._linked = loss.linked(link)
        self._targets = rows.with_targets(self._linked, link)
        self._start = link.start(len(rows), self.rows.offsets)

    def observe(self, levels: Array, shapes: Array) -> tuple[Array, Array]:
        derivatives = self._targets.derivatives(self._linked, self._start + levels + shapes)
        gradients, hessians = (array.astype(np.float64) for array in derivatives[:2])
        hessians = np.maximum(hessians, abs(gradients) / 1e4).clip(1e-12)
        if self.loss.output.picks_one_class:  # all the classes step at once
            gradients /= 2
        if (shares := self.loss.output.offset_shares()) is not None:  # a spread has no level
            gradients *= shares
        return -gradients / hessians, hessians

    def shapes_of(self, raw: Array) -> Array:
        return np.asarray((raw - self.link.shift) / self.units - self.link.base)

    def without(self, levels: Array) -> Part:
        offsets = 0 if self.rows.offsets is None else self.rows.offsets
        return replace(self.rows, offsets=levels * self.units + offsets)


def _is_of_quantities(loss: Loss) -> bool:
    """Return whether every logit is in the units of its target."""
    return loss.is_of_errors and not loss.output.parameter_names


def response_of(rows: Part, loss: Loss, link: Link, sizes: Array | None) -> Response:
    """Return the response of some rows. With `sizes`, from `factor_sizes`, it is a factor."""
    if not _is_of_quantities(loss):
        return Logits(rows, loss, link)
    return Sum(rows, loss, link) if sizes is None else Factor(rows, loss, link, sizes)


def factor_sizes(rows: Part, loss: Loss) -> Array | None:
    """Return the mean of each target, if they are quantities that are never negative."""
    if not _is_of_quantities(loss) or rows.offsets is not None or (rows.y < 0).any():
        return None
    sizes = np.nansum(rows.y.reshape(len(rows), -1) / len(rows), axis=0)
    return sizes if (sizes > 0).all() else None
