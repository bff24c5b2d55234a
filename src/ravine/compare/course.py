"""One starting point of a problem, from which every optimizer runs."""

import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector
from torch.overrides import TorchFunctionMode

from ravine import optim
from ravine.compare.entrants import Entrant
from ravine.compare.problem import Problem, Setup
from ravine.compare.results import Run, Surface
from ravine.training import History, fit
from ravine.training.batches import feed_of
from ravine.training.budget import Clock
from ravine.training.checkpoint import Tensors
from ravine.training.randomness import seeded
from ravine.training.task import Task

_MOST_ITERATIONS = 5  # in a step of L-BFGS
_MEASURING_SHARE = 0.04  # of a run's time
_POINTS = 60  # on a curve, besides those of its first steps
_PATH_POINTS = 300


class Course:
    def __init__(self, problem: Problem, seed: int) -> None:
        with seeded(seed, torch.device("cpu")):
            self.setup = setup = Setup.of(problem.build())
        self.seed, self.params = seed, [p for p in setup.model.parameters() if p.requires_grad]
        if not self.params:
            raise ValueError(f"the model of {problem.name} has no parameters to train")
        self.planar = sum(param.numel() for param in self.params) == 2
        self._weights = Tensors([*self.params, *setup.model.buffers()])
        self._start = self._weights.state_dict()
        self._task = Task(setup.model, self.params[0].device, setup.loss_fn, setup.forward)
        judged = setup.data if setup.validation is None else setup.validation
        self._validate = setup.validation if callable(setup.validation) else None
        self._feed = None if self._validate else feed_of(judged, self.params[0], shuffle=False)
        try:
            self.first_loss = self.loss()
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"the loss of {problem.name} cannot be computed: {error}") from error
        if not math.isfinite(self.first_loss):
            raise ValueError(
                f"the loss of {problem.name} starts at {self.first_loss}: look for NaN in its data"
            )
        start = time.perf_counter()
        self.loss()
        self.measuring_seconds = time.perf_counter() - start

    def loss(self) -> float:
        """What runs are judged by. Any sampling in it is the same every time."""
        with self._task.evaluating(), seeded(self.seed, self._task.device):
            return float(self._validate() if self._validate else self._task.mean_loss(self._feed))  # type: ignore[arg-type]

    def run(self, entrant: Entrant, lr: float | None, **budget: Any) -> Run:
        """Whatever goes wrong is the run's `failure`. The model ends as it began."""
        setup, run = self.setup, Run(lr, [0.0], [0], [self.first_loss])
        try:
            optimizer = entrant.create(setup.model, lr)
            if "max_iter" in optimizer.defaults.keys() - entrant.options.keys():
                # Short steps end on time, and a path shows each iteration.
                most = 1 if self.planar or "steps" in budget else _MOST_ITERATIONS
                optimizer.param_groups[0]["max_iter"] = min(most, optimizer.defaults["max_iter"])
            recorder = _Recorder(self, run, optimizer, budget.get("seconds", math.inf))
            options: dict[str, Any] = entrant.arguments(setup) | budget
            options |= {"seed": self.seed, "progress": False}
            if options.get("schedule") == "plateau":
                options["validation"] = lambda: run.losses[-1]
            with warnings.catch_warnings(action="ignore"):
                history = fit(
                    setup.model,
                    setup.loss_fn,
                    setup.data,
                    forward=setup.forward,
                    optimizer=optimizer,
                    callback=recorder,
                    **options,
                )
            recorder.finish(history)
        except Exception as error:  # the race goes on
            run.failure = f"cannot run: {' '.join(str(error).split()) or type(error).__name__}"
        finally:
            self._weights.load_state_dict(self._start)
            setup.model.zero_grad()
        return run

    def try_out(self, entrant: Entrant, seconds: float) -> Run:
        """Two steps, which compile what they need, cut short if they take over `seconds`."""
        clock = Clock()
        with clock.listening(), _Deadline(lambda: clock() > seconds) as deadline:
            run = self.run(entrant, None if entrant.self_tuning else 1e-6, steps=2)
        if deadline.passed:
            run.failure = f"too slow: two steps take more than {seconds:.2g} s"
        return run

    def surface(self, bounds: tuple[float, ...], seconds: float) -> Surface:
        """As fine a grid as `seconds` pay for."""
        side = int(np.clip(math.sqrt(seconds / self.measuring_seconds), 12, 80))
        xs, ys = (np.linspace(low, high, side).tolist() for low, high in (bounds[:2], bounds[2:]))
        cells = [cell for param in self.params for cell in param.data.view(-1)]

        def loss_at(x: float, y: float) -> float:
            cells[0].fill_(x)
            cells[1].fill_(y)
            return self.loss()

        try:
            return Surface(xs, ys, [[loss_at(x, y) for x in xs] for y in ys])
        finally:
            self._weights.load_state_dict(self._start)


class _Recorder:
    """Draws a run's curve: densely at first, and never for more than a small share of its time."""

    def __init__(self, course: Course, run: Run, optimizer: Any, seconds: float) -> None:
        self.course, self.run, self.seconds = course, run, seconds
        self._hessian_free = optimizer if isinstance(optimizer, optim.HessianFree) else None
        self._measuring = self._due = self._last_step = 0.0
        self._note_place(0)

    def __call__(self, history: History) -> bool:
        now = history.elapsed
        if self._hessian_free and (report := self._hessian_free.last_step):
            self.run.damping.append(report.damping)
            self.run.cg_iterations.append(report.cg_iterations)
        self._note_place(history.steps)
        affordable = self._measuring + self.course.measuring_seconds <= _MEASURING_SHARE * (
            now + self.seconds / 4
        )
        if now >= self._due and affordable:
            self._measure(history)
            self._due = now + min(now / 4, self.seconds / _POINTS)
        step, self._last_step = now - self._last_step, now
        return now + step / 2 > self.seconds  # long steps end nearest to the time, not past it

    def finish(self, history: History) -> None:
        run = self.run
        run.training_seconds = history.elapsed - self._measuring
        run.training_loss = history.recent_loss(20)
        if history.stop_reason != "diverged" and run.steps[-1] != history.steps:
            self._measure(history)

        blown = history.recent_loss(3) > history.loss[0] + 1e3 * abs(history.loss[0])
        if history.stop_reason == "diverged" or blown or not all(map(math.isfinite, run.losses)):
            run.failure = "diverged"
        if self.course.planar and not run.failure:
            self._add_place(history.steps)

    def _measure(self, history: History) -> None:
        start = time.perf_counter()
        self.run.losses.append(self.course.loss())
        self.run.seconds.append(history.elapsed)
        self.run.steps.append(history.steps)
        self._measuring += time.perf_counter() - start

    def _note_place(self, step: int) -> None:
        if self.course.planar and step % 2 ** (len(self.run.path) // _PATH_POINTS * 3) == 0:
            self._add_place(step)

    def _add_place(self, step: int) -> None:
        self.run.path.append(parameters_to_vector(self.course.params).tolist())
        self.run.path_steps.append(step)


class _Deadline(TorchFunctionMode):
    """Raises from the first derivative that is asked for after the time is up."""

    passed = False

    def __init__(self, is_up: Callable[[], bool]) -> None:
        super().__init__()
        self._is_up = is_up

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.passed and func is torch.autograd.grad and self._is_up():
            self.passed = True
            raise TimeoutError
        return func(*args, **(kwargs or {}))
