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
from gbtrees.data.parsing.numbers import read_numbers
from gbtrees.data.schema import UNSEEN, Schema

# The columns that are not features, by the option that names them.
Roles = dict[str, list[str]]
ROLES = ("target", "event", "weight", "groups", "offset", "exposure", "id", "drop")

_SHOWN = 5


def given_roles(options: Any) -> Roles:
    values = {role: getattr(options, role, None) for role in ROLES}
    return {role: v if isinstance(v, list) else [v] for role, v in values.items() if v}


def names_in(roles: Roles) -> list[str]:
    return [name for names in roles.values() for name in names]


def read_features(sheet: Sheet, schema: Schema, roles: Roles) -> pa.Table:
    """Return the model's columns, each read as it was in training."""
    names = schema.names if schema.named else _by_position(sheet, schema, roles)
    _require_columns(sheet, [n for n, c in zip(names, schema.columns, strict=True) if not c.is_id])
    sheet.parser.favours_points &= all(column.convention != "," for column in schema.columns)
    columns = list(map(sheet.conform, names, schema.columns))
    _note_unseen(sheet, schema, columns)
    return pa.table(columns, names=list(schema.names))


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


def _note_unseen(sheet: Sheet, schema: Schema, columns: list[pa.ChunkedArray]) -> None:
    counts = {}
    for column, values in zip(schema.columns, columns, strict=True):
        is_countable = is_text(values) or pa.types.is_integer(values.type)
        if column.kind != "category" or column.text or not is_countable:
            continue
        distinct, sizes = (part.to_pylist() for part in values.value_counts().flatten())
        unseen = {
            value: size
            for value, size in zip(distinct, sizes, strict=True)
            if read_cell(column, value) == UNSEEN
        }
        if n_rows := sum(unseen.values()):
            counts[f"{column.name!r} ({n_rows:,}, as {brief(next(iter(unseen)))})"] = n_rows
    if counts:
        worst = sorted(counts, key=lambda words: -counts[words])
        more = f" and {len(worst) - _SHOWN} more columns" if len(worst) > _SHOWN else ""
        sheet.notes.append(f"Values not seen in training: {', '.join(worst[:_SHOWN])}{more}.")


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
