"""How far the truth may lie from a forecast. The constants are fitted to real series."""

import functools

import numpy as np
from scipy.special import stdtrit

TAILS = 5  # degrees of freedom of Student's t: real errors have heavier tails than the normal
WIDENING = 1.1
FITTING = 0.4  # further widening for each parameter a value
FIRST_STEP = 0.15  # and for the very step that the members were fitted to predict
DRIFTING = 16.0  # and for a trend carried as far as the series is long
WALK, WALK_WEIGHT = 0.5, 20  # a random walk's error grows as the root of the step


def error_scale(trial: np.ndarray, horizon: int, parameters: float, count: int) -> np.ndarray:
    """The mean absolute errors of the trials, smoothed, continued as a power of the step, widened.

    The trials ran on the `count` values that the members were fitted to. Real errors are larger:
    by more the more parameters were fitted, and the further a wandering series is carried.
    """
    steps, ahead = len(trial), np.arange(1, horizon + 1)
    trial, early = _rising(trial), max(1, steps // 6)
    growth = np.log(trial[-1] / trial[early - 1]) / np.log(steps / early) if steps > 1 else WALK
    growth = (count * min(growth, 1) + WALK_WEIGHT * WALK) / (count + WALK_WEIGHT)
    curve = trial[np.minimum(ahead, steps) - 1] * np.maximum(1, ahead / steps) ** growth
    optimism = WIDENING * (1 + FITTING * min(parameters / count, 1)) * (1 + FIRST_STEP / ahead)
    return curve * optimism * np.sqrt(1 + DRIFTING * growth * np.minimum(ahead / count, 1))


def _rising(errors: np.ndarray) -> np.ndarray:
    """Averaged over a third of the step either way, and never falling."""
    steps = np.arange(1, len(errors) + 1)
    low, high = steps - 1 - steps // 3, np.minimum(steps + steps // 3, len(errors))
    sums = np.append(0, errors.cumsum())
    return np.maximum.accumulate((sums[high] - sums[low]) / (high - low))


def offsets(levels: tuple[float, ...], count: int) -> np.ndarray:
    """In error scales: 0 for the forecast, then each level's low and high."""
    return _offsets(levels, min(max(count - 1, 2), TAILS))


@functools.lru_cache(maxsize=16)
def _offsets(levels: tuple[float, ...], freedom: int) -> np.ndarray:
    return np.append(0, np.outer(stdtrit(freedom, 0.5 + np.array(levels) / 200), [-1, 1]))
