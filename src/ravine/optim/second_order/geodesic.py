"""Geodesic acceleration (Transtrum and Sethna 2012), carried past second order.

A straight step soon leaves a curved valley. Each trial point shows what the linear model missed,
and solving again with that added to the residuals bends the step. The first such correction is the
geodesic acceleration, with the step itself as the finite difference. Repeating it converges on the
point whose residuals are those that the model promised, for one forward pass each time and no new
factorisation. Anderson (1965) mixing speeds that up.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ravine.curvature.normal_equations import Outputs, Solved
from ravine.curvature.problem import Problem

MOST_BENDING = 0.75  # the first correction's size, over the step's
ENOUGH = 0.8  # of the promised gain
PATIENCE = 2  # corrections before one that fails to help is the last


class Reached(NamedTuple):
    step: Tensor
    value: float
    corrections: int


def follow(
    problem: Problem, solved: Solved, rates: float | Tensor, predicted: float, limit: int
) -> Reached:
    """The best of the step, scaled by `rates`, and of up to `limit` corrections of it."""
    step = straight = solved.step * rates
    shortfall = None if isinstance(rates, float) and rates == 1 else straight - solved.step
    images: list[Tensor] = []
    errors: list[Tensor] = []
    best = Reached(step, math.inf, 0)
    for count in range(limit + 1):
        value, outputs = _evaluate(problem, step, keep=count < limit)
        if value < best.value:
            best = Reached(step, value, count)
        elif count > PATIENCE or value == math.inf:
            break
        if count == limit or best.value - problem.value <= ENOUGH * predicted:
            break
        image = solved.corrected(step, outputs)
        if image is None:
            break
        if shortfall is not None:
            image = (image + shortfall) * (rates > 0)
        images.append(image)
        errors.append(image - step)
        if not errors[-1].norm() <= (MOST_BENDING if count == 0 else 2) * straight.norm():
            break
        step = _mixed(images, errors)
    return best._replace(step=best.step.to(problem.params.dtype))


def _evaluate(problem: Problem, step: Tensor, keep: bool) -> tuple[float, Outputs]:
    outputs: Outputs = []
    value = problem.value_at(
        step.to(problem.params.dtype),
        # Copies, since an output may be a view of a parameter.
        (lambda batch: outputs.append(tuple(o.detach().clone() for o in batch.outputs)))
        if keep
        else None,
    )
    return value, outputs


def _mixed(images: list[Tensor], errors: list[Tensor]) -> Tensor:
    """The mean of the images whose weights give the smallest mean of the errors."""
    if len(images) == 1:
        return images[0]
    stacked = torch.stack(errors)
    overlaps = (stacked @ stacked.T).cpu().numpy().astype(np.float64)
    ridge = len(images) * torch.finfo(stacked.dtype).eps
    overlaps += np.diag(ridge * overlaps.diagonal() + np.finfo(float).tiny)
    try:
        weights = np.linalg.solve(overlaps, np.full(len(images), overlaps[0, 0]))
    except np.linalg.LinAlgError:
        return images[-1]
    with np.errstate(all="ignore"):
        return stacked.new_tensor(weights / weights.sum()) @ torch.stack(images)
