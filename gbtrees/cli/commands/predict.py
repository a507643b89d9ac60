"""``gbtrees predict``, ``evaluate``, ``report`` and ``drift``: a saved model on a data file."""

import json
from argparse import Namespace
from functools import partial
from typing import Any

import pyarrow as pa

from gbtrees.cli.files import STANDARD_STREAM, check_output, write_bytes
from gbtrees.cli.messages import say
from gbtrees.cli.reading.roles import (
    Roles,
    given_roles,
    names_in,
    notes_of,
    read_arguments,
    read_features,
)
from gbtrees.cli.reading.sheet import Sheet
from gbtrees.cli.reading.tables import open_sheet
from gbtrees.cli.tasks import Columns, scores_of, task_of
from gbtrees.cli.writing import write_columns
from gbtrees.data.disk.sources import with_progress
from gbtrees.estimators.base import model_of
from gbtrees.estimators.loading import load_estimator


def predict(options: Namespace) -> None:
    check_output(options.output, [options.model, options.data])
    model = load_estimator(options.model)
    task, roles = task_of(model), _roles(model, options, ())
    task.check_exposure(roles, model_of(model).task.loss)
    sheet = _open_sheet(model, roles, options)
    method = task.probabilities if options.probabilities else task.predictions
    if options.survival_at:
        method = partial(task.survival, times=options.survival_at)

    def columns_of(batch: Sheet) -> Columns:
        X = read_features(batch, model_of(model).schema, roles)
        ids = [(batch.find(name), batch.as_written(name)) for name in options.id]
        offset = read_arguments(batch, roles)
        with batch.naming_lines():
            found = method(model, X, **offset)
        if options.probabilities and len(found) == 1 and not batch.first_row:
            sheet.notes.append(f"The probabilities are those of {model.classes_.tolist()[1]!r}.")
        return ids + found

    batches = with_progress(sheet.batches(), not options.quiet)
    write_columns(options.output, map(columns_of, batches), sheet.notes)
    _say_notes(sheet, options)


def evaluate(options: Namespace) -> None:
    model = load_estimator(options.model)
    task = task_of(model)
    roles = _roles(model, options, ("target", *task.needs))
    if "target" not in roles:
        raise ValueError("The model was not trained by this command, so name the --target column.")
    task.check_roles(roles, model_of(model).task.loss)
    sheet, X = _open(model, roles, options)
    y = task.read_target(sheet, roles, model_of(model).task.classes)
    with sheet.naming_lines():
        scores = scores_of(model, X, y, **read_arguments(sheet, roles))
    if options.json:
        lines = [json.dumps({"rows": len(sheet)} | scores)]
    else:
        shown = {"rows": str(len(sheet))} | {name: f"{v:.6g}" for name, v in scores.items()}
        lines = [f"{name:{max(map(len, shown))}}  {text}" for name, text in shown.items()]
    write_bytes(STANDARD_STREAM, "".join(f"{line}\n" for line in lines).encode())
    _say_notes(sheet, options)


def report(options: Namespace) -> None:
    check_output(options.output, [options.model, options.data])
    model = load_estimator(options.model)
    task = task_of(model)
    roles = _roles(model, options, ("target", *task.needs))
    sheet, X = _open(model, roles, options)
    # Rows whose target is not known yet get the sections that need none.
    is_scored = bool(options.target) or ("target" in roles and all(map(sheet.has, roles["target"])))
    arguments = {}
    if is_scored:
        task.check_roles(roles, model_of(model).task.loss)
        arguments = read_arguments(sheet, roles) | {
            "y": task.read_target(sheet, roles, model_of(model).task.classes)
        }
    if hasattr(model, "group_column"):
        model.group_column = None  # X has the features only
    with sheet.naming_lines():
        page = model.report(X, **arguments).html
    write_bytes(options.output, page.encode("utf-8", "replace"))
    _say_notes(sheet, options)


def drift(options: Namespace) -> None:
    check_output(options.output, [options.model, options.data, options.reference])
    model, reference = load_estimator(options.model), None
    roles = {role: names for role, names in _roles(model, options, ()).items() if role == "drop"}
    if options.reference is not None:
        reference = _open(model, roles, Namespace(**vars(options) | {"data": options.reference}))[1]
    sheet, X = _open(model, roles, options)
    with sheet.naming_lines():
        frame = model.drift(X, reference=reference).reset_index()
    table = pa.Table.from_pandas(frame.round(4))
    columns = list(zip(table.column_names, table.columns, strict=True))
    write_columns(options.output, [columns], sheet.notes)
    _say_notes(sheet, options)


def _roles(model: Any, options: Namespace, inherited: tuple[str, ...]) -> Roles:
    """Return those given, over the `inherited` ones of training.

    An offset is never just forgotten.
    """
    given = given_roles(options)
    trained = model_of(model).task.roles
    offsets = {"offset", "exposure"}
    if offsets.isdisjoint(given) or offsets <= trained.keys():  # else one stands in for the other
        inherited += tuple(offsets)
    return {role: names for role, names in trained.items() if role in inherited} | given


def _open(model: Any, roles: Roles, options: Namespace) -> tuple[Sheet, Any]:
    sheet = _open_sheet(model, roles, options)
    return sheet, read_features(sheet, model_of(model).schema, roles)


def _open_sheet(model: Any, roles: Roles, options: Namespace) -> Sheet:
    expected = [*model_of(model).schema.names, *names_in(roles)]
    # A row of empty cells has no target to be scored on, but it is owed a prediction.
    return open_sheet(options.data, expected, options, keeps_empty_rows="target" not in roles)


def _say_notes(sheet: Sheet, options: Namespace) -> None:
    for note in () if options.quiet else notes_of(sheet):
        say(note)
