"""What each recurrent model does in one time step.

A cell is a chain of stages. A stage multiplies the input by one matrix, and what the stage before
it made (for the first, the hidden state) by another; its equation turns the two products into its
result. The last stage also reads the old state, and its result is the new one.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ravine.nn.formula import Formula, Term, pull_back, push_forward, worth_saving


def tanh(a: Tensor, h: Tensor) -> tuple[Tensor]:
    return (a.tanh(),)


def relu(a: Tensor, h: Tensor) -> tuple[Tensor]:
    return (a.relu(),)


def factors(from_input: Tensor, from_state: Tensor) -> tuple[Tensor]:
    return (from_input * from_state,)


def lstm(i: Tensor, f: Tensor, g: Tensor, o: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def gru(
    xr: Tensor, xz: Tensor, xn: Tensor, hr: Tensor, hz: Tensor, hn: Tensor, h: Tensor
) -> tuple[Tensor]:
    r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
    n = (xn + r * hn).tanh()
    return (n + z * (h - n),)


class Stage:
    """An equation, and the formulas that a scan derives from it.

    The equation takes each product in `gates` pieces, then `states` tensors. With `summed` it
    takes the two products' sum instead. The formulas' arguments and results are:

        forward:  the equation's arguments      -> its results, the output, `spare` values to save
        tangent:  saved values, their changes   -> the changes of the results and of the output
        adjoint:  saved values, result gradients, the output's gradient -> argument gradients

    The output is a copy of the hidden state, and only a last stage has one.
    """

    def __init__(
        self, equation: Callable[..., Any], gates: int = 1, states: int = 0, summed: bool = True
    ) -> None:
        self.equation, self.gates, self.states, self.summed = equation, gates, states, summed
        pieces = [Term() for _ in range(gates if summed else 2 * gates)]
        arguments = pieces + [Term() for _ in range(states)]
        results = list(equation(*arguments))
        outputs = 1 if states else 0

        changes = [Term() for _ in arguments]
        tangent = push_forward(arguments, results, changes)
        grads = [Term() for _ in range(len(results) + outputs)]
        hidden_grad = sum(grads[len(results) :], grads[0])
        adjoint = pull_back(arguments, results, [hidden_grad, *grads[1 : len(results)]])

        saved = worth_saving(results, tangent + adjoint)
        stored_anyway = arguments[len(pieces) :] + results
        spare = [term for term in saved if term not in stored_anyway]
        self.spare = len(spare)
        self.saved = [(stored_anyway + spare).index(term) for term in saved]
        self.forward = Formula.of(arguments, results + results[:outputs] + spare)
        self.tangent = Formula.of(saved + changes, tangent + tangent[:outputs])
        self.adjoint = Formula.of(saved + grads, adjoint)


class Weights(NamedTuple):
    """One stage's matrices, each of shape (gates · width, inputs), and their biases."""

    input: Tensor
    recurrent: Tensor
    input_bias: Tensor | None = None
    recurrent_bias: Tensor | None = None


Cell = Sequence[Stage]

RNN_TANH: Cell = (Stage(tanh, states=1),)
RNN_RELU: Cell = (Stage(relu, states=1),)
GRU: Cell = (Stage(gru, gates=3, states=1, summed=False),)
LSTM: Cell = (Stage(lstm, gates=4, states=2),)
MRNN: Cell = (Stage(factors, summed=False), *RNN_TANH)
MLSTM: Cell = (Stage(factors, summed=False), *LSTM)
