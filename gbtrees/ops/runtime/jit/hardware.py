"""What kernels need that Numba does not offer: atomics, prefetch, stack arrays."""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from gbtrees.ops.arrays import CACHE_LINE

give_way = types.ExternalFunction(
    "SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32()
)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.gep(array.data, [context.cast(builder, args[1], signature.args[1], types.intp)])


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start fetching the item at a flat position into the cache. Any position is safe."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
        flags = [cgutils.int32_t(flag) for flag in (0, 3, 1)]  # read, every cache level, data
        kind = ir.FunctionType(ir.VoidType(), [address.type] + [cgutils.int32_t] * 3)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *flags])

    return types.void(array, index), build


@intrinsic
def keep_apart(typing: Any) -> Any:
    """Keep the calling function from being inlined, so that its loop has all the registers."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.function.attributes.discard("alwaysinline")
        builder.function.attributes.add("noinline")

    return types.void(), build


@intrinsic
def atomic_read(typing: Any, array: Any, index: Any) -> Any:
    """Read an int64 that other threads write."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_address(context, builder, signature, args), "acquire", 8)

    return types.int64(array, index), build


def _atomic(operation: str) -> Any:
    def update(typing: Any, array: Any, index: Any, value: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            address = _address(context, builder, signature, args)
            return builder.atomic_rmw(operation, address, args[2], "acq_rel")

        return types.int64(array, index, types.int64), build

    return intrinsic(update)


# (array, index, value) -> the int64 that was there before
atomic_add = _atomic("add")
atomic_swap = _atomic("xchg")


@intrinsic(prefer_literal=True)
def stack_array(typing: Any, length: Any, dtype: Any) -> Any:
    """Return an uninitialised array of constant length, which lives until its caller returns."""
    kind = types.Array(dtype.dtype, 1, "C")

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        item = context.get_data_type(kind.dtype)
        size = context.get_constant(types.intp, context.get_abi_sizeof(item))
        data = cgutils.alloca_once(builder, item, size=length.literal_value)
        data.align = CACHE_LINE
        array = context.make_array(kind)(context, builder)
        shape = [context.get_constant(types.intp, length.literal_value)]
        populate_array(array, data=data, shape=shape, strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return kind(length, dtype), build


@intrinsic
def flat(typing: Any, array: Any) -> Any:
    """Return a C-contiguous array as one axis, so that its strides cost no multiplication."""
    kind = array.copy(ndim=1)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        whole = context.make_array(array)(context, builder, args[0])
        view, size = context.make_array(kind)(context, builder), whole.itemsize
        shape = [whole.nitems]
        populate_array(
            view, data=whole.data, shape=shape, strides=[size], itemsize=size, meminfo=None
        )
        return view._getvalue()

    return (kind(array), build) if array.layout == "C" else None


@intrinsic
def part_of(typing: Any, array: Any, start: Any, length: Any) -> Any:
    """Return ``flat(array)[start : start + length]``, without the cost of clipping the slice."""
    kind = array.copy(ndim=1)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        whole = context.make_array(array)(context, builder, args[0])
        if context.enable_boundscheck:
            limit = builder.add(whole.nitems, whole.nitems.type(1))
            for end in (args[1], builder.add(args[1], args[2])):
                cgutils.do_boundscheck(context, builder, end, limit)
        view, size = context.make_array(kind)(context, builder), whole.itemsize
        data = _address(context, builder, signature, args)
        populate_array(
            view, data=data, shape=[args[2]], strides=[size], itemsize=size, meminfo=None
        )
        return view._getvalue()

    return (kind(array, types.intp, types.intp), build) if array.layout == "C" else None


@intrinsic
def reinterpret(typing: Any, value: Any, dtype: Any) -> Any:
    """Return the bits of a scalar or vector as a scalar type of the same width."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(dtype.dtype))

    return (dtype.dtype(value, dtype), build) if value.bitwidth == dtype.dtype.bitwidth else None
