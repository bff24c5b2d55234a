"""One series' forecast: prepare it, try the members from many origins, and blend them."""

from collections.abc import Sequence

import numpy as np

from ravine.forecast import intervals
from ravine.forecast.echo import Echoes
from ravine.forecast.prepare import Prepared
from ravine.forecast.smoothing import Smoothers
from ravine.reservoir import Ensemble

SHORTEST_SMOOTHED = 4
SHORTEST_ECHOED = (64, 16)  # for each ensemble; below that it costs time and adds nothing
WINDOW = 5000  # older values are left out, unless they are within eight of the longest season
ORIGINS = 32
SHARPNESS = 4.0  # a member's weight falls as this power of its error
OPTIMISM = 4.0  # how much a member's log error on its own data is raised, per parameter per value
EVEN_LENGTH = 250.0  # on a shorter series the smoothers start ahead of the reservoirs
HEAD_START = 1.3  # in log weight, for each factor of e by which it is shorter


def predict(
    y: np.ndarray,
    seasons: Sequence[int],
    horizon: int,
    regressors: np.ndarray | None,
    levels: Sequence[float],
    ensembles: Sequence[Ensemble],
) -> np.ndarray:
    """Rows of `horizon` values: the forecast, then each level's low and high.

    y may have gaps inside. The second ensemble sees the whole series, level and seasons.
    """
    start = max(0, len(y) - max(WINDOW, 8 * max(seasons, default=0)))
    start += int(np.argmax(~np.isnan(y[start:])))
    regressors = None if regressors is None else regressors[start:]
    prepared = Prepared(y[start:], seasons, horizon, regressors)
    x, seen = prepared.x, prepared.seen
    if seen.sum() < SHORTEST_SMOOTHED or np.ptp(x) < 1e-13:
        size = np.sqrt(np.mean(np.diff(x) ** 2)) if len(x) > 1 else abs(x[0])
        path, spread = np.full(horizon, x[-1]), size * np.sqrt(1 + np.arange(horizon))
    else:
        path, spread = _blend(prepared, seasons, horizon, ensembles)
    offsets = intervals.offsets(tuple(levels), int(seen.sum()))
    return prepared.restore(path + offsets[:, None] * spread)


def _blend(
    prepared: Prepared, seasons: Sequence[int], horizon: int, ensembles: Sequence[Ensemble]
) -> tuple[np.ndarray, np.ndarray]:
    """The path of x, and the scale of its error at each step."""
    x, seen = prepared.x, prepared.seen
    n, count = len(x), int(seen.sum())
    main = seasons[0] if seasons and n >= 2 * seasons[0] else 1
    members: list[Smoothers | Echoes] = [Smoothers(x, seen, main)]
    for ensemble, whole, shortest in zip(ensembles, (False, True), SHORTEST_ECHOED, strict=True):
        if count >= shortest:
            members.append(Echoes(ensemble, prepared, seasons, whole=whole))

    # The trials do not depend on the horizon, so a longer forecast begins with the shorter one.
    steps = min(n // 3, max(2 * main, 12, n // 30), 200)
    origins = np.append(_choose_origins(seen), n)
    paths = np.array([member.paths(origins, steps) for member in members])
    truth = np.append(np.where(seen, x, np.nan), np.full(steps, np.nan))
    errors = truth[origins[:-1, None] + np.arange(steps)] - paths[:, :-1]
    parameters = np.array([member.parameters for member in members])
    weights = _weigh(_mean_absolute(errors), parameters / count, count)

    futures = paths[:, -1, :horizon]
    if horizon > steps:
        futures = np.array([member.paths(origins[-1:], horizon)[0] for member in members])
    trial = _mean_absolute((weights[:, None] * errors).sum(0))
    spent = weights[:, -1] @ parameters + prepared.parameters
    path = (weights.take(np.arange(horizon), 1, mode="clip") * futures).sum(0)
    return path, intervals.error_scale(trial, horizon, spent, count)


def _choose_origins(seen: np.ndarray) -> np.ndarray:
    """Times in the last two thirds. The golden ratio spreads them evenly over every season."""
    times = np.flatnonzero(seen)
    times = times[len(times) // 3 :]
    if len(times) <= ORIGINS:
        return times
    return np.unique(times[(np.arange(ORIGINS) * 0.6180339887 % 1 * len(times)).astype(int)])


def _mean_absolute(errors: np.ndarray) -> np.ndarray:
    """Over the origins, for each step. A step that met only gaps takes the worst of the others."""
    known = ~np.isnan(errors)
    means = np.where(known, np.abs(errors), 0).sum(-2) / np.maximum(known.sum(-2), 1)
    return np.where(known.any(-2), means, means.max(-1, keepdims=True)) + 1e-14


def _weigh(errors: np.ndarray, complexity: np.ndarray, count: int) -> np.ndarray:
    """Each member's share at each step, from its errors up to that step."""
    so_far = np.log(errors).cumsum(1) / np.arange(1, errors.shape[1] + 1)
    scores = -SHARPNESS * (so_far + OPTIMISM * complexity[:, None])
    scores[0] += HEAD_START * np.log(EVEN_LENGTH / min(count, 1000))
    weights = np.exp(scores - scores.max(0))
    return weights / weights.sum(0)
