"""The loop that L-BFGS and conjugate gradient share: a direction from gradients, then a search."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from ravine.curvature.closures import Evaluation
from ravine.curvature.objective import Objective
from ravine.curvature.problem import Problem
from ravine.optim.second_order.base import SecondOrder
from ravine.optim.second_order.line_search import Line, Trial


class Slopes(Problem):
    """A problem that is asked only for gradients. Its closure may call `backward`, as torch's do.

    No graph is kept, so the parameters stay at each trial point until the next, or until `move`.
    """

    twice_differentiable = False
    _left_behind: Tensor | None = None  # the gradient that the closure's own `backward` made

    @contextmanager
    def moved(self, step: Tensor) -> Iterator[Tensor]:
        self._away, self._kept = True, None
        self.params.write(point := self.origin + step)
        yield point

    def _evaluations(self) -> Iterator[Evaluation]:
        if isinstance(self.source, Objective):
            yield from super()._evaluations()
            return
        for p in self.params:
            p.grad = None
        result, gradients = self.source(), [p.grad for p in self.params]
        if any(gradient is not None for gradient in gradients):
            self._left_behind = self.params.join(gradients).detach()
            result = torch.tensor(result, dtype=torch.double) if type(result) is float else result
        yield Evaluation.read(result)

    def _loss_and_gradient(self, evaluation: Evaluation) -> list[Tensor]:
        gradient, self._left_behind = self._left_behind, None
        if gradient is None:
            return super()._loss_and_gradient(evaluation)
        return [evaluation.loss.detach(), gradient]


class Memory(Protocol):
    """What a method has learnt from its steps so far."""

    def direction(self, gradient: Tensor) -> Tensor | None:
        """A step of about the right length, or None while nothing is known."""

    def update(self, step: Tensor, old: Tensor, new: Tensor) -> None:
        """Learn from a step, and from the gradients before and after it."""

    def forget(self) -> None: ...


class Descent(SecondOrder):
    """Up to `max_iter` line searches a step.

    `lr` scales the first trial of each. Where groups differ in it, the method runs on variables
    rescaled by its square root, as gradient descent with those rates does.
    """

    _problem_type = Slopes

    def _search(self, line: Line, start: Trial, length: float) -> Trial:
        raise NotImplementedError

    def _finished(self, first: Trial, before: Trial, after: Trial, point: Tensor) -> bool:
        return False

    def _descend(self, problem: Problem, memory: Memory) -> Tensor:
        options, rates, loss = self._options, self._rates(problem.params), problem.loss
        length = float(rates.max()) if isinstance(rates, Tensor) else rates
        units = (rates / length).sqrt() if isinstance(rates, Tensor) else None
        evaluations = 1

        def scaled(vector: Tensor) -> Tensor:
            return vector if units is None else vector * units

        def line(t: float) -> Trial:
            nonlocal evaluations
            evaluations += 1
            value, gradient = problem.gradient_at(scaled(_times(t, direction)))
            gradient = scaled(gradient)
            return Trial(t, value, float(gradient.dot(direction)), gradient)

        first = here = Trial(0.0, problem.value, None, scaled(problem.gradient))
        remaining = options["max_iter"] if length else 0
        while remaining:
            g = here.gradient
            assert g is not None
            learnt = memory.direction(g)
            direction = _steepest(g) if learnt is None else learnt
            start = Trial(0.0, here.value, slope := float(g.dot(direction)), g)
            found = self._search(line, start, length) if -math.inf < slope < 0 else start
            if not found.length:
                if learnt is None or not g.any():
                    break
                memory.forget()
                continue
            assert found.gradient is not None
            step = _times(found.length, direction)
            problem.origin = problem.origin + scaled(step)
            memory.update(step, g, found.gradient)
            spent = evaluations >= (options.get("max_eval") or math.inf)
            done = spent or self._finished(first, here, found, problem.origin)
            here, remaining = found, 0 if done else remaining - 1
        problem.move(problem.origin.new_zeros(()))
        return loss


def _times(length: float, direction: Tensor) -> Tensor:
    return direction if length == 1 else length * direction


def _steepest(gradient: Tensor) -> Tensor:
    """A step of unit length, whatever the scale of the loss."""
    gradient = gradient / gradient.abs().max()
    return gradient.div_(-gradient.norm())


def require_positive(**options: int | None) -> None:
    for name, value in options.items():
        if value is not None and not (value >= 1 and value == int(value)):
            raise ValueError(f"{name} must be a whole number of at least 1, got {value}")
