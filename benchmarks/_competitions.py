"""The M3 and M4 series, split into a half to tune on and a half to report on."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks._harness import data_file

# The file, the seasons with MASE's first, and the horizon.
SETS = {
    "M3 monthly": ("series/m3_monthly_odd.csv.gz", (12,), 18),
    "M3 quarterly": ("series/m3_quarterly_odd.csv.gz", (4,), 8),
    "M4 hourly": ("series/m4_hourly_odd.csv.gz", (24, 168), 48),
}


class Competition(NamedTuple):
    pasts: list[np.ndarray]
    truths: np.ndarray  # (series, horizon)
    seasons: tuple[int, ...]

    @property
    def horizon(self) -> int:
        return self.truths.shape[1]

    def every(self, stride: int) -> "Competition":
        return Competition(self.pasts[::stride], self.truths[::stride], self.seasons)

    def mase(self, forecasts: np.ndarray) -> np.ndarray:
        """Each series' mean absolute error, over that of the seasonal naive forecast in sample."""
        m = self.seasons[0]
        scales = np.array([np.abs(past[m:] - past[:-m]).mean() for past in self.pasts])
        return np.abs(forecasts - self.truths).mean(1) / scales

    def coverage(self, low: np.ndarray, high: np.ndarray) -> float:
        return 100 * np.mean((low <= self.truths) & (self.truths <= high))


def load(data: Path | None, name: str, *, tuning: bool = False) -> Competition:
    """The file's second, fourth, ... series. The others are for tuning."""
    file, seasons, horizon = SETS[name]
    groups = pd.read_csv(data_file(data, file)).groupby("unique_id", sort=False)["y"]
    series = [y.to_numpy(float) for _, y in groups][0 if tuning else 1 :: 2]
    truths = np.array([y[-horizon:] for y in series])
    return Competition([y[:-horizon] for y in series], truths, seasons)
