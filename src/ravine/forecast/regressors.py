"""Line up the known future of the regressors with each series' past."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from ravine.forecast.calendar import show
from ravine.forecast.columns import expose_index
from ravine.forecast.frames import group_rows
from ravine.forecast.inputs import with_written_names
from ravine.forecast.seasons import bridge
from ravine.forecast.series import Panel, Series
from ravine.tables import Table, find_column, find_times, read_table


def align_future(
    panel: Panel, future: Any, horizon: int, day_first: bool | None
) -> list[np.ndarray]:
    """For each series, the regressors that `future` gives: a row a step, past and future."""
    if isinstance(future, str | os.PathLike):
        future = read_table(future)
    frame = with_written_names(future) if isinstance(future, Table) else pd.DataFrame(future)
    if not is_numeric_dtype(frame.index):
        frame = expose_index(frame)
    lowered = {str(name).lower(): name for name in frame}
    times = find_times(frame, day_first)
    keys = [find_column(frame, key) for key in panel.keys if key.lower() in lowered]
    known = list(panel.series[0].regressors)
    names = [name for name in known if name.lower() in lowered]
    if not names:
        raise ValueError(
            f"the future has none of the regressors ({', '.join(known) or 'there are none'}). "
            "They are the numeric columns beside y, or beside the column chosen with --column"
        )
    columns = frame[[find_column(frame.rename(columns=str), name) for name in names]]
    if texts := [name for name, cells in columns.items() if not is_numeric_dtype(cells)]:
        raise ValueError(f"the future's column {texts[0]!r} does not hold numbers")
    table = columns.to_numpy(float, na_value=np.nan)
    groups = {str(key): rows for key, rows in group_rows(frame, keys)}
    aligned = []
    for series in panel.series:
        rows = groups.get(str(series.name if keys else None), np.empty(0, int))
        ahead = _place(series, table[rows], times.values[rows] if times else None, horizon)
        if len(blanks := np.argwhere(~np.isfinite(ahead))):
            step, column = blanks[0]
            when = show(series.times(len(series.y) + step, 1)[0])
            raise ValueError(f"the future has no {names[column]!r} for {series.name!r} at {when}")
        aligned.append(np.vstack([past_regressors(series, names), ahead]))
    return aligned


def past_regressors(series: Series, names: Sequence[str]) -> np.ndarray:
    """A column for each name, with its gaps filled."""
    columns = []
    for name in names:
        if name not in series.regressors:
            raise ValueError(f"{name!r} is not among the regressors {list(series.regressors)}")
        values = np.where(np.isinf(series.regressors[name]), np.nan, series.regressors[name])
        columns.append(np.zeros(len(values)) if np.isnan(values).all() else bridge(values))
    return np.column_stack(columns)


def _place(series: Series, values: np.ndarray, times: pd.Index | None, horizon: int) -> np.ndarray:
    """The rows for the steps ahead, by their times or else in order."""
    steps = np.arange(len(values), dtype=float)
    if times is not None:
        if isinstance(times, pd.DatetimeIndex) == (series.calendar.unit == "step"):
            raise ValueError("the future and the data must both have dates, or both numbered steps")
        values, times = values[times.notna()], times.dropna()
        if series.calendar.zone and times.tz is None:
            times = times.tz_localize(series.calendar.zone)
        elif series.calendar.zone:
            times = times.tz_convert(series.calendar.zone)
        steps = series.calendar.positions(times) - series.start - len(series.y)
    inside = (steps >= 0) & (steps < horizon)
    rows, ahead = steps[inside].astype(int), np.full((horizon, values.shape[1]), np.nan)
    ahead[rows] = values[inside]
    if not np.array_equal(ahead[rows], values[inside], equal_nan=True):
        raise ValueError(f"the future has conflicting rows for one time of {series.name!r}")
    return ahead
