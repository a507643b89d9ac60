"""A fitted estimator's state as the bytes of a model file, and back."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gbtrees.data.labels import labels_from_dict, labels_to_dict
from gbtrees.model import container
from gbtrees.model.container import FormatError
from gbtrees.model.storage import model_from_data, model_to_data, take
from gbtrees.ops.buckets import Array
from gbtrees.training.fit import Fit
from gbtrees.training.parameters import AUTO, check, integer, read_parameters
from gbtrees.training.recipe import PLAIN


class Fitted(NamedTuple):
    """Everything that `fit` learns. An estimator gains it in one assignment, or not at all."""

    fit: Fit
    loss: str
    classes: Array | None


class Stored(NamedTuple):
    estimator: str  # the name of its class
    arguments: dict[str, Any]  # of its constructor
    fitted: Fitted


def to_bytes(stored: Stored) -> bytes:
    fit, loss, classes = stored.fitted
    model_header, arrays = model_to_data(fit.model)
    header = {
        "estimator": stored.estimator,
        "arguments": {name: _encode(value, fit.seed) for name, value in stored.arguments.items()},
        "loss": loss,
        "classes": None if classes is None else labels_to_dict(classes),
        "resolved": asdict(fit.parameters),
        "seed": fit.seed,
        "fingerprint": fit.fingerprint,
        "model": model_header,
    }
    history = {"history/train": fit.training_losses, "history/validation": fit.held_out_losses}
    return container.pack(header, arrays | history)


def from_file(file: BinaryIO, name: str) -> Stored:
    """Raises ValueError, calling the file `name`, unless it holds a sound model."""
    try:
        return _read(*container.unpack(file))
    except FormatError as error:
        raise ValueError(f"{name} {error}.") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"{name} is damaged: {fault}.") from error


def _read(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Stored:
    # A parameter that is newer than the file gets its plain value.
    model, parameters = (
        model_from_data(header["model"], arrays),
        read_parameters(PLAIN | header["resolved"]),
    )
    if any(value == AUTO for name, value in asdict(parameters).items() if name != "preset"):
        raise ValueError("its parameters are not resolved")
    if set(model.members.tolist()) != set(range(parameters.n_bags)):
        raise ValueError("its trees do not belong to its bag members")
    histories = (
        take(arrays, f"history/{name}", "float64", (parameters.n_bags, None), allows_nan=True)
        for name in ("train", "validation")
    )
    seed, fingerprint = (
        check(n, header[n], integer(0, 2**32 - 1)) for n in ("seed", "fingerprint")
    )
    fit = Fit(model, parameters, seed, fingerprint, *histories)
    classes = None if header["classes"] is None else labels_from_dict(header["classes"])
    n_logits = 1 if classes is None or len(classes) == 2 else len(classes)
    if n_logits != len(model.link.base):
        raise ValueError("its leaves do not fit its target")
    arguments = {name: _decode(value) for name, value in header["arguments"].items()}
    return Stored(str(header["estimator"]), arguments, Fitted(fit, str(header["loss"]), classes))


def _encode(value: Any, seed: int) -> Any:
    """A constructor argument as JSON data. A random generator becomes the seed that it gave."""
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return seed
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
