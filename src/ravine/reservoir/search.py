"""A greedy search over the settings that were left as "auto"."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ravine.reservoir import checks

Settings = dict[str, Any]


class Search:
    """Starts from `defaults`, and keeps each change that lowers `error`. Given settings never move.

    A chosen input scale is divided by √channels, so many channels drive a unit no harder than one.
    """

    def __init__(
        self, given: Settings, defaults: Settings, channels: int, error: Callable[[Settings], float]
    ) -> None:
        self.chosen = {
            name: value for name, value in defaults.items() if checks.is_auto(given[name])
        }
        self._given, self._channels, self._error = given, channels, error
        self._errors: dict[tuple[Any, ...], float] = {}

    @property
    def best(self) -> Settings:
        return self._complete(self.chosen)

    @property
    def least(self) -> float:
        return self._measure(self.chosen)

    def attempt(self, change: Settings, share: float) -> bool:
        """Keep the change if it cuts the error below this share."""
        trial = {name: change.get(name, value) for name, value in self.chosen.items()}
        better = trial != self.chosen and self._measure(trial) < share * self.least
        if better:
            self.chosen = trial
        return better

    def climb(self, name: str, ladder: tuple[float, ...], share: float) -> bool:
        """Move one setting along its ladder of values, for as long as that helps."""
        if name not in self.chosen:
            return False
        start = rung = ladder.index(self.chosen[name])
        for step in 1, -1:
            while 0 <= rung + step < len(ladder) and self.attempt(
                {name: ladder[rung + step]}, share
            ):
                rung += step
        return rung != start

    def _measure(self, choices: Settings) -> float:
        if (key := tuple(choices.values())) not in self._errors:
            self._errors[key] = self._error(self._complete(choices))
        return self._errors[key]

    def _complete(self, choices: Settings) -> Settings:
        settings = self._given | choices
        if "input_scale" in choices:
            settings["input_scale"] /= math.sqrt(self._channels)
        return settings


def smaller(settings: Settings, units: int) -> Settings:
    """At most so many units, for a trial. A fixed seed leaves the choice to the data alone."""
    if not isinstance(settings["topology"], str) or np.ndim(settings["leak_rate"]):
        return settings
    return settings | {"units": min(settings["units"], units), "random_state": 0}
