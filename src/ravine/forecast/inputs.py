"""Whatever the user holds, as a panel."""

import os
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from ravine.forecast.calendar import show
from ravine.forecast.columns import NAMES, find_columns
from ravine.forecast.frames import from_columns
from ravine.forecast.series import Panel, Series, count, list_names
from ravine.tables import Table, read_table


def to_panel(data: Any, column: Hashable | None = None, day_first: bool | None = None) -> Panel:
    if isinstance(data, str | os.PathLike):
        data = read_table(data)
    if isinstance(data, Table):
        return _trimmed(_from_table(data, column, day_first))
    if isinstance(data, pd.Series):
        data = data.to_frame("y" if data.name is None else data.name)
    elif isinstance(data, Mapping) and (column is not None or data.keys() & {"ds", "date"}):
        data = pd.DataFrame(data)
    if isinstance(data, pd.DataFrame):
        return _trimmed(_from_frame(data, column, day_first))
    panel = Panel([])
    for name, y in _named(data):
        if isinstance(y, pd.Series):
            part = _from_frame(y.to_frame("y"), None, day_first)
            panel.series += [replace(each, name=name) for each in part.series]
            panel.notes += part.notes
        else:
            panel.series.append(Series(name, _numbers(name, y)))
    return _trimmed(panel)


def _from_table(table: Table, column: Hashable | None, day_first: bool | None) -> Panel:
    frame = with_written_names(table)
    if len(frame) == 1 and not table.has_header and (frame.dtypes == "float64").all():
        frame = pd.DataFrame({"y": frame.iloc[0].to_numpy()})  # one series, on one line
    columns = find_columns(frame, column, day_first)
    panel = from_columns(columns)
    reshaped = not set(columns.values) <= set(table.frame.columns)
    panel.notes[:0] = table.notes(None if reshaped else columns.values)
    return panel


def _from_frame(frame: pd.DataFrame, column: Hashable | None, day_first: bool | None) -> Panel:
    if frame.empty:
        raise ValueError("there are no values to forecast from")
    if frame.columns.nlevels > 1:
        frame = frame.set_axis(["/".join(map(str, name)) for name in frame.columns], axis=1)
    if isinstance(frame.index, pd.TimedeltaIndex):
        frame = frame.set_axis(frame.index.total_seconds().rename(None))
    if frame.columns.has_duplicates:
        raise ValueError(f"two columns are named {frame.columns[frame.columns.duplicated()][0]!r}")
    frame = frame.infer_objects()
    for name in frame.columns[frame.dtypes == "object"]:
        if infer_dtype(frame[name]) in ("decimal", "integer", "floating"):  # as databases give
            frame[name] = pd.to_numeric(frame[name])
    return from_columns(find_columns(frame, column, day_first))


def with_written_names(table: Table) -> pd.DataFrame:
    """The table's frame, but with item 007 still called 007."""
    named = [name for name in table.frame if name.lower() in NAMES]
    numbered = [name for name in named if table.frame[name].dtype == float]
    return table.frame.assign(**{name: table.cells[name] for name in numbered})


def _named(data: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(data, Mapping):
        yield from data.items()
    elif isinstance(data, list | tuple) and data and np.ndim(data[0]):
        single = all(
            isinstance(each, list) and len(each) == 1 for each in data
        )  # a column, as .tolist() writes it
        yield from [("y", [each[0] for each in data])] if single else enumerate(data)
    elif np.ndim(data) == 2:
        yield from enumerate(np.asanyarray(data).T)
    else:
        yield "y", data


def _numbers(name: Any, values: Any) -> np.ndarray:
    try:
        if (dtype := np.asarray(values).dtype).kind in "cM":
            raise TypeError(f"they are {dtype}")
        y: np.ndarray = np.ma.filled(np.ma.array(values, dtype=float, copy=True), np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"series {name!r} must hold real numbers: {error}") from None
    if y.ndim != 1:
        raise ValueError(f"series {name!r} must be a sequence of numbers, not of shape {y.shape}")
    return y


def _trimmed(panel: Panel) -> Panel:
    kept: list[Series] = []
    empty: list[Series] = []
    early: list[Series] = []
    for series in panel.series:
        if np.isinf(series.y).any():
            when = series.times(int(np.isinf(series.y).argmax()), 1)[0]
            raise ValueError(f"series {series.name!r} is infinite at {show(when)}")
        trimmed = series.until(len(series.y))
        (kept if len(trimmed.y) else empty).append(trimmed)
        if len(trimmed.y) and np.isnan(series.y[-1]):
            early.append(trimmed)
    if not kept:
        raise ValueError("there are no values to forecast from")
    if empty:
        panel.notes.append(f"left out, having no values: {list_names(empty)}")
    if early:
        panel.notes.append(
            f"the last values are missing, so the forecast starts early for {list_names(early)}"
        )
    if gappy := [series for series in kept if np.isnan(series.y).any()]:
        filled = sum(int(np.isnan(series.y).sum()) for series in gappy)
        panel.notes.append(f"filled {count(filled, 'missing value')} in {list_names(gappy)}")
    return replace(panel, series=kept)
