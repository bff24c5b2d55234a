"""Arithmetic on the processor's widest vectors, for the bodies of Numba intrinsics.

Numba's own vectoriser neither keeps a tile of a matrix product in registers nor vectorises tanh.
Addresses and strides are plain integers, in bytes.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, codegen, config

FEATURES = (config.CPU_FEATURES or codegen.get_host_cpu_features()).split(",")
VECTOR_BYTES = 64 if "+avx512f" in FEATURES else 32 if "+avx" in FEATURES else 16
REGISTERS = 32 if "+avx512f" in FEATURES or "+neon" in FEATURES else 16
# Intel's processors have the instruction too, but it is no faster there than float32's.
FAST_BFLOAT16 = "+avx512bf16" in FEATURES and "+sse4a" in FEATURES

Value = Any  # an llvmlite value


def integer(value: int) -> Value:
    return ir.Constant(ir.IntType(64), value)


class Vectors:
    """Emits vector instructions for floats of `size` bytes, by default a register's worth."""

    def __init__(self, builder: ir.IRBuilder, size: int, lanes: int | None = None) -> None:
        self.builder, self.size = builder, size
        self.lanes = lanes or VECTOR_BYTES // size
        self.type = ir.VectorType(ir.FloatType() if size == 4 else ir.DoubleType(), self.lanes)

    def at(self, address: Value, index: Value | int, stride: Value | int) -> Value:
        index, stride = (integer(n) if isinstance(n, int) else n for n in (index, stride))
        return self.builder.add(address, self.builder.mul(index, stride))

    def first(self, count: Value) -> Value:
        """A mask of the first `count` lanes."""
        count = self.builder.trunc(count, ir.IntType(32))
        order = ir.Constant(ir.VectorType(count.type, self.lanes), list(range(self.lanes)))
        return self.builder.icmp_signed("<", order, self.splat(count))

    def whole_or_masked(self, count: Value, emit: Callable[[Value | None], None]) -> None:
        """Emit code twice, so that only a partial vector pays for its mask."""
        is_whole = self.builder.icmp_signed(">=", count, integer(self.lanes))
        with self.builder.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                emit(None)
            with partial:
                emit(self.first(count))

    def load(self, address: Value, mask: Value | None = None) -> Value:
        pointer = self.builder.inttoptr(address, self.type.as_pointer())
        if mask is None:
            return self.builder.load(pointer, align=self.size)
        return self._call("masked.load", self.type, pointer, self._alignment, mask, self.zero())

    def store(self, value: Value, address: Value, mask: Value | None = None) -> None:
        pointer = self.builder.inttoptr(address, self.type.as_pointer())
        if mask is None:
            self.builder.store(value, pointer, align=self.size)
        else:
            self._call("masked.store", ir.VoidType(), value, pointer, self._alignment, mask)

    def broadcast(self, address: Value) -> Value:
        pointer = self.builder.inttoptr(address, self.type.element.as_pointer())
        return self.splat(self.builder.load(pointer))

    def constant(self, value: float) -> Value:
        return ir.Constant(self.type, [value] * self.lanes)

    def zero(self) -> Value:
        return self.constant(0.0)

    def one(self) -> Value:
        return self.constant(1.0)

    def add(self, a: Value, b: Value) -> Value:
        return self.builder.fadd(a, b, flags=["contract"])

    def sub(self, a: Value, b: Value) -> Value:
        return self.builder.fsub(a, b, flags=["contract"])

    def mul(self, a: Value, b: Value) -> Value:
        return self.builder.fmul(a, b, flags=["contract"])

    def dot(self, total: Value, a: Value, b: Value) -> Value:
        """total + a·b in each lane, where a lane holds two bfloat16. Needs `FAST_BFLOAT16`."""
        words = ir.VectorType(ir.IntType(32), self.lanes)
        signature = ir.FunctionType(self.type, [self.type, words, words])
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(
            function, [total, *(self.builder.bitcast(x, words) for x in (a, b))]
        )

    def relu(self, x: Value) -> Value:
        return self._bound(x, "<", 0.0)

    def positive(self, x: Value) -> Value:
        return self.builder.uitofp(self.builder.fcmp_ordered(">", x, self.zero()), self.type)

    def tanh(self, x: Value) -> Value:
        grown = self._expm1(self.add(x, x))
        return self.builder.fdiv(grown, self.add(grown, self.constant(2.0)))

    def sigmoid(self, x: Value) -> Value:
        grown = self._expm1(self.builder.fneg(x))
        return self.builder.fdiv(self.one(), self.add(grown, self.constant(2.0)))

    def _expm1(self, x: Value) -> Value:
        """exp(x) − 1 = 2ⁿ(exp(r) − 1) + 2ⁿ − 1, where x = n·ln 2 + r and r is small."""
        mantissa, bias, limit, terms = (23, 127, 80, 7) if self.size == 4 else (52, 1023, 700, 13)
        x = self._bound(self._bound(x, ">", float(limit)), "<", float(-limit))
        # Adding this rounds to an integer, and leaves the exponent of 2ⁿ in the lowest bits.
        rounder = self.constant(1.5 * 2**mantissa + bias)
        rounded = self.add(self.mul(x, self.constant(1 / math.log(2))), rounder)
        r = self.sub(x, self.mul(self.sub(rounded, rounder), self.constant(math.log(2))))
        series = self.constant(1 / math.factorial(terms))
        for k in range(terms - 1, 0, -1):
            series = self.add(self.mul(series, r), self.constant(1 / math.factorial(k)))
        bits = self.builder.bitcast(rounded, ir.VectorType(ir.IntType(8 * self.size), self.lanes))
        bits = self.builder.shl(bits, ir.Constant(bits.type, [mantissa] * self.lanes))
        power = self.builder.bitcast(bits, self.type)
        return self.add(self.mul(power, self.mul(series, r)), self.sub(power, self.one()))

    def _bound(self, x: Value, beyond: str, limit: float) -> Value:
        """`limit` where x is beyond it. A NaN stays a NaN."""
        edge = self.constant(limit)
        return self.builder.select(self.builder.fcmp_ordered(beyond, x, edge), edge, x)

    def splat(self, scalar: Value) -> Value:
        empty = ir.Constant(ir.VectorType(scalar.type, self.lanes), ir.Undefined)
        vector = self.builder.insert_element(empty, scalar, integer(0))
        lane_zero = ir.Constant(ir.VectorType(ir.IntType(32), self.lanes), None)
        return self.builder.shuffle_vector(vector, empty, lane_zero)

    @property
    def _alignment(self) -> Value:
        return ir.Constant(ir.IntType(32), self.size)

    def _call(self, name: str, returns: ir.Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(returns, [argument.type for argument in arguments])
        name = f"llvm.{name}.v{self.lanes}f{8 * self.size}.p0"
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments)
