"""The features of a training file, with the values that the same columns have in Python."""

from dataclasses import replace
from typing import Any

from gbtrees.cli.messages import brief, listed
from gbtrees.cli.reading.levels import PANDAS_MARKERS
from gbtrees.cli.reading.roles import Roles, names_in
from gbtrees.cli.reading.sheet import Sheet, is_text
from gbtrees.cli.reading.tables import UNNAMED
from gbtrees.data.disk.frame import SpooledColumn, SpooledFrame
from gbtrees.data.inputs.matching import categorical_positions, heading_of, text_positions
from gbtrees.data.parsing.numbers import are_codes
from gbtrees.data.parsing.texts import without_markers
from gbtrees.data.schema import Schema
from gbtrees.explain.summary import ID_NAME


def learn_features(sheet: Sheet, roles: Roles, model: Any, categorical: list[str]) -> Any:
    """Return every column without a role, as a frame that is on disk if it is large.

    The model is told which of them are declared categories.
    """
    names = _feature_names(sheet, roles)
    heading = heading_of(names, len(names))
    declared = {
        names[j] for j in categorical_positions(_found(sheet, model.categorical_features), heading)
    }
    declared |= set(map(sheet.find, categorical))
    if declared:
        model.categorical_features = [name for name in names if name in declared]
    if isinstance(model.time_column, str) and sheet.has(model.time_column):
        model.time_column = sheet.find(model.time_column)
    model.text_features = _found(sheet, model.text_features)
    declared |= {names[j] for j in text_positions(model.text_features, heading)}
    advice = ", or name the column with --categorical or --drop"
    inferred = sheet.infer_all([name for name in names if name not in declared], advice)
    columns, markers = {}, set[str]()
    for name in names:
        values = sheet.categories(name) if name in declared else next(inferred)
        is_as_stored = sheet.lines is None and name not in sheet.parsed
        stored = sheet.stored(name)
        columns[name] = stored if is_as_stored else SpooledColumn.of(values, stored.spool)
        if sheet.lines is not None and values.null_count:
            markers.update(sheet.verbatim(name).filter(values.is_null()).unique().to_pylist())
        # The fit itself leaves out ids that are text.
        if (
            ID_NAME.search(name)
            and not is_text(values)
            and len(values.unique()) == len(values) > 20
        ):
            sheet.notes.append(f"Column {name!r} looks like an id. --id would leave it out.")
    if sheet.lines is not None:
        columns = _with_markers_missing(columns, PANDAS_MARKERS & markers)
        _note_what_pandas_changes(sheet, columns)
    return SpooledFrame(names, list(columns.values())).loaded_if_small()


def with_conventions(schema: Schema, sheet: Sheet) -> Schema:
    """Return the schema of typed columns, knowing how the sheet's text had written them."""
    found = ((j, sheet.parsed[name]) for j, name in enumerate(schema.names) if name in sheet.parsed)
    return schema.with_columns(
        {
            j: replace(schema.columns[j], convention=own.convention, unit=own.unit, zone=own.zone)
            for j, own in found
            if own.kind == schema.columns[j].kind
        }
    )


def _found(sheet: Sheet, features: Any) -> Any:
    """Return a parameter that lists columns, with the file's spelling of each name."""
    if not isinstance(features, list):
        return features
    return [sheet.find(entry) if isinstance(entry, str) else entry for entry in features]


def _feature_names(sheet: Sheet, roles: Roles) -> list[str]:
    taken = set(names_in(roles))
    names = [name for name in sheet.names if name not in taken]
    if unnamed := list(filter(UNNAMED.fullmatch, names)):
        sheet.notes.append(f"Left out columns that have no name: {listed(unnamed)}.")
        names = [name for name in names if name not in unnamed]
    if not names:
        raise ValueError(f"{sheet.path!r} has no column left to learn from.")
    return names


def _with_markers_missing(
    columns: dict[str, SpooledColumn], markers: frozenset[str]
) -> dict[str, SpooledColumn]:
    """A file that writes "NA" for a missing number means that among text too, as pandas assumes.

    A column with empty cells has another way to say so, and there "NA" may be Namibia.
    """
    return columns | {
        name: SpooledColumn.of(without_markers(values.load(), markers), values.spool)
        for name, values in columns.items()
        if markers and is_text(values) and not values.null_count
    }


def _note_what_pandas_changes(sheet: Sheet, columns: dict[str, SpooledColumn]) -> None:
    """In Python the model would take the changed values for missing or unseen, without a word."""
    examples = {}
    for name, values in ((name, own.load()) for name, own in columns.items() if is_text(own)):
        levels = values.drop_null().unique().to_pylist()
        changed = PANDAS_MARKERS.intersection(levels)
        if not changed and levels and are_codes(values):
            changed = frozenset(level for level in levels if level != "0" and level[0] == "0")
        if changed:
            examples[name] = min(changed)
    if examples:
        sheet.notes.append(
            f"To use the model in Python, read {listed(examples)} as written: pandas.read_csv "
            f"would change values such as {brief(next(iter(examples.values())))}."
        )
