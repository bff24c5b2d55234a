"""Compile a recipe into one vectorised loop over raw memory, with Numba's LLVM back end.

Only the options in use reach the machine code. A variant compiles in some 20 ms, so none is kept
on disk.
"""

import functools
import platform
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from .recipe import COUNTERS, Recipe
from .symbols import DOUBLE, Symbol

_FLOAT, _I16, _I32, _I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_STORED_AS = {
    torch.float32: _FLOAT,
    torch.float64: DOUBLE,
    torch.float16: ir.HalfType(),
    torch.bfloat16: _I16,
}
# loop(addresses of θ, g and the state; numeric settings; start; stop; whether to store counters)
_SIGNATURE = ir.FunctionType(
    ir.VoidType(), [_I64.as_pointer(), DOUBLE.as_pointer(), _I64, _I64, _I64]
)
_VECTOR_BYTES = 32  # wider vectors, and prefetching, stream from memory more slowly
_FIXED = (bool, str, type(None))  # settings of these types are compiled in
_libraries: dict[Any, tuple[Any, int]] = {}


class Loop(NamedTuple):
    address: int
    numbers: np.ndarray  # the numeric settings, in the order in which it reads them
    settings: dict[str, Any]  # all of them, with any tensor's present value in its place
    width: int  # bytes of operands for each element


NO_LOOP = Loop(0, np.empty(0), {}, 0)


@functools.cache
def supports(dtype: torch.dtype) -> bool:
    """Whether loops can be compiled for this type on this processor."""
    if dtype == torch.float16 and platform.machine().lower() not in ("arm64", "aarch64"):
        return "+f16c" in cpu_target.target_context.codegen().magic_tuple()[2]
    return dtype in _STORED_AS or dtype in (torch.complex64, torch.complex128)


def compiled(recipe: Recipe, dtypes: tuple[torch.dtype, ...]) -> Loop:
    """The recipe's loop for operands of these types."""
    settings = recipe.settings
    fixed = [value if type(value) in _FIXED else float for value in settings.values()]
    key = (recipe.rule, dtypes, *recipe.state, *settings, *fixed)
    if (found := _libraries.get(key)) is None:
        found = _libraries.setdefault(key, _compile(recipe, dtypes))
    numbers = {name: float(value) for name, value in settings.items() if type(value) not in _FIXED}
    width = len(dtypes) * dtypes[0].itemsize
    return Loop(found[1], np.array([*numbers.values()]), settings | numbers, width)


@intrinsic
def call(typing_context: Any, loop: Any, row: Any, numbers: Any, start: Any, stop: Any, count: Any):  # type: ignore[no-untyped-def]
    """Call a compiled loop from a Numba kernel. All six arguments are int64, arrays by address."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        kinds = (_SIGNATURE.as_pointer(), *_SIGNATURE.args[:2])
        function, *pointers = map(builder.inttoptr, arguments[:3], kinds)
        builder.call(function, [*pointers, *arguments[3:]])

    return types.void(*[types.int64] * 6), emit


@global_compiler_lock
def _compile(recipe: Recipe, dtypes: tuple[torch.dtype, ...]) -> tuple[Any, int]:
    name = f"ravine_{recipe.rule.__name__}_{len(_libraries)}"
    library = cpu_target.target_context.codegen().create_library(name)
    module = library.create_ir_module(name)
    _write_loop(ir.Function(module, _SIGNATURE, name), recipe, dtypes)
    library.add_ir_module(module)
    return library, library.get_pointer_to_function(name)


def _write_loop(function: ir.Function, recipe: Recipe, dtypes: tuple[torch.dtype, ...]) -> None:
    builder = ir.IRBuilder(function.append_basic_block())
    row, numbers, start, stop, count = function.args
    body = _Body(builder, recipe, dtypes, row, numbers)
    lanes = _VECTOR_BYTES // dtypes[0].itemsize
    tail = builder.sub(stop, builder.srem(builder.sub(stop, start), _I64(lanes)))
    with cgutils.for_range_slice(builder, start, tail, _I64(lanes)) as (i, _):
        body.update(i, lanes)
    with cgutils.for_range(builder, stop, start=tail) as loop:
        body.update(loop.index, 1)
    with builder.if_then(cgutils.as_bool_bit(builder, count)):
        body.update(_I64(0), 1, counters=True)  # LLVM drops all that they do not depend on
    builder.ret_void()


class _Body:
    """Writes the instructions that load the operands, run the recipe and store its results."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        recipe: Recipe,
        dtypes: tuple[torch.dtype, ...],
        row: ir.Value,
        numbers: ir.Value,
    ) -> None:
        def read(array: ir.Value, k: int) -> ir.Value:
            return builder.load(builder.gep(array, [_I64(k)]))

        self.builder, self.dtype = builder, dtypes[0]
        names = [name for name, value in recipe.settings.items() if type(value) not in _FIXED]
        symbols = {n: Symbol(builder, read(numbers, k), scalar=True) for k, n in enumerate(names)}
        self.recipe = recipe._replace(settings=recipe.settings | symbols)
        self.pointers = {
            key: builder.inttoptr(read(row, k), _STORED_AS[dtypes[k]].as_pointer())
            for k, key in enumerate(("param", "grad", *recipe.state))
        }
        self.counters = {k: _load(builder, p) for k, p in self.pointers.items() if k in COUNTERS}

    def update(self, i: ir.Value, lanes: int, *, counters: bool = False) -> None:
        """Store the new values of `lanes` elements from the ith on, or else the new counters."""
        places = self.pointers | self._places(i, lanes)
        values = [
            self.counters[key] if key in COUNTERS else _load(self.builder, place)
            for key, place in places.items()
        ]
        results = self.recipe.evaluate(values, self.dtype)
        for key, result in zip(("param", *self.recipe.state), results, strict=True):
            if (key in COUNTERS) == counters:
                _store(self.builder, result, places[key])

    def _places(self, i: ir.Value, lanes: int) -> dict[str, ir.Value]:
        places = {}
        for key, pointer in self.pointers.items():
            if key not in COUNTERS:
                vector = ir.VectorType(pointer.type.pointee, lanes).as_pointer()
                places[key] = self.builder.bitcast(self.builder.gep(pointer, [i]), vector)
        return places


def _shaped(kind: ir.Type, like: ir.Type) -> ir.Type:
    return ir.VectorType(kind, like.count) if isinstance(like, ir.VectorType) else kind


def _load(builder: ir.IRBuilder, place: ir.Value) -> Symbol:
    """16-bit numbers are worked on as float32."""
    value = builder.load(place, align=1)
    short, word, single, double = (_shaped(k, value.type) for k in (_I16, _I32, _FLOAT, DOUBLE))
    if value.type == short:  # bfloat16 is the top half of a float32
        value = builder.bitcast(builder.shl(builder.zext(value, word), word(16)), single)
    return Symbol(builder, value if value.type == double else builder.fpext(value, single))


def _store(builder: ir.IRBuilder, symbol: Symbol, place: ir.Value) -> None:
    kind = place.type.pointee
    if kind != _shaped(_I16, kind):
        builder.store(builder.fptrunc(symbol.value, kind), place, align=1)
        return
    word = _shaped(_I32, kind)
    bits = builder.bitcast(symbol.value, word)
    odd = builder.and_(builder.lshr(bits, word(16)), word(1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, word(0x7FFF))), word(16))  # to even
    is_nan = symbol != symbol
    builder.store(
        builder.select(is_nan, kind(0x7FC0), builder.trunc(rounded, kind)), place, align=1
    )
