"""How long a run may last, and the clock that times it."""

import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any

from numba.core import event


@dataclass(frozen=True)
class Budget:
    """A run ends at the first of the limits that it is given."""

    epochs: float | None = None
    steps: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        if not self.limits:
            raise ValueError("give a budget: epochs, steps or seconds")
        for name, limit in self.limits.items():
            if not (isinstance(limit, Real) and 0 < limit < math.inf):
                raise ValueError(f"{name} must be a positive number, not {limit!r}")

    @property
    def limits(self) -> dict[str, float]:
        return {name: limit for name, limit in vars(self).items() if limit is not None}

    def spent(self, **used: float) -> tuple[float, str]:
        """The share that is spent of the nearest limit, and that limit's name."""
        return max((used[name] / limit, name) for name, limit in self.limits.items())


class Clock(event.Listener):
    """Wall time that stands still while Numba or `torch.compile` compiles or loads a kernel."""

    def __init__(self, elapsed: float = 0.0) -> None:
        self.set(elapsed)
        self._thread = threading.get_ident()
        self._depth, self._stopped_at = 0, 0.0

    def __call__(self) -> float:
        return time.perf_counter() - self._zero

    def set(self, elapsed: float) -> None:
        self._zero = time.perf_counter() - elapsed

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(event.install_listener("numba:compiler_lock", self))
            if dynamo := sys.modules.get("torch._dynamo"):
                handler = dynamo.callback_handler
                start = handler.register_start_callback(self.on_start)
                stack.callback(handler.remove_start_callback, start)
                end = handler.register_end_callback(self.on_end)
                stack.callback(handler.remove_end_callback, end)
            yield

    def on_start(self, _: Any = None) -> None:
        if threading.get_ident() == self._thread:
            self._depth += 1
            if self._depth == 1:
                self._stopped_at = time.perf_counter()

    def on_end(self, _: Any = None) -> None:
        if threading.get_ident() == self._thread:
            self._depth -= 1
            if self._depth == 0:
                self._zero += time.perf_counter() - self._stopped_at
