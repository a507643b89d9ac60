"""The parts of a model file's header that say what it predicts, and how its estimator was made."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from gbtrees.data.accepts import POSITIVE, check
from gbtrees.data.stored import labels_from_dict, labels_to_dict, require_sound
from gbtrees.model.file.container import FormatError
from gbtrees.model.parameters import read_variants
from gbtrees.tasks.conventions import Conventions
from gbtrees.tasks.kappa import CutPoints, are_ranks
from gbtrees.tasks.losses.custom import CUSTOM
from gbtrees.tasks.task import Task, find_loss

CROSS_FIT = "CrossFit"
# What unsound data makes the code that reads it raise.
FAULTS = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
# Where to connect and where to write are for whoever runs a fit to choose, and never for a file.
_PLACES = ("cluster", "checkpoint_dir")


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turn whatever goes wrong in reading a model into a ValueError about the file `name`."""
    try:
        yield
    except FormatError as error:
        raise ValueError(f"{name} {error}.") from error
    except FAULTS as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"{name} is damaged: {fault}.") from error


def task_to_data(task: Task) -> dict[str, Any]:
    data = {
        "loss": task.loss,
        "classes": None if task.classes is None else labels_to_dict(task.classes),
        "output": task.output.name,
        "settings": dict(task.settings),
        "roles": dict(task.roles),
    }
    if task.conventions != Conventions():
        data["conventions"] = task.conventions._asdict()
    if task.cut_points is not None:
        data["cut_points"] = task.cut_points._asdict()
    return data


def task_from_data(header: Mapping[str, Any], n_logits: int) -> Task:
    try:
        output = find_loss(header["loss"], header["output"])[1]
    except ValueError as error:
        unknown = f"the loss {header['loss']!r} with the output {header['output']!r}"
        raise FormatError(f"has {unknown}, so it may need a newer gbtrees") from error
    classes = None if header["classes"] is None else labels_from_dict(header["classes"])
    n_classes = 0 if classes is None else len(classes)
    settings = dict(header["settings"])
    fits = output.fits(n_logits, n_classes, settings)
    fits = fits and (classes is None or len(set(classes)) == n_classes > 0)
    if "class_weight" in settings:
        factors = [check("a class's weight", value, POSITIVE) for value in settings["class_weight"]]
        fits = fits and len(factors) == n_classes > 0
    if "ranks" in settings:
        fits = fits and are_ranks(settings["ranks"], n_classes)
    require_sound(fits, "its leaves do not fit its target")
    roles = dict(header["roles"])
    are_names = [type(names) is list and set(map(type, names)) <= {str} for names in roles.values()]
    require_sound(all(are_names), "its column roles are not lists of names")
    conventions = Conventions.from_data(header.get("conventions", {}), n_logits)
    task = Task(header["loss"], output, n_logits, classes, settings, roles, conventions=conventions)
    if "cut_points" not in header:
        return task
    return task._replace(cut_points=CutPoints.from_data(header["cut_points"], n_classes))


def arguments_to_data(arguments: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """Return a constructor's arguments as JSON data. A random generator becomes its `seed`."""
    return {name: _encode(x, seed) for name, x in arguments.items() if name not in _PLACES}


def arguments_from_data(data: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _decode(value) for name, value in data.items() if name not in _PLACES}


def _encode(value: Any, seed: int) -> Any:
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return seed
    if callable(value):
        return CUSTOM
    if isinstance(value, list | tuple) and value and all(isinstance(v, Mapping) for v in value):
        return read_variants(value)
    if isinstance(value, Mapping):
        are_times = all(isinstance(key, np.datetime64 | np.timedelta64) for key in value)
        keys = labels_to_dict(np.array([*value]) if are_times else np.fromiter(value, object))
        return {"keys": keys, "values": [float(weight) for weight in value.values()]}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.generic):
        return value.item()
    return [_encode(item, seed) for item in value] if np.iterable(value) else float(value)


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(zip(labels_from_dict(value["keys"]), value["values"], strict=True))
    return value
