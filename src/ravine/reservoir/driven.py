"""A reservoir with its scalings, run on training data and on new inputs.

A table's columns are [h, x, y one step back, 1, y] in scaled units, the third only with feedback.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from ravine.reservoir import segments, streaming
from ravine.reservoir.core import Reservoir
from ravine.reservoir.streaming import Piece, Scaling

SETTLING_WINDOW = 128  # steps in which a state may still show where it was started
FIRST_STEPS = 8
WIDE, NARROW = 1.0, 0.05  # how far fed-back outputs may leave the training range, in its widths


class Position(NamedTuple):
    """Where a sequence stands: the state, and the last output."""

    state: np.ndarray
    output: np.ndarray


class Solution(NamedTuple):
    """A precise readout has large weights, and goes wild on states unlike those it was fitted to.

    Such states follow a start from the wrong state. So a `cautious` readout is kept beside it, with
    the root mean square `gap` between the two in training.
    """

    weights: np.ndarray
    cautious: np.ndarray
    gap: np.ndarray
    ridge: np.ndarray

    def tame(self, y: np.ndarray, cautious: np.ndarray) -> None:
        """If a sequence opens wildly, use the cautious outputs wherever the two disagree."""
        head = y[: len(cautious)]
        distance = np.abs(head - cautious)
        wild = distance > 6 * self.gap
        wild[FIRST_STEPS:] = False
        np.copyto(head, cautious, where=(wild.cumsum(axis=0) > 0) & (distance > 2 * self.gap))


class Driven:
    def __init__(self, reservoir: Reservoir, x: Scaling, y: Scaling) -> None:
        self.reservoir, self.x, self.y = reservoir, x, y
        self.outputs = len(y.mean)
        self.fed_back = self.outputs if reservoir.feedback_scale else 0
        self.network = reservoir.network(len(x.mean), self.fed_back)
        self.rest = self.end = Position(streaming.settled(self.network), np.zeros(self.outputs))
        self.rows = 0  # of noise drawn so far
        self.extremes = np.zeros((2, self.outputs))

    def to_arrays(self) -> dict[str, np.ndarray]:
        seen = {"extremes": self.extremes, "rows": np.array(self.rows), **self.end._asdict()}
        return seen | {"x_scaling": np.array(self.x), "y_scaling": np.array(self.y)}

    @classmethod
    def from_arrays(cls, reservoir: Reservoir, arrays: dict[str, np.ndarray]) -> Self:
        model = cls(reservoir, Scaling(*arrays["x_scaling"]), Scaling(*arrays["y_scaling"]))
        model.extremes, model.rows = arrays["extremes"], int(arrays["rows"])
        model.end = Position(arrays["state"], arrays["output"])
        return model

    def tables(
        self, xs: list[np.ndarray], ys: list[np.ndarray], start: Position, washouts: list[int]
    ) -> Iterator[np.ndarray]:
        """Run on training data with teacher forcing, leaving out each sequence's first rows."""

        def columns(pieces: list[Piece]) -> np.ndarray:
            x = self.x.apply(streaming.join(xs, pieces))
            y = self.y.apply(streaming.join(ys, pieces))
            before = np.vstack([self.end.output, y[:-1]])[:, : self.fed_back]
            if self.fed_back:
                before[streaming.steps(pieces) == 0] = start.output
            return np.hstack([x, before, np.ones((len(x), 1)), y])

        lengths, draw = [len(x) for x in xs], self._draw_noise if self.reservoir.noise else None
        chunks = streaming.tables(self.network, lengths, columns, start.state, draw)
        for pieces, table in chunks:
            self._note(table)
            if len(pieces) == 1:
                yield table[max(washouts[pieces[0].sequence] - pieces[0].start, 0) :]
            else:
                kept = [np.arange(p.start, p.stop) >= washouts[p.sequence] for p in pieces]
                yield table[np.concatenate(kept)]

    def _note(self, table: np.ndarray) -> None:
        y, (low, high) = table[:, -self.outputs :], self.extremes
        self.extremes = np.array([np.minimum(low, y.min(axis=0)), np.maximum(high, y.max(axis=0))])
        self.end = Position(table[-1, : self.network.units].copy(), y[-1].copy())

    def follow(self, weights: np.ndarray, x: np.ndarray, start: Position) -> np.ndarray:
        """`close_loop`, again within the training range if it ran away: it would never return."""
        y = self.close_loop(weights, x, start)
        return self.close_loop(weights, x, start, NARROW) if self.ran_away(y) else y

    def generate(self, readouts: list[np.ndarray], steps: int, start: Position) -> np.ndarray:
        """A loop with no inputs. Shortly before one readout runs away, the next takes over."""
        y, done, (low, high) = np.empty((steps, self.outputs)), 0, self._limits(NARROW)
        for weights in readouts:
            y[done:] = path = self.close_loop(weights, np.empty((steps - done, 0)), start)
            if len(readouts) == 1 or not self.ran_away(path):
                return y
            good = max(int(((path < low) | (path > high)).any(axis=1).argmax()) - FIRST_STEPS, 0)
            history = self.y.undo(np.vstack([start.output, path[:good]]))
            start, done = self.position_after(history, start.state), done + good
        y[done:] = self.close_loop(readouts[-1], np.empty((steps - done, 0)), start, NARROW)
        return y

    def ran_away(self, y: np.ndarray) -> bool:
        low, high = self._limits(WIDE)
        return bool((((y == low) | (y == high)) & (low < high)).any())

    def _limits(self, margin: float) -> np.ndarray:
        return self.extremes + margin * np.ptp(self.extremes, axis=0) * [[-1], [1]]

    def close_loop(
        self, weights: np.ndarray, x: np.ndarray, start: Position, margin: float = WIDE
    ) -> np.ndarray:
        """Scaled in and out. `start` may hold many positions, which each get a path."""
        limits = self._limits(margin)
        state = np.array(start.state, self.network.dtype, order="C", ndmin=3)
        (paths,) = self.network.close_loop(weights.T[None], limits, x, state, start.output)
        return paths if start.state.ndim > 1 else paths[0]

    def predict(
        self, solution: Solution, xs: list[np.ndarray], starts: list[Position]
    ) -> list[np.ndarray]:
        ys, heads = (self._closed if self.fed_back else self._open)(solution, xs, starts)
        for y, head in zip(ys, heads, strict=True):
            solution.tame(y, head)
        return [self.y.undo(y) for y in ys]

    def features(
        self, xs: list[np.ndarray], noisy: bool = False, state: np.ndarray | None = None
    ) -> Iterator[tuple[list[Piece], np.ndarray]]:
        """The rows [h, x] for new inputs, from `state` or from rest, a chunk at a time."""

        def columns(pieces: list[Piece]) -> np.ndarray:
            return self.x.apply(streaming.join(xs, pieces))

        noise = self._draw_noise if noisy and self.reservoir.noise else None
        state = self.rest.state if state is None else state
        return streaming.tables(self.network, [len(x) for x in xs], columns, state, noise)

    def _draw_noise(self, rows: int) -> np.ndarray:
        self.rows += rows
        return self.reservoir.draw_noise(self.rows - rows, rows)

    def position_after(self, history: np.ndarray, state: np.ndarray | None = None) -> Position:
        """Where a model whose input is its own last output stands, after this history."""
        state = self.rest.state if state is None else state
        for _, table in self.features([history[:-1]], state=state):
            state = table[-1, : self.network.units]
        return Position(state, self.x.apply(history[-1]))

    def _closed(self, solution: Solution, xs: list[np.ndarray], starts: list[Position]) -> Any:
        """The outputs, and the cautious readout's for the start of each sequence."""
        runs = [(self.x.apply(x), start) for x, start in zip(xs, starts, strict=True)]
        heads = [self.follow(solution.cautious, x[:SETTLING_WINDOW], start) for x, start in runs]
        return [self.follow(solution.weights, x, start) for x, start in runs], heads

    def _open(self, solution: Solution, xs: list[np.ndarray], starts: list[Position]) -> Any:
        heads = self._read(solution.cautious, [x[:SETTLING_WINDOW] for x in xs], starts)
        return self._read(solution.weights, xs, starts), heads

    def _read(self, weights: np.ndarray, xs: list[np.ndarray], starts: list[Position]) -> Any:
        network, edges = self.network, np.cumsum([0, *map(len, xs)])
        chunks = streaming.chunks([len(x) for x in xs], network.channels)
        scaled = (self.x.apply(streaming.join(xs, pieces)) for pieces in chunks)
        inputs = np.concatenate([each.astype(network.dtype) for each in scaled])
        y = np.empty((1, len(inputs), self.outputs))
        state = np.array([[start.state for start in starts]], network.dtype)
        runner = partial(network.read_out, weights.T[None], inputs, y=y)
        segments.run(network, inputs, edges, state, runner)
        return np.split(y[0], edges[1:-1])
