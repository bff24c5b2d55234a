"""L-BFGS's time to a loss beside torch's, both with 100 pairs and the same closure."""

import math
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

import ravine
from benchmarks._harness import Result
from benchmarks.curvature import perceptron
from benchmarks.least_squares import Curve, time_to

OURS = partial(ravine.optim.LBFGS, history_size=100)
THEIRS = partial(torch.optim.LBFGS, history_size=100, tolerance_grad=0, tolerance_change=0)
PEERS = {
    "torch, strong Wolfe": partial(THEIRS, line_search_fn="strong_wolfe"),
    "torch, no line search": THEIRS,
}


def curve(make, sizes, x: Tensor, y: Tensor, seed: int, steps: int, target: float = 0) -> Curve:
    """The time and loss at each evaluation."""
    torch.manual_seed(seed)
    net, points = perceptron(*sizes), []
    optimizer = make(net.parameters())

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = functional.mse_loss(net(x), y)
        loss.backward()
        points.append((time.perf_counter() - start, loss.item()))
        return loss.detach()

    start = time.perf_counter()
    for _ in range(steps):
        optimizer.step(closure)
        if not target < points[-1][1] < math.inf:
            break
    return points


def compare(sizes, rows: int, steps: int, seeds: int) -> Result:
    """The target is the loss after `steps` of torch's Wolfe search. Its faster mode counts."""
    torch.manual_seed(0)
    x = torch.randn(rows, sizes[0])
    y = (2 * x @ torch.randn(sizes[0], sizes[-1]) / sizes[0] ** 0.5).sin()
    for make in OURS, THEIRS:
        curve(make, (sizes[0], 4, sizes[-1]), x, y, 0, 1)
    results = []
    for seed in range(seeds):
        curves = {name: curve(make, sizes, x, y, seed, steps) for name, make in PEERS.items()}
        target = min(loss for _, loss in curves["torch, strong Wolfe"])
        peer = min(curves, key=lambda name: time_to(curves[name], target))
        seconds = time_to(curve(OURS, sizes, x, y, seed, 3 * steps, target), target)
        what = f"{'-'.join(map(str, sizes))}, {rows:,} rows, the peer's {steps} steps"
        results.append(Result(what, seconds, "s", peer, time_to(curves[peer], target)))
    return sorted(results, key=lambda result: result.ratio or 0)[seeds // 2]


def run(data: Path | None) -> Iterator[Result]:
    yield compare((2, 32, 32, 1), 256, steps=15, seeds=3)
    yield compare((5, 64, 64, 1), 1500, steps=15, seeds=3)
    yield compare((256, 1024, 512, 10), 1000, steps=6, seeds=1)
