"""One parameter's columns of a Jacobian, held as outer products."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ravine import jit
from ravine.linalg import is_plain, matmul

_SMALL = 100_000  # multiply-adds, below which a kernel is not worth loading


@dataclass
class Outer:
    """Row i is Σᵤ left[i, u] ⊗ right[i, u], flattened: a term for each use of the parameter."""

    left: Tensor  # (rows, uses, p)
    right: Tensor  # (rows, uses, q)

    @classmethod
    def of(cls, matrix: Tensor) -> "Outer":
        return cls(matrix.new_ones(len(matrix), 1, 1), matrix[:, None])

    @classmethod
    def sum(cls, terms: Sequence["Outer"]) -> "Outer":
        if len(terms) == 1:
            return terms[0]
        terms = _alike(terms)
        return cls(torch.cat([t.left for t in terms], 1), torch.cat([t.right for t in terms], 1))

    @classmethod
    def stack(cls, parts: Sequence["Outer | None"], heights: Sequence[int]) -> "Outer":
        """The parts' rows, one under another. None stands for rows of zeros."""
        present = _alike([part for part in parts if part is not None])
        if len(parts) == 1:
            return present[0]
        uses, first, found = max(part.uses for part in present), present[0], iter(present)
        require_memory(sum(heights) * uses * sum(first.widths), first.left)
        blank = cls(*(first.left.new_zeros(1, 0, width) for width in first.widths))
        filled = [blank if part is None else next(found) for part in parts]

        def joined(sides: list[Tensor]) -> Tensor:
            tall = (side.expand(n, -1, -1) for side, n in zip(sides, heights, strict=True))
            return torch.cat([_padded(side, uses) for side in tall])

        return cls(joined([part.left for part in filled]), joined([part.right for part in filled]))

    @property
    def uses(self) -> int:
        return self.left.shape[1]

    @property
    def widths(self) -> tuple[int, int]:
        return self.left.shape[2], self.right.shape[2]

    @property
    def has_cheap_gram(self) -> bool:
        """Whether the rows' inner products cost less from the factors than from the rows."""
        p, q = self.widths
        return self.uses**2 * (p + q + 16) < p * q  # 16 stands for the elementwise product

    def __getitem__(self, rows: slice) -> "Outer":
        return Outer(self.left[rows], self.right[rows])

    def to(self, dtype: torch.dtype) -> "Outer":
        return (
            self if self.left.dtype == dtype else Outer(self.left.to(dtype), self.right.to(dtype))
        )

    def write(self, matrix: Tensor, start: int) -> None:
        """Form the rows in a contiguous matrix, from column `start` on."""
        left, right = self.left, self.right
        if is_plain(matrix) and left.numel() * right.shape[2] > _SMALL:
            sides = (right, left) if right.shape[2] == 1 else (left, right)  # the long one last
            arrays = (side.contiguous().numpy() for side in sides)
            _write(torch.get_num_threads(), matrix.numpy(), start, *arrays)
            return
        columns = matrix.narrow(1, start, math.prod(self.widths)).unflatten(1, self.widths)
        if self.uses == 1:
            torch.mul(left.mT, right, out=columns)
        else:
            columns.copy_(left.mT @ right)

    def dense(self) -> Tensor:
        shape = len(self.left), math.prod(self.widths)
        require_memory(2 * math.prod(shape), self.left)
        self.write(matrix := self.left.new_empty(shape), 0)
        return matrix

    def push(self, change: Tensor) -> Tensor:
        """The product with a change of the parameter."""
        images = matmul(self.left.flatten(0, 1), change.reshape(self.widths))
        return images.view(len(self.left), -1).mul_(self.right.flatten(1)).sum(1)

    def pull(self, weights: Tensor) -> Tensor:
        """The weighted sum of the rows, flat."""
        weighted = (self.left * weights[:, None, None]).flatten(0, 1)
        return matmul(weighted.T, self.right.flatten(0, 1)).view(-1)


def _write_rows(matrix: np.ndarray, start: int, left: np.ndarray, right: np.ndarray) -> None:
    (rows, uses, p), q = left.shape, right.shape[2]
    for i in numba.prange(rows):
        for a in range(p):
            first = np.uint64(start + a * q)  # unsigned, or each index is checked for wrapping
            weight = left[i, 0, a]
            for b in range(q):
                matrix[i, first + np.uint64(b)] = weight * right[i, 0, b]
            for u in range(1, uses):
                weight = left[i, u, a]
                for b in range(q):
                    matrix[i, first + np.uint64(b)] += weight * right[i, u, b]


_write = jit.Threaded(_write_rows)


def _alike(parts: Sequence[Outer]) -> Sequence[Outer]:
    if len({part.widths for part in parts}) == 1:
        return parts
    return [Outer.of(part.dense()) for part in parts]


def _padded(side: Tensor, uses: int) -> Tensor:
    missing = uses - side.shape[1]
    return functional.pad(side, (0, 0, 0, missing)) if missing else side


def fits_memory(values: int, like: Tensor) -> bool:
    needed = values * like.element_size()
    return needed < 1 << 26 or needed <= _total_memory(like.device) / 2


def require_memory(values: int, like: Tensor) -> None:
    """Refuse, before anything is allocated, matrices that would fill half the device's memory."""
    if not fits_memory(values, like):
        raise ValueError(
            f"a direct solve of this problem needs {values * like.element_size() / 1e9:,.1f} GB, "
            f"over half of the {_total_memory(like.device) / 1e9:,.1f} GB of memory: "
            "use HessianFree, which forms no matrix"
        )


def _total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return 16 << 30  # Windows
