"""The damped Gauss-Newton equations (G + λM)d = −g, solved directly.

Besides the step, each form gives its correction for the bending of the outputs: the step that
would have been found had the residuals included what the linear model missed at a trial point.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ravine.curvature.closures import Evaluation
from ravine.curvature.jacobian import named_failures
from ravine.curvature.matrix import JacobianMatrix
from ravine.curvature.operators import GaussNewtonBatch
from ravine.curvature.outer import fits_memory, require_memory
from ravine.curvature.problem import Problem
from ravine.curvature.whitening import Squares
from ravine.linalg.cholesky import cholesky

Outputs = list[tuple[Tensor, ...]]  # of each batch
Inverse = Callable[[Tensor], Tensor]


@dataclass
class Solved:
    """The equations, factorised for one λ."""

    step: Tensor
    corrected: Callable[[Tensor, Outputs], Tensor | None]  # from a trial step and its outputs


class Equations(Protocol):
    gradient: Tensor
    gram: Tensor  # its upper triangle
    metric: float | Tensor  # the diagonal of M, which may be set in parameter space

    def solve(self, damping: float, by_qr: bool = False) -> Solved | None:
        """None where rounding has made the damped matrix indefinite.

        A Gram matrix loses any λ below ε·‖G‖. QR, where there is a J to take it of, reaches ε²·‖G‖.
        """


def normal_equations(problem: Problem, dtype: torch.dtype) -> Equations:
    """The equations in the smaller of parameter space and residual space."""
    params, like = problem.params, problem.origin.new_empty(0, dtype=dtype)
    squares = Squares.find(problem.evaluate(), params) if problem.whole else None
    if squares is None or not squares.blocks:
        require_memory(4 * params.size**2, like)
        return Accumulated(problem, dtype)
    require_memory(2 * min(squares.size, params.size) ** 2, like)
    space = ResidualSpace if squares.size < params.size else ParameterSpace
    return space(problem, squares, dtype)


class _SingleBatch:
    """J, and the gradient split as Jᵀ·residuals + rest. Either part may be missing."""

    metric: float | Tensor = 1.0

    def __init__(self, problem: Problem, squares: Squares, dtype: torch.dtype) -> None:
        self.squares, self.J = squares, JacobianMatrix(squares.blocks, problem.params, dtype)
        ridges = [each.to(dtype) for each in (problem.decay, squares.ridge) if each is not None]
        self.ridge = sum(ridges[1:], ridges[0]) if ridges else None
        self.residuals, self.rest = squares.residuals(), None
        if self.residuals is None:
            self.gradient = self.rest = problem.gradient.to(dtype)
            return
        self.residuals = self.J.arranged(self.residuals)
        self.gradient = self.J.pull(self.residuals)
        if self.ridge is not None:
            self.rest = self.ridge * problem.origin
            self.gradient += self.rest

    def _inverse(self, gram: Tensor, shift: float | Tensor, by_qr: bool) -> Inverse | None:
        n, (height, width) = len(gram), self.J.shape
        if not by_qr or not fits_memory(4 * (height + width) * n, gram):
            return cholesky(gram, shift)
        tall = self.J.dense() if n == width else self.J.dense().T
        stacked = torch.cat([tall, (gram.new_zeros(n) + shift).sqrt().diag()])
        R = torch.linalg.qr(stacked, mode="r").R
        solve = torch.linalg.solve_triangular
        return lambda b: solve(R, solve(R.T, b[:, None], upper=False), upper=True)[:, 0]

    def _change(self, outputs: Outputs) -> Tensor | None:
        changes = self.squares.changes(outputs[0])
        return None if changes is None else self.J.arranged(torch.cat(changes))


class ResidualSpace(_SingleBatch):
    """d = −Jᵀ(JJᵀ + λI)⁻¹r, and its general form by Woodbury's identity."""

    def __init__(self, problem: Problem, squares: Squares, dtype: torch.dtype) -> None:
        super().__init__(problem, squares, dtype)
        self.gram = self.J.residual_gram()

    def solve(self, damping: float, by_qr: bool = False) -> Solved | None:
        J, shift, units = self.J, damping, None
        if self.ridge is not None:  # rescale each tensor so that one shift serves for all
            parts = J.params.split(self.ridge)
            shifts = [damping + (float(part.max()) if part.numel() else 0) for part in parts]
            shift = min(shifts)
            weights = [shift / each for each in shifts]
            if min(weights) < 1:
                units = torch.cat(
                    [torch.full_like(p, w).view(-1) for p, w in zip(parts, weights, strict=True)]
                )
        if units is None:
            inverse = self._inverse(self.gram, shift, by_qr)
        else:
            inverse = cholesky(J.residual_gram(weights), shift)
        if inverse is None:
            return None
        downhill = -1.0 if units is None else -units

        def descent(residuals: Tensor) -> Tensor:
            return J.pull(inverse(residuals)).mul_(downhill)

        if self.rest is None:
            assert self.residuals is not None
            step = descent(self.residuals)
        else:
            alone = self.rest * downhill / shift  # the step, were it not for J
            moved = J.push(alone)
            step = alone + descent(moved if self.residuals is None else moved + self.residuals)

        def corrected(trial: Tensor, outputs: Outputs) -> Tensor | None:
            change = self._change(outputs)
            return None if change is None else step + descent(change - J.push(trial))

        return Solved(step, corrected)


class ParameterSpace(_SingleBatch):
    """d = −(JᵀJ + λM)⁻¹g."""

    def __init__(self, problem: Problem, squares: Squares, dtype: torch.dtype) -> None:
        super().__init__(problem, squares, dtype)
        self.gram = self.J.parameter_gram()

    def solve(self, damping: float, by_qr: bool = False) -> Solved | None:
        shift = damping * self.metric + (0 if self.ridge is None else self.ridge)
        return _solved(self._inverse(self.gram, shift, by_qr), shift, self.gradient, self._pulled)

    def _pulled(self, outputs: Outputs) -> Tensor | None:
        change = self._change(outputs)
        return None if change is None else self.J.pull(change)


class Accumulated:
    """Parameter space again, with G summed over the batches, and for any loss."""

    metric: float | Tensor = 1.0

    def __init__(self, problem: Problem, dtype: torch.dtype) -> None:
        self.problem, self.dtype, self.gradient = problem, dtype, problem.gradient.to(dtype)
        (self.gram,) = problem.average(self._gram)

    def solve(self, damping: float, by_qr: bool = False) -> Solved | None:
        decay = self.problem.decay
        shift = damping * self.metric + (0 if decay is None else decay)
        return _solved(cholesky(self.gram, shift), shift, self.gradient, self._pulled)

    def _gram(self, evaluation: Evaluation) -> list[Tensor]:
        params = self.problem.params
        squares = Squares.find(evaluation, params)
        if squares is None or not squares.blocks:
            batch, units = GaussNewtonBatch(evaluation, params), (params.zeros() + 1).diag()
            with named_failures():
                return [torch.stack([batch.product(unit, 0.0) for unit in units]).to(self.dtype)]
        with torch.no_grad():
            gram = JacobianMatrix(squares.blocks, params, self.dtype).parameter_gram()
            if squares.ridge is not None:
                gram.diagonal().add_(squares.ridge)
        return [gram]

    def _pulled(self, outputs: Outputs) -> Tensor | None:
        params, at_trial = self.problem.params, iter(outputs)

        def pull(evaluation: Evaluation) -> list[Tensor]:
            squares = Squares.find(evaluation, params)
            changes = None if squares is None else squares.changes(next(at_trial, ()))
            if squares is None or squares.ridge is not None or not changes:
                return [params.zeros() + torch.nan]  # which survives the sum over batches
            roots = [block.root for block in squares.blocks]
            along = [b.colour(change) for b, change in zip(squares.blocks, changes, strict=True)]
            return [params.join(params.grad(roots, along))]

        (pulled,) = self.problem.average(pull)
        return pulled.to(self.dtype) if pulled.isfinite().all() else None


def _solved(
    inverse: Inverse | None,
    shift: float | Tensor,
    gradient: Tensor,
    pull: Callable[[Outputs], Tensor | None],
) -> Solved | None:
    """In parameter space. `pull` gives Jᵀ times the true change of the outputs."""
    if inverse is None:
        return None

    def corrected(trial: Tensor, outputs: Outputs) -> Tensor | None:
        pulled = pull(outputs)
        return None if pulled is None else trial - inverse(gradient + pulled + shift * trial)

    return Solved(-inverse(gradient), corrected)
