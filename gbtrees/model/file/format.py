"""A model, with the arguments of its estimator, as the bytes of a file and back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gbtrees.data.accepts import POSITIVE, check
from gbtrees.data.labels import labels_from_dict, labels_to_dict
from gbtrees.data.profile import Profile
from gbtrees.data.stored import arrays_under
from gbtrees.features.kinds.score import count_scores
from gbtrees.model.calibration.conformal import Conformal
from gbtrees.model.calibration.survival import Baseline
from gbtrees.model.file import container
from gbtrees.model.file.container import FormatError
from gbtrees.model.file.migrations import migrate
from gbtrees.model.file.record import record_from_data, record_to_data
from gbtrees.model.file.trees import pack_trees, unpack_trees
from gbtrees.model.model import Calibration, Model
from gbtrees.model.parameters import read_variants
from gbtrees.model.plain_data import model_from_data, model_to_data
from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.base import MAX_STATISTICS
from gbtrees.tasks.losses.custom import CUSTOM
from gbtrees.tasks.outputs import Output
from gbtrees.tasks.task import Task, find_loss

CROSS_FIT = "CrossFit"
# Where to connect and where to write are for whoever runs a fit to choose, and never for a file.
_PLACES = ("cluster", "checkpoint_dir")


class Stored(NamedTuple):
    """All that a file holds."""

    estimator: str  # the name of its class
    arguments: dict[str, Any]  # of its constructor
    model: Model
    checkpoint: dict[str, Any] | None = None  # what identifies an unfinished fit
    version: int = container.VERSION  # of the file that it came from


def to_bytes(stored: Stored) -> bytes:
    """Return the file. The same model always gives the same bytes."""
    model, task, record = stored.model, stored.model.task, stored.model.record
    if not stored.checkpoint:  # progress counts trees, which `compress` may have dropped since
        record = replace(record, progress=(), style=None)
    model_header, arrays = model_to_data(model)
    record_header, history = record_to_data(record)
    header = {
        "estimator": stored.estimator,
        "arguments": {
            name: _encode(value, record.seed) for name, value in _portable(stored.arguments)
        },
        "loss": task.loss,
        "classes": None if task.classes is None else labels_to_dict(task.classes),
        "output": task.output.name,
        "settings": dict(task.settings),
        "roles": dict(task.roles),
        "checkpoint": stored.checkpoint,
        **record_header,
        "model": model_header,
    }
    for part in (model.profile, model.calibration):
        arrays |= {} if part is None else part.to_arrays()
    return container.pack(header, pack_trees(arrays) | history)


def from_file(file: BinaryIO, name: str) -> Stored:
    """Raises ValueError, calling the file `name`, unless it holds a sound model."""
    with blaming(name):
        return from_parts(*container.unpack(file))


def from_parts(header: dict[str, Any], arrays: dict[str, Array]) -> Stored:
    """Return what a container held, of any version."""
    migrate(header, arrays)
    unpack_trees(arrays)
    return _read(header, arrays)


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turn whatever goes wrong in reading a model into a ValueError about the file `name`."""
    try:
        yield
    except FormatError as error:
        raise ValueError(f"{name} {error}.") from error
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"{name} is damaged: {fault}.") from error


def _read(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Stored:
    model = model_from_data(header["model"], arrays)
    record, task = record_from_data(header, arrays, model), _read_task(header, len(model.link.base))
    _check_statistics(model, task.n_targets)
    if any(len(limits) != task.n_targets for limits in record.error_limits or ()):
        raise ValueError("its limits on errors do not fit its target")
    profile = (
        Profile.from_arrays(arrays, model.schema) if arrays_under(arrays, "profile/") else None
    )
    model = model.annotated(task=task, training=record, profile=profile)
    model = model.annotated(calibration=_read_calibration(arrays, model))
    arguments = {name: _decode(value) for name, value in _portable(header["arguments"])}
    checkpoint = None if header["checkpoint"] is None else dict(header["checkpoint"])
    return Stored(str(header["estimator"]), arguments, model, checkpoint, header["version"])


def _read_task(header: Mapping[str, Any], n_logits: int) -> Task:
    classes = None if header["classes"] is None else labels_from_dict(header["classes"])
    settings, roles = dict(header["settings"]), dict(header["roles"])
    try:
        output = find_loss(header["loss"], header["output"])[1]
    except ValueError as error:
        unknown = f"the loss {header['loss']!r} with the output {header['output']!r}"
        raise FormatError(f"has {unknown}, so it may need a newer gbtrees") from error
    _check_target(n_logits, classes, output, settings)
    if not all(type(v) is list and all(type(n) is str for n in v) for v in roles.values()):
        raise ValueError("its column roles are not lists of names")
    return Task(str(header["loss"]), output, n_logits, classes, settings, roles)


def _read_calibration(arrays: Mapping[str, Array], model: Model) -> Calibration | None:
    if (time_model := model.task.loss_class.time_model) is not None:
        return Baseline.from_arrays(arrays, time_model)
    try:
        return Conformal.from_arrays(arrays, model)
    except KeyError as error:
        raise ValueError(f"its calibration lacks {error}") from error
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"in its calibration, {error}") from error


def _check_target(
    n_logits: int, classes: Array | None, output: Output, settings: Mapping[str, Any]
) -> None:
    fits = output.fits(n_logits, 0 if classes is None else len(classes), settings)
    fits = fits and (classes is None or len(set(classes)) == len(classes) > 0)
    if "class_weight" in settings:
        factors = [check("a class's weight", value, POSITIVE) for value in settings["class_weight"]]
        fits = fits and classes is not None and len(factors) == len(classes)
    if not fits:
        raise ValueError("its leaves do not fit its target")


def _check_statistics(model: Model, n_targets: int) -> None:
    """Training writes a row of buckets for each statistic that the loss gives, unchecked."""
    features = model.features
    n_statistics = min(n_targets, MAX_STATISTICS)
    if any(len(encoder.statistics) != 1 + n_statistics for encoder in features.encoders):
        raise ValueError("its category statistics do not fit its target")
    if len(features.terms) not in (0, count_scores(n_statistics)):
        raise ValueError("its scores do not fit its target")


def _portable(arguments: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in arguments.items() if name not in _PLACES]


def _encode(value: Any, seed: int) -> Any:
    """Return a constructor argument as JSON data.

    A random generator becomes the seed that it gave.
    """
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
