"""Echo state networks that predict a series' next step, and forecast by feeding it back.

    x[t] − x[t − 1] = [h[t − 1], x[t − lags] − x[t − 1], x[t − 1], 1] · readout

The reservoir's state h carries the recent past and its nonlinear functions. The lags reach the
seasons, which lie beyond a small reservoir's memory.
"""

import functools
from collections.abc import Sequence

import numpy as np

from ravine.reservoir import Ensemble, Reservoir

NEAR_LAGS = 26
STATE_SCALE = 0.5  # beside lags of unit size, so the ridge holds the states back more
RIDGE = 3.0  # times the noise variance: a prior on the readout, which vanishes for clean data
SHORT_RIDGE = 1000.0
HUBER = 2.0  # in mean absolute residuals
OLDEST_WEIGHT = 0.1
REWEIGHTINGS = 3
RADIUS = 0.95
LEAK = 0.2
INSCALE = 0.5


@functools.lru_cache(maxsize=8)
def draw_reservoirs(count: int, units: int, seed: int) -> tuple[Reservoir, ...]:
    """Each has slow and fast units. Every series of a panel uses the same ones."""
    reservoirs = tuple(
        Reservoir(
            units,
            spectral_radius=RADIUS,
            leak_rate=np.geomspace(LEAK, 1, units),
            input_scale=INSCALE,
            bias=0.3,
            random_state=int(member),
        )
        for member in np.random.SeedSequence(seed).generate_state(count)
    )
    for reservoir in reservoirs:
        reservoir.network(inputs=2)  # the step and the level
    return reservoirs


class Echoes:
    """Reservoirs fitted to one series, each with its own readout; their mean is fed back.

    With `reverting` they also see the series' level, so they can return to a mean or follow an
    attractor. Without it they see steps alone, and carry on from wherever the series has got to.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        x: np.ndarray,
        seen: np.ndarray,
        seasons: Sequence[int],
        reverting: bool,
    ) -> None:
        steps = np.diff(x, prepend=x[0])
        self._mean, self._scale = x.mean(), np.sqrt(steps @ steps / len(x))
        z, steps = (x - self._mean) / self._scale, steps / self._scale
        self._level_scale = reverting / z.std()
        self._limit = 1.5 * np.abs(steps).max()

        self._network = network = ensemble.network(inputs=2)
        self._states = np.empty((len(ensemble.members), len(x), network.units), network.dtype)
        inputs = np.column_stack([steps, z * self._level_scale])
        network.drive(inputs, [0, len(x)], network.rest(), self._states)

        seasons = [m for m in seasons if len(x) >= 3 * m]
        cycle = max(seasons, default=1)
        self._lags = _choose_lags(len(x), seasons)
        self._past = np.concatenate([z[np.arange(-self._lags[-1], 0) % cycle], z])
        times = np.arange(max(2, cycle), len(x))
        self._fit(times[seen[times]] if seen[times].sum() > 2 else times, steps, reverting)

    def _fit(self, times: np.ndarray, steps: np.ndarray, reverting: bool) -> None:
        members, length, units = self._states.shape
        lagged = self._past[self._lags[-1] + times[:, None] - self._lags]
        lagged[:, 1:] -= lagged[:, :1]
        lagged[:, 0] *= reverting
        sizes = np.sqrt((lagged**2).mean(0) + 1e-12)
        states = self._states[:, times - 1]
        centre = states.mean(1, keepdims=True, dtype=float)
        design = np.empty((members, len(times), units + len(sizes) + 1))
        design[..., :units] = STATE_SCALE * (states - centre)
        design[..., units:-1] = lagged / sizes
        design[..., -1] = 3.0  # a wide prior on the drift
        recency = OLDEST_WEIGHT ** ((length - times) / max(length, 500))
        ridge = RIDGE + SHORT_RIDGE / length
        readouts, self.parameters = _robust_ridge(design, steps[times], recency, ridge)

        # Fold the scalings and the mean over members into weights on raw states and values.
        self._on_states = STATE_SCALE / members * readouts[:, :units]
        self._constant = 3.0 * readouts[:, -1].mean() - (centre @ self._on_states).sum()
        self._on_lags = readouts[:, units:-1, 0].mean(0) / sizes
        self._on_lags[0] -= self._on_lags[1:].sum()

    def paths(self, origins: np.ndarray, steps: int) -> np.ndarray:
        """Row i forecasts x[origins[i]:] from what comes before it."""
        reach = self._lags[-1]
        z = np.empty((reach + steps, len(origins)))
        z[:reach] = self._past[np.arange(reach)[:, None] + origins]
        state = np.ascontiguousarray(self._states[:, origins - 1])
        inputs, unused = np.empty((len(origins), 2), state.dtype), np.empty_like(state)
        edges = np.arange(len(origins) + 1)
        for t in range(reach, reach + steps):
            step = (state @ self._on_states).sum(0)[:, 0] + self._on_lags @ z[t - self._lags]
            step = np.minimum(np.maximum(step + self._constant, -self._limit), self._limit)
            z[t] = z[t - 1] + step
            inputs[:, 0], inputs[:, 1] = step, z[t] * self._level_scale
            self._network.drive(inputs, edges, state, unused)
        return z[reach:].T * self._scale + self._mean


def _choose_lags(length: int, seasons: Sequence[int]) -> np.ndarray:
    """The last few steps, and those around one and two seasons ago; more for a longer series."""
    lags = set(range(1, 1 + min(NEAR_LAGS, max(4, length // 12))))
    twice = [2 * m for m in seasons[:1] if length > 10 * m]
    for m in [*seasons, *twice]:
        lags.update(range(m - 1, m + 3) if length > 100 else (m, m + 1))
    return np.array(sorted(lags))


def _robust_ridge(
    design: np.ndarray, target: np.ndarray, recency: np.ndarray, ridge: float
) -> tuple[np.ndarray, float]:
    """Each member's readout under Huber's loss, and the effective number of parameters."""
    weights, variance = recency, 0.3
    identity = np.eye(design.shape[2])
    for _ in range(REWEIGHTINGS):
        weighted = (design * weights[:, None]).swapaxes(1, 2)
        penalty = ridge * (variance + 1e-9)
        gram = weighted @ design + penalty * identity
        readouts = np.linalg.solve(gram, weighted @ target[:, None])
        residuals = np.abs(target - (design @ readouts).mean(0)[:, 0])
        size = residuals.mean() + 1e-12
        weights = recency / np.maximum(1, residuals / (HUBER * size))
        variance = np.pi / 2 * size**2
    return readouts, len(identity) - penalty * np.trace(np.linalg.inv(gram[0]))
