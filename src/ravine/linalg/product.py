"""A blocked matrix product on ravine's tiles, for processors that torch's BLAS underuses."""

from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from ravine import jit, simd
from ravine.linalg import pairs, tiles
from ravine.linalg.memory import ZEROS, empty, is_plain
from ravine.linalg.pairs import multiply_as, narrow, pack_as
from ravine.linalg.tiles import PANEL_BYTES, TILE_ROWS, floats, size_of

# MKL keeps to AVX2 on AMD's processors, which is half of what those with AVX-512 can do.
_BEATS_BLAS = "+avx512f" in simd.FEATURES and "+sse4a" in simd.FEATURES
_SMALL = 3_000_000  # multiply-adds, below which calling a kernel costs more than it saves
_DEPTH, _PANELS = 256, 8  # a packed block of B, which stays in the second-level cache


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b for two matrices with any strides. It records no gradient."""
    (m, k), n = a.shape, b.shape[1]
    ours = _BEATS_BLAS and m * k * n >= _SMALL and min(m, n) >= TILE_ROWS and len(b) == k
    if not (ours and a.dtype == b.dtype and is_plain(a) and is_plain(b)):
        return a.detach() @ b.detach()

    threads = torch.get_num_threads()
    along = 1 if k > 4 * max(m, n) else 0 if m >= n else 2
    c = empty((threads, m, n) if along == 1 else (m, n), a)
    size = a.element_size()
    _product(
        threads,
        ZEROS[a.dtype],
        c.data_ptr(),
        (a.data_ptr(), a.stride(0) * size, a.stride(1) * size),
        (b.data_ptr(), b.stride(0) * size, b.stride(1) * size),
        (m, k, n),
        (along, threads, pairs.allowed(a, k)),
    )
    return c.sum(0) if along == 1 else c


Matrix = tuple[int, int, int]  # address, row stride, column stride
Plan = tuple[int, int, bool]  # the axis that is shared out, into how many parts, whether in pairs


def _shares(
    zero: Any, c: int, a: Matrix, b: Matrix, shape: tuple[int, int, int], plan: Plan
) -> None:
    for part in numba.prange(plan[1]):
        _share(zero, c, a, b, shape, plan, np.int64(part))


_product = jit.Threaded(_shares, uses=[pairs, tiles, simd])


@partial(jit.kernel, uses=[pairs, tiles, simd])
def _share(
    zero: Any,
    c: int,
    a: Matrix,
    b: Matrix,
    shape: tuple[int, int, int],
    plan: Plan,
    part: int,
) -> None:
    """One thread's share of the rows, depth or columns. Shares of the depth get a C each."""
    (m, k, n), (along, parts, paired) = shape, plan
    size = size_of(zero)
    unit = 16  # keeps tiles and vectors whole
    units = -(-shape[along] // unit)
    start, stop = (
        units * part // parts * unit,
        min(units * (part + 1) // parts * unit, shape[along]),
    )
    rows = (start, stop) if along == 0 else (0, m)
    depths = (start, stop) if along == 1 else (0, k)
    columns = (start, stop) if along == 2 else (0, n)
    if along == 1:
        c += part * m * n * size
        if start >= stop:
            floats(zero, c, m * n)[:] = 0

    panel_bytes = _DEPTH * PANEL_BYTES
    space = np.empty((_PANELS + 2) * panel_bytes, np.uint8)
    zeros = np.int64(space.ctypes.data) + 63 & -64
    packed_a = zeros + _PANELS * PANEL_BYTES
    packed_b = packed_a + panel_bytes
    space[: packed_a - np.int64(space.ctypes.data)] = 0

    band, deepest = PANEL_BYTES // size, 2 * _DEPTH if paired else _DEPTH
    for j in range(columns[0], columns[1], _PANELS * band):
        width = min(_PANELS * band, columns[1] - j)
        for d in range(depths[0], depths[1], deepest):
            depth = min(deepest, depths[1] - d)
            pack_as(zero, paired, packed_b, (b[0] + d * b[1] + j * b[2], b[1], b[2]), depth, width)
            for i in range(rows[0], rows[1], band):
                height = min(band, rows[1] - i)
                block: tuple = (a[0] + i * a[1] + d * a[2], a[1], a[2])
                if a[2] != size:  # a transposed A would be read a cache line a value
                    pack_as(zero, paired, packed_a, (block[0], a[2], a[1]), depth, height)
                    block = (packed_a, size, PANEL_BYTES)
                elif paired:
                    block = narrow(packed_a, block[0], a[1], height, depth)
                out = (c + (i * n + j) * size, n * size)
                base = (zeros, 0) if d == depths[0] else out
                multiply_as(zero, paired, out, base, block, packed_b, (height, depth, width))
    floats(zero, zeros, 1)[0] = space[0]  # a last use, or Numba would free the space early
