"""Square blocks of bfloat16, in the layout that AVX-512's dot-product instruction reads.

A block holds 32 rows and 32 columns as 16 lines. Line k has, for each row, the pair of values in
columns 2k and 2k + 1. A panel is the blocks of the same 32 rows, one after another, so a product
of two panels reads both straight through. Everything is addressed in bytes.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ravine.simd import Value, Vectors, integer

SIDE = 32
LINE_BYTES = 4 * SIDE
BLOCK_BYTES = LINE_BYTES * SIDE // 2
TILE = 8  # columns of the result that are summed in registers at once

_I32 = ir.IntType(32)
_WORDS, _HALVES = ir.VectorType(_I32, 16), ir.VectorType(ir.IntType(16), 32)
_ADDRESS = types.int64


class _Pairs(Vectors):
    """Adds instructions on vectors of 16 pairs of bfloat16, which pass as vectors of float32."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        super().__init__(builder, 4)

    def join(self, first: Value, second: Value) -> Value:
        signature = ir.FunctionType(_HALVES, [self.type, self.type])
        name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
        rounded = cgutils.get_or_insert_function(self.builder.module, signature, name)
        halves = self.builder.call(rounded, [second, first])
        return self.shuffle(halves, halves, [k // 2 + k % 2 * 16 for k in range(32)])

    def split(self, pairs: Value) -> list[Value]:
        """bfloat16 is the top half of a float32."""
        builder, words = self.builder, self.builder.bitcast(pairs, _WORDS)
        first, second = builder.shl(words, _WORDS(16)), builder.and_(words, _WORDS(-1 << 16))
        return [builder.bitcast(each, self.type) for each in (first, second)]

    def shuffle(self, a: Value, b: Value, order: list[int]) -> Value:
        """Pick from both vectors, in as many equal pieces as `order` names."""
        kind = ir.VectorType(ir.IntType(512 // len(order)), len(order))
        a, b = (self.builder.bitcast(each, kind) for each in (a, b))
        picked = self.builder.shuffle_vector(a, b, ir.VectorType(_I32, len(order))(order))
        return self.builder.bitcast(picked, self.type)

    def spread(self, number: Value) -> Value:
        return self.splat(self.builder.fptrunc(number, self.type.element))


def _half_line(v: _Pairs, block: Value, line: Value | int, half: int) -> Value:
    return v.at(v.at(block, line, LINE_BYTES), half, LINE_BYTES // 2)


@intrinsic
def multiply(_: Any, out: Any, base: Any, factors: Any, weights: Any, column: Any) -> Any:
    """`TILE` columns, from `column` on, of the block α·PQᵀ + β·base + γ·I.

    `factors` is two panels and their length in lines, and `weights` is (α, β, γ).
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        v, (out, base, factors, weights, column) = _Pairs(builder), arguments
        p, q, lines = cgutils.unpack_tuple(builder, factors)
        alpha, beta, gamma = map(v.spread, cgutils.unpack_tuple(builder, weights))
        sums = _sum_products(v, p, v.at(q, column, 4), lines)
        out, base = (v.at(block, column, LINE_BYTES // 2) for block in (out, base))
        for half, totals in enumerate(sums):
            for line in range(TILE // 2):
                values = v.split(v.load(_half_line(v, base, line, half)))
                for k in (0, 1):
                    lane = builder.add(column, integer(2 * line + k - 16 * half))
                    diagonal = builder.xor(v.first(lane), v.first(builder.add(lane, integer(1))))
                    rest = v.add(v.mul(beta, values[k]), builder.select(diagonal, gamma, v.zero()))
                    values[k] = v.add(v.mul(alpha, totals[2 * line + k]), rest)
                v.store(v.join(*values), _half_line(v, out, line, half))

    return types.void(_ADDRESS, _ADDRESS, factors, weights, types.int64), generate


def _sum_products(v: _Pairs, p: Value, q: Value, lines: Value) -> list[list[Value]]:
    builder = v.builder
    sums = [[cgutils.alloca_once_value(builder, v.zero()) for _ in range(TILE)] for _ in (0, 1)]
    with cgutils.for_range(builder, lines) as loop:
        rows = [v.load(_half_line(v, p, loop.index, half)) for half in (0, 1)]
        for k in range(TILE):
            pair = v.broadcast(v.at(v.at(q, loop.index, LINE_BYTES), k, 4))
            for pairs, totals in zip(rows, sums, strict=True):
                builder.store(v.dot(builder.load(totals[k]), pairs, pair), totals[k])
    return [[builder.load(total) for total in totals] for totals in sums]


@intrinsic
def transpose(_: Any, target: Any, source: Any) -> Any:
    """Each quarter is 8 × 8 cells of 2 × 2 values. Transpose the cells, then move them."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        v, (target, source) = _Pairs(builder), arguments
        within_cells = [cell + k for cell in range(0, 32, 4) for k in (0, 2, 1, 3)]
        zips = [[start + k // 2 + k % 2 * 8 for k in range(8)] for start in (0, 4)]
        for i, j in (0, 0), (0, 1), (1, 0), (1, 1):
            lines = [v.load(_half_line(v, source, 8 * i + k, j)) for k in range(8)]
            lines = [v.shuffle(line, line, within_cells) for line in lines]
            for _ in range(3):  # three perfect shuffles transpose 8 × 8
                lines = [v.shuffle(lines[k], lines[k + 4], z) for k in range(4) for z in zips]
            for k, line in enumerate(lines):
                v.store(line, _half_line(v, target, 8 * j + k, i))

    return types.void(_ADDRESS, _ADDRESS), generate


@intrinsic
def exchange(_: Any, block: Any, floats: Any, shape: Any, packing: Any) -> Any:
    """Fill a block with the transpose of a float32 matrix's corner, or the reverse.

    `floats` is (address, row stride), and `shape` is how much of the matrix lies from there on.
    Beyond it, the block gets zeros.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        v, (block, floats, shape, packing) = _Pairs(builder), arguments
        corner, stride = cgutils.unpack_tuple(builder, floats)
        height, width = cgutils.unpack_tuple(builder, shape)

        def place(row: Value, half: int) -> tuple[Value, Value]:
            inside = builder.select(builder.icmp_signed("<", row, height), width, integer(0))
            mask = v.first(builder.sub(inside, integer(16 * half)))
            return v.at(v.at(corner, row, stride), half, 64), mask

        with cgutils.for_range(builder, integer(SIDE // 2)) as loop:
            rows = [v.at(integer(k), loop.index, 2) for k in (0, 1)]
            for half in (0, 1):
                pairs, places = (
                    _half_line(v, block, loop.index, half),
                    [place(r, half) for r in rows],
                )
                with builder.if_else(packing) as (pack, unpack):
                    with pack:
                        v.store(v.join(*(v.load(*each) for each in places)), pairs)
                    with unpack:
                        for values, each in zip(v.split(v.load(pairs)), places, strict=True):
                            v.store(values, *each)

    return types.void(_ADDRESS, floats, shape, types.boolean), generate
