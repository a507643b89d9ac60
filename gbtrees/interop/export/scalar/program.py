"""Expressions as a graph of scalars. Only what an output needs is ever written.

A scalar is a truth, an integer, a float or a text. These are all its operators:

==============================  ====================================================================
constant                        Its setting.
input                           The `Input` that is its setting.
+ - * / < <= == and not         As in NumPy. `+` takes any number of operands, and adds in order.
dot                             The sum of the operands, each times its factor in the setting.
// %                            Of integers, rounding toward zero.
floor exp log is_nan            As in NumPy.
where                           The second operand if the first holds, or else the third.
cast, single                    To the scalar's type; and a float, rounded to float32.
trim, lower                     A text without ASCII spaces at its ends, or without ASCII capitals.
position                        The operand's place among the keys of the setting, or their number.
pick                            An item of the array that is the setting.
bucket                          0 for NaN, or else 1 + the number of the setting's edges below it.
trees                           The logits of the `Forest` that is the setting, from some buckets.
number_in                       The number in a text, as `numbers_in` reads it under the setting.
element                         Of a vector that is written as text, the item at the setting.
words                           The floats of the `Text` that is the setting.
item                            One of the floats of `trees` or `words`.
==============================  ====================================================================
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.threads import chunks_of

Type = Literal["truth", "integer", "float", "text", "floats"]

_TYPES: dict[str, Type] = {"b": "truth", "i": "integer", "u": "integer", "f": "float"}
_PYTHON_TYPES: dict[Type, Any] = {"truth": bool, "integer": int, "float": float}
_MOST_ADDED = 100  # by one operator: a parser makes a level of each


@dataclass(frozen=True, eq=False, repr=False)
class Scalar:
    """One operation. Its number is above those of its operands."""

    number: int
    operator: str
    type: Type
    operands: tuple["Scalar", ...]
    setting: Any

    @property
    def is_constant(self) -> bool:
        return self.operator == "constant"

    @property
    def is_always_nan(self) -> bool:
        return self.is_constant and self.setting != self.setting


def type_of(dtype: DTypeLike) -> Type:
    return _TYPES.get(np.dtype(dtype).kind, "text")


def needed_by(outputs: Iterable[Scalar]) -> list[Scalar]:
    """Return the `outputs` and all that they are computed from, each after its operands."""
    needed = set(outputs)
    waiting = list(needed)
    while waiting:
        operands = set(waiting.pop().operands) - needed
        needed |= operands
        waiting += operands
    return sorted(needed, key=lambda scalar: scalar.number)


class Program:
    """Makes scalars. One that is asked for twice is made once, so ensembles share features."""

    def __init__(self) -> None:
        self._scalars: dict[Any, Scalar] = {}

    def make(self, operator: str, type_: Type, *operands: Scalar, setting: Any = None) -> Scalar:
        key = (operator, type_, operands, _identity(setting))
        if key not in self._scalars:
            self._scalars[key] = Scalar(len(self._scalars), operator, type_, operands, setting)
        return self._scalars[key]

    def constant(self, value: Any, type_: Type) -> Scalar:
        return self.make("constant", type_, setting=_PYTHON_TYPES[type_](value))

    def arithmetic(self, operator: str, left: Scalar, right: Scalar) -> Scalar:
        if left.is_always_nan or right.is_always_nan:
            return self.constant(np.nan, "float")
        if right.is_constant and right.setting == {"+": 0, "-": 0, "*": 1, "/": 1}.get(operator):
            return left
        return self.make(operator, left.type, left, right)

    def total(self, terms: Sequence[Scalar]) -> Scalar:
        total = terms[0]
        for start in range(1, len(terms), _MOST_ADDED):
            total = self.make("+", total.type, total, *terms[start : start + _MOST_ADDED])
        return total

    def dot(self, operands: Sequence[Scalar], factors: Array) -> Scalar:
        """One operator for many products, which SQL would otherwise share out as columns."""
        parts = chunks_of(len(operands), _MOST_ADDED)
        return self.total(
            [self.make("dot", "float", *operands[x], setting=factors[x]) for x in parts]
        )

    def compare(self, operator: str, left: Scalar, right: Scalar) -> Scalar:
        if left.is_always_nan or right.is_always_nan:
            return self.constant(False, "truth")
        return self.make(operator, "truth", left, right)

    def both(self, left: Scalar, right: Scalar) -> Scalar:
        if left.is_constant:
            return right if left.setting else left
        return self.make("and", "truth", left, right)

    def where(self, condition: Scalar, chosen: Scalar, other: Scalar) -> Scalar:
        if condition.is_constant:
            return chosen if condition.setting else other
        keeps_nan = condition.operator == "is_nan" and condition.operands == (other,)
        if chosen is other or (keeps_nan and chosen.is_always_nan):
            return other
        return self.make("where", other.type, condition, chosen, other)

    def pick(self, place: Scalar, table: Array) -> Scalar:
        return self.make("pick", type_of(table.dtype), place, setting=table)

    def position(self, key: Scalar, keys: Array) -> Scalar:
        """The `keys` must ascend."""
        return self.make("position", "integer", key, setting=keys)

    def bucket(self, value: Scalar, edges: Array) -> Scalar:
        if value.operator == "pick":  # a level's statistic: its bucket is known already
            table = value.setting
            buckets = np.where(np.isnan(table), 0, edges.searchsorted(table) + 1)
            return self.pick(value.operands[0], buckets)
        return self.make("bucket", "integer", value, setting=edges)


def _identity(setting: Any) -> Any:
    if isinstance(setting, np.ndarray):
        return tuple(setting) if setting.dtype == object else (setting.dtype, setting.tobytes())
    return repr(setting) if isinstance(setting, float) else setting  # NaN must equal itself


@dataclass(frozen=True)
class Values:
    """An `Expression`: a scalar for each of a row's values."""

    program: Program
    scalars: tuple[Scalar, ...]

    @property
    def type(self) -> Type:
        return self.scalars[0].type

    def map(self, function: Callable[..., Scalar], *others: Any) -> "Values":
        """Return `function` of each scalar and of those of the `others`, which may be numbers."""
        operands = [self.scalars, *(self._like(other).scalars for other in others)]
        width = max(map(len, operands))
        broadcast = [scalars * width if len(scalars) == 1 else scalars for scalars in operands]
        return self._of(function(*scalars) for scalars in zip(*broadcast, strict=True))

    def apply(self, operator: str, type_: Type | None = None) -> "Values":
        return self.map(lambda x: self.program.make(operator, type_ or x.type, x))

    def __add__(self, other: Any) -> "Values":
        return self._arithmetic("+", other)

    def __sub__(self, other: Any) -> "Values":
        return self._arithmetic("-", other)

    def __mul__(self, other: Any) -> "Values":
        return self._arithmetic("*", other)

    def __truediv__(self, other: Any) -> "Values":
        return self._arithmetic("/", other)

    def __rtruediv__(self, other: Any) -> "Values":
        return self._like(other) / self

    def __floordiv__(self, other: Any) -> "Values":
        return self._arithmetic("//", other)

    def __mod__(self, other: Any) -> "Values":
        if self.type == "float":
            return self - (self / other).floor() * other
        return (self._arithmetic("%", other) + other)._arithmetic("%", other)

    def __lt__(self, other: Any) -> "Values":
        return self._compare("<", other)

    def __le__(self, other: Any) -> "Values":
        return self._compare("<=", other)

    def __gt__(self, other: Any) -> "Values":
        return self._like(other) < self

    def __ge__(self, other: Any) -> "Values":
        return self._like(other) <= self

    def __and__(self, other: Any) -> "Values":
        return self.map(self.program.both, other)

    def __invert__(self) -> "Values":
        return self.apply("not")

    def __neg__(self) -> "Values":
        return self * -1

    def __abs__(self) -> "Values":
        return self.put(self < 0, -self)

    def equals(self, other: Any) -> "Values":
        return self._compare("==", other)

    def minimum(self, other: Any) -> "Values":
        return self.put(self > other, other)._with_nan_of(other)

    def maximum(self, other: Any) -> "Values":
        return self.put(self < other, other)._with_nan_of(other)

    def is_nan(self) -> "Values":
        return self.apply("is_nan", "truth")

    def floor(self) -> "Values":
        return self.apply("floor")

    def exp(self) -> "Values":
        return self.apply("exp")

    def log(self) -> "Values":
        return self.apply("log")

    def astype(self, dtype: DTypeLike) -> "Values":
        cast = self if type_of(dtype) == self.type else self.apply("cast", type_of(dtype))
        return cast.apply("single") if dtype == np.float32 else cast

    def put(self, mask: "Values", value: Any) -> "Values":
        return self.map(lambda old, holds, new: self.program.where(holds, new, old), mask, value)

    def select(self, positions: Any) -> "Values":
        return self._of(self.scalars[position] for position in positions)

    def look_up(self, keys: Array, values: Array, default: Any) -> "Values":
        order = keys.argsort()
        table = np.append(values[order], np.array(default, values.dtype))
        return self.map(lambda x: self.program.pick(self.program.position(x, keys[order]), table))

    def pick_rows(self, table: Array) -> "Values":
        (place,) = self.scalars
        return self._of(self.program.pick(place, column) for column in table.T)

    def matmul(self, matrix: Array) -> "Values":
        return self._of(self.program.dot(self.scalars, column) for column in matrix.T)

    def softmax(self) -> "Values":
        odds = (self - self._greatest()).exp()
        return odds / self._of([self.program.total(odds.scalars)])

    def rescale(self, scale: Any, shift: Any) -> "Values":
        return self * scale + shift

    def argmax(self) -> "Values":
        places = np.arange(len(self.scalars))
        candidates = self._of(self.program.constant(place, "integer") for place in places)
        return candidates.put(self < self._greatest(), len(places))._reduced(Values.minimum)

    def sort(self, n_values: int) -> "Values":
        """By exchanges of neighbours, of which so many rounds sort any row."""
        values = [self.select([k]) for k in range(n_values)]
        for round_ in range(n_values):
            for k in range(round_ % 2, n_values - 1, 2):
                left = values[k]
                right = values[k + 1]
                values[k] = left.put(right < left, right)
                values[k + 1] = right.put(right < left, left)
        return concatenate(values)

    def _greatest(self) -> "Values":
        return self._reduced(lambda left, right: left.put(left < right, right))

    def _reduced(self, function: Callable[["Values", "Values"], "Values"]) -> "Values":
        """Combine the values by halves, which keeps the graph shallow."""
        width = len(self.scalars)
        if width == 1:
            return self
        halves = (range(width // 2), range(width // 2, width))
        return reduce(function, (self.select(half)._reduced(function) for half in halves))

    def _with_nan_of(self, other: Any) -> "Values":
        is_uncertain = isinstance(other, Values) and other.type == "float"
        return self.put(other.is_nan(), np.nan) if is_uncertain else self

    def _arithmetic(self, operator: str, other: Any) -> "Values":
        return self.map(lambda left, right: self.program.arithmetic(operator, left, right), other)

    def _compare(self, operator: str, other: Any) -> "Values":
        return self.map(lambda left, right: self.program.compare(operator, left, right), other)

    def _like(self, value: Any) -> "Values":
        if isinstance(value, Values):
            return value
        return self._of(self.program.constant(item, self.type) for item in np.ravel(value))

    def _of(self, scalars: Iterable[Scalar]) -> "Values":
        return Values(self.program, tuple(scalars))


def concatenate(parts: Sequence[Values]) -> Values:
    return Values(parts[0].program, tuple(scalar for part in parts for scalar in part.scalars))
