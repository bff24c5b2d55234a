"""Levenberg and Marquardt's rule for λ, with Martens's (2010) constants."""

import math

import torch
from torch import Tensor

GROWTH = 3 / 2


def reduction_ratio(before: float, after: float, predicted: float) -> float:
    """ρ: the true change of the objective over the change that the quadratic model predicted."""
    return (after - before) / predicted if predicted < 0 else -math.inf


def adapted(damping: float, rho: float, growth: float = GROWTH) -> float:
    """More damping where the model was wrong, less where it was right."""
    if rho > 3 / 4:
        return damping / growth
    return damping if rho >= 1 / 4 else damping * growth


def bounded(damping: float, scale: float, like: Tensor) -> float:
    """λ within the range where it still has an effect beside curvature of size `scale`."""
    limits = torch.finfo(like.dtype)
    lowest = max(scale * limits.eps**2, limits.tiny**0.9)
    return max(min(damping, scale / limits.eps, limits.max**0.9), lowest)
