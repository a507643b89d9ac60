"""Writing an ONNX graph as array expressions. This is the one file that touches `onnx` itself."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gbtrees.ops.runtime.modules import require

_ML = "ai.onnx.ml"
_OPSETS = {"": 20, _ML: 5}
_IR_VERSION = 10
_RUNTIME = "com.microsoft"
_DOMAINS = {"LabelEncoder": _ML, "TreeEnsemble": _ML, "Tokenizer": _RUNTIME}


class Integers(NamedTuple):
    """An attribute that lists integers, none of them negative."""

    values: np.ndarray

    def encoded(self, field: int) -> bytes:
        """Return them as a packed field of protobuf, which takes long to convert Python's."""
        items = _as_varints(self.values)
        return _as_varints(np.array([field << 3 | 2])) + _as_varints(np.array([len(items)])) + items


def _as_varints(values: np.ndarray) -> bytes:
    """Seven bits go in each byte, and its eighth says that more follow. All get as many bytes."""
    n_bytes = max(-(-int(values.max(initial=0)).bit_length() // 7), 1)
    items = np.empty((len(values), n_bytes), np.uint8)
    for i in range(n_bytes - 1):
        items[:, i] = values.astype(np.uint8) | 0x80
        values = values >> 7
    items[:, -1] = values
    return items.tobytes()


class Graph:
    """A graph being written. Only inputs get the `reserved` names."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._onnx = require("onnx", "onnx")
        self._model = self._onnx.ModelProto(ir_version=_IR_VERSION, producer_name="gbtrees")
        self._graph = self._model.graph
        self._taken = set(reserved)
        self._numbers = count()
        self._constants: dict[tuple[Any, ...], Tensor] = {}

    def free_name(self, name: str) -> str:
        """Take `name`, with as many underscores after it as make it new."""
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def input(self, name: str, dtype: DTypeLike, width: int, description: str) -> "Tensor":
        tensor = Tensor(self, name, np.dtype(dtype))
        self._graph.input.append(self._declare(tensor, ["N", width], description))
        return tensor

    def output(self, name: str, tensor: "Tensor", row_shape: Sequence[int]) -> None:
        result = Tensor(self, self.free_name(name), tensor.dtype)
        self._graph.node.add(op_type="Identity", input=[tensor.name], output=[result.name])
        self._graph.output.append(self._declare(result, ["N", *row_shape]))

    def constant(self, values: Any, dtype: DTypeLike | None = None) -> "Tensor":
        array = np.asarray(values, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if array.dtype == object or key not in self._constants:
            tensor = self._constants[key] = self._new_tensor(array.dtype)
            self._graph.initializer.append(self._onnx.numpy_helper.from_array(array, tensor.name))
        return self._constants[key]

    def apply(
        self,
        operator: str,
        inputs: Sequence["Tensor"],
        dtype: DTypeLike,
        attributes: Mapping[str, Any],
        n_outputs: int = 1,
    ) -> "Tensor":
        """An operator's first output. An array is a tensor attribute."""
        results = [self._new_tensor(dtype) for _ in range(n_outputs)]
        node = self._graph.node.add(
            op_type=operator,
            domain=_DOMAINS.get(operator, ""),
            input=[tensor.name for tensor in inputs],
            output=[tensor.name for tensor in results],
        )
        for name, value in attributes.items():
            if isinstance(value, Integers):
                attribute = node.attribute.add(name=name, type=self._onnx.AttributeProto.INTS)
                attribute.MergeFromString(value.encoded(attribute.INTS_FIELD_NUMBER))
                continue
            if isinstance(value, np.ndarray):
                value = self._onnx.numpy_helper.from_array(value)
            node.attribute.append(self._onnx.helper.make_attribute(name, value))
        return results[0]

    def repeat(
        self, start: "Tensor", step: Callable[["Tensor"], tuple["Tensor", "Tensor"]]
    ) -> "Tensor":
        """Return a matrix after one step or more. A step gives it anew, and whether to go on."""
        body = copy.copy(self)  # it shares the names that are taken
        body._graph = self._onnx.GraphProto(name=self.free_name("step"))
        body._constants = {}
        turn = body._new_tensor(np.int64)
        goes_on = body._new_tensor(bool)
        state = body._new_tensor(start.dtype)
        shape = [None, None]  # it may change
        body._graph.input.extend(map(self._declare, (turn, goes_on, state), ([], [], shape)))
        state, goes_on = step(state)
        body._graph.output.extend(map(self._declare, (goes_on, state), ([], shape)))
        inputs = [self.constant(np.iinfo(np.int64).max), self.constant(True), start]
        return self.apply("Loop", inputs, start.dtype, {"body": body._graph})

    def type_code(self, dtype: DTypeLike) -> int:
        return int(self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def finish(self, name: str, metadata: Mapping[str, str]) -> Any:
        """Return the ``onnx.ModelProto``."""
        self._graph.name = name
        for domain, version in _OPSETS.items():
            self._model.opset_import.add(domain=domain, version=version)
        if any(node.domain == _RUNTIME for node in self._graph.node):
            self._model.opset_import.add(domain=_RUNTIME, version=1)
        self._onnx.helper.set_model_props(self._model, dict(metadata))
        return self._model

    def _new_tensor(self, dtype: DTypeLike) -> "Tensor":
        return Tensor(self, self.free_name(f"t{next(self._numbers)}"), np.dtype(dtype))

    def _declare(self, tensor: "Tensor", shape: Sequence[Any], description: str = "") -> Any:
        code = self.type_code(tensor.dtype)
        return self._onnx.helper.make_tensor_value_info(tensor.name, code, shape, description)


@dataclass(frozen=True)
class Tensor:
    """A value in a graph: an `Expression`, with some more operations that ONNX's own code needs."""

    graph: Graph
    name: str
    dtype: np.dtype

    def apply(
        self, operator: str, *others: Any, dtype: DTypeLike | None = None, **attributes: Any
    ) -> "Tensor":
        """Return the operator on this tensor and `others`.

        The result has this dtype, or `dtype`.
        """
        inputs = [self, *map(self.like, others)]
        return self.graph.apply(operator, inputs, dtype or self.dtype, attributes)

    def like(self, value: Any) -> "Tensor":
        return value if isinstance(value, Tensor) else self.graph.constant(value, self.dtype)

    def __add__(self, other: Any) -> "Tensor":
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> "Tensor":
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> "Tensor":
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> "Tensor":
        return self.apply("Div", other)

    __floordiv__ = __truediv__

    def __rtruediv__(self, other: Any) -> "Tensor":
        return self.like(other) / self

    def __mod__(self, other: Any) -> "Tensor":
        return self.apply("Mod", other)

    def __lt__(self, other: Any) -> "Tensor":
        return self.apply("Less", other, dtype=bool)

    def __gt__(self, other: Any) -> "Tensor":
        return self.apply("Greater", other, dtype=bool)

    def __le__(self, other: Any) -> "Tensor":
        return self.apply("LessOrEqual", other, dtype=bool)

    def __ge__(self, other: Any) -> "Tensor":
        return self.apply("GreaterOrEqual", other, dtype=bool)

    def __and__(self, other: Any) -> "Tensor":
        return self.apply("And", other)

    def __invert__(self) -> "Tensor":
        return self.apply("Not")

    def __neg__(self) -> "Tensor":
        return self.apply("Neg")

    def __abs__(self) -> "Tensor":
        return self.apply("Abs")

    def minimum(self, other: Any) -> "Tensor":
        return self.apply("Min", other)

    def maximum(self, other: Any) -> "Tensor":
        return self.apply("Max", other)

    def is_nan(self) -> "Tensor":
        return self.apply("IsNaN", dtype=bool)

    def floor(self) -> "Tensor":
        return self.apply("Floor")

    def exp(self) -> "Tensor":
        return self.apply("Exp")

    def log(self) -> "Tensor":
        return self.apply("Log")

    def select(self, positions: Any) -> "Tensor":
        return self.take(positions, axis=1)

    def pick_rows(self, table: np.ndarray) -> "Tensor":
        return self.graph.constant(table).take(self.flat(), axis=0)

    def matmul(self, matrix: np.ndarray) -> "Tensor":
        return self.apply("Gemm", matrix)

    def softmax(self) -> "Tensor":
        return self.apply("Softmax", axis=1)

    def rescale(self, scale: Any, shift: Any) -> "Tensor":
        # onnxruntime drops an Add of what rounds to a float32 0, and a Mul by what rounds to 1.
        is_near_one = np.abs(np.subtract(scale, 1)).max() < 0.1
        scaled = self * (2 * scale) / 2 if is_near_one else self * scale
        return scaled.apply("Sum", shift)

    def argmax(self) -> "Tensor":
        return self.apply("ArgMax", dtype=np.int64, axis=1)

    def sort(self, n_values: int) -> "Tensor":
        inputs = [self, self._integers([n_values])]
        return self.graph.apply("TopK", inputs, self.dtype, {"largest": 0}, n_outputs=2)

    def equals(self, other: Any) -> "Tensor":
        return self.apply("Equal", other, dtype=bool)

    def astype(self, dtype: DTypeLike) -> "Tensor":
        if self.dtype == dtype:
            return self
        return self.apply("Cast", dtype=dtype, to=self.graph.type_code(dtype))

    def put(self, mask: "Tensor", value: Any) -> "Tensor":
        return mask.apply("Where", self.like(value), self, dtype=self.dtype)

    def take(self, places: Any, axis: int) -> "Tensor":
        return self.apply("Gather", self._integers(places), axis=axis)

    def along(self, operator: str, axes: Any, **attributes: Any) -> "Tensor":
        """An operator whose second input is an axis, or a list of them."""
        return self.apply(operator, self._integers(axes), **attributes)

    def flat(self) -> "Tensor":
        return self.along("Reshape", [-1])

    def between(self, start: int, stop: int = np.iinfo(np.int64).max) -> "Tensor":
        """Return ``self[start:stop]``."""
        return self.apply("Slice", self._integers([start]), self._integers([stop]))

    def where(self, mask: "Tensor") -> "Tensor":
        """Return ``self[mask]``, for a vector."""
        return self.apply("Compress", mask)

    def added(self, places: "Tensor", values: "Tensor") -> "Tensor":
        """This vector, with each of the `values` added at its place."""
        return self.apply("ScatterElements", places, values, reduction="add")

    def look_up(self, keys: np.ndarray, values: np.ndarray, default: Any) -> "Tensor":
        return self.apply(
            "LabelEncoder",
            dtype=values.dtype,
            keys_tensor=keys,
            values_tensor=values,
            default_tensor=np.array([default], values.dtype),
        )

    def _integers(self, values: Any) -> "Tensor":
        return values if isinstance(values, Tensor) else self.graph.constant(values, np.int64)


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return tensors[0].apply("Concat", *tensors[1:], axis=axis) if len(tensors) > 1 else tensors[0]
