"""Keeping a preconditioner up to date for a small share of each step's work."""

import math

import torch
from torch import Tensor

from ravine.curvature.kronecker import Kronecker
from ravine.curvature.operators import GGN
from ravine.curvature.preconditioners import Diagonal, Preconditioner
from ravine.optim.second_order.base import State

PRECONDITIONERS: dict[str, type[Preconditioner]] = {"kronecker": Kronecker, "diagonal": Diagonal}

MEMORY = 0.7  # the old factors' weight in the running average
WORK_SHARE = 0.2
MAX_AGE = 20  # steps


def is_due(state: State) -> bool:
    return state["step"] >= state.get("refresh_at", 0)


def refresh(
    kind: type[Preconditioner], G: GGN, shift: Tensor, structural: float, state: State
) -> None:
    """Blend this step's factors into the running ones, and invert them."""
    step, params = state["step"], G.params
    # A generator of its own leaves the user's random numbers alone, and resumes with the state.
    generator = torch.Generator(params.device).manual_seed(step)
    rows = []

    def measure(batch):
        rows.append(max(math.prod(o.shape[:-1]) for o in batch.evaluation.outputs))
        return kind.measure(batch, generator, structural)

    factors = G.average(measure)
    memory = min(MEMORY, step / (step + 3))
    for key, old in state.get("factors", {}).items():
        if key in factors and factors[key].shape == old.shape:
            factors[key] = factors[key].lerp(old, memory)
    state["factors"], state["inverses"] = factors, kind.invert(factors, shift, params)

    # In curvature products. Counted, not timed, so that a run can be repeated.
    cost = 1 + kind.inversion_cost(factors) / (4 * sum(rows) * params.size)
    interval = cost / (WORK_SHARE * (state.get("cg_iterations", 0) + 3))
    state["refresh_at"] = step + max(1, min(round(interval), step // 4, MAX_AGE))
