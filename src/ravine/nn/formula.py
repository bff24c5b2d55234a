"""Elementwise equations as data, so that one definition gives a cell's derivatives too."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True, eq=False)
class Term:
    """A value in an equation. It has the methods of a tensor that cells may use."""

    op: str = "input"
    args: tuple[Term, ...] = ()

    def __add__(self, other: Term) -> Term:
        return other if self is ZERO else self if other is ZERO else Term("add", (self, other))

    def __sub__(self, other: Term) -> Term:
        return self if other is ZERO else Term("sub", (self, other))

    def __mul__(self, other: Term) -> Term:
        return ZERO if ZERO in (self, other) else Term("mul", (self, other))

    def tanh(self) -> Term:
        return Term("tanh", (self,))

    def sigmoid(self) -> Term:
        return Term("sigmoid", (self,))

    def relu(self) -> Term:
        return Term("relu", (self,))


ZERO, ONE = Term("zero"), Term("one")

# For y = op(*args) and a change d: d times the slope of y in each argument.
_CHAIN_RULES: dict[str, Callable[..., tuple[Term, ...]]] = {
    "add": lambda d, y, a, b: (d, d),
    "sub": lambda d, y, a, b: (d, ZERO - d),
    "mul": lambda d, y, a, b: (d * b, d * a),
    "tanh": lambda d, y, a: (d * (ONE - y * y),),
    "sigmoid": lambda d, y, a: (d * (y - y * y),),
    "relu": lambda d, y, a: (d * Term("positive", (y,)),),
}
_COSTLY = ("input", "tanh", "sigmoid", "relu")


class Formula(NamedTuple):
    """Straight-line code. Values are numbered: the inputs, then one for each instruction."""

    inputs: int
    instructions: tuple[tuple[str, tuple[int, ...]], ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, inputs: Sequence[Term], outputs: Sequence[Term]) -> Formula:
        steps = [term for term in _ordered(outputs, inputs.__contains__) if term not in inputs]
        number = {term: i for i, term in enumerate([*inputs, *steps])}
        instructions = tuple((term.op, tuple(number[a] for a in term.args)) for term in steps)
        return cls(len(inputs), instructions, tuple(number[term] for term in outputs))

    def evaluate(self, arithmetic: Any, inputs: Iterable[Any]) -> list[Any]:
        """`arithmetic` has a method for each op: it computes, or it emits machine code."""
        values = list(inputs)
        for op, args in self.instructions:
            values.append(getattr(arithmetic, op)(*(values[i] for i in args)))
        return [values[i] for i in self.outputs]


def push_forward(
    inputs: Sequence[Term], outputs: Sequence[Term], changes: Sequence[Term]
) -> list[Term]:
    """How the outputs change when the inputs change by `changes`."""
    change = dict(zip(inputs, changes, strict=True))
    for y in _ordered(outputs):
        if y.args:
            parts = (_CHAIN_RULES[y.op](change[a], y, *y.args)[i] for i, a in enumerate(y.args))
            change[y] = sum(parts, ZERO)
    return [change[y] for y in outputs]


def pull_back(inputs: Sequence[Term], outputs: Sequence[Term], grads: Sequence[Term]) -> list[Term]:
    """The gradients of the inputs, given those of the outputs."""
    grad = dict(zip(outputs, grads, strict=True))
    for y in reversed(_ordered(outputs)):
        if y.args:
            for a, part in zip(y.args, _CHAIN_RULES[y.op](grad[y], y, *y.args), strict=True):
                grad[a] = grad.get(a, ZERO) + part
    return [grad.get(x, ZERO) for x in inputs]


def worth_saving(outputs: Sequence[Term], derivatives: Sequence[Term]) -> list[Term]:
    """The values behind `outputs` that the derivatives read, and cannot cheaply work out again."""
    costly = [term for term in _ordered(outputs) if term.op in _COSTLY]
    return [term for term in _ordered(derivatives, costly.__contains__) if term in costly]


def _ordered(terms: Sequence[Term], known: Callable[[Term], bool] = lambda _: False) -> list[Term]:
    """The terms and all that they are made from, back to the known ones, arguments first."""
    seen: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in seen:
            for arg in () if known(term) else term.args:
                visit(arg)
            seen[term] = None

    for term in terms:
        visit(term)
    return list(seen)
