"""A whole Jacobian, with its products and both of its Gram matrices."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from ravine.curvature.outer import Outer
from ravine.curvature.parameters import Parameters
from ravine.curvature.rows import find_rows
from ravine.curvature.whitening import Block
from ravine.linalg import empty
from ravine.linalg.gram import add_gram, add_outer_gram

_CHUNK = 1 << 21  # elements of J that are formed at a time


class JacobianMatrix:
    """J, here the whitened Jacobian of all the blocks' elements in order.

    It is held as outer products, which take about as much memory as the activations.
    """

    def __init__(self, blocks: Sequence[Block], params: Parameters, dtype: torch.dtype) -> None:
        found, order, offset = [], [], 0
        for block in blocks:
            for rows in find_rows(block, params):
                found.append(rows.parts)
                order.append(rows.elements + offset)
            offset += block.scale.numel()
        heights = [len(elements) for elements in order]
        self.parts = {
            index: Outer.stack([parts.get(index) for parts in found], heights).to(dtype)
            for index in sorted({index for parts in found for index in parts})
        }
        self.params, self.shape = params, (offset, params.size)
        self.order = torch.cat(order)  # the element that each stored row is for
        self._zeros = torch.zeros(params.size, dtype=dtype, device=params.device)

    def arranged(self, elements: Tensor) -> Tensor:
        """A vector over the elements, in the order of rows that all other methods use."""
        return elements[self.order].to(self._zeros.dtype)

    def push(self, vector: Tensor) -> Tensor:
        """Jv."""
        if self._whole is not None:
            return self._whole @ vector
        parts, result = self.params.split(vector), vector.new_zeros(self.shape[0])
        for index, outer in self.parts.items():
            result += outer.push(parts[index])
        return result

    def pull(self, weights: Tensor) -> Tensor:
        """Jᵀw."""
        if self._whole is not None:
            return weights @ self._whole
        result = self._zeros.clone()
        parts = result.split_with_sizes(self.params.sizes)
        for index, outer in self.parts.items():
            parts[index].copy_(outer.pull(weights))
        return result

    def parameter_gram(self) -> Tensor:
        """The upper triangle of JᵀJ."""
        height, width = self.shape
        result, step = empty((width, width), self._zeros).zero_(), max(_CHUNK // width, 256)
        for start in range(0, height, step):
            rows = self._whole if self._whole is not None else self.dense(start, start + step)
            add_gram(result, rows)
        return result

    def residual_gram(self, weights: Sequence[float] | None = None) -> Tensor:
        """The upper triangle of J·diag(weights)·Jᵀ, with one weight for each parameter tensor."""
        height = self.shape[0]
        result = empty((height, height), self._zeros).zero_()
        for index, outer in self.parts.items():
            if weights is not None:
                outer = Outer(outer.left * weights[index] ** 0.5, outer.right)
            p, q = outer.widths
            if outer.uses**2 * (p + q + 16) < p * q:  # 16 stands for the elementwise product
                add_outer_gram(result, outer.left, outer.right)
            elif weights is None and self._whole is not None:
                add_gram(result, self._whole.split_with_sizes(self.params.sizes, 1)[index].T)
            else:
                add_gram(result, outer.dense().T)
        return result

    def dense(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Some or all of the rows."""
        rows = slice(start, stop)
        result = empty((len(self.order[rows]), self.shape[1]), self._zeros)
        for index, columns in enumerate(result.split_with_sizes(self.params.sizes, 1)):
            if index not in self.parts:
                columns.zero_()
            else:
                outer = self.parts[index]
                (outer if len(result) == self.shape[0] else outer[rows]).write(columns)
        return result

    @cached_property
    def _whole(self) -> Tensor | None:
        """A J that stays in the cache is faster to multiply by than its factors."""
        return self.dense() if self.shape[0] * self.shape[1] <= _CHUNK else None
