"""The Cholesky factor of a shifted matrix, on ravine's tiles.

U, with UᵀU = A + diag(shift), is stored as the tiles read it: in panels of columns, each reaching
down to the diagonal. So nothing is ever packed, and the factor takes half a matrix.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from ravine import jit, simd
from ravine.linalg import tiles
from ravine.linalg.gram import suits_tiles
from ravine.linalg.memory import ZEROS, empty
from ravine.linalg.tiles import PANEL_BYTES, TILE_ROWS, floats, multiply, size_of

_LEADING = 32  # rows of U whose products are summed apart, since they often dwarf the rest

kernel = partial(jit.kernel, uses=[tiles, simd])


def cholesky(upper: Tensor, shift: float | Tensor = 0.0) -> Callable[[Tensor], Tensor] | None:
    """The function b ↦ (A + diag(shift))⁻¹b, or None where that matrix is not positive definite.

    Only the upper triangle of A is read, and A is left as it is.
    """
    n, diagonal = len(upper), upper.diagonal() + shift
    if not suits_tiles(upper, n):
        factor, failed = torch.linalg.cholesky_ex(upper.diagonal_scatter(diagonal), upper=True)
        if failed or not factor.diagonal().isfinite().all():
            return None
        return lambda b: torch.cholesky_solve(b[:, None], factor, upper=True)[:, 0]

    upper, zero, band = upper.contiguous(), ZEROS[upper.dtype], PANEL_BYTES // upper.element_size()
    panels = -(-n // band)
    factor = empty((panels * (panels + 1) // 2 * band, band), upper)
    addresses = factor.data_ptr(), upper.data_ptr(), diagonal.data_ptr()
    if not _factorise(torch.get_num_threads(), zero, addresses, n):
        return None

    def solve(b: Tensor) -> Tensor:
        x = factor.new_empty(n).copy_(b)
        _substitute(zero, factor.data_ptr(), x.data_ptr(), n)
        return x

    return solve


def _bands(zero: Any, addresses: tuple[int, int, int], n: int) -> bool:
    """U, a band of rows at a time: first the block on the diagonal, then those to its right."""
    band = PANEL_BYTES // size_of(zero)
    for top in range(0, n, band):
        if not _block(zero, addresses, n, top, top):
            return False
        for index in numba.prange((n - top - 1) // band):
            _block(zero, addresses, n, top, top + band + np.int64(index) * band)
    return True


_factorise = jit.Threaded(_bands, uses=[tiles, simd])


@kernel
def _panel(zero: Any, factor: int, column: int) -> int:
    """The address of the panel that starts at a column."""
    return factor + column * (column * size_of(zero) // PANEL_BYTES + 1) // 2 * PANEL_BYTES


@kernel
def _block(zero: Any, addresses: tuple[int, int, int], n: int, top: int, left: int) -> bool:
    """Uᵢⱼ = (Aᵢⱼ − Σ Uₖᵢ·Uₖⱼ) / Uᵢᵢ, over k < i. An unfinished row holds minus the bracket."""
    factor, a, diagonal = addresses
    size = size_of(zero)
    band, line = PANEL_BYTES // size, np.int64(PANEL_BYTES)
    own, panel = _panel(zero, factor, top), _panel(zero, factor, left)
    bottom, width = min(top + band, n), min(band, n - left)
    for i in range(top, bottom):
        row, source = floats(zero, panel + i * line, band), floats(zero, a + i * n * size, n)[left:]
        for j in range(width):
            row[j] = -source[j]
        row[width:] = 0
        if left == top:
            row[: i - top] = 0
            row[i - top] = -floats(zero, diagonal, n)[i]
    for first in range(top, bottom, TILE_ROWS):
        height, out = min(TILE_ROWS, bottom - first), (panel + first * line, line)
        split = min(first, _LEADING)
        for start, stop in (np.int64(0), split), (split, first):
            columns = (own + start * line + (first - top) * size, size, line)
            multiply(zero, out, out, columns, panel + start * line, (height, stop - start, band))
        for i in range(first, first + height):
            row = floats(zero, panel + i * line, band)
            for k in range(first, i):
                weight = floats(zero, own + k * line, band)[i - top]
                above = floats(zero, panel + k * line, band)
                for j in range(band):
                    row[j] += weight * above[j]
            pivot = floats(zero, own + i * line, band)[i - top]
            if left == top:
                if not -math.inf < pivot < 0:
                    return False
                pivot = np.sqrt(-pivot)
                row[: i - top] = 0
            scale = np.reciprocal(-pivot)
            for j in range(band):
                row[j] *= scale
    return True


@kernel
def _substitute(zero: Any, factor: int, address: int, n: int) -> None:
    """Overwrite x with (UᵀU)⁻¹x."""
    x, size = floats(zero, address, n), size_of(zero)
    band = PANEL_BYTES // size
    for left in range(0, n, band):
        panel, part = _panel(zero, factor, left), x[left : left + band]
        for k in range(left + len(part)):
            row = floats(zero, panel + k * PANEL_BYTES, band)
            if k < left:
                known = x[k]
                for j in range(len(part)):
                    part[j] -= known * row[j]
            else:
                x[k] /= row[k - left]
                for j in range(k - left + 1, len(part)):
                    part[j] -= x[k] * row[j]
    for left in range((n - 1) // band * band, -1, -band):
        panel, part = _panel(zero, factor, left), x[left : left + band]
        for k in range(left + len(part) - 1, left - 1, -1):
            row = floats(zero, panel + k * PANEL_BYTES, band)
            for j in range(k - left + 1, len(part)):
                x[k] -= row[j] * part[j]
            x[k] /= row[k - left]
        for k in range(left):
            row, total = floats(zero, panel + k * PANEL_BYTES, band), zero
            for j in range(len(part)):
                total += row[j] * part[j]
            x[k] -= total
