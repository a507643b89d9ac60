"""Every choice that a fit made by itself, in words. All of it is read from the model."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from gbtrees.data.display import shortened
from gbtrees.data.schema import Column
from gbtrees.explain.summary import forecast_sentence
from gbtrees.features.kinds.arithmetic import Arithmetic
from gbtrees.features.kinds.calendar import CalendarParts
from gbtrees.features.kinds.codes import CodeTables
from gbtrees.features.kinds.distances import Distances
from gbtrees.features.kinds.newcomers import Newcomers
from gbtrees.features.kinds.ridge import RidgeScores
from gbtrees.features.kinds.statistic import Statistics
from gbtrees.model.model import Model

CONVENTIONS = {"dmy": "day first", "mdy": "month first", "ymd": "year first", ",": "decimal comma"}

_MOST_NAMES = 8
_ROLES = {
    "id": "Left out as ids",
    "vector": "Read as numbers by position",
    "text": "Read word by word",
    "category and number": "Read both as a category and as a number",
}
_TOLERANCES = {
    "text": "Text that cannot be read counts as blank",
    "anything": "Any value that cannot be read counts as blank",
}


def choices_of(model: Model) -> list[str]:
    """Return a sentence for each choice. One that holds for several columns names them all."""
    names = defaultdict(list)
    for column in model.schema.columns:
        for choice in _readings(column):
            names[choice].append(column.name)
    for choice, name in _features(model):
        names[choice].append(name)
    sentences = [f"{choice}: {_listed(of_choice)}." for choice, of_choice in names.items()]
    return sentences + list(filter(None, _training(model)))


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    shown = ", ".join(repr(shortened(name, 48)) for name in names[:_MOST_NAMES])
    n_others = len(names) - _MOST_NAMES
    return f"{shown} and {n_others:,} more" if n_others > 0 else shown


def _readings(column: Column) -> Iterator[str]:
    if column.role in _ROLES:
        yield _ROLES[column.role]
    elif column.kind == "category":
        yield "Read as an ordered category" if column.order else "Read as a category"
    elif column.kind != "number":
        yield "Read as dates" if column.kind == "datetime" else "Read as durations"
    if column.is_id:
        return
    if column.convention in CONVENTIONS:
        yield f"Text is taken to have the {CONVENTIONS[column.convention]}"
    if column.unit:
        yield f"Read in the unit {column.unit!r}"
    if column.zone:
        yield f"Read by the clock of {column.zone}"
    if column.tolerance:
        yield _TOLERANCES[column.tolerance]
    if column.vocabulary == "cased":
        yield "Letter case tells levels apart"


def _features(model: Model) -> Iterator[tuple[str, str]]:
    """Yield each choice of a feature, with the name of that feature or of its column."""
    schema = model.schema
    for block in model.features.blocks:
        if isinstance(block, CodeTables):
            yield "Read both as a number and as a category", schema.names[block.column]
        elif isinstance(block, Newcomers):
            choice = f"{block.share:.0%} of the rows are trained on as if their value were new"
            yield choice, schema.names[block.column]
        elif isinstance(block, CalendarParts):
            for j in block.columns.tolist():
                yield "Calendar parts are added", schema.names[j]
        elif isinstance(block, Statistics) and len(block.columns) > 1:
            yield "Combinations of categories are added", block.describe(schema, 0)
        elif isinstance(block, Arithmetic):
            for feature in range(len(block)):
                yield "Arithmetic is added", block.describe(schema, feature)
        elif isinstance(block, Distances):
            for feature in range(len(block)):
                yield "A test of equality is added", block.describe(schema, feature)
        elif isinstance(block, RidgeScores):
            for j in np.unique([j for f in block.inputs for j in model.features.sources[f]]):
                yield "A linear score is added, which sums", schema.names[j]
    for j in model.features.imputation.columns.tolist():
        yield "Had no blanks in fit, so a blank is estimated from another column", schema.names[j]


def _training(model: Model) -> Iterator[str]:
    record = model.record
    if record.groups_copies:
        yield "Many rows are copies of others, so a row and its copies are held out together."
    if record.has_unseen_folds:
        share = record.parameters.validation_fraction
        yield f"Each member holds out {share:.0%} of the rows, and stops when they gain no more."
    if record.training_link is not None:
        yield "Predictions are scaled, so that those of the training rows add up to their targets."
    yield forecast_sentence(model)
