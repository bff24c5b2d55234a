"""The MRNN's forward and backward pass, against plain autograd and against the FLOP floor."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks._harness import Result, race
from ravine import linalg, nn

SYMBOLS, STEPS = 65, 100


def peak_flops() -> float:
    """The best float32 rate of torch's product and ravine's, on large square matrices."""
    a = torch.randn(2048, 2048)
    times = race({"torch": lambda: a @ a, "ravine": lambda: linalg.matmul(a, a)})
    return 2 * len(a) ** 3 / min(times.values())


def autograd_loop(layer: nn.MRNN, ids: torch.Tensor) -> torch.Tensor:
    """The same model as it is usually written, with its lookups lifted out of the loop."""
    h, states = torch.zeros(ids.shape[1], layer.hidden_size), []
    for gains, drive in zip(layer.fx(ids), layer.hx(ids) + layer.hf.bias, strict=True):
        h = torch.addmm(drive, gains * layer.fh(h), layer.hf.weight.t()).tanh()
        states.append(h)
    return torch.stack(states)


def run(data: Path | None) -> Iterator[Result]:
    peak = peak_flops()
    yield Result("float32 matrix product", peak / 1e9, "GFLOP/s")
    for units, batch in (64, 16), (100, 50), (256, 64), (512, 64), (1024, 32):
        layer = nn.MRNN(SYMBOLS, units)
        ids, grad = torch.randint(SYMBOLS, (STEPS, batch)), torch.randn(STEPS, batch, units)

        def both_passes(forward, layer=layer, ids=ids, grad=grad):
            torch.autograd.grad(forward(layer, ids), list(layer.parameters()), grad)

        ours = partial(both_passes, lambda layer, ids: layer(ids)[0])
        times = race({"ours": ours, "loop": partial(both_passes, autograd_loop)}, seconds=0.9)
        floor = 3 * 2 * 2 * units**2 * STEPS * batch / peak  # three passes, two matrices
        what, ms = f"MRNN {units}, batch {batch}, forward and backward", 1e3 * times["ours"]
        yield Result(what, ms, "ms", "autograd loop", 1e3 * times["loop"])
        yield Result(what, ms, "ms", "FLOP floor", 1e3 * floor)
