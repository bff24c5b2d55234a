"""From runs to a ranking and a recommendation."""

import math
import statistics

import numpy as np
from scipy import special

from ravine.compare.results import Standing, figure


def rank(standings: list[Standing], floor: float, target: float | None) -> float | None:
    """Fill in each standing's figures and sort them, best first. Returns the target.

    By default that is the loss which half of the optimizers reach.
    """
    for each in standings:
        losses = [run.loss for run in each.runs] or [math.inf]
        each.loss = _finite(statistics.median_high(losses))
        each.lowest, each.highest = _finite(min(losses)), _finite(max(losses))
        if failures := [run.failure for run in each.runs if run.failure]:
            some = f" from {len(failures)} of {len(losses)} starts"
            each.status = failures[0] + some * (len(failures) < len(losses))
    finishers = [each for each in standings if each.loss is not None]
    if target is None and finishers:
        target = statistics.median_low(_level(each.loss, floor) for each in finishers)
    for each in finishers:
        times = (run.seconds_to(target) for run in each.runs)  # type: ignore[arg-type]
        each.seconds_to_target = _finite(statistics.median_high(times))
    standings.sort(key=lambda e: (_level(e.loss, floor), _level(e.seconds_to_target, 0)))
    return target


def within_noise(standings: list[Standing], floor: float) -> list[str]:
    """Those whom the leader does not beat in a paired, one-sided t-test at 95%."""
    leader, *others = standings
    rivals = [other for other in others if other.loss is not None]
    return [other.optimizer for other in rivals if not _beats(leader, other, floor)]


def recommendation(standings: list[Standing], close: list[str], metric: str, floor: float) -> str:
    leader = standings[0]
    if leader.loss is None:
        return "No optimizer finished, so there is none to recommend."
    if all(run.loss >= run.losses[0] for run in leader.runs):
        return f"No optimizer lowered the {metric}: give the race more seconds."
    exact = " (rounding error)" * (abs(leader.loss) <= floor)
    text = f"Use {leader.optimizer}: its {metric} is {figure(leader.loss)}{exact}"
    if len(leader.runs) < 2:
        return f"{text}. One start cannot tell a lead from noise."
    if close:
        names = close[0] if len(close) == 1 else f"{', '.join(close[:-1])} and {close[-1]}"
        return f"{text}. The lead over {names} is within noise, so they may serve as well."
    if len(standings) < 2 or (second := standings[1]).loss is None:
        return f"{text}."
    if abs(second.loss) <= floor:
        return f"{text}, and it gets there before {second.optimizer}."
    return f"{text}, against {figure(second.loss)} for {second.optimizer}."


def _beats(leader: Standing, other: Standing, floor: float) -> bool:
    pairs = list(zip(leader.runs, other.runs, strict=True))
    values = np.array([[_level(run.loss, floor) for run in pair] for pair in pairs])
    if (values == floor).all():
        values = np.array([[run.seconds_to(floor) for run in pair] for pair in pairs])
    if len(values) < 2 or not np.isfinite(values[:, 0]).all():
        return False
    values = values[np.isfinite(values[:, 1])]  # a start from which the other failed is a win
    gaps = np.diff(np.log(values) if (values > 0).all() else values)[:, 0]
    if len(gaps) < 2:
        return bool((gaps > 0).all())
    error = gaps.std(ddof=1) / math.sqrt(len(gaps))
    return bool(gaps.mean() > special.stdtrit(len(gaps) - 1, 0.95) * error)


def _level(value: float | None, floor: float) -> float:
    return math.inf if value is None else floor if abs(value) <= floor else value


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
