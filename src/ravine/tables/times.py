"""The time of each row of a frame, from one column or several."""

import itertools
import re
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype

from ravine.tables.cells import MONTH, MONTHS, Kind, kind_of
from ravine.tables.dates import parse_clock, parse_dates

# In order of preference.
DATE_NAMES = ("ds", "date", "datetime", "timestamp", "datum", "fecha", "time", "period", "epoch")
STEP_NAMES = ("year", "quarter", "month", "week", "day", "hour", "step", "timestep", "t", "index")
PARTS = {
    "year": ("year", "yr", "yyyy", "jahr"),
    "quarter": ("quarter", "qtr"),
    "month": ("month", "mon", "mo", "mm", "monat"),
    "week": ("week", "wk"),
    "day": ("day", "dy", "dd", "tag"),
    "hour": ("hour", "hr", "hh"),
    "minute": ("minute",),
    "second": ("second",),
}
SECONDS = {"hour": 3600, "minute": 60, "second": 1}


class Times(NamedTuple):
    values: pd.Index  # dates or numbered steps, missing where the row's cell is empty
    columns: list[Hashable]  # the columns that tell the time


def find_times(frame: pd.DataFrame, day_first: bool | None = None) -> Times | None:
    """Each row's date or step, or None if no column tells it."""
    names = {_key(column): column for column in reversed(frame.columns)}
    parts = {part: names[n] for part, known in PARTS.items() for n in known if n in names}
    named = [names[name] for name in DATE_NAMES if name in names]
    named += [c for c in frame.columns if re.search(r"(^|[\W_])date([\W_]|$)", str(c), re.I)]
    if "ds" in names:
        return _from_column(frame, names["ds"], day_first)
    for column in [*named, *frame.columns]:
        if is_numeric_dtype(cells := frame[column]):
            continue
        if holds_dates(cells.dropna().head(20)) and parse_clock(cells.head(20)).isna().all():
            return _with_clock(frame, _from_column(frame, column, day_first), parts)
    if "year" in parts and parts.keys() & {"quarter", "month", "week"}:
        return _with_clock(frame, _from_parts(frame, parts), parts)
    steps = [names[name] for name in STEP_NAMES if name in names]
    for column in named + steps:
        if column in named[:1] and _key(column) not in ("time", "period"):
            return _with_clock(frame, _from_column(frame, column, day_first), parts)
        if _counts_time(frame[column]) and frame.shape[1] > 1:
            return _from_column(frame, column, day_first)
    first = frame.iloc[:, 0]
    if frame.shape[1] > 1 and _key(first.name) in ("column1", "unnamed0") and _counts_time(first):
        return _from_column(frame, first.name, day_first) if first.is_unique else None
    return None


def month_number(name: object) -> int | None:
    text = str(name).strip().lower().removesuffix(".")
    return [m[:3] for m in MONTHS].index(text[:3]) + 1 if re.fullmatch(MONTH, text) else None


def _key(name: Hashable) -> str:
    """`Time (s)` and `date_time` as `time` and `datetime`."""
    return re.sub(r"[(\[].*|[\W_]", "", str(name).lower())


def holds_dates(cells: Iterable[object]) -> bool:
    known = (cell for cell in cells if not pd.isna(cell))
    sample = [kind_of(str(cell)) is Kind.DATE for cell in itertools.islice(known, 20)]
    return 2 * sum(sample) > len(sample)


def _counts_time(column: pd.Series) -> bool:
    """Whether numbers are evenly spaced, but for gaps: T may as well be a temperature."""
    if not is_numeric_dtype(column):
        return bool(parse_clock(column.dropna().head(20)).notna().all())
    times = _decode(column.dropna().to_numpy(float), "")
    steps = np.diff(np.unique(times)).astype(float)
    if not len(steps) or np.mean(np.abs(steps / np.median(steps) - 1) < 0.11) < 0.7:
        return False
    return column.is_unique or _key(column.name) != "t" or bool(np.mean(column.diff() > 0) > 0.8)


def _from_column(frame: pd.DataFrame, name: Hashable, day_first: bool | None) -> Times:
    column = frame[name]
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if is_datetime64_any_dtype(column):
        return Times(pd.DatetimeIndex(column), [name])
    if is_numeric_dtype(column):
        return Times(pd.Index(_decode(column.to_numpy(float, na_value=np.nan), _key(name))), [name])
    if (clock := parse_clock(column)).notna().all():  # times of one unnamed day
        return Times(pd.Timestamp(0) + clock, [name])
    dates = parse_dates(column, day_first)
    _refuse(column, dates.isna() & column.notna().to_numpy(), "a date")
    return Times(dates, [name])


def _decode(numbers: np.ndarray, name: str) -> np.ndarray:
    """Numbers that stand for dates, as dates; any others as they are."""
    known = numbers[np.isfinite(numbers)]
    low, high = (known.min(), known.max()) if len(known) else (0, 0)
    if low > 1700 and high < 2200 and (known % 1).any():  # 2024.01 for January
        as_months = _decode(np.round(100 * numbers, 6), name)
        return as_months if as_months.dtype.kind == "M" else numbers
    for form, digits in [("%Y%m", 6), ("%Y%m%d", 8), ("%Y%m%d%H", 10), ("%Y%m%d%H%M", 12)]:
        if low >= 17 * 10 ** (digits - 2) and high < 22 * 10 ** (digits - 2):
            texts = pd.Series(numbers).map("{:.15g}".format)
            dates = pd.to_datetime(texts, format=form, errors="coerce")
            if dates.count() == len(known):
                return dates.to_numpy("M8[us]")
    if low > 10_000 and high < 80_000 and re.search("dat|stamp|month|week|fecha", name):
        return np.datetime64("1899-12-30") + np.round(86_400 * numbers).astype("m8[s]")  # Excel's
    for per_second in (1, 1000):  # Unix time
        if low > 3e8 * per_second and high < 4e9 * per_second:
            return np.datetime64(0, "s") + np.round(1e3 / per_second * numbers).astype("m8[ms]")
    return numbers


def _from_parts(frame: pd.DataFrame, parts: dict[str, Hashable]) -> Times:
    used = [parts[part] for part in ("year", "quarter", "month", "week", "day") if part in parts]

    def field(part: str) -> pd.Series:
        cells = frame[parts[part]]
        if not is_numeric_dtype(cells):  # March, Q1, W05
            cells = cells.map(lambda cell: month_number(cell) or str(cell).lstrip("QqWwMm"))
        return pd.to_numeric(cells, errors="coerce")

    has_days = "day" in parts and "month" in parts and field("day").notna().any()
    if "week" in parts and not has_days:
        texts = field("year").map("{:.0f}".format) + field("week").map("-W{:.0f}".format)
        dates = parse_dates(texts)
    else:
        month = field("month") if "month" in parts else 3 * field("quarter") - 2
        fields = {"year": field("year"), "month": month, "day": field("day") if has_days else 1}
        dates = pd.DatetimeIndex(pd.to_datetime(pd.DataFrame(fields), errors="coerce"))
    if (wrong := dates.isna() & frame[used].notna().any(axis=1).to_numpy()).any():
        written = frame[used][wrong].head(1).astype(object).map(_written).agg(" ".join, axis=1)
        _refuse(written.rename(", ".join(map(str, used))), np.array([True]), "a date")
    return Times(dates, used)


def _with_clock(frame: pd.DataFrame, times: Times, parts: dict[str, Hashable]) -> Times:
    """Add the time of day where it has columns of its own."""
    dates = times.values
    if not isinstance(dates, pd.DatetimeIndex):
        return times
    used = times.columns + [column for column in parts.values() if column not in times.columns]
    if (dates.dropna() != dates.dropna().normalize()).any():
        return Times(dates, used)
    for name, column in frame.items():
        if name in times.columns or is_numeric_dtype(column):
            continue
        timed = _key(name) == "time" or name == parts.get("hour") or dates.has_duplicates
        if timed and parse_clock(column.dropna().head(20)).notna().any():
            clock = parse_clock(column)
            _refuse(column, clock.isna() & dates.notna(), "a time of day")
            return Times(dates + clock, [*used, name])
    for part, seconds in SECONDS.items():
        if part in parts and is_numeric_dtype(frame[parts[part]]):
            dates = dates + pd.to_timedelta(seconds * frame[parts[part]].to_numpy(float), "s")
    return Times(dates, used)


def _written(cell: object) -> str:
    return f"{cell:g}" if isinstance(cell, float) else str(cell)


def _refuse(column: pd.Series, wrong: np.ndarray, what: str) -> None:
    if wrong.any():
        row, cell = next(iter(column[wrong].items()))
        place = f"{column.index.name or 'row'} {row}"
        raise ValueError(f"{cell!r} in column {column.name!r}, {place}, is not {what}")
