"""Run one long sequence on several cores.

A reservoir forgets where it started, so a stretch of the sequence can begin from a state warmed on
the inputs just before it. Every seam is checked, and a stretch that began wrongly is run again.
The stretches depend on the data alone, so the result is the same on any number of cores.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ravine.reservoir.network import Network

PROBE_STEPS = 64
WARM_UP_SHARE = 16  # a stretch is at least this many times its warm-up
ROUNDING = 16  # states agree when they differ by at most this many units in the last place of 1

Runner = Callable[[Any, np.ndarray], None]


def run(
    network: Network, inputs: np.ndarray, edges: Any, state: np.ndarray, runner: Runner
) -> None:
    """Like `runner(edges, state)`, which runs inputs[edges[s]:edges[s + 1]] from state[:, s]."""
    warm_up = _memory(network, inputs) if state.shape[:2] == (1, 1) else None
    if warm_up is None:
        runner(edges, state)
        return
    count = 1 << (len(inputs) // (WARM_UP_SHARE * warm_up)).bit_length() - 1
    edges = np.arange(count + 1) * len(inputs) // count
    warmed = network.rest(count - 1)
    _advance(network, [inputs[edge - warm_up : edge] for edge in edges[1:-1]], warmed)
    starts = np.concatenate([state, warmed], axis=1)
    ends = starts.copy()
    runner(edges, ends)
    for before, stretch in pairwise(range(count)):
        if not _agree(ends[0, before], starts[0, stretch]):
            ends[0, stretch] = ends[0, before]
            runner(edges[stretch : stretch + 2], ends[:, stretch : stretch + 1])
    state[0, 0] = ends[0, -1]


def _memory(network: Network, inputs: np.ndarray) -> int | None:
    """Steps in which two starts are forgotten, with some to spare; None if they are too many."""
    pair = network.rest(2)
    pair[0, 1] = 1
    for start in range(0, len(inputs) // (2 * WARM_UP_SHARE) - 2 * PROBE_STEPS, PROBE_STEPS):
        _advance(network, [inputs[start : start + PROBE_STEPS]] * 2, pair)
        if _agree(*pair[0]):
            return start + 2 * PROBE_STEPS
    return None


def _advance(network: Network, stretches: Sequence[np.ndarray], state: np.ndarray) -> None:
    inputs = np.concatenate(stretches)
    no_readout = np.empty((1, 0, network.units + network.channels + 1))
    edges = np.cumsum([0, *map(len, stretches)])
    network.read_out(no_readout, inputs, edges, state, np.empty((1, len(inputs), 0)))


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.abs(first - second).max() <= ROUNDING * np.finfo(first.dtype).eps)
