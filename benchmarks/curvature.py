"""Gauss-Newton products beside BackPACK's and curvlinops's, and beside the floor set by FLOPs."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

import ravine
from benchmarks._harness import Result, race
from benchmarks.recurrent import SYMBOLS, autograd_loop, peak_flops

Call = Callable[[], torch.Tensor]


class Readout(nn.Module):
    """A recurrent layer with a linear readout at every step, batch first."""

    def __init__(self, layer: nn.Module, outputs: int) -> None:
        super().__init__()
        self.layer, self.head = layer, nn.Linear(layer.hidden_size, outputs)
        self.as_loop = False  # the peers get an MRNN as it is written without ravine

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.transpose(0, 1)
        states = autograd_loop(self.layer, x) if self.as_loop else self.layer(x)[0]
        return self.head(states).transpose(0, 1).flatten(0, 1)


def perceptron(*sizes: int) -> nn.Sequential:
    layers = [part for a, b in pairwise(sizes) for part in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def peer_module(name: str) -> ModuleType:
    """Import one module of a peer without its __init__, which needs torchvision."""
    package = name.split(".")[0]
    if (spec := importlib.util.find_spec(package)) is None:
        raise ModuleNotFoundError(f"needs {package}")
    sys.modules.setdefault(package, importlib.util.module_from_spec(spec))
    return importlib.import_module(name)


def backpack(model, loss_fn, x, y, v) -> Call:
    product = peer_module("backpack.hessianfree.ggnvp").ggn_vector_product_from_plist
    params, outputs = list(model.parameters()), model(x)
    loss = loss_fn(outputs, y)  # the forward pass is kept, and not timed
    parts = [
        a.view_as(p) for a, p in zip(v.split([p.numel() for p in params]), params, strict=True)
    ]
    return lambda: torch.cat([a.flatten() for a in product(loss, outputs, params, parts)])


def curvlinops(model, loss_fn, x, y, v) -> Call:
    operator = peer_module("curvlinops.ggn").GGNLinearOperator
    G = operator(model, loss_fn, list(model.parameters()), [(x, y)], check_deterministic=False)
    return lambda: G @ v


def peer_calls(model, loss_fn, x, y, v) -> dict[str, Call]:
    """Each peer that can take the model. oneDNN's LSTM is tried both on and off."""
    calls = {}
    for peer in backpack, curvlinops:
        for onednn in (True, False)[: 1 + any(isinstance(m, nn.LSTM) for m in model.modules())]:
            flags = torch.backends.mkldnn.flags
            try:
                with flags(onednn, allow_tf32=None):
                    call = peer(model, loss_fn, x, y, v)
                    call()
            except RuntimeError:
                continue
            name = peer.__name__ + ("" if onednn else ", no oneDNN")
            calls[name] = call if onednn else flags(False, allow_tf32=None)(call)
    return calls


def compare(what: str, model: nn.Module, loss_fn, x, y, flops: float = 0) -> Iterator[Result]:
    G = ravine.curvature.GGN(ravine.Objective(model, loss_fn, [(x, y)]), model.parameters())
    v = torch.randn(G.shape[0])
    model.as_loop = isinstance(getattr(model, "layer", None), ravine.nn.MRNN)
    peers = peer_calls(model, loss_fn, x, y, v)
    for call in peers.values():
        assert (call() - G @ v).norm() < 1e-3 * (G @ v).norm()
    times = race({"ravine": lambda: G @ v, **peers}, seconds=0.6)
    fastest = min(peers, key=times.get)
    yield Result(what, times["ravine"] * 1e3, "ms", fastest, times[fastest] * 1e3)
    if flops:
        yield Result(what, times["ravine"] * 1e3, "ms", "FLOP floor", flops / peak_flops() * 1e3)


def run(data: Path | None) -> Iterator[Result]:
    torch.manual_seed(0)
    for sizes in (8, 64, 64, 1), (784, 1000, 500, 784):
        weights = [a * b for a, b in pairwise(sizes)]
        flops = 2 * 1000 * (4 * sum(weights) - 2 * weights[0])  # the input has no tangent
        x, y = torch.randn(1000, sizes[0]), torch.randn(1000, sizes[-1])
        what = f"MLP {'-'.join(map(str, sizes))}, batch 1,000"
        yield from compare(what, perceptron(*sizes), nn.MSELoss(), x, y, flops)
    for kind, units, batch in (nn.RNN, 100, 256), (nn.GRU, 128, 64), (nn.LSTM, 128, 64):
        x, y = torch.randn(batch, 100, 8), torch.randn(batch * 100, 1)
        what = f"nn.{kind.__name__} {units}, T 100, batch {batch}"
        yield from compare(what, Readout(kind(8, units), 1), nn.MSELoss(), x, y)
    for units, batch in (64, 16), (256, 64):
        x, y = torch.randint(SYMBOLS, (batch, 100)), torch.randint(SYMBOLS, (batch * 100,))
        model = Readout(ravine.nn.MRNN(SYMBOLS, units), SYMBOLS)
        what = f"MRNN {units}, T 100, batch {batch}"
        yield from compare(what, model, nn.CrossEntropyLoss(), x, y)
