"""The training loop."""

import math
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ravine import ranks
from ravine.curvature.closures import tensors
from ravine.training import checkpoint
from ravine.training.batches import Exhausted, Restarted
from ravine.training.budget import Budget, Clock
from ravine.training.history import History, Interrupted, Validation
from ravine.training.randomness import Randomness
from ravine.training.steppers import Stepper, is_wrapped
from ravine.training.watching import deferred_interrupts, progress_bar

_VALIDATIONS = 20  # in a run whose budget is not in epochs
_SNAPSHOT_STEPS = 64
_CHECKPOINT_SECONDS = 30.0


class Snapshot(checkpoint.Tensors):
    """A copy of the weights at the lowest loss that it was offered."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__(weights)
        self.loss, self.step = math.inf, 0
        self.values: list[Tensor] = []

    def copy(self) -> list[Tensor]:
        return super().state_dict()

    def offer(self, loss: float, step: int, values: list[Tensor] | None = None) -> None:
        if loss < self.loss:
            self.loss, self.step, self.values = loss, step, values or self.copy()

    def restore(self) -> None:
        if self.values:
            super().load_state_dict(self.values)

    def state_dict(self) -> Any:
        return {"loss": self.loss, "step": self.step, "values": self.values}

    def load_state_dict(self, state: Any) -> None:
        vars(self).update(state)


@dataclass
class Run:
    stepper: Stepper
    budget: Budget
    history: History
    scheduler: LRScheduler | None
    validate: Callable[[], float] | None
    validate_every: int | None
    keep_best: bool
    callback: Callable[[History], Any] | None
    path: Path | None

    def __post_init__(self) -> None:
        model = self.stepper.task.model
        buffers = list(model.buffers()) if isinstance(model, nn.Module) else []
        self._good = Snapshot(self.stepper.params + buffers)
        self._best = Snapshot(self.stepper.params + buffers)
        self._interrupted = False
        self._checked_at = 0  # the step of the last validation
        if not is_wrapped(model):
            ranks.copy_from_first(self._good.tensors)
        found = ranks.gather(bool(self.path and self.path.exists()))
        if any(found) != all(found):
            raise ValueError(f"only some ranks can see {self.path}: put it where all can read it")
        if self.path and all(found):
            checkpoint.load(self.path, self._parts())
            self._checked_at = self.history.steps
        self._clock = Clock(self.history.elapsed)

    def train(self, progress: bool | None) -> None:
        history = self.history
        saved_at = history.elapsed
        with (
            self._clock.listening(),
            deferred_interrupts(self.path is not None) as interrupt,
            progress_bar(history, False if ranks.index() else progress) as redraw,
        ):
            self._interrupt = interrupt
            history.stop_reason = self._measure()
            while not history.stop_reason:
                history.stop_reason = self._iterate()
                redraw()
                if self._interrupted and not history.stop_reason:
                    history.stop_reason = "interrupted"
                elif self.path and history.elapsed - saved_at > _CHECKPOINT_SECONDS:
                    saved_at = history.elapsed
                    self._save()
            self._finish()

    def _iterate(self) -> str:
        """One step and what follows it. Returns the reason to stop, if there is one."""
        before = self._milestone()
        try:
            if not self._step():
                return "diverged"
        except Exhausted:
            return "data"
        except Restarted:
            reason = self._measure()
        else:
            reason = self._measure()
            if self.scheduler and not isinstance(self.scheduler, ReduceLROnPlateau):
                self.scheduler.step()
            reason = self._call_back() or reason
        if self._milestone() != before:
            self._check()
        return reason

    def _call_back(self) -> str:
        answer = self.callback and self.callback(self.history)
        stop, interrupted = map(any, ranks.each(bool(answer), self._interrupt.is_set()))
        self._interrupted = interrupted
        return "" if not stop else answer if isinstance(answer, str) and answer else "callback"

    def _step(self) -> bool:
        """Whether the loss was finite. The weights that a loss belongs to are those before it."""
        history = self.history
        due = history.steps % _SNAPSHOT_STEPS == 0 or not self._good.values
        weights = self._good.copy() if due else None
        rate = self.stepper.optimizer.param_groups[0].get("lr", 1.0)
        loss = float(self.stepper.step(history.progress))
        if not math.isfinite(loss):
            self._good.values = self._good.values or weights or []
            return False
        if weights:
            self._good.offer(loss, history.steps, weights)
        history.loss.append(loss)
        history.lr.append(float(rate))
        history.seconds.append(self._clock())
        return True

    def _measure(self) -> str:
        """Update the progress, and name the limit that was reached, if one was."""
        history = self.history
        epochs, seconds = ranks.each(self.stepper.feed.epochs, history.elapsed)
        history.epochs = min(epochs)  # all ranks must come to the same decisions
        history.seconds[-1:] = [max(seconds)] * bool(history.seconds)
        spent, name = self.budget.spent(
            epochs=history.epochs, steps=history.steps, seconds=history.elapsed
        )
        history.progress = min(spent, 1.0)
        return name if spent >= 1 else ""

    def _milestone(self) -> int:
        if self.validate_every:
            return self.history.steps // self.validate_every
        if self.budget.epochs:
            return int(self.history.epochs)
        return int(self.history.progress * _VALIDATIONS + 1e-9)

    def _check(self) -> None:
        """Validate, and tell a scheduler that waits for a plateau."""
        history = self.history
        if history.steps == self._checked_at:
            return
        if self.validate:
            with self.stepper.task.evaluating():
                loss = statistics.fmean(ranks.each(float(self.validate()))[0])
            history.validation.append(Validation(history.steps, self._clock(), loss))
            if self.keep_best:
                self._best.offer(loss, history.steps)
        else:
            loss = history.recent_loss(history.steps - self._checked_at)
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(loss)
        self._checked_at = history.steps

    def _finish(self) -> None:
        history = self.history
        if history.stop_reason == "interrupted":
            self._save()
            raise Interrupted(history)
        if history.stop_reason == "diverged" or not _finite(self.stepper.params):
            self._roll_back()
        else:
            self._check()
            self._save()
        self._best.restore()

    def _roll_back(self) -> None:
        history = self.history
        self._good.restore()
        self.stepper.optimizer.state.clear()
        history.stop_reason = "diverged"
        if not _finite(tensors(self.stepper.batch)):
            raise ValueError(f"the batch at step {history.steps + 1} holds NaN or infinity")
        if not history.steps:
            raise ValueError("the first loss is NaN or infinite: look at the model and the loss")
        warnings.warn(
            f"training diverged after step {history.steps}, so the weights are back at those of "
            f"step {self._good.step}; try a lower learning rate, or clip",
            RuntimeWarning,
            stacklevel=5,
        )

    def _save(self) -> None:
        if self.path and self.history.stop_reason != "diverged" and _finite(self.stepper.params):
            parts = self._parts()
            checkpoint.save(self.path, parts, parts.keys() & {"buffers", "data", "randomness"})

    def _parts(self) -> dict[str, checkpoint.Stateful]:
        stepper, model = self.stepper, self.stepper.task.model
        parts: dict[str, Any] = {
            "model": model if isinstance(model, nn.Module) else None,
            "buffers": checkpoint.Buffers(model) if isinstance(model, nn.Module) else None,
            "loose parameters": checkpoint.Tensors(_outside(model, stepper.params)),
            "optimizer class": checkpoint.Same(type(stepper.optimizer).__name__),
            "optimizer": stepper.optimizer,
            "schedule": self.scheduler,
            "pace": stepper,
            "history": self.history,
            "best weights": self._best,
            "data": stepper.feed,
            "randomness": Randomness(stepper.task.device),  # last: the data may draw
        }
        return {name: part for name, part in parts.items() if part is not None}


def _outside(model: Any, params: list[Tensor]) -> list[Tensor]:
    inside = set(model.parameters()) if isinstance(model, nn.Module) else set()
    return [param for param in params if param not in inside]


def _finite(values: Any) -> bool:
    return all(torch.isfinite(value).all() for value in values if not value.is_sparse)
