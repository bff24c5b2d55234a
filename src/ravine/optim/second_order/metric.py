"""How Levenberg-Marquardt shares its damping among the parameters."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ravine.curvature.parameters import Parameters
from ravine.optim.second_order.base import State

MEMORY = 0.5  # the most that a constant's damping falls in a step (Transtrum and Sethna 2012)
EVEN = 10  # curvatures within this factor of the mean get the same damping


def damping_metric(diagonal: Tensor, params: Parameters, state: State) -> float | Tensor:
    """The diagonal of M in G + λM, from that of G."""
    diagonal = diagonal.abs()
    if not (mean := float(diagonal.mean())) > 0:
        return 1.0
    if any(p.ndim > 1 for p in params):
        return _for_weights(diagonal / mean)
    return _for_constants(diagonal, state)


def _for_weights(relative: Tensor) -> Tensor:
    """Halfway between Levenberg's I and Marquardt's diag(G), which lets idle weights run away."""
    logs = (relative + 1e-3).log_()
    return logs.sub_(logs.mean()).mul_(0.5).exp_()


def _for_constants(diagonal: Tensor, state: State) -> Tensor:
    """Marquardt's diag(G), since a curve's constants each have their own unit.

    Small differences are evened out: with large residuals they mislead.
    """
    if "diagonal" in state:
        diagonal = torch.maximum(diagonal, MEMORY * state["diagonal"])
    state["diagonal"] = diagonal = torch.where(diagonal > 0, diagonal, diagonal.max())
    logs = diagonal.log()
    logs = functional.softshrink(logs - logs.mean(), math.log(EVEN))
    return (len(logs) * logs.softmax(0)).clamp_min(torch.finfo(logs.dtype).tiny ** 0.5)
