"""float32 products at twice the rate, from factors rounded to bfloat16.

Two neighbours along the depth share each 32 bits, and one instruction multiplies and adds both.
Sums stay float32. ravine does this only within `medium_precision`, or after
`torch.set_float32_matmul_precision("medium")`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ravine import jit, simd
from ravine.linalg import tiles
from ravine.linalg.tiles import PANEL_BYTES, floats, multiply, pack

PAIR = np.uint32(0)  # the `zero` that makes a tile multiply pairs

_kernel = partial(jit.kernel, uses=[tiles, simd])


_medium = ContextVar("medium", default=False)


@contextmanager
def medium_precision() -> Iterator[None]:
    """Allow pairs for a while, and leave torch's own products as they are."""
    token = _medium.set(True)
    try:
        yield
    finally:
        _medium.reset(token)


def allowed(matrix: Tensor, depth: int) -> bool:
    asked = _medium.get() or torch.backends.mkldnn.matmul.fp32_precision == "bf16"  # type: ignore[attr-defined]
    return simd.FAST_BFLOAT16 and asked and matrix.dtype == torch.float32 and depth % 2 == 0


@_kernel
def pack_as(
    zero: Any, paired: bool, packed: int, b: tuple[int, int, int], depth: int, width: int
) -> None:
    if paired:
        _pack_pairs(packed, b[0], b[1], b[2], depth, width)
    else:
        pack(zero, packed, b[0], b[1], b[2], depth, width)


@_kernel
def multiply_as(
    zero: Any, paired: bool, c: Any, base: Any, a: Any, packed: int, shape: Any
) -> None:
    if paired:
        multiply(PAIR, c, base, a, packed, (shape[0], shape[1] // 2, shape[2]))
    else:
        multiply(zero, c, base, a, packed, shape)


@_kernel
def _pack_pairs(packed: int, b: int, b_row: int, b_column: int, depth: int, width: int) -> None:
    """`tiles.pack` for a float32 B, whose panels come out half as deep."""
    columns, lines = PANEL_BYTES // 4, depth // 2
    for start in range(0, width, columns):
        panel, source = packed + start * 4 * lines, b + start * b_column
        count = min(columns, width - start)
        for k in range(lines):
            line = floats(PAIR, panel + k * PANEL_BYTES, columns)
            even, odd = source + 2 * k * b_row, source + (2 * k + 1) * b_row
            if b_column == 4:
                first, second = floats(PAIR, even, count), floats(PAIR, odd, count)
                for j in range(count):
                    line[j] = _rounded(first[j]) | _rounded(second[j]) << 16
            else:
                for j in range(count):
                    low = floats(PAIR, even + j * b_column, 1)[0]
                    high = floats(PAIR, odd + j * b_column, 1)[0]
                    line[j] = _rounded(low) | _rounded(high) << 16
            for j in range(count, columns):
                line[j] = 0


@_kernel
def narrow(target: int, a: int, a_row: int, height: int, depth: int) -> tuple[int, int, int]:
    """Round rows of float32 to a dense matrix of pairs, and give its address and strides."""
    for i in range(height):
        row = floats(PAIR, a + i * a_row, depth)
        halves = floats(np.uint16(0), target + 2 * i * depth, depth)
        for k in range(depth):
            halves[k] = _rounded(row[k])
    return target, 2 * depth, 4


@_kernel
def _rounded(bits: Any) -> Any:
    """The top half of a float32. The cap keeps a NaN from carrying over into a zero."""
    size = np.uint32(min(np.uint32(bits & 0x7FFFFFFF), np.uint32(0x7FC00000)) + 0x8000)
    return np.uint32(np.uint32(size | np.uint32(bits & 0x80000000)) >> 16)
