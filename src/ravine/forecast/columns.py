"""Which columns of a frame hold the times, the series' names, the values and the regressors."""

import re
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from ravine.tables import find_column, find_times, parse_dates
from ravine.tables.times import holds_dates, month_number

NAMES = ("unique_id", "series_id", "item_id", "series", "id")
NAME_LIKE = re.compile(
    r"(^|[\W_])(id|no|nbr|code|sku)$|^(store|shop|item|product|dept|site)$", re.I
)


class Columns(NamedTuple):
    frame: pd.DataFrame
    times: pd.Index
    keys: list[Hashable]  # together they name the series that a row belongs to
    values: list[Hashable]
    regressors: list[Hashable]


def find_columns(frame: pd.DataFrame, column: Hashable | None, day_first: bool | None) -> Columns:
    frame = _unstack_calendar(expose_index(frame))
    times = find_times(frame, day_first)
    rest = frame.drop(columns=times.columns) if times else frame
    target = None if column is None else find_column(rest, column)
    if target is None:
        target = next((name for name in rest if str(name).lower() == "y"), None)
        if times is None and {"x", "y"} <= {str(name).lower() for name in rest}:
            target = None  # coordinates, each a series
    stamps = times.values if times else pd.RangeIndex(len(frame))
    keys = _find_keys(rest.drop(columns=[] if target is None else [target]), times and stamps)
    if times is None and keys:
        stamps = pd.Index(frame.groupby(keys, dropna=False, observed=True).cumcount())
    numeric = [
        name
        for name, cells in rest.items()
        if name not in keys and is_numeric_dtype(cells) and not _numbers_rows(cells, rest.shape[1])
    ]
    if target is not None and not is_numeric_dtype(rest[target]):
        raise ValueError(f"column {target!r} does not hold numbers{_example(rest[target])}")
    if target is not None:
        return Columns(frame, stamps, keys, [target], [c for c in numeric if c != target])
    if not (filled := [name for name in numeric if rest[name].notna().any()]):
        texts = ", ".join(f"{name!r}{_example(rest[name])}" for name in rest.columns[:5])
        raise ValueError(f"no column holds numbers to forecast{': found ' * bool(texts)}{texts}")
    return Columns(frame, stamps, keys, filled, [])


def expose_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Make columns of an index that tells the time or names the series."""
    index = frame.index
    if index.name == "line":  # a file's line numbers
        return frame
    if index.nlevels > 1 or index.name is not None:
        frame = frame.reset_index([n for n, name in enumerate(index.names) if name not in frame])
        if index.nlevels > 1 or find_times(frame) is not None:
            return frame
        frame = frame.drop(columns=index.name, errors="ignore").set_axis(index.rename(None))
    dated = isinstance(index, pd.DatetimeIndex | pd.PeriodIndex) or holds_dates(index.to_series())
    stepped = is_numeric_dtype(index) and index.is_unique and not frame.columns.isin(NAMES).any()
    stepped = stepped and _times_across(frame) is None
    if "ds" not in frame and (dated or (stepped and find_times(frame) is None)):
        return frame.assign(ds=index).reset_index(drop=True)
    return frame


def _unstack_calendar(frame: pd.DataFrame) -> pd.DataFrame:
    """A table with months, quarters, years or dates across the top, as a long one."""
    months = [_month_of(str(name).strip()) for name in frame]
    others = frame.loc[:, [month is None for month in months]]
    if len(set(months) - {None}) in (4, 12) and (year := _year_column(others)) is not None:
        across = {name: month for name, month in zip(frame, months, strict=True) if month}
        keys = [name for name, cells in others.items() if not is_numeric_dtype(cells)]
        long = _melt(frame, across, [year, *keys], "month")
        return long.rename(columns={year: "year"})
    if "ds" in frame or (times := _times_across(frame)) is None:
        return frame
    keys = [name for name in frame.columns.drop(list(times)) if frame[name].notna().all()]
    unique = [name for name in keys if frame[name].is_unique]
    series = frame[unique[:1] or keys].astype(str).agg("/".join, axis=1) if keys else frame.index
    return _melt(frame.assign(unique_id=series), times, ["unique_id"], "ds").dropna(subset="y")


def _times_across(frame: pd.DataFrame) -> dict[Hashable, Any] | None:
    """The year or date that each heading spells, if three or more do."""
    years = [name for name in frame if re.fullmatch(r"(1[7-9]|20)\d\d", str(name).strip())]
    dates = [name for name in frame if holds_dates([name])]
    if len(years) > 2 and not any(_is_count(name) for name in frame):
        return {name: int(name) for name in years}
    times = parse_dates(list(map(str, dates))) if len(dates) > 2 else None
    return None if times is None else dict(zip(dates, times, strict=True))


def _is_count(name: Hashable) -> bool:
    """Among columns numbered 0 to 3000, those from 1700 on are no years."""
    return str(name).strip().isdecimal() and int(str(name)) < 1000


def _month_of(heading: str) -> int | None:
    quarter = re.fullmatch(r"(?:q|qtr|quarter) ?([1-4])", heading, re.I)
    return 3 * int(quarter[1]) - 2 if quarter else month_number(heading)


def _year_column(frame: pd.DataFrame) -> Hashable | None:
    numeric = (name for name, cells in frame.items() if is_numeric_dtype(cells))
    return next(
        (n for n in numeric if frame[n].between(1000, 2999).all() and not (frame[n] % 1).any()),
        None,
    )


def _melt(
    frame: pd.DataFrame, across: dict[Hashable, Any], kept: list[Hashable], name: str
) -> pd.DataFrame:
    long = frame[kept].iloc[np.repeat(np.arange(len(frame)), len(across))]
    values = frame[list(across)].apply(pd.to_numeric, errors="coerce").to_numpy(float)
    return long.assign(**{name: list(across.values()) * len(frame), "y": values.ravel()})


def _find_keys(frame: pd.DataFrame, times: pd.Index | None) -> list[Hashable]:
    """A column named like unique_id, and any labels that tell apart the rows of one time."""
    named = [name for key in NAMES for name in frame if str(name).lower() == key]
    keys = [name for name in named[:1] if name == "unique_id" or not frame[name].is_unique]
    if times is None:
        return keys
    labels = [
        name
        for name, cells in frame.items()
        if (not is_numeric_dtype(cells) or NAME_LIKE.search(str(name))) and name not in keys
    ]

    def repeats(names: list[Hashable]) -> int:
        rows = pd.MultiIndex.from_arrays([times, *(frame[name] for name in names)])
        return int(rows.duplicated().sum())

    left = repeats(keys) if labels else 0
    for name in labels:
        sizes = frame[name].value_counts()
        # A remark such as "revised" on a row or two makes a conflict, not a second series.
        if left and sizes.sum() == len(frame) and len(sizes) > 1 and sizes.median() > 2:
            fewer = repeats([*keys, name])
            if left - fewer > 2:
                keys, left = [*keys, name], fewer
    return keys


def _numbers_rows(cells: pd.Series, columns: int) -> bool:
    """Whether this is the row number that a spreadsheet or pandas wrote beside the data."""
    named = re.fullmatch(r"column 1|unnamed: 0|#|id|index|row|no\.?", str(cells.name), re.I)
    return bool(named and columns > 1 and cells.is_unique and (cells % 1 == 0).all())


def _example(cells: pd.Series) -> str:
    return "".join(f" (such as {cell!r})" for cell in cells.dropna().head(1))
