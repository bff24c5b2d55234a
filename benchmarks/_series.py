"""Synthetic series and tasks for the reservoir benchmarks."""

import numpy as np

from ravine import jit

LORENZ_EXPONENT = 0.9056


def narma10(steps: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs u[t] and targets y[t + 1]. The rare draws on which the system blows up are redrawn."""
    rng = np.random.default_rng(seed)
    while True:
        u = rng.uniform(0, 0.5, steps)
        if (y := _narma10(u)).max() < 1.5:
            return u[:, None], y[1:]


@jit.kernel
def _narma10(u):
    y = np.zeros(len(u) + 1)
    for t in range(9, len(u)):
        y[t + 1] = 0.3 * y[t] + 0.05 * y[t] * y[t - 9 : t + 1].sum() + 1.5 * u[t - 9] * u[t] + 0.1
        y[t + 1] = min(y[t + 1], 2.0)
    return y


def mackey_glass(steps: int, seed: int, delay: int = 17) -> np.ndarray:
    """Euler steps of 0.1 sampled at whole times, as Jaeger and Haas made it."""
    past = np.random.default_rng(seed).uniform(1.0, 1.4, 10 * delay + 1)
    return _mackey_glass(past, 10 * (steps + 1000))[::10][-steps:]


@jit.kernel
def _mackey_glass(past, steps):
    x = np.concatenate((past, np.zeros(steps)))
    for t in range(len(past), len(x)):
        old = x[t - len(past)]
        x[t] = x[t - 1] + 0.1 * (0.2 * old / (1 + old**10) - 0.1 * x[t - 1])
    return x


def lorenz(steps: int, seed: int, dt: float = 0.02) -> np.ndarray:
    def slope(x, y, z):
        return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z

    return flow(slope, steps, seed, dt)


def rossler(steps: int, seed: int, dt: float = 0.1) -> np.ndarray:
    return flow(lambda x, y, z: (-y - z, x + 0.2 * y, 0.2 + z * (x - 5.7)), steps, seed, dt)


def flow(slope, steps: int, seed: int, dt: float) -> np.ndarray:
    """One Runge-Kutta step a sample, after 1,000 that reach the attractor."""
    point, points = np.random.default_rng(seed).uniform(0.5, 1.5, 3), []
    for _ in range(steps + 1000):
        k1 = np.array(slope(*point))
        k2 = np.array(slope(*(point + dt / 2 * k1)))
        k3 = np.array(slope(*(point + dt / 2 * k2)))
        k4 = np.array(slope(*(point + dt * k3)))
        point = point + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        points.append(point)
    return np.array(points[1000:])
