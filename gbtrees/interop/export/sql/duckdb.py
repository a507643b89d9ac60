"""DuckDB's SQL.

It takes minutes to plan a model as nested CASEs, and copies a list that is written inside a lambda
for every batch. So all tables are lists in the one row of a subquery, which the steps join.
"""

from typing import ClassVar

import numpy as np

from gbtrees.data.numbers import NUMBER
from gbtrees.data.schema import Column
from gbtrees.interop.export.scalar.forest import Forest
from gbtrees.interop.export.scalar.program import Type
from gbtrees.interop.export.sql.dialect import (
    HAS_ZONE,
    Dialect,
    hexadecimal,
    listed,
    with_base_first,
)
from gbtrees.ops.arrays import Array

_ITEM_TYPES = {"float32": "FLOAT", "float64": "DOUBLE", "int64": "BIGINT", "int32": "INTEGER"}


class DuckDB(Dialect):
    """Version 1.3 or later."""

    name = "duckdb"
    types: ClassVar[dict[Type, str]] = {"integer": "BIGINT", "float": "DOUBLE", "text": "VARCHAR"}
    functions: ClassVar[dict[str, str]] = Dialect.functions | {
        "//": "({} // {})",
        "single": "CAST(CAST({} AS FLOAT) AS DOUBLE)",
        "lower": "translate({}, 'ABCDEFGHIJKLMNOPQRSTUVWXYZ', 'abcdefghijklmnopqrstuvwxyz')",
    }

    def __init__(self, prefix: str) -> None:
        super().__init__(prefix)
        self._columns: list[str] = []
        self._pools: dict[str, list[Array]] = {}  # the small tables of each dtype, end to end
        self._pool_sizes: dict[str, int] = {}
        self._needs_join = False

    def definitions(self) -> list[str]:
        pools = [f"{_list(np.concatenate(x))} AS {name}s" for name, x in self._pools.items()]
        columns = ",\n  ".join(self._columns + pools)
        return [f"{self.prefix}tables AS MATERIALIZED (SELECT\n  {columns}\n)"]

    def joined(self) -> str:
        clause = f", {self.prefix}tables" if self._needs_join else ""
        self._needs_join = False
        return clause

    def first_number(self, text: str) -> str:
        return f"TRY_CAST(regexp_extract({text}, {self.text(NUMBER)}) AS DOUBLE)"

    def is_text(self, value: str) -> str:
        return f"(typeof({value}) = 'VARCHAR' OR typeof({value}) LIKE 'ENUM%')"

    def is_instant(self, value: str) -> str:
        return f"regexp_matches(CAST({value} AS VARCHAR), {HAS_ZONE})"

    def read_number(self, value: str, column: Column) -> str:
        text = f"NULLIF(trim(CAST({value} AS VARCHAR)), '')"
        of_text = f"COALESCE(TRY_CAST({text} AS DOUBLE), CAST(CAST({text} AS BOOLEAN) AS DOUBLE))"
        typed = f"CAST({value} AS DOUBLE)"
        return self.without_nan(f"CASE WHEN {self.is_text(value)} THEN {of_text} ELSE {typed} END")

    def read_seconds(self, value: str, column: Column) -> str:
        text = f"NULLIF(CAST({value} AS VARCHAR), '')"
        if column.kind == "duration":
            return f"COALESCE(TRY_CAST({text} AS DOUBLE), epoch(CAST({text} AS INTERVAL)))"
        instant = f"epoch(CAST({text} AS TIMESTAMPTZ))"
        clock = f"epoch(CAST({text} AS TIMESTAMP))"
        seconds = f"WHEN {self.is_instant(value)} THEN {instant} ELSE {clock}"
        # It would read "01/02/03" as a day of the year 1.
        is_not_iso = f"NOT regexp_matches({text}, '^ *[0-9]{{4}}')"
        refusal = self.refusal(value, column, "a date, or one in ISO form")
        return f"CASE WHEN {is_not_iso} THEN {refusal} {seconds} END"

    def position(self, key: str, keys: Array) -> str:
        if keys.dtype == object:
            separator = next(c for c in map(chr, range(0x7C, 0x110000)) if not _holds(keys, c))
            texts = f"string_split({self.text(separator.join(keys))}, {self.text(separator)})"
            return f"COALESCE(list_position({self._column(texts)}, {key}) - 1, {len(keys)})"
        return f"COALESCE(list_position({self._column(_list(keys))}, {key}) - 1, {len(keys)})"

    def pick(self, place: str, table: Array) -> str:
        pool, start = self._pool(table)
        item = f"{pool}[{start} + {place}]"
        return self.without_nan(f"CAST({item} AS DOUBLE)") if table.dtype.kind == "f" else item

    def bucket(self, value: str, edges: Array) -> str:
        """By a binary search, among edges that are padded to one less than a power of two."""
        n_steps = len(edges).bit_length()
        padded = np.pad(edges, (0, 2**n_steps - 1 - len(edges)), constant_values=np.inf)
        pool, start = self._pool(padded)
        steps = [0, *(2**power for power in reversed(range(n_steps)))]
        is_above = f"CAST({pool}[{start - 1} + below + step] < {value} AS INTEGER)"
        n_below = f"list_reduce({steps}, lambda below, step: below + step * {is_above})"
        return f"CASE WHEN {value} IS NULL THEN 0 ELSE {n_below} + 1 END"

    def trees(self, forest: Forest, buckets: list[str]) -> str:
        tables = with_base_first(forest)
        values = [self._column(_list(logit)) for logit in tables.pop("values").T]
        names = {name: self._column(_list(x.astype(np.int32))) for name, x in tables.items()}
        goes_right = self._column(f"CAST(unhex('{hexadecimal(forest.goes_right)}') AS BIT)")
        bit = f"{names['tests']}[node] + buckets[{names['inputs']}[node]]"
        step = f"lambda node: {names['lefts']}[node] + get_bit({goes_right}, {bit})"
        nodes = names["roots"]
        for _ in range(forest.depths.max()):
            nodes = f"list_transform({nodes}, {step})"
        leaves = f"list_transform({nodes}, lambda node: {names['leaves']}[node])"
        leaves = _bind("buckets", f"CAST([{', '.join(buckets)}] AS INTEGER[])", leaves)
        sums = (
            f"list_reduce(list_transform(leaves, lambda leaf: {logit}[leaf]), lambda a, b: a + b)"
            for logit in values
        )
        return _bind("leaves", leaves, f"[{', '.join(sums)}]")

    def _column(self, expression: str) -> str:
        """Add a column to the row of tables, and return its name."""
        name = f"table{len(self._columns)}"
        self._columns.append(f"{expression} AS {name}")
        self._needs_join = True
        return name

    def _pool(self, table: Array) -> tuple[str, int]:
        """Add a table to the list of its type. Return that list, and the table's first place."""
        table = table if table.dtype.kind == "f" else table.astype(np.int64)
        name = table.dtype.name
        start = self._pool_sizes.get(name, 0)
        self._pools.setdefault(name, []).append(table)
        self._pool_sizes[name] = start + len(table)
        self._needs_join = True
        return f"{name}s", start + 1


def _list(values: Array) -> str:
    return f"CAST('[{listed(values)}]' AS {_ITEM_TYPES[values.dtype.name]}[])"


def _holds(texts: Array, character: str) -> bool:
    return any(character in text for text in texts)


def _bind(name: str, value: str, body: str) -> str:
    """Return `body`, in which `name` stands for a value that is computed once."""
    return f"list_transform([{value}], lambda {name}: {body})[1]"
