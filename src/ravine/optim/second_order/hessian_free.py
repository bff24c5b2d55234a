"""Hessian-free optimization (Martens 2010; Martens and Sutskever 2011)."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine.curvature import GGN, Hessian, Objective, conjugate_gradient
from ravine.curvature.closures import Closure
from ravine.curvature.kronecker import Kronecker
from ravine.optim.second_order import preconditioning
from ravine.curvature.problem import Problem
from ravine.optim.lean import lean_step
from ravine.optim.second_order import damping as rule
from ravine.optim.second_order.base import SecondOrder
from ravine.optim.second_order.line_search import Trial, line_search


@dataclass(frozen=True)
class StepReport:
    loss: float
    damping: float
    rho: float
    cg_iterations: int
    stop_reason: str
    step_length: float


class HessianFree(SecondOrder):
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
        structural_damping: float = 3.0,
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
        super().__init__(params, defaults)

    @lean_step
    def step(
        self, closure: Closure | Objective, curvature: Closure | Objective | None = None
    ) -> Tensor:
        with self._stepping(closure) as (problem, state):
            options, params = self._options, problem.params
            g, loss = problem.gradient, problem.loss
            if not g.any():
                return loss
            sample = problem if curvature is None else Problem(curvature, params)
            G = (GGN if options["curvature"] == "ggn" else Hessian)(sample, params)
            if "damping" not in state:
                unit = g / g.abs().max()
                state["scale"] = abs(float(unit.dot(G.product(unit)) / unit.dot(unit))) or 1.0
                state["damping"] = options["damping"] or 0.01 * state["scale"]
            state["step"] = state.get("step", 0) + 1
            damping = state["damping"]
            structural = damping * options["structural_damping"]
            shift = params.zeros() + damping + (0 if problem.decay is None else problem.decay)
            inverse = None
            if options["preconditioner"] and isinstance(G, GGN):
                preconditioning.refresh(Kronecker, G, shift, structural, state)
                inverse = Kronecker(state['inverses'], params)
            solution = conjugate_gradient(
                lambda v: G.product(v, structural).addcmul_(shift, v),
                -g,
                state.get("direction"),
                precondition=inverse,
                max_iterations=options["max_cg_iterations"] or (10 if inverse else 250),
            )
            state["direction"] = 0.95 * solution.x
            best, value = solution.iterates[-1], problem.value_at(solution.x)
            for each in reversed(solution.iterates[:-1]):
                other = problem.value_at(each.x)
                if other >= value and value < math.inf:
                    break
                best, value = each, other
            rho = rule.reduction_ratio(problem.value, value, best.value)
            found = line_search(
                lambda t: Trial(t, problem.value_at(t * best.x)),
                Trial(0, problem.value, float(g.dot(best.x))),
                Trial(1, value),
            )
            state["damping"] = rule.bounded(rule.adapted(damping, rho), state["scale"], g)
            self.last_step = StepReport(
                float(loss), damping, rho, solution.iterations, solution.reason, found.length
            )
            problem.move(found.length * self._rates(params) * best.x)
            return loss
