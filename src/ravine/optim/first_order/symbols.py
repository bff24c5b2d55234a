"""Stand-ins for tensors and floats, whose arithmetic writes LLVM instructions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

DOUBLE = ir.DoubleType()


def _operator(instruction: str, *, reflected: bool = False) -> Callable[[Symbol, Any], Symbol]:
    def apply(self: Symbol, other: Any) -> Symbol:
        a, b = self._beside(other)[:: -1 if reflected else 1]
        return a._like(getattr(self.builder, instruction)(a.value, b.value))

    return apply


class Symbol:
    """A number, or a vector of them, in the code that is being written.

    Types mix as they do in torch. A `scalar` stands for a Python float: it is worked out in
    float64, and takes a tensor's type when it meets one. LLVM lifts that work out of the loop.
    """

    def __init__(self, builder: ir.IRBuilder, value: ir.Value, *, scalar: bool = False) -> None:
        self.builder, self.value, self.scalar = builder, value, scalar

    __add__, __radd__ = _operator("fadd"), _operator("fadd", reflected=True)
    __sub__, __rsub__ = _operator("fsub"), _operator("fsub", reflected=True)
    __mul__, __rmul__ = _operator("fmul"), _operator("fmul", reflected=True)
    _divide, __rtruediv__ = _operator("fdiv"), _operator("fdiv", reflected=True)

    def __truediv__(self, other: Any) -> Symbol:
        other = self._symbol(other)
        # One division outside the loop is cheaper than one for each element.
        return self * (1 / other) if other.scalar and not self.scalar else self._divide(other)

    def __neg__(self) -> Symbol:
        return self._like(self.builder.fneg(self.value))

    def __pow__(self, other: Any) -> Symbol:
        return self._call("llvm.pow", *self._beside(other))

    def __rpow__(self, other: Any) -> Symbol:
        return self._symbol(other) ** self

    def __ne__(self, other: Any) -> Any:
        a, b = self._beside(other)
        return self.builder.fcmp_unordered("!=", a.value, b.value)

    def __bool__(self) -> bool:
        raise TypeError("a rule cannot branch on a number")

    def sqrt(self) -> Symbol:
        return self._call("llvm.sqrt", self)

    def abs(self) -> Symbol:
        return self._call("llvm.fabs", self)

    def where(self, condition: ir.Value, other: Any) -> Symbol:
        a, b = self._beside(other)
        return a._like(self.builder.select(condition, a.value, b.value))

    def maximum(self, other: Any) -> Symbol:
        """NaN if either is, as in torch."""
        a, b = self._beside(other)
        larger = self.builder.fcmp_ordered(">", a.value, b.value)
        return a.where(self.builder.or_(larger, a != a), b)

    def clamp(self, low: Any, high: Any = None) -> Symbol:
        return self.maximum(low) if high is None else -(-self.maximum(low)).maximum(-high)

    def item(self) -> Symbol:
        return Symbol(self.builder, self.builder.fpext(self.value, DOUBLE), scalar=True)

    def _symbol(self, other: Any) -> Symbol:
        if isinstance(other, Symbol):
            return other
        return Symbol(self.builder, DOUBLE(float(other)), scalar=True)

    def _beside(self, other: Any) -> list[Symbol]:
        """Both operands in one type."""
        pair = [self, self._symbol(other)]
        lead = pair[1] if self.scalar else self
        return [lead._like(each._as(lead.value.type)) for each in pair]

    def _as(self, kind: ir.Type) -> ir.Value:
        if kind == self.value.type or not isinstance(kind, ir.VectorType):
            return self.builder.fptrunc(self.value, kind)
        lane, first = self.builder.fptrunc(self.value, kind.element), ir.IntType(32)(0)
        vector = self.builder.insert_element(kind(None), lane, first)
        return self.builder.shuffle_vector(
            vector, vector, ir.VectorType(first.type, kind.count)(None)
        )

    def _like(self, value: ir.Value) -> Symbol:
        return Symbol(self.builder, value, scalar=self.scalar)

    def _call(self, name: str, *operands: Symbol) -> Symbol:
        values = [each.value for each in operands]
        kind = values[0].type
        signature = ir.FunctionType(kind, [kind] * len(values))
        vector = isinstance(kind, ir.VectorType)
        name += (
            f".v{kind.count}{kind.element.intrinsic_name}" if vector else f".{kind.intrinsic_name}"
        )
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return operands[0]._like(self.builder.call(function, values))
