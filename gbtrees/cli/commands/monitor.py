"""``gbtrees update``, ``report`` and ``drift``, which follow a model in use."""

from argparse import Namespace
from typing import Any

import pyarrow as pa

from gbtrees.cli.model_rows import open_rows, read_labelled, roles_of, say_notes
from gbtrees.cli.output import (
    check_output,
    counted,
    naming_output,
    write_columns,
    write_text,
)
from gbtrees.cli.sheet import (
    given_roles,
    read_arguments,
    read_features,
)
from gbtrees.cli.tasks import task_of
from gbtrees.data.cells import level_text
from gbtrees.estimators.base import model_of
from gbtrees.estimators.loading import load_estimator
from gbtrees.explain.report.decisions import Costs


def update(options: Namespace) -> None:
    output = options.output or options.model
    check_output(output, [options.data])
    model = load_estimator(options.model)
    task = task_of(type(model).__name__)
    sheet, X, y, arguments = read_labelled(model_of(model), task, options, inherited=["weight"])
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
    say_notes(sheet, options)


def report(options: Namespace) -> None:
    check_output(options.output, [options.model, options.data])
    model = load_estimator(options.model)
    task = task_of(type(model).__name__)
    roles = roles_of(model_of(model), options, inherited=["target", *task.needs])
    sheet = open_rows(options.data, model_of(model), roles, options)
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
    say_notes(sheet, options)


def drift(options: Namespace) -> None:
    check_output(options.output, [options.model, options.data, options.reference])
    model = load_estimator(options.model)
    schema = model_of(model).schema
    roles = given_roles(options)
    reference = None
    if options.reference is not None:
        earlier = open_rows(options.reference, model_of(model), roles, options)
        reference = read_features(earlier, schema, roles)
    sheet = open_rows(options.data, model_of(model), roles, options)
    with sheet.naming_lines():
        frame = model.drift(read_features(sheet, schema, roles), reference=reference)
    table = pa.Table.from_pandas(frame.reset_index().round(4))
    columns = list(zip(table.column_names, table.columns, strict=True))
    write_columns(options.output, [columns], sheet.notes)
    say_notes(sheet, options)
