"""Bring the singular values of matrices near 1, with matrix products alone."""

import functools
from typing import Any

import torch
from torch import Tensor

from ravine import simd

from . import blocked, memory


def orthogonalise(stack: Tensor, coefficients: tuple[float, float, float], steps: int) -> Tensor:
    """Repeat X ← ZX, with Z = aI + bXXᵀ + c(XXᵀ)², on matrices of norm at most 1.

    The stack may be overwritten.
    """
    if _suits_blocks(stack):
        return _program(stack.shape, tuple(coefficients), steps).run(stack)
    with torch.autocast(stack.device.type, enabled=False):
        return _iterate(Dense(stack), stack.shape, coefficients, steps).x


def _iterate(x: Any, shape: torch.Size, coefficients: tuple[float, ...], steps: int) -> Any:
    a, b, c = coefficients
    oblong = max(shape[1:]) > 1.5 * min(shape[1:])
    while steps > 0:
        gram = x.gram()
        z, steps = x.product(gram, gram, (c, b, a)), steps - 1
        if oblong and steps > 0:
            # The next Gram matrix is Z·XXᵀ·Z, so a second round needs only small products.
            # A third would amplify bfloat16's rounding too far.
            gram = x.product(x.product(z, gram), z)
            z, steps = x.product(x.product(gram, gram, (c, b, a)), z), steps - 1
        x.multiply(z)
    return x


@functools.lru_cache(maxsize=256)
def _program(shape: torch.Size, coefficients: tuple[float, ...], steps: int) -> blocked.Program:
    return _iterate(blocked.Program(shape), shape, coefficients, steps)


class Dense:
    """A stack X, multiplied by torch. A tall one stands for its transpose, whose XXᵀ is smaller."""

    def __init__(self, x: Tensor) -> None:
        self.x, self.tall = x.to(working_type(x)), x.shape[1] > x.shape[2]

    def gram(self) -> Tensor:
        return self.x.mT.bmm(self.x) if self.tall else self.x.bmm(self.x.mT)

    def product(self, p: Tensor, q: Tensor, weights: tuple[float, ...] = (1, 0, 0)) -> Tensor:
        """α·PQ + β·P + γ·I, for symmetric P and Q that commute."""
        alpha, beta, gamma = weights
        result = torch.baddbmm(p, p, q, beta=beta, alpha=alpha)
        if gamma:
            result.diagonal(dim1=1, dim2=2).add_(gamma)
        return result

    def multiply(self, z: Tensor) -> None:
        self.x = self.x.bmm(z) if self.tall else z.bmm(self.x)


def working_type(matrix: Tensor) -> torch.dtype:
    """bfloat16 is accurate enough, but is slow wherever the hardware has to emulate it."""
    if matrix.dtype == torch.float64:
        return torch.float64
    return torch.bfloat16 if _has_bfloat16(matrix.device.type) else torch.float32


def _suits_blocks(stack: Tensor) -> bool:
    plain = simd.FAST_BFLOAT16 and memory.is_plain(stack)
    return plain and stack.dtype == torch.float32 and stack.is_contiguous()


@functools.cache
def _has_bfloat16(device_type: str) -> bool:
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return (
        device_type == "cpu"
        and torch.cpu._is_avx512_bf16_supported()
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
