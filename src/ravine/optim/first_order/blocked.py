"""Newton-Schulz's products in bfloat16 blocks, for processors with AVX-512's instructions for them.

Two of the three products in a round are symmetric. A general library computes both triangles, and
repacks its operands for every product. Here one triangle is mirrored, and each result is written
in the layout that the next product reads.
"""

import numba
import numpy as np
import torch
from torch import Tensor

from ravine import jit, linalg, simd

from . import blocks
from .blocks import BLOCK_BYTES, SIDE, TILE

# Where there are matrix units (AMX), torch's products use them and are the faster.
AVAILABLE = "+avx512bf16" in simd.FEATURES and "+amx-bf16" not in simd.FEATURES
_BLOCKS_WORTH_THREADS = 32  # products of two blocks; each takes a quarter of a microsecond
_CACHE_BYTES = 1 << 19  # the panels that a thread keeps in its second-level cache


class Blocked:
    """A contiguous float32 stack X, with the operations of `newton_schulz.Dense`.

    It is held in blocks twice: wide, with no more rows than columns, and tall.
    """

    def __init__(self, x: Tensor) -> None:
        self.x, self.count = x, len(x)
        self.short, self.long = sorted(-(-side // SIDE) for side in x.shape[1:])
        work = self.count * self.short**2 * self.long
        self.threads = torch.get_num_threads() if work >= _BLOCKS_WORTH_THREADS else 1
        self.wide, self.tall, self.spare = (self._empty(self.long) for _ in range(3))
        self._exchange(packing=True)

    def gram(self) -> Tensor:
        return self._symmetric(self.wide, self.wide, self.long, (1.0, 0.0, 0.0))

    def product(self, p: Tensor, q: Tensor, weights: tuple[float, ...] = (1, 0, 0)) -> Tensor:
        return self._symmetric(p, q, self.short, tuple(map(float, weights)))

    def multiply(self, z: Tensor) -> None:
        shape = (self.count, self.short, self.long, self.short)
        self._multiply((self.wide, self.spare, z, self.tall), shape, (1.0, 0.0, 0.0))
        self.tall, self.spare = self.spare, self.tall

    def result(self) -> Tensor:
        self._exchange(packing=False)
        return self.x

    def _symmetric(self, p: Tensor, q: Tensor, depth: int, weights: tuple[float, ...]) -> Tensor:
        out = self._empty(self.short)
        self._multiply((out, out, p, q), (self.count, self.short, self.short, depth), weights)
        return out

    def _multiply(
        self, operands: tuple[Tensor, ...], shape: tuple[int, ...], weights: tuple[float, ...]
    ) -> None:
        _products(self.threads, *map(Tensor.data_ptr, operands), *shape, *weights, self.threads)

    def _exchange(self, *, packing: bool) -> None:
        _, rows, columns = self.x.shape
        forms = (self.wide, self.tall) if rows <= columns else (self.tall, self.wide)
        addresses = map(Tensor.data_ptr, (self.x, *forms))
        _exchanges(self.threads, *addresses, *self.x.shape, packing)

    def _empty(self, columns: int) -> Tensor:
        return linalg.empty((self.count, self.short, columns, BLOCK_BYTES // 4), self.x)


def _all_exchanges(
    x: int, straight: int, transposed: int, count: int, height: int, width: int, packing: bool
) -> None:
    rows, columns = -(-height // SIDE), -(-width // SIDE)
    for panel in numba.prange(count * rows):
        matrix, i = divmod(np.int64(panel), rows)
        for j in range(columns):
            corner = x + 4 * ((matrix * height + i * SIDE) * width + j * SIDE)
            block = transposed + ((matrix * columns + j) * rows + i) * BLOCK_BYTES
            left = (height - i * SIDE, width - j * SIDE)
            blocks.exchange(block, (corner, 4 * width), left, packing)
            if packing:
                blocks.transpose(
                    straight + ((matrix * rows + i) * columns + j) * BLOCK_BYTES, block
                )


def _share(
    operands: tuple[int, int, int, int],
    shape: tuple[int, int, int, int],
    weights: tuple[float, float, float],
    part: int,
    parts: int,
) -> None:
    """One thread's blocks of α·PQᵀ + β·P + γ·I, written to `out`, and transposed to `mirror`.

    The shape is in blocks. If `mirror` is `out`, the result is taken to be symmetric.
    """
    (out, mirror, p, q), (count, rows, columns, depth) = operands, shape
    alpha, beta, gamma = weights
    symmetric, panel = out == mirror, depth * BLOCK_BYTES
    total = count * (rows * (rows + 1) // 2 if symmetric else rows * columns)
    band, turn = max(1, _CACHE_BYTES // panel - 1), -1
    for matrix in range(count):
        for top in range(0, rows, band):
            for j in range(top if symmetric else 0, columns):
                for i in range(top, min(top + band, j + 1 if symmetric else rows, rows)):
                    turn += 1
                    if not total * part <= turn * parts < total * (part + 1):
                        continue
                    row, column = matrix * rows + i, matrix * columns + j
                    block = out + (row * columns + j) * BLOCK_BYTES
                    base = p + row * panel + (j * BLOCK_BYTES if beta else 0)
                    factors = (p + row * panel, q + column * panel, depth * SIDE // 2)
                    for k in range(0, SIDE, TILE):
                        blocks.multiply(block, base, factors, (alpha, beta, gamma * (i == j)), k)
                    if not (symmetric and i == j):
                        blocks.transpose(mirror + (column * rows + i) * BLOCK_BYTES, block)


_run_share = jit.kernel(_share, uses=[blocks, simd])


def _all_shares(
    out: int,
    mirror: int,
    p: int,
    q: int,
    count: int,
    rows: int,
    columns: int,
    depth: int,
    alpha: float,
    beta: float,
    gamma: float,
    parts: int,
) -> None:
    for part in numba.prange(parts):
        operands, shape = (out, mirror, p, q), (count, rows, columns, depth)
        _run_share(operands, shape, (alpha, beta, gamma), np.int64(part), parts)


_exchanges = jit.Threaded(_all_exchanges, uses=[blocks, simd])
_products = jit.Threaded(_all_shares, uses=[blocks, simd])
