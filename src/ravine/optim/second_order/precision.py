"""What Levenberg-Marquardt does when rounding gets in its way.

A Gram matrix loses any λ below ε·‖G‖. Once a step has failed down there, the equations of a
float32 model are formed in float64, and those in float64 are solved by QR.
"""

import warnings

import torch
from torch import Tensor

from ravine.curvature.normal_equations import Equations
from ravine.curvature.problem import Problem
from ravine.linalg.cholesky import cholesky
from ravine.optim.second_order.base import State

_PATIENCE = 5  # steps in a row at the limit before it is reported


def note_failure(damping: float, like: Tensor, state: State) -> None:
    if _is_lost(damping, like.dtype, state):
        state[_flag(like.dtype)] = True


def working_dtype(problem: Problem, state: State) -> torch.dtype:
    dtype = problem.params.dtype
    if not state.get(_flag(dtype)) or problem.params.device.type == "mps":  # which has no float64
        return dtype
    return torch.float64 if _is_lost(state["damping"], dtype, state) else dtype


def needs_qr(damping: float, like: Tensor, state: State) -> bool:
    failed = like.dtype == torch.float64 and state.get(_flag(like.dtype), False)
    return failed and _is_lost(damping, like.dtype, state)


def warn_at_limit(problem: Problem, equations: Equations, after: float, state: State) -> None:
    """Say, once, that a float32 fit has stalled near the loss that rounding its weights causes.

    A well-conditioned fit gets there with all the digits that anyone expects, and is left in peace.
    """
    if problem.params.dtype != torch.float32 or state.get("stalls", 0) >= _PATIENCE:
        return
    stalled = 0.98 * problem.value < after and after < 100 * _rounding(problem, state)
    state["stalls"] = state.get("stalls", 0) + 1 if stalled and after > 0 else 0
    if state["stalls"] == _PATIENCE and cholesky(equations.gram.float()) is None:
        warnings.warn(
            f"float32 limits this fit, at a loss of {after:.1e}: to go further, call .double() "
            "on the model and the data",
            RuntimeWarning,
            stacklevel=4,
        )


def _rounding(problem: Problem, state: State) -> float:
    return (
        state["scale"] * torch.finfo(torch.float32).eps ** 2 * float(problem.origin.square().mean())
    )


def _is_lost(damping: float, dtype: torch.dtype, state: State) -> bool:
    return damping < torch.finfo(dtype).eps / 2 * state["scale"]


def _flag(dtype: torch.dtype) -> str:
    return f"failed in {dtype}"
