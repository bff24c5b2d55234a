"""Runs a schedule as machine code.

Examples in a batch never meet, so each thread takes a few of them through every time step, with
no barrier and with its scratch rows in cache. A schedule becomes a table of integers that one
kernel reads; each formula is a small compiled function that the table points to.
"""

import ast
import functools
import hashlib
import platform
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from ravine import jit, linalg, simd
from ravine.linalg import pairs, tiles
from ravine.linalg.memory import ZEROS
from ravine.linalg.pairs import multiply_as, narrow, pack_as
from ravine.linalg.tiles import TILE_ROWS, floats, size_of
from ravine.nn.formula import Formula
from ravine.nn.schedule import Apply, Multiply, Schedule
from ravine.simd import Value, Vectors, integer

# A row of the table: the operation, its width, a product's depth and matrix, then for each tape
# its address, time stride and example stride. Any other operation is a formula's address.
_PRODUCT, _PAIRED, _LOOKUP = 0, 1, 2
_TAPES = 4
_MOST_EXAMPLES = 64  # for one thread at a time
_FEWEST_ROWS = 8  # in all: with fewer, packing the matrices costs more than it saves

_kernel = functools.partial(jit.kernel, uses=[pairs, tiles, simd])


def suits(weight: Tensor, x: Tensor) -> bool:
    plain = linalg.is_plain(weight) and type(x) is Tensor and x.is_cpu
    return plain and x.shape[0] * x.shape[1] >= _FEWEST_ROWS


class Program:
    """A schedule with its matrices packed, which can run many times while they stay as they are."""

    def __init__(self, schedule: Schedule, like: Tensor, batch: int) -> None:
        self._zero, self._batch = ZEROS[like.dtype], batch
        buffers: list[Tensor] = []
        self._alive = schedule, buffers  # what the table points to
        rows = [
            _apply_row(op, self._zero)
            if isinstance(op, Apply)
            else _multiply_row(op, self._zero, buffers)
            for op in schedule
        ]
        width = max(map(len, rows))
        self._table = np.array([row + [0] * (width - len(row)) for row in rows], np.int64)

        threads = torch.get_num_threads()
        rounds = -(-batch // (threads * _MOST_EXAMPLES))
        unit = TILE_ROWS if batch >= threads * TILE_ROWS else 1
        self._share = -(-batch // (threads * rounds * unit)) * unit
        self._threads = threads if self._share < batch else 1

    def run(self, steps: range = range(1)) -> None:
        span = steps.start, steps.stop, steps.step
        _run(self._threads, self._zero, self._table, span, self._batch, self._share)


def _apply_row(op: Apply, zero: Any) -> list[int]:
    header = [_address(op.formula, zero.itemsize), op.outputs[0].shape[2], 0, 0]
    return header + _describe(*op.inputs, *op.outputs)


def _multiply_row(op: Multiply, zero: Any, buffers: list[Tensor]) -> list[int]:
    depth, width = op.matrix.shape
    size, tapes = zero.itemsize, [op.out, op.base, op.inputs]
    if op.inputs.dim() == 2:
        kind, matrix = _LOOKUP, op.matrix.contiguous()
    else:
        paired = pairs.allowed(op.matrix, depth)
        kind = _PAIRED if paired else _PRODUCT
        matrix = linalg.empty((tiles.packed_bytes(depth, width * size) // size,), op.out)
        row, column = op.matrix.stride()
        source = op.matrix.data_ptr(), row * size, column * size
        pack_as(zero, paired, matrix.data_ptr(), source, depth, width)
        if paired:  # room for the rounded inputs
            tapes.append(op.out.new_empty(op.out.shape[1], depth // 2).expand(2, -1, -1))
    buffers += [matrix, *tapes]
    return [kind, width, depth, matrix.data_ptr(), *_describe(*tapes)]


def _describe(*tapes: Tensor) -> list[int]:
    numbers = []
    for tape in tapes:
        size, strides = tape.element_size(), tape.stride()
        numbers += [tape.data_ptr(), strides[0] * size, strides[1] * size]
    return numbers


def _run_shares(zero: Any, table: np.ndarray, span: Any, batch: int, share: int) -> None:
    for i in numba.prange(-(-batch // share)):
        first = np.int64(i) * share
        _run_examples(zero, table, span, first, min(share, batch - first))


_run = jit.Threaded(_run_shares, uses=[pairs, tiles, simd])


@_kernel
def _run_examples(zero: Any, table: np.ndarray, span: Any, first: int, count: int) -> None:
    mode = _swap_float_mode(_FLUSH_DENORMALS)
    for t in range(span[0], span[1], span[2]):
        for i in range(len(table)):
            op = table[i]
            if op[0] > _LOOKUP:
                _call(op[0], op.ctypes.data, t, first, count)
                continue
            out, base, inputs = (
                _rows(op, 0, t, first),
                _rows(op, 1, t, first),
                _rows(op, 2, t, first),
            )
            if op[0] == _LOOKUP:
                _look_up(zero, out, base, inputs, op[3], count, op[1])
                continue
            a = inputs[0], inputs[1], size_of(zero)
            if op[0] == _PAIRED:
                a = narrow(_rows(op, 3, t, first)[0], a[0], a[1], count, op[2])
            multiply_as(zero, op[0] == _PAIRED, out, base, a, op[3], (count, op[2], op[1]))
    _swap_float_mode(mode)


@_kernel
def _rows(op: np.ndarray, tape: int, t: int, first: int) -> tuple[int, int]:
    i = _TAPES + 3 * tape
    return op[i] + t * op[i + 1] + first * op[i + 2], op[i + 2]


@_kernel
def _look_up(zero: Any, out: Any, base: Any, ids: Any, table: int, count: int, width: int) -> None:
    for i in range(count):
        token = floats(np.int64(0), ids[0] + i * ids[1], 1)[0]
        row = floats(zero, table + token * width * size_of(zero), width)
        target, start = (
            floats(zero, out[0] + i * out[1], width),
            floats(zero, base[0] + i * base[1], width),
        )
        if out[0] == base[0]:  # spelt out, or the loop would not be vectorised
            for j in range(width):
                target[j] += row[j]
        else:
            for j in range(width):
                target[j] = start[j] + row[j]


@functools.cache
def _address(formula: Formula, size: int) -> int:
    """Compile a formula to f(table row, t, first example, count), and give its address."""
    source = repr((size, *formula))

    def apply(op: int, t: int, first: int, count: int) -> None:
        _apply(source, op, t, first, count)

    apply.__qualname__ = f"formula_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    compiled = _kernel(apply).get_compile_result(types.void(*[types.int64] * 4))
    return types.CompileResultWAP(compiled).__wrapper_address__()


@intrinsic(prefer_literal=True)
def _apply(_: Any, source: Any, op: Any, t: Any, first: Any, count: Any) -> Any:
    size, *fields = ast.literal_eval(source.literal_value)
    formula = Formula(*fields)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        v = Vectors(builder, size)
        _, op, t, first, count = arguments

        def field(i: int) -> Value:
            return builder.load(builder.inttoptr(v.at(op, i, 8), op.type.as_pointer()))

        def emit(mask: Value | None) -> None:
            addresses = [v.at(row, column, size) for row in rows]
            inputs = [v.load(address, mask) for address in addresses[: formula.inputs]]
            results = formula.evaluate(v, inputs)
            for result, address in zip(results, addresses[formula.inputs :], strict=True):
                v.store(result, address, mask)

        places = range(_TAPES, _TAPES + 3 * (formula.inputs + len(formula.outputs)), 3)
        tapes = [(v.at(field(i), t, field(i + 1)), field(i + 2)) for i in places]
        width = field(1)
        with cgutils.for_range(builder, builder.add(first, count), start=first) as example:
            rows = [v.at(address, example.index, stride) for address, stride in tapes]
            with cgutils.for_range_slice(builder, integer(0), width, integer(v.lanes)) as (
                column,
                _,
            ):
                v.whole_or_masked(builder.sub(width, column), emit)

    return types.void(source, *[types.int64] * 4), generate


@intrinsic
def _call(_: Any, address: Any, op: Any, t: Any, first: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        function = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 4)
        builder.call(builder.inttoptr(arguments[0], function.as_pointer()), arguments[1:])

    return types.void(*[types.int64] * 5), generate


# Gradients that fade over many steps become denormal, and x86 processors crawl on those.
_FLUSH_DENORMALS = 0x9FC0


@intrinsic
def _swap_float_mode(_: Any, mode: Any) -> Any:
    """Set this thread's MXCSR register, and return what it held. Only x86 has one."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        before, after = (cgutils.alloca_once_value(builder, arguments[0]) for _ in range(2))
        if platform.machine() in ("x86_64", "AMD64"):
            for name, slot in ("stmxcsr", before), ("ldmxcsr", after):
                kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
                function = cgutils.get_or_insert_function(
                    builder.module, kind, f"llvm.x86.sse.{name}"
                )
                builder.call(function, [builder.bitcast(slot, cgutils.voidptr_t)])
        return builder.load(before)

    return types.int32(types.int32), generate
