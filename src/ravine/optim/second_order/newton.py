"""Newton's method on the exact Hessian."""

import math

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine.curvature import Hessian, Objective
from ravine.curvature.closures import Closure
from ravine.curvature.outer import require_memory
from ravine.curvature.problem import Problem
from ravine.optim.lean import lean_step
from ravine.optim.second_order import damping as rule
from ravine.optim.second_order.base import SecondOrder, State
from ravine.optim.second_order.line_search import Trial, line_search

MAX_PARAMETERS = 20_000  # a step then takes many minutes


class Newton(SecondOrder):
    """d = −H⁻¹g, which solves a quadratic in one step, and a line search.

    Where H has negative eigenvalues it takes their absolute values plus a damping λ (Dauphin et
    al. 2014). It also tries the most negative one's direction, so that it leaves a saddle even
    where the gradient does not point away. A step costs a backward pass for each parameter.

    Args:
        lr: scales the step that the search found.
        weight_decay: adds ½·weight_decay·θ² to the loss.
    """

    def __init__(self, params: ParamsT, lr: float = 1.0, *, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @lean_step
    def step(self, closure: Closure | Objective) -> Tensor:
        """Take one step, and return the loss before it."""
        with self._stepping(closure) as (problem, state):
            H, g, loss = _hessian(problem), problem.gradient, problem.loss
            factor, indefinite = torch.linalg.cholesky_ex(H)
            noise = len(H) * torch.finfo(H.dtype).eps
            if indefinite or (factor.diagonal().square() < noise * H.diagonal()).any():
                step = _spectral_step(problem, H, state)
            else:
                step, _ = _searched(problem, torch.cholesky_solve(-g[:, None], factor)[:, 0])
            problem.move(self._rates(problem.params) * step)
            return loss


def _hessian(problem: Problem) -> Tensor:
    size = problem.params.size
    if size > MAX_PARAMETERS:
        raise ValueError(
            f"Newton forms the whole Hessian, and takes at most {MAX_PARAMETERS:,} parameters, "
            f"not {size:,}: use HessianFree(curvature='hessian')"
        )
    require_memory(5 * size**2, problem.origin)
    problem.gradient  # noqa: B018 (a bad loss is better named before the long computation)
    H = Hessian(problem, problem.params).dense()
    if not H.isfinite().all():
        raise ValueError("the loss is finite, but its Hessian holds NaN or infinity")
    if problem.decay is not None:
        H.diagonal().add_(problem.decay)
    return H


def _spectral_step(problem: Problem, H: Tensor, state: State) -> Tensor:
    """The step where H is singular or indefinite."""
    values, vectors = torch.linalg.eigh(H)
    slopes = problem.gradient @ vectors
    scale = float(values.abs().max()) or float(slopes.norm())
    noise = scale * torch.finfo(H.dtype).eps * len(H)
    if not scale:
        return problem.params.zeros()
    if values[0] >= -noise:  # convex: flat directions are followed only where they truly slope
        flat = values <= noise
        level = slopes.abs() <= slopes.norm() * (noise / scale) ** 0.5
        along = (-slopes / torch.where(flat, scale, values)).masked_fill(flat & level, 0)
        return _searched(problem, vectors @ along)[0]

    damping = state.get("damping", -float(values[0]))
    along = -slopes / (values.abs() + damping)
    step, gain = _searched(problem, vectors @ along)
    rho = rule.reduction_ratio(0.0, -gain, 0.5 * float(slopes.dot(along)))
    rho = rho if step.norm() > 0.99 * along.norm() else 0.0
    state["damping"] = rule.bounded(rule.adapted(damping, rho, growth=3), scale, H)

    reach = max(float(along.norm()), 0.1 * float(problem.origin.abs().max()), 0.1)
    escape = vectors[:, 0] * -math.copysign(reach, slopes[0])
    bend = 0.5 * float(values[0]) * reach**2
    other, other_gain = _searched(problem, escape, bend) if -bend > gain else (step, 0.0)
    return other if other_gain > gain else step


def _searched(problem: Problem, direction: Tensor, bend: float = 0.0) -> tuple[Tensor, float]:
    """The step along a direction, and its gain. Negative curvature can stand in for a slope."""

    def line(length: float) -> Trial:
        return Trial(length, problem.value_at(length * direction))

    slope = float(problem.gradient.dot(direction)) + 1e-2 * bend
    if not slope < 0:
        return problem.params.zeros(), 0.0
    first = line(1.0)
    if first.value == problem.value and problem.value + slope == problem.value:
        return direction, 0.0  # a gain too small for the loss to show, which Newton can trust
    found = line_search(line, Trial(0.0, problem.value, slope), first)
    return found.length * direction, problem.value - found.value
