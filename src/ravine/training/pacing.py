"""Hessian-free under a budget: a batch that grows, and a step that shrinks."""

from typing import Any

from torch import Tensor

from ravine.optim.second_order.hessian_free import HessianFree
from ravine.training.batches import count, rows
from ravine.training.steppers import ClosureStepper

_FIRST_BATCH, _GROWTH = 512, 4.0
_CURVATURE_SHARE = 0.25


class PacedStepper(ClosureStepper):
    optimizer: HessianFree

    def __init__(self, optimizer: HessianFree, *arguments: Any) -> None:
        super().__init__(optimizer, *arguments)
        self.whole_data = False

    def step(self, progress: float) -> Tensor:
        if self.batch_size is not None or not self.feed.resizable:
            return super().step(progress)
        self.batch = self.feed.take(int(_FIRST_BATCH * _GROWTH**progress))
        if count(self.batch) == self.feed.examples or self.task.loss_fn is None:
            return self.optimizer.step(self.task.closure(self.batch))
        sample = rows(self.batch, slice(max(1, int(_CURVATURE_SHARE * count(self.batch)))))
        return self.optimizer.step(self.task.closure(self.batch), self.task.closure(sample))

    def decay(self, progress: float) -> float:
        """The factor on the step, where the user gives no schedule."""
        return 1.0
