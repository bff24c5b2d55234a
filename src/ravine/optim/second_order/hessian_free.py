"""Hessian-free optimization (Martens 2010; Martens and Sutskever 2011)."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine.curvature import GGN, Curvature, Hessian, Objective, Solution, conjugate_gradient
from ravine.curvature.cg import Iterate, LinearMap
from ravine.curvature.closures import Closure
from ravine.curvature.kronecker import Kronecker
from ravine.curvature.problem import Problem
from ravine.optim.lean import lean_step
from ravine.optim.second_order import damping as rule
from ravine.optim.second_order import noise, preconditioning
from ravine.optim.second_order.base import SecondOrder, State
from ravine.optim.second_order.line_search import Trial, line_search

Source = Closure | Objective

CURVATURES: dict[str, type[Curvature]] = {"ggn": GGN, "hessian": Hessian}
FIRST_DAMPING = 0.01  # of the curvature along the first gradient
WARM_START = 0.95  # of the last solution (Martens 2010)


@dataclass(frozen=True)
class StepReport:
    """What one step did."""

    loss: float  # before the step
    damping: float  # the λ that it used
    rho: float  # the true gain over the predicted one
    cg_iterations: int
    stop_reason: str  # why conjugate gradient stopped
    step_length: float  # from the line search: 1 for the whole step, 0 for none
    noise: float  # the share of recent gains lost to a change of data: 0 on a full batch


class HessianFree(SecondOrder):
    """Newton-like steps from curvature-vector products alone.

    Each step minimises gᵀd + ½dᵀ(G + λI)d by preconditioned conjugate gradient, takes the iterate
    with the best true loss, and searches along it. λ follows how well that model predicted.

    Args:
        curvature: "ggn" for the Gauss-Newton matrix, or "hessian" for the exact Hessian.
        preconditioner: "kronecker", "diagonal" or None.
        weight_decay: adds ½·weight_decay·‖θ‖² to the objective. Groups may differ.
        lr: the share of each step that is taken. Lower it over time on noisy mini-batches.
        damping: the first λ. By default it is set from the curvature, whatever the loss's scale.
        structural_damping: μ. Where the closure returns hidden states, ½λμ times the mean
            square of their change is added to the model.
        max_cg_iterations: a fixed limit, in place of one that adapts between 2 and 250.

    >>> optimizer = HessianFree(model.parameters())
    >>> optimizer.step(lambda: (loss_fn(outputs := model(x), y), outputs))
    >>> optimizer.last_step.damping
    """

    last_step: StepReport | None = None

    def __init__(
        self,
        params: ParamsT,
        curvature: Literal["ggn", "hessian"] = "ggn",
        preconditioner: Literal["kronecker", "diagonal"] | None = "kronecker",
        weight_decay: float = 0.0,
        *,
        lr: float = 1.0,
        damping: float | None = None,
        structural_damping: float = 3e4,
        max_cg_iterations: int | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "curvature": curvature,
            "preconditioner": preconditioner,
            "damping": damping,
            "structural_damping": structural_damping,
            "max_cg_iterations": max_cg_iterations,
        }
        _check(defaults)
        super().__init__(params, defaults)

    @lean_step
    def step(self, closure: Source | None = None, curvature: Source | None = None) -> Tensor:
        """Take one step, and return the loss before it.

        `curvature` is a closure or Objective over less data, used only for the products.
        """
        with self._stepping(closure) as (problem, state):
            step, report = self._propose(problem, curvature, state)
            loss = problem.loss
            problem.move(step)
        self.last_step = report
        return loss

    @torch.no_grad()
    def direction(self, closure: Source, curvature: Source | None = None) -> Tensor:
        """What `step` would add to the trainable parameters, flat. Nothing is changed."""
        problem, state = self._begin(closure)
        try:
            return self._propose(problem, curvature, state)[0]
        finally:
            problem.replay.undo()

    def _propose(
        self, problem: Problem, curvature: Source | None, state: State
    ) -> tuple[Tensor, StepReport]:
        g, before = problem.gradient, problem.value
        G = self._curvature(problem, curvature)
        if not g.any():
            damping = state.get("damping", math.nan)
            return g, StepReport(float(problem.loss), damping, math.nan, 0, "converged", 0.0, 0.0)
        if "step" not in state:
            self._start(G, g, state)
        state["step"] += 1
        damping, noisy = state["damping"], noise.observe(state, before)

        solution = self._solve(problem, G, state)
        best, after = _backtrack(problem, solution)
        rho, found = _search(problem, best, after)
        step = found.length * self._rates(problem.params) * best.x
        noise.expect(state, before, _value_after(problem, step, best.x, found))

        state["damping"] = _adapted_damping(problem, best, rho, noisy, state)
        wanted_more = best is solution.iterates[-1] and solution.reason == "iteration limit"
        state["depth"] = self._options["max_cg_iterations"] or noise.adapted_depth(
            state, wanted_more, -best.value, before
        )
        outcome = rho, solution.iterations, solution.reason, found.length, noisy
        return step, StepReport(float(problem.loss), damping, *outcome)

    def _curvature(self, problem: Problem, source: Source | None) -> Curvature:
        sample = problem if source is None else Problem(source, problem.params)
        try:
            return CURVATURES[self._options["curvature"]](sample, problem.params)
        finally:
            if sample is not problem:
                sample.replay.undo()

    def _start(self, G: Curvature, g: Tensor, state: State) -> None:
        unit = g / g.abs().max()
        state["scale"] = abs(G.quadratic(unit)) / float(unit.dot(unit)) or float(g.norm())
        state["damping"] = self._options["damping"] or FIRST_DAMPING * state["scale"]
        state["depth"] = self._options["max_cg_iterations"] or noise.FIRST_DEPTH
        state["step"] = 0

    def _solve(self, problem: Problem, G: Curvature, state: State) -> Solution:
        """Minimise the damped quadratic model."""
        structural = state["damping"] * self._options["structural_damping"]
        shift = torch.full_like(problem.origin, state["damping"])
        if problem.decay is not None:
            shift += problem.decay
        precondition = self._preconditioner(G, shift, structural, state)
        state["whitened"] = isinstance(precondition, Kronecker)
        solution = conjugate_gradient(
            lambda v: G.product(v, structural).addcmul_(shift, v),
            -problem.gradient,
            None if noise.starts_afresh(state) else state.get("direction"),
            precondition=precondition,
            quadratic=lambda v: G.quadratic(v, structural) + float(v.dot(shift * v)),
            max_iterations=round(state["depth"]),
        )
        state["direction"] = WARM_START * solution.x
        return solution

    def _preconditioner(
        self, G: Curvature, shift: Tensor, structural: float, state: State
    ) -> LinearMap | None:
        kind = preconditioning.PRECONDITIONERS.get(self._options["preconditioner"])
        if kind is not None and preconditioning.is_due(state):
            preconditioning.refresh(kind, G, shift, structural, state)
        return kind(state["inverses"], G.params) if kind and state["inverses"] else None


def _backtrack(problem: Problem, solution: Solution) -> tuple[Iterate, float]:
    """Walk back through CG's iterates for as long as the true objective improves."""
    best, value = solution.iterates[-1], problem.value_at(solution.x)
    for earlier in reversed(solution.iterates[:-1]):
        if value - problem.value <= 0.75 * best.value:  # the model holds, and it favours this one
            break
        other = problem.value_at(earlier.x)
        if other >= value and value < math.inf:
            break
        best, value = earlier, other
    return best, value


def _search(problem: Problem, best: Iterate, after: float) -> tuple[float, Trial]:
    """ρ, and how far to go along the iterate."""
    before = problem.value
    rounding = 4 * torch.finfo(problem.loss.dtype).eps * abs(before)
    if max(-best.value, after - before) <= rounding:  # only the model can tell such gains
        return 1.0, Trial(1.0, after)
    found = line_search(
        lambda length: Trial(length, problem.value_at(length * best.x)),
        Trial(0.0, before, float(problem.gradient.dot(best.x))),
        Trial(1.0, after),
    )
    return rule.reduction_ratio(before, after, best.value), found


def _value_after(problem: Problem, step: Tensor, direction: Tensor, found: Trial) -> float:
    """The objective after the step that `lr` leaves, from a parabola through the line search."""
    g, before = problem.gradient, problem.value
    slope = float(g.dot(found.length * direction))
    share = float(g.dot(step)) / slope if slope else 1.0
    if share == 1:
        return found.value
    return before + share * slope + share**2 * (found.value - before - slope)


def _adapted_damping(
    problem: Problem, best: Iterate, rho: float, noisy: float, state: State
) -> float:
    """Martens's rule, applied twice where the model was exact or useless, and kept in bounds."""
    growth = rule.GROWTH if 0 <= rho <= 0.95 else rule.GROWTH**2
    least = noise.least_damping(noisy, -best.value, problem.origin, best.x)
    damping = max(rule.adapted(state["damping"], rho, growth), least)
    return rule.bounded(damping, state["scale"], best.x)


def _check(options: dict[str, Any]) -> None:
    choices: dict[str, list[str | None]] = {
        "curvature": [*CURVATURES],
        "preconditioner": [*preconditioning.PRECONDITIONERS, None],
    }
    for name, allowed in choices.items():
        if options[name] not in allowed:
            raise ValueError(f"{name} must be one of {allowed}, got {options[name]!r}")
    damping, structural = options["damping"], options["structural_damping"]
    if damping is not None and not 0 < damping < math.inf:
        raise ValueError(f"damping must be positive and finite, got {damping}")
    if not 0 <= structural < math.inf:
        raise ValueError(f"structural_damping must be finite and not negative, got {structural}")
    limit = options["max_cg_iterations"]
    if limit is not None and not (isinstance(limit, int) and limit >= 1):
        raise ValueError(f"max_cg_iterations must be a whole number of at least 1, got {limit}")
