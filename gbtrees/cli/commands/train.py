"""``gbtrees train``: everything is read and checked before anything is said, fitted or written."""

import time
from argparse import Namespace
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from gbtrees.backends.dask.spec import CUSTOM, ClusterSpec
from gbtrees.cli.files import STANDARD_STREAM, check_output, naming_output
from gbtrees.cli.job_file import Job, read_job
from gbtrees.cli.messages import counted, listed, say
from gbtrees.cli.reading.columns import learn_features, with_conventions
from gbtrees.cli.reading.levels import match_levels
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
from gbtrees.cli.tasks import TASKS, CommandTask, infer_task
from gbtrees.data.cells import level_text
from gbtrees.data.inputs.reading import learn_schema
from gbtrees.data.parsing.texts import MARKERS
from gbtrees.data.schema import Schema
from gbtrees.estimators.base import adopt, model_of
from gbtrees.explain.summary import forecast_sentence
from gbtrees.model.parameters import read_parameters


def train(options: Namespace) -> None:
    job, roles = read_job(options.config, options.set), given_roles(options)
    if options.model == STANDARD_STREAM:
        raise ValueError("--model must be a file.")
    check_output(options.model, [options.data, options.validation, options.config])
    sheet = open_sheet(options.data, names_in(roles), options)
    roles = _as_spelled(sheet, roles)
    if options.task:
        task, reason = TASKS[options.task], ""
    else:
        task, reason = infer_task(sheet, roles, job.parameters)
    model = _estimator(task, job)
    task.check_roles(roles, model.loss)
    y, arguments = task.read_target(sheet, roles), read_arguments(sheet, roles)
    X = learn_features(sheet, roles, model, options.categorical)
    schema = with_conventions(
        learn_schema(X, model.categorical_features, model.text_features), sheet
    )
    has_classes = task.name == "classification" and y.ndim == 1
    classes = _prepare_classes(sheet, roles, model, y) if has_classes else None
    if options.validation:
        later = open_sheet(options.validation, [*schema.names, *names_in(roles)], options)
        arguments |= _validation(later, task, schema, roles, classes)
        sheet.notes += notes_of(later)
    if not options.quiet:
        _introduce(sheet, schema, task, reason, classes)
    model.cluster = _cluster(job, options.address)
    with sheet.naming_lines():
        _fit_and_save(model, {"X": X, "y": y} | arguments, sheet, roles, options)


def _fit_and_save(
    model: Any, arguments: dict[str, Any], sheet: Sheet, roles: Roles, options: Namespace
) -> None:
    started = time.monotonic()
    model.verbose = 0 if options.quiet else model.verbose
    model.fit(**arguments)
    model.verbose = 0  # it belongs to this run, not to the model
    learned = model_of(model)
    features = replace(learned.features, schema=with_conventions(learned.schema, sheet))
    adopt(model, learned.with_features(features).annotated(task=learned.task._replace(roles=roles)))
    with naming_output(options.model):
        model.save(options.model)
    if not options.quiet:
        seconds, schema = time.monotonic() - started, model_of(model).schema
        if schema.texts:
            say(f"Learned from the words of {listed([schema.names[j] for j in schema.texts])}.")
        if sentence := forecast_sentence(learned):
            say(sentence)
        if ids := [column.name for column in schema.columns if column.is_id]:
            say(f"Left out columns of ids: {listed(ids)}.")
        say(f"Saved {options.model!r}: {counted(model.n_trees_, 'tree')} in {seconds:.1f} s.")


def _as_spelled(sheet: Sheet, roles: Roles) -> Roles:
    """With the file's spelling of each name."""
    found = {role: list(map(sheet.find, names)) for role, names in roles.items()}
    for role in found.keys() - {"target"}:
        if both := set(found[role]) & set(found["target"]):
            raise ValueError(f"Column {both.pop()!r} is given as both --target and --{role}.")
    return found


def _estimator(task: CommandTask, job: Job) -> Any:
    if stray := job.parameters.keys() - task.parameter_names:
        raise ValueError(f"A {task.name} model has no parameter {listed(sorted(stray))}.")
    model = task.estimator(**{"verbose": 1} | job.parameters)
    read_parameters(vars(model))
    return model


def _cluster(job: Job, address: str | None) -> ClusterSpec | None:
    """An address alone means all of that scheduler's workers, where BASIC would take one."""
    return replace(job.cluster or ClusterSpec(CUSTOM), address=address) if address else job.cluster


def _prepare_classes(sheet: Sheet, roles: Roles, model: Any, y: np.ndarray) -> np.ndarray:
    """Return the classes.

    The keys of `class_weight`, which a job file gives as text, become them.
    """
    classes, name = np.unique(y), roles["target"][0]
    labels = {level_text(label): label for label in classes.tolist()}
    if len(classes) < 2:
        raise ValueError(f"The target {name!r} is {listed(labels.values())} in every row.")
    if doubtful := sorted(MARKERS & labels.keys()):
        sheet.notes.append(f"In the target, {listed(doubtful)} counts as a class, not as missing.")
    if isinstance(model.class_weight, dict):
        keys = match_levels(pa.chunked_array([list(model.class_weight)], pa.string()), [*labels])
        pairs = zip(keys.to_pylist(), model.class_weight.values(), strict=True)
        model.class_weight = {labels.get(key, key): weight for key, weight in pairs}
    return classes


def _validation(
    sheet: Sheet, task: CommandTask, schema: Schema, roles: Roles, classes: np.ndarray | None
) -> dict[str, Any]:
    if task.name != "ranking":
        roles = {role: names for role, names in roles.items() if role != "groups"}
    arguments = read_arguments(sheet, roles)
    arguments["X"] = read_features(sheet, schema, roles)
    arguments["y"] = task.read_target(sheet, roles, classes)
    return {f"{name}_val": value for name, value in arguments.items()}


def _introduce(
    sheet: Sheet, schema: Schema, task: CommandTask, reason: str, classes: np.ndarray | None
) -> None:
    kinds = Counter(column.kind for column in schema.columns)
    say(
        f"Read {counted(len(sheet), 'row')} and {counted(len(schema.columns), 'feature')} "
        f"({', '.join(f'{kind}: {number}' for kind, number in kinds.items())})."
    )
    for note in sheet.notes:
        say(note)
    among = "" if classes is None else f" into {listed(classes.tolist())}"
    because = reason and f", inferred because {reason}. --task overrides that"
    say(f"Task: {task.name}{among}{because}.")
