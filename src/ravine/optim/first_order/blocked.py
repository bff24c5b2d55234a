"""Newton-Schulz's products in bfloat16 blocks, for processors with AVX-512's instructions for them.

Two of the three products in a round are symmetric. A general library computes both triangles, and
repacks its operands for every product. Here one triangle is mirrored, and each result is written
in the layout that the next product reads.
"""

from functools import partial

import numba
import numpy as np
import torch
from torch import Tensor

from ravine import jit, linalg, simd

from . import blocks
from .blocks import BLOCK_BYTES, SIDE, TILE

_BLOCKS_WORTH_THREADS = 32  # products of two blocks; each takes a quarter of a microsecond
_CACHE_BYTES = 1 << 19  # the panels that a thread keeps in its second-level cache

# α·PQᵀ + β·P + γ·I goes to `out`, and its transpose to `mirror`. If those are the same, the result
# is taken to be symmetric. Matrices are offsets into the work space, and sizes are in blocks.
_PRODUCT = np.dtype(
    [(name, np.int64) for name in ("out", "mirror", "p", "q", "rows", "columns", "depth")]
    + [(name, np.float64) for name in ("alpha", "beta", "gamma")]
)

kernel = partial(jit.kernel, uses=[blocks, simd])


class Program:
    """Records the operations of `newton_schulz.Dense`, to run them all in one call.

    Each X of the stack is held twice: wide, with no more rows than columns, and tall.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count, self.is_wide = shape[0], shape[1] <= shape[2]
        self.short, self.long = sorted(-(-side // SIDE) for side in shape[1:])
        self.products = np.empty(0, _PRODUCT)
        self.used = self.size = 0
        self.wide, self.tall, self.spare = (self._reserve(self.long) for _ in range(3))
        self.given, self.kept = self._forms(), self.used

    def gram(self) -> int:
        self.used = self.kept  # it starts a round, and the last round's squares are done with
        return self._symmetric(self.wide, self.wide, self.long, (1, 0, 0))

    def product(self, p: int, q: int, weights: tuple[float, ...] = (1, 0, 0)) -> int:
        return self._symmetric(p, q, self.short, weights)

    def multiply(self, z: int) -> None:
        self._add(self.wide, self.spare, z, self.tall, self.short, self.long, self.short, 1, 0, 0)
        self.tall, self.spare = self.spare, self.tall

    def run(self, x: Tensor) -> Tensor:
        """Overwrite a contiguous float32 stack of the recorded shape with the result."""
        space = linalg.empty((self.size // x.element_size(),), x)
        work = self.count * self.short**2 * self.long
        threads = torch.get_num_threads() if work >= _BLOCKS_WORTH_THREADS else 1
        places = (x.data_ptr(), space.data_ptr(), self.given, self._forms())
        _run(threads, self.products, *places, tuple(x.shape), threads)
        return x

    def _forms(self) -> tuple[int, int]:
        """Where X is as the stack has it, and where its transpose is."""
        return (self.wide, self.tall) if self.is_wide else (self.tall, self.wide)

    def _symmetric(self, p: int, q: int, depth: int, weights: tuple[float, ...]) -> int:
        out = self._reserve(self.short)
        self._add(out, out, p, q, self.short, self.short, depth, *weights)
        return out

    def _add(self, *product: float) -> None:
        self.products = np.append(self.products, np.array([product], _PRODUCT))

    def _reserve(self, columns: int) -> int:
        start = self.used
        self.used += self.count * self.short * columns * BLOCK_BYTES
        self.size = max(self.size, self.used)
        return start


def _everything(
    products: np.ndarray,
    x: int,
    space: int,
    given: tuple[int, int],
    wanted: tuple[int, int],
    shape: tuple[int, int, int],
    parts: int,
) -> None:
    for part in numba.prange(parts):
        _exchange(x, space, given, shape, True, np.int64(part), parts)
    for k in range(len(products)):
        for part in numba.prange(parts):
            _multiply(products[k], space, shape[0], np.int64(part), parts)
    for part in numba.prange(parts):
        _exchange(x, space, wanted, shape, False, np.int64(part), parts)


_run = jit.Threaded(_everything, uses=[blocks, simd])


@kernel
def _exchange(
    x: int,
    space: int,
    forms: tuple[int, int],
    shape: tuple[int, int, int],
    packing: bool,
    part: int,
    parts: int,
) -> None:
    """Copy one thread's rows of the stack into both forms, or back from the transposed one."""
    (count, height, width), straight, transposed = shape, space + forms[0], space + forms[1]
    rows, columns = -(-height // SIDE), -(-width // SIDE)
    for panel in range(count * rows * part // parts, count * rows * (part + 1) // parts):
        matrix, i = divmod(panel, rows)
        for j in range(columns):
            corner = x + 4 * ((matrix * height + i * SIDE) * width + j * SIDE)
            block = transposed + ((matrix * columns + j) * rows + i) * BLOCK_BYTES
            left = (height - i * SIDE, width - j * SIDE)
            blocks.exchange(block, (corner, 4 * width), left, packing)
            if packing:
                blocks.transpose(straight + (panel * columns + j) * BLOCK_BYTES, block)


@kernel
def _multiply(product: np.record, space: int, count: int, part: int, parts: int) -> None:
    """One thread's blocks, in an order that keeps a band of P's panels in the cache."""
    rows, columns, symmetric = product.rows, product.columns, product.out == product.mirror
    total = count * (rows * (rows + 1) // 2 if symmetric else rows * columns)
    band, turn = max(1, _CACHE_BYTES // (product.depth * BLOCK_BYTES) - 1), 0
    for matrix in range(count):
        for top in range(0, rows, band):
            for j in range(columns):
                for i in range(top, min(top + band, j + 1 if symmetric else rows)):
                    if total * part <= turn * parts < total * (part + 1):
                        _multiply_block(product, space, matrix, i, j)
                    turn += 1


@kernel
def _multiply_block(product: np.record, space: int, matrix: int, i: int, j: int) -> None:
    row, column = matrix * product.rows + i, matrix * product.columns + j
    panel = product.depth * BLOCK_BYTES
    p, q = space + product.p + row * panel, space + product.q + column * panel
    block = space + product.out + (row * product.columns + j) * BLOCK_BYTES
    base = p + j * BLOCK_BYTES if product.beta else p  # P may have no jth block, and any will do
    weights = (product.alpha, product.beta, product.gamma if i == j else 0.0)
    for k in range(0, SIDE, TILE):
        blocks.multiply(block, base, (p, q, product.depth * SIDE // 2), weights, k)
    mirrored = space + product.mirror + (column * product.rows + i) * BLOCK_BYTES
    if mirrored != block:
        blocks.transpose(mirrored, block)
