"""PostgreSQL's SQL.

Trees are arrays that a subquery walks. As nested CASEs they would run no faster, and on a large
table the server would first spend minutes compiling them.
"""

import json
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
    storable,
    with_base_first,
)
from gbtrees.ops.arrays import Array

_LONGEST_NAME = 63  # bytes


class PostgreSQL(Dialect):
    """Version 12 or later."""

    name = "postgresql"
    types: ClassVar[dict[Type, str]] = {"integer": "BIGINT", "float": "FLOAT8", "text": "TEXT"}
    most_columns = 1664
    fence = " OFFSET 0"
    functions: ClassVar[dict[str, str]] = Dialect.functions | {
        "single": "CAST(CAST({} AS REAL) AS FLOAT8)",
        "lower": 'lower({} COLLATE "C")',
    }

    def identity(self, name: str) -> bytes:
        return storable(name).encode()[:_LONGEST_NAME]

    def text(self, text: str) -> str:
        """Only in a string that starts with E is a backslash the same under every setting."""
        literal = super().text(text)
        return "E" + literal.replace("\\", "\\\\") if "\\" in text else literal

    def trim(self, text: str) -> str:
        return f"b{super().trim(text)}"

    def first_number(self, text: str) -> str:
        return f"CAST(substring({text} FROM {self.text(NUMBER)}) AS FLOAT8)"

    def is_text(self, value: str) -> str:
        return f"(pg_typeof({value}) = ANY (CAST('{{text,varchar,bpchar}}' AS REGTYPE[])))"

    def is_instant(self, value: str) -> str:
        has_zone = f"CAST({value} AS TEXT) ~ {HAS_ZONE}"
        return f"(pg_typeof({value}) = CAST('timestamptz' AS REGTYPE) OR {has_zone})"

    def read_number(self, value: str, column: Column) -> str:
        """By way of text, which is the one type that both numbers and booleans can be cast to."""
        text = f"CAST({value} AS TEXT)"
        words = "WHEN 'true' THEN 1 WHEN 'false' THEN 0 WHEN '' THEN NULL"
        folded = f'lower({text} COLLATE "C")'
        return self.without_nan(f"CASE {folded} {words} ELSE CAST({text} AS FLOAT8) END")

    def read_seconds(self, value: str, column: Column) -> str:
        text = f"NULLIF(CAST({value} AS TEXT), '')"
        if column.kind == "duration":
            return f"CAST(extract(epoch FROM CAST({text} AS INTERVAL)) AS FLOAT8)"
        instant = f"extract(epoch FROM CAST({text} AS TIMESTAMPTZ))"
        clock = f"extract(epoch FROM CAST({text} AS TIMESTAMP))"
        seconds = f"WHEN {self.is_instant(value)} THEN {instant} ELSE {clock}"
        # It would read "01/02/2024" by the server's order of day and month.
        is_not_iso = f"{self.is_text(value)} AND {text} !~ '^ *[0-9]{{4}}'"
        refusal = self.refusal(value, column, "a date, or one in ISO form")
        return f"CAST(CASE WHEN {is_not_iso} THEN {refusal} {seconds} END AS FLOAT8)"

    def position(self, key: str, keys: Array) -> str:
        if keys.dtype.kind == "f":
            return f"COALESCE(array_position({_array(keys)}, {key}) - 1, {len(keys)})"
        places = {storable(str(item)): place for place, item in enumerate(keys.tolist())}
        mapping = self.text(json.dumps(places, ensure_ascii=False, separators=(",", ":")))
        place = f"CAST({mapping} AS JSONB) ->> CAST({key} AS TEXT)"
        return f"COALESCE(CAST({place} AS BIGINT), {len(keys)})"

    def pick(self, place: str, table: Array) -> str:
        item = f"({_array(table)})[{place} + 1]"
        if table.dtype.kind == "f":
            return self.without_nan(f"CAST({item} AS FLOAT8)")
        return f"CAST({item} AS BIGINT)"

    def bucket(self, value: str, edges: Array) -> str:
        """`width_bucket` counts the bounds that a value reaches, and not those that it passes."""
        bounds = np.append(-np.inf, np.nextafter(edges[edges < np.inf], np.inf))
        return f"COALESCE(width_bucket({value}, {_array(bounds)}), 0)"

    def trees(self, forest: Forest, buckets: list[str]) -> str:
        tables = with_base_first(forest)
        shared = [f"{_array(tables[name])} AS {name}" for name in ("lefts", "inputs", "tests")]
        shared.append(f"X'{hexadecimal(forest.goes_right)}' AS goes_right")
        step = "lefts[node] + get_bit(goes_right, tests[node] + buckets[inputs[node]])"
        nodes = f"SELECT unnest({_array(tables['roots'])}) AS node"
        for _ in range(forest.depths.max()):
            nodes = f"SELECT {step} AS node FROM ({nodes} OFFSET 0) AS walk"
        leaves = f"SELECT ({_array(tables['leaves'])})[node] AS leaf FROM ({nodes}) AS walk"
        sums = ", ".join(f"sum(({_array(logit)})[leaf])" for logit in tables["values"].T)
        row = f"SELECT CAST(ARRAY[{', '.join(buckets)}] AS INTEGER[]) AS buckets OFFSET 0"
        return (
            f"(SELECT (SELECT ARRAY[{sums}] FROM ({leaves} OFFSET 0) AS reached) "
            f"FROM ({row}) AS this_row, (SELECT {', '.join(shared)}) AS trees)"
        )


def _array(values: Array) -> str:
    if values.dtype.kind == "f":
        type_ = "REAL" if values.dtype == np.float32 else "FLOAT8"
    else:
        type_ = "INTEGER" if abs(values).max() < 2**31 else "BIGINT"
    return f"CAST('{{{listed(values)}}}' AS {type_}[])"
