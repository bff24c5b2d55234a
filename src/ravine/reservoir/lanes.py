"""A vector of LANES floats for Numba, so that a kernel keeps a block of units in registers.

Numba vectorises only innermost loops, and the innermost loop of a reservoir is over a unit's few
connections. LLVM splits these vectors to fit whatever registers the processor has.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ravine.simd import Vectors

LANES = 16


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line: a load that straddles two costs double."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")

    def vectors(self, builder: Any) -> Vectors:
        return Vectors(builder, self.dtype.bitwidth // 8, LANES)


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        scalar = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(scalar, LANES))


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """The LANES values from array[index] on, along the last axis. Bounds are not checked."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature.args, values), align=1)

    return Lanes(array.dtype)(array, index), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    """The reverse of `load`, into an array of the same precision or a higher one."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        value = _convert(context, builder, values[2], lanes, Lanes(array.dtype))
        builder.store(value, _address(context, builder, signature.args, values), align=1)

    return types.void(array, index, lanes), emit


@intrinsic
def gather(typing: Any, array: Any, index: Any, positions: Any) -> Any:
    """The values at these `positions` past array[index], which `load` read as unsigned integers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        scalar = context.get_value_type(array.dtype).as_pointer()
        data = builder.bitcast(_address(context, builder, signature.args, values), scalar)
        result = context.get_value_type(signature.return_type)(ir.Undefined)
        for lane in map(cgutils.int32_t, range(LANES)):
            position = builder.zext(builder.extract_element(values[2], lane), cgutils.intp_t)
            value = builder.load(builder.gep(data, [position]))
            result = builder.insert_element(result, value, lane)
        return result

    return Lanes(array.dtype)(array, index, positions), emit


@intrinsic
def tanh(typing: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return lanes.vectors(builder).tanh(values[0])

    return lanes(lanes), emit


@intrinsic
def total(typing: Any, lanes: Any) -> Any:
    """The sum of the lanes, by adding each to its partner at half the distance in turn."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (x,), order = values, ir.VectorType(cgutils.int32_t, LANES)
        for distance in 8, 4, 2, 1:
            partners = order([lane ^ distance for lane in range(LANES)])
            x = builder.fadd(x, builder.shuffle_vector(x, x, partners))
        return builder.extract_element(x, cgutils.int32_t(0))

    return lanes.dtype(lanes), emit


def _address(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    array = context.make_array(kinds[0])(context, builder, values[0])
    many = isinstance(kinds[1], types.BaseTuple)
    index = cgutils.unpack_tuple(builder, values[1]) if many else [values[1]]
    first = cgutils.get_item_pointer(context, builder, kinds[0], array, index)
    return builder.bitcast(first, context.get_value_type(Lanes(kinds[0].dtype)).as_pointer())


def _convert(context: Any, builder: Any, value: Any, kind: Any, lanes: Lanes) -> Any:
    """A scalar takes the precision of the vector, so float32 code needs no typed constants.

    Of two vectors, the left one sets the precision, and must not be the narrower.
    """
    if isinstance(kind, Lanes):
        return value if kind == lanes else builder.fpext(value, context.get_value_type(lanes))
    return lanes.vectors(builder).splat(context.cast(builder, value, kind, lanes.dtype))


def _define(operation: Callable[..., Any]) -> None:
    def result_type(left: Any, right: Any) -> Lanes | None:
        return next((kind for kind in (left, right) if isinstance(kind, Lanes)), None)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = (
            _convert(context, builder, value, kind, signature.return_type)
            for value, kind in zip(values, signature.args, strict=True)
        )
        return getattr(signature.return_type.vectors(builder), operation.__name__)(*operands)

    type_callable(operation)(lambda context: result_type)
    for kinds in (Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes):
        lower_builtin(operation, *kinds)(emit)


_define(operator.add)
_define(operator.sub)
_define(operator.mul)
