"""Learning-rate schedules by name, on torch's schedulers."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ravine.training.history import History

Schedule = str | Callable[[float], float] | LRScheduler | None

_WARM_UP = 0.05

# The factor on the rate, given the share of the budget spent: a budget may be in seconds.
_FACTORS: dict[str, Callable[[float], float]] = {
    "constant": lambda spent: 1.0,
    "step": lambda spent: 1.0 if spent < 0.5 else 0.1 if spent < 0.75 else 0.01,
    "inverse-time": lambda spent: 1 / (1 + 9 * spent),
    "linear": lambda spent: 1 - spent,
    "cosine": lambda spent: (1 + math.cos(math.pi * spent)) / 2,
    "warmup-decay": lambda spent: min(0.01 + spent / _WARM_UP, (1 - spent) / (1 - _WARM_UP), 1),
}
SCHEDULES = (*_FACTORS, "plateau")


@contextmanager
def scheduled(
    schedule: Schedule, optimizer: Optimizer, history: History
) -> Iterator[LRScheduler | None]:
    """A schedule made here lasts for this run, and leaves the rates as it found them."""
    if schedule is None or isinstance(schedule, LRScheduler):
        if schedule is not None and schedule.optimizer is not optimizer:
            raise ValueError("the scheduler belongs to another optimizer: pass fit that one")
        yield schedule
        return
    rates = [float(group["lr"]) for group in optimizer.param_groups]
    try:
        yield _scheduler(schedule, optimizer, history)
    finally:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
            group.pop("initial_lr", None)


def _scheduler(
    schedule: str | Callable[[float], float], optimizer: Optimizer, history: History
) -> LRScheduler:
    if schedule == "plateau":
        return ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    factor = _FACTORS.get(schedule) if isinstance(schedule, str) else schedule
    if not callable(factor):
        raise ValueError(f"unknown schedule {schedule!r}; choose from {', '.join(SCHEDULES)}")
    return LambdaLR(optimizer, lambda _: factor(history.progress))
