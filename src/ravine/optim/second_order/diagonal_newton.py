"""The stochastic diagonal Levenberg-Marquardt method (LeCun, Bottou, Orr and Müller 1998)."""

import math

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine.curvature import GGN, Objective
from ravine.curvature.closures import Closure
from ravine.curvature.preconditioners import sampled_diagonal
from ravine.curvature.problem import Problem
from ravine.optim.lean import lean_step
from ravine.optim.second_order import damping as rule
from ravine.optim.second_order.base import SecondOrder, State
from ravine.optim.second_order.line_search import Trial, line_search


class DiagonalNewton(SecondOrder):
    """Gives each weight the rate η / (h + μ), with h a running Gauss-Newton diagonal.

    A diagonal ignores how weights act together, so the full step often overshoots. η is therefore
    `lr` times a share that shrinks when steps gain less than their slope promised.

    Args:
        lr: the largest η.
        damping: μ, as a share of the mean of h.
        memory: the old estimate's weight in h, each time it is measured.
        interval: steps between measurements; the first steps measure more often.
        weight_decay: adds ½·weight_decay·θ² to the loss.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        damping: float = 0.01,
        memory: float = 0.9,
        interval: int = 10,
        weight_decay: float = 0.0,
    ) -> None:
        if not 0 < damping < math.inf:
            raise ValueError(f"damping must be positive and finite, got {damping}")
        if not 0 <= memory < 1:
            raise ValueError(f"memory must be at least 0 and below 1, got {memory}")
        if not interval >= 1:
            raise ValueError(f"interval must be at least 1, got {interval}")
        options = {"damping": damping, "memory": memory, "interval": interval}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **options})

    @lean_step
    def step(self, closure: Closure | Objective) -> Tensor:
        """Take one step, and return the loss before it."""
        with self._stepping(closure) as (problem, state):
            g, loss = problem.gradient, problem.loss
            if not g.any():
                return loss
            h = self._diagonal(problem, state)
            h = h if problem.decay is None else h + problem.decay
            mu = self._options["damping"] * (float(h.mean()) or float(g.abs().max()))
            share = state.get("share", 1.0)
            direction = g / (h + mu) * (-share * self._rates(problem.params))
            if not (slope := float(g.dot(direction))) < 0:
                return loss

            def line(length: float) -> Trial:
                return Trial(length, problem.value_at(length * direction))

            first = line(1.0)
            found = line_search(line, Trial(0.0, problem.value, slope), first)
            rho = rule.reduction_ratio(problem.value, first.value, slope)
            if found.length:
                state["share"] = min(share * found.length / rule.adapted(1.0, rho), 1.0)
                problem.move(found.length * direction)
            else:
                state["share"] = min(4 * share, 1.0)  # perhaps too short to change the loss
            return loss

    def _diagonal(self, problem: Problem, state: State) -> Tensor:
        options, step = self._options, state.get("step", 0)
        state["step"] = step + 1
        if step < options["interval"] or step % options["interval"] == 0:
            generator = torch.Generator(problem.params.device).manual_seed(step)
            G = GGN(problem, problem.params)
            (h,) = G.average(lambda batch: [sampled_diagonal(batch, generator)])
            memory = min(options["memory"], step / (step + 1))
            state["diagonal"] = h.lerp(state["diagonal"], memory) if step else h
        return state["diagonal"]
