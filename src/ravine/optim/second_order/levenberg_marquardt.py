"""Levenberg-Marquardt: damped Gauss-Newton steps from a direct solve."""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine.curvature.closures import Closure
from ravine.curvature.normal_equations import Equations, Solved, normal_equations
from ravine.curvature.objective import Objective
from ravine.curvature.problem import Problem
from ravine.linalg.cholesky import cholesky
from ravine.optim.lean import lean_step
from ravine.optim.second_order import damping as rule
from ravine.optim.second_order import geodesic
from ravine.optim.second_order.base import SecondOrder, State

FIRST_DAMPING = 1e-3  # of the trace of G
ATTEMPTS = 16
GROWTH, FAST = 3.0, 10.0
FLOOR = 2.0


@dataclass(frozen=True)
class StepReport:
    """What the latest step did."""

    loss: float  # before it
    damping: float
    rho: float  # its gain over the predicted one; NaN where no step lowered the loss
    factorisations: int
    corrections: int


class LevenbergMarquardt(SecondOrder):
    """d = −(JᵀJ + λI)⁻¹Jᵀr = −Jᵀ(JJᵀ + λI)⁻¹r, by whichever matrix is smaller.

    For small models that must fit closely: up to several thousand parameters or residuals. Other
    losses than squared error take the generalised Gauss-Newton matrix in place of JᵀJ.

    Args:
        lr: the share of each step to take.
        damping: the first λ; by default a thousandth of the trace of JᵀJ.
        corrections: the most forward passes spent on bending a step; 1 is plain geodesic
            acceleration, and 0 turns it off.
        weight_decay: adds ½·weight_decay·θ² to the loss.

    >>> optimizer = LevenbergMarquardt(net.parameters())
    >>> optimizer.step(lambda: ravine.least_squares(interior(), boundary()))
    """

    last_step: StepReport | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        damping: float | None = None,
        corrections: int = 12,
        weight_decay: float = 0.0,
    ) -> None:
        if damping is not None and not 0 < damping < math.inf:
            raise ValueError(f"damping must be positive and finite, got {damping}")
        if not isinstance(corrections, int) or corrections < 0:
            raise ValueError(f"corrections must be a whole number from 0 up, got {corrections}")
        options = {"damping": damping, "corrections": corrections}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **options})

    @lean_step
    def step(self, closure: Closure | Objective) -> Tensor:
        """Take one step, and return the loss before it."""
        with self._stepping(closure) as (problem, state):
            loss, _ = problem.loss, problem.value
            equations = normal_equations(problem, _precision(problem, state))
            if equations.gradient.any():
                step = self._controlled(problem, equations, state)
                if step is not None:
                    problem.move(step)
            return loss

    def _controlled(self, problem: Problem, equations: Equations, state: State) -> Tensor | None:
        """Raise λ, faster each time, until a step lowers the loss."""
        options, g, rates = self._options, equations.gradient, self._rates(problem.params)
        scale = float(equations.gram.trace()) + float(g.norm() / (1 + problem.origin.norm()))
        if not math.isfinite(scale):
            raise ValueError("the loss is finite, but its curvature holds NaN or infinity")
        damping = first = state.get("damping") or options["damping"] or FIRST_DAMPING * scale
        floor = FLOOR * torch.finfo(g.dtype).eps * scale  # of the λ that a Gram matrix can hold
        visible = 4 * torch.finfo(problem.params.dtype).eps * abs(problem.value)
        step, rho, corrections = None, math.nan, 0
        for attempt in range(ATTEMPTS):
            strained = state.get("strained") and damping < floor and g.dtype == torch.float64
            solved = equations.solve(damping, by_qr=bool(strained))
            predicted = math.nan if solved is None else _predicted(solved, g, damping, rates)
            if solved is not None and predicted <= 0:
                limit = options["corrections"] if -predicted > visible else 0
                reached = geodesic.follow(problem, solved, rates, predicted, limit)
                if reached.value < problem.value or -predicted <= visible:
                    step = reached.step if reached.value <= problem.value else None
                    rho = rule.reduction_ratio(problem.value, reached.value, predicted)
                    corrections = reached.corrections
                    break
            state["strained"] = state.get("strained") or damping < floor
            damping *= 2 ** (attempt + 1)
        self.last_step = StepReport(float(problem.loss), damping, rho, attempt + 1, corrections)
        if -predicted > visible and step is not None:
            state["strained"] = state.get("strained") or (damping < floor and rho < 3 / 4)
            damping = rule.adapted(
                damping, rho, GROWTH if corrections or attempt or rho < 0.75 else FAST
            )
        else:  # the loss can show no gain, unless λ is what holds the step back
            damping = first if attempt else first / 100
        state["damping"], state["scale"] = rule.bounded(damping, scale, g), scale
        return step


def _predicted(solved: Solved, g: Tensor, damping: float, rates: float | Tensor) -> float:
    """The model's change, αgᵀd + ½α²dᵀGd, in which dᵀGd = −gᵀd − λ‖d‖²."""
    d = solved.step
    slope = float(g.dot(d))
    if not -math.inf < slope < 0:
        return 0.0 if slope == 0 else math.nan
    share = rates if isinstance(rates, float) else float(g.dot(rates * d)) / slope
    curvature = max(-slope - damping * float(d.dot(d)), 0.0)
    return share * slope + 0.5 * share * min(share, 1.0) * curvature


def _precision(problem: Problem, state: State) -> torch.dtype:
    """float64 for the equations of a float32 model too, once λ is lost in float32."""
    dtype = problem.params.dtype
    if not state.get("strained") or problem.params.device.type == "mps":  # which has no float64
        return dtype
    lost = state["damping"] < FLOOR * torch.finfo(dtype).eps * state["scale"]
    return torch.float64 if lost else dtype
