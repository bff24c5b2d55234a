"""Keeping a preconditioner up to date for a small share of each step's work."""

import math

import torch
from torch import Tensor

from ravine import ranks
from ravine.curvature.kronecker import Kronecker
from ravine.curvature.operators import Batch, Curvature, GaussNewtonBatch
from ravine.curvature.preconditioners import Diagonal, Factors, Preconditioner
from ravine.optim.second_order.base import State

PRECONDITIONERS: dict[str, type[Preconditioner]] = {"kronecker": Kronecker, "diagonal": Diagonal}

MEMORY = 0.7  # the old factors' weight in the running average
WORK_SHARE = 0.05
MAX_AGE = 40  # steps
MAX_DRIFT = 5.0  # of λ, as a factor either way


def is_due(state: State) -> bool:
    if "inverses" not in state:
        return True
    drift = state["damping"] / state["inverted_at"]
    return state["step"] >= state["refresh_at"] or not 1 / MAX_DRIFT < drift < MAX_DRIFT


def refresh(
    kind: type[Preconditioner], G: Curvature, shift: Tensor, structural: float, state: State
) -> None:
    """Blend this step's factors into the running ones, and invert them."""
    step, params = state["step"], G.params
    factors, rows = _measured(kind, G, structural, seed=step)
    memory = min(MEMORY, step / (step + 3))
    for key, old in state.get("factors", {}).items():
        if key in factors and factors[key].shape == old.shape:
            factors[key] = factors[key].lerp(old, memory)
    state["factors"], state["inverted_at"] = factors, state["damping"]
    state["inverses"] = kind.invert(factors, shift, params) if factors else {}

    # In curvature products. Counted, not timed, so that a run can be repeated.
    cost = 1 + kind.inversion_cost(factors) / (4 * max(rows, 1) * params.size)
    interval = cost / (WORK_SHARE * (state["depth"] + 1))
    state["refresh_at"] = step + max(1, min(round(interval), step // 4, MAX_AGE))


def _measured(
    kind: type[Preconditioner], G: Curvature, structural: float, seed: int
) -> tuple[Factors, int]:
    """The factors, and about how many rows went into them.

    The exact Hessian borrows those of the Gauss-Newton matrix. A bare loss has none.
    """
    index, count = (ranks.index(), ranks.count()) if G.problem.pool else (0, 1)
    # A generator of its own leaves the user's random numbers alone, and resumes with the state.
    generator = torch.Generator(G.params.device).manual_seed(seed * count + index)
    rows = []

    def measure(batch: Batch) -> Factors:
        if not batch.evaluation.outputs:
            return {}
        results = *batch.evaluation.outputs, *batch.hidden
        rows.append(max(math.prod(each.shape[:-1]) for each in results))
        if not isinstance(batch, GaussNewtonBatch):
            batch = GaussNewtonBatch(batch.evaluation, G.params)
        return kind.measure(batch, generator, structural)

    factors = G.average(measure)
    return factors, round(sum(ranks.each(sum(rows))[0])) if G.problem.pool else sum(rows)
