"""Echo-state initialisation (Sutskever, Martens, Dahl and Hinton 2013)."""

from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)

_TORCH_LAYERS = nn.RNNBase, nn.RNNCellBase


@torch.no_grad()
def echo_state_(
    module: Module,
    spectral_radius: float = 1.1,
    connections: int = 15,
    input_scale: float = 0.1,
) -> Module:
    """Initialise every recurrent layer in `module`, ravine's or torch's, as an echo state network.

    Each unit reads `connections` others, with normal weights scaled so that the largest eigenvalue
    has modulus `spectral_radius`; each gate of a GRU or LSTM is such a matrix. Input weights are
    normal with deviation `input_scale`, and biases are zero. The factors of a multiplicative layer
    start as a copy of the state, so that every input picks the same transition.
    """
    if not (0 <= spectral_radius < float("inf") and 0 <= input_scale < float("inf")):
        raise ValueError("spectral_radius and input_scale must be finite and not negative")
    if connections < 1:
        raise ValueError(f"connections must be at least 1, not {connections}")
    layers = [
        m for m in module.modules() if isinstance(m, _TORCH_LAYERS) or hasattr(m, "cell_weights")
    ]
    if not layers:
        raise ValueError(f"{type(module).__name__} holds no recurrent layer")
    for layer in layers:
        for name, bias in layer.named_parameters():
            if "bias" in name:
                bias.zero_()
        for inputs, recurrent, into in _transitions(layer):
            inputs.normal_(0, input_scale)
            for gate in recurrent.split(into.shape[1]):
                gate.copy_(_sparse(gate.shape, connections, into) * spectral_radius)
    return module


def _transitions(layer: nn.Module) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Input and recurrent matrices, each with the map from the hidden units to what it reads."""
    if isinstance(layer, _TORCH_LAYERS):
        weights = dict(layer.named_parameters())
        for name, recurrent in weights.items():
            if name.startswith("weight_hh"):
                into = weights.get(name.replace("hh", "hr"), torch.eye(layer.hidden_size))
                yield weights[name.replace("hh", "ih")], recurrent, into
        return
    *factors, last = layer.cell_weights()  # type: ignore[operator]
    into = torch.eye(last.recurrent.shape[1])
    for stage in factors:
        stage.input.fill_(1)
        into = nn.init.eye_(stage.recurrent)
    yield last.input, last.recurrent, into


def _sparse(shape: torch.Size, connections: int, into: Tensor) -> Tensor:
    """A random sparse W such that W @ into has spectral radius 1."""
    into = into.to("cpu", torch.float64)
    live = into.any(1).double().expand(shape)
    kept = torch.multinomial(live, min(connections, int(live[0].sum())))
    weights = torch.zeros(shape, dtype=torch.float64)
    weights.scatter_(1, kept, torch.randn(kept.shape, dtype=torch.float64))
    return weights / torch.linalg.eigvals(weights @ into).abs().max()
