"""A data file as the rows of a saved model."""

from argparse import Namespace
from typing import Any

from gbtrees.cli.output import say
from gbtrees.cli.sheet import (
    Roles,
    Sheet,
    given_roles,
    names_in,
    open_sheet,
    read_arguments,
    read_features,
)
from gbtrees.cli.tasks import CommandTask
from gbtrees.model.model import Model


def read_labelled(
    model: Model, task: CommandTask, options: Namespace, inherited: list[str]
) -> tuple[Sheet, Any, Any, dict[str, Any]]:
    """Return the sheet of rows whose target is known, their `X` and `y`, and other arguments."""
    roles = roles_of(model, options, inherited=["target", *task.needs, *inherited])
    if "target" not in roles:
        raise ValueError("The model was not trained by this command, so name the --target column.")
    task.check_roles(roles, model.task.loss)
    sheet = open_rows(options.data, model, roles, options)
    X = read_features(sheet, model.schema, roles)
    y = task.read_target(sheet, roles, model.task.classes)
    with sheet.naming_lines():
        return sheet, X, y, read_arguments(sheet, roles)


def roles_of(model: Model, options: Namespace, inherited: list[str]) -> Roles:
    """Return those given, over the `inherited` ones of training. An offset is never forgotten."""
    given = given_roles(options)
    trained = model.task.roles
    offsets = {"offset", "exposure"}
    if offsets.isdisjoint(given) or offsets <= trained.keys():  # else one stands in for the other
        inherited = [*inherited, *offsets]
    return {role: names for role, names in trained.items() if role in inherited} | given


def open_rows(path: str, model: Model, roles: Roles, options: Namespace) -> Sheet:
    expected = [*model.schema.names, *names_in(roles)]
    # A row of empty cells has no target to be scored on, but it is owed a prediction.
    return open_sheet(path, expected, options, keeps_empty_rows="target" not in roles)


def say_notes(sheet: Sheet, options: Namespace) -> None:
    if not options.quiet:
        for note in sheet.all_notes():
            say(note)
