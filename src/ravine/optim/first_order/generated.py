"""Run a rule on many GPU tensors as one Triton kernel, which the rule itself writes.

The rule runs at each step on stand-ins that record its arithmetic as source. Whatever it works out
from plain numbers becomes an argument, so the source, and the kernel, stay the same.
"""

from __future__ import annotations

import functools
import importlib.util
import linecache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import lists
from .lists import Columns
from .recipe import Recipe

_CHUNK = 2048  # elements for each program
_TYPES = {torch.float32: "tl.float32", torch.float16: "tl.float16", torch.bfloat16: "tl.bfloat16"}
_EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "ne": "{0} != {1}",
    "where": "tl.where({1}, {0}, {2})",
    "sqrt": "tl.sqrt_rn({0})",
    "abs": "tl.abs({0})",
    "clamp_min": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "clamp_max": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
}
# `chunks` has a row (tensor, start, stop) for each program, and `addresses` a row for each column.
_KERNEL = """\
def step(chunks, addresses, tensors, {numbers}):
    chunk = chunks + 3 * tl.program_id(0)
    tensor = tl.load(chunk)
    i = tl.load(chunk + 1) + tl.arange(0, {size})
    inside = i < tl.load(chunk + 2)
    {body}
"""


def supports(theta: Tensor) -> bool:
    return theta.is_cuda and theta.dtype in _TYPES and _has_triton()


def run(recipe: Recipe, columns: Columns) -> None:
    for part in lists.in_step(recipe, columns):
        source, numbers = write(recipe, part)
        device = part[0][0].device
        chunks = _chunks(tuple(map(Tensor.numel, part[0])), device)
        addresses = _uploaded(tuple(t.data_ptr() for column in part for t in column), device)
        with torch.cuda.device_of(chunks):
            launch = kernel(source)[(len(chunks),)]
            launch(chunks, addresses, len(part[0]), *numbers, enable_fp_fusion=True)


def write(recipe: Recipe, columns: Columns) -> tuple[str, list[float]]:
    """Advance the counters, and return the kernel's source with this step's numbers."""
    program, kind = _Program(), _TYPES[columns[0][0].dtype]

    def load(k: int, tensors: list[Tensor]) -> _Term:
        address = f"tl.load(addresses + {k} * tensors + tensor)"
        program.lines.append(f"p{k} = {address}.to(tl.pointer_type({kind})) + i")
        return program.define(f"tl.load(p{k}, inside, 1.0).to(tl.float32)")

    for k, term in lists.evaluate(recipe, columns, load).items():
        program.lines.append(f"tl.store(p{k}, {term.name}.to({kind}), inside)")
    numbers = ", ".join(f"n{k}" for k in range(len(program.numbers)))
    source = _KERNEL.format(numbers=numbers, size=_CHUNK, body="\n    ".join(program.lines))
    return source, program.numbers


@functools.cache
def kernel(source: str) -> Any:
    triton = importlib.import_module("triton")  # it comes with torch's CUDA builds
    name = f"<ravine step {hash(source):x}>"
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)  # Triton reads it
    scope = {"tl": triton.language, "__name__": __name__}
    exec(compile(source, name, "exec"), scope)
    return triton.jit(scope["step"])


class _Program:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.numbers: list[float] = []

    def define(self, expression: str) -> _Term:
        term = _Term(self, f"x{len(self.lines)}")
        self.lines.append(f"{term.name} = {expression}")
        return term

    def name(self, operand: Any) -> str:
        if isinstance(operand, _Term):
            return operand.name
        self.numbers.append(float(operand))
        return f"n{len(self.numbers) - 1}"


class _Term(lists.Operand):
    def __init__(self, program: _Program, name: str) -> None:
        self.program, self.name = program, name

    def apply(self, name: str, *others: Any) -> _Term:
        operands = map(self.program.name, (self, *others))
        return self.program.define(_EXPRESSIONS[name].format(*operands))


@functools.lru_cache(maxsize=64)
def _chunks(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    starts = [np.arange(0, size, _CHUNK) for size in sizes]
    tensor = np.repeat(np.arange(len(sizes)), [*map(len, starts)])
    rows = np.stack([tensor, np.concatenate(starts), np.array(sizes)[tensor]], axis=1)
    return torch.as_tensor(rows, dtype=torch.int64, device=device)


@functools.lru_cache(maxsize=64)
def _uploaded(addresses: tuple[int, ...], device: torch.device) -> Tensor:
    """Gradients mostly come back at the same addresses, which then need no new copy."""
    return torch.tensor(addresses, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
