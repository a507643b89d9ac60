"""What `predict_distribution` returns."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from gbtrees.data.accepts import FRACTION, check
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.modules import public


@public
class Distribution(ABC):
    """The distribution of each row's target. It is used like a frozen one of `scipy.stats`.

    An argument is one number, or one for each row, and broadcasts as in SciPy: a column of `k`
    values, of shape (k, 1), gives an answer of shape (k, n_rows).
    """

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """(n_rows,), or (n_rows, n_targets)."""

    @abstractmethod
    def mean(self) -> Array:
        """Return each row's mean."""

    @abstractmethod
    def std(self) -> Array:
        """Return each row's standard deviation."""

    def var(self) -> Array:
        """Return each row's variance."""
        return self.std() ** 2

    def median(self) -> Array:
        """Return each row's median."""
        return self.ppf(0.5)

    def cdf(self, y: Any) -> Array:
        """Return the chance that the target is at most `y`.

        Parameters
        ----------
        y : number or array
        """
        return self._cdf(self._read("y", y))

    def sf(self, y: Any) -> Array:
        """Return the chance that the target exceeds `y`.

        Parameters
        ----------
        y : number or array
        """
        return self._sf(self._read("y", y))

    def ppf(self, q: Any) -> Array:
        """Return the quantile: the least value at which `cdf` reaches `q`.

        Parameters
        ----------
        q : number or array, from 0 to 1
        """
        levels = self._read("q", q)
        if not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"q must be from 0 to 1; found {q!r:.80}.")
        return self._ppf(levels)

    def interval(self, confidence: float) -> tuple[Array, Array]:
        """Return the two quantiles that leave equal chances below and above.

        Parameters
        ----------
        confidence : float
            The chance between them.
        """
        confidence = check("confidence", confidence, FRACTION)
        return self.ppf((1 - confidence) / 2), self.ppf((1 + confidence) / 2)

    def logpdf(self, y: Any) -> Array:
        """Return the log likelihood: of the density, or of the chance of a value that has one.

        Parameters
        ----------
        y : number or array
        """
        return self._log_likelihood(self._read("y", y))

    def logpmf(self, y: Any) -> Array:
        """Do `logpdf`, under the name that SciPy has for whole numbers.

        Parameters
        ----------
        y : number or array
        """
        return self.logpdf(y)

    def rvs(self, size: Any = None, random_state: Any = None) -> Array:
        """Draw targets, independently for each row.

        Parameters
        ----------
        size : tuple, optional
            The shape of the result: ``(1000, n_rows)`` for 1,000 draws. By default, one draw.
        random_state : int or NumPy generator, optional
        """
        size = self.shape if size is None else tuple(np.atleast_1d(size).tolist())
        if not (_can_broadcast(size, self.shape) and np.broadcast_shapes(size, self.shape) == size):
            example = (size[0], *self.shape)
            raise ValueError(f"size must end with {self.shape}, as {example} does; found {size}.")
        if not isinstance(random_state, np.random.RandomState):
            random_state = np.random.default_rng(random_state)
        return self._draw(size, random_state)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<Distribution of shape {self.shape}>"

    @abstractmethod
    def _cdf(self, y: Array) -> Array: ...

    @abstractmethod
    def _sf(self, y: Array) -> Array: ...

    @abstractmethod
    def _ppf(self, q: Array) -> Array: ...

    @abstractmethod
    def _log_likelihood(self, y: Array) -> Array: ...

    def _draw(self, size: tuple[int, ...], random: Any) -> Array:
        return self._ppf(random.random(size).clip(np.finfo(float).eps))

    def _read(self, name: str, given: Any) -> Array:
        values = np.asarray(given, np.float64)
        if not _can_broadcast(values.shape, self.shape):
            raise ValueError(
                f"{name} has shape {values.shape}, but the distribution has {self.shape}. To apply "
                f"several values to every row, give them the shape {(-1, *[1] * len(self.shape))}."
            )
        return values


class SciPyDistribution(Distribution):
    """One of SciPy's families, with arrays of its arguments."""

    def __init__(self, family: Any, **arguments: Array) -> None:
        self._family = family
        self._arguments = arguments

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*map(np.shape, self._arguments.values()))

    def mean(self) -> Array:
        return self._family.mean(**self._arguments)

    def std(self) -> Array:
        return self._family.std(**self._arguments)

    def _cdf(self, y: Array) -> Array:
        return self._family.cdf(y, **self._arguments)

    def _sf(self, y: Array) -> Array:
        return self._family.sf(y, **self._arguments)

    def _ppf(self, q: Array) -> Array:
        # SciPy's quantile of a count at 0 is -1.
        return np.maximum(self._family.ppf(q, **self._arguments), self._family.a * 1.0)

    def _log_likelihood(self, y: Array) -> Array:
        method = getattr(self._family, "logpmf", None) or self._family.logpdf
        return method(y, **self._arguments)

    def _draw(self, size: tuple[int, ...], random: Any) -> Array:
        return self._family.rvs(**self._arguments, size=size, random_state=random)


class WithZeros(Distribution):
    """Zero with some chance, and otherwise drawn from a distribution that is never below it."""

    def __init__(self, zero_chances: Array, rest: Distribution) -> None:
        self.zero_chances = zero_chances
        self._rest_chances = 1 - zero_chances
        self.rest = rest

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rest.shape

    def mean(self) -> Array:
        return self._rest_chances * self.rest.mean()

    def std(self) -> Array:
        between = np.sqrt(self.zero_chances) * self.rest.mean()
        return np.sqrt(self._rest_chances) * np.hypot(self.rest.std(), between)

    def _cdf(self, y: Array) -> Array:
        return self.zero_chances * (y >= 0) + self._rest_chances * self.rest._cdf(y)

    def _sf(self, y: Array) -> Array:
        return self.zero_chances * (y < 0) + self._rest_chances * self.rest._sf(y)

    def _ppf(self, q: Array) -> Array:
        within_rest = (q - self.zero_chances) / self._rest_chances.clip(np.finfo(float).tiny)
        is_zero = (q <= self.zero_chances) & (self.zero_chances > 0)
        return np.where(is_zero, 0, self.rest._ppf(within_rest.clip(0, 1)))

    def _log_likelihood(self, y: Array) -> Array:
        with np.errstate(divide="ignore"):
            of_rest = np.log(self._rest_chances) + self.rest._log_likelihood(y)
            is_zero = (y == 0) & (self.zero_chances > 0)
            return np.where(is_zero, np.log(self._cdf(np.zeros(()))), of_rest)


def _can_broadcast(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False))
