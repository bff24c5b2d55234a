"""What optimizers are raced on."""

import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

USUAL_FIELD = "sgd", "nesterov", "rmsprop", "adam", "muon", "lbfgs", "hf", "lm"


@dataclass
class Setup:
    """A model at its starting point and its data, as the arguments of `ravine.fit`.

    `batch_size` and `clip` are for first-order optimizers; the others choose their own.
    """

    model: nn.Module
    loss_fn: Callable[..., Any] | None = None
    data: Any = None
    validation: Any = None
    forward: Callable[[Any], Any] | None = None
    batch_size: int | None = None
    clip: float | None = None

    @classmethod
    def of(cls, value: Any) -> "Setup":
        """From `(model, loss_fn, data[, validation])`, or a dictionary of the fields."""
        try:
            if not isinstance(value, cls):
                value = cls(**value) if isinstance(value, Mapping) else cls(*value)
        except TypeError:
            value = None
        if value is None or not isinstance(value.model, nn.Module):
            raise ValueError(
                "a problem is (model, loss_fn, data) or (model, loss_fn, data, validation), "
                "with a torch module as its model, "
                f"or a dictionary of {', '.join(cls.__annotations__)}"
            )
        if isinstance(value.data, Iterator) or isinstance(value.validation, Iterator):
            raise ValueError("every run reads the data again, so it cannot be an iterator")
        return value


@dataclass(frozen=True)
class Problem:
    """`build` is called once for each seed, with torch's generator seeded, and gives a `Setup`."""

    name: str
    build: Callable[[], Any]
    description: str = ""
    optimizers: tuple[str, ...] = USUAL_FIELD
    bounds: tuple[float, float, float, float] | None = None  # of a picture of two parameters
    notes: tuple[str, ...] = ()


def from_file(name: str) -> Problem:
    """`file.py:function`. The file is run as Python would run it, but not as the main module."""
    file, _, function = name.rpartition(":")
    path = Path(file)
    spec = importlib.util.spec_from_file_location(f"ravine_problem_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ValueError(f"{path} does not exist")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # so that it finds the files beside it
    _users(lambda: spec.loader.exec_module(module), file)  # type: ignore[union-attr]
    build = getattr(module, function, None)
    if not callable(build):
        raise ValueError(f"{path} has no function {function!r}")
    return Problem(name, lambda: _users(build, name))


def _users(call: Callable[[], Any], name: str) -> Any:
    try:
        return call()
    except Exception as error:
        raise ValueError(f"{name} failed with {type(error).__name__}: {error}") from error
