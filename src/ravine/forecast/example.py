"""A series to try things on."""

import numpy as np
import pandas as pd


def example_series() -> pd.Series:
    """Twelve years of monthly visitors to a made-up park: growth, a summer peak and noise."""
    months = np.arange(144)
    season = np.array([0.62, 0.66, 0.8, 0.98, 1.12, 1.3, 1.55, 1.5, 1.12, 0.92, 0.68, 0.75])
    rng = np.random.default_rng(1)
    noise = np.cumsum(rng.normal(0, 0.012, 144)) + rng.normal(0, 0.03, 144)
    visitors = (4000 + 35 * months) * season[months % 12] * np.exp(noise)
    dates = pd.date_range("2013-01-01", periods=144, freq="MS")
    return pd.Series(visitors.round(), dates, name="visitors")
