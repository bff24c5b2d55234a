"""Hessian-free under a budget: a batch that grows, and a step that shrinks.

Early on a rough direction is as good as an exact one, and small batches give many for the time.
Near the end their noise is all that is left, and both measures lower it.
"""

from typing import Any

from torch import Tensor

from ravine.optim.second_order.hessian_free import HessianFree
from ravine.optim.second_order.noise import NOISY
from ravine.training.batches import Batches, Examples, Exhausted, Joined, Restarted
from ravine.training.steppers import ClosureStepper

FIRST_BATCH = 256  # examples
GROWTH = 16.0  # of the batch, over the whole budget


class PacedStepper(ClosureStepper):
    optimizer: HessianFree
    _noisy = False

    def step(self, progress: float) -> Tensor:
        self.batch = self.draw() if self.batch_size else self._grown(GROWTH**progress)
        loss = self.optimizer.step(self.task.closure(self.batch))
        report = self.optimizer.last_step
        self._noisy = report is not None and report.noise >= NOISY
        return loss

    def decay(self, progress: float) -> float:
        """The factor on the step, where the user gives no schedule. Exact steps stay whole."""
        return 1 - progress if self._noisy else 1.0

    def state_dict(self) -> dict[str, Any]:
        return {"_noisy": self._noisy}

    def _grown(self, factor: float) -> Any:
        feed = self.feed
        if isinstance(feed, Examples):
            return feed.take(_even_share(feed, FIRST_BATCH * factor))
        if isinstance(feed, Batches) and self.task.loss_fn is not None:
            return _joined(feed, round(factor))
        return feed.take(round(FIRST_BATCH * factor))


def _even_share(feed: Examples, size: float) -> int | None:
    """About `size` examples, so that the epoch ends on no sliver; None once it is near them all."""
    if 2 * size >= feed.examples:
        return None
    left = round((1 - feed.epochs % 1) * feed.examples)
    return left // max(1, round(left / size))


def _joined(feed: Batches, count: int) -> Joined:
    if feed.length and 2 * count >= feed.length:
        return feed.take_all()
    batches = [feed.take()]
    try:
        while len(batches) < count:
            batches.append(feed.take())
    except (Exhausted, Restarted):
        pass  # the step takes what there was
    return Joined(batches)
