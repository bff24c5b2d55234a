"""`fit`: check the arguments, and put a run together."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ravine import optim, ranks
from ravine.optim.second_order.base import SecondOrder
from ravine.training.batches import Batches, feed_of
from ravine.training.budget import Budget
from ravine.training.history import History, Interrupted
from ravine.training.pacing import PacedStepper
from ravine.training.randomness import seeded
from ravine.training.run import Run
from ravine.training.schedules import Schedule, scheduled
from ravine.training.steppers import BatchSize, ClosureStepper, Stepper
from ravine.training.task import Task


def fit(
    model: nn.Module | Iterable[Tensor],
    loss_fn: Callable[[Any, Any], Any] | None = None,
    data: Any = None,
    *,
    forward: Callable[[Any], Any] | None = None,
    optimizer: str | Optimizer = "adam",
    lr: float | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    batch_size: BatchSize = None,
    shuffle: bool = True,
    schedule: Schedule = None,
    clip: float | None = None,
    validation: Any = None,
    validate_every: int | None = None,
    keep_best: bool = False,
    callback: Callable[[History], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    progress: bool | None = None,
) -> History:
    """Train `model` in place until the budget is spent.

    >>> history = fit(model, nn.MSELoss(), (x, y), optimizer="hf", seconds=30)
    >>> history = fit(model, forward=residuals, optimizer="lm", steps=200)

    Args:
        model: A module or, with `forward`, bare parameters.
        loss_fn: The shorthand for a `forward` of `loss_fn(model(x), y)`.
        data: A tuple of tensors or arrays with examples along the first axis, an iterable of
            batches, a function that draws a batch of n examples, or nothing.
        forward: Takes a batch (None without data) and returns what a closure does: the loss,
            `(loss, outputs)` or `(loss, outputs, hidden_states)`. Second-order optimizers call it
            several times on one batch, so carry state from batch to batch in `callback`.
        optimizer: An instance, or one of `optim.NAMES`.
        lr: The learning rate of an optimizer given by name.
        epochs: A budget in passes over the data. Of several budgets, the first spent ends the run.
        steps: A budget in optimizer steps.
        seconds: A budget in wall time, with validation and without compilation.
        batch_size: Examples a step, or "full". The default suits the optimizer: 64 for first-order
            ones, a growing batch for Hessian-free, all the data for the direct methods.
        shuffle: Whether tensors are taken in a new random order every epoch.
        schedule: One of `SCHEDULES`, a function from the share of the budget spent to a factor on
            the rate, or a torch scheduler, which is stepped after every step.
        clip: The largest norm of the whole gradient.
        validation: Data in the form of `data`, or a function of no arguments that returns a loss.
        validate_every: Steps between validations. By default one follows each epoch of a budget in
            epochs, and each twentieth of any other.
        keep_best: End with the weights that had the lowest validation loss.
        callback: Called with the history after each step. A true result stops the run.
        checkpoint: A file that is saved every 30 s, on Ctrl-C and at the end. If it exists, the
            run goes on from it, and the budget includes what was spent before.
        seed: Seeds torch's generators for this run only.
        progress: Whether to show a bar on stderr; by default, only on a terminal.

    Under `torchrun`, every rank makes the same call, and they share the work.
    A run that diverges stops with its last good weights and a warning.
    """
    ranks.join()
    budget = Budget(epochs, steps, seconds)
    _check(batch_size, validate_every, clip)
    if keep_best and validation is None:
        raise ValueError("keep_best needs validation data")
    if loss_fn is not None and data is None:
        raise ValueError("loss_fn needs data; without any, use forward")
    if loss_fn is not None and isinstance(data, list) and all(map(torch.is_tensor, data[:1])):
        data = tuple(data)  # batches would be pairs, so this is [x, y]
    if not isinstance(model, nn.Module):
        model = [model] if isinstance(model, Tensor) else list(model)
    optimizer = _optimizer(optimizer, model, lr)
    like = optimizer.param_groups[0]["params"][0]
    task = Task(model, like.device, loss_fn, forward)
    feed = feed_of(data, like, batch_size if isinstance(batch_size, int) else None, shuffle)
    if batch_size is not None and isinstance(feed, Batches) and feed.batches is data:
        raise ValueError("the data is in batches already: leave out batch_size")
    stepper = _stepper_type(optimizer)(optimizer, task, feed, batch_size, clip)
    if schedule is None and isinstance(stepper, PacedStepper):
        schedule = stepper.decay

    history, path = History(), None if checkpoint is None else Path(checkpoint)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
    validate = _validator(validation, task, like)
    with seeded(seed, like.device), scheduled(schedule, optimizer, history) as scheduler:
        options = validate, validate_every, keep_best, callback, path
        try:
            with torch.enable_grad():
                Run(stepper, budget, history, scheduler, *options).train(progress)
        except KeyboardInterrupt:
            history.stop_reason = "interrupted"
            raise Interrupted(history) from None
    return history


def _check(batch_size: BatchSize, validate_every: int | None, clip: float | None) -> None:
    counts = {"batch_size": None if batch_size == "full" else batch_size}
    for name, value in (counts | {"validate_every": validate_every}).items():
        if value is not None and not (hasattr(value, "__index__") and int(value) > 0):
            raise ValueError(f"{name} must be a positive whole number, not {value!r}")
    if clip is not None and not clip > 0:
        raise ValueError(f"clip must be positive, not {clip}")


def _optimizer(optimizer: str | Optimizer, model: Any, lr: float | None) -> Optimizer:
    if isinstance(optimizer, str):
        return optim.create(optimizer, model, **({} if lr is None else {"lr": lr}))
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"optimizer must be a name or an instance, not {optimizer!r}")
    if lr is not None:
        raise ValueError("lr is for an optimizer given by name; an instance has its own")
    return optimizer


def _stepper_type(optimizer: Optimizer) -> Callable[..., Stepper]:
    if isinstance(optimizer, optim.HessianFree):
        return PacedStepper
    return ClosureStepper if isinstance(optimizer, SecondOrder) else Stepper


def _validator(validation: Any, task: Task, like: Tensor) -> Callable[[], float] | None:
    if validation is None or callable(validation):
        return validation
    if isinstance(validation, Iterator):
        validation = list(validation)
    return partial(task.mean_loss, feed_of(validation, like, shuffle=False))
