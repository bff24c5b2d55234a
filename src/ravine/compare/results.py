"""What a race found, as plain data."""

import json
import math
import re
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Run:
    """One optimizer from one start. `seconds`, `steps` and `losses` are its curve."""

    lr: float | None
    seconds: list[float] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    failure: str = ""
    training_loss: float = 0.0  # at the end
    training_seconds: float = 0.0  # without the time spent measuring the curve
    path: list[list[float]] = field(default_factory=list)  # of a problem with two parameters
    path_steps: list[int] = field(default_factory=list)
    damping: list[float] = field(default_factory=list)  # for each step of Hessian-free
    cg_iterations: list[int] = field(default_factory=list)

    @property
    def loss(self) -> float:
        """The lowest, as `fit` with `keep_best` would end on; infinite for a run that failed."""
        return math.inf if self.failure else min(self.losses)

    def seconds_to(self, target: float) -> float:
        reached = (t for t, loss in zip(self.seconds, self.losses, strict=True) if loss <= target)
        return next(reached, math.inf)


@dataclass
class Standing:
    """One optimizer over all seeds. A figure is None where it failed or never got there."""

    optimizer: str
    loss: float | None = None  # the median
    lowest: float | None = None
    highest: float | None = None
    seconds_to_target: float | None = None
    lr: float | None = None
    tuning_seconds: float = 0.0
    status: str = "ok"
    code: str = ""
    trials: list[tuple[float, float | None]] = field(default_factory=list)  # (rate, loss)
    runs: list[Run] = field(default_factory=list)


@dataclass
class Surface:
    """The loss on a grid of two parameters, with a row for each y."""

    x: list[float]
    y: list[float]
    loss: list[list[float]]


@dataclass
class Results:
    """`results` has the best first."""

    results: list[Standing]
    problem: str
    description: str
    metric: str
    target: float | None
    floor: float  # losses under this are rounding error, and tie
    recommendation: str
    within_noise: list[str]  # of the leader
    seeds: int
    run_seconds: float
    seconds: float
    overhead: float  # the share of `seconds` that was not training
    notes: list[str]
    surface: Surface | None = None

    def as_dict(self) -> dict[str, Any]:
        return _finite(asdict(self))

    def to_json(self) -> str:
        return json.dumps(self.as_dict(), allow_nan=False)

    def table(self) -> list[list[str]]:
        """A header, then a row for each optimizer."""
        rows = [["optimizer", self.metric, "range", "to target", "rate", "tuning"]]
        for each in self.results:
            spread = f"{figure(each.lowest, 3)} to {figure(each.highest, 3)}"
            tuning = f"{len(each.trials)} in {each.tuning_seconds:.2g} s" if each.trials else "none"
            reached = "-" if each.seconds_to_target is None else f"{each.seconds_to_target:.2g} s"
            loss = re.split(":| from", each.status)[0] if each.loss is None else figure(each.loss)
            spread = "-" if each.loss is None or self.seeds < 2 else spread
            rows.append([each.optimizer, loss, spread, reached, figure(each.lr, 2), tuning])
        return rows

    def remarks(self) -> list[str]:
        method = (
            f"Each optimizer ran for {self.run_seconds:.2g} s from each of {self.seeds} "
            f"start{'s' * (self.seeds != 1)}. A run counts its lowest {self.metric}, "
            f"and the table gives the median. The target is {figure(self.target)}."
        )
        trouble = [f"{e.optimizer}: {e.status}" for e in self.results if e.status != "ok"]
        return [method, *trouble, *self.notes]

    def __str__(self) -> str:
        rows, leader = self.table(), self.results[0]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        table = [
            "  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows
        ]
        code = [f"    {leader.code}"] if leader.loss is not None else []
        heading = f"{self.problem}: {self.description}".removesuffix(": ")
        lines = [heading, "", *table, "", *self.remarks(), "", self.recommendation, *code]
        # Names come from users' files, and must not steer the terminal.
        return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines)


def figure(value: float | None, digits: int = 4) -> str:
    return "-" if value is None else f"{float(f'{value:.{digits}g}'):g}"


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
