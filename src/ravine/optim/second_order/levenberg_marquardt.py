"""Levenberg-Marquardt: damped Gauss-Newton steps from a direct solve."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine.curvature.closures import Closure
from ravine.curvature.normal_equations import Equations, Solved, normal_equations
from ravine.curvature.objective import Objective
from ravine.curvature.problem import Problem
from ravine.optim.lean import lean_step
from ravine.optim.second_order import damping as rule
from ravine.optim.second_order import geodesic, noise, precision
from ravine.optim.second_order.base import SecondOrder, State
from ravine.optim.second_order.metric import damping_metric

FIRST_DAMPING = 1e-3  # of the trace of G
ATTEMPTS = 16
RELIEF = (6.0, 3.0, 2.0, 1.4)  # λ's fall after a good step that took 0, 1, 2 or more corrections


class StepReport(NamedTuple):
    """What the latest step did."""

    value: float  # the loss after it, with any weight decay
    damping: float
    rho: float  # its gain over the predicted one; NaN where there was no gain left to see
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
            loss, noisiness = problem.loss, noise.observe(state, problem.value)
            equations = normal_equations(problem, precision.working_dtype(problem, state))
            if not equations.gradient.any():
                return loss
            state["scale"] = _scale(equations, problem)
            if len(equations.gram) == problem.params.size:
                equations.metric = damping_metric(equations.gram.diagonal(), problem.params, state)
            first = state.get("damping") or self._options["damping"]
            step, report = self._attempt(problem, equations, first, state)
            damping = _next_damping(report, problem.value, first or report.damping)
            if noisiness >= noise.NOISY and step is not None:
                gain = problem.value - report.value
                damping = max(damping, noise.least_damping(noisiness, gain, problem.origin, step))
            state["damping"] = rule.bounded(damping, state["scale"], equations.gradient)
            noise.expect(state, problem.value, report.value)
            precision.warn_at_limit(problem, equations, report.value, state)
            if step is not None:
                problem.move(step)
            self.last_step = report
            return loss

    def _attempt(
        self, problem: Problem, equations: Equations, damping: float | None, state: State
    ) -> tuple[Tensor | None, StepReport]:
        """Raise λ, faster each time, until a step lowers the loss or no gain would show."""
        g, rates, before = equations.gradient, self._rates(problem.params), problem.value
        damping = damping or FIRST_DAMPING * state["scale"]
        visible = 4 * torch.finfo(problem.params.dtype).eps * abs(before)
        for attempt in range(1, ATTEMPTS + 1):
            solved = equations.solve(damping, precision.needs_qr(damping, g, state))
            predicted = (
                math.nan if solved is None else _predicted(solved, equations, damping, rates)
            )
            if solved is not None and predicted <= 0:
                limit = self._options["corrections"] if -predicted > visible else 0
                step, value, corrections = geodesic.follow(problem, solved, rates, predicted, limit)
                if -predicted <= visible:
                    kept = step if value <= before else None
                    return kept, StepReport(min(value, before), damping, math.nan, attempt, 0)
                if value < before:
                    rho = rule.reduction_ratio(before, value, predicted)
                    return step, StepReport(value, damping, rho, attempt, corrections)
            precision.note_failure(damping, g, state)
            damping *= 3 * 2 ** (attempt - 1)
        return None, StepReport(before, damping, math.nan, ATTEMPTS, 0)


def _scale(equations: Equations, problem: Problem) -> float:
    """The trace of G, or where that is near zero the λ of a step as long as the parameters."""
    scale = float(equations.gram.trace() + equations.gradient.norm() / (1 + problem.origin.norm()))
    if not math.isfinite(scale):
        raise ValueError("the loss is finite, but its curvature holds NaN or infinity")
    return abs(scale)


def _predicted(
    solved: Solved, equations: Equations, damping: float, rates: float | Tensor
) -> float:
    """The model's change, αgᵀd + ½α²dᵀGd, in which dᵀGd = −gᵀd − λdᵀMd."""
    d, g = solved.step, equations.gradient
    slope = float(g.dot(d))
    if not -math.inf < slope < 0:
        return 0.0 if slope == 0 else math.nan
    share = rates if isinstance(rates, float) else float(g.dot(rates * d)) / slope
    curvature = max(-slope - damping * float(d.dot(equations.metric * d)), 0.0)
    return share * slope + 0.5 * share * min(share, 1.0) * curvature


def _next_damping(report: StepReport, before: float, first: float) -> float:
    """The shared rule, times the residuals' shrinkage (Fan and Yuan 2005)."""
    if math.isnan(report.rho):  # no gain showed, perhaps because λ held the step back
        return first / 100 if report.factorisations == 1 else first
    effort = report.corrections + 2 * (report.factorisations - 1)
    growth = RELIEF[min(effort, len(RELIEF) - 1)] if report.rho > 1 / 2 else 2.0
    shrinkage = max(report.value / before, 0.01) ** 0.5 if before > 0 < report.value else 1.0
    return rule.adapted(report.damping, report.rho, growth) * shrinkage
