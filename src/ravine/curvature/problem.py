"""A closure or an Objective as a fixed function of the parameters, for the length of a step."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from ravine import ranks
from ravine.curvature.closures import Closure, Evaluation, Parts, average
from ravine.curvature.objective import Objective
from ravine.curvature.parameters import Parameters
from ravine.curvature.replay import Replay


class Problem:
    """f(θ) = loss + ½ Σ decay·θ², around the point where the parameters now stand.

    A `step` is a flat vector measured from that point, the `origin`. Where there is a single
    batch, its graph at the origin is built once and kept.
    """

    twice_differentiable = True  # a subclass that needs only gradients can use torch's own kernels

    def __init__(
        self, source: Closure | Objective, params: Iterable[Tensor], decay: Tensor | None = None
    ) -> None:
        if not callable(source):
            raise ValueError(f"expected a closure or an Objective, got {type(source).__name__}")
        self.source, self.decay = source, decay
        self.params = params if isinstance(params, Parameters) else Parameters(params)
        self.replay = Replay(self.params.device, self.twice_differentiable)
        self.origin = self.params.read()
        shared = isinstance(source, Objective) and ranks.count() > 1
        self.pool = ranks.Pool(self.params.device) if shared else None
        self._kept: Evaluation | None = None
        self._away = False

    @property
    def whole(self) -> bool:
        """Whether one forward pass in this process is all of the data."""
        return self.pool is None and self.single_batch

    @property
    def single_batch(self) -> bool:
        if not isinstance(self.source, Objective):
            return True
        return isinstance(self.source.batches, Sequence) and len(self.source.batches) == 1

    def evaluate(self) -> Evaluation:
        """The forward pass of a single batch, where the parameters stand."""
        if self._kept is not None and not self._away:
            return self._kept
        with self.replay():
            (evaluation,) = self._evaluations()
        if not self._away:
            self._kept = evaluation
        return evaluation

    def average(self, measure: Callable[[Evaluation], Parts]) -> Parts:
        """`measure` of all the data, where the parameters stand."""
        if self.single_batch:
            evaluation = self.evaluate()
            with torch.enable_grad():
                return (
                    average([evaluation], measure, self.pool) if self.pool else measure(evaluation)
                )
        with self.replay():
            return average(self._evaluations(), measure, self.pool)

    @property
    def loss(self) -> Tensor:
        """The closure's own loss at the origin, without weight decay."""
        return self.evaluate().loss.detach() if self.whole else self._first_order[0]

    @cached_property
    def value(self) -> float:
        """f at the origin."""
        if not math.isfinite(loss := float(self.loss)):
            raise ValueError(f"the loss is {loss}: look for NaN or infinity in the data and model")
        return loss + self._penalty(self.origin)

    @cached_property
    def gradient(self) -> Tensor:
        """∇f at the origin."""
        gradient = self._with_decay(self._first_order[1], self.origin)
        if not math.isfinite(self.value + float(gradient.abs().max())):
            raise ValueError("the loss is finite, but its gradient holds NaN or infinity")
        return gradient

    def value_at(self, step: Tensor, observe: Callable[[Evaluation], None] | None = None) -> float:
        """f after a trial step, showing each batch to `observe`. NaN reads as infinity."""

        def measure(evaluation: Evaluation) -> list[Tensor]:
            if observe is not None:
                observe(evaluation)
            return [evaluation.loss.detach()]

        with self.moved(step) as point:
            (loss,) = self.average(measure)
        return _finite_or_infinite(float(loss) + self._penalty(point))

    def gradient_at(self, step: Tensor) -> tuple[float, Tensor]:
        """f and ∇f after a trial step."""
        with self.moved(step) as point:
            loss, gradient = self.average(self._loss_and_gradient)
        value = _finite_or_infinite(float(loss) + self._penalty(point))
        return value, self._with_decay(gradient, point)

    @contextmanager
    def moved(self, step: Tensor) -> Iterator[Tensor]:
        """Stand at origin + step for a while."""
        point = self.origin + step
        try:
            self._away = True
            self.params.write(point)
            yield point
        finally:
            self._away = False
            self.params.write(self.origin)

    def move(self, step: Tensor) -> None:
        """Take a step for good, making its end the new origin."""
        self.origin = self.origin + step
        self.params.write(self.origin)
        torch.autograd.graph.increment_version(self.params)
        self._kept = None
        for name in ("value", "gradient", "_first_order"):
            vars(self).pop(name, None)

    @cached_property
    def _first_order(self) -> list[Tensor]:
        return self.average(self._loss_and_gradient)

    def _loss_and_gradient(self, evaluation: Evaluation) -> list[Tensor]:
        loss, keep = evaluation.loss, self.twice_differentiable  # compiled graphs cannot be kept
        parts = self.params.grad([loss], keep=keep) if loss.requires_grad else []
        if all(part is None for part in parts):
            raise ValueError("the loss does not depend on the parameters: was it detached?")
        return [loss.detach(), self.params.join(parts)]

    def _evaluations(self) -> Iterator[Evaluation]:
        if isinstance(self.source, Objective):
            yield from map(self.source.evaluate, self.source.batches)
        else:
            yield Evaluation.read(self.source())

    def _penalty(self, point: Tensor) -> float:
        return 0.0 if self.decay is None else 0.5 * float(point.dot(self.decay * point))

    def _with_decay(self, gradient: Tensor, point: Tensor) -> Tensor:
        return gradient if self.decay is None else gradient.addcmul(self.decay, point)


def _finite_or_infinite(value: float) -> float:
    return value if math.isfinite(value) else math.inf
