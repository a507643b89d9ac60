"""Arrays and class labels in a model file. Kernels check no bounds, so reading must.

Labels are the JSON data ``{"dtype": ..., "values": [...]}``. This is a stored format: never change
a meaning. Bytes are Latin-1 text, and datetime64 and timedelta64 values are ticks of the dtype's
unit. Text is "U" and bytes are "S", as wide as the widest label. In an object array, each value is
a ``[type, value]`` pair.
"""

import datetime as dt
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np

from gbtrees.data.libraries import is_pandas, pd
from gbtrees.ops.arrays import Array, Shape


def take(
    arrays: Mapping[str, Array], name: str, dtype: str, shape: Shape, allows_nan: bool = False
) -> Array:
    """Return the array of that name, if it has that dtype and shape."""
    array = arrays[name]
    fits = array.ndim == len(shape) and all(
        s in (None, n) for n, s in zip(array.shape, shape, strict=True)
    )
    if not (fits and array.dtype == dtype):
        raise ValueError(f"{name} is {array.dtype} of shape {array.shape}")
    if not allows_nan and array.dtype.kind == "f" and np.isnan(array).any():
        raise ValueError(f"{name} holds NaN")
    return array


def require_sound(condition: Any, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def arrays_under(arrays: Mapping[str, Array], prefix: str) -> dict[str, Array]:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def prefixed(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return the arrays under longer names, which `arrays_under` undoes."""
    return {prefix + name: array for name, array in arrays.items()}


class _Codec(NamedTuple):
    """How labels of one type are written as JSON, and read back."""

    types: Any  # or the name of a class of pandas
    stored_as: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]

    def takes(self, label: Any) -> bool:
        is_named = isinstance(self.types, str)
        return is_pandas(label, self.types) if is_named else isinstance(label, self.types)


def _encode_interval(value: Any) -> list[Any]:
    return [_encode_object(value.left), _encode_object(value.right), value.closed]


def _decode_interval(data: list[Any]) -> Any:
    left, right, closed = data
    return pd.Interval(_decode_object(left), _decode_object(right), closed)


# The first match wins, so subclasses come before their parents.
_CODECS = {
    "str": _Codec(str, str, str.__str__, str),
    "bytes": _Codec(bytes, str, lambda v: v.decode("latin-1"), lambda v: v.encode("latin-1")),
    "bool": _Codec((bool, np.bool_), bool, bool, bool),
    "timestamp": _Codec("Timestamp", str, lambda v: v.isoformat(), lambda v: pd.Timestamp(v)),
    "datetime": _Codec(dt.datetime, str, dt.datetime.isoformat, dt.datetime.fromisoformat),
    "date": _Codec(dt.date, str, dt.date.isoformat, dt.date.fromisoformat),
    "time": _Codec(dt.time, str, dt.time.isoformat, dt.time.fromisoformat),
    "timedelta": _Codec(
        dt.timedelta, int, lambda v: pd.Timedelta(v).value, lambda v: pd.Timedelta(v)
    ),
    "int": _Codec((int, np.integer), int, int, int),
    "float": _Codec((float, np.floating), str, lambda v: repr(float(v)), float),
    "decimal": _Codec(Decimal, str, str, Decimal),
    "uuid": _Codec(UUID, str, str, UUID),
    "interval": _Codec("Interval", list, _encode_interval, _decode_interval),
}
_STORED_AS = {"b": bool, "i": int, "u": int, "f": float, "M": int, "m": int, "U": str, "S": str}
_MOST_CHARACTERS = 1 << 26  # in an array of text, where every label is as wide as the widest
_DTYPE = re.compile(r"[OUS]|b1|[iu][1248]|f[248]|[Mm]8\[\w{1,12}\]")


def is_storable(label: Any) -> bool:
    return any(codec.takes(label) for codec in _CODECS.values())


def labels_to_dict(classes: np.ndarray) -> dict[str, Any]:
    """Plain JSON data from which ``labels_from_dict`` rebuilds ``classes``."""
    kind = classes.dtype.kind
    if kind in "OT":
        return {"dtype": "O", "values": [_encode_object(label) for label in classes]}
    if kind == "S":
        return {"dtype": "S", "values": [label.decode("latin-1") for label in classes.tolist()]}
    values = classes.astype(np.int64) if kind in "Mm" else classes
    return {"dtype": "U" if kind == "U" else classes.dtype.str[1:], "values": values.tolist()}


def labels_from_dict(data: Any) -> np.ndarray:
    """Rebuild classes from ``labels_to_dict``'s data; raise ValueError on anything else."""
    try:
        return _decode_array(data["dtype"], data["values"])
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"Invalid class labels: {error}.") from None


def _decode_array(dtype: str, values: list[Any]) -> np.ndarray:
    if not _DTYPE.fullmatch(dtype) or type(values) is not list:
        raise ValueError("expected a known dtype and a list of values")
    if dtype == "O":
        return np.fromiter(map(_decode_object, values), object)
    if any(type(value) is not _STORED_AS[dtype[0]] for value in values):
        raise ValueError(f"a value is not of dtype {dtype}")
    if dtype in ("U", "S") and len(values) * max(map(len, values), default=0) > _MOST_CHARACTERS:
        raise ValueError("a label is too long")
    if dtype == "S":
        values = [value.encode("latin-1") for value in values]
    classes = np.array(values, dtype)
    if dtype[0] in "iu" and classes.tolist() != values:
        raise ValueError(f"a value does not fit dtype {dtype}")
    return classes


def _encode_object(label: Any) -> list[Any]:
    for tag, codec in _CODECS.items():
        if codec.takes(label):
            return [tag, codec.encode(label)]
    raise TypeError(f"Cannot store the label {label!r}, of type {type(label).__name__}.")


def _decode_object(pair: Any) -> Any:
    tag, value = pair
    if type(value) is not _CODECS[tag].stored_as:
        raise ValueError(f"a value is not a stored {tag}")
    return _CODECS[tag].decode(value)
