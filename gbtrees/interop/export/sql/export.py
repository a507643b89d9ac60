"""A whole model as one SELECT."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gbtrees.data.accepts import check, is_listing, one_of
from gbtrees.interop.export.outputs import plain_labels
from gbtrees.interop.export.scalar.model import ScalarModel, express_model
from gbtrees.interop.export.scalar.program import Scalar, needed_by
from gbtrees.interop.export.sql.dialect import Dialect
from gbtrees.interop.export.sql.duckdb import DuckDB
from gbtrees.interop.export.sql.postgresql import PostgreSQL
from gbtrees.interop.export.sql.sqlite import SQLite
from gbtrees.model.model import Model

DIALECTS: dict[str, type[Dialect]] = {cls.name: cls for cls in (DuckDB, PostgreSQL, SQLite)}

_MOST_NESTED = 5  # operators in one expression: SQLite's parser has little room


def export(model: Model, table: Any, dialect_name: Any, keep: Any, rename: Any, offset: Any) -> str:
    """Return the query. The arguments are those of `to_sql`, as the user gave them."""
    path = _names("table", table.split(".") if isinstance(table, str) else table)
    if not (path and all(path)):
        raise ValueError(f"table must name a table or a view; found {table!r}.")
    keep = _names("keep", keep)
    offset_names = _names("offset", () if offset is None else offset)
    if len(offset_names) not in (0, model.task.n_targets):
        raise ValueError(f"offset must name {model.task.n_targets} column(s); found {offset!r}.")
    prefix = "gbtrees_"
    while path[-1].lower().startswith(prefix):
        prefix += "_"
    dialect = DIALECTS[check("dialect", dialect_name, one_of(*DIALECTS))](prefix)
    expressed = express_model(model, offset_names)
    steps = _Steps(dialect, [*expressed.decisions.values(), *expressed.predictions.values()])
    names = _names_in_table(expressed, rename)
    _check_columns(dialect, steps.scalars, names)
    chain = list(steps.write(".".join(map(dialect.identifier, path)), keep, names))
    results = [f"kept{i} AS {dialect.identifier(name)}" for i, name in enumerate(keep)]
    results += _results(dialect, model, expressed, taken=keep)
    definitions = ",\n".join(dialect.definitions() + chain)
    last = f"SELECT * FROM {prefix}step{len(chain) - 1}"
    return f"SELECT\n  {_lines(results)}\nFROM (WITH\n{definitions}\n{last}) AS scored"


def _names(argument: str, names: Any) -> list[str]:
    items = list(names) if is_listing(names) else [names]
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{argument} must be a name, or a list of names; found {names!r}.")
    return items


def _names_in_table(expressed: ScalarModel, rename: Any) -> dict[str, str]:
    names = {column.name: column.name for column in expressed.columns}
    if rename is None:
        return names
    if not (isinstance(rename, Mapping) and all(isinstance(x, str) for x in rename.values())):
        raise TypeError(f"rename must be a dict from names to names; found {rename!r}.")
    if unknown := [name for name in rename if name not in names]:
        raise ValueError(f"rename has {unknown[0]!r}, which is not a column of the model.")
    return names | dict(rename)


def _check_columns(dialect: Dialect, scalars: list[Scalar], names: Mapping[str, str]) -> None:
    """Refuse the columns that this database cannot read."""
    for scalar in scalars:
        if scalar.operator == "words":
            name = scalar.operands[0].setting.column.name
            raise ValueError(
                f"SQL cannot express the text model of column {name!r}. Export to C or ONNX, or "
                "fit with text_features=None."
            )
    read = {names[scalar.setting.column.name] for scalar in scalars if scalar.operator == "input"}
    folded = Counter(map(dialect.identity, read))
    if alike := sorted(name for name in read if folded[dialect.identity(name)] > 1):
        raise ValueError(
            f"{dialect.name} cannot tell apart the columns {alike}. Give them other names in the "
            "table, and pass those as rename."
        )


def _results(
    dialect: Dialect, model: Model, expressed: ScalarModel, taken: Sequence[str]
) -> Iterator[str]:
    """Yield the columns of predictions. A name that is `taken`, in any case, gains underscores."""
    task = model.task
    labels = [0, 1] if task.classes is None or task.is_multilabel else plain_labels(task.classes)
    folded = {name.lower() for name in taken}
    for name, scalar in (expressed.decisions | expressed.predictions).items():
        value = _column_of(scalar)
        if name in expressed.decisions:
            cases = (f"WHEN {k} THEN {dialect.constant(label)}" for k, label in enumerate(labels))
            value = f"CASE {value} {' '.join(cases)} END"
        while name.lower() in folded:
            name += "_"
        folded.add(name.lower())
        yield f"{value} AS {dialect.identifier(name)}"


def _column_of(scalar: Scalar) -> str:
    return f"v{scalar.number}"


def _lines(items: Sequence[str]) -> str:
    return ",\n  ".join(items)


class _Steps:
    """Shares scalars out among subqueries, as an expression cannot name a value to use it twice.

    A scalar is either written into the one expression that uses it, or is a column of the first
    step that has its operands. Later steps pass it on for as long as it is needed.
    """

    def __init__(self, dialect: Dialect, outputs: list[Scalar]) -> None:
        self._dialect = dialect
        self.scalars = needed_by(outputs)
        self._outputs = outputs
        self._first_steps = self._place_columns()

    def write(self, table: str, keep: Sequence[str], names: Mapping[str, str]) -> Iterator[str]:
        """Yield the definition of each step. `names` has the table's name for each column."""
        dialect = self._dialect
        n_steps = max(self._first_steps.values()) + 1
        last_steps = dict.fromkeys(self._outputs, n_steps - 1)
        for scalar, step in self._first_steps.items():
            for column in self._columns_read_by(scalar):
                last_steps[column] = max(last_steps.get(column, 0), step - 1)
        kept = [f"given.{dialect.identifier(name)} AS kept{i}" for i, name in enumerate(keep)]
        source = f"{table} AS given"
        for step in range(n_steps):
            passed = [s for s, first in self._first_steps.items() if first < step <= last_steps[s]]
            computed = [scalar for scalar, first in self._first_steps.items() if first == step]
            columns = kept + [_column_of(scalar) for scalar in passed]
            columns += [
                f"{self._expression(scalar, names)} AS {_column_of(scalar)}" for scalar in computed
            ]
            if len(columns) > dialect.most_columns:
                raise ValueError(
                    f"The model needs {len(columns):,} columns at once, and {dialect.name} has "
                    f"room for {dialect.most_columns:,}. Export to DuckDB, C or ONNX."
                )
            name = f"{dialect.prefix}step{step}"
            source += dialect.joined() + dialect.fence
            yield f"{name} AS (SELECT\n  {_lines(columns)}\nFROM {source})"
            kept = [f"kept{i}" for i in range(len(keep))]
            source = name

    def _place_columns(self) -> dict[Scalar, int]:
        """Return the scalars that are columns, each with the step that computes it."""
        uses = Counter(operand for scalar in self.scalars for operand in scalar.operands)
        for scalar in self.scalars:
            if self._dialect.repeats_operands(scalar):
                uses.update(scalar.operands)
        columns: dict[Scalar, int] = {}
        steps: dict[Scalar, int] = {}  # the first that could hold each scalar's expression
        depths: dict[Scalar, int] = {}
        for scalar in self.scalars:
            # Step 0 reads the user's table. It alone sees the user's names.
            ready = (steps[x] + (x in columns) for x in scalar.operands)
            steps[scalar] = max(ready, default=0 if scalar.operator == "input" else 1)
            nested = (depths[x] for x in scalar.operands if x not in columns)
            depths[scalar] = 1 + max(nested, default=0)
            is_column = scalar.operator in ("input", "trees") or depths[scalar] >= _MOST_NESTED
            is_shared = uses[scalar] > 1 and not scalar.is_constant
            if is_column or is_shared or scalar in self._outputs:
                columns[scalar] = steps[scalar]
        return columns

    def _columns_read_by(self, scalar: Scalar) -> Iterator[Scalar]:
        for operand in scalar.operands:
            if operand in self._first_steps:
                yield operand
            else:
                yield from self._columns_read_by(operand)

    def _expression(self, scalar: Scalar, names: Mapping[str, str]) -> str:
        dialect = self._dialect
        if scalar.operator == "input":
            # Without its table, SQLite would take the name of an absent column for a string.
            value = f"given.{dialect.identifier(names[scalar.setting.column.name])}"
            return dialect.read(value, scalar.setting)
        operands = [
            _column_of(operand)
            if operand in self._first_steps
            else self._expression(operand, names)
            for operand in scalar.operands
        ]
        return dialect.write(scalar, operands)
