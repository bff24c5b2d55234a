"""The network of a language model: tokens in, recurrent layers, the cost of the next token out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ravine.nn import GRU, LSTM, MLSTM, MRNN, RNN
from ravine.nn.layers import Recurrent
from ravine.text.softmax import HEAD, ClusteredSoftmax

MODELS: dict[str, Any] = {"rnn": RNN, "mrnn": MRNN, "mlstm": MLSTM, "lstm": LSTM, "gru": GRU}
MOST_PARAMETERS = 500_000_000
EMBEDDING_GAIN = 2.0  # rows of the size that suits logits are too faint as inputs


@dataclass(frozen=True)
class Architecture:
    model: str
    size: int  # hidden units in each layer
    layers: int
    factors: int | None  # of a multiplicative model
    embedding: int | None  # the width of an embedding that the output layer shares

    def __post_init__(self) -> None:
        if self.model not in MODELS:
            raise ValueError(f"unknown model {self.model!r}; choose from {', '.join(MODELS)}")
        for name, value in vars(self).items():
            optional = value is None and name in ("factors", "embedding")
            if name != "model" and not optional and not (isinstance(value, int) and value > 0):
                raise ValueError(f"{name} must be a positive whole number, not {value!r}")
        if (self.factors is not None) != issubclass(MODELS[self.model], MRNN):
            raise ValueError("mrnn and mlstm have factors, and the other models have none")

    def parameters(self, tokens: int) -> int:
        """About how many weights a network has."""
        return self.work() + tokens * (self.embedding or self._gates() + self.size)

    def work(self) -> int:
        """Multiply-adds for each token in the recurrent layers."""
        recurrent = self.size * self._gates()
        if self.factors:
            recurrent = self.factors * (self.size + self._gates() - self.factors)
        inputs = (self.embedding or 0) + (self.layers - 1) * self.size
        return self.layers * recurrent + inputs * self._gates() + (self.embedding or 0) * self.size

    def cost(self) -> int:
        """`work`, and about what the output layer adds to it."""
        return self.work() + (2 * HEAD * self.embedding if self.embedding else 64 * self.size)

    def _gates(self) -> int:
        return MODELS[self.model].cell[-1].gates * self.size + (self.factors or 0)


class Network(nn.Module):
    """With few tokens, each has a row of the first layer's input matrix. With many, they share
    one narrow embedding with the output layer, which is both faster and harder to overfit.

    A state is a tensor (layers, parts, B, size); the initial one is zero.
    """

    def __init__(self, architecture: Architecture, tokens: int, dropout: float = 0.0) -> None:
        super().__init__()
        if (count := architecture.parameters(tokens)) > MOST_PARAMETERS:
            raise ValueError(f"the model has {count:,} weights; the limit is {MOST_PARAMETERS:,}")
        self.architecture, self.dropout = architecture, dropout
        size, width = architecture.size, architecture.embedding
        options = {"factors": architecture.factors} if architecture.factors else {}
        inputs = [width or tokens] + [size] * (architecture.layers - 1)
        self.layers: Sequence[Recurrent] = nn.ModuleList(  # type: ignore[assignment]
            MODELS[architecture.model](each, size, **options) for each in inputs
        )
        self.projection = nn.Linear(size, width, bias=False) if width else None
        self.output = ClusteredSoftmax(width or size, tokens)
        for table in self.input_matrices(dense=True):
            nn.init.normal_(table, 0, len(table) ** -0.5)
        if width:
            nn.init.normal_(self.output.tokens.weight, 0, 0.05)

    def forward(self, ids: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """For ids (T, B): the top layer's hidden states (T, B, size), and the last state."""
        x, lasts = ids, []
        if self.projection is not None:
            x = F.embedding(ids, self.output.tokens.weight, sparse=self.training) * EMBEDDING_GAIN
        for i, layer in enumerate(self.layers):
            x = self._dropped(x) if x.is_floating_point() else x
            x, last = layer(x, None if state is None else tuple(state[i]))
            lasts.append(last if isinstance(last, Tensor) else torch.cat(last))
        return x, torch.stack(lasts)

    def costs(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The nats that each target costs, and the logits behind them."""
        return self.output(self.features(hidden), targets)

    def features(self, hidden: Tensor) -> Tensor:
        """What the output layer reads."""
        hidden = self._dropped(hidden)
        return self.projection(hidden) if self.projection else hidden

    def summary(self, unit: str) -> str:
        shape, weights = self.architecture, sum(param.numel() for param in self.parameters())
        tokens = f"{len(self.output.tokens.weight):,} {unit}"
        return (
            f"{shape.model} of {shape.layers} × {shape.size} units, {weights:,} weights, {tokens}"
        )

    def initial_state(self, batch: int) -> Tensor:
        shape = len(self.layers), self.layers[0].cell[-1].states, batch, self.architecture.size
        return self.output.tokens.weight.new_zeros(shape)

    def input_matrices(self, dense: bool) -> list[Tensor]:
        """Those that multiply floats or, without `dense`, that are looked up by token."""
        return [
            module.weight
            for i, layer in enumerate(self.layers)
            for module in layer.children()
            if isinstance(module, nn.Embedding) and dense == bool(i or self.projection)
        ]

    def grown(self, tokens: int) -> "Network":
        """A copy with room for more tokens, which start out unlikely."""
        network = Network(self.architecture, tokens, self.dropout)
        old = self.state_dict()
        with torch.no_grad():
            for layer in network.output.children():
                layer.get_parameter("weight").mul_(0.1)
                layer.get_parameter("bias").fill_(float(self.output.tokens.bias.mean()))
            for name, value in network.state_dict().items():
                if name in old:
                    value[: len(old[name])] = old[name]
        return network

    def _dropped(self, x: Tensor) -> Tensor:
        if not (self.training and self.dropout):
            return x
        # One mask serves all time steps (Gal and Ghahramani 2016), and costs nothing to draw.
        return x * F.dropout(x.new_ones(x.shape[1:]), self.dropout)
