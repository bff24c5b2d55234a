"""The three passes of a scan over time: forward, tangent and adjoint.

Each pass only writes the schedule of one time step. Products that do not depend on the step
before, such as the weights' gradients, are lifted out of the loop.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ravine import linalg
from ravine.nn import compiled
from ravine.nn.cells import Cell, Stage, Weights
from ravine.nn.formula import Formula, Term
from ravine.nn.schedule import Apply, Multiply, Schedule, run_with_torch

_TERMS = Term(), Term()
_ADD = Formula.of(_TERMS, [_TERMS[0] + _TERMS[1]])

Factors = tuple[Tensor | None, Tensor | None]  # a tape and a matrix; zero if either is missing


class Arguments(NamedTuple):
    """A scan's tensors, or their changes or gradients, in which case any may be None."""

    x: Tensor  # (T, B, inputs), or (T, B) token ids
    state: Sequence[Tensor]  # each (B, hidden)
    weights: Sequence[Weights]

    def flat(self) -> list[Tensor]:
        return [self.x, *self.state, *(w for stage in self.weights for w in stage)]  # type: ignore[list-item]

    @classmethod
    def of(cls, cell: Cell, flat: Sequence[Tensor]) -> "Arguments":
        first = 1 + cell[-1].states
        weights = [Weights(*flat[i : i + 4]) for i in range(first, first + 4 * len(cell), 4)]
        return cls(flat[0], flat[1:first], weights)


class Record(NamedTuple):
    """What the forward pass keeps of one stage."""

    source: Tensor  # what the recurrent matrix multiplied
    saved: Sequence[Tensor]


class Pass:
    """One run over a sequence: its tapes, and the schedule that fills them."""

    def __init__(self, cell: Cell, arguments: Arguments) -> None:
        self.cell, self.x, self.state, self.weights = cell, *arguments
        self.length, self.batch = self.x.shape[:2]
        self.like = self.weights[0].recurrent
        self.hidden = self.state[0].shape[1]
        self.schedule: Schedule = []

    def forward(self, keep: bool) -> tuple[list[Tensor], list[Record]]:
        """The hidden states and the last state; with `keep`, what the other passes need too."""
        output, history, records = self.plan_forward(keep)
        self._run(range(self.length))
        return [output, *(h[-1].clone() for h in history)], records

    def plan_forward(self, keep: bool) -> tuple[Tensor, list[Tensor], list[Record]]:
        """Schedule the forward pass. Without `keep`, each run goes on from the last one's state."""
        tape = self._tape if keep else self._scratch
        history = [tape(self.hidden, extra=1) for _ in self.state]
        for values, initial in zip(history, self.state, strict=True):
            values[0] = initial
        before, after = [h[:-1] for h in history], [h[1:] for h in history]
        output, source, records = self._tape(self.hidden), before[0], []
        for stage, w in zip(self.cell, self.weights, strict=True):
            width = len(w.recurrent) // stage.gates
            pieces = self._products(stage, w, [(self.x, w.input)], [(source, w.recurrent)])
            old, new, copy = (before, after, [output]) if stage.states else ([], [tape(width)], [])
            spare = [tape(width) for _ in range(stage.spare)]
            self.schedule.append(Apply(stage.forward, pieces + old, new + copy + spare))
            records.append(Record(source, [(old + new + spare)[i] for i in stage.saved]))
            source = new[0]
        return output, history, records

    def tangent(self, records: Sequence[Record], d: Arguments, output: bool) -> list[Tensor]:
        """The changes of `forward`'s results. Without `output`, the first is only scratch."""
        d_state = [self._carried(change) for change in d.state]
        d_output = self._tape(self.hidden) if output else self._scratch(self.hidden)
        d_x, d_source = d.x if d.x is None else _readable(d.x), d_state[0]
        for stage, w, dw, record in zip(self.cell, self.weights, d.weights, records, strict=True):
            pieces = self._products(
                stage,
                dw,
                [(self.x, dw.input), (d_x, w.input)],
                [(record.source, dw.recurrent), (d_source, w.recurrent)],
            )
            old = d_state if stage.states else []
            new = [*d_state, d_output] if stage.states else [self._scratch(pieces[0].shape[2])]
            self.schedule.append(Apply(stage.tangent, [*record.saved, *pieces, *old], new))
            d_source = new[0]
        self._run(range(self.length))
        return [d_output, *(change[0] for change in d_state)]

    def deltas(
        self, records: Sequence[Record], grads: Sequence[Tensor | None]
    ) -> tuple[list[Tensor], list[Weights]]:
        """The gradients of the first state, and of each product and bias, for each example."""
        g_output = self._repeated(None, self.hidden) if grads[0] is None else _readable(grads[0])
        g_state = [self._carried(grad) for grad in grads[1:]]
        g_results, deltas = [*g_state, g_output], []
        for i in reversed(range(len(self.cell))):
            stage, w = self.cell[i], self.weights[i]
            products = [self._tape(len(w.recurrent)) for _ in range(1 if stage.summed else 2)]
            g_arguments = _pieces(stage, products) + (g_state if stage.states else [])
            self.schedule.append(Apply(stage.adjoint, [*records[i].saved, *g_results], g_arguments))

            width = w.recurrent.shape[1]
            g_source = self._scratch(width) if i else g_state[0]
            base = self._repeated(None, width) if i else g_source
            self.schedule.append(Multiply(g_source, base, products[-1], w.recurrent))
            g_results = [g_source]

            has_bias = w.input_bias is not None or w.recurrent_bias is not None
            sums = [self._sum_over_time(delta) if has_bias else None for delta in products]
            deltas.append(Weights(products[0], products[-1], sums[0], sums[-1]))
        self._run(range(self.length - 1, -1, -1))
        return [grad[0] for grad in g_state], deltas[::-1]

    def adjoint(
        self, records: Sequence[Record], grads: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """The gradients of the `wanted` arguments, in flat order."""
        g_state, deltas = self.deltas(records, grads)
        wants = iter(wanted)
        flat = [self._input_gradient(deltas) if next(wants) else None]
        flat += [grad if next(wants) else None for grad in g_state]
        for w, delta, record in zip(self.weights, deltas, records, strict=True):
            for inputs, product, matrix in zip((self.x, record.source), delta, w, strict=False):
                flat.append(_matrix_gradient(matrix, inputs, product) if next(wants) else None)  # type: ignore[arg-type]
            flat += [total.sum(0) if next(wants) else None for total in delta[2:]]  # type: ignore[union-attr]
        return flat

    def _input_gradient(self, deltas: Sequence[Weights]) -> Tensor:
        first, *rest = (
            linalg.matmul(delta.input.flatten(0, 1), w.input)
            for delta, w in zip(deltas, self.weights, strict=True)
        )
        return sum(rest, first).view(self.x.shape)

    def _products(
        self, stage: Stage, biases: Weights, of_input: list[Factors], of_state: list[Factors]
    ) -> list[Tensor]:
        """Schedule a stage's products, from (tape, matrix) terms, and return their pieces."""
        first, second = biases.input_bias, biases.recurrent_bias
        if stage.summed:
            bias = first if second is None else second if first is None else first + second
            sums = [(bias, of_input + of_state)]
        else:
            sums = [(first, of_input), (second, of_state)]
        width = len(of_state[-1][1])  # type: ignore[arg-type]
        totals = []
        for bias, terms in sums:
            total, out = self._repeated(bias, width), self._scratch(width)
            for tape, matrix in terms:
                if tape is not None and matrix is not None:
                    self.schedule.append(Multiply(out, total, tape, matrix.t()))
                    total = out
            totals.append(total)
        return _pieces(stage, totals)

    def _sum_over_time(self, tape: Tensor) -> Tensor:
        total = self._scratch(tape.shape[2])
        self.schedule.append(Apply(_ADD, [total, tape], [total]))
        return total[0].zero_()

    def _tape(self, width: int, extra: int = 0) -> Tensor:
        return linalg.empty((self.length + extra, self.batch, width), self.like)

    def _scratch(self, width: int, extra: int = 0) -> Tensor:
        return self.like.new_empty(self.batch, width).expand(self.length + extra, -1, -1)

    def _carried(self, initial: Tensor | None) -> Tensor:
        tape = self._scratch(self.hidden)
        tape[0] = 0 if initial is None else initial
        return tape

    def _repeated(self, row: Tensor | None, width: int) -> Tensor:
        row = self.like.new_zeros(width) if row is None else row.contiguous()
        return row.expand(self.length, self.batch, width)

    def _run(self, steps: range) -> None:
        if compiled.suits(self.like, self.x):
            compiled.Program(self.schedule, self.like, self.batch).run(steps)
        else:
            run_with_torch(self.schedule, steps)


def _readable(tape: Tensor) -> Tensor:
    return tape if tape.stride(2) == 1 else tape.contiguous()


def _pieces(stage: Stage, products: Sequence[Tensor]) -> list[Tensor]:
    if stage.gates == 1:
        return list(products)
    return [piece for product in products for piece in product.chunk(stage.gates, 2)]


def _matrix_gradient(matrix: Tensor, inputs: Tensor, deltas: Tensor) -> Tensor:
    """Σ delta ⊗ input, laid out in memory as the matrix is."""
    inputs, deltas = inputs.flatten(0, 1), deltas.flatten(0, 1)
    if inputs.dim() == 1:
        return deltas.new_zeros(matrix.shape[::-1]).index_add_(0, inputs, deltas).t()
    if matrix.is_contiguous():
        return linalg.matmul(deltas.t(), inputs)
    return linalg.matmul(inputs.t(), deltas).t()
