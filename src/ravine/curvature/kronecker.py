"""Kronecker factors of the Gauss-Newton matrix (Martens and Grosse 2015), as a preconditioner.

A weight's block is Σ δδᵀ ⊗ aaᵀ over its rows: examples, time steps and image positions. It is
approximated by S ⊗ A / tr S, with S = Σ ‖a‖²·δδᵀ and A = Σ ‖δ‖²·aaᵀ, which has the same partial
traces (Gao et al. 2021). Both factors are linear in the loss, so they average over batches.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ravine.curvature.layers import Use, find_uses, matrix_shape
from ravine.curvature.operators import GaussNewtonBatch
from ravine.curvature.parameters import Parameters
from ravine.curvature.preconditioners import Factors, smoothed_squares
from ravine.linalg import matmul

MAX_WIDTH = 1600  # a wider factor keeps only its diagonal
MAX_ROWS = 4096  # a full factor is estimated from at most this many rows

# Keys are (parameter,) for a diagonal, and (weight, bias, transposed, side) for a factor.
_OUTPUTS, _INPUTS = 0, 1


class Kronecker:
    """Multiplies each weight's part V of a vector into S⁻¹VA⁻¹, and the rest by a diagonal."""

    def __init__(self, inverses: Factors, params: Parameters) -> None:
        self.params, self.diagonal = params, inverses[()]
        self.blocks = list(_blocks(inverses))

    def __call__(self, vector: Tensor) -> Tensor:
        result = vector * self.diagonal
        sources, targets = self.params.split(vector), self.params.split(result)
        for (weight, bias, transposed), s, a in self.blocks:
            v, target = (_matrix(each[weight], transposed) for each in (sources, targets))
            v = v if bias is None else torch.cat([v, sources[bias][:, None]], 1)
            v = v * a if a.ndim == 1 else matmul(v, a)
            v = v.mul_(s[:, None]) if s.ndim == 1 else matmul(s, v)
            target += v[:, : target.shape[1]]
            if bias is not None:
                targets[bias] += v[:, -1]
        return result

    @staticmethod
    def measure(batch: GaussNewtonBatch, generator: torch.Generator, structural: float) -> Factors:
        """One batch's factors, from a backward pass with targets drawn from the model."""
        params, sample = batch.params, batch.sample(structural, generator)
        uses, others = find_uses(batch.roots, sample, params)
        penalties = {id(root): u for root, u in zip(batch.roots, sample, strict=True)}
        others = {i: penalties[id(p)] for i, p in enumerate(params) if id(p) in penalties} | others
        factors: Factors = {(i,): smoothed_squares(g.to(params.dtype)) for i, g in others.items()}
        # A tied weight takes the layout of a use with a bias, if it has one.
        layouts = {use.weight: use for use in sorted(uses, key=lambda use: use.bias is not None)}
        for use in uses:
            layout = layouts[use.weight]
            for side, factor in enumerate(_factors(use, layout, params, generator)):
                key = (use.weight, layout.bias, layout.transposed, side)
                factors[key] = _sum(factors[key], factor) if key in factors else factor
        return factors

    @staticmethod
    def invert(factors: Factors, shift: Tensor, params: Parameters) -> Factors:
        """Add the diagonal `shift`, sharing its square root between the factors of each block."""
        diagonal = shift.clone()
        parts = params.split(diagonal)
        for key, factor in factors.items():
            if len(key) == 1:
                parts[key[0]] += factor
        blocks = [(*block, parts[block[0][0]].mean()) for block in _blocks(factors)]
        inverses: Factors = {(): diagonal.reciprocal_()}
        for (weight, bias, transposed), s, a, damping in blocks:
            trace = _trace(s)
            if not 0 < trace < torch.inf:
                continue
            mean = trace / (len(s) * len(a))  # of the block's eigenvalues
            relative = (damping / mean).sqrt()
            inverses[weight, bias, transposed, _OUTPUTS] = _inverse(s, relative) / mean
            inverses[weight, bias, transposed, _INPUTS] = _inverse(a, relative)
            for covered in {weight, bias} - {None}:
                parts[covered].zero_()
        return inverses

    @staticmethod
    def inversion_cost(factors: Factors) -> float:
        """In multiply-adds of a matrix product, which run several times faster."""
        return sum(4 * len(f) ** 3 for key, f in factors.items() if len(key) > 1 and f.ndim == 2)


def _blocks(factors: Factors) -> Iterator[tuple[Any, Tensor, Tensor]]:
    for key, factor in factors.items():
        if len(key) > 1 and key[-1] == _OUTPUTS:
            yield key[:-1], factor, factors[(*key[:-1], _INPUTS)]


def _matrix(weight: Tensor, transposed: bool) -> Tensor:
    """A view of the weight as (out, in)."""
    matrix = weight if weight.ndim == 2 else weight.view(matrix_shape(weight))
    return matrix.T if transposed else matrix


def _factors(
    use: Use, layout: Use, params: Parameters, generator: torch.Generator
) -> Sequence[Tensor]:
    """S and A for one use. The bias is the weight of one more input, which is always 1."""
    sides = [use.deltas, use.inputs][:: 1 if use.transposed == layout.transposed else -1]
    deltas, inputs = (side if side.ndim == 1 else side.to(params.dtype) for side in sides)
    outs, ins = matrix_shape(params[use.weight])[:: -1 if layout.transposed else 1]
    one = None if layout.bias is None else float(use.bias == layout.bias)
    s = _second_moment(deltas, outs, _square_norms(inputs) + (one or 0), None, generator)
    return s, _second_moment(inputs, ins, _square_norms(deltas), one, generator)


def _square_norms(rows: Tensor) -> Tensor:
    if rows.ndim == 1:  # token ids stand for one-hot rows
        return torch.ones(len(rows), device=rows.device)
    return torch.linalg.vector_norm(rows, dim=1).square_()


def _second_moment(
    rows: Tensor, width: int, weights: Tensor, last: float | None, generator: torch.Generator
) -> Tensor:
    """Σ weight·rowᵀrow, or its diagonal, with any `last` value appended to every row."""
    if rows.ndim == 1 or width > MAX_WIDTH:
        if rows.ndim == 1:
            diagonal = weights.new_zeros(width).index_add_(0, rows, weights)
        else:
            diagonal = weights.to(rows.dtype) @ rows.square()
        return diagonal if last is None else torch.cat([diagonal, last * weights.sum()[None]])
    if len(rows) > MAX_ROWS:
        chosen = torch.randint(len(rows), (MAX_ROWS,), generator=generator, device=rows.device)
        rows, weights = rows[chosen], weights[chosen] * (len(rows) / MAX_ROWS)
    rows = rows if last is None else functional.pad(rows, (0, 1), value=last)
    return matmul((rows * weights[:, None]).T, rows)


def _sum(first: Tensor, second: Tensor) -> Tensor:
    if first.ndim != second.ndim:
        first, second = (f.diag() if f.ndim == 1 else f for f in (first, second))
    return first + second


def _trace(factor: Tensor) -> Tensor:
    return factor.sum() if factor.ndim == 1 else factor.trace()


def _inverse(factor: Tensor, shift: Tensor) -> Tensor:
    """(F + shift·I)⁻¹, with F scaled to a mean eigenvalue of 1."""
    size = len(factor)
    factor = factor / _trace(factor) * size
    if factor.ndim == 1:
        return (factor + shift).reciprocal_()
    factor.diagonal().add_(shift.clamp_min(10 * size * torch.finfo(factor.dtype).eps))
    lower, failed = torch.linalg.cholesky_ex(factor)
    return factor.diagonal().reciprocal() if failed else torch.cholesky_inverse(lower).T
