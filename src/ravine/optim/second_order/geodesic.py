"""Geodesic acceleration (Transtrum and Sethna 2012), carried past second order.

A straight step soon leaves a curved valley. Each trial point shows what the linear model missed,
and solving again with that added to the residuals bends the step. The first such correction is the
geodesic acceleration, with the step itself as the finite difference. Repeating it converges on the
point whose residuals are those that the model promised, for one forward pass each time and no new
factorisation. Anderson (1965) mixing speeds that up.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ravine.curvature.closures import Evaluation
from ravine.curvature.normal_equations import Outputs, Solved
from ravine.curvature.problem import Problem

MOST_BENDING = 0.75  # a correction's size over the step's, beyond which it is not tried
ENOUGH = 0.5  # of the promised gain
SETTLED = 0.1  # of the promised gain: a correction that changes the loss by less is the last


class Reached(NamedTuple):
    step: Tensor
    value: float
    corrections: int


def follow(
    problem: Problem, solved: Solved, rates: float | Tensor, predicted: float, limit: int
) -> Reached:
    """The best of the step, scaled by `rates`, and of up to `limit` corrections of it."""
    whole = isinstance(rates, float) and rates == 1
    step = straight = solved.step if whole else solved.step * rates
    best, last, mixer = Reached(step, math.inf, 0), math.inf, _Anderson()
    for count in range(limit + 1):
        value, outputs = _evaluate(problem, step)
        worse, settled = value >= best.value, abs(value - last) < SETTLED * -predicted
        best, last = best if worse else Reached(step, value, count), value
        if value == math.inf or (worse and count > 1) or settled or count == limit:
            break
        if value - problem.value <= ENOUGH * predicted:
            break
        image = solved.corrected(step, outputs)
        if image is None:
            break
        if not whole:
            image = (image + straight - solved.step) * (rates > 0)
        if count == 0 and not (image - step).norm() <= MOST_BENDING * step.norm():
            break
        step = mixer.next(step, image)
    return best._replace(step=best.step.to(problem.params.dtype))


def _evaluate(problem: Problem, step: Tensor) -> tuple[float, Outputs]:
    outputs: Outputs = []

    def keep(batch: Evaluation) -> None:  # copies, since an output may be a view of a parameter
        outputs.append(tuple(output.detach().clone() for output in batch.outputs))

    return problem.value_at(step.to(problem.params.dtype), keep), outputs


class _Anderson:
    """Seeks a fixed point as the mix of images that makes the mix of their errors least.

    The errors' differences are kept orthogonal, so that each is fitted apart from the others.
    """

    def __init__(self) -> None:
        self._last: Tensor | None = None
        self._basis: list[tuple[Tensor, Tensor]] = []  # (error, image) rows, and error / ‖error‖²

    def next(self, point: Tensor, image: Tensor) -> Tensor:
        pair = torch.stack([image - point, image])
        last, self._last = self._last, pair
        if last is None:
            return image
        change = pair - last
        error = change[0]
        for known, dual in self._basis:
            change.sub_(known, alpha=float(dual.dot(error)))
        if 0 < (size := float(error.dot(error))) < math.inf:
            self._basis.append((change, error / size))
            # What is left of the error is already orthogonal to the earlier differences.
            self._last = last.sub(change, alpha=float(error.dot(last[0])) / size)
        return self._last[1]
