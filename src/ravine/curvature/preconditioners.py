"""Cheap approximations of (G + λI)⁻¹, for conjugate gradient to start from."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ravine.curvature.cg import LinearMap
from ravine.curvature.layers import Use, find_uses, matrix_shape
from ravine.curvature.operators import GGN, GaussNewtonBatch
from ravine.curvature.parameters import Parameters
from ravine.linalg import matmul

MAX_WIDTH = 1100
MAX_ROWS = 4096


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
    squares = gradient.square()
    return (squares + squares.mean()) / 2


def measure(batch: GaussNewtonBatch, structural: float, generator: torch.Generator) -> dict:
    params = batch.params
    uses, others = find_uses(batch.roots, batch.sample(structural, generator), params)
    out: dict[Any, Tensor] = {(i,): smoothed_squares(g) for i, g in others.items()}
    by_weight = defaultdict(list)
    for use in uses:
        by_weight[use.weight].append(use)
    for weight, each in by_weight.items():
        first = next((use for use in each if use.bias is not None), each[0])
        shape = matrix_shape(params[weight])
        n_out, n_in = shape[::-1] if first.transposed else shape
        for use in each:
            a, d = use.inputs, use.deltas.to(params.dtype)
            a = a if a.ndim == 1 else a.to(params.dtype)
            if use.transposed != first.transposed:
                a, d = d, a
            one = float(use.bias is not None and use.bias == first.bias)
            if first.bias is not None and a.ndim == 2:
                a = functional.pad(a, (0, 1), value=one)
            bias = first.bias if a.ndim == 2 else None
            na, nd = _norms(a), _norms(d)
            for side, factor in enumerate((_factor(d, na, n_out), _factor(a, nd, n_in))):
                key = (weight, bias, first.transposed, side)
                out[key] = _add(out[key], factor) if key in out else factor
    return out


def _add(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim != b.ndim:
        a, b = (x.diag() if x.ndim == 1 else x for x in (a, b))
    return a + b


def _norms(rows: Tensor) -> Tensor:
    return rows.new_ones(len(rows)) if rows.ndim == 1 else rows.square().sum(1)


def _factor(rows: Tensor, weights: Tensor, size: int) -> Tensor:
    if rows.ndim == 1:
        return weights.new_zeros(size).index_add_(0, rows, weights)
    if rows.shape[1] > MAX_WIDTH:
        return weights.to(rows.dtype) @ rows.square()
    return matmul((rows * weights[:, None]).T, rows)


class Kronecker:
    def __init__(self, params: Parameters, state: dict) -> None:
        self.params, self.state = params, state

    def update(self, curvature: GGN, structural: float, generator: torch.Generator) -> None:
        self.factors = curvature.average(lambda b: measure(b, structural, generator))

    def inverse(self, shift: Tensor) -> LinearMap:
        params, shifts = self.params, self.params.split(shift)
        diagonal = 1 / shift
        parts, blocks = params.split(diagonal), []
        for key, factor in self.factors.items():
            if len(key) == 1:
                parts[key[0]].copy_(1 / (shifts[key[0]] + factor))
            elif key[3] == 0:
                weight, bias, transposed, _ = key
                (s, u), (t, v) = _eigh(factor), _eigh(self.factors[(*key[:3], 1)])
                scales = torch.outer(s / s.sum().clamp_min(1e-37), t) + shifts[weight].flatten()[0]
                blocks.append((weight, bias, transposed, u, v, 1 / scales))
                parts[weight].zero_()
                if bias is not None:
                    parts[bias].zero_()

        def apply(vector: Tensor) -> Tensor:
            result = vector * diagonal
            source, target = params.split(vector), params.split(result)
            for weight, bias, transposed, u, v, scales in blocks:
                shape = matrix_shape(params[weight])
                m, out = source[weight].view(shape), target[weight].view(shape)
                m, out = (m.T, out.T) if transposed else (m, out)
                if bias is not None:
                    m = torch.cat([m, source[bias][:, None]], 1)
                m = m if u is None else matmul(u.T, m)
                m = (m if v is None else matmul(m, v)) * scales
                m = m if u is None else matmul(u, m)
                m = m if v is None else matmul(m, v.T)
                out += m[:, : out.shape[1]]
                if bias is not None:
                    target[bias] += m[:, -1]
            return result

        return apply


def _eigh(factor: Tensor) -> tuple[Tensor, Any]:
    if factor.ndim == 1:
        return factor, None
    values, vectors = torch.linalg.eigh(factor.double())
    return values.clamp_min(0).to(factor.dtype), vectors.to(factor.dtype)
