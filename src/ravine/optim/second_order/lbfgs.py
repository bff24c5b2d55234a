"""Limited-memory BFGS (Liu and Nocedal 1989)."""

import math
from typing import Literal

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ravine.curvature.closures import Closure
from ravine.curvature.objective import Objective
from ravine.optim.lean import lean_step
from ravine.optim.second_order.descent import Descent, require_positive
from ravine.optim.second_order.line_search import Line, Trial, line_search
from ravine.optim.second_order.pairs import Pairs


class LBFGS(Descent):
    """A low-rank inverse Hessian from recent steps and gradient changes, with a Wolfe search.

    It takes the arguments of `torch.optim.LBFGS`, and either kind of closure: torch's, which calls
    `backward`, or one that only returns the loss.

    Args:
        lr: the first length that each search tries.
        max_iter: iterations in one `step`.
        max_eval: no iteration starts after so many evaluations; by default 1.25·max_iter.
        tolerance_grad: a step ends once the gradient has fallen to this share of its first size,
            and of |loss| / |θ|.
        tolerance_change: a step ends once an iteration gains no more than this share of the loss,
            and of the step's gain so far.
        history_size: how many pairs to keep, each twice the size of the model.
        line_search_fn: None takes every step of length `lr` at which the loss is finite.
        weight_decay: adds ½·weight_decay·θ² to the loss.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: Literal["strong_wolfe"] | None = "strong_wolfe",
        *,
        weight_decay: float = 0.0,
    ) -> None:
        require_positive(max_iter=max_iter, max_eval=max_eval, history_size=history_size)
        if line_search_fn not in ("strong_wolfe", None):
            raise ValueError(f"line_search_fn is 'strong_wolfe' or None, got {line_search_fn!r}")
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults)

    @lean_step
    def step(self, closure: Closure | Objective) -> Tensor:
        """Run up to `max_iter` iterations, and return the loss before them."""
        with self._stepping(closure) as (problem, state):
            capacity = int(self._options["history_size"])
            pairs = Pairs(state.get("pairs", {}), capacity, problem.origin)
            try:
                loss = self._descend(problem, pairs)
            except BaseException:
                pairs.undo()
                raise
            state["pairs"] = pairs.state()
            return loss

    def _search(self, line: Line, start: Trial, length: float) -> Trial:
        first = line(length)
        fixed = self._options["line_search_fn"] is None
        if fixed and first.slope is not None and math.isfinite(first.value + first.slope):
            return first
        return line_search(line, start, first)

    def _finished(self, first: Trial, before: Trial, after: Trial, point: Tensor) -> bool:
        assert first.gradient is not None and after.gradient is not None
        options, value = self._options, abs(after.value)
        gains = abs(before.value - after.value), abs(first.value - after.value)
        if gains[0] < options["tolerance_change"] * min(value, gains[1]):
            return True
        tolerance, size = options["tolerance_grad"], _largest(after.gradient)
        return (
            size <= tolerance * _largest(first.gradient)
            and size * _largest(point) <= tolerance * value
        )


def _largest(vector: Tensor) -> float:
    return float(vector.abs().max())
