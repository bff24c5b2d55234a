"""The line search: Armijo's condition, and with slopes the strong Wolfe conditions.

After Nocedal and Wright, Numerical Optimization, algorithms 3.5 and 3.6.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

SUFFICIENT_DECREASE = 1e-4


class Trial(NamedTuple):
    """The objective at some length along a direction. An infinite value is a step too long."""

    length: float
    value: float
    slope: float | None = None  # d value / d length, where the caller pays for gradients
    gradient: Tensor | None = None  # carried along for the caller


Line = Callable[[float], Trial]


def line_search(
    evaluate: Line,
    start: Trial,
    first: Trial,
    *,
    flatness: float = 0.9,
    max_trials: int = 25,
) -> Trial:
    """Search from `start`, of length 0 and negative slope, given a `first` trial.

    Trials without a slope are accepted once they lower the value enough. Those with one must also
    flatten it to `flatness` times the start's. Failing that it returns the best trial, which is
    `start` itself if none was lower.
    """
    assert start.slope is not None
    low, high, trial = start, None, first  # a minimum lies between low and high
    for remaining in reversed(range(max_trials)):
        enough = start.value + SUFFICIENT_DECREASE * trial.length * start.slope
        lower = trial.value <= enough and trial.value < low.value
        level = trial.slope is not None and trial.value == low.value  # slopes see past rounding
        if not (lower or level):
            high = trial
        elif trial.slope is None or abs(trial.slope) <= -flatness * start.slope:
            return trial
        elif not math.isfinite(trial.slope):
            high = Trial(trial.length, math.inf)
        else:
            if trial.slope * (trial.length - low.length) > 0:
                high = low
            low = trial
        if not remaining or (high is not None and _exhausted(low, high)):
            break
        trial = evaluate(4 * low.length if high is None else _between(low, high))
    return low


def _exhausted(low: Trial, high: Trial) -> bool:
    """Whether the bracket is too narrow for any value in it to differ."""
    level = high.value == low.value and high.slope is None
    return level or abs(high.length - low.length) <= 1e-9 * low.length


def _between(low: Trial, high: Trial) -> float:
    """The minimum of the cubic or parabola through both ends, kept away from them."""
    assert low.slope is not None
    width = high.length - low.length
    slope, rise = low.slope * width, high.value - low.value  # over t from 0 to 1
    cubic = 0.0 if high.slope is None else high.slope * width + slope - 2 * rise
    square = rise - slope - cubic
    root = square + math.sqrt(max(square * square - 3 * cubic * slope, 0.0))
    t = -slope / root if 0 < root < math.inf else 0.25
    return low.length + width * min(max(t, 0.1), 0.9)
