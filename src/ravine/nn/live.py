"""Layers that take one time step at a time, for closed loops such as sampling."""

from collections.abc import Sequence

from torch import Tensor

from ravine.nn.compiled import Program
from ravine.nn.layers import Recurrent
from ravine.nn.passes import Arguments, Pass
from ravine.nn.schedule import Multiply, Schedule


class Live:
    """A chain of layers on the CPU, whose weights are packed once and whose states stay inside.

    Each method takes a tensor (1, B, width), or token ids (1, B), and returns the tensor that
    every `step` will fill. Write the next input into the first tensor, in place, between steps.
    """

    def __init__(self) -> None:
        self._schedule: Schedule = []
        self._program: Program | None = None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        out = weight.new_empty(1, x.shape[1], len(weight))
        base = weight.new_zeros(len(weight)) if bias is None else bias
        self._schedule.append(Multiply(out, base.expand(out.shape), x, weight.t()))
        return out

    def recurrent(self, x: Tensor, layer: Recurrent, state: Sequence[Tensor]) -> Tensor:
        """`state` holds a tensor (B, hidden) for each part of the first state."""
        one_step = Pass(layer.cell, Arguments(x, state, layer.cell_weights()))
        output, _, _ = one_step.plan_forward(keep=False)
        self._schedule += one_step.schedule
        return output

    def step(self) -> None:
        if self._program is None:
            last = self._schedule[-1]
            like = last.out if isinstance(last, Multiply) else last.outputs[0]
            self._program = Program(self._schedule, like, like.shape[1])
        self._program.run()
