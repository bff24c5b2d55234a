"""A bank of exponential smoothers, averaged by how well each follows the series.

    forecast  ŷ = level + drift + φ·trend + season
    update    level += α·e,  trend += αβ·e,  season += γ(1 − α)·e,  with e = y − ŷ

A grid takes the place of an optimizer: it is quicker, and on a short series the average over the
plausible settings forecasts better than the single best one.
"""

import itertools

import numpy as np

from ravine.jit import kernel

ALPHAS = (0.01, 0.05, 0.12, 0.22, 0.35, 0.5, 0.65, 0.8, 0.92, 1.0)
BETAS = (0.0, 0.4, 1.5)  # a year's worth, like the damping
GAMMAS = (0.0, 0.15)
DRIFTS = (0.5, 1.0)  # shares of the series' overall slope; a half is the Theta method
GRID = np.array(list(itertools.product(ALPHAS, BETAS, GAMMAS, DRIFTS)))
YEARLY_DAMPING = 0.4
OUTLIER = 2.0  # in mean absolute steps
SHARPNESS = 6.0
NEGLIGIBLE = 1e-3


class Smoothers:
    """The bank, fitted to a series without its fixed seasons. Only `seen` values count."""

    parameters = 3.0

    def __init__(self, x: np.ndarray, seen: np.ndarray, season: int) -> None:
        time = np.arange(len(x)) - (len(x) - 1) / 2
        slope = time @ x / (time @ time)
        year = min(max(season, 4), 12)  # in steps; a fair guess, too, where there is no calendar
        damping = YEARLY_DAMPING ** (1 / year)
        limit = OUTLIER * np.abs(np.diff(x)).mean()
        self._series = (np.where(seen, x, np.nan), x, season, damping, limit)
        grid = (GRID if season > 1 else GRID[GRID[:, 2] == 0]) * [1, 1 / year, 1, slope]
        losses = _run(*self._series, grid, np.ones(len(grid)), np.empty(0, np.int64), 0)[0] + 1e-12
        # The likelihood would raise this ratio to the power n; √n keeps more members in play.
        weights = (losses.min() / losses) ** (SHARPNESS * np.sqrt(seen.sum()))
        kept = weights > NEGLIGIBLE
        self._grid, self._weights = grid[kept], weights[kept] / weights[kept].sum()

    def paths(self, origins: np.ndarray, steps: int) -> np.ndarray:
        """Row i forecasts x[origins[i]:] from what comes before it. The origins ascend."""
        return _run(*self._series, self._grid, self._weights, origins, steps)[1]


@kernel
def _run(
    x: np.ndarray,
    filled: np.ndarray,
    period: int,
    damping: float,
    limit: float,
    grid: np.ndarray,
    weights: np.ndarray,
    origins: np.ndarray,
    steps: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Each smoother's absolute one-step error, the recent counting more; and their joint paths."""
    losses, paths = np.zeros(len(grid)), np.zeros((len(origins), steps))
    for member in range(len(grid)):
        alpha, beta, gamma, drift = grid[member]
        first = min(len(x), int(1 / alpha + 0.5))
        level, trend, season = -drift * (first + 1) / 2, 0.0, np.zeros(period)
        for t in range(first):
            level += filled[t] / first
        row, phase, before = 0, 0, 0.0
        for t in range(len(x)):
            trend *= damping
            level += drift + trend
            error = x[t] - level - season[phase]
            if not np.isnan(error):
                losses[member] += abs(error) * (0.5 + t / len(x)) / len(x) if t else 0.0
                # One large error may be an outlier; a second on the same side is a new level.
                shifted = abs(before) > limit and before * error > 0
                before = error
                error = error if shifted else min(max(error, -limit), limit)
                level += alpha * error
                trend += alpha * beta * error
                season[phase] += gamma * (1 - alpha) * error
            phase = phase + 1 if phase + 1 < period else 0
            if row < len(origins) and origins[row] == t + 1:
                ahead, slope = level, trend
                for step in range(steps):
                    slope *= damping
                    ahead += drift + slope
                    paths[row, step] += weights[member] * (ahead + season[(phase + step) % period])
                row += 1
    return losses, paths
