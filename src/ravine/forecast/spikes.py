"""Lone wild values, such as a typing slip or a sensor's glitch."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

WILD = 5.0  # times the step that four in five stay under: about nine standard deviations of noise
MOST = 0.1  # as a share of the values; more than that are how the series behaves


def find_spikes(y: np.ndarray, seasons: Sequence[int] = ()) -> np.ndarray:
    """Where y, which has no gaps, leaps away and comes back, but not in the seasons either side.

    A leap at the very end is none: only what follows could tell it from a new level.
    """
    none, steps = np.zeros(len(y), bool), np.abs(np.diff(y))
    if len(y) < 12:
        return none
    rank = int(0.8 * len(steps))
    limit = WILD * np.partition(steps, rank)[rank]
    if not 0 < limit < steps.max():
        return none
    padded = np.concatenate([y[2:0:-1], y, y[-1:], y[-1:]])
    departures = y - np.median(sliding_window_view(padded, 5), axis=1)
    spikes = np.abs(departures) > limit
    for period in seasons:
        slack = [-1, 0, 1] if period > 50 else [0]  # a year is no whole number of days or weeks
        times, lags = np.flatnonzero(spikes), np.add.outer([-period, period], slack).reshape(-1, 1)
        others = np.pad(departures, period + 1)[period + 1 + times + lags]
        spikes[times] = (others / departures[times]).max(0) < 0.25
    return spikes if spikes.sum() <= MOST * len(y) else none
