"""The rows of a frame, in any order, as series on their calendars."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from ravine.forecast.calendar import Calendar, find_calendar, show
from ravine.forecast.columns import Columns
from ravine.forecast.series import Panel, Series, count
from ravine.tables.cells import plain


def from_columns(columns: Columns) -> Panel:
    panel = Panel([], list(map(str, columns.keys)))
    groups = _in_time_order(columns)
    _refuse_respellings({key: times for key, (times, _) in groups.items()})
    if repeats := columns.times.notna().sum() - sum(len(times) for times, _ in groups.values()):
        panel.notes.append(f"dropped {count(int(repeats), 'repeated row')}")

    calendars: dict[Any, Calendar] = {}
    for key in sorted(groups, key=lambda key: -len(groups[key][0])):
        calendars[key] = _calendar(key, groups[key][0], next(iter(calendars.values()), None))
    for key, (times, values) in groups.items():
        start, grid = _on_grid(calendars[key], times, values)
        regressors = {str(n): grid[:, i] for i, n in enumerate(columns.regressors, 1)}
        for i, value in enumerate(columns.values):
            name = value if key is None else key if len(columns.values) == 1 else f"{key}/{value}"
            panel.series.append(Series(name, grid[:, i], calendars[key], start, regressors))
    return panel


def group_rows(frame: pd.DataFrame, keys: list[Any]) -> Iterator[tuple[Any, np.ndarray]]:
    """Each series' name and row numbers, in order of first appearance."""
    if not keys:
        yield None, np.arange(len(frame))
        return
    for key in keys:
        if (blank := frame[key].isna().to_numpy()).any():
            raise ValueError(f"column {key!r} is empty on {_place(frame, blank.argmax())}")
    labels = frame[keys[0]] if len(keys) == 1 else pd.MultiIndex.from_frame(frame[keys])
    codes, names = pd.factorize(labels)
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    for name, rows in zip(names.tolist(), groups, strict=True):
        yield "/".join(map(str, map(_whole, name))) if len(keys) > 1 else _whole(name), rows


def _whole(name: Any) -> Any:
    return int(name) if isinstance(name, float) and name.is_integer() else name


def _in_time_order(columns: Columns) -> dict[Any, tuple[Any, np.ndarray]]:
    """Each series' distinct times, and a row of values and regressors for each."""
    frame, stamps = columns.frame, columns.times
    names = [*columns.values, *columns.regressors]
    table = frame[names].to_numpy(float, na_value=np.nan)
    undated = np.asarray(stamps.isna())
    if (lost := undated & ~np.isnan(table[:, : len(columns.values)]).all(1)).any():
        raise ValueError(f"{_place(frame, lost.argmax())} has a value but no date")
    frame, stamps, table = frame[~undated], stamps[~undated], table[~undated]
    times = stamps if getattr(stamps, "tz", None) else stamps.to_numpy()
    order = stamps.asi8 if isinstance(stamps, pd.DatetimeIndex) else times
    groups = {}
    for key, rows in group_rows(frame, columns.keys):
        rows = rows[np.argsort(order[rows], kind="stable")]
        first = np.append(True, order[rows[1:]] != order[rows[:-1]])[: len(rows)]
        values = table[rows]
        if not first.all():
            values = _merge_repeats(values, first, frame.iloc[rows][names], times[rows], key)
        groups[key] = (times[rows[first]], values)
    return groups


def _merge_repeats(
    values: np.ndarray, first: np.ndarray, rows: pd.DataFrame, times: Any, key: Any
) -> np.ndarray:
    """One row for each time. Rows that agree, or that fill each other's blanks, are merged."""
    starts = np.flatnonzero(first)
    low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    if len(clashes := np.argwhere(low < high)):
        time, column = clashes[0]
        same = np.flatnonzero((np.cumsum(first) - 1 == time) & ~np.isnan(values[:, column]))
        other = same[np.argmax(values[same, column] != values[same[0], column])]
        shown = [f"{values[i, column]:.15g} on {_place(rows, i)}" for i in (same[0], other)]
        raise ValueError(
            f"conflicting rows for {show(times[starts[time]])}"
            f"{'' if key is None else f' in series {key!r}'}: {rows.columns[column]!r} is "
            f"{' and '.join(shown)}. Keep one, or tell the series apart in a column unique_id"
        )
    return low


def _refuse_respellings(times: dict[Any, Any]) -> None:
    """North and NORTH may be two series, but not if one's times only fill in the other's."""
    spellings: dict[str, Any] = {}
    for name in (name for name in times if isinstance(name, str)):
        first = spellings.setdefault(plain(name).casefold().rstrip(".,;"), name)
        if first != name and pd.Index(times[first]).intersection(times[name]).empty:
            raise ValueError(f"{first!r} and {name!r} seem to be one series: spell them alike")


def _calendar(key: Any, times: Any, longest: Calendar | None) -> Calendar:
    """A series too short to show its spacing takes the longest one's, if it fits."""
    if not len(times):
        raise ValueError("there are no values to forecast from")
    if longest and len(times) < 8:
        positions = longest.positions(times)
        gaps = np.diff(positions)
        if not np.isnan(positions).any() and (len(times) < 3 or gaps.min() == 1):
            return longest
    try:
        return find_calendar(times)
    except ValueError as error:
        raise ValueError(error if key is None else f"series {key!r}: {error}") from None


def _on_grid(calendar: Calendar, times: Any, values: np.ndarray) -> tuple[int, np.ndarray]:
    positions = calendar.positions(times).astype(np.int64)
    grid = np.full((positions[-1] - positions[0] + 1, values.shape[1]), np.nan)
    grid[positions - positions[0]] = values
    return int(positions[0]), grid


def _place(frame: pd.DataFrame, row: Any) -> str:
    return f"{'line' if frame.index.name == 'line' else 'row'} {frame.index[row]}"
