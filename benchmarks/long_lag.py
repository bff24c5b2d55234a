"""Seconds until a plain recurrent net gets under 1% of 10,000 fresh sequences wrong.

The whole table takes long. For a part: python -m benchmarks.long_lag TASK... --length 100
"""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import ravine
from benchmarks._harness import Result
from ravine import optim
from ravine.compare.long_lag import SOLVED, TASKS, Network

BUDGETS = {100: 60, 200: 300}  # seconds, for each length
COMPARED = "addition", "temporal-order", "memorisation"
COMPARED_SECONDS = 30
CHECK_SECONDS = 0.5

# Each first-order method, with the rates that it is tried at.
RIVALS: dict[str, tuple[Callable[..., torch.optim.Optimizer], tuple[float, ...]]] = {
    "adam": (optim.Adam, (3e-4, 1e-3, 3e-3)),
    "nesterov": (partial(optim.SGD, momentum=0.9, nesterov=True), (1e-3, 3e-3, 1e-2)),
    "rmsprop": (partial(optim.RMSprop, momentum=0.9), (1e-5, 3e-5, 1e-4)),
}
METHODS = "hf", "hf-unstructured", *RIVALS


def attempt(
    name: str, length: int, seconds: float, method: str = "hf", lr: float = 1.0, seed: int = 0
) -> tuple[float, float]:
    """The seconds to solve a task, checks included and infinite if it is not; the share wrong."""
    torch.manual_seed(seed)
    model, checked, wrong = Network(TASKS[name]), 0.0, 1.0

    def solved(history: ravine.History) -> bool:
        nonlocal checked, wrong
        if history.elapsed < checked + CHECK_SECONDS:
            return False
        checked, wrong = history.elapsed, model.share_wrong(length, 200)
        for count in 2_000, 10_000:
            wrong = model.share_wrong(length, count) if wrong < SOLVED else wrong
        return wrong < SOLVED

    if method in RIVALS:
        options = {"optimizer": RIVALS[method][0](model.parameters(), lr=lr), "clip": 1.0}
    else:
        unstructured = {"structural_damping": 0} if method == "hf-unstructured" else {}
        options = {"optimizer": optim.HessianFree(model.parameters(), **unstructured)}
    data = partial(model.task.sample, length)
    history = ravine.fit(
        model, forward=model.evaluate, data=data, seconds=seconds, callback=solved, **options
    )
    return history.elapsed if history.stop_reason == "callback" else math.inf, wrong


def results(name: str, length: int, seconds: float, method: str, seed: int = 0) -> Iterator[Result]:
    for lr in RIVALS[method][1] if method in RIVALS else (1.0,):
        time, wrong = attempt(name, length, seconds, method, lr, seed)
        what = f"{name}, T {length}, {method}" + (f" at {lr:g}" if method in RIVALS else "")
        if time < math.inf:
            yield Result(what, time, "s")
        else:
            yield Result(f"{what}: unsolved in {seconds:g} s", 100 * wrong, "% wrong")


def run(data: Path | None) -> Iterator[Result]:
    yield from hessian_free()
    yield from rivals()


def hessian_free() -> Iterator[Result]:
    attempt("addition", 10, 0.1)  # imports and compilation
    for length, seconds in BUDGETS.items():
        for name in TASKS:
            if name != "xor":
                yield from results(name, length, seconds, "hf")
    for length in 20, 30, 50, 100:
        yield from results("xor", length, BUDGETS[100], "hf")


def rivals() -> Iterator[Result]:
    for name in COMPARED:
        for method in METHODS[1:]:
            yield from results(name, 100, COMPARED_SECONDS, method)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--length", type=int, default=100)
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--method", choices=METHODS, default="hf")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    budget = given.seconds or BUDGETS.get(given.length, BUDGETS[100])
    for task in given.tasks:
        for result in results(task, given.length, budget, given.method, given.seed):
            print(result, flush=True)
