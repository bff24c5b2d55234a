"""Run a rule on many tensors at once, with one of torch's foreach calls for each operation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from .recipe import COUNTERS, Recipe

Columns = list[list[Tensor]]  # every θ, every g, then each kind of state

_ELEMENTS = 1 << 24  # at a time, as each operation makes a temporary of that size


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *others: self.apply(name, *others)


class Operand:
    """The tensor methods that the rules use, all passed to `apply` by name."""

    def apply(self, name: str, *others: Any) -> Self:
        raise NotImplementedError

    __add__ = __radd__ = _method("add")
    __mul__ = __rmul__ = _method("mul")
    __sub__, __truediv__, __neg__ = _method("sub"), _method("div"), _method("neg")
    __ne__, where = _method("ne"), _method("where")
    sqrt, abs, maximum = _method("sqrt"), _method("abs"), _method("clamp_min")

    def clamp(self, low: float, high: float | None = None) -> Self:
        return self.maximum(low) if high is None else self.maximum(low).apply("clamp_max", high)


class _List(Operand):
    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors

    def apply(self, name: str, *others: Any) -> _List:
        arguments: list[Any] = [x.tensors if isinstance(x, _List) else float(x) for x in others]
        if function := getattr(torch, f"_foreach_{name}", None):
            return _List(function(self.tensors, *arguments))
        rows = [x if isinstance(x, list) else [x] * len(self.tensors) for x in arguments]
        return _List([*map(getattr(Tensor, name), self.tensors, *rows)])


def run(recipe: Recipe, columns: Columns) -> None:
    dtype = torch.promote_types(columns[0][0].dtype, torch.float32)
    for part in in_step(recipe, columns, _ELEMENTS):
        results = evaluate(recipe, part, lambda k, tensors: _List([t.to(dtype) for t in tensors]))
        for k, result in results.items():
            torch._foreach_copy_(part[k], result.tensors)


def in_step(recipe: Recipe, columns: Columns, elements: int | None = None) -> Iterator[Columns]:
    """Parts of about so many elements, in each of which all counters agree."""
    state = zip(recipe.state, columns[2:], strict=True)
    keys = [torch.stack(column).tolist() for key, column in state if key in COUNTERS]
    if elements:
        ends = torch.tensor([*map(Tensor.numel, columns[0])], device="cpu").cumsum(0)
        keys.append((ends // elements).tolist())
    parts = defaultdict(list)
    for row, key in enumerate(zip(*keys, strict=True)):
        parts[key].append(row)
    if len(parts) <= 1:
        yield columns
    else:
        yield from (
            [[column[row] for row in rows] for column in columns] for rows in parts.values()
        )


def evaluate(
    recipe: Recipe, columns: Columns, operand: Callable[[int, list[Tensor]], Operand]
) -> dict[int, Any]:
    """Advance the counters, and return the new value of each other column that changes."""
    counts = [key in COUNTERS for key in ("param", "grad", *recipe.state)]
    operands = [each[0] if counts[k] else operand(k, each) for k, each in enumerate(columns)]
    theta, *state = recipe.evaluate(operands, columns[0][0].dtype)
    results = {0: theta} | dict(enumerate(state, 2))
    for k, column in enumerate(columns):
        if counts[k]:
            torch._foreach_copy_(column, [results.pop(k)] * len(column))
    return results
