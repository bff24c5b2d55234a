"""A time step as a list of operations on tapes, and a loop that runs it on any device.

A tape is a tensor of shape (T, B, width). One whose time stride is zero is scratch space, which
every step uses again.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from ravine.nn.formula import Formula


class Multiply(NamedTuple):
    """out[t] = base[t] + inputs[t] @ matrix. Inputs of shape (T, B) are row numbers."""

    out: Tensor
    base: Tensor
    inputs: Tensor
    matrix: Tensor


class Apply(NamedTuple):
    """outputs[t] = formula(inputs[t]), element by element."""

    formula: Formula
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


Schedule = list[Multiply | Apply]

_TORCH = SimpleNamespace(
    zero=lambda: 0.0,
    one=lambda: 1.0,
    add=torch.add,
    sub=lambda a, b: a - b,
    mul=torch.mul,
    tanh=torch.tanh,
    sigmoid=torch.sigmoid,
    relu=torch.relu,
    positive=lambda x: x > 0,
)


def run_with_torch(schedule: Schedule, steps: range) -> None:
    for t in steps:
        for op in schedule:
            if isinstance(op, Apply):
                results = op.formula.evaluate(_TORCH, (tape[t] for tape in op.inputs))
                for tape, result in zip(op.outputs, results, strict=True):
                    tape[t] = result
            elif op.inputs.dim() == 2:
                torch.add(op.base[t], op.matrix.index_select(0, op.inputs[t]), out=op.out[t])
            else:
                op.out[t] = torch.addmm(op.base[t], op.inputs[t], op.matrix)
