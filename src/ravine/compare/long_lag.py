"""Tasks whose answer depends on inputs from long before.

They are Hochreiter and Schmidhuber's (1997), in the form of Martens and Sutskever (2011).
Sequences are time-major: floats (T, B, inputs), or symbols (T, B).

>>> task = TASKS["addition"]
>>> model = Network(task)
>>> optimizer.step(lambda: model.evaluate(batch))   # batch = task.sample(100, 256)
>>> model.share_wrong(100) < SOLVED
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from ravine.nn import RNN, echo_state_

Batch = tuple[Tensor, Tensor]

SOLVED = 0.01  # the share of fresh sequences that may be wrong
TOLERANCE = 0.04  # of an answer that is a number
SHORTEST = 10  # steps, so that each tenth of a sequence has one


@dataclass(frozen=True)
class Task:
    """A generator of sequences, and how their answers are scored."""

    generate: Callable[[int, int, Generator | None], Batch]
    inputs: int
    outputs: int  # 1 for a number, or else the count of classes
    every_step: bool = False  # whether the loss reads every step's output, or only the last
    answers: int = 1  # how many of the last outputs must be right

    def sample(self, length: int, count: int, generator: Generator | None = None) -> Batch:
        """`count` sequences at T = `length`, and targets (T, B), or (1, B) for the last step."""
        if length < SHORTEST or count < 1:
            raise ValueError(
                f"need a length of at least {SHORTEST} and a positive count, got {length}, {count}"
            )
        return self.generate(length, count, generator)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """For outputs with the targets' shape and one more axis."""
        if self.outputs == 1:
            return F.mse_loss(outputs, targets[..., None])
        return F.cross_entropy(outputs.flatten(0, 1), targets.flatten())

    def share_wrong(self, outputs: Tensor, targets: Tensor) -> float:
        outputs, targets = outputs[-self.answers :], targets[-self.answers :]
        if self.outputs == 1:
            right = (outputs[..., 0] - targets).abs() <= TOLERANCE
        else:
            right = (outputs.argmax(2) == targets) & outputs.isfinite().all(2)
        return 1 - float(right.all(0).double().mean())


def _places(length: int, count: int, tenths: Sequence[range], rng: Generator | None) -> Tensor:
    """A random step within each range of tenths, as (ranges, count)."""
    bounds = [(length * each.start // 10, length * each.stop // 10) for each in tenths]
    return torch.stack([torch.randint(low, high, (count,), generator=rng) for low, high in bounds])


def _marked(length: int, values: Tensor, rng: Generator | None) -> tuple[Tensor, Tensor]:
    """The values beside a channel that marks two of them, and those two."""
    places = _places(length, values.shape[1], [range(1), range(1, 5)], rng)
    marks = torch.zeros_like(values).scatter_(0, places, 1)
    return torch.stack([values, marks], 2), values.gather(0, places)


def _addition(length: int, count: int, rng: Generator | None) -> Batch:
    x, pair = _marked(length, torch.rand(length, count, generator=rng), rng)
    return x, pair.sum(0, keepdim=True)


def _multiplication(length: int, count: int, rng: Generator | None) -> Batch:
    x, pair = _marked(length, torch.rand(length, count, generator=rng), rng)
    return x, pair.prod(0, keepdim=True)


def _xor(length: int, count: int, rng: Generator | None) -> Batch:
    x, pair = _marked(length, torch.rand(length, count, generator=rng).round(), rng)
    return x, (pair[:1] != pair[1:]).long()


def _order(tenths: Sequence[int], length: int, count: int, rng: Generator | None) -> Batch:
    """Symbols 0 and 1 are X and Y, and the answer spells them in binary; 2 to 5 are noise."""
    bits = torch.randint(2, (len(tenths), count), generator=rng)
    places = _places(length, count, [range(tenth, tenth + 1) for tenth in tenths], rng)
    x = torch.randint(2, 6, (length, count), generator=rng).scatter_(0, places, bits)
    powers = 2 ** torch.arange(len(tenths)).flip(0)
    return x, (powers[:, None] * bits).sum(0, keepdim=True)


def _permutation(length: int, count: int, rng: Generator | None) -> Batch:
    symbols = torch.randint(2, 100, (length + 1, count), generator=rng)
    symbols[0] = symbols[-1] = torch.randint(2, (count,), generator=rng)
    return symbols[:-1], symbols[1:]


def memorisation(symbols: int = 5, values: int = 2) -> Task:
    """Recall an opening after T more steps, the last of which is the cue.

    The default is the 5-bit task, and `memorisation(10, 5)` the 20-bit one.
    """
    blank, cue = values, values + 1

    def generate(length: int, count: int, rng: Generator | None) -> Batch:
        x, y = torch.full((2, length + 2 * symbols, count), blank)
        x[:symbols] = y[-symbols:] = torch.randint(values, (symbols, count), generator=rng)
        x[-symbols - 1] = cue
        return x, y

    return Task(generate, values + 2, values + 1, every_step=True, answers=symbols)


TASKS = {
    "addition": Task(_addition, 2, 1),
    "multiplication": Task(_multiplication, 2, 1),
    "xor": Task(_xor, 2, 2),
    "temporal-order": Task(partial(_order, (0, 4)), 6, 4),
    "3-bit-order": Task(partial(_order, (0, 3, 5)), 6, 8),
    "random-permutation": Task(_permutation, 100, 100, every_step=True),
    "memorisation": memorisation(),
}


class Network(nn.Module):
    """Tanh units that start as an echo state network, and a linear readout."""

    def __init__(self, task: Task, units: int = 64, input_scale: float = 0.1) -> None:
        super().__init__()
        self.task = task
        self.recurrent = echo_state_(RNN(task.inputs, units), input_scale=input_scale)
        self.readout = nn.Linear(units, task.outputs)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs that the task scores, and every hidden state."""
        if x.is_floating_point():
            x = x - x.new_tensor([0.5, 0])  # centre the values, and leave the marks
        states, last = self.recurrent(x)
        return self.readout(states if self.task.every_step else last), states

    def evaluate(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """(loss, outputs, hidden states): a closure's result, and a `forward` for `ravine.fit`."""
        outputs, states = self(batch[0])
        return self.task.loss(outputs, batch[1]), outputs, states

    @torch.no_grad()
    def share_wrong(self, length: int, count: int = 10_000, rng: Generator | None = None) -> float:
        """On `count` fresh sequences, taken a few hundred at a time."""
        sizes = [min(500, count - start) for start in range(0, count, 500)]
        batches = (self.task.sample(length, size, rng) for size in sizes)
        return sum(self.task.share_wrong(self(x)[0], y) * y.shape[1] for x, y in batches) / count
