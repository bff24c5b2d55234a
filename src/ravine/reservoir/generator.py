"""Continue a series by feeding a reservoir its own predictions."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ravine.reservoir import checks, rehearsal
from ravine.reservoir.core import Reservoir
from ravine.reservoir.driven import Driven
from ravine.reservoir.estimator import Arrays, Estimator
from ravine.reservoir.rehearsal import Rehearsal
from ravine.reservoir.search import Search, smaller

DEFAULTS = {
    "spectral_radius": 0.9,
    "leak_rate": 0.6,
    "input_scale": 0.3,
    "bias": 1.0,
    "difference": False,
}
OPENINGS = [
    {"spectral_radius": 0.1, "leak_rate": 1.0},  # the present says it all, as in a flow's state
    {"spectral_radius": 1.1, "leak_rate": 0.1},  # slow, or finely sampled
    {"spectral_radius": 0.9, "leak_rate": 1.0, "input_scale": 0.03, "bias": 0.3},  # nearly linear
]
LADDERS = {
    "input_scale": (0.01, 0.03, 0.1, 0.3, 0.7, 1.5, 3.0),
    "spectral_radius": (0.001, 0.01, 0.1, 0.3, 0.6, 0.9, 1.1, 1.35),
    "leak_rate": (0.03, 0.1, 0.3, 0.6, 1.0),
    "bias": (0.1, 0.3, 0.6, 1.0, 1.6),
}
TRIAL_UNITS, TRIAL_ROWS = 200, 3000
FEWEST_STEPS, FEWEST_TO_SEARCH = 3, 10


class ESNGenerator(Estimator):
    """An echo state network that learns a series' next step, and runs on its own output.

    The series is standardised. The arguments up to `dtype` are `Reservoir`'s. Whatever is "auto" is
    chosen by fitting all but the end of the data, and generating that end from many origins.

    Args:
        difference: Whether to model the steps between values, as a series with a trend needs.
        ridge: The readout's penalty.
        washout: The steps at the start of each series that only warm the state.

    Attributes:
        reservoir_: The `Reservoir`, with the settings chosen.
        difference_, ridge_: The values used.

    >>> ESNGenerator(units=50).fit(np.arange(100)).generate(3).round(6)
    array([100., 101., 102.])
    """

    def __init__(
        self,
        units: int = 500,
        *,
        spectral_radius: Any = "auto",
        leak_rate: Any = "auto",
        connections: int = 10,
        topology: Any = "diagonals",
        input_scale: Any = "auto",
        input_connectivity: float = 1.0,
        bias: Any = "auto",
        noise: float = 0.0,
        dtype: Any = "float64",
        difference: Any = "auto",
        ridge: Any = "auto",
        washout: Any = "auto",
        random_state: Any = None,
    ) -> None:
        self.units = units
        self.spectral_radius = spectral_radius
        self.leak_rate = leak_rate
        self.connections = connections
        self.topology = topology
        self.input_scale = input_scale
        self.input_connectivity = input_connectivity
        self.bias = bias
        self.noise = noise
        self.dtype = dtype
        self.difference = difference
        self.ridge = ridge
        self.washout = washout
        self.random_state = random_state

    def fit(self, series: Any, y: None = None) -> Self:
        """Learn from one series, (steps,) or (steps, channels), or from a list of them."""
        if y is not None:
            raise ValueError(
                "ESNGenerator learns from the series alone; ESNRegressor takes targets"
            )
        given = self._settings() | self._own_settings()
        with self._all_or_nothing():
            raw = list(series) if checks.is_many(series) else series
            several = self._series("series", raw, FEWEST_STEPS, reset=True)
            self._flat = np.ndim(raw[0] if checks.is_many(raw) else raw) == 1
            trial = Rehearsal(_choose(given, several), several)
            best = trial.candidates()[0]
            self._readouts, self._by_history = trial.readouts(best)
            self._model, self._level = trial.model, several[-1][-1].astype(np.float64)
            self._length = len(trial.signals[-1])
            self.difference_, self.ridge_ = bool(trial.difference), best.ridge
        return self

    def generate(self, steps: int, *, history: Any = None) -> np.ndarray:
        """What follows the last training series, or `history`. The model is not changed."""
        check_is_fitted(self)
        steps, model = checks.integer("steps", steps, 0), self._model
        start, level, length = model.end, self._level, self._length
        if history is not None:
            if checks.is_many(history):
                raise ValueError("history must be one series, not several")
            (past,) = self._series("history", history, 1 + self.difference_, reset=False)
            signal = rehearsal.signal(past, self.difference_)
            start, level, length = model.position_after(signal), past[-1], len(signal)
        rung = length.bit_length() - 1
        first = int(self._by_history[rung]) if rung < len(self._by_history) else 0
        stiffer: Any = [] if self.difference_ else self._readouts[1 : first or None][::-1]
        values = model.y.undo(model.generate([self._readouts[first], *stiffer], steps, start))
        values = level + values.cumsum(axis=0) if self.difference_ else values
        return values[:, 0] if self._flat else values

    @property
    def reservoir_(self) -> Reservoir:
        return self._model.reservoir

    def _own_settings(self) -> dict[str, Any]:
        if not checks.is_auto(self.difference) and not isinstance(self.difference, bool | np.bool_):
            raise ValueError(f'difference must be True, False or "auto", not {self.difference!r}')
        ridge = None if checks.is_auto(self.ridge) else checks.number("ridge", self.ridge)
        washout = (
            None if checks.is_auto(self.washout) else checks.integer("washout", self.washout, 0)
        )
        return {"difference": self.difference, "ridge": ridge, "washout": washout}

    def _series(self, name: str, values: Any, fewest: int, reset: bool) -> list[np.ndarray]:
        several = self._sequences(name, values, checks.is_many(values), reset)
        if (shortest := min(map(len, several))) < fewest:
            raise ValueError(f"{name} needs at least {fewest} steps, and has {shortest}")
        return several

    def _to_stored(self) -> tuple[Arrays, dict[str, Any]]:
        arrays = {"readouts": self._readouts, "by_history": self._by_history, "level": self._level}
        notes = {"flat": self._flat, "difference": self.difference_, "ridge": self.ridge_}
        return arrays | self._model.to_arrays(), notes | {"length": self._length}

    def _restore(self, reservoir: Reservoir, arrays: Arrays, notes: dict[str, Any]) -> None:
        self._model, self._level = Driven.from_arrays(reservoir, arrays), arrays["level"]
        self._length = notes["length"]
        self._readouts, self._by_history = arrays["readouts"], arrays["by_history"]
        self._flat, self.difference_, self.ridge_ = (
            notes["flat"],
            notes["difference"],
            notes["ridge"],
        )


def _choose(given: dict[str, Any], series: Sequence[np.ndarray]) -> dict[str, Any]:
    """`given`, with a value for each "auto", from small reservoirs on the latest rows."""
    washout = given["washout"] or 0
    latest = rehearsal.latest(series, TRIAL_ROWS + washout)

    def error(settings: dict[str, Any]) -> float:
        return Rehearsal(smaller(settings, TRIAL_UNITS), latest).candidates()[0].error

    search = Search(given, DEFAULTS, series[0].shape[1], error)
    if max(map(len, latest)) >= FEWEST_TO_SEARCH + washout:
        for opening in OPENINGS:
            search.attempt(opening, 0.9)
        search.attempt({"difference": True}, 0.5)  # a sum of steps can drift: it must win clearly
        for _ in range(2):
            for name, ladder in LADDERS.items():
                search.climb(name, ladder, 0.85)
    best = search.best
    if "input_scale" in search.chosen:  # more units can make use of a more nonlinear state
        best["input_scale"] *= (best["units"] / smaller(best, TRIAL_UNITS)["units"]) ** (1 / 3)
    return best
