"""Nonlinear conjugate gradient (Polak and Ribière 1969; Gilbert and Nocedal 1992)."""

import math

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine.curvature.closures import Closure
from ravine.curvature.objective import Objective
from ravine.optim.lean import lean_step
from ravine.optim.second_order.base import State
from ravine.optim.second_order.descent import Descent, require_positive
from ravine.optim.second_order.line_search import Line, Trial, line_search


class ConjugateGradient(Descent):
    """d ← −g + max(0, β)·d, with β = gᵀ(g − g_old) / ‖g_old‖² and a close line search.

    It ends in N iterations on an N-dimensional quadratic, and keeps a single vector.

    Args:
        lr: scales the first length that each search tries.
        max_iter: iterations in one `step`; a few suit large mini-batches.
        weight_decay: adds ½·weight_decay·θ² to the loss.
    """

    def __init__(
        self, params: ParamsT, lr: float = 1.0, *, max_iter: int = 1, weight_decay: float = 0.0
    ) -> None:
        require_positive(max_iter=max_iter)
        super().__init__(params, {"lr": lr, "max_iter": max_iter, "weight_decay": weight_decay})

    @lean_step
    def step(self, closure: Closure | Objective) -> Tensor:
        """Run `max_iter` iterations, and return the loss before them."""
        with self._stepping(closure) as (problem, state):
            return self._descend(problem, _Conjugate(state))

    def _search(self, line: Line, start: Trial, length: float) -> Trial:
        """Start where a probe puts the slope's zero, which is exact on a quadratic."""
        first = line(length)
        assert start.slope is not None and first.slope is not None
        if first.value < math.inf and 0 < (rise := first.slope - start.slope) < math.inf:
            secant = line(length * -start.slope / rise)
            first = secant if secant.value <= first.value else first
        return line_search(line, start, first, flatness=0.1)


class _Conjugate:
    """β·d, worked out while both gradients are still of the same batch."""

    def __init__(self, state: State) -> None:
        self.state = state

    def direction(self, gradient: Tensor) -> Tensor | None:
        if "carried" not in self.state:
            return None
        self._direction = self.state["carried"] - gradient
        # Expect the same first-order gain as the last step had.
        return self._direction * (self.state["gain"] / -gradient.dot(self._direction).abs())

    def update(self, step: Tensor, old: Tensor, new: Tensor) -> None:
        direction = self._direction if "carried" in self.state else -old
        unit = old.abs().max()  # so that squares neither overflow nor vanish
        beta = (new / unit).dot((new - old) / unit) / (old / unit).square().sum()
        self.state["carried"] = direction * beta.clamp_min(0)
        self.state["gain"] = float(old.dot(step))

    def forget(self) -> None:
        self.state.pop("carried", None)
