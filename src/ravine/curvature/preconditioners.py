"""What a preconditioner is, and Martens's diagonal one."""

from typing import Any, Protocol

import torch
from torch import Tensor

from ravine.curvature.layers import find_uses, matrix_shape
from ravine.curvature.operators import GaussNewtonBatch
from ravine.curvature.parameters import Parameters
from ravine.linalg import matmul

Factors = dict[Any, Tensor]


class Preconditioner(Protocol):
    """A cheap stand-in for (G + shift)⁻¹, in three stages so that each can be done seldom.

    Factors are plain tensors: they can be averaged over batches and steps, and saved.
    """

    def __init__(self, inverses: Factors, params: Parameters) -> None: ...

    def __call__(self, vector: Tensor) -> Tensor: ...

    @staticmethod
    def measure(
        batch: GaussNewtonBatch, generator: torch.Generator, structural: float
    ) -> Factors: ...

    @staticmethod
    def invert(factors: Factors, shift: Tensor, params: Parameters) -> Factors: ...

    @staticmethod
    def inversion_cost(factors: Factors) -> float: ...


class Diagonal:
    """(Σ per-example g² + λ)^−0.75 (Martens 2010).

    The gradients are for targets drawn from the model, which gives the sum the units of λ.
    """

    def __init__(self, inverses: Factors, params: Parameters) -> None:
        self.inverse = inverses[()]

    def __call__(self, vector: Tensor) -> Tensor:
        return vector * self.inverse

    @staticmethod
    def measure(batch: GaussNewtonBatch, generator: torch.Generator, structural: float) -> Factors:
        return {(): sampled_diagonal(batch, generator, structural)}

    @staticmethod
    def invert(factors: Factors, shift: Tensor, params: Parameters) -> Factors:
        diagonal = factors[()] + shift
        return {(): diagonal.pow(-0.75) / diagonal.mean() ** 0.25}

    @staticmethod
    def inversion_cost(factors: Factors) -> float:
        return 0.0


def sampled_diagonal(
    batch: GaussNewtonBatch, generator: torch.Generator, structural: float = 0.0
) -> Tensor:
    """Σ per-example g², with targets drawn from the model: an estimate of G's diagonal, flat."""
    params = batch.params
    uses, others = find_uses(batch.roots, batch.sample(structural, generator), params)
    diagonal = params.zeros()
    parts = params.split(diagonal)
    for index, gradient in others.items():
        parts[index] += smoothed_squares(gradient)
    for use in uses:
        squares = use.deltas.to(params.dtype).square()
        matrix = parts[use.weight].view(matrix_shape(params[use.weight]))
        by_input = matrix if use.transposed else matrix.T
        if use.inputs.ndim == 1:
            by_input.index_add_(0, use.inputs, squares)
        else:
            by_input += matmul(use.inputs.to(params.dtype).square().T, squares)
        if use.bias is not None:
            parts[use.bias] += squares.sum(0)
    return diagonal


def smoothed_squares(gradient: Tensor) -> Tensor:
    """A diagonal from one sampled gradient, whose squares alone would often be near zero."""
    squares = gradient.square()
    return (squares + squares.mean()) / 2
