"""Dates, however they are spelt."""

import datetime
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ravine.tables.cells import MONTH, plain

# Formats of the date alone, once its fields are joined by hyphens.
CLEAR = ("%Y-%m-%d", "%d-%b-%Y", "%b-%d-%Y", "%Y-%b-%d", "%b-%Y", "%Y-%b", "%Y-%m", "%m-%Y")
CLEAR_SHORT = ("%d-%b-%y", "%b-%d-%y", "%b-%y")
DAY_FIRST = ("%d-%m-%Y", "%d-%m-%y")
MONTH_FIRST = ("%m-%d-%Y", "%m-%d-%y")
YEAR_FIRST = ("%y-%m-%d",)

CLOCK = (
    r"(?P<hour>\d{1,2})(?:[:.h](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:\.\d+)?))?|(?= ?[ap]\.?m))"
    r" ?(?:(?P<half>[ap])\.?m\.?)? ?(?P<zone>z|utc|gmt|[-+]\d\d:?\d\d)?"
)
_BEFORE_CLOCK = re.compile(rf"(?:,? |t(?<=\dt))(?=({CLOCK})$).*")
_RESPELLINGS: tuple[tuple[str, object], ...] = (
    (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? |(?<=\d)(st|nd|rd|th)\b", ""),
    (rf"(?<![a-z])({MONTH})(?![a-z])", lambda m: f"-{m[1][:3]}-"),
    (r"[-/., 年月日]+", "-"),
    (r"^-|-$", ""),
    (r"^q([1-4])-?(\d{4})$", r"\2q\1"),
    (r"^(\d{4})-?q([1-4])$", lambda m: f"{m[1]}-{3 * int(m[2]) - 2}"),
    (r"^(\d{4})-?m(\d\d?)$", r"\1-\2"),
    (r"^(\d{4})-?w(\d\d?)$", lambda m: f"{m[1]}-{m[2]}-1w"),
    (r"^(\d)-(\d\d)$", r"000\1-\2"),  # the first, second, ... year of a study
)


def parse_dates(
    cells: Sequence[str] | pd.Series, day_first: bool | None = None
) -> pd.DatetimeIndex:
    """The dates that the cells spell; NaT where one spells none.

    Where 01/02/2024 could be either, the order that gives a regular series is taken, unless
    `day_first` settles it. Times with several UTC offsets come back in UTC.
    """
    codes, texts = pd.factorize(np.asarray(cells, dtype=object))
    texts = pd.Series([plain(str(text)) for text in texts], dtype=object)
    if len(texts) > 2 and all(map(_is_year_span, texts)):
        texts = texts.str[:4] + "-01"
    dates = _parse_iso(texts)
    if dates is None:
        dates = _parse_written(texts.tolist(), day_first)
    return dates.take(codes, allow_fill=True, fill_value=pd.NaT)


def _parse_written(texts: list[str], day_first: bool | None) -> pd.DatetimeIndex:
    """Each distinct day, and each distinct time of day, is read once."""
    halves = [(*_BEFORE_CLOCK.split(text.lower(), 1), "")[:2] for text in texts]
    (days, spellings), (times, clocks) = map(pd.factorize, np.array(halves, dtype=object).T)
    parts = pd.Series(clocks, dtype=object).str.extract(f"^{CLOCK}$")
    clock = _clock(parts)
    dates = _parse_days(pd.Series(spellings, dtype=object), day_first)[days] + clock[times]
    # Local midnights are days, whatever summer time does to their offsets.
    if parts["zone"].notna().any() and clock.nunique() > 1:
        return (dates - pd.TimedeltaIndex(parts["zone"].map(_offset))[times]).tz_localize("UTC")
    return dates


def parse_clock(cells: pd.Series) -> pd.TimedeltaIndex:
    """Times of day, such as 18:00, 18.00.00 or 6 pm; NaT where a cell is none."""
    codes, texts = pd.factorize(cells.to_numpy(object), use_na_sentinel=False)
    parts = pd.Series([plain(str(text)).lower() for text in texts]).str.extract(f"^{CLOCK}$")
    return _clock(parts).where(parts["hour"].notna().to_numpy())[codes]


def _is_year_span(text: str) -> bool:
    """A financial or school year such as 2011/12, which is dated by the year it begins in."""
    span = re.fullmatch(r"(\d{4})[-/–](?:\d\d)?(\d\d)", text)
    return span is not None and (int(span[1]) + 1) % 100 == int(span[2])


def _parse_iso(texts: pd.Series) -> pd.DatetimeIndex | None:
    """The quick way, for dates as a program writes them."""
    if not all(re.match(r"\d{4}-\d\d", text) for text in texts):
        return None
    if texts.str.extract(r":\d\d(?:\.\d+)? ?(Z|[-+][\d:]+)$")[0].nunique(dropna=False) > 1:
        return None
    dates = pd.to_datetime(texts, format="ISO8601", errors="coerce")
    return None if dates.isna().any() else pd.DatetimeIndex(dates)


def _clock(parts: pd.DataFrame) -> pd.TimedeltaIndex:
    hour, minute, second = (parts[p].astype(float).fillna(0) for p in ("hour", "minute", "second"))
    hour = hour.where(parts["half"].isna(), hour % 12 + 12 * parts["half"].isin(["p"]))
    seconds = (3600 * hour + 60 * minute + second).where((hour <= 24) & (minute < 60))
    return pd.TimedeltaIndex(np.round(1e6 * seconds.to_numpy()).astype("m8[us]"))


def _offset(zone: object) -> pd.Timedelta:
    if not isinstance(zone, str) or zone[0] not in "+-":
        return pd.Timedelta(0)
    return int(f"{zone[0]}1") * pd.Timedelta(hours=int(zone[1:3]), minutes=int(zone[-2:]))


def _parse_days(written: pd.Series, day_first: bool | None) -> pd.DatetimeIndex:
    texts = written
    for pattern, replacement in _RESPELLINGS:
        texts = texts.str.replace(pattern, replacement, regex=True)
    clear = _read(texts, (*CLEAR, *CLEAR_SHORT, "%G-%V-%uw"), np.full(len(texts), "NaT", "M8[us]"))
    if day_first is not None:
        return pd.DatetimeIndex(_read(texts, DAY_FIRST if day_first else MONTH_FIRST, clear))
    readings = [_read(texts, order, clear) for order in (DAY_FIRST, MONTH_FIRST, YEAR_FIRST)]
    fewest = min(np.isnat(dates).sum() for dates in readings)
    scores = [_regularity(d) if np.isnat(d).sum() == fewest else -1 for d in readings]
    if scores[2] > 1.5 * max(scores[:2]):
        return pd.DatetimeIndex(readings[2])
    differ = (readings[0] != readings[1]) & ~np.isnat(readings[0])
    worse, better = sorted(scores[:2])
    if differ.any() and worse >= 0 and (better < 1.5 * worse or better < 0.5):
        raise ValueError(
            f"dates such as {written[differ].iloc[0]} could be day-first or month-first: "
            "say which with --day-first or --month-first (in Python, day_first=)"
        )
    return pd.DatetimeIndex(readings[int(scores[1] > scores[0])])


def _read(texts: pd.Series, formats: Sequence[str], known: np.ndarray) -> np.ndarray:
    """`known`, with its gaps filled by the first of the formats that fits."""
    dates = known.copy()
    for form in formats:
        if not (open_ := np.isnat(dates)).any():
            break
        found = pd.to_datetime(texts[open_], format=form, errors="coerce")
        if "%y" in form:  # 49 is 1949, not a year far ahead
            ahead = found.dt.year > datetime.date.today().year + 10
            found = found.mask(ahead, found - pd.DateOffset(years=100))
        dates[open_] = found.to_numpy("M8[us]")
    return dates


def _regularity(dates: np.ndarray) -> float:
    """The share of an evenly spaced series that these dates would fill."""
    steps = np.diff(np.unique(dates[~np.isnat(dates)])).astype(float)
    return min(1.0, np.quantile(steps, 0.5, method="lower") / steps.mean()) if len(steps) else 1.0
