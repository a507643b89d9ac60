"""How SQL spells each operator of a scalar. NULL stands for NaN, and no truth is ever NULL."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from gbtrees.data.schema import Column
from gbtrees.interop.export.scalar.forest import Forest
from gbtrees.interop.export.scalar.inputs import SPACES, Input
from gbtrees.interop.export.scalar.program import Scalar, Type
from gbtrees.ops.arrays import Array

HAS_ZONE = "':[0-9.]+ *(Z|[+-][0-9:]+) *$'"  # a pattern for the text of a time

_LARGEST_EXPONENT = 700  # PostgreSQL raises an error where a float overflows or underflows


class Dialect(ABC):
    """One database's SQL. An instance writes one query, and collects the tables that it needs."""

    name: ClassVar[str]
    types: ClassVar[dict[Type, str]]
    most_columns: ClassVar[float] = math.inf  # of a subquery
    fence: ClassVar[str] = ""  # ends a subquery that must not be merged into the next
    functions: ClassVar[dict[str, str]] = {
        "//": "({} / {})",
        "%": "({} % {})",
        "<": "COALESCE({} < {}, FALSE)",
        "<=": "COALESCE({} <= {}, FALSE)",
        "==": "COALESCE({} = {}, FALSE)",
        "and": "({} AND {})",
        "not": "(NOT {})",
        "is_nan": "({} IS NULL)",
        "where": "CASE WHEN {} THEN {} ELSE {} END",
        "floor": "floor({})",
    }

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix  # of the names of subqueries, which no table of the user's has

    def definitions(self) -> list[str]:
        """Return the common table expressions that the steps of the query read."""
        return []

    def joined(self) -> str:
        """Return what the FROM of a step needs for the expressions written since the last call."""
        return ""

    def identifier(self, name: str) -> str:
        if not name:
            raise ValueError("SQL has no empty name for a column. Pass another as rename.")
        return '"' + storable(name).replace('"', '""') + '"'

    def identity(self, name: str) -> bytes:
        """Return what counts of a quoted name."""
        return storable(name).encode().lower()

    def text(self, text: str) -> str:
        return "'" + storable(text).replace("'", "''") + "'"

    def number(self, number: float) -> str:
        if math.isnan(number):
            return f"CAST(NULL AS {self.types['float']})"
        return f"CAST('{number!r}' AS {self.types['float']})"

    def constant(self, value: Any) -> str:
        if isinstance(value, bool):
            return str(value).upper()
        if isinstance(value, int):
            return f"({value})" if value < 0 else str(value)
        return self.number(value) if isinstance(value, float) else self.text(value)

    def repeats_operands(self, scalar: Scalar) -> bool:
        """Return whether the operands must be columns, as `write` reads them several times."""
        return scalar.operator in ("/", "exp", "log", "single", "bucket", "position", "trees")

    def write(self, scalar: Scalar, operands: list[str]) -> str:
        """Return an expression that can stand anywhere without parentheses."""
        operator = scalar.operator
        if operator == "constant":
            return self.constant(scalar.setting)
        if operator in self.functions:
            return self.functions[operator].format(*operands)
        if operator in ("+", "-", "*"):
            result = "(" + f" {operator} ".join(operands) + ")"
            return self.without_nan(result) if scalar.type == "float" else result
        if operator == "dot":
            factors = (int(x) if x.is_integer() else x for x in scalar.setting.tolist())
            products = map("{} * {}".format, operands, map(self.constant, factors))
            return self.without_nan(f"({' + '.join(products)})")
        if operator == "/":
            return self._divide(scalar, *operands)
        if operator == "trees":
            return self.trees(scalar.setting, operands)
        (operand,) = operands
        if operator == "cast":
            return self._cast(operand, scalar.operands[0].type, scalar.type)
        if operator == "exp":
            large = f"WHEN {operand} > {_LARGEST_EXPONENT} THEN {self.number(math.inf)}"
            small = f"WHEN {operand} < -{_LARGEST_EXPONENT} THEN {self.number(0.0)}"
            return f"CASE {large} {small} ELSE exp({operand}) END"
        if operator == "log":
            zero = f"WHEN {operand} = 0 THEN {self.number(-math.inf)}"
            return f"CASE WHEN {operand} > 0 THEN ln({operand}) {zero} END"
        if operator == "trim":
            return self.trim(operand)
        if operator == "number_in":
            is_comma = scalar.setting == ","
            plain = (
                "replace(replace({}, '.', ''), ',', '.')" if is_comma else "replace({}, ',', '')"
            )
            return self.first_number(plain.format(operand))
        if operator not in ("position", "pick", "bucket", "item", "element"):
            raise ValueError(f"The operation {operator!r} cannot be exported to {self.name}.")
        return str(getattr(self, operator)(operand, scalar.setting))

    def read(self, value: str, source: Input) -> str:
        """Return one reading of a `value` in the user's table, whatever its type there."""
        column = source.column
        if source.reading == "is_blank":
            return f"({self.blank_as_null(value)} IS NULL)"
        if source.reading == "text":
            return f"CAST({value} AS {self.types['text']})"
        if source.reading == "integer":
            return f"COALESCE(CAST({value} AS {self.types['integer']}), 0)"
        if source.reading == "is_instant":
            return f"COALESCE({self.is_instant(value)}, FALSE)"
        if source.reading == "seconds":
            return self.read_seconds(value, column)
        if column.convention != ",":
            return self.read_number(value, column)
        # The database would take "1.200" for little more than 1.
        refusal = self.refusal(value, column, "a number, as its text had decimal commas in fit")
        number = self.read_number(value, column)
        return f"CASE WHEN {self.is_text(value)} THEN {refusal} ELSE {number} END"

    def refusal(self, value: str, column: Column, expected: str) -> str:
        """Return a float that ends the query with an error about `value`, unless that is NULL."""
        start = self.text(f"Column {column.name!r} must hold {expected}, but holds ")
        return self.failure(f"{start} || CAST({value} AS {self.types['text']})")

    def failure(self, message: str) -> str:
        return f"CAST({message} AS {self.types['float']})"

    def without_nan(self, number: str) -> str:
        return f"NULLIF({number}, 'NaN')"

    def trim(self, text: str) -> str:
        spaces = " || ".join(f"chr({ord(space)})" for space in SPACES)
        return f"trim({text}, {spaces})"

    def item(self, floats: str, place: int) -> str:
        return f"CAST({floats}[{place + 1}] AS {self.types['float']})"

    def element(self, vector: str, place: int) -> str:
        item = f"split_part(translate({vector}, '[]{{}} ', ''), ',', {place + 1})"
        return self.first_number(item)

    def blank_as_null(self, value: str) -> str:
        """A category may be of floats, among which NaN is a blank."""
        is_nan = f"CAST({value} AS {self.types['text']}) IN ('nan', 'NaN')"
        return f"CASE WHEN {is_nan} AND NOT {self.is_text(value)} THEN NULL ELSE {value} END"

    @abstractmethod
    def first_number(self, text: str) -> str: ...
    @abstractmethod
    def is_text(self, value: str) -> str: ...
    @abstractmethod
    def is_instant(self, value: str) -> str: ...
    @abstractmethod
    def read_number(self, value: str, column: Column) -> str: ...
    @abstractmethod
    def read_seconds(self, value: str, column: Column) -> str: ...
    @abstractmethod
    def position(self, key: str, keys: Array) -> str: ...
    @abstractmethod
    def pick(self, place: str, table: Array) -> str: ...
    @abstractmethod
    def bucket(self, value: str, edges: Array) -> str: ...
    @abstractmethod
    def trees(self, forest: Forest, buckets: list[str]) -> str: ...

    def _divide(self, scalar: Scalar, left: str, right: str) -> str:
        divisor = scalar.operands[1]
        if divisor.is_constant and divisor.setting:
            return self.without_nan(f"({left} / {right})")
        by_zero = f"{left} * {self.number(math.inf)}"
        return self.without_nan(f"CASE WHEN {right} = 0 THEN {by_zero} ELSE {left} / {right} END")

    def _cast(self, value: str, old: Type, new: Type) -> str:
        if new == "truth":
            return f"COALESCE({value} <> 0, TRUE)"
        if old == "truth":
            value = f"CAST({value} AS INTEGER)"
        elif new == "integer":
            value = f"trunc({value})"
        return f"CAST({value} AS {self.types[new]})"


def storable(text: str) -> str:
    """Return the text, if a query can hold it."""
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise ValueError(f"SQL cannot hold the text {text!r}, which is not printable Unicode.")
    return text


def listed(values: Array) -> str:
    """Return numbers with commas between them, in the fewest digits that give them back."""
    return ",".join(map(str, values if values.dtype == np.float32 else values.tolist()))


def with_base_first(forest: Forest) -> dict[str, Array]:
    """Return the tables of a walk through arrays that count from 1.

    The base is the leaf of a first tree, so that one sum adds everything in the order of `predict`.
    """
    n_nodes = len(forest.lefts)
    return {
        "roots": np.append(n_nodes, forest.roots) + 1,
        "lefts": np.append(forest.lefts, n_nodes) + 1,
        "inputs": np.append(forest.inputs, 0) + 1,
        "tests": np.append(forest.tests, 0),
        "leaves": np.append(forest.leaves, len(forest.values)) + 1,
        "values": np.vstack([forest.values, forest.base]),
    }


def hexadecimal(bits: Array) -> str:
    return str(np.packbits(bits).tobytes().hex())
