"""Bring the singular values of matrices near 1, with matrix products alone."""

import functools

import torch
from torch import Tensor


def working_type(matrix: Tensor) -> torch.dtype:
    """bfloat16 is accurate enough, but is slow wherever the hardware has to emulate it."""
    if matrix.dtype == torch.float64:
        return torch.float64
    return torch.bfloat16 if _has_bfloat16(matrix.device.type) else torch.float32


def orthogonalise(x: Tensor, coefficients: tuple[float, float, float], steps: int) -> Tensor:
    """Repeat X ← aX + b(XXᵀ)X + c(XXᵀ)²X on a stack of wide matrices of norm at most 1."""
    a, b, c = coefficients
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


@functools.cache
def _has_bfloat16(device_type: str) -> bool:
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and torch.cpu._is_avx512_bf16_supported()
