"""The commands that take a saved model and a data file, such as ``predict`` and ``update``."""

import json
from argparse import Namespace
from functools import partial
from typing import Any

import pyarrow as pa

from gbtrees.cli.output import (
    STANDARD_STREAM,
    check_output,
    counted,
    naming_output,
    say,
    write_columns,
    write_text,
)
from gbtrees.cli.sheet import (
    Roles,
    Sheet,
    given_roles,
    names_in,
    open_sheet,
    read_arguments,
    read_features,
)
from gbtrees.cli.tasks import Columns, scores_of, task_of
from gbtrees.data.cells import level_text
from gbtrees.data.disk.sources import with_progress
from gbtrees.estimators.base import model_of
from gbtrees.estimators.loading import load_estimator
from gbtrees.explain.report.decisions import Costs


def predict(options: Namespace) -> None:
    check_output(options.output, [options.model, options.data])
    model = load_estimator(options.model)
    task = task_of(model)
    roles = _roles(model, options, inherited=[])
    task.check_exposure(roles, model_of(model).task.loss)
    sheet = _open_sheet(options.data, model, roles, options)
    method = task.probabilities if options.probabilities else task.predictions
    if options.survival_at:
        method = partial(task.survival, times=options.survival_at)

    def predict_batch(batch: Sheet) -> Columns:
        X = read_features(batch, model_of(model).schema, roles)
        ids = [(batch.find(name), batch.as_written(name)) for name in options.id]
        with batch.naming_lines():
            arguments = read_arguments(batch, roles)
            predictions = method(model, X, **arguments)
            additions = []
            if options.interval is not None:
                additions += task.intervals(model, X, options.interval, **arguments)
            if options.quantile or options.exceeds:
                asked = {"quantiles": options.quantile, "limits": options.exceeds}
                additions += task.distribution(model, X, **asked, **arguments)
            if options.reasons is not None:
                additions += task.reasons(model, X, options.reasons, **arguments)
        if options.probabilities and len(predictions) == 1 and not batch.first_row:
            sheet.notes.append(f"The probabilities are those of {model.classes_.tolist()[1]!r}.")
        return ids + predictions + additions

    batches = with_progress(sheet.batches(), not options.quiet)
    write_columns(options.output, map(predict_batch, batches), sheet.notes)
    _say_notes(sheet, options)


def evaluate(options: Namespace) -> None:
    model = load_estimator(options.model)
    sheet, X, y, arguments = _read_labelled(model, options, inherited=[])
    with sheet.naming_lines():
        scores = scores_of(model, X, y, **arguments)
    if options.json:
        lines = [json.dumps({"rows": len(sheet)} | scores, default=float)]
    else:
        shown = {"rows": str(len(sheet))} | {name: f"{score:.6g}" for name, score in scores.items()}
        lines = [f"{name:{max(map(len, shown))}}  {text}" for name, text in shown.items()]
    write_text(STANDARD_STREAM, "\n".join(lines) + "\n")
    _say_notes(sheet, options)


def update(options: Namespace) -> None:
    output = options.output or options.model
    check_output(output, [options.data])
    model = load_estimator(options.model)
    sheet, X, y, arguments = _read_labelled(model, options, inherited=["weight"])
    with sheet.naming_lines():
        model.partial_fit(X, y, **arguments)
    with naming_output(output):
        model.save(output)
    batch = model.stream_.iloc[-1]
    metric = model_of(model).task.loss_class.metric_name
    frozen = "" if batch["is_refit"] else f", and the frozen model's {batch['frozen_loss']:.4g}"
    sheet.notes.append(
        f"Learned {counted(batch['rows'], 'row')} and wrote {output!r}. Their {metric} "
        f"was {batch['loss']:.4g} beforehand{frozen}."
    )
    _say_notes(sheet, options)


def report(options: Namespace) -> None:
    check_output(options.output, [options.model, options.data])
    model = load_estimator(options.model)
    task = task_of(model)
    roles = _roles(model, options, inherited=["target", *task.needs])
    sheet = _open_sheet(options.data, model, roles, options)
    X = read_features(sheet, model_of(model).schema, roles)
    # Rows whose target is not known yet get the sections that need none.
    arguments: dict[str, Any] = {}
    if options.target or ("target" in roles and all(map(sheet.has, roles["target"]))):
        task.check_roles(roles, model_of(model).task.loss)
        arguments = read_arguments(sheet, roles)
        arguments["y"] = task.read_target(sheet, roles, model_of(model).task.classes)
    model.group_column = None  # X has the features only
    if options.costs is not None:
        arguments["costs"] = Costs(*options.costs)._asdict()
    if options.positive is not None:
        labels = {level_text(label).lower(): label for label in model_of(model).task.labels}
        arguments["positive"] = labels.get(options.positive.lower(), options.positive)
    with sheet.naming_lines():
        write_text(options.output, model.report(X, **arguments).html)
    _say_notes(sheet, options)


def drift(options: Namespace) -> None:
    check_output(options.output, [options.model, options.data, options.reference])
    model = load_estimator(options.model)
    schema = model_of(model).schema
    roles = given_roles(options)
    reference = None
    if options.reference is not None:
        earlier = _open_sheet(options.reference, model, roles, options)
        reference = read_features(earlier, schema, roles)
    sheet = _open_sheet(options.data, model, roles, options)
    with sheet.naming_lines():
        frame = model.drift(read_features(sheet, schema, roles), reference=reference)
    table = pa.Table.from_pandas(frame.reset_index().round(4))
    columns = list(zip(table.column_names, table.columns, strict=True))
    write_columns(options.output, [columns], sheet.notes)
    _say_notes(sheet, options)


def _read_labelled(
    model: Any, options: Namespace, inherited: list[str]
) -> tuple[Sheet, Any, Any, dict[str, Any]]:
    """Return the sheet of rows whose target is known, their `X` and `y`, and other arguments."""
    task = task_of(model)
    roles = _roles(model, options, inherited=["target", *task.needs, *inherited])
    if "target" not in roles:
        raise ValueError("The model was not trained by this command, so name the --target column.")
    task.check_roles(roles, model_of(model).task.loss)
    sheet = _open_sheet(options.data, model, roles, options)
    X = read_features(sheet, model_of(model).schema, roles)
    y = task.read_target(sheet, roles, model_of(model).task.classes)
    with sheet.naming_lines():
        return sheet, X, y, read_arguments(sheet, roles)


def _roles(model: Any, options: Namespace, inherited: list[str]) -> Roles:
    """Return those given, over the `inherited` ones of training. An offset is never forgotten."""
    given = given_roles(options)
    trained = model_of(model).task.roles
    offsets = {"offset", "exposure"}
    if offsets.isdisjoint(given) or offsets <= trained.keys():  # else one stands in for the other
        inherited = [*inherited, *offsets]
    return {role: names for role, names in trained.items() if role in inherited} | given


def _open_sheet(path: str, model: Any, roles: Roles, options: Namespace) -> Sheet:
    expected = [*model_of(model).schema.names, *names_in(roles)]
    # A row of empty cells has no target to be scored on, but it is owed a prediction.
    return open_sheet(path, expected, options, keeps_empty_rows="target" not in roles)


def _say_notes(sheet: Sheet, options: Namespace) -> None:
    if not options.quiet:
        for note in sheet.all_notes():
            say(note)
