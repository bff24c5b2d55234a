"""Forecast the end of a series from what came before, beside the seasonal naive forecast."""

from collections.abc import Sequence

import numpy as np

from ravine.forecast.seasons import bridge


def score(
    past: np.ndarray, truth: np.ndarray, values: np.ndarray, season: int, levels: Sequence[float]
) -> dict[str, float]:
    """`values` is the forecast, then each level's low and high. Gaps in `truth` are not scored."""
    season = season if len(past) > season else 1
    naive = np.resize(bridge(past)[-season:], len(truth))
    changes = np.abs(past[season:] - past[:-season])
    changes = changes[~np.isnan(changes)]
    scale = changes.mean() if changes.any() else np.nan  # MASE is undefined on a constant past
    known = ~np.isnan(truth)
    truth, values = truth[known], values[:, known]
    error, naive_error = np.abs(truth - values[0]).mean(), np.abs(truth - naive[known]).mean()
    scores = {"mase": error / scale, "naive_mase": naive_error / scale}
    scores |= {"mae": error, "naive_mae": naive_error}
    for level, low, high in zip(levels, values[1::2], values[2::2], strict=True):
        scores[f"coverage-{level:g}"] = 100 * np.mean((low <= truth) & (truth <= high))
    return scores
