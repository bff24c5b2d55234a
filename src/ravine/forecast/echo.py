"""Echo state networks that predict a series' next step, and forecast by feeding it back.

    x[t] − x[t − 1] = [h[t − 1], x[t − lags] − x[t − 1], x[t − 1], 1] · readout

The reservoir's state h carries the recent past and its nonlinear functions. The lags reach the
seasons, which lie beyond a small reservoir's memory.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

from ravine import jit, simd
from ravine.forecast.prepare import Prepared
from ravine.reservoir import Ensemble, Reservoir, kernels, lanes

NEAR_LAGS = 26
DRIFT_SCALE = 3.0  # the constant column, beside lags of unit size: the ridge holds it back less
RIDGE = 3.0  # times the noise variance: a prior on the readout, which vanishes for clean data
SHORT_RIDGE = 1000.0  # divided by the length, and added
HUBER = 2.0  # in mean absolute residuals
OLDEST_WEIGHT = 0.1  # of the first value in the fit, beside the last
REWEIGHTINGS = 2


@functools.lru_cache(maxsize=8)
def draw_reservoirs(count: int, units: int, seed: int) -> tuple[Reservoir, ...]:
    """Each has slow and fast units. Every series of a panel uses the same ones."""
    reservoirs = tuple(
        Reservoir(
            units,
            spectral_radius=0.8,
            leak_rate=np.geomspace(0.2, 1, units),
            input_scale=1.0,
            bias=1.0,
            random_state=int(member),
        )
        for member in np.random.SeedSequence(seed).generate_state(count)
    )
    for reservoir in reservoirs:
        reservoir.network(inputs=2)  # the step and the level
    return reservoirs


class Echoes:
    """Reservoirs fitted to one series, each with its own readout; their mean is fed back.

    With `whole` they see the series' level and its seasons, so they can return to a mean, follow an
    attractor, or keep time with a cycle that no whole number of steps fits. Without it they see the
    steps of the adjusted series alone, and carry on from wherever it has got to.
    """

    def __init__(
        self, ensemble: Ensemble, prepared: Prepared, seasons: Sequence[int], *, whole: bool
    ) -> None:
        self._seasonal = whole * prepared.seasonal
        x, seen = prepared.x + self._seasonal[: len(prepared.x)], prepared.seen
        steps = np.append(0, x[1:] - x[:-1])
        self._mean, self._scale = x.mean(), np.sqrt(steps @ steps / len(x))
        z, steps = (x - self._mean) / self._scale, steps / self._scale
        self._level_scale = whole / z.std()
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
        self._fit(times[seen[times]] if seen[times].sum() > 2 else times, steps, whole)

    def _fit(self, times: np.ndarray, steps: np.ndarray, whole: bool) -> None:
        members, length, units = self._states.shape
        lagged = self._past[self._lags[-1] + times[:, None] - self._lags]
        lagged[:, 1:] -= lagged[:, :1]
        lagged[:, 0] *= whole
        sizes = np.sqrt((lagged**2).mean(0) + 1e-12)
        states = self._states[:, times - 1]
        centre = states.mean(1, keepdims=True, dtype=float)
        design = np.empty((members, len(times), units + len(sizes) + 1))
        design[..., :units] = states - centre
        design[..., units:-1] = lagged / sizes
        design[..., -1] = DRIFT_SCALE
        recency = OLDEST_WEIGHT ** ((length - times) / max(length, 500))
        ridge = RIDGE + SHORT_RIDGE / length
        readouts, self.parameters = _robust_ridge(design, steps[times], recency, ridge)

        # Fold the scalings and the mean over members into weights on raw states and values.
        self._on_states = readouts[:, :units] / members
        self._constant = (
            DRIFT_SCALE * readouts[:, -1].mean() - (centre[:, 0] * self._on_states).sum()
        )
        self._on_lags = readouts[:, units:-1].mean(0) / sizes
        self._on_lags[0] -= self._on_lags[1:].sum()

    def paths(self, origins: np.ndarray, steps: int) -> np.ndarray:
        """Row i forecasts x[origins[i]:] from what comes before it."""
        reach = self._lags[-1]
        z = np.empty((len(origins), reach + steps))
        z[:, :reach] = self._past[origins[:, None] + np.arange(reach)]
        state = np.ascontiguousarray(self._states[:, origins - 1])
        readout = (self._on_states, self._on_lags, self._constant)
        _close_loop(
            self._network.arrays, readout, self._lags, self._limit, self._level_scale, state, z
        )
        seasonal = self._seasonal.take(origins[:, None] + np.arange(steps), mode="clip")
        return z[:, reach:] * self._scale + self._mean - seasonal


@functools.partial(jit.kernel, uses=[kernels, lanes, simd])
def _close_loop(
    network: Any, readout: Any, lags: Any, limit: float, level_scale: float, state: Any, z: Any
) -> None:
    """Continue each row of z past its first lags[-1] values, from state[:, row]."""
    dense, values, sources = network
    on_states, on_lags, constant = readout
    members, rows, units = state.shape
    inputs, unused = np.empty((rows, 2), state.dtype), np.empty(state.shape, state.dtype)
    edges = np.arange(rows + 1)
    for t in range(lags[-1], z.shape[1]):
        for row in range(rows):
            step = constant
            for member in range(members):
                for unit in range(units):
                    step += on_states[member, unit] * state[member, row, unit]
            for k in range(len(lags)):
                step += on_lags[k] * z[row, t - lags[k]]
            step = min(max(step, -limit), limit)
            z[row, t] = z[row, t - 1] + step
            inputs[row, 0], inputs[row, 1] = step, z[row, t] * level_scale
        _drive(dense, values, sources, inputs, edges, state, unused, False)


_drive = kernels.drive.serial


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
    """Each member's readout under Huber's loss, and the effective number of parameters.

    The first member finds the outliers and the noise level for all.
    """
    weights, penalty = recency, ridge * 0.3
    for _ in range(REWEIGHTINGS):
        residuals = np.abs(target - design[0] @ _solve(design[0], target, weights, penalty)[0])
        size = residuals.sum() / len(target) + 1e-12
        weights = recency / np.maximum(1, residuals / (HUBER * size))
        penalty = ridge * (np.pi / 2 * size**2 + 1e-9)
    readouts, factors = zip(
        *(_solve(each, target, weights, penalty) for each in design), strict=True
    )
    inverse = lapack.dtrtri(factors[0], lower=True)[0]
    return np.array(readouts), len(inverse) - penalty * np.vdot(inverse.T, inverse.T)


def _solve(
    design: np.ndarray, target: np.ndarray, weights: np.ndarray, penalty: float
) -> tuple[np.ndarray, np.ndarray]:
    """Weighted ridge, and its Cholesky factor. NumPy's checks would cost as much as the solve."""
    gram = blas.dsyrk(1.0, design.T * np.sqrt(weights), lower=True)
    gram.flat[:: len(gram) + 1] += penalty
    factor, readout, _ = lapack.dposv(gram, (weights * target) @ design, True, True)
    return readout, factor
