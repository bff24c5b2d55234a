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
    """Repeat X ← ZX, with Z = aI + bXXᵀ + c(XXᵀ)², on a stack of matrices of norm at most 1."""
    tall = x.shape[1] > x.shape[2]  # then XᵀX is the smaller square, and Z goes on the right
    oblong = max(x.shape[1:]) > 2 * min(x.shape[1:])
    while steps > 0:
        gram = torch.bmm(x.mT, x) if tall else torch.bmm(x, x.mT)
        z, steps = _polynomial(gram, *coefficients), steps - 1
        if oblong and steps > 0:
            # The next Gram matrix is Z·XXᵀ·Z, so a second round needs only small products.
            # A third would amplify bfloat16's rounding too far.
            z, steps = _polynomial(z.bmm(gram).bmm(z), *coefficients).bmm(z), steps - 1
        x = torch.bmm(x, z) if tall else torch.bmm(z, x)
    return x


def _polynomial(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    z = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    z.diagonal(dim1=1, dim2=2).add_(a)
    return z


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
