"""Closed-loop validation: fit all but the end of the data, then generate that end.

A readout fitted to clean data has never seen its own errors, and may amplify them. So besides the
ridge it pays for its response to a `jitter` of its input: what training on noisy input would cost
on average, without the luck of one draw of noise.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ravine.reservoir import streaming
from ravine.reservoir.core import Reservoir
from ravine.reservoir.driven import Driven, Position
from ravine.reservoir.moments import Triangle
from ravine.reservoir.streaming import Scaling

MOST_HELD = 1000  # rows
ORIGINS, LONGEST_HORIZON = 16, 200
LONGEST_WASHOUT = 300
JITTERS = tuple(10.0**power for power in (-2, -4, -5, -6, -7, -9, -11, -13))  # in scaled units
RIDGES = tuple(10.0**power for power in (-20, -15, -12, -9, -7, -5, -3, -1, 1))  # as in `Moments`
FALLBACK_JITTERS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
HISTORIES = tuple(2**power for power in range(9))  # steps; after twice the last, the start is gone
EXACT = 1e-24  # a squared error that is all rounding, so that exact models tie
LONG_RUN, RUNAWAY = 600, 2.0  # steps, and the factor on the error of a loop that runs away in them
HOPELESS = 1000  # times the least error; the rest of a ladder is then skipped


class Candidate(NamedTuple):
    error: float
    jitter: float
    ridge: float
    weights: np.ndarray


class Rehearsal:
    """A reservoir that predicts each next value of the series, or each next difference."""

    def __init__(self, settings: dict[str, Any], series: Sequence[np.ndarray]) -> None:
        settings = dict(settings)
        self.difference, self._washout, self._ridge = (
            settings.pop(name) for name in ("difference", "washout", "ridge")
        )
        self.signals = [signal(each, self.difference) for each in series]
        scaling = Scaling.of(self.signals)
        self.model = Driven(Reservoir(**settings, feedback_scale=0), scaling, scaling)
        self._to_level = scaling.deviation / Scaling.of(series).deviation

        kept = [max(len(each) - 1 - self.washout(each), 0) for each in self.signals]
        if not sum(kept):
            raise ValueError(f"washout={self._washout} leaves no steps to learn from")
        self._rows, held = sum(kept), min(sum(kept) // 4, MOST_HELD)
        self._origins, self._horizon = _origins(kept, held)
        self._train, self._held = self._split(self._rows - held)
        self._response = self._measure_response()

    def washout(self, values: np.ndarray) -> int:
        return min(len(values) // 8, LONGEST_WASHOUT) if self._washout is None else self._washout

    def candidates(self) -> list[Candidate]:
        """Readouts for a ladder of jitters, then of ridges at the best jitter; best first."""
        scale, ridge = self._train.scale(), self._ridge
        if ridge is None:
            ridge = scale * 10.0 ** (Triangle.WEAKEST if len(self._origins) else -3)
        base = self._train.penalised(max(ridge, scale * 10.0**Triangle.WEAKEST))
        found = self._walk((j, ridge, self._jittered(base, j).back_substitute()) for j in JITTERS)
        if self._ridge is None and len(self._origins):
            jitter = found[0].jitter
            base = self._jittered(self._train, jitter)
            ridges = [scale * each for each in RIDGES if each > 1e-6 * jitter**2]
            found = self._walk(((jitter, each, base.solve(each)) for each in ridges), found)
        return found

    def readouts(self, best: Candidate) -> tuple[np.ndarray, np.ndarray]:
        """Readouts fitted to all the rows, `best` and then the stiffest, and one for each history.

        After a short history the state still shows that it began at rest, which throws a precise
        readout far off. So such starts are tried on the data, beside stiffer readouts.
        """
        everything = self._train.plus([])
        everything.add(self._held)
        stiffer = [(j, max(best.ridge, everything.scale() * j**2)) for j in FALLBACK_JITTERS]
        penalties = [(best.jitter, best.ridge), *(p for p in stiffer if p[1] > best.ridge)]
        found = np.array([self._jittered(everything, j).solve(ridge) for j, ridge in penalties])
        picks = []
        for start, truth in self._cold_starts():
            errors = [self._error(each, start, truth) for each in found]
            picks.append(int(np.argmin([errors[0] / 2, *errors[1:]])))  # in doubt, keep the best
        return found, np.array(picks, np.int64)

    def _cold_starts(self) -> Iterator[tuple[Position, np.ndarray]]:
        """Positions after each length of history that the data allow, and what follows them."""
        model, longest = self.model, max(self.signals, key=len)
        horizon = min(len(longest) // 4, LONGEST_HORIZON // 2)
        for length in (each for each in HISTORIES if horizon and each <= len(longest) // 2):
            ends = np.linspace(length, len(longest) - horizon, ORIGINS // 2, dtype=int)
            starts = [model.position_after(longest[end - length : end]) for end in ends]
            truth = model.y.apply(longest[ends[:, None] + np.arange(horizon)])
            yield Position(*map(np.array, zip(*starts, strict=True))), truth

    def _walk(self, ladder: Iterable[Any], earlier: Sequence[Candidate] = ()) -> list[Candidate]:
        found = list(earlier)
        for jitter, ridge, weights in ladder:
            error = self._held_error(weights)
            found.append(Candidate(error * self._runaway(weights), jitter, ridge, weights))
            if error > HOPELESS * min(each.error for each in found):
                break
        return sorted(found, key=lambda each: each.error)

    def _runaway(self, weights: np.ndarray) -> float:
        """A factor against a loop that leaves the data's range when it runs for long."""
        if self.difference or not len(self._origins):  # a growing trend is meant to leave it
            return 1.0
        rows, model = self._held[self._origins[::4]], self.model
        start = Position(rows[:, : model.network.units], rows[:, -model.outputs :])
        paths = model.close_loop(weights, np.empty((LONG_RUN, 0)), start)
        return RUNAWAY if model.ran_away(paths) else 1.0

    def _held_error(self, weights: np.ndarray) -> float:
        if not len(origins := self._origins):
            return 1.0
        y = self._held[:, -self.model.outputs :]
        start = Position(self._held[origins, : self.model.network.units], y[origins])
        return self._error(weights, start, y[origins[:, None] + 1 + np.arange(self._horizon)])

    def _error(self, weights: np.ndarray, start: Position, truth: np.ndarray) -> float:
        """The geometric mean of the mean squared error up to each horizon; octaves count alike.

        Under chaos errors span many powers of ten, and a plain mean would see only the last steps.
        """
        steps = np.arange(1, truth.shape[1] + 1)
        errors = self.model.close_loop(weights, np.empty((len(steps), 0)), start) - truth
        errors = (errors.cumsum(axis=1) if self.difference else errors) * self._to_level
        so_far = np.square(errors).mean(axis=(0, 2)).cumsum() / steps
        return float(np.exp(np.average(np.log(so_far + EXACT), weights=1 / steps)))

    def _tables(self, model: Driven, inputs: list[Any], signals: list[Any]) -> Iterable[np.ndarray]:
        xs, ys = [each[:-1] for each in inputs], [each[1:] for each in signals]
        return model.tables(xs, ys, model.rest, [self.washout(each) for each in signals])

    def _empty(self) -> Triangle:
        return Triangle(self.model.network.units + self.model.outputs, self.model.outputs)

    def _split(self, room: int) -> tuple[Triangle, np.ndarray]:
        train, held = self._empty(), []
        for table in self._tables(self.model, self.signals, self.signals):
            train.add(table[:room])
            held.append(table[room:].copy())
            room = max(room - len(table), 0)
        return train, np.concatenate(held)

    def _measure_response(self) -> Triangle:
        """How the rows move with a unit of noise in the input, by finite differences."""
        model, response, rows = self.model, self._empty(), 0
        step = float(np.finfo(model.network.dtype).eps) ** 0.4
        wanted = 4 * model.network.units + max(map(self.washout, self.signals))
        clean = [model.x.apply(each) for each in latest(self.signals, wanted)]
        rng = np.random.default_rng(0)
        shaken = [each + rng.choice([-step, step], each.shape) for each in clean]
        unit = Scaling(np.zeros(model.outputs), np.ones(model.outputs))
        runs = [
            self._tables(Driven(model.reservoir, unit, unit), x, clean) for x in (shaken, clean)
        ]
        for moved, still in zip(*runs, strict=True):
            response.add(moved - still)
            rows += len(moved)
        response.matrix *= np.sqrt(self._rows / max(rows, 1)) / step
        return response

    def _jittered(self, moments: Triangle, jitter: float) -> Triangle:
        penalty = self._empty()
        penalty.matrix = self._response.matrix * jitter
        return moments.plus([penalty])


def signal(series: np.ndarray, difference: bool) -> np.ndarray:
    """What the reservoir reads and predicts."""
    return np.subtract(series[1:], series[:-1], dtype=np.float64) if difference else series


def latest(series: Sequence[np.ndarray], rows: int) -> list[np.ndarray]:
    """About the last so many rows of all, with no stub of a sequence in front."""
    return [each[::-1] for each in streaming.first([s[::-1] for s in series[::-1]], rows, 3)[::-1]]


def _origins(lengths: list[int], held: int) -> tuple[np.ndarray, int]:
    """Rows among the last `held`, and a number of steps that follow each in its own sequence."""
    ends = np.cumsum(lengths)
    rows = np.arange(ends[-1] - held, ends[-1])
    following = ends[np.searchsorted(ends, rows, side="right")] - rows - 1
    horizon = int(np.clip(following.max(initial=0) // 2, 1, LONGEST_HORIZON))
    (usable,) = np.nonzero(following >= horizon)
    return usable[np.linspace(0, len(usable) - 1, min(ORIGINS, len(usable)), dtype=int)], horizon
