"""What a run of `fit` records."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS = 1000  # in a plotted curve; longer runs are averaged in stretches
_SERIES = ("loss", "seconds", "lr")


class Validation(NamedTuple):
    step: int
    seconds: float
    loss: float


@dataclass(repr=False)
class History:
    """`loss`, `seconds` and `lr` hold a value for each step; a loss is the one before its step.

    `progress` is the share of the budget spent. `stop_reason` is "epochs", "steps" or "seconds",
    "data" when an iterator ran out, "diverged", "interrupted", or what a callback returned.
    """

    loss: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)
    validation: list[Validation] = field(default_factory=list)
    epochs: float = 0.0
    progress: float = 0.0
    stop_reason: str = ""

    @property
    def steps(self) -> int:
        return len(self.loss)

    @property
    def elapsed(self) -> float:
        return self.seconds[-1] if self.seconds else 0.0

    def recent_loss(self, steps: int = 20) -> float:
        """The mean of the last few losses, which evens out the noise of mini-batches."""
        recent = self.loss[-steps:]
        return sum(recent) / len(recent) if recent else float("nan")

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        x: str = "steps",
        ax: Axes | None = None,
    ) -> Axes:
        """Draw the losses against "steps" or "seconds", and save the picture if given a path."""
        from matplotlib import figure, pyplot

        if x not in ("steps", "seconds"):
            raise ValueError(f"x must be 'steps' or 'seconds', not {x!r}")
        if ax is None:
            ax = (figure.Figure if path else pyplot.figure)(layout="constrained").add_subplot()
        along = np.arange(self.steps) if x == "steps" else np.array(self.seconds)
        ax.plot(_thinned(along), _thinned(np.array(self.loss)), label="training")
        if self.validation:
            steps, seconds, losses = zip(*self.validation, strict=True)
            ax.plot(steps if x == "steps" else seconds, losses, "o-", label="validation")
        wide = 0 < 10 * min(self.loss, default=0) < max(self.loss, default=0)
        ax.set(xlabel=x, ylabel="loss", yscale="log" if wide else "linear")
        ax.legend()
        if path:
            ax.get_figure(root=True).savefig(path)  # type: ignore[union-attr]
        return ax

    def state_dict(self) -> dict[str, Any]:
        series = {name: torch.tensor(getattr(self, name), dtype=torch.float64) for name in _SERIES}
        return vars(self) | series

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, **{name: state[name].tolist() for name in _SERIES})
        self.validation = [Validation(*each) for each in state["validation"]]

    def __repr__(self) -> str:
        parts = [f"{self.steps} steps in {self.elapsed:.3g} s"]
        parts += [f"loss {loss:.4g}" for loss in self.loss[-1:]]
        parts += [f"validation {last.loss:.4g}" for last in self.validation[-1:]]
        return f"History({', '.join(parts)}, stop_reason={self.stop_reason!r})"


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during `fit`, with the `history` up to then."""

    def __init__(self, history: History) -> None:
        super().__init__(f"interrupted after step {history.steps}")
        self.history = history


def _thinned(values: np.ndarray) -> np.ndarray:
    if len(values) <= _MOST_POINTS:
        return values
    return np.array([part.mean() for part in np.array_split(values, _MOST_POINTS)])
