"""``gbtrees train``: everything is read and checked before anything is said, fitted or written."""

import csv
import ctypes
import time
from argparse import Namespace
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from gbtrees.backends.dask.spec import CUSTOM, ClusterSpec
from gbtrees.cli.job_file import JobFile, read_job
from gbtrees.cli.output import brief, check_output, counted, listed, naming_output, say
from gbtrees.cli.sheet import (
    UNNAMED,
    Roles,
    Sheet,
    given_roles,
    names_in,
    open_sheet,
    read_arguments,
    read_features,
)
from gbtrees.cli.tasks import TASKS, CommandTask, infer_task
from gbtrees.data.accepts import BOOLEAN, check, integer
from gbtrees.data.cells import level_text
from gbtrees.data.disk.spool import IN_MEMORY_BYTES, SpooledColumn, SpooledFrame
from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.data.inputs.matching import categorical_positions, heading_of, text_positions
from gbtrees.data.inputs.reading import learn_schema
from gbtrees.data.parsing.texts import changed_by_pandas, is_text, match_levels
from gbtrees.data.schema import MARKERS, Schema
from gbtrees.data.slices import PerSlice
from gbtrees.estimators.parameters import ARGUMENTS, Arguments, config_of
from gbtrees.estimators.progress import progress_bar, say_choices
from gbtrees.explain.summary import ID_NAME
from gbtrees.model.model import Model
from gbtrees.model.parameters import read_parameters
from gbtrees.training.dataset import Scorer, TrainingData
from gbtrees.training.launch import launch_fit
from gbtrees.training.listeners import Listener

_MALLOC_OPTIONS = {-3: 1 << 16, -8: 1}  # M_MMAP_THRESHOLD and M_ARENA_MAX, of malloc.h


def train(options: Namespace) -> None:
    job = read_job(options.config, options.set)
    check_output(options.model, [options.data, options.validation, options.config])
    _return_freed_memory(options.data)
    sheet = open_sheet(options.data, names_in(given_roles(options)), options)
    roles = _find_roles(sheet, given_roles(options))
    if options.task:
        task = TASKS[options.task]
        reason = ""
    else:
        task, reason = infer_task(sheet, roles, job.parameters)
    model = _make_arguments(task, job, options.address)
    task.check_roles(roles, model.loss)
    y: Any = task.read_target(sheet, roles)
    arguments = read_arguments(sheet, roles)
    names = _feature_names(sheet, roles)
    X = _infer_features(sheet, names, _declare_columns(sheet, names, model, options.categorical))
    schema = learn_schema(X, model.categorical_features, model.text_features)
    schema = sheet.parser.with_conventions(schema)
    classes = None
    if task.name == "classification" and y.ndim == 1:
        classes = _prepare_classes(sheet, roles, model, y)
    if options.class_order is not None:
        y = _in_order(y, classes, options.class_order)
    if options.validation:
        validation = open_sheet(options.validation, [*schema.names, *names_in(roles)], options)
        arguments |= _read_validation(validation, task, schema, roles, classes)
        sheet.notes += validation.all_notes()
    if options.quiet:
        model.verbose = 0
    else:
        _introduce(sheet, schema, task, reason, classes)
    del schema  # it may list a million ids, as the fit's own is about to
    started = time.monotonic()
    with sheet.naming_lines():
        learned = _fit(model, X, y, arguments)
    _save(learned, model, sheet, roles, options.model)
    if not options.quiet:
        say_choices(learned)
        seconds = time.monotonic() - started
        say(f"Saved {options.model!r}: {counted(len(learned.rounds), 'tree')} in {seconds:.1f} s.")


def _return_freed_memory(path: str) -> None:
    """For a large file, have glibc give every large block back to the system when it is freed.

    By default it keeps them, and the holes that reading leaves would double the peak.
    """
    with suppress(AttributeError, OSError, TypeError):
        if Path(path).is_dir() or Path(path).stat().st_size > IN_MEMORY_BYTES:
            for option, value in _MALLOC_OPTIONS.items():
                ctypes.CDLL(None).mallopt(option, value)


def _fit(model: Arguments, X: Any, y: Any, arguments: dict[str, Any]) -> Model:
    """Do what an estimator's `fit` does. Importing scikit-learn takes longer than most fits."""
    config = config_of(model)
    is_verbose = check("verbose", model.verbose, integer(-1) | BOOLEAN) > 0
    names = RowArguments._fields[:-1]
    given = RowArguments._make([X, y, *map(arguments.get, names[2:]), ""])
    validation = RowArguments._make([*(arguments.get(f"{name}_val") for name in names), "_val"])

    def make_scorer(data: TrainingData, parts: PerSlice[RowArguments]) -> Scorer | None:
        if model.scoring == "loss":
            return None
        from gbtrees.estimators.loading import ESTIMATORS
        from gbtrees.estimators.scoring import scorer_of

        return scorer_of(ESTIMATORS[config.problem.estimator](**config.arguments), data, parts)

    with ExitStack() as stack:

        def open_listeners() -> list[Listener]:
            bar = stack.enter_context(progress_bar(is_verbose))
            return [] if bar is None else [bar]

        return launch_fit(
            config,
            given,
            validation,
            previous=None,
            classes=None,
            make_scorer=make_scorer,
            open_listeners=open_listeners,
        )


def _find_roles(sheet: Sheet, roles: Roles) -> Roles:
    """Return the roles with the file's spelling of each name."""
    roles = {role: list(map(sheet.find, names)) for role, names in roles.items()}
    for role in roles.keys() - {"target"}:
        if both := set(roles[role]) & set(roles["target"]):
            raise ValueError(f"Column {both.pop()!r} is given as both --target and --{role}.")
    return roles


def _make_arguments(task: CommandTask, job: JobFile, address: str | None) -> Any:
    if stray := job.parameters.keys() - vars(ARGUMENTS[task.name]()).keys():
        raise ValueError(f"A {task.name} model has no parameter {listed(sorted(stray))}.")
    model = ARGUMENTS[task.name](**{"verbose": 1} | job.parameters)
    read_parameters(vars(model))
    model.cluster = job.cluster
    if address:  # alone it means all of that scheduler's workers, where BASIC would take one
        model.cluster = replace(job.cluster or ClusterSpec(CUSTOM), address=address)
    return model


def _feature_names(sheet: Sheet, roles: Roles) -> list[str]:
    taken = set(names_in(roles))
    if unnamed := [name for name in sheet.names if UNNAMED.fullmatch(name) and name not in taken]:
        sheet.notes.append(f"Left out columns that have no name: {listed(unnamed)}.")
    names = [name for name in sheet.names if not (name in taken or UNNAMED.fullmatch(name))]
    if not names:
        raise ValueError(f"{sheet.path!r} has no column left to learn from.")
    return names


def _declare_columns(
    sheet: Sheet, names: list[str], model: Any, categorical: list[str]
) -> set[str]:
    """Give the model's parameters the file's spellings, and return the categories and texts."""

    def respell(features: Any) -> Any:
        if not isinstance(features, list):
            return features
        return [sheet.find(entry) if isinstance(entry, str) else entry for entry in features]

    heading = heading_of(names, len(names))
    positions = categorical_positions(respell(model.categorical_features), heading)
    declared = {names[j] for j in positions} | set(map(sheet.find, categorical))
    if declared:
        model.categorical_features = [name for name in names if name in declared]
    if isinstance(model.time_column, str) and sheet.has(model.time_column):
        model.time_column = sheet.find(model.time_column)
    model.text_features = respell(model.text_features)
    return declared | {names[j] for j in text_positions(model.text_features, heading)}


def _infer_features(sheet: Sheet, names: list[str], declared: set[str]) -> Any:
    """Return the columns as a frame, which is on disk if it is large."""
    columns = {}
    for name in names:
        if name in declared:
            values = sheet.parser.declare_column(sheet.cells(name))
        else:
            values = sheet.infer(name, ", or name the column with --categorical or --drop")
            _note_doubts(sheet, name, values)
        columns[name] = sheet.columns[sheet.position(name)]
        if sheet.parser.is_delimited or name in sheet.parser.inferred:
            columns[name] = SpooledColumn.of(values, columns[name].spool)
    changed = {}
    for name, column in columns.items():
        if sheet.parser.is_delimited and is_text(column):
            words = sheet.parser.with_markers_missing(column.load())
            if words.null_count > column.null_count:
                columns[name] = SpooledColumn.of(words, column.spool)
            if levels := changed_by_pandas(words):
                changed[name] = min(levels)
    if changed:  # in Python the model would take those for missing or unseen, without a word
        sheet.notes.append(
            f"To use the model in Python, read {listed(changed)} as written: pandas.read_csv "
            f"would change values such as {brief(next(iter(changed.values())))}."
        )
    return SpooledFrame(names, list(columns.values())).loaded_if_small()


def _note_doubts(sheet: Sheet, name: str, values: pa.ChunkedArray) -> None:
    # The fit itself leaves out ids that are text.
    if not is_text(values) and ID_NAME.search(name) and len(values.unique()) == len(values) > 20:
        sheet.notes.append(f"Column {name!r} looks like an id. --id would leave it out.")
    if word := sheet.parser.strays.get(name):
        reading = "is also read as categories" if is_text(values) else "has blanks"
        sheet.notes.append(f"Column {name!r} {reading}, since it has {sheet.locate(name, word)}.")


def _prepare_classes(sheet: Sheet, roles: Roles, model: Any, y: np.ndarray) -> np.ndarray:
    """Return the classes. The keys of `class_weight`, which a job gives as text, become them."""
    classes = np.unique(y)
    labels = {level_text(label): label for label in classes.tolist()}
    if len(classes) < 2:
        name = roles["target"][0]
        raise ValueError(f"The target {name!r} is {listed(labels.values())} in every row.")
    if doubtful := sorted(MARKERS & labels.keys()):
        sheet.notes.append(f"In the target, {listed(doubtful)} counts as a class, not as missing.")
    if isinstance(model.class_weight, dict):
        keys = match_levels(pa.array(list(model.class_weight), pa.string()), list(labels))
        pairs = zip(keys.to_pylist(), model.class_weight.values(), strict=True)
        model.class_weight = {labels.get(key, key): weight for key, weight in pairs}
    return classes


def _in_order(y: np.ndarray, classes: np.ndarray | None, order: str) -> pd.Categorical:
    """Return the labels as an ordered category. `order` is a line of CSV."""
    if classes is None:
        raise ValueError("--class-order is for one target of classes. Give --set loss=ordinal.")
    (texts,) = csv.reader([order], skipinitialspace=True)
    places = {text.strip(): place for place, text in enumerate(texts)}
    if unlisted := [label for label in classes.tolist() if level_text(label).strip() not in places]:
        raise ValueError(f"--class-order lacks {listed(unlisted)}, which the target holds.")
    ordered = sorted(classes.tolist(), key=lambda label: places[level_text(label).strip()])
    return pd.Categorical(y, ordered, ordered=True)


def _read_validation(
    sheet: Sheet, task: CommandTask, schema: Schema, roles: Roles, classes: np.ndarray | None
) -> dict[str, Any]:
    if task.name != "ranking":
        roles = {role: names for role, names in roles.items() if role != "groups"}
    arguments = read_arguments(sheet, roles)
    arguments["X"] = read_features(sheet, schema, roles)
    arguments["y"] = task.read_target(sheet, roles, classes)
    return {f"{name}_val": value for name, value in arguments.items()}


def _save(learned: Model, model: Arguments, sheet: Sheet, roles: Roles, path: str) -> None:
    """Save the model with what only the command knows: the roles, and how text was written."""
    config = config_of(model)
    features = replace(learned.features, schema=sheet.parser.with_conventions(learned.schema))
    learned = learned.with_same_splits(features=features, task=learned.task._replace(roles=roles))
    arguments = {**config.arguments, "verbose": 0}  # that belongs to this run, not to the model
    with naming_output(path):
        learned.save(path, config.problem.estimator, arguments)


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
    because = f", inferred because {reason}. --task overrides that" if reason else ""
    say(f"Task: {task.name}{among}{because}.")
