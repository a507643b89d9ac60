"""A fitted estimator's state as the bytes of a model file, and back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from types import MappingProxyType
from typing import Any, BinaryIO, NamedTuple, get_args

import numpy as np

from gbtrees.data.accepts import FRACTION, POSITIVE, check
from gbtrees.data.labels import labels_from_dict, labels_to_dict
from gbtrees.data.ridge import count_scores
from gbtrees.losses.base import MAX_STATISTICS, Output
from gbtrees.losses.custom import CUSTOM
from gbtrees.model import container
from gbtrees.model.container import FormatError
from gbtrees.model.migrations import migrate
from gbtrees.model.model import Model
from gbtrees.ops.buckets import Array
from gbtrees.training.admission import Waiting
from gbtrees.training.batches import RecentRows
from gbtrees.training.record import Fit
from gbtrees.training.storage import fit_from_data, fit_to_data

_EXTRAS = ("calibration/", "survival/")
# Where to connect and where to write are for whoever runs a fit to choose, and never for a file.
_PLACES = ("cluster", "checkpoint_dir")
_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Fitted(NamedTuple):
    """Everything that `fit` learns. An estimator gains it in one assignment, or not at all."""

    fit: Fit
    loss: str
    classes: Array | None
    output: Output
    settings: Mapping[str, Any] = _NOTHING  # the parameters that shaped the loss
    extras: Mapping[str, Array] = _NOTHING  # what was learned after the trees
    roles: Mapping[str, list[str]] = _NOTHING  # names of the columns that are not features
    # These two hold rows of a stream, so they are never stored.
    waiting: Waiting = MappingProxyType({})
    recent_rows: RecentRows = RecentRows()

    @property
    def target_names(self) -> list[str]:
        return self.roles.get("target", [])

    @property
    def is_multilabel(self) -> bool:
        return self.output == "sigmoid" and len(self.fit.model.link.base) > 1


class Stored(NamedTuple):
    estimator: str  # the name of its class
    arguments: dict[str, Any]  # of its constructor
    fitted: Fitted
    checkpoint: dict[str, Any] | None = None  # what identifies an unfinished fit
    version: int = container.VERSION  # of the file that it came from


def to_bytes(stored: Stored) -> bytes:
    fitted, seed = stored.fitted, stored.fitted.fit.seed
    # Progress counts trees, which `compress` may have dropped since a checkpoint was loaded.
    record = fitted.fit if stored.checkpoint else replace(fitted.fit, progress=())
    fit_header, arrays = fit_to_data(record)
    header = {
        "estimator": stored.estimator,
        "arguments": {name: _encode(value, seed) for name, value in _portable(stored.arguments)},
        "loss": fitted.loss,
        "classes": None if fitted.classes is None else labels_to_dict(fitted.classes),
        "output": fitted.output,
        "settings": dict(fitted.settings),
        "roles": dict(fitted.roles),
        "checkpoint": stored.checkpoint,
    }
    return container.pack(header | fit_header, {**arrays, **fitted.extras})


def from_file(file: BinaryIO, name: str) -> Stored:
    """Raises ValueError, calling the file `name`, unless it holds a sound model."""
    with blaming(name):
        return from_parts(*container.unpack(file))


def from_parts(header: dict[str, Any], arrays: dict[str, Array]) -> Stored:
    """Return what a container held, of any version."""
    migrate(header, arrays)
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
    fit = fit_from_data(header, arrays)
    classes = None if header["classes"] is None else labels_from_dict(header["classes"])
    output, settings, roles = header["output"], dict(header["settings"]), dict(header["roles"])
    if output not in get_args(Output):
        raise FormatError(f"has the output {output!r}, so it may need a newer gbtrees")
    _check_target(len(fit.model.link.base), classes, output, settings)
    _check_statistics(fit.model, output)
    n_targets = 1 if output == "sorted" else len(fit.model.link.base)
    if any(len(limits) != n_targets for limits in fit.error_limits or ()):
        raise ValueError("its limits on errors do not fit its target")
    if not all(type(v) is list and all(type(n) is str for n in v) for v in roles.values()):
        raise ValueError("its column roles are not lists of names")
    extras = {name: array for name, array in arrays.items() if name.startswith(_EXTRAS)}
    fitted = Fitted(fit, str(header["loss"]), classes, output, settings, extras, roles)
    arguments = {name: _decode(value) for name, value in _portable(header["arguments"])}
    checkpoint = None if header["checkpoint"] is None else dict(header["checkpoint"])
    return Stored(str(header["estimator"]), arguments, fitted, checkpoint, header["version"])


def _check_target(
    n_logits: int, classes: Array | None, output: Output, settings: Mapping[str, Any]
) -> None:
    if output in ("sigmoid", "softmax"):
        n_classes = max(n_logits, 2 if output == "sigmoid" else 3)
        fits = classes is not None and len(classes) == len(set(classes)) == n_classes
        fits = fits and (output == "sigmoid" or n_logits == n_classes)
    elif output == "sorted":
        quantiles = [check("a quantile", value, FRACTION) for value in settings["quantile"]]
        fits = classes is None and len(quantiles) == n_logits
    else:
        fits = classes is None
    if "class_weight" in settings:
        factors = [check("a class's weight", value, POSITIVE) for value in settings["class_weight"]]
        fits = fits and classes is not None and len(factors) == len(classes)
    if not fits:
        raise ValueError("its leaves do not fit its target")


def _check_statistics(model: Model, output: Output) -> None:
    """Training writes a row of buckets for each statistic that the loss gives, unchecked."""
    features = model.features
    n_statistics = 1 if output == "sorted" else min(len(model.link.base), MAX_STATISTICS)
    if any(len(encoder.statistics) != 1 + n_statistics for encoder in features.encoders):
        raise ValueError("its category statistics do not fit its target")
    if len(features.terms) not in (0, count_scores(n_statistics)):
        raise ValueError("its scores do not fit its target")


def _portable(arguments: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in arguments.items() if name not in _PLACES]


def _encode(value: Any, seed: int) -> Any:
    """A constructor argument as JSON data. A random generator becomes the seed that it gave."""
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return seed
    if callable(value):
        return CUSTOM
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
