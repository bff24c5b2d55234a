"""Levenberg-Marquardt's time to a loss, beside torch-levenberg-marquardt with Cholesky."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import ravine
from benchmarks._harness import Result, data_file
from benchmarks.curvature import peer_module, perceptron
from ravine.tables import read_table

Curve = list[tuple[float, float]]  # seconds so far, and the loss then
Step = Callable[[], object]


def ours(net: nn.Module, x: Tensor, y: Tensor) -> Step:
    optimizer = ravine.optim.LevenbergMarquardt(net.parameters())
    return lambda: optimizer.step(lambda: (functional.mse_loss(outputs := net(x), y), outputs))


def theirs(net: nn.Module, x: Tensor, y: Tensor) -> Step:
    training = peer_module("torch_levenberg_marquardt.training")
    logging.getLogger(training.__name__).setLevel(logging.ERROR)  # it logs each failed Cholesky
    module = training.LevenbergMarquardtModule(net, solve_method="cholesky")
    return lambda: module.training_step(x, y)


def curve(make, sizes, x: Tensor, y: Tensor, seed: int, steps: int, target: float = 0) -> Curve:
    torch.manual_seed(seed)
    net = perceptron(*sizes).to(x.dtype)
    step, seconds, points = make(net, x, y), 0.0, []
    while len(points) < steps and not (points and points[-1][1] <= target):
        start = time.perf_counter()
        step()
        seconds += time.perf_counter() - start
        points.append((seconds, functional.mse_loss(net(x), y).item()))
    return points


def time_to(points: Curve, target: float) -> float:
    return next((seconds for seconds, loss in points if loss <= target), math.inf)


def compare(what: str, sizes, x: Tensor, y: Tensor, steps: int, seeds: int) -> Result:
    """The target is the peer's best loss in `steps` steps. The median seed counts."""
    for make in ours, theirs:
        curve(make, sizes, x, y, 0, 2)
    times = []
    for seed in range(seeds):
        peer = curve(theirs, sizes, x, y, seed, steps)
        target = min(loss for _, loss in peer)
        own = curve(ours, sizes, x, y, seed, 3 * steps, target)
        times.append((time_to(own, target), time_to(peer, target)))
    middle = statistics.median_low(b / a for a, b in times)
    a, b = next((a, b) for a, b in times if b / a == middle)
    what = f"{what}, {'-'.join(map(str, sizes))}, {str(x.dtype)[6:]}, the peer's {steps} steps"
    return Result(what, a, "s", "torch-levenberg-marquardt", b)


def run(data: Path | None) -> Iterator[Result]:
    for points, sizes, dtype in (
        (1000, (1, 20, 1), torch.float32),
        (1000, (1, 20, 1), torch.float64),
        (20_000, (1, 20, 1), torch.float32),
        (2000, (1, 20, 20, 1), torch.float32),
    ):
        x = torch.linspace(-1, 1, points, dtype=dtype)[:, None]
        yield compare(f"sinc {points:,}", sizes, x, torch.sinc(10 * x), 100, seeds=3)

    frame = read_table(data_file(data, "tables/airfoil_self_noise.dat")).frame
    table = torch.tensor(((frame - frame.mean()) / frame.std()).to_numpy()).float()
    for sizes, steps in ((5, 20, 20, 1), 100), ((5, 32, 32, 1), 30), ((5, 64, 64, 1), 15):
        yield compare("airfoil", sizes, table[:, :-1], table[:, -1:], steps, seeds=3)
