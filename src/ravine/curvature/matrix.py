"""A whole Jacobian, with its products and both of its Gram matrices."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ravine.curvature.outer import Outer, require_memory
from ravine.curvature.parameters import Parameters
from ravine.curvature.rows import find_rows
from ravine.curvature.whitening import Block
from ravine.linalg import empty
from ravine.linalg.gram import add_gram, add_outer_gram

_MOST_FORMED = 1 << 24  # elements; a larger J with more rows than columns is formed in slices


class JacobianMatrix:
    """J, the whitened Jacobian of all the blocks' elements.

    Some parameters' columns are formed as a matrix. The others stay as outer products, which take
    about as much memory as the activations.
    """

    def __init__(self, blocks: Sequence[Block], params: Parameters, dtype: torch.dtype) -> None:
        found, order, height = [], [], 0
        for block in blocks:
            for rows in find_rows(block, params):
                found.append(rows.parts)
                order.append(rows.elements + height)
            height += block.scale.numel()
        heights = [len(elements) for elements in order]
        self.parts = {
            index: Outer.stack([parts.get(index) for parts in found], heights).to(dtype)
            for index in sorted({index for parts in found for index in parts})
        }
        self.params, self.shape = params, (height, params.size)
        self.order = torch.cat(order)  # the element that each stored row is for
        self._like = torch.empty(0, dtype=dtype, device=params.device)

        if height < params.size:
            self._factored = {i: part for i, part in self.parts.items() if part.has_cheap_gram}
        else:
            self._factored = self.parts if height * params.size > _MOST_FORMED else {}
        rest = self.parts if self._factored else range(len(params))
        self._indices = [i for i in rest if i not in self._factored]
        self._widths = [params.sizes[i] for i in self._indices]
        self._formed = self._form(self._indices)

    def arranged(self, elements: Tensor) -> Tensor:
        """A vector over the elements, in the order of rows that all other methods use."""
        return elements[self.order].to(self._like.dtype)

    def push(self, vector: Tensor) -> Tensor:
        """Jv."""
        if not self._factored:
            return self._formed @ vector
        parts = vector.split_with_sizes(self.params.sizes)
        result = self._formed @ torch.cat([self._like, *(parts[i] for i in self._indices)])
        for index, outer in self._factored.items():
            result += outer.push(parts[index])
        return result

    def pull(self, weights: Tensor) -> Tensor:
        """Jᵀw."""
        formed = weights @ self._formed
        if not self._factored:
            return formed
        parts = dict(zip(self._indices, formed.split_with_sizes(self._widths), strict=True))
        parts |= {index: outer.pull(weights) for index, outer in self._factored.items()}
        sizes = enumerate(self.params.sizes)
        return torch.cat([parts[i] if i in parts else formed.new_zeros(n) for i, n in sizes])

    def parameter_gram(self) -> Tensor:
        """The upper triangle of JᵀJ."""
        height, width = self.shape
        result = empty((width, width), self._like).zero_()
        step = max(_MOST_FORMED // 4 // width, 256) if self._factored else height
        for start in range(0, height, step):
            add_gram(result, self.dense(slice(start, start + step)))
        return result

    def residual_gram(self, weights: Sequence[float] | None = None) -> Tensor:
        """The upper triangle of J·diag(weights)·Jᵀ, with one weight for each parameter tensor."""
        height, formed = self.shape[0], self._formed
        if weights is not None:
            formed = formed.clone()
            for index, columns in zip(self._indices, formed.split(self._widths, 1), strict=True):
                columns *= weights[index] ** 0.5
        result = empty((height, height), self._like).zero_()
        add_gram(result, formed.T)
        for index, outer in self._factored.items():
            left = outer.left if weights is None else outer.left * weights[index] ** 0.5
            add_outer_gram(result, left, outer.right)
        return result

    def dense(self, rows: slice = slice(None)) -> Tensor:
        return self._form(range(len(self.params)), rows) if self._factored else self._formed[rows]

    def _form(self, indices: Collection[int], rows: slice | None = None) -> Tensor:
        height = self.shape[0] if rows is None else len(self.order[rows])
        widths = [self.params.sizes[i] for i in indices]
        require_memory(height * sum(widths), self._like)
        result, start = empty((height, sum(widths)), self._like), 0
        for index, width in zip(indices, widths, strict=True):
            if index in self.parts:
                (self.parts[index] if rows is None else self.parts[index][rows]).write(
                    result, start
                )
            else:
                result[:, start : start + width] = 0
            start += width
        return result
