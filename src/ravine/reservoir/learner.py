"""The training of an `ESNRegressor`, which gives one result however the data are chunked.

Settings are chosen on the opening rows: the most that make 2ⁿ or 3·2ⁿ, up to OPENING. Those rows
are kept, and each time they reach another such number, training starts over from them.
"""

from typing import Any, Self

import numpy as np

from ravine.reservoir import checks, pilot
from ravine.reservoir.core import Reservoir
from ravine.reservoir.driven import Driven, Solution
from ravine.reservoir.moments import Moments
from ravine.reservoir.readouts import RLS, Readout, Ridge
from ravine.reservoir.streaming import Scaling, first

OPENING = 2048
FEWEST_TO_SCALE = 16  # rows; a scaling found on fewer is provisional
CAUTIOUS_RIDGE = 1e-4  # relative to a feature's sum of squares
UNSTABLE_GAIN = 10  # closing a sound loop multiplies the squared error by less than this

Sequences = list[np.ndarray]


class Learner:
    def __init__(
        self, settings: dict[str, Any], ridge: Any, solver: str, forgetting: float, washout: Any
    ) -> None:
        self.settings = settings
        self.ridge, self.solver = ridge, checks.choice("solver", solver, ("gram", "qr", "rls"))
        self.forgetting = checks.number("forgetting", forgetting, 1, positive=True)
        if forgetting != 1 and solver != "rls":
            raise ValueError('forgetting below 1 needs solver="rls"')
        self.washout = None if checks.is_auto(washout) else checks.integer("washout", washout, 0)
        self.readout = self._new_readout()
        self.xs: Sequences = []
        self.ys: Sequences = []
        self.waiting = 0  # steps of washout that the last sequence has yet to pass
        self.provisional = True
        self._solution: Solution | None = None

    def learn(self, xs: Sequences, ys: Sequences, continues: bool) -> None:
        """Add sequences, or the next stretch of the last one."""
        seen, continues = _rows(self.xs), continues and bool(self.xs)
        if seen < OPENING:
            all_xs, all_ys = _extended(self.xs, xs, continues), _extended(self.ys, ys, continues)
            if _opening_rows(_rows(all_xs)) > _opening_rows(seen):
                self._start_over(all_xs, all_ys)
                xs, ys, continues = all_xs, all_ys, False
            self.xs, self.ys = first(all_xs, OPENING), first(all_ys, OPENING)
        washouts = [self.waiting] if continues else self._washouts(xs, _rows(self.xs))
        start = self.model.end if continues else self.model.rest
        self._solution = None
        for table in self.model.tables(xs, ys, start, washouts):
            self.readout.add(table, self.model.outputs)
        self.waiting = max(washouts[-1] - len(xs[-1]), 0)

    def predict(self, xs: Sequences, start: str) -> Sequences:
        resumes = [start == "end" or (start == "auto" and self._may_follow(x)) for x in xs]
        starts = [self.model.end if each else self.model.rest for each in resumes]
        return self.model.predict(self.solution(), xs, starts)

    def _may_follow(self, x: np.ndarray) -> bool:
        """Whether training saw one sequence, and `x` is not that sequence again."""
        if len(self.xs) > 1:
            return False
        rows = min(len(x), len(self.xs[0]))
        distance = np.abs(x[:rows] - self.xs[0][:rows]) / self.model.x.deviation
        return bool(distance.max() > 1e-4)  # a pipeline may round differently

    def _start_over(self, xs: Sequences, ys: Sequences) -> None:
        scalings = (Scaling.of(xs), Scaling.of(ys)) if self.provisional else self._scalings()
        rows = _opening_rows(_rows(xs))
        opening = first(xs, rows), first(ys, rows)
        settings = pilot.choose(self.settings, *opening, scalings, self._washouts(opening[0], rows))
        self.model = Driven(Reservoir(**settings), *scalings)
        self.readout, self.provisional = self._new_readout(), _rows(xs) < FEWEST_TO_SCALE

    def _scalings(self) -> tuple[Scaling, Scaling]:
        return self.model.x, self.model.y

    def _washouts(self, xs: Sequences, seen: int) -> list[int]:
        if self.washout is not None:
            return [self.washout] * len(xs)
        return [min(_opening_rows(seen) // 16, len(x) // 8) for x in xs]

    def _new_readout(self) -> Readout:
        if self.solver != "rls":
            return Ridge(self.ridge, self.solver)
        given = {} if checks.is_auto(self.ridge) else {"ridge": self.ridge}
        return RLS(forgetting=self.forgetting, **given)

    def solution(self) -> Solution:
        """Solved when first needed, so that a run of `partial_fit` calls pays for it once."""
        if self._solution is None:
            if not self.readout.rows:
                raise ValueError(f"washout={self.washout} leaves no steps to learn from")
            self._solution = self._solve()
        return self._solution

    def _solve(self) -> Solution:
        weights, ridge, outputs = self.readout.weights, self.readout.ridge_, self.model.outputs
        if self.solver == "rls":  # a second solve would cost more than the online update
            return Solution(weights, weights, np.zeros(outputs), np.array(ridge))
        total = self.readout.total()
        if self.model.fed_back and checks.is_auto(self.ridge):
            weights, ridge = self._stable(total, weights, ridge)
        stiff = CAUTIOUS_RIDGE * total.scale()
        cautious = total.solve(stiff) if stiff > ridge else weights
        squares = total.squares(np.vstack([weights - cautious, np.zeros((outputs, outputs))]))
        return Solution(weights, cautious, np.sqrt(squares / self.readout.rows), np.array(ridge))

    def _stable(self, total: Moments, weights: np.ndarray, ridge: float) -> tuple[Any, float]:
        """Teacher forcing hides a loop that is unstable, so close it, and stiffen it if need be."""
        least, trial = self._closed_error(weights), ridge
        expected = UNSTABLE_GAIN * total.error(weights) / self.readout.rows
        while least > expected and (trial := trial * 100) < total.scale():
            if (error := self._closed_error(stiffer := total.solve(trial))) < least:
                weights, ridge, least = stiffer, trial, error
        return weights, ridge

    def _closed_error(self, weights: np.ndarray) -> float:
        model, longest = self.model, int(np.argmax([len(x) for x in self.xs]))
        x, y = model.x.apply(self.xs[longest]), model.y.apply(self.ys[longest])
        errors = (model.follow(weights, x, model.rest) - y)[len(x) // 8 :]
        return float(np.square(errors).sum(axis=1).mean())

    def to_stored(self, resumable: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        arrays = self.model.to_arrays() | self.solution()._asdict()
        xs, ys = self.xs, self.ys
        if resumable:
            arrays["moments"] = np.array([part.matrix for part in self.readout.parts])
        arrays |= {"opening_x": np.concatenate(xs), "opening_y": np.concatenate(ys)}
        counts = {"fitted_rows": self.readout.rows, "waiting": self.waiting}
        return arrays, counts | {"lengths": list(map(len, xs)), "provisional": self.provisional}

    def restore(self, reservoir: Reservoir, arrays: dict[str, Any], notes: dict[str, Any]) -> Self:
        self.model = model = Driven.from_arrays(reservoir, arrays)
        edges = np.cumsum(notes["lengths"])[:-1]
        self.xs, self.ys = (np.split(arrays[name], edges) for name in ("opening_x", "opening_y"))
        self.waiting, self.provisional = notes["waiting"], notes["provisional"]
        self._solution = Solution(*(arrays[name] for name in Solution._fields))
        if "moments" in arrays:
            self.readout.restore(arrays["moments"], notes["fitted_rows"], model.outputs)
        return self


def _rows(sequences: Sequences) -> int:
    return sum(map(len, sequences))


def _opening_rows(rows: int) -> int:
    dropped = max(rows.bit_length() - 2, 0)
    return min(rows >> dropped << dropped, OPENING)


def _extended(old: Sequences, new: Sequences, continues: bool) -> Sequences:
    return [*old[:-1], np.concatenate([old[-1], *new])] if continues else old + new
