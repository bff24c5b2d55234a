"""Forecasts beside statsforecast's, on M3 and M4 series that were not tuned on.

The peers take about a quarter of an hour. Name a folder in BENCHMARK_CACHE to keep their forecasts.
"""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import joblib
import numpy as np

from benchmarks import _competitions
from benchmarks._competitions import Competition
from benchmarks._harness import Result
from ravine.forecast import Forecaster

LEVELS = [80, 95]
PEERS = ("AutoETS", "AutoTheta", "MSTL", "AutoARIMA")
# The slowest peers run on every nth series, and are compared with ravine on the same ones.
STRIDES = {("M3 monthly", "AutoARIMA"): 3, ("M4 hourly", "AutoARIMA"): 13}


def run(data: Path | None) -> Iterator[Result]:
    for name in _competitions.SETS:
        competition = _competitions.load(data, name)
        ours = forecast(competition, competition.seasons[0])
        theirs = {}
        for peer in PEERS:
            stride = STRIDES.get((name, peer), 1)
            part = competition.every(stride)
            theirs[peer] = peer_forecast(peer, part.pasts, part.seasons, part.horizon)
            scores = part.mase(ours[0, ::stride]).mean(), part.mase(theirs[peer][0]).mean()
            yield Result(f"{name}, {len(part.pasts)} series", scores[0], "MASE", peer, scores[1])
        unaided = competition.mase(forecast(competition, "auto")[0]).mean()
        yield Result(f"{name}, with no season given and no dates", unaided, "MASE")
        for level, rows in zip(LEVELS, (slice(1, 3), slice(3, 5)), strict=True):
            for who, values in (("ravine", ours), ("AutoETS", theirs["AutoETS"])):
                covered = competition.coverage(*values[rows])
                yield Result(f"{name}, inside {who}'s {level}% interval", covered, "%")


def forecast(competition: Competition, season: int | str) -> np.ndarray:
    """The forecast and each level's low and high, as (5, series, horizon)."""
    forecaster = Forecaster(season, n_jobs=1).fit(competition.pasts)
    frame = forecaster.forecast(competition.horizon, LEVELS)
    return frame.iloc[:, 2:].to_numpy().T.reshape(-1, *competition.truths.shape)


@joblib.Memory(os.environ.get("BENCHMARK_CACHE"), verbose=0).cache
def peer_forecast(
    peer: str, pasts: list[np.ndarray], seasons: tuple[int, ...], horizon: int
) -> np.ndarray:
    from statsforecast import models

    model = getattr(models, peer)(season_length=list(seasons) if peer == "MSTL" else seasons[0])
    levels = LEVELS if peer == "AutoETS" else None
    with warnings.catch_warnings(action="ignore"):
        results = [model.forecast(past, horizon, level=levels) for past in pasts]
    keys = ["mean", *(f"{side}-{level}" for level in levels or [] for side in ("lo", "hi"))]
    return np.array([[result[key] for result in results] for key in keys])
