"""Who takes part in a race."""

import inspect
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ravine import optim
from ravine.compare.problem import Setup
from ravine.optim.second_order.base import SecondOrder
from ravine.training import SCHEDULES

_SELF_TUNING = "HessianFree", "LevenbergMarquardt", "LBFGS", "ConjugateGradient", "Newton"
_SCHEDULE = "warmup-decay"


@dataclass(frozen=True)
class Entrant:
    """An optimizer, and the way that it is run.

    `optimizer` is one of `optim.NAMES`, the name of a class in `torch.optim`, or any class or
    function that takes parameters and `lr`. Its rate is tuned, unless `options` fix it.
    """

    optimizer: Any
    options: dict[str, Any] = field(default_factory=dict)
    batch_size: int | str | None = None
    schedule: str | None = None
    label: str = ""

    @property
    def name(self) -> str:
        if self.label:
            return self.label
        parts = [self.optimizer if self._named else _callable_name(self.optimizer)]
        parts += [f"{key}={value}" for key, value in self.options.items()]
        parts += [f"batch {self.batch_size}"] if self.batch_size else []
        return ", ".join(parts + ([self.schedule] if self.schedule else []))

    @cached_property
    def example(self) -> torch.optim.Optimizer:
        """An instance, to read its kind and defaults from."""
        with torch.random.fork_rng([]):
            return self.create(nn.Linear(2, 2, bias=False), None if self._has_rate else 1e-3)

    @property
    def self_tuning(self) -> bool:
        return type(self.example).__name__ in _SELF_TUNING

    @property
    def tuned(self) -> bool:
        return not self.self_tuning and "lr" not in self.options

    def create(self, model: nn.Module, lr: float | None) -> torch.optim.Optimizer:
        options = ({} if lr is None else {"lr": lr}) | self.options
        if self._named:
            return optim.create(self.optimizer, model, **options)
        return self.optimizer(
            model if self.optimizer is optim.Muon else model.parameters(), **options
        )

    def arguments(self, setup: Setup) -> dict[str, Any]:
        """For `fit`, besides the optimizer."""
        options: dict[str, Any] = {"batch_size": self.batch_size, "schedule": self.schedule}
        if not self.self_tuning:
            options["schedule"] = self.schedule or _SCHEDULE
            options["batch_size"] = self.batch_size or setup.batch_size
            options["clip"] = None if isinstance(self.example, SecondOrder) else setup.clip
        return {key: value for key, value in options.items() if value is not None}

    def code(self, setup: Setup, lr: float | None, seconds: float) -> str:
        """The call that repeats this entrant's runs."""
        options = ({} if lr is None else {"lr": lr}) | self.options
        if self._named and options.keys() <= {"lr"}:
            chosen = f"{self.optimizer!r}{_keywords(options)}"
        elif self._named:
            chosen = f"ravine.optim.create({self.optimizer!r}, model{_keywords(options)})"
        else:
            chosen = f"{_path(self.optimizer)}(model.parameters(){_keywords(options)})"
        given = "loss_fn, data" if setup.forward is None else "forward=forward"
        given += ", data=data" if setup.forward is not None and setup.data is not None else ""
        rest = _keywords(self.arguments(setup) | {"seconds": float(f"{seconds:.2g}")})
        best = "" if setup.validation is None else ", validation=validation, keep_best=True"
        return f"ravine.fit(model, {given}, optimizer={chosen}{rest}{best})"

    @property
    def _named(self) -> bool:
        return isinstance(self.optimizer, str)

    @property
    def _has_rate(self) -> bool:
        """Whether the optimizer has a default for its rate."""
        lr = None if self._named else inspect.signature(self.optimizer).parameters.get("lr")
        return lr is None or lr.default is not inspect.Parameter.empty


def field_of(
    optimizers: Iterable[Any], batch_sizes: Sequence[int | str], schedules: Sequence[str]
) -> list[Entrant]:
    """Each optimizer with each batch size and each schedule."""
    for size in batch_sizes:
        if size != "full" and not (isinstance(size, int) and size > 0):
            raise ValueError(f"a batch size is a positive whole number or 'full', not {size!r}")
    if unknown := set(schedules) - set(SCHEDULES):
        raise ValueError(f"unknown schedule {unknown.pop()!r}; choose from {', '.join(SCHEDULES)}")
    entrants: dict[str, Entrant] = {}
    ways = list(itertools.product(batch_sizes or [0], schedules or [""]))
    for each, (size, schedule) in itertools.product(map(_entrant, optimizers), ways):
        each = replace(each, batch_size=size or each.batch_size, schedule=schedule or each.schedule)
        if entrants.setdefault(each.name, each) != each:
            each = replace(each, label=f"{each.name} ({len(entrants) + 1})")
            entrants[each.name] = each
    if not entrants:
        raise ValueError("name at least one optimizer")
    return list(entrants.values())


def _entrant(given: Any) -> Entrant:
    entrant = given if isinstance(given, Entrant) else Entrant(given)
    if isinstance(entrant.optimizer, torch.optim.Optimizer):
        raise ValueError("each run needs an optimizer of its own: enter the class, not an instance")
    if not isinstance(entrant.optimizer, str):
        return entrant
    name = entrant.optimizer.strip().lower().replace("_", "-")
    if name in optim.NAMES:
        return replace(entrant, optimizer=name)
    torchs = {
        key.lower(): value for key, value in vars(torch.optim).items() if isinstance(value, type)
    }
    if found := torchs.get(name.removeprefix("torch.").removeprefix("optim.")):
        return replace(entrant, optimizer=found)
    raise ValueError(
        f"unknown optimizer {entrant.optimizer!r}; choose from {', '.join(optim.NAMES)}, "
        "or a class of torch.optim such as RAdam"
    )


def _callable_name(function: Any) -> str:
    function = getattr(function, "func", function)  # of a partial
    name = getattr(function, "__name__", type(function).__name__)
    return f"torch.{name}" if getattr(torch.optim, name, None) is function else name


def _path(function: Any) -> str:
    name = getattr(function, "__name__", "")
    for prefix, module in ("torch.optim", torch.optim), ("ravine.optim", optim):
        if getattr(module, name, None) is function:
            return f"{prefix}.{name}"
    return name if name.isidentifier() else "make_optimizer"


def _keywords(options: dict[str, Any]) -> str:
    return "".join(f", {key}={value!r}" for key, value in options.items())
