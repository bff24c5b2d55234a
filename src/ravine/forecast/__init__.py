"""A series in, a forecast out: seasons, gaps, trends and intervals are seen to by default."""

from ravine.forecast.example import example_series
from ravine.forecast.forecaster import Forecaster
from ravine.forecast.output import to_csv

__all__ = ["Forecaster", "example_series", "to_csv"]
