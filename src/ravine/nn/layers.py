"""Recurrent layers that are called like torch's, and read floats or token ids."""

import torch
from torch import Tensor, nn

from ravine.nn import cells
from ravine.nn.cells import Cell, Weights
from ravine.nn.echo_state import echo_state_
from ravine.nn.scan import scan

State = Tensor | tuple[Tensor, ...]


class Recurrent(nn.Module):
    """A cell, scanned over time.

    `states, last = layer(x, state)` takes x as floats (T, B, input_size) or token ids (T, B), which
    stand for one-hot rows; without the B axis, x is one sequence. `states` is (T, B, hidden_size).
    `state` and `last` are (1, B, hidden_size), or a pair of those for a cell with a memory.

    Input matrices are embeddings, with a row for each input, so that a token is a lookup.
    """

    cell: Cell

    def __init__(self, input_size: int, hidden_size: int, batch_first: bool) -> None:
        super().__init__()
        if min(input_size, hidden_size) < 1:
            raise ValueError(f"sizes must be positive, not ({input_size}, {hidden_size})")
        self.input_size, self.hidden_size, self.batch_first = input_size, hidden_size, batch_first

    def cell_weights(self) -> list[Weights]:
        raise NotImplementedError

    def forward(self, x: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        weights = self.cell_weights()
        x = self._checked(x, weights[0].recurrent)
        batched = x.dim() - x.is_floating_point() == 2
        x = x.unsqueeze(1) if not batched else x.transpose(0, 1) if self.batch_first else x
        if not len(x):
            raise ValueError("the sequence is empty")
        shape = (1, x.shape[1], self.hidden_size) if batched else (1, self.hidden_size)
        states, last = scan(self.cell, x, self._first(state, shape, weights[0].recurrent), weights)
        states = (
            states[:, 0] if not batched else states.transpose(0, 1) if self.batch_first else states
        )
        parts = tuple(part.view(shape) for part in last)
        return states, parts if len(parts) > 1 else parts[0]

    def _checked(self, x: Tensor, weight: Tensor) -> Tensor:
        if x.device != weight.device:
            raise ValueError(f"the input is on {x.device}, but the layer is on {weight.device}")
        if x.is_floating_point():
            if x.dim() not in (2, 3) or x.shape[-1] != self.input_size:
                raise ValueError(f"expected (T, B, {self.input_size}), not {tuple(x.shape)}")
            if x.dtype != weight.dtype and not torch.is_autocast_enabled(x.device.type):
                raise ValueError(f"the input is {x.dtype}, but the layer is {weight.dtype}")
            return x.to(weight.dtype)
        if x.dim() not in (1, 2) or x.is_complex():
            raise ValueError(f"expected token ids (T, B), not {x.dtype} {tuple(x.shape)}")
        x = x.long()
        # The compiled lookup checks nothing. Other devices do, without our waiting on them.
        if x.is_cpu and x.numel() and not 0 <= x.min() <= x.max() < self.input_size:
            found = f"{x.min()} to {x.max()}"
            raise ValueError(f"token ids must be 0 to {self.input_size - 1}, not {found}")
        return x

    def _first(self, state: State | None, shape: tuple[int, ...], like: Tensor) -> list[Tensor]:
        count = self.cell[-1].states
        if state is None:
            return [like.new_zeros(shape[-2:])] * count
        parts = [state] if isinstance(state, Tensor) else state
        if len(parts) != count or any(part.shape not in (shape, shape[1:]) for part in parts):
            found = ", ".join(str(tuple(part.shape)) for part in parts)
            raise ValueError(f"expected a state of {count} × {shape}, not {found}")
        return [part.reshape(shape[-2:]).to(like) for part in parts]


class RNN(Recurrent):
    """h ← tanh(W_hx x + W_hh h + b), starting as an echo state network."""

    cell = cells.RNN_TANH

    def __init__(self, input_size: int, hidden_size: int, *, batch_first: bool = False) -> None:
        super().__init__(input_size, hidden_size, batch_first)
        self.hx = nn.Embedding(input_size, hidden_size)
        self.hh = nn.Linear(hidden_size, hidden_size)
        echo_state_(self)

    def cell_weights(self) -> list[Weights]:
        return [Weights(self.hx.weight.t(), self.hh.weight, None, self.hh.bias)]


class Gated(Recurrent):
    """torch's LSTM or GRU cell as a layer that reads token ids."""

    def __init__(self, input_size: int, hidden_size: int, *, batch_first: bool = False) -> None:
        super().__init__(input_size, hidden_size, batch_first)
        gates = self.cell[0].gates * hidden_size
        self.hx = nn.Embedding(input_size, gates)
        self.hh = nn.Linear(hidden_size, gates)
        nn.init.normal_(self.hx.weight, 0, 0.3)

    def cell_weights(self) -> list[Weights]:
        return [Weights(self.hx.weight.t(), self.hh.weight, None, self.hh.bias)]


class LSTM(Gated):
    """Gates i, f, g, o = W_hx x + W_hh h + b. Its state is the pair (h, c)."""

    cell = cells.LSTM


class GRU(Gated):
    """Gates r, z, n from W_hx x and W_hh h + b, with the reset gate applied after the product."""

    cell = cells.GRU


class MRNN(Recurrent):
    """The multiplicative RNN (Sutskever, Martens and Hinton 2011): the input picks the transition.

        f = (W_fx x) ⊙ (W_fh h);  h ← tanh(W_hx x + W_hf f + b)

    `factors`, the size of f, is `hidden_size` unless given.
    """

    cell = cells.MRNN

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        factors: int | None = None,
        batch_first: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, batch_first)
        factors = hidden_size if factors is None else factors
        if factors < 1:
            raise ValueError(f"factors must be positive, not {factors}")
        gates = self.cell[-1].gates * hidden_size
        self.fx = nn.Embedding(input_size, factors)
        self.fh = nn.Linear(hidden_size, factors, bias=False)
        self.hx = nn.Embedding(input_size, gates)
        self.hf = nn.Linear(factors, gates)
        nn.init.normal_(self.hx.weight, 0, 0.3)

    def cell_weights(self) -> list[Weights]:
        return [
            Weights(self.fx.weight.t(), self.fh.weight),
            Weights(self.hx.weight.t(), self.hf.weight, None, self.hf.bias),
        ]


class MLSTM(MRNN):
    """The multiplicative LSTM (Krause et al. 2016): an LSTM whose gates read the MRNN's f for h.

    Its state is the pair (h, c), as torch's LSTM's is.
    """

    cell = cells.MLSTM
