"""Preconditioned conjugate gradient, as a minimiser of φ(x) = ½xᵀAx − bᵀx."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

LinearMap = Callable[[Tensor], Tensor]
Scalar = Any  # a float, or a tensor that stays on its device
Step = tuple[Tensor, Scalar, Scalar]  # x, the curvature along the way there, and the next rᵀz
Reason = Literal["converged", "stalled", "negative curvature", "iteration limit"]

AHEAD = 8
KEEP_RATIO = 1.3  # iterates ⌈1.3ʲ⌉ are kept for backtracking (Martens 2010)


@dataclass
class Iterate:
    x: Tensor
    value: float  # φ(x)


@dataclass
class Solution:
    """Where conjugate gradient stopped, and why."""

    iterates: list[Iterate]  # a few along the way, ending with the last
    iterations: int
    reason: Reason

    @property
    def x(self) -> Tensor:
        return self.iterates[-1].x


def conjugate_gradient(
    product: LinearMap,
    b: Tensor,
    start: Tensor | None = None,
    *,
    precondition: LinearMap | None = None,
    quadratic: Callable[[Tensor], float] | None = None,
    max_iterations: int = 250,
    tolerance: float | None = None,
    progress: float = 5e-4,
    ahead: int | None = None,
) -> Solution:
    """Solve Ax = b for a symmetric A, given as `product(v) = Av`.

    It stops when the residual falls to `tolerance` times b, both in the preconditioner's norm
    ("converged"), or by Martens's rule, when each of the last max(10, i/10) iterations lowered φ
    by under `progress` of its value on average ("stalled"). The last iteration needs only vᵀAv,
    and calls `quadratic` if there is one. Off the CPU it runs `ahead` iterations at a time before
    it looks at their results, so that the host does not wait for the device in each.

    Departures from the textbook: a `start` that is worse than zero is scaled to its best length;
    and along a direction of negative curvature it takes one step downhill, as if the curvature
    were positive, and stops.
    """
    if not b.any():
        return Solution([Iterate(torch.zeros_like(b), 0.0)], 0, "converged")
    precondition = precondition or (lambda v: v)
    tolerance = 10 * torch.finfo(b.dtype).eps if tolerance is None else tolerance
    x, r = _first_point(product, b, start)
    values = [-0.5 * _dot(x, b + r)]
    p = precondition(r)
    rz = _dot(r, p)
    target = tolerance**2 * (rz + 2 * abs(values[0]))
    if rz <= target:
        return Solution([Iterate(x, values[0])], 0, "converged")
    ahead = (1 if b.is_cpu else AHEAD) if ahead is None else ahead
    dot = _dot if ahead == 1 else _dot_on_device
    steps = _steps(product, precondition, quadratic, dot, (x, r, p, rz), max_iterations)
    iterates: list[Iterate] = []
    reason: Reason | None = None
    i, next_kept = 0, 1.0
    for i, (x, curvature, next_rz) in enumerate(steps if ahead == 1 else _read(steps, ahead), 1):
        if not math.isfinite(curvature):
            raise ValueError("a curvature product holds NaN or infinity")
        alpha = _ratio(rz, abs(curvature))
        values.append(values[-1] - alpha * rz + 0.5 * alpha**2 * curvature)
        if curvature <= 0:
            reason = "negative curvature"
        elif _stalled(values, progress):
            reason = "stalled"
        elif i < max_iterations and (rz := next_rz) <= target:
            reason = "converged"
        if reason:
            break
        if next_kept <= i < max_iterations:
            iterates.append(Iterate(x, values[-1]))
            next_kept = i * KEEP_RATIO
    return Solution([*iterates, Iterate(x, values[-1])], i, reason or "iteration limit")


def _steps(
    product: LinearMap,
    precondition: LinearMap,
    quadratic: Callable[[Tensor], float] | None,
    dot: Callable[[Tensor, Tensor], Scalar],
    first: tuple[Tensor, Tensor, Tensor, Scalar],
    count: int,
) -> Iterator[Step]:
    """The recurrence alone. It decides nothing, so its scalars can stay on a GPU."""
    x, r, p, rz = first
    for _ in range(count - 1):
        curvature = dot(p, ap := product(p))
        alpha = _ratio(rz, abs(curvature))
        x, r = _along(x, alpha, p), _along(r, -alpha, ap)
        z = precondition(r)
        rz, previous = dot(r, z), rz
        yield x, curvature, rz
        p = _along(z, _ratio(rz, previous), p)
    curvature = quadratic(p) if quadratic else dot(p, product(p))
    yield _along(x, _ratio(rz, abs(curvature)), p), curvature, 0.0


def _read(steps: Iterator[Step], ahead: int) -> Iterator[Step]:
    """Wait for the device once for each `ahead` steps. Those past a stop are thrown away."""
    while batch := list(itertools.islice(steps, ahead)):
        waiting = [each for step in batch for each in step[1:] if isinstance(each, Tensor)]
        numbers = iter(torch.stack(waiting).tolist() if waiting else ())
        for x, *scalars in batch:
            curvature, rz = (next(numbers) if isinstance(s, Tensor) else s for s in scalars)
            yield x, curvature, rz


def _along(x: Tensor, length: Scalar, p: Tensor) -> Tensor:
    return x.addcmul(p, length) if isinstance(length, Tensor) else x.add(p, alpha=length)


def _ratio(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(b, Tensor):
        return torch.where(b == 0, 0, a / b)
    return a / b if b else 0.0


def _dot_on_device(u: Tensor, v: Tensor) -> Tensor:
    return u.dot(v) if u.is_mps else u.double().dot(v.double())


def _first_point(product: LinearMap, b: Tensor, start: Tensor | None) -> tuple[Tensor, Tensor]:
    """x and its residual b − Ax."""
    if start is not None:
        pushed = product(start)
        slope, curvature = _dot(start, b), _dot(start, pushed)
        if 0 < curvature < math.inf:
            length = 1.0 if curvature < 2 * slope else slope / curvature
            return length * start, b.sub(pushed, alpha=length)
    return torch.zeros_like(b), b


def _stalled(values: list[float], progress: float) -> bool:
    i = len(values) - 1
    k = max(10, i // 10)
    return i > k and values[i] < 0 and (values[i] - values[i - k]) / values[i] < k * progress


def _dot(u: Tensor, v: Tensor) -> float:
    """u·v, taken again in float64 where float32 has run out of range."""
    value = float(u.dot(v))
    return value if 1e-25 < abs(value) < math.inf else float(u.double().dot(v.double()))
