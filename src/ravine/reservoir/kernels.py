"""The state update h ← (1 − a)h + a·tanh(Wh + W_in u + b), compiled.

The arrays are those of `network.Network`. A state is held twice in a row, so that a cyclic
diagonal of W multiplies one unbroken stretch of it.
"""

from functools import partial
from typing import Any

import numpy as np
from numba import prange

from ravine import jit, simd
from ravine.reservoir import lanes
from ravine.reservoir.lanes import LANES, gather, load, store, tanh

LEAK, BIAS, INPUTS = range(3)  # the rows of a block of `dense`

kernel = partial(jit.kernel, uses=[lanes, simd])
threaded = partial(jit.Threaded, uses=[lanes, simd])


@kernel
def _add_recurrent(z: Any, values: Any, sources: Any, block: int, h: Any) -> Any:
    """z + Wh, for one block of units."""
    for k in range(values.shape[1]):
        if sources.ndim == 1:  # known when compiling: one offset for each diagonal
            z = z + load(values, (block, k, 0)) * load(h, block * LANES + sources[k])
        else:
            z = z + load(values, (block, k, 0)) * gather(h, load(sources, (block, k, 0)))
    return z


@kernel
def _put(h: Any, units: int, block: int, value: Any) -> None:
    store(h, block * LANES, value)
    store(h, block * LANES + units, value)
    if (block + 1) * LANES > units:  # the spare lanes have spilled over the second copy
        store(h, units, load(h, 0))


@kernel
def _doubled(state: Any) -> tuple[Any, Any]:
    """The state twice in a row, and room for the next one."""
    units = len(state)
    h = np.zeros(2 * units + LANES, state.dtype)
    for i in range(units):
        h[i] = h[units + i] = state[i]
    return h, np.zeros(len(h), state.dtype)


@kernel
def _step(dense: Any, values: Any, sources: Any, u: Any, h: Any, new: Any, units: int) -> None:
    for block in range(len(dense)):
        z = load(dense, (block, BIAS, 0))
        for channel in range(len(u)):
            z = z + load(dense, (block, INPUTS + channel, 0)) * u[channel]
        z = _add_recurrent(z, values, sources, block, h)
        a = load(dense, (block, LEAK, 0))
        _put(new, units, block, (1 - a) * load(h, block * LANES) + a * tanh(z))


@kernel
def _copy(source: Any, target: Any, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@kernel
def _drive_one(
    dense: Any, values: Any, sources: Any, inputs: Any, state: Any, out: Any, noisy: bool
) -> None:
    units = len(state)
    h, new = _doubled(state)
    for t in range(len(inputs)):
        _step(dense, values, sources, inputs[t], h, new, units)
        h, new = new, h
        if noisy:
            for i in range(units):
                h[i] = h[units + i] = h[i] + out[t, i]
        _copy(h, out[t], units)
    _copy(h, state, units)


@threaded
def drive(
    dense: Any, values: Any, sources: Any, inputs: Any, edges: Any, state: Any, out: Any, noisy: Any
) -> None:
    """Every member on every sequence inputs[edges[s]:edges[s + 1]]. `state` is advanced.

    If `noisy`, `out` arrives holding the noise to add to each state.
    """
    sequences = len(edges) - 1
    for job in prange(len(dense) * sequences):
        m, s = divmod(np.int64(job), sequences)
        rows = slice(edges[s], edges[s + 1])
        _drive_one(dense[m], values[m], sources[m], inputs[rows], state[m, s], out[m, rows], noisy)


@kernel
def _close_one(
    dense: Any, values: Any, sources: Any, readout: Any, limits: Any, known: Any, state: Any, y: Any
) -> None:
    units, given, outputs = len(state), known.shape[1], len(readout)
    h, new = _doubled(state)
    u = np.zeros(given + outputs, state.dtype)
    for t in range(len(known)):
        _copy(known[t], u, given)
        _copy(y[t], u[given:], outputs)
        _step(dense, values, sources, u, h, new, units)
        h, new = new, h
        for j in range(outputs):
            row = readout[j]
            total = _dot(row[:units], h) + _dot(row[units:-1], u) + row[-1]
            y[t + 1, j] = min(max(total, limits[0, j]), limits[1, j])
    _copy(h, state, units)


@kernel
def _dot(a: Any, b: Any) -> float:
    """Four sums at a time: one alone would wait on each addition."""
    s0 = s1 = s2 = s3 = 0.0
    for quarter in range(len(a) // 4):
        i = 4 * quarter
        s0, s1 = s0 + a[i] * b[i], s1 + a[i + 1] * b[i + 1]
        s2, s3 = s2 + a[i + 2] * b[i + 2], s3 + a[i + 3] * b[i + 3]
    for i in range(len(a) // 4 * 4, len(a)):
        s0 += a[i] * b[i]
    return (s0 + s1) + (s2 + s3)


@threaded
def close_loop(
    dense: Any, values: Any, sources: Any, readout: Any, limits: Any, known: Any, state: Any, y: Any
) -> None:
    """y[t + 1] = readout·[h, u, 1] with u = [known[t], y[t]], for every member and start."""
    starts = state.shape[1]
    for job in prange(len(dense) * starts):
        m, s = divmod(np.int64(job), starts)
        _close_one(dense[m], values[m], sources[m], readout[m], limits, known, state[m, s], y[m, s])


@kernel
def power(values: Any, sources: Any, vector: Any, exponent: int, scale: float) -> Any:
    """(scale·W)^exponent times a vector."""
    h, new = _doubled(vector)
    for _ in range(exponent):
        for block in range(len(values)):
            zero = 0 * load(h, 0)
            _put(new, len(vector), block, scale * _add_recurrent(zero, values, sources, block, h))
        h, new = new, h
    return h[: len(vector)]
