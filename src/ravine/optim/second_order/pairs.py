"""The inverse Hessian of L-BFGS in compact form (Byrd, Nocedal and Schnabel 1994).

With steps S and gradient changes Y as columns, R the upper triangle of SᵀY and D its diagonal,

    Hg = γg + Sb − γYa,  where  a = R⁻¹Sᵀg  and  b = R⁻ᵀ(Da + γYᵀYa − γYᵀg).

That is two passes over the pairs in a few large products, where the two-loop recursion makes four
small calls for each pair.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ravine.optim.second_order.base import State

_CHUNK = 1 << 22  # values; memory for pairs is taken this much at a time


class Pairs:
    """The latest pairs (s, y), in a ring, each scaled so that ‖y‖ = 1.

    R⁻¹ is kept in the ring's order: losing the oldest pair only removes its row and column.
    """

    def __init__(self, state: State, capacity: int, like: Tensor) -> None:
        if len(state.get("inverse", ())) != capacity:
            state = {}
        self.capacity, self.like = capacity, like
        self.chunks: list[Tensor] = list(state.get("chunks", ()))  # rows s₀, y₀, s₁, y₁, ...
        self.count: int = state.get("count", 0)  # of all the pairs there have been
        self._inherited, self._replaced = len(self.chunks), dict[int, tuple[Tensor, Tensor]]()
        square = np.zeros((capacity, capacity))
        self.inverse = _array(state["inverse"]) if state else square
        self.changes = _array(state["changes"]) if state else square.copy()  # YᵀY
        self.diagonal = _array(state["diagonal"]) if state else np.zeros(capacity)
        self.gradient: Tensor | None = state.get("gradient")
        self.products = _array(state["products"]) if state else np.zeros(2 * capacity)

    def state(self) -> State:
        arrays = ("inverse", "changes", "diagonal", "products")
        tensors = {name: self._tensor(getattr(self, name)) for name in arrays}
        return tensors | {"chunks": self.chunks, "count": self.count, "gradient": self.gradient}

    def direction(self, gradient: Tensor) -> Tensor | None:
        """−Hg."""
        if not self.count:
            return None
        if gradient is not self.gradient and (
            self.gradient is None or not gradient.equal(self.gradient)
        ):
            self._project(gradient)
        gamma = self.diagonal[(self.count - 1) % self.capacity]  # sᵀy / yᵀy of the latest pair
        weights = np.empty(2 * self.capacity)
        with np.errstate(all="ignore"):  # an overflow shows in the slope, and resets the memory
            a = self.inverse @ self.products[0::2]
            inner = self.diagonal * a + gamma * (self.changes @ a - self.products[1::2])
            weights[0::2], weights[1::2] = -(inner @ self.inverse), gamma * a
        result, flat, start = gradient * -gamma, self._tensor(weights), 0
        for rows in self._filled():
            result.addmv_(rows.T, flat[start : (start := start + len(rows))])
        return result

    def update(self, step: Tensor, old: Tensor, new: Tensor) -> None:
        change = new - old
        size = float(change.norm())
        curvature = float(step.dot(change)) / size / size if size else 0.0
        if not 0 < curvature < math.inf:
            return
        slot, before = self.count % self.capacity, self.products
        s, y = self._claim(slot)
        torch.mul(step, 1 / size, out=s)
        torch.mul(change, 1 / size, out=y)
        self._project(new)
        with np.errstate(all="ignore"):
            by_change = (self.products - before) / size  # Sᵀy and Yᵀy, with no pass of their own
            self.inverse[slot] = self.inverse[:, slot] = 0
            self.inverse[:, slot] = self.inverse @ by_change[0::2] / -curvature
        self.inverse[slot, slot], self.diagonal[slot] = 1 / curvature, curvature
        self.changes[slot] = self.changes[:, slot] = by_change[1::2]
        self.changes[slot, slot] = 1

    def forget(self) -> None:
        self.count = 0
        for array in self.inverse, self.changes, self.diagonal:
            array.fill(0)

    def undo(self) -> None:
        """Put back the rows of the state that this was made from, which is too large to copy."""
        for rows, values in self._replaced.values():
            rows.copy_(values)

    def _claim(self, slot: int) -> tuple[Tensor, ...]:
        """The two rows for a new pair."""
        self.count += 1
        each = min(max(_CHUNK // (2 * len(self.like)), 4), self.capacity)
        index, place = divmod(slot, each)
        if index == len(self.chunks):
            pairs = min(each, self.capacity - slot)
            self.chunks.append(self.like.new_zeros(2 * pairs, len(self.like)))
        rows = self.chunks[index][2 * place : 2 * place + 2]
        if index < self._inherited and slot not in self._replaced:
            self._replaced[slot] = rows, rows.clone()
        return rows.unbind()

    def _filled(self) -> list[Tensor]:
        if self.count >= self.capacity:
            return self.chunks
        whole, rest = divmod(2 * self.count, len(self.chunks[0]))
        return self.chunks[:whole] + ([self.chunks[whole][:rest]] if rest else [])

    def _project(self, gradient: Tensor) -> None:
        """Sᵀg and Yᵀg."""
        found = torch.cat([rows @ gradient for rows in self._filled()])
        self.gradient, self.products = gradient, np.zeros(2 * self.capacity)
        self.products[: len(found)] = found.cpu().numpy()

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.like.device, self.like.dtype)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy().astype(np.float64)
