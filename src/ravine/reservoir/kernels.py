"""The state update h ← (1 − a)h + a·tanh(Wh + W_in u + b), compiled.

The arrays are those of `network.Network`. `h` has two rows, which take turns to be `now`. Each
holds a state twice over, so that a cyclic diagonal of W multiplies one unbroken stretch of it.
"""

from functools import partial
from typing import Any

import numpy as np
from numba import prange

from ravine import jit, simd
from ravine.reservoir import lanes
from ravine.reservoir.lanes import LANES, gather, load, store, tanh, total

LEAK, BIAS, INPUTS = range(3)  # the rows of a block of `dense`

kernel = partial(jit.kernel, uses=[lanes, simd])
threaded = partial(jit.Threaded, uses=[lanes, simd])


@kernel
def _add_recurrent(z: Any, values: Any, sources: Any, block: int, h: Any, now: int) -> Any:
    """z + Wh, for one block of units."""
    for k in range(values.shape[1]):
        if sources.ndim == 1:  # known when compiling: one offset for each diagonal
            read = load(h, (now, block * LANES + sources[k]))
        else:
            read = gather(h, (now, 0), load(sources, (block, k, 0)))
        z = z + load(values, (block, k, 0)) * read
    return z


@kernel
def _put(h: Any, row: int, units: int, block: int, value: Any) -> None:
    store(h, (row, block * LANES), value)
    store(h, (row, block * LANES + units), value)
    if (block + 1) * LANES > units:  # the spare lanes have spilled over the second copy
        store(h, (row, units), load(h, (row, 0)))


@kernel
def _doubled(state: Any) -> Any:
    """`h` with the state in row 0. Both rows start on a cache line."""
    units = len(state)
    width = (2 * units // LANES + 2) * LANES
    space = np.zeros(2 * width + LANES, state.dtype)
    skip = (-np.int64(space.ctypes.data) & 63) // state.itemsize
    h = space[skip : skip + 2 * width].reshape(2, width)
    for i in range(units):
        h[0, i] = h[0, units + i] = state[i]
    return h


@kernel
def _step(dense: Any, values: Any, sources: Any, u: Any, t: int, h: Any, units: int) -> None:
    """Read the input u[t] and row t % 2 of h, and write the other row."""
    now = t & 1
    for block in range(len(dense)):
        z = load(dense, (block, BIAS, 0))
        for channel in range(u.shape[1]):
            z = z + load(dense, (block, INPUTS + channel, 0)) * u[t, channel]
        z = _add_recurrent(z, values, sources, block, h, now)
        a, old = load(dense, (block, LEAK, 0)), load(h, (now, block * LANES))
        _put(h, 1 - now, units, block, (1 - a) * old + a * tanh(z))


@kernel
def _copy(source: Any, target: Any, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@kernel
def _record(h: Any, row: int, out: Any, t: int, units: int) -> None:
    if units < LANES:
        for i in range(units):
            out[t, i] = h[row, i]
        return
    for start in range(0, units, LANES):
        first = min(start, units - LANES)  # the last block overlaps the one before
        store(out, (t, first), load(h, (row, first)))


@kernel
def _drive_one(
    dense: Any, values: Any, sources: Any, inputs: Any, state: Any, out: Any, noisy: bool
) -> None:
    units, h = len(state), _doubled(state)
    for t in range(len(inputs)):
        _step(dense, values, sources, inputs, t, h, units)
        new = 1 - (t & 1)
        if noisy:
            for i in range(units):
                h[new, i] = h[new, units + i] = h[new, i] + out[t, i]
        _record(h, new, out, t, units)
    _copy(h[len(inputs) & 1], state, units)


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
def _read_one(weights: Any, readout: Any, known: Any, state: Any, last: Any, y: Any) -> None:
    dense, values, sources = weights
    on_states, on_inputs, limits = readout
    units, given, h = len(state), known.shape[1], _doubled(state)
    u = np.zeros((2, given + len(last)), state.dtype)
    for t in range(len(known)):
        now = t & 1
        for i in range(given):
            u[now, i] = known[t, i]
        for j in range(len(last)):
            u[now, given + j] = y[t - 1, j] if t else last[j]
        _step(dense, values, sources, u, now, h, units)
        for j in range(y.shape[1]):
            sums = load(on_states, (j, 0)) * load(h, (1 - now, 0))
            for first in range(LANES, units, LANES):
                sums = sums + load(on_states, (j, first)) * load(h, (1 - now, first))
            output = total(sums) + on_inputs[j, -1]
            for i in range(u.shape[1]):
                output += on_inputs[j, i] * u[now, i]
            y[t, j] = min(max(output, limits[0, j]), limits[1, j])
    _copy(h[len(known) & 1], state, units)


@threaded
def read_out(
    dense: Any,
    values: Any,
    sources: Any,
    on_states: Any,
    on_inputs: Any,
    limits: Any,
    known: Any,
    edges: Any,
    state: Any,
    last: Any,
    y: Any,
) -> None:
    """As `drive`, but only y[t] = readout·[h, u, 1] is kept.

    The input u is known[t], followed by y[t − 1] if `last`, the output before the first, has width.
    """
    sequences = len(edges) - 1
    for job in prange(len(dense) * sequences):
        m, s = divmod(np.int64(job), sequences)
        rows = slice(edges[s], edges[s + 1])
        weights, readout = (dense[m], values[m], sources[m]), (on_states[m], on_inputs[m], limits)
        _read_one(weights, readout, known[rows], state[m, s], last[m, s], y[m, rows])


@kernel
def power(values: Any, sources: Any, vector: Any, exponent: int, scale: float) -> Any:
    """(scale·W)^exponent times a vector."""
    h, units = _doubled(vector), len(vector)
    for t in range(exponent):
        for block in range(len(values)):
            product = _add_recurrent(0 * load(values, (0, 0, 0)), values, sources, block, h, t & 1)
            _put(h, 1 - (t & 1), units, block, scale * product)
    return h[exponent & 1, :units]
