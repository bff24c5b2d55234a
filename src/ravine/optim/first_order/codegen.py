"""Compile a recipe into one vectorised loop over raw memory, with Numba's LLVM back end.

Only the options in use reach the machine code. A variant compiles in some 20 ms, so none is kept
on disk.
"""

import functools
import platform
from typing import Any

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
_FIXED = (bool, str, type(None))  # settings of these types are compiled in
_libraries: dict[Any, tuple[Any, int]] = {}


@functools.cache
def supports(dtype: torch.dtype) -> bool:
    """Whether loops can be compiled for this type on this processor."""
    if dtype == torch.float16 and platform.machine().lower() not in ("arm64", "aarch64"):
        return "+f16c" in cpu_target.target_context.codegen().magic_tuple()[2]
    return dtype in _STORED_AS or dtype in (torch.complex64, torch.complex128)


def compiled(recipe: Recipe, dtypes: tuple[torch.dtype, ...]) -> tuple[int, list[float]]:
    """The address of the recipe's loop for operands of these types, and the numbers it reads."""
    settings = recipe.settings
    fixed = [value if type(value) in _FIXED else float for value in settings.values()]
    key = (recipe.rule, dtypes, *recipe.state, *settings, *fixed)
    if (found := _libraries.get(key)) is None:
        found = _libraries.setdefault(key, _compile(recipe, dtypes))
    return found[1], [float(value) for value in settings.values() if type(value) not in _FIXED]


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
    recipe = recipe._replace(settings=_read_settings(builder, recipe.settings, numbers))
    pointers = [
        builder.inttoptr(builder.load(builder.gep(row, [_I64(k)])), _STORED_AS[dtype].as_pointer())
        for k, dtype in enumerate(dtypes)
    ]
    counters = {
        k: _load(builder, pointers[k]) for k, key in enumerate(recipe.state, 2) if key in COUNTERS
    }

    def step(i: ir.Value) -> tuple[list[ir.Value], dict[int, Symbol]]:
        places = [p if k in counters else builder.gep(p, [i]) for k, p in enumerate(pointers)]
        operands = [
            counters[k] if k in counters else _load(builder, p) for k, p in enumerate(places)
        ]
        written = (0, *range(2, len(places)))  # all but the gradient
        return places, dict(zip(written, recipe.evaluate(operands, dtypes[0]), strict=True))

    with cgutils.for_range(builder, stop, start=start) as loop:
        places, results = step(loop.index)
        for k in sorted(results.keys() - counters.keys()):
            _store(builder, results[k], places[k])
    with builder.if_then(cgutils.as_bool_bit(builder, count)):
        places, results = step(_I64(0))  # LLVM drops all that the counters do not depend on
        for k in counters:
            _store(builder, results[k], places[k])
    builder.ret_void()


def _read_settings(builder: ir.IRBuilder, settings: dict[str, Any], numbers: ir.Value) -> Any:
    names = [name for name, value in settings.items() if type(value) not in _FIXED]
    return settings | {
        name: Symbol(builder, builder.load(builder.gep(numbers, [_I64(k)])), scalar=True)
        for k, name in enumerate(names)
    }


def _load(builder: ir.IRBuilder, place: ir.Value) -> Symbol:
    """16-bit numbers are worked on as float32."""
    value = builder.load(place)
    if value.type == _I16:  # bfloat16 is the top half of a float32
        value = builder.bitcast(builder.shl(builder.zext(value, _I32), _I32(16)), _FLOAT)
    return Symbol(builder, value if value.type == DOUBLE else builder.fpext(value, _FLOAT))


def _store(builder: ir.IRBuilder, symbol: Symbol, place: ir.Value) -> None:
    if place.type.pointee != _I16:
        builder.store(builder.fptrunc(symbol.value, place.type.pointee), place)
        return
    bits = builder.bitcast(symbol.value, _I32)
    odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, _I32(0x7FFF))), _I32(16))  # to even
    builder.store(
        builder.select(symbol != symbol, _I16(0x7FC0), builder.trunc(rounded, _I16)), place
    )
