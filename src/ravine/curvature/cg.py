"""Preconditioned conjugate gradient, as a minimiser of φ(x) = ½xᵀAx − bᵀx."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

LinearMap = Callable[[Tensor], Tensor]
Reason = Literal["converged", "stalled", "negative curvature", "iteration limit"]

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
) -> Solution:
    """Solve Ax = b for a symmetric A, given as `product(v) = Av`.

    It stops when the residual falls to `tolerance` times b, both in the preconditioner's norm
    ("converged"), or by Martens's rule, when each of the last max(10, i/10) iterations lowered φ
    by under `progress` of its value on average ("stalled"). The last iteration needs only vᵀAv,
    and calls `quadratic` if there is one.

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
    iterates: list[Iterate] = []
    reason: Reason | None = "converged" if rz <= target else None
    i, next_kept = 0, 1.0
    while reason is None:
        i += 1
        if quadratic is not None and i >= max_iterations:
            curvature = quadratic(p)
        else:
            curvature = _dot(p, ap := product(p))
        if not math.isfinite(curvature):
            raise ValueError("a curvature product holds NaN or infinity")
        alpha = rz / abs(curvature) if curvature else 0.0
        x = x.add(p, alpha=alpha)
        values.append(values[-1] - alpha * rz + 0.5 * alpha**2 * curvature)
        if curvature <= 0:
            reason = "negative curvature"
        elif _stalled(values, progress):
            reason = "stalled"
        elif i >= max_iterations:
            reason = "iteration limit"
        else:
            r = r.sub(ap, alpha=alpha)
            z = precondition(r)
            rz, previous = _dot(r, z), rz
            p = z.add(p, alpha=rz / previous)
            if rz <= target:
                reason = "converged"
            elif i >= next_kept:
                iterates.append(Iterate(x, values[-1]))
                next_kept = i * KEEP_RATIO
    return Solution([*iterates, Iterate(x, values[-1])], i, reason)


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
