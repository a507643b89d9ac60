"""Short vectors as a Numba type, for loops that LLVM does not vectorise well by itself.

They lower to LLVM's portable vector types, so one source serves AVX2, AVX-512 and NEON. The
operators ``+ - * / & | ^ << >> > >= <= ==`` work lane by lane, and a scalar on the right is spread
over the lanes. ``>>`` shifts zeros in. Lane counts must be compile-time constants.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_INT32 = ir.IntType(32)


class Vector(types.Type):
    """`lanes` values of one scalar type, held in registers."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.bitwidth = lanes * getattr(dtype, "bitwidth", 1)
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    """Tells Numba to hold a `Vector` as one of LLVM's."""

    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


def _shuffle(builder: Any, value: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(value, value, ir.VectorType(_INT32, len(lanes))(lanes))


def _spread(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    if isinstance(value_type, Vector):
        return value
    lane = context.cast(builder, value, value_type, vector.dtype)
    single = builder.insert_element(ir.VectorType(lane.type, 1)(ir.Undefined), lane, _INT32(0))
    return _shuffle(builder, single, [0] * vector.lanes)


def _compare(builder: Any, dtype: Any, symbol: str, left: Any, right: Any) -> Any:
    if isinstance(dtype, types.Float):
        return builder.fcmp_ordered(symbol, left, right)
    return (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)(symbol, left, right)


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    compares = not instruction[0].isalpha()

    @type_callable(function)
    def typing(context: Any) -> Any:
        def typer(left: Any, right: Any) -> Any:
            if isinstance(left, Vector) and (right == left or isinstance(right, types.Number)):
                return Vector(types.boolean, left.lanes) if compares else left
            return None

        return typer

    @lower_builtin(function, Vector, types.Any)
    def lowering(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = signature.args[0]
        right = _spread(context, builder, args[1], signature.args[1], vector)
        if compares:
            return _compare(builder, vector.dtype, instruction, args[0], right)
        prefix = "f" if isinstance(vector.dtype, types.Float) else ""
        return getattr(builder, prefix + instruction)(args[0], right)


for _function, _instruction in {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.truediv: "div",
    operator.and_: "and_",
    operator.or_: "or_",
    operator.xor: "xor",
    operator.lshift: "shl",
    operator.rshift: "lshr",
    operator.gt: ">",
    operator.ge: ">=",
    operator.le: "<=",
    operator.eq: "==",
}.items():
    _define_operator(_function, _instruction)


def _address(context: Any, builder: Any, signature: Any, args: Any, vector: Vector) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    index = context.cast(builder, args[1], signature.args[1], types.intp)
    if context.enable_boundscheck:
        for lane in (0, vector.lanes - 1):
            cgutils.do_boundscheck(
                context, builder, builder.add(index, index.type(lane)), array.nitems
            )
    pointer = builder.gep(array.data, [index])
    return builder.bitcast(pointer, context.get_value_type(vector).as_pointer())


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Read `lanes` items of a C-contiguous array, from the flat position `index`."""
    vector = Vector(array.dtype, lanes.literal_value)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args, vector)
        return builder.load(address, align=1, typ=context.get_value_type(vector))

    return vector(array, index, lanes), build


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write the lanes to a C-contiguous array of their type, from the flat position `index`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args, vector), align=1)

    return (types.void(array, index, vector), build) if vector.dtype == array.dtype else None


@intrinsic(prefer_literal=True)
def splat(typing: Any, value: Any, lanes: Any) -> Any:
    """Return the same value in every lane."""
    vector = Vector(types.unliteral(value), lanes.literal_value)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _spread(context, builder, args[0], value, vector)

    return vector(value, lanes), build


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """Return `chosen` in the lanes where `mask` holds, and elsewhere `other`, maybe a scalar."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], args[1], _spread(context, builder, args[2], other, chosen))

    return chosen(mask, chosen, other), build


@intrinsic
def convert(typing: Any, vector: Any, dtype: Any) -> Any:
    """Convert each lane: a signed integer to a wider one or to a float, or float64 to float32."""
    result = Vector(dtype.dtype, vector.lanes)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if result == vector:
            return args[0]
        target = context.get_value_type(result)
        if isinstance(vector.dtype, types.Float):
            return builder.fptrunc(args[0], target)
        widen = builder.sitofp if isinstance(result.dtype, types.Float) else builder.sext
        return widen(args[0], target)

    return result(vector, dtype), build


@intrinsic
def deinterleave(typing: Any, vector: Any) -> Any:
    """Return the even lanes, and the odd ones."""
    halves = types.UniTuple(Vector(vector.dtype, vector.lanes // 2), 2)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = [_shuffle(builder, args[0], list(range(i, vector.lanes, 2))) for i in (0, 1)]
        return context.make_tuple(builder, halves, parts)

    return halves(vector), build


@intrinsic
def running_sums(typing: Any, vector: Any) -> Any:
    """Return the cumulative sums of integer lanes, and a vector that has their total in each."""
    lanes = vector.lanes
    both = types.UniTuple(vector, 2)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = args[0]
        for shift in (1 << step for step in range(lanes.bit_length() - 1)):
            order = ir.VectorType(_INT32, lanes)(list(range(lanes - shift, 2 * lanes - shift)))
            sums = builder.add(sums, builder.shuffle_vector(sums.type(None), sums, order))
        totals = _shuffle(builder, sums, [lanes - 1] * lanes)
        return context.make_tuple(builder, both, [sums, totals])

    return both(vector), build


@intrinsic
def transpose(typing: Any, square: Any) -> Any:
    """Return the columns of a tuple of eight vectors with eight lanes each."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = cgutils.unpack_tuple(builder, args[0])
        for size in (1, 2, 4):  # swap the blocks of that size across the diagonal
            low = [lane if lane & size == 0 else 8 + lane - size for lane in range(8)]
            orders = (
                ir.VectorType(_INT32, 8)([lane + shift for lane in low]) for shift in (0, size)
            )
            first, second = orders
            for i in (i for i in range(8) if i & size == 0):
                pair = rows[i], rows[i + size]
                rows[i] = builder.shuffle_vector(*pair, first)
                rows[i + size] = builder.shuffle_vector(*pair, second)
        return context.make_tuple(builder, square, rows)

    return square(square), build


@intrinsic
def permute(typing: Any, vector: Any, order: Any) -> Any:
    """Return ``vector[order]``, for lane numbers in range that are known only at run time."""
    picked = Vector(vector.dtype, order.lanes)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # LLVM turns this pattern into one byte shuffle on x86 and on Arm.
        result = context.get_value_type(picked)(ir.Undefined)
        for lane in map(_INT32, range(order.lanes)):
            item = builder.extract_element(args[0], builder.extract_element(args[1], lane))
            result = builder.insert_element(result, item, lane)
        return result

    return picked(vector, order), build


def _zip_halves(builder: Any, first: Any, second: Any, size: int) -> list[Any]:
    """Interleave two vectors of 32 bytes in runs of `size`, within each 16, as AVX2 does."""
    places = [
        half + run + side + byte
        for half in (0, 16)
        for run in range(0, 8, size)
        for side in (0, 32)
        for byte in range(size)
    ]
    orders = (ir.VectorType(_INT32, 32)([place + shift for place in places]) for shift in (0, 8))
    return [builder.shuffle_vector(first, second, order) for order in orders]


@intrinsic
def order_for_joining(typing: Any, vector: Any) -> Any:
    """Return 32 int8 lanes in the order that `join_bytes` takes."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.bitcast(args[0], ir.VectorType(_INT32, 8))
        return builder.bitcast(_shuffle(builder, words, [0, 2, 4, 6, 1, 3, 5, 7]), args[0].type)

    return vector(vector), build


@intrinsic
def join_bytes(typing: Any, parts: Any) -> Any:
    """Return 32 floats as four vectors, given their first bytes, their second, and so on."""
    joined = types.UniTuple(Vector(types.float32, 8), 4)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, c, d = cgutils.unpack_tuple(builder, args[0])
        pairs = zip(_zip_halves(builder, a, b, 1), _zip_halves(builder, c, d, 1), strict=True)
        words = [word for pair in pairs for word in _zip_halves(builder, *pair, 2)]
        kind = context.get_value_type(joined.dtype)
        return context.make_tuple(builder, joined, [builder.bitcast(word, kind) for word in words])

    return joined(parts), build


@intrinsic
def view_lanes(typing: Any, vector: Any, dtype: Any) -> Any:
    """Return the same bits as lanes of another type."""
    result = Vector(dtype.dtype, vector.bitwidth // dtype.dtype.bitwidth)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(vector, dtype), build


@intrinsic
def square_root(typing: Any, vector: Any) -> Any:
    """Return the square root of each float lane."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = args[0].type
        name = f"llvm.sqrt.v{vector.lanes}f{vector.dtype.bitwidth}"
        function = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(kind, [kind]), name
        )
        return builder.call(function, args)

    return vector(vector), build


def _fold_lanes(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine the two halves of a vector, again and again, until one lane is left."""
    while (lanes := value.type.count) > 1:
        low = _shuffle(builder, value, list(range(lanes // 2)))
        high = _shuffle(builder, value, list(range(lanes // 2, lanes)))
        value = combine(low, high)
    return builder.extract_element(value, _INT32(0))


@intrinsic
def largest(typing: Any, vector: Any) -> Any:
    """Return the largest lane."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def larger(low: Any, high: Any) -> Any:
            return builder.select(_compare(builder, vector.dtype, ">", low, high), low, high)

        return _fold_lanes(builder, args[0], larger)

    return vector.dtype(vector), build


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """Return the sum of the lanes, added in a fixed order."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_float = isinstance(vector.dtype, types.Float)
        return _fold_lanes(builder, args[0], builder.fadd if is_float else builder.add)

    return vector.dtype(vector), build


@intrinsic
def mask_bits(typing: Any, mask: Any) -> Any:
    """Return a bit for each of up to 64 lanes of a mask, the first lane lowest."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(mask.lanes)), ir.IntType(64))

    return types.int64(mask), build


@intrinsic
def count_true(typing: Any, mask: Any) -> Any:
    """Return how many lanes of a mask hold."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.ctpop(builder.bitcast(args[0], ir.IntType(mask.lanes)))
        return (builder.zext if mask.lanes <= 64 else builder.trunc)(bits, ir.IntType(64))

    return types.int64(mask), build
