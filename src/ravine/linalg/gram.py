"""One triangle of a Gram matrix, for half the work of a full product.

Results are square tensors of which only the upper triangle is meaningful.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from ravine import jit, simd
from ravine.linalg import tiles
from ravine.linalg.memory import ZEROS, empty, is_plain
from ravine.linalg.product import Matrix, matmul
from ravine.linalg.tiles import PANEL_BYTES, floats, multiply, pack, packed_bytes, size_of

SMALL = 128  # rows and columns, below which torch is as fast
_DEPTH = 256


def suits_tiles(tensor: Tensor, size: int) -> bool:
    return size >= SMALL and simd.VECTOR_BYTES >= 32 and is_plain(tensor)


def add_gram(result: Tensor, x: Tensor) -> None:
    """Add xᵀx to the upper triangle, for a matrix x with any strides."""
    if _fits(result, x):
        _accumulate(result, x, x[:0], uses=1)
    else:
        result += matmul(x.T, x)


def add_outer_gram(result: Tensor, a: Tensor, b: Tensor) -> None:
    """Add to the upper triangle the inner products of the matrices Σᵤ a[i, u] ⊗ b[i, u].

    They are never formed: ⟨a ⊗ b, c ⊗ d⟩ = ⟨a, c⟩⟨b, d⟩. Both have shape (n, uses, width).
    """
    uses, sides = a.shape[1], (a.flatten(1).T, b.flatten(1).T)
    if b.shape[1] == uses and _fits(result, *sides):
        _accumulate(result, *sides, uses)
        return
    for u in range(uses):
        for v in range(uses):
            result.addcmul_(matmul(a[:, u], a[:, v].T), matmul(b[:, u], b[:, v].T))


def _fits(result: Tensor, *factors: Tensor) -> bool:
    n = len(result)
    alike = all(len(x) and x.shape[1] == n and x.dtype == result.dtype for x in factors)
    plain = all(map(is_plain, factors)) and result.is_contiguous() and result.shape == (n, n)
    return alike and plain and suits_tiles(result, n)


def _strided(matrix: Tensor) -> Matrix:
    size = matrix.element_size()
    return matrix.data_ptr(), matrix.stride(0) * size, matrix.stride(1) * size


def _accumulate(result: Tensor, a: Tensor, b: Tensor, uses: int) -> None:
    n, size, threads = len(result), result.element_size(), torch.get_num_threads()
    depth = len(a) + len(b) if len(b) else min(len(a), _DEPTH)
    space = empty(((packed_bytes(depth, n * size) + 64) // size,), result)
    packed = space.data_ptr() + 63 & -64
    operands = result.data_ptr(), _strided(a), _strided(b), packed
    _gram(threads, ZEROS[result.dtype], *operands, (n, len(a), len(b), uses), threads)


def _passes(
    zero: Any,
    c: int,
    a: Matrix,
    b: Matrix,
    packed: int,
    shape: tuple[int, int, int, int],
    parts: int,
) -> None:
    """A plain product, which has no B, goes through A in stretches that stay in the cache."""
    n, a_depth, b_depth, uses = shape
    band = PANEL_BYTES // size_of(zero)
    stretch = a_depth if b_depth else _DEPTH
    for start in range(0, a_depth, stretch):
        depth = min(stretch, a_depth - start)
        for index in numba.prange(-(-n // band)):
            j = np.int64(index) * band
            panel, width = packed + j // band * (depth + b_depth) * PANEL_BYTES, min(band, n - j)
            pack(zero, panel, a[0] + start * a[1] + j * a[2], a[1], a[2], depth, width)
            pack(zero, panel + depth * PANEL_BYTES, b[0] + j * b[2], b[1], b[2], b_depth, width)
        for part in numba.prange(parts):
            _share(zero, c, packed, (n, depth, b_depth, uses), np.int64(part), parts)


_gram = jit.Threaded(_passes, uses=[tiles, simd])


@partial(jit.kernel, uses=[tiles, simd])
def _share(
    zero: Any,
    c: int,
    packed: int,
    shape: tuple[int, int, int, int],
    part: int,
    parts: int,
) -> None:
    """One thread's bands of rows, dealt back and forth so that the shares come out even."""
    n, a_depth, b_depth, uses = shape
    size = size_of(zero)
    band, panel_bytes = PANEL_BYTES // size, (a_depth + b_depth) * PANEL_BYTES
    space = np.zeros((2 * band + 2) * PANEL_BYTES, np.uint8)
    zeros = np.int64(space.ctypes.data) + 63 & -64
    for i in range(0, n, band):
        turn = i // band % (2 * parts)
        if min(turn, 2 * parts - 1 - turn) != part:
            continue
        for j in range(i, n, band):
            left, right = packed + i // band * panel_bytes, packed + j // band * panel_bytes
            out = (c + (i * n + j) * size, n * size)
            block = (min(band, n - i), a_depth, min(band, n - j))
            if b_depth:
                _add_products(zero, out, left, right, block, b_depth, uses, zeros)
            else:
                multiply(zero, out, out, (left, size, PANEL_BYTES), right, block)
    floats(zero, zeros, 1)[0] = space[0]  # a last use, or Numba would free the space early


@partial(jit.kernel, uses=[tiles, simd])
def _add_products(
    zero: Any,
    out: tuple[int, int],
    left: int,
    right: int,
    block: tuple[int, int, int],
    b_depth: int,
    uses: int,
    zeros: int,
) -> None:
    """For each pair of uses, a block of A's products times a block of B's, element by element."""
    height, a_depth, width = block
    size = size_of(zero)
    line = np.int64(PANEL_BYTES)
    first, second = zeros + line, zeros + line + line * line // size
    for pair in range(uses * uses):
        for target, skipped, total in (first, np.int64(0), a_depth), (second, a_depth, b_depth):
            depth = total // uses
            rows = (left + (skipped + pair // uses * depth) * line, size, line)
            columns = right + (skipped + pair % uses * depth) * line
            multiply(zero, (target, line), (zeros, 0), rows, columns, (height, depth, width))
        for i in range(height):
            row = floats(zero, out[0] + i * out[1], width)
            x, y = floats(zero, first + i * line, width), floats(zero, second + i * line, width)
            for j in range(width):
                row[j] += x[j] * y[j]
