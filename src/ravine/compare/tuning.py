"""The search for a learning rate."""

import math
from collections.abc import Mapping

from ravine.compare.results import Run

_STRIDE = 8.0


def next_rate(losses: Mapping[float, float], first: float) -> float:
    """Stride on until the best rate has a worse one on each side, then halve the wider gap."""
    if not losses:
        return first
    rates = sorted(losses)
    i = rates.index(best_rate(losses))
    if math.isinf(losses[rates[i]]):
        return rounded(rates[0] / _STRIDE**2)
    if i == len(rates) - 1:
        return rounded(rates[i] * _STRIDE)
    if i == 0:
        return rounded(rates[0] / _STRIDE)
    gaps = [
        (abs(math.log(other / rates[i])), -losses[other], other)
        for other in rates[i - 1 : i + 2 : 2]
    ]
    _, _, other = max(gaps, key=lambda gap: (round(gap[0], 1), gap[1]))
    return rounded(math.sqrt(rates[i] * other))


def best_rate(losses: Mapping[float, float]) -> float:
    """Of rates that tie, the highest got there soonest."""
    return min(losses, key=lambda rate: (losses[rate], -rate if losses[rate] < math.inf else rate))


def broke(run: Run, trial: Run) -> bool:
    """Whether a whole run diverged, or did worse than a short trial even on the training data."""
    if run.failure or trial.failure:
        return run.failure == "diverged"
    return min(run.losses) > min(trial.losses) and run.training_loss > trial.training_loss


def rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
