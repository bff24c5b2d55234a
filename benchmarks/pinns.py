"""The error of physics-informed networks after equal time, beside Adam followed by L-BFGS."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import ravine
from benchmarks._equations import Equation, burgers, heat, poisson
from benchmarks._harness import Result

SECONDS = 20.0


def repeat(step: Callable[[], object], seconds: float) -> None:
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        step()


def ours(equation: Equation, seconds: float) -> float:
    optimizer = ravine.optim.LevenbergMarquardt(equation.net.parameters())
    repeat(lambda: optimizer.step(equation.closure), seconds)
    return equation.error()


def adam_then_lbfgs(equation: Equation, seconds: float) -> float:
    """With no tolerances, and the loss scaled up: torch's L-BFGS drops pairs with sᵀy < 1e-10."""
    params = list(equation.net.parameters())
    adam = torch.optim.Adam(params, lr=3e-3, fused=True)
    lbfgs = torch.optim.LBFGS(
        params, max_iter=50, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def closure() -> torch.Tensor:
        adam.zero_grad()
        loss = 1e6 * equation.closure()[0]
        loss.backward(inputs=params)
        return loss.detach()

    repeat(lambda: adam.step(closure), 0.15 * seconds)
    repeat(lambda: lbfgs.step(closure), 0.85 * seconds)
    return equation.error()


def run(data: Path | None) -> Iterator[Result]:
    equations = {"Poisson": poisson, "Heat": heat, "Burgers, points at the shock": burgers}
    equations |= {f"Burgers, {n:,} uniform": partial(burgers, n, False) for n in (10_000, 2500)}
    for name, build in equations.items():
        errors = []
        for train in ours, adam_then_lbfgs:
            train(build(), 0.01)  # imports and compilation
            torch.manual_seed(0)
            errors.append(train(build(), SECONDS))
        what = f"{name}, relative error after {SECONDS:.0f} s"
        yield Result(what, errors[0], "", "Adam, then torch's L-BFGS", errors[1])
