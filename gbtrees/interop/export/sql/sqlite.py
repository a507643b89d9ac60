"""SQLite's SQL.

It has no arrays, so a tree is a nested CASE, and a table is a blob of numbers of one width. It has
no float32 either, so a recursive subquery rounds the sum after each tree, as `predict` does.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import ClassVar

import numpy as np

from gbtrees.data.schema import Column
from gbtrees.interop.export.scalar.forest import Forest
from gbtrees.interop.export.scalar.inputs import Input
from gbtrees.interop.export.scalar.program import Scalar, Type
from gbtrees.interop.export.sql.dialect import Dialect, storable
from gbtrees.ops.arrays import Array

_SINGLE = "({0} * 536870913.0 - ({0} * 536870913.0 - {0}))"  # Veltkamp's rounding, by 2**29 + 1
_LEAF_BITS = 46  # of the largest leaf, as a whole number
_LOGIT_WIDTH = 24
_CHARACTER_SIZE = "length(CAST(' ' AS BLOB))"  # 2 in a database of UTF-16
# The parser has room for about twelve nested CASEs, and the user's own query needs some of it.
_SEARCH_DEPTH = 3
_TREE_DEPTH = 4


class SQLite(Dialect):
    """Version 3.38 or later, with the mathematical functions."""

    name = "sqlite"
    types: ClassVar[dict[Type, str]] = {"integer": "INTEGER", "float": "REAL", "text": "TEXT"}
    most_columns = 2000
    fence = " LIMIT -1 OFFSET 0"
    functions: ClassVar[dict[str, str]] = Dialect.functions | {
        "single": _SINGLE,
        "lower": "lower({})",
    }

    def __init__(self, prefix: str) -> None:
        super().__init__(prefix)
        self._definitions: list[str] = []

    def definitions(self) -> list[str]:
        return self._definitions

    def number(self, number: float) -> str:
        return "NULL" if math.isnan(number) else f"({_digits(number)})"

    def repeats_operands(self, scalar: Scalar) -> bool:
        return scalar.operator in ("item", "number_in") or super().repeats_operands(scalar)

    def failure(self, message: str) -> str:
        """A query cannot raise an error of its own, but that for a bad path quotes the path."""
        return f"json_extract('{{}}', {message})"

    def without_nan(self, number: str) -> str:
        return number  # it makes NULL of NaN by itself

    def blank_as_null(self, value: str) -> str:
        return value

    def trim(self, text: str) -> str:
        return super().trim(text).replace("chr(", "char(")

    def item(self, floats: str, place: int) -> str:
        return f"CAST(substr({floats}, {place * _LOGIT_WIDTH + 1}, {_LOGIT_WIDTH}) AS REAL)"

    def read(self, value: str, source: Input) -> str:
        if source.reading in ("integer", "is_blank") and source.column.kind == "number":
            value = f"NULLIF({value}, '')"  # as a blank is imported from a CSV file
        return super().read(value, source)

    def element(self, vector: str, place: int) -> str:
        return f"CAST(json_extract(NULLIF({vector}, ''), '$[{place}]') AS REAL)"

    def first_number(self, text: str) -> str:
        """It has no patterns, but a cast reads as much of a text as is a number."""
        start = "min(" + ", ".join(f"instr({text} || '{d}', '{d}')" for d in range(10)) + ")"
        signs = " ".join(
            f"WHEN substr({text}, 1, start - 1) GLOB '*{sign}' THEN '{sign}'"
            for sign in ("-.", ".", "-")
        )
        number = f"CAST(CASE {signs} ELSE '' END || substr({text}, start) AS REAL)"
        return f"(SELECT {number} FROM (SELECT {start} AS start) WHERE start <= length({text}))"

    def is_text(self, value: str) -> str:
        return f"(typeof({value}) = 'text' AND {value} <> '')"

    def is_instant(self, value: str) -> str:
        return f"({_is_number(value)} OR substr({value}, 11) GLOB '*[Z+-]*')"

    def read_number(self, value: str, column: Column) -> str:
        """A cast alone would make 0 of any text that is not a number."""
        words = (
            "WHEN 'true' THEN 1.0 WHEN 'false' THEN 0.0 WHEN '' THEN NULL WHEN 'nan' THEN NULL "
            f"ELSE {self.refusal(value, column, 'a number')}"
        )
        other = f"CASE lower(trim({value})) {words} END"
        return f"CASE WHEN {_is_number(value)} THEN CAST({value} AS REAL) ELSE {other} END"

    def read_seconds(self, value: str, column: Column) -> str:
        is_date = column.kind == "datetime"
        text = value if is_date else f"('1970-01-01 ' || {value})"
        # Its own functions would round a time to milliseconds.
        whole = f"unixepoch(substr({text}, 1, 19) || ltrim(substr({text}, 20), '.0123456789'))"
        has_fraction = f"substr({text}, 20, 1) = '.'"
        fraction = f"CASE WHEN {has_fraction} THEN CAST(substr({text}, 20) AS REAL) ELSE 0.0 END"
        of_text = f"CASE WHEN {has_fraction} THEN {whole} ELSE unixepoch({text}) END + {fraction}"
        expected = "a date in ISO form, or seconds since 1970" if is_date else "seconds"
        refusal = self.refusal(f"NULLIF({value}, '')", column, expected)
        number = f"WHEN {_is_number(value)} THEN CAST({value} AS REAL)"
        return f"CASE {number} ELSE COALESCE({of_text}, {refusal}) END"

    def position(self, key: str, keys: Array) -> str:
        items = [storable(x) if isinstance(x, str) else x for x in keys.tolist()]
        listing = self.text(json.dumps(items, ensure_ascii=False, separators=(",", ":")))
        name = f"{self.prefix}keys{len(self._definitions)}"
        self._definitions.append(
            f"{name} AS MATERIALIZED (SELECT key, value FROM json_each({listing}))"
        )
        return f"COALESCE((SELECT key FROM {name} WHERE value = +{key}), {len(keys)})"

    def pick(self, place: str, table: Array) -> str:
        if table.dtype.kind != "f":
            return _pick(place, list(map(str, table.astype(np.int64).tolist())), "INTEGER")
        texts = ["" if math.isnan(number) else _digits(number) for number in table.tolist()]
        return _pick(place, texts, "REAL")

    def bucket(self, value: str, edges: Array) -> str:
        buckets = [str(bucket) for bucket in range(1, len(edges) + 2)]
        search = _search(buckets, lambda last: f"{value} <= {self.number(float(edges[last]))}")
        return f"CASE WHEN {value} IS NULL THEN 0 ELSE {search} END"

    def trees(self, forest: Forest, buckets: list[str]) -> str:
        """Each step finds one tree's leaf, and adds that of the step before."""
        unit = 2.0 ** (math.frexp(float(abs(forest.values).max()))[1] - _LEAF_BITS)
        values = np.rint(forest.values.astype(np.float64) / unit).astype(np.int64)
        values = np.vstack([values, np.zeros_like(values[0])])  # for the first step
        cases = _TreeCases(forest, buckets)
        leaf = _search([cases.of(root) for root in forest.roots.tolist()], "tree <= {}".format)
        sums = [f"sum{k}" for k in range(len(forest.base))]
        added = [
            f"{_SINGLE.format(total)} + {self.pick('leaf', logit)} * {self.number(unit)}"
            for total, logit in zip(sums, values.T, strict=True)
        ]
        start = ["0", str(len(forest.values)), *map(self.number, forest.base.tolist())]
        result = " || ".join(f"printf('%{_LOGIT_WIDTH}.15e', {_SINGLE.format(x)})" for x in sums)
        n_trees = len(forest.roots)
        return (
            f"(WITH RECURSIVE sums(tree, leaf, {', '.join(sums)}) AS (SELECT {', '.join(start)} "
            f"UNION ALL SELECT tree + 1, {leaf}, {', '.join(added)} FROM sums "
            f"WHERE tree <= {n_trees}) SELECT {result} FROM sums WHERE tree > {n_trees})"
        )


class _TreeCases:
    """Writes the CASE that gives the leaf of a tree."""

    def __init__(self, forest: Forest, buckets: list[str]) -> None:
        self._forest = forest
        self._buckets = buckets
        self._lefts = forest.lefts.tolist()
        self._conditions: dict[tuple[int, int], str] = {}
        self._sizes = [1] * len(self._lefts)  # the leaves beneath each node
        for node in np.flatnonzero(~forest.is_leaf)[::-1].tolist():
            self._sizes[node] = self._sizes[self._lefts[node]] + self._sizes[self._lefts[node] + 1]

    def of(self, node: int, depth: int = 1) -> str:
        """Return the expression for a subtree, in a CASE that is nested so deep."""
        *branches, (_, last) = self._branches(node, depth)
        whens = (f"WHEN {' AND '.join(conditions)} THEN {leaf}" for conditions, leaf in branches)
        return f"CASE {' '.join(whens)} ELSE {last} END" if branches else last

    def _branches(self, node: int, depth: int) -> Iterator[tuple[list[str], str]]:
        """Yield conditions with their results. The first that holds counts, and the last has none.

        Only the smaller side of each split is nested, so a long chain of splits is one CASE.
        """
        while (left := self._lefts[node]) != node:
            is_left_smaller = self._sizes[left] <= self._sizes[left + 1]
            condition = ("" if is_left_smaller else "NOT ") + self._goes_left(node)
            smaller = left if is_left_smaller else left + 1
            if depth < _TREE_DEPTH:
                yield [condition], self.of(smaller, depth + 1)
            else:
                yield from (([condition, *more], x) for more, x in self._branches(smaller, depth))
            node = left + 1 if is_left_smaller else left
        yield [], str(self._forest.leaves[node])

    def _goes_left(self, node: int) -> str:
        forest = self._forest
        key = (int(forest.inputs[node]), int(forest.tests[node]))
        if key not in self._conditions:
            place, test = key
            goes_right = forest.goes_right[test : test + forest.n_buckets[place]]
            self._conditions[key] = _membership(self._buckets[place], ~goes_right)
        return self._conditions[key]


def _membership(bucket: str, is_member: Array) -> str:
    members = np.flatnonzero(is_member)
    if len(members) and members[-1] == len(members) - 1:
        return f"{bucket} <= {members[-1]}"
    if len(members) and members[-1] - members[0] == len(members) - 1:
        return f"{bucket} BETWEEN {members[0]} AND {members[-1]}"
    flags = (is_member + ord("0")).astype(np.uint8).tobytes().decode()
    return f"substr('{flags}', {bucket} + 1, 1) = '1'"


def _search(results: Sequence[str], is_up_to: Callable[[int], str]) -> str:
    """Return a CASE that gives the first of the `results` whose place passes `is_up_to`."""
    n_branches = math.ceil(len(results) ** (1 / _SEARCH_DEPTH)) + 1

    def among(places: range) -> str:
        if len(places) == 1:
            return results[places[0]]
        size = -(-len(places) // n_branches)
        *parts, last = (places[start : start + size] for start in range(0, len(places), size))
        whens = (f"WHEN {is_up_to(part[-1])} THEN {among(part)}" for part in parts)
        return f"CASE {' '.join(whens)} ELSE {among(last)} END"

    return among(range(len(results)))


def _pick(place: str, texts: list[str], type_: str) -> str:
    """An empty text gives NULL. Only in a blob is a place found without reading up to it."""
    width = max(max(map(len, texts)), 1)
    items = "".join(text.ljust(width) for text in texts)
    size = f"{width} * {_CHARACTER_SIZE}"
    item = f"substr(CAST('{items}' AS BLOB), {place} * {size} + 1, {size})"
    if "" in texts:
        item = f"NULLIF(rtrim({item}), '')"
    return f"CAST({item} AS {type_})"


def _digits(number: float) -> str:
    """Its parser may miss the nearest float by a bit, unless it has more digits than are needed."""
    if math.isinf(number):
        return "9e999" if number > 0 else "-9e999"
    return repr(number) if Decimal(repr(number)) == Decimal(number) else f"{number:.18e}"


def _is_number(value: str) -> str:
    """The comparison converts a text that is wholly a number."""
    return f"{value} = CAST({value} AS NUMERIC)"
