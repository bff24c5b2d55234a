"""Take out of a series what is simple to put back: regressors, changing variance and seasons."""

from collections.abc import Sequence

import numpy as np

from ravine.forecast.seasons import bridge, moving_average, seasonal_profile, without_phase_means
from ravine.forecast.spikes import find_spikes

POWERS = (1.0, 0.5, 0.0)
POWER_RELUCTANCE = 1.0  # a logarithm makes trends exponential, so it must earn its place


class Prepared:
    """y = (x + seasons) through an inverse power, times a size, plus the regressors' effect."""

    def __init__(
        self, y: np.ndarray, seasons: Sequence[int], horizon: int, regressors: np.ndarray | None
    ) -> None:
        """`regressors` has a row for each step of y and of the horizon."""
        n, main = len(y), seasons[0] if seasons and len(y) >= 2 * seasons[0] else 1
        self.seen = ~np.isnan(y)
        self._size = np.abs(y[self.seen]).max() or 1.0
        # Values that rest on zero, such as sales, stay above it; values that pass by may cross.
        self._floor = 0.0 if y[self.seen].min() == 0 and (y == 0).sum() > 1 else -np.inf
        y = _fill_gaps(y / self._size, main)
        self._effect, self.parameters = np.zeros(horizon), 0.0
        if regressors is not None:
            effect, self.parameters = _regression(y, self.seen, regressors, main)
            y = _fill_gaps(np.where(self.seen, y - effect[:n], np.nan), main)
            self._effect = effect[n:]
        if (spikes := find_spikes(y, seasons)).any():
            self.seen &= ~spikes
            y = _fill_gaps(np.where(self.seen, y, np.nan), main)
        self._power = _choose_power(y, main)
        z = _box_cox(y, self._power)

        time, seasonal = np.arange(n + horizon), np.zeros(n + horizon)
        for period in seasons:
            # A few weeks show the shape of a week poorly: the readouts' lags do better.
            if period == seasons[0] or n >= 8 * period or period > 12 * seasons[0]:
                profile, cost = seasonal_profile(z - seasonal[:n], period)
                seasonal += profile[time % period]
                self.parameters += cost
        self.seasonal = seasonal
        self.x = bridge(np.where(self.seen, z - seasonal[:n], np.nan))
        self._ceiling = z.max() + 10 * np.ptp(z)

    def restore(self, x: np.ndarray) -> np.ndarray:
        """Values of y for these values of x, whose last axis is the horizon."""
        z = x + self.seasonal[len(self.x) :]
        if self._power == 0:
            z = np.exp(np.minimum(z, min(self._ceiling, 30)))
        elif self._power != 1:
            z = np.maximum(self._power * z, 0) ** (1 / self._power)
        return np.maximum((z + self._effect) * self._size, self._floor)


def _fill_gaps(y: np.ndarray, period: int) -> np.ndarray:
    """Straight lines across the gaps, with the season's shape laid over them."""
    seen, filled = ~np.isnan(y), bridge(y)
    if period == 1 or seen.all():
        return filled
    phase = np.arange(len(y)) % period
    counts = np.maximum(np.bincount(phase[seen], minlength=period), 1)
    for _ in range(3):
        swings = (y - moving_average(filled, period))[seen]
        shape = (np.bincount(phase[seen], swings, period) / counts)[phase]
        filled = (bridge(y - shape) + shape).clip(y[seen].min(), y[seen].max())
    return filled


def _box_cox(y: np.ndarray, power: float) -> np.ndarray:
    return np.log(y) if power == 0 else y**power / power


def _choose_power(y: np.ndarray, period: int) -> float:
    """The power under which the steps, less their seasonal means, are likeliest."""
    if len(y) < max(12, 2 * period + 2) or y.min() <= 0 or y.max() < 1.2 * y.min():
        return 1.0
    jacobian = np.log(y[1:]).sum() + POWER_RELUCTANCE * np.sqrt(len(y))

    def cost(power: float) -> float:
        steps = without_phase_means(np.diff(_box_cox(y, power)), period)
        return len(steps) * np.log(np.abs(steps).mean() + 1e-12) + (1 - power) * jacobian

    return min(POWERS, key=cost)


def _regression(
    y: np.ndarray, seen: np.ndarray, regressors: np.ndarray, period: int
) -> tuple[np.ndarray, float]:
    """The regressors' effect at every step, and how many parameters it has cost.

    Each enters as itself, its square and its last value. The fit is on what trend, season and
    autocorrelation leave (Cochrane and Orcutt), or two series that merely drift would seem related.
    """
    n = len(y)
    varying = regressors[:, np.ptp(regressors[:n], axis=0) > 0]
    if not varying.size or n < 8:
        return np.zeros(len(regressors)), 0.0
    u = (varying - varying[:n].mean(0)) / varying[:n].std(0)
    # A square is not trusted beyond the values that it was fitted on.
    squares = u.clip(u[:n].min(0), u[:n].max(0)) ** 2
    terms = np.column_stack([u, squares, np.vstack([u[:1], u[:-1]])])
    terms -= terms[:n].mean(0)
    columns = np.column_stack([y, np.arange(n) / n, terms[:n]])
    usable, rho = seen[1:] & seen[:-1], 0.9
    usable = usable if usable.sum() > 5 else np.ones(n - 1, bool)
    for _ in range(3):
        innovations = (columns[1:] - rho * columns[:-1]).T
        table = np.array([without_phase_means(each, period)[usable] for each in innovations])
        weights = _forward_selection(table[1:], table[0], 1 + u.shape[1], period)
        rest = without_phase_means(y - columns[:, 1:] @ weights, period)
        rho = np.clip(rest[1:] @ rest[:-1] / (rest[:-1] @ rest[:-1] + 1e-30) + 4 / n, 0, 1)
    return terms @ weights[1:], float(np.count_nonzero(weights[1:]))


def _forward_selection(terms: np.ndarray, target: np.ndarray, plain: int, spent: int) -> np.ndarray:
    """Least squares on the trend, terms[0], and on each term that clearly helps.

    The first `plain` terms are those that the user named, and need less evidence.
    """
    chosen: list[int] = []
    best = 0
    left, rest = terms.copy(), target.copy()
    needed = np.where(np.arange(len(terms)) < plain, 4.0, 9.0)  # squared t statistics
    while (freedom := len(target) - spent - len(chosen) - 2) > 1:
        chosen.append(best)
        direction = left[best] / (np.linalg.norm(left[best]) + 1e-30)
        left -= np.outer(left @ direction, direction)
        rest -= (rest @ direction) * direction
        gains = (left @ rest) ** 2 / ((left**2).sum(1) + 1e-9)
        evidence = gains * freedom / np.maximum(rest @ rest - gains, 1e-18) / needed
        evidence[chosen] = 0
        if evidence[best := int(evidence.argmax())] < 1:
            break
    weights = np.zeros(len(terms))
    if chosen:
        weights[chosen] = np.linalg.lstsq(terms[chosen].T, target)[0]
    return weights
