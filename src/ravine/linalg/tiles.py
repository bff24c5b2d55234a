"""The inner matrix product: C = base + A·B, one tile of registers at a time.

B is first packed into panels as wide as a tile. Everything is addressed in bytes, and `zero` is
there only to give the float type. An integer `zero` stands for the bfloat16 of `pairs`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from ravine import jit, simd
from ravine.simd import REGISTERS, VECTOR_BYTES, Value, Vectors, integer

TILE_ROWS = REGISTERS // 4  # the sums fill three quarters of the registers
TILE_VECTORS = 3
PANEL_BYTES = TILE_VECTORS * VECTOR_BYTES

kernel = partial(jit.kernel, uses=[simd])


def packed_bytes(depth: int, row_bytes: int) -> int:
    return depth * -(-row_bytes // PANEL_BYTES) * PANEL_BYTES


@kernel
def pack(zero: Any, packed: int, b: int, b_row: int, b_column: int, depth: int, width: int) -> None:
    """Copy B, of shape (depth, width), into panels. Lanes past its last column become zero."""
    size = size_of(zero)
    columns = PANEL_BYTES // size
    for start in range(0, width, columns):
        panel, source = packed + start * size * depth, b + start * b_column
        count = min(columns, width - start)
        if b_column == size:
            for k in range(depth):
                _copy_panel_row(zero, panel + k * PANEL_BYTES, source + k * b_row, count)
            continue
        for top in range(0, depth, 16):  # in blocks, so that reads and writes both stay cached
            for j in range(columns):
                for k in range(top, min(top + 16, depth)):
                    value = (
                        floats(zero, source + k * b_row + j * b_column, 1)[0] if j < count else 0
                    )
                    floats(zero, panel + k * PANEL_BYTES, columns)[j] = value


@kernel
def multiply(
    zero: Any,
    c: tuple[int, int],
    base: tuple[int, int],
    a: tuple[int, int, int],
    packed: int,
    shape: tuple[int, int, int],
) -> None:
    """Matrices are (address, row stride[, column stride]); `shape` is (rows, depth, columns)."""
    height, depth, width = shape
    size = size_of(zero)
    for j in range(0, width * size, PANEL_BYTES):
        columns = min(PANEL_BYTES, width * size - j) // size
        for i in range(0, height, TILE_ROWS):
            _tile(
                zero,
                (c[0] + i * c[1] + j, c[1], base[0] + i * base[1] + j, base[1]),
                (a[0] + i * a[1], a[1], a[2], packed + j * depth),
                (min(TILE_ROWS, height - i), depth, columns),
            )


@kernel
def floats(zero: Any, address: int, count: int) -> Any:
    return carray(_pointer(zero, address), count)


@intrinsic
def size_of(_: Any, zero: Any) -> Any:
    return types.int64(zero), lambda *_: integer(zero.bitwidth // 8)


@intrinsic
def _pointer(_: Any, zero: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        return builder.inttoptr(arguments[1], context.get_value_type(signature.return_type))

    return types.CPointer(zero)(zero, types.int64), generate


@intrinsic
def _copy_panel_row(_: Any, zero: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        v = Vectors(builder, zero.bitwidth // 8)
        _, target, source, count = arguments
        for j in range(TILE_VECTORS):
            mask = v.first(builder.sub(count, integer(j * v.lanes)))
            v.store(v.load(v.at(source, j, VECTOR_BYTES), mask), v.at(target, j, VECTOR_BYTES))

    return types.void(zero, types.int64, types.int64, types.int64), generate


@intrinsic
def _tile(_: Any, zero: Any, result: Any, factors: Any, shape: Any) -> Any:
    """Branch to the smallest tile that covers `shape`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        v = Vectors(builder, zero.bitwidth // 8)
        result, factors, shape = (cgutils.unpack_tuple(builder, each) for each in arguments[1:])
        rows, _, columns = shape
        paired = isinstance(zero, types.Integer)
        if paired and not simd.FAST_BFLOAT16:  # kernels name pairs everywhere, but use them there
            return
        for fewest, height in (0, 1), (1, TILE_ROWS // 2), (TILE_ROWS // 2, TILE_ROWS):
            for vectors in range(1, TILE_VECTORS + 1):
                fits = builder.and_(
                    _within(builder, rows, fewest, height),
                    _within(builder, columns, (vectors - 1) * v.lanes, vectors * v.lanes),
                )
                with builder.if_then(fits):
                    sums = _sum_products(v, (height, vectors), factors, shape, paired)
                    _store_tile(v, sums, result, shape)

    return types.void(zero, result, factors, shape), generate


def _within(builder: Any, n: Value, above: int, most: int) -> Value:
    return builder.and_(
        builder.icmp_signed(">", n, integer(above)), builder.icmp_signed("<=", n, integer(most))
    )


def _rows(v: Vectors, address: Value, stride: Value, height: int, count: Value) -> list[Value]:
    """Row addresses. A tile taller than `count` repeats the last row, and so needs no branch."""
    last, builder = v.builder.sub(count, integer(1)), v.builder
    indices = [integer(i) for i in range(height)]
    clamped = [builder.select(builder.icmp_signed("<", i, last), i, last) for i in indices]
    return [v.at(address, i, stride) for i in clamped]


def _sum_products(
    v: Vectors,
    tile: tuple[int, int],
    factors: Sequence[Value],
    shape: Sequence[Value],
    paired: bool,
) -> list[list[Value]]:
    builder, (height, vectors) = v.builder, tile
    add_product = v.dot if paired else lambda total, a, b: v.add(total, v.mul(a, b))
    (a, a_row, a_column, panel), (count, depth, _) = factors, shape
    a_rows = _rows(v, a, a_row, height, count)
    sums = [[cgutils.alloca_once_value(builder, v.zero()) for _ in range(vectors)] for _ in a_rows]
    with cgutils.for_range(builder, depth) as loop:
        b_row = v.at(panel, loop.index, PANEL_BYTES)
        b = [v.load(v.at(b_row, j, VECTOR_BYTES)) for j in range(vectors)]
        for row, totals in zip(a_rows, sums, strict=True):
            a_value = v.broadcast(v.at(row, loop.index, a_column))
            for b_value, total in zip(b, totals, strict=True):
                builder.store(add_product(builder.load(total), a_value, b_value), total)
    return [[builder.load(total) for total in totals] for totals in sums]


def _store_tile(
    v: Vectors, sums: list[list[Value]], result: Sequence[Value], shape: Sequence[Value]
) -> None:
    (c, c_row, base, base_row), (count, _, columns) = result, shape
    c_rows = _rows(v, c, c_row, len(sums), count)
    base_rows = _rows(v, base, base_row, len(sums), count)
    last = len(sums[0]) - 1

    def store_column(j: int, mask: Value | None) -> None:
        # All loads come first: base may be C itself, and rows may repeat.
        bases = [v.load(v.at(row, j, VECTOR_BYTES), mask) for row in base_rows]
        for row, start, totals in zip(c_rows, bases, sums, strict=True):
            v.store(v.add(start, totals[j]), v.at(row, j, VECTOR_BYTES), mask)

    for j in range(last):
        store_column(j, None)
    left = v.builder.sub(columns, integer(last * v.lanes))
    v.whole_or_masked(left, lambda mask: store_column(last, mask))
