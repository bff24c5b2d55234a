"""One row of features for a sequence of any length: summaries of its states over time."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ravine import jit
from ravine.reservoir.driven import Driven

PARTS = 3
SQUARES, PEAK, LAST = range(PARTS, PARTS + 3)  # the rows of `totals` after the parts' means
POOLINGS = {"mean": 1, "thirds": PARTS, "spread": 1, "peak": 1, "last": 1}  # features a unit


def summaries(
    model: Driven, xs: Sequence[np.ndarray], noisy: bool = False
) -> dict[str, np.ndarray]:
    """Each pooling's (sequences, features), scaled so that they count about alike."""
    lengths = np.array([len(x) for x in xs])
    totals = np.zeros((len(xs), LAST + 1, model.network.units))
    totals[:, PEAK] = -np.inf
    for pieces, table in model.features(list(xs), noisy=noisy):
        _accumulate(table, np.array(pieces), lengths, totals)
    mean = totals[:, :PARTS].mean(axis=1)
    return {
        "mean": mean,
        "thirds": totals[:, :PARTS].reshape(len(xs), -1) / np.sqrt(PARTS),
        "spread": np.sqrt(np.maximum(totals[:, SQUARES] - mean**2, 0)),
        "peak": totals[:, PEAK] / 2,  # single states vary more than averages do
        "last": totals[:, LAST] / 2,
    }


def joined(found: dict[str, np.ndarray], names: Iterable[str]) -> np.ndarray:
    return np.hstack([found[name] for name in names])


@jit.kernel
def _accumulate(table: Any, pieces: Any, lengths: Any, totals: Any) -> None:
    row = 0
    for sequence, start, stop in pieces:
        total, length = totals[sequence], lengths[sequence]
        for t in range(start, stop):
            h = table[row]
            for part in range(PARTS):  # a step on the border of two parts counts in both
                share = min(PARTS * (t + 1), (part + 1) * length) - max(PARTS * t, part * length)
                if share > 0:
                    for i in range(total.shape[1]):
                        total[part, i] += share / length * h[i]
            for i in range(total.shape[1]):
                total[SQUARES, i] += h[i] * h[i] * (1 / length)
                total[PEAK, i] = max(total[PEAK, i], h[i])
            row += 1
        for i in range(total.shape[1]):
            total[LAST, i] = table[row - 1, i]
