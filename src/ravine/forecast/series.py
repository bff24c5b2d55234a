"""Series on evenly spaced grids, and panels of them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from ravine.forecast.calendar import Calendar

STEPS = Calendar("step", 0, 1)


@dataclass(frozen=True)
class Series:
    """Values from position `start` of a calendar on. NaN marks a gap, but never at either end."""

    name: Any
    y: np.ndarray
    calendar: Calendar = STEPS
    start: int = 0
    regressors: dict[str, np.ndarray] = field(default_factory=dict)

    def times(self, first: int, count: int) -> np.ndarray | pd.DatetimeIndex:
        """The times of y[first : first + count], which may lie past the end."""
        return self.calendar.times(self.start + first + np.arange(count))

    def until(self, stop: int) -> "Series":
        """The values before `stop`, without the gaps at either end."""
        known = np.flatnonzero(~np.isnan(self.y[:stop]))
        part = slice(known[0], known[-1] + 1) if len(known) else slice(0, 0)
        regressors = {name: values[part] for name, values in self.regressors.items()}
        return replace(
            self, y=self.y[part], start=self.start + int(part.start), regressors=regressors
        )


@dataclass
class Panel:
    series: list[Series]
    keys: list[str] = field(default_factory=list)  # the columns that named the series
    notes: list[str] = field(default_factory=list)


def list_names(series: list[Series]) -> str:
    more = f" and {len(series) - 3} more" * (len(series) > 3)
    return ", ".join(repr(each.name) for each in series[:3]) + more


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
