"""Hessian-free with its defaults on the deep autoencoder, and its memory."""

import math
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import ravine
from benchmarks import _autoencoder as autoencoder
from benchmarks._harness import Result, peak_megabytes
from ravine.optim import HessianFree

ADAM_RATES, ADAM_BATCH = (3e-3, 1e-2, 3e-2), 256
Curve = list[tuple[float, float]]  # seconds and error


def train(x: torch.Tensor, seconds: float, optimizer, **options) -> Curve:
    """The error at every fiftieth of the time, which counts against it, and at the end."""
    model, curve = autoencoder.network(), [(0.0, math.inf)]

    def note(history: ravine.History) -> None:
        if history.elapsed > curve[-1][0] + seconds / 50:
            curve.append((history.elapsed, autoencoder.error(model, x)))

    options |= {"optimizer": optimizer(model.parameters()), "seconds": seconds, "callback": note}
    history = ravine.fit(model, autoencoder.loss_fn, (x, x), **options)
    return [*curve, (history.elapsed, autoencoder.error(model, x))]


def adam(x: torch.Tensor, seconds: float, lr: float) -> float:
    optimizer = partial(ravine.optim.Adam, lr=lr)
    return train(x, seconds, optimizer, batch_size=ADAM_BATCH, schedule="linear")[-1][1]


def races(x: torch.Tensor) -> Iterator[Result]:
    curves = {seconds: train(x, seconds, HessianFree) for seconds in (30, 100)}
    for seconds, curve in curves.items():
        best, lr = min((adam(x, seconds, lr), lr) for lr in ADAM_RATES)
        yield Result(f"autoencoder, error at {seconds} s", curve[-1][1], "", f"Adam {lr:g}", best)
    plain = train(x, 100, partial(HessianFree, preconditioner=None))
    theirs, error = min(plain, key=lambda point: point[1])
    ours = next((time for time, each in curves[30] if each <= error), math.inf)
    yield Result(f"autoencoder, time to error {error:.3g}", ours, "s", "no preconditioner", theirs)


def peaks_over_steps() -> list[float]:
    layer, head = nn.LSTM(4, 32), nn.Linear(32, 1)
    optimizer, peaks = HessianFree([*layer.parameters(), *head.parameters()]), []

    def closure(x: torch.Tensor):
        outputs = head(states := layer(x)[0])
        return F.mse_loss(outputs, x[..., :1].cumsum(0).sin()), outputs, states

    for steps in 100, 900:
        for _ in range(steps):
            optimizer.step(partial(closure, torch.randn(10, 32, 4)))
        peaks.append(peak_megabytes())
    return peaks


def peaks_over_batches() -> list[float]:
    model, x, peaks = autoencoder.network(), torch.rand(2000, autoencoder.SIZES[0]), []
    optimizer = HessianFree(model.parameters(), max_cg_iterations=2)
    for count, steps in (2, 10), (20, 1):
        for _ in range(steps):
            optimizer.step(ravine.Objective(model, autoencoder.loss_fn, [(x, x)] * count))
        peaks.append(peak_megabytes())
    return peaks


def memory() -> Iterator[Result]:
    for what, before, measure in (
        ("after 1,000 steps", "after 100", peaks_over_steps),
        ("with 20 batches", "with 2", peaks_over_batches),
    ):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            first, last = fresh.submit(measure).result()
        yield Result(f"peak memory {what}", last, "MB", before, first)


def run(data: Path | None) -> Iterator[Result]:
    yield from memory()
    yield from races(autoencoder.digits(data))
