"""A sheet as the arguments of an estimator's methods: the features, and the columns with a role."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gbtrees.cli.messages import brief, listed
from gbtrees.cli.reading.levels import folded
from gbtrees.cli.reading.sheet import Sheet, is_text
from gbtrees.cli.reading.tables import UNNAMED
from gbtrees.data.cells import read_cell
from gbtrees.data.disk.frame import SpooledColumn, SpooledFrame
from gbtrees.data.disk.spool import Spool
from gbtrees.data.parsing.numbers import read_numbers
from gbtrees.data.schema import UNSEEN, Column, Schema

# The columns that are not features, by the option that names them.
Roles = dict[str, list[str]]
ROLES = ("target", "event", "weight", "groups", "offset", "exposure", "id", "drop")

_SHOWN = 5


def given_roles(options: Any) -> Roles:
    values = {role: getattr(options, role, None) for role in ROLES}
    return {role: v if isinstance(v, list) else [v] for role, v in values.items() if v}


def names_in(roles: Roles) -> list[str]:
    return [name for names in roles.values() for name in names]


def read_features(sheet: Sheet, schema: Schema, roles: Roles) -> Any:
    """Return the model's columns, each read as it was in training."""
    names = schema.names if schema.named else _by_position(sheet, schema, roles)
    _require_columns(sheet, [n for n, c in zip(names, schema.columns, strict=True) if not c.is_id])
    sheet.parser.favours_points &= all(column.convention != "," for column in schema.columns)
    spool, columns = Spool(), []
    for name, column in zip(names, schema.columns, strict=True):
        _count_unseen(sheet, column, values := sheet.conform(name, column))
        columns.append(SpooledColumn.of(values, spool))
    return SpooledFrame(schema.names, columns).loaded_if_small()


def _require_columns(sheet: Sheet, names: Sequence[str]) -> None:
    """Case does not count, unless it is all that tells two of `names` apart."""
    wanted = Counter(map(folded, names))
    absent = [
        name
        for name in names
        if not sheet.has(name) or (wanted[folded(name)] > 1 and name not in sheet.names)
    ]
    if not absent:
        return
    others = [name for name in sheet.names if folded(name) not in wanted]
    rest = f" Its other columns are {listed(others)}." if others else ""
    if len(sheet.names) == 1 < len(absent) and sheet.lines is not None:
        rest = f" Its only one is {listed(sheet.names)}, so it may need --separator."
    raise ValueError(f"{sheet.path!r} lacks columns of the model: {listed(absent)}.{rest}")


def _by_position(sheet: Sheet, schema: Schema, roles: Roles) -> Sequence[str]:
    """For a model that was fitted on an array."""
    if all(map(sheet.has, schema.names)):
        return schema.names
    taken = set(map(sheet.find, names_in(roles)))
    names = [name for name in sheet.names if not (name in taken or UNNAMED.fullmatch(name))]
    if len(names) != len(schema.columns):
        raise ValueError(
            f"The model's {len(schema.columns)} columns have no names, so they are matched by "
            f"position, but {sheet.path!r} has {len(names)}. Name any others with --drop."
        )
    readings = read_numbers(pa.chunked_array([names])).values()
    if any(not r.null_count for r in readings) and names != list(map(str, range(len(names)))):
        raise ValueError(f"{sheet.path!r} starts with numbers. Add a line of column names.")
    return names


def _count_unseen(sheet: Sheet, column: Column, values: pa.ChunkedArray) -> None:
    is_countable = is_text(values) or pa.types.is_integer(values.type)
    if column.kind != "category" or column.text or not is_countable:
        return
    for value, size in zip(*(p.to_pylist() for p in values.value_counts().flatten()), strict=True):
        if read_cell(column, value) == UNSEEN:
            n_rows, example = sheet.unseen.get(column.name, (0, value))
            sheet.unseen[column.name] = n_rows + size, example


def notes_of(sheet: Sheet) -> list[str]:
    """Return what the user should hear of, once the sheet has been read."""
    worst = sorted(sheet.unseen.items(), key=lambda item: -item[1][0])
    shown = [f"{name!r} ({n:,}, as {brief(example)})" for name, (n, example) in worst[:_SHOWN]]
    more = f" and {len(worst) - _SHOWN} more columns" if len(worst) > _SHOWN else ""
    return sheet.notes + [f"Values not seen in training: {', '.join(shown)}{more}."] * bool(worst)


def read_quantity(sheet: Sheet, name: str, allows_gaps: bool = False) -> np.ndarray:
    """Finite float64 numbers, and if it `allows_gaps` NaN for a blank."""
    values = sheet.quantities(name)
    values = values if allows_gaps else sheet.complete(name, values)
    if pa.types.is_temporal(values.type) or pa.types.is_nested(values.type):
        raise ValueError(f"Column {name!r} should hold numbers, but is of type {values.type}.")
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.string())  # Arrow's direct cast is not the nearest float
    numbers = values.cast(pa.float64(), safe=False).to_numpy()
    require(
        sheet, name, numbers, ~np.isinf(numbers) if allows_gaps else np.isfinite(numbers), "finite"
    )
    return numbers


def require(sheet: Sheet, name: str, numbers: np.ndarray, is_fine: np.ndarray, words: str) -> None:
    if not is_fine.all():
        row = int(is_fine.argmin())
        raise ValueError(
            f"Column {name!r} must be {words}, but is {numbers[row]:g} in {sheet.place(row)}."
        )


def read_arguments(sheet: Sheet, roles: Roles) -> dict[str, Any]:
    """Return those of `sample_weight`, `groups` and `offset` that `roles` has a column for."""
    arguments = {}
    for name in roles.get("weight", ()):
        weights = arguments["sample_weight"] = read_quantity(sheet, name)
        require(sheet, name, weights, weights >= 0, "0 or more")
    for name in roles.get("groups", ()):
        arguments["groups"] = sheet.complete(name, sheet.infer_labels(name)).to_numpy()
    for name in roles.get("offset", ()):
        arguments["offset"] = read_quantity(sheet, name)
    for name in roles.get("exposure", ()):
        exposures = read_quantity(sheet, name)
        require(sheet, name, exposures, exposures > 0, "above 0")
        arguments["offset"] = arguments.get("offset", 0) + np.log(exposures)
    return arguments
