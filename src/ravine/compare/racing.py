"""The race: try everyone out, tune, then run from each start."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ravine import ranks
from ravine.compare import tuning, verdict
from ravine.compare.built_in import PROBLEMS
from ravine.compare.course import Course
from ravine.compare.entrants import Entrant, field_of
from ravine.compare.problem import Problem, from_file
from ravine.compare.results import Results, Run, Standing, Surface
from ravine.training.budget import Budget, Clock
from ravine.training.watching import bar

DEFAULT = "pinn"
_TUNING = 2  # runs' worth of time
_TRIALS, _MOST_TRIALS = 6, 14  # a rate that diverges at once leaves time for more
_RETRIES = 2
_SURFACE_SHARE = 0.04


def race(
    problem: Any = DEFAULT,
    optimizers: Iterable[Any] | str | None = None,
    *,
    seconds: float = 60,
    seeds: int = 3,
    batch_sizes: Sequence[int | str] = (),
    schedules: Sequence[str] = (),
    target_loss: float | None = None,
    progress: bool | None = None,
) -> Results:
    """Race optimizers with the same starts, the same time and the same time to tune their rate.

    >>> results = race(lambda: (make_model(), nn.MSELoss(), (x, y)), ["adam", "lm"], seconds=20)
    >>> results.results[0].code

    Args:
        problem: A name in `PROBLEMS`, "file.py:function", a `Problem` such as `table_problem`
            gives, a function that returns `(model, loss_fn, data[, validation])` or a `Setup`, or
            one of those itself, which has only one start. Models are left as they were.
        optimizers: Names, classes or `Entrant`s; by default, a field that suits the problem.
        seconds: For the whole race, without imports and compilation.
        seeds: How many starts. Time that is left over pays for more.
        batch_sizes: Race each optimizer with each of these: numbers, or "full".
        schedules: Race each optimizer with each of these, from `training.SCHEDULES`.
        target_loss: For the time to target; by default, the loss that half the field reaches.
        progress: Whether to show a bar on stderr; by default, only on a terminal.
    """
    Budget(seconds=seconds)
    if seeds < 1:
        raise ValueError(f"seeds must be at least 1, not {seeds}")
    problem = _problem(problem)
    if isinstance(optimizers, str):
        optimizers = [name for name in optimizers.split(",") if name.strip()]
    entrants = field_of(
        problem.optimizers if optimizers is None else optimizers, batch_sizes, schedules
    )
    with ranks.alone(), bar(progress) as show:
        return _Race(problem, entrants, seconds, seeds, show).results(target_loss)


class _Race:
    def __init__(
        self,
        problem: Problem,
        entrants: list[Entrant],
        seconds: float,
        seeds: int,
        show: Callable[[float, str], None],
    ) -> None:
        self.problem, self.seconds, self.seeds, self.show = problem, seconds, seeds, show
        self.course = Course(problem, 0)
        self.standings = [Standing(entrant.name) for entrant in entrants]
        self.field = list(zip(entrants, self.standings, strict=True))  # those still in the race
        self.best_trials: dict[str, Run] = {}
        self.clock, self.training_seconds = Clock(), 0.0
        self.running_seconds = seconds * (1 - _SURFACE_SHARE * self.course.planar)

    def results(self, target: float | None) -> Results:
        with self.clock.listening():
            self._try_out()
            self._tune()
            run_seconds = self._run_seconds(tuning=False)
            self._run(run_seconds)
            surface = self._surface() if self.course.planar and self.field else None
        setup = self.course.setup
        for entrant, standing in self.field:
            standing.code = entrant.code(setup, standing.lr if entrant.tuned else None, run_seconds)
        metric = "training loss" if setup.validation is None else "validation loss"
        floor = (100 * torch.finfo(self.course.params[0].dtype).eps) ** 2 * abs(
            self.course.first_loss
        )
        target = verdict.rank(self.standings, floor, target)
        close = verdict.within_noise(self.standings, floor)
        self.show(1, "")
        return Results(
            results=self.standings,
            problem=self.problem.name,
            description=self.problem.description,
            metric=metric,
            target=target,
            floor=floor,
            recommendation=verdict.recommendation(self.standings, close, metric, floor),
            within_noise=close,
            seeds=max(len(each.runs) for each in self.standings),
            run_seconds=run_seconds,
            seconds=self.clock(),
            overhead=1 - self.training_seconds / self.clock(),
            notes=list(self.problem.notes),
            surface=surface,
        )

    def _try_out(self) -> None:
        """Leave out whoever cannot take the problem, before its time is shared out."""
        limit = max(0.2, self.seconds / len(self.field) / self.seeds)
        for entrant, standing in self.field:
            self.show(0, f"trying {entrant.name}")
            before, modules = self.clock(), -1
            while modules != len(sys.modules):  # a try that had to import is start-up
                self.clock.set(before)
                modules = len(sys.modules)
                failure = self.course.try_out(entrant, limit).failure
            standing.status = "ok" if failure in ("", "diverged") else failure
        self.field = [pair for pair in self.field if pair[1].status == "ok"]

    def _tune(self) -> None:
        allowed = _TUNING * self._run_seconds(tuning=True)
        for entrant, standing in self.field:
            standing.lr = entrant.options.get("lr")
            if not entrant.tuned:
                continue
            start, losses = self.clock(), dict[float, float]()
            first = float(entrant.example.defaults.get("lr") or 1e-3)
            while (
                len(losses) < _MOST_TRIALS and (lr := tuning.next_rate(losses, first)) not in losses
            ):
                trial = self._timed(self.course, entrant, lr, allowed / _TRIALS, "tuning")
                # Without the start, or all rates that are too high would tie.
                losses[lr] = math.inf if trial.failure else min(trial.losses[1:])
                if tuning.best_rate(losses) == lr:
                    self.best_trials[entrant.name] = trial
                if self.clock() - start > allowed * (1 - 0.5 / _TRIALS):
                    break
            standing.lr, standing.tuning_seconds = tuning.best_rate(losses), self.clock() - start
            standing.trials = [
                (lr, loss if loss < math.inf else None) for lr, loss in sorted(losses.items())
            ]

    def _run(self, seconds: float) -> None:
        """A round for each start, while there is time for most of another."""
        for seed in range(4 * self.seeds if self.field else 0):
            start = self.clock()
            course = Course(self.problem, seed) if seed else self.course
            for entrant, standing in self.field:
                standing.runs.append(self._final(course, entrant, standing, seconds))
            round_seconds = self.clock() - start
            late = 0.1 * self.seconds if seed + 1 < self.seeds else 0.0
            if self.clock() + round_seconds > self.running_seconds + late:
                break

    def _final(self, course: Course, entrant: Entrant, standing: Standing, seconds: float) -> Run:
        """A rate that held for a short trial may fail a whole run, which then is a trial too."""
        retries = _RETRIES if entrant.tuned and not standing.runs else 0
        while True:
            start, lr = self.clock(), standing.lr if entrant.tuned else None
            run = self._timed(course, entrant, lr, seconds, f"start {course.seed + 1}:")
            if not retries or lr is None or not tuning.broke(run, self.best_trials[entrant.name]):
                return run
            standing.tuning_seconds += self.clock() - start
            standing.trials = sorted((dict(standing.trials) | {lr: None}).items())
            standing.lr, retries = tuning.rounded(lr / 2), retries - 1

    def _timed(
        self, course: Course, entrant: Entrant, lr: float | None, seconds: float, what: str
    ) -> Run:
        self.show(self.clock() / self.seconds, f"{what} {entrant.name}")
        run = course.run(entrant, lr, seconds=seconds)
        self.training_seconds += run.training_seconds
        return run

    def _run_seconds(self, tuning: bool) -> float:
        runs = sum(self.seeds + _TUNING * (tuning and entrant.tuned) for entrant, _ in self.field)
        left = max(self.running_seconds - self.clock(), 0.1 * self.seconds)
        return left / max(runs, 1)

    def _surface(self) -> Surface:
        bounds = self.problem.bounds
        if bounds is None:
            runs = [standing.runs[0] for _, standing in self.field]
            points = np.array([p for run in runs for p in run.path[: 1 if run.failure else None]])
            low, high = points.min(0), points.max(0)
            margin = 0.2 * (high - low) + (high == low)
            bounds = tuple(np.stack([low - margin, high + margin], 1).ravel())
        return self.course.surface(bounds, _SURFACE_SHARE * self.seconds)


def _problem(given: Any) -> Problem:
    if isinstance(given, Problem):
        return given
    if callable(given):
        return Problem(getattr(given, "__name__", "").strip("<>") or "problem", given)
    if not isinstance(given, str | os.PathLike):
        return Problem("problem", lambda: given)
    name = os.fspath(given)
    if built_in := PROBLEMS.get(name.lower().replace("_", "-")):
        return built_in
    if ".py:" in name:
        return from_file(name)
    if name.endswith(".py"):
        raise ValueError(f"name the function that builds the problem, as in {name}:build")
    if Path(name).suffix or Path(name).exists():
        from ravine.compare.tabular import table_problem

        return table_problem(name, None)  # which says what it lacks
    raise ValueError(f"unknown problem {name!r}; choose from {', '.join(PROBLEMS)}")
