"""The evenly spaced grid that a series' times lie on, and the seasons that such a grid has."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

SECOND = 1_000_000  # times are counted in microseconds
MINUTE, HOUR, DAY, WEEK = 60 * SECOND, 3600 * SECOND, 86_400 * SECOND, 604_800 * SECOND
YEAR = 365.25 * DAY
UNITS = {"week": WEEK, "day": DAY, "hour": HOUR, "minute": MINUTE, "second": SECOND}
JITTER = 0.3  # how far from its place a time may lie, in steps
SPARSEST = 10  # steps for each value


@dataclass(frozen=True)
class Calendar:
    """Tick k is at origin + k·step. Of every `cycle` ticks only the `open` ones have a position.

    That covers working days and opening hours. Position 0 is the first open tick from the origin.
    """

    unit: Literal["step", "month", "time"]
    origin: float
    step: float
    cycle: int = 1
    open: tuple[int, ...] = (0,)
    day: int = 1  # of the month; 31 is its last
    clock: int = 0  # the time of day, where the unit is months
    zone: str | None = None

    def times(self, positions: np.ndarray) -> np.ndarray | pd.DatetimeIndex:
        cycles, slots = np.divmod(positions, len(self.open))
        counts = self.origin + (cycles * self.cycle + np.array(self.open)[slots]) * self.step
        if self.unit == "step":
            return counts if counts.dtype.kind == "i" else counts.round(10)
        if self.unit == "month":
            months = counts.astype("M8[M]")
            counts = np.minimum(months + np.timedelta64(self.day - 1, "D"), (months + 1) - _ONE_DAY)
        dates = counts.astype("M8[us]") + np.timedelta64(self.clock, "us")
        if self.zone is None:
            return dates
        if self._is_elapsed:
            return pd.DatetimeIndex(dates, tz="UTC").tz_convert(self.zone)
        summer = np.ones(len(dates), bool)
        return pd.DatetimeIndex(dates).tz_localize(self.zone, summer, "shift_forward")

    def positions(self, times: np.ndarray | pd.DatetimeIndex) -> np.ndarray:
        """Each time's position, or NaN where it has none."""
        if self.unit == "step":
            counts = np.asarray(times)
        else:
            counts = _microseconds(times, elapsed=self._is_elapsed)
            counts = _months(counts) if self.unit == "month" else counts
        exact = (counts - self.origin) / self.step
        ticks = np.rint(exact).astype(np.int64)
        slots = np.full(self.cycle, np.nan)
        slots[list(self.open)] = range(len(self.open))
        found = ticks // self.cycle * len(self.open) + slots[ticks % self.cycle]
        return np.where(np.abs(exact - ticks) <= JITTER, found, np.nan)

    @property
    def seasons(self) -> tuple[int, ...]:
        """The lengths of a day, a week and a year, where they are a sensible number of steps."""
        if self.unit != "time":
            yearly = self.unit == "month" and 12 % self.step == 0 and self.step < 12
            return (int(12 // self.step),) if yearly else ()
        busy = len(self.open) / self.cycle
        per_day = DAY / self.step * busy
        if self.cycle * self.step == WEEK:
            days = (self.origin + np.array(self.open) * self.step) // DAY % 7
            per_day = np.median(np.unique(days, return_counts=True)[1])
        lengths = [per_day, WEEK / self.step * busy, YEAR / self.step * busy]
        if self.step < 5 * MINUTE:
            lengths.insert(0, HOUR / self.step)
        return tuple(round(length) for length in lengths if 2 <= length <= 10_080)[:2]

    def __str__(self) -> str:
        if self.unit == "step":
            return "numbered steps" if self.step == 1 else f"steps of {self.step:g}"
        units = {"year": 12, "quarter": 3, "month": 1} if self.unit == "month" else UNITS
        name = next((name for name, size in units.items() if self.step % size == 0), "second")
        count = self.step / units[name]
        every = {"day": "daily", "minute": "every minute", "second": "every second"}
        text = every.get(name, f"{name}ly") if count == 1 else f"every {count:g} {name}s"
        return text + f", {len(self.open)} in every {self.cycle}" * (self.cycle > 1)

    @property
    def _is_elapsed(self) -> bool:
        """Hours run evenly through a change of the clocks; days and opening hours follow it."""
        return self.unit == "time" and self.step < DAY and self.cycle == 1


_ONE_DAY = np.timedelta64(1, "D")


def find_calendar(times: np.ndarray | pd.DatetimeIndex) -> Calendar:
    """The grid of these ascending, distinct times."""
    if isinstance(times, np.ndarray) and times.dtype.kind != "M":
        calendar = _numbered(times)
    elif len(times) < 2:
        raise ValueError("a single date does not tell how far apart the dates are")
    else:
        calendar = _dated(times)
    positions = calendar.positions(times)
    gaps = np.diff(positions)
    if not (gaps > 0).all():
        stray = times[1 + np.argmin(gaps > 0) - np.isnan(positions[0])]
        raise ValueError(
            f"the times are not evenly spaced: most fit the pattern '{calendar}', but "
            f"{show(stray)} does not. Total or average the values for each period first"
        )
    if gaps.sum() > max(100, SPARSEST * len(times)):
        before = int(gaps.argmax())
        raise ValueError(
            f"over nine in ten values are missing, most of all between {show(times[before])} and "
            f"{show(times[before + 1])}: is one of those mistyped?"
        )
    return calendar


def show(time: Any) -> str:
    if isinstance(time, np.datetime64 | pd.Timestamp):
        return str(pd.Timestamp(time)).removesuffix(" 00:00:00")
    return f"{time:.15g}"


def _numbered(times: np.ndarray) -> Calendar:
    gaps = np.diff(times)
    if not (times % 1).any():
        return Calendar("step", int(times[-1]), _usual_gap(gaps.astype(int)) if len(gaps) else 1)
    ticks = np.rint(gaps / np.median(gaps)).sum() if len(gaps) else 0
    return Calendar("step", float(times[-1]), float(gaps.sum() / ticks) if ticks else 1.0)


def _dated(times: np.ndarray | pd.DatetimeIndex) -> Calendar:
    zone = _zone_name(times)
    clock = _microseconds(times, elapsed=False)
    gaps, months = np.diff(clock), _months(clock)
    if np.diff(months).min() > 0 and np.median(gaps) >= 28 * DAY and set(gaps) != {28 * DAY}:
        days = (clock - months.astype("M8[M]").astype("M8[us]").astype(np.int64)) // DAY + 1
        at_end = (_months(clock + 4 * DAY) > months).all() and np.ptp(days) + days[0] > 30
        if at_end or np.ptp(days) <= 7 or (gaps % WEEK).any():
            day = 31 if at_end else int(np.bincount(days).argmax())
            step, time = _usual_gap(np.diff(months)), int((clock % DAY).min())
            return Calendar("month", int(months[-1]), step, day=day, clock=time, zone=zone)
    elapsed = _microseconds(times, elapsed=True) if np.median(gaps) < DAY else clock
    step = _usual_gap(np.diff(elapsed))
    if not (np.diff(elapsed) % step).any():
        calendar = Calendar("time", int(elapsed[-1]), step, zone=zone)
        return _with_closures(calendar, clock)
    return _with_closures(_through_jitter(elapsed, zone), clock)


def _usual_gap(gaps: np.ndarray) -> int:
    """What divides all the gaps if it is often a gap itself, or else the commonest gap."""
    divisor = int(np.gcd.reduce(gaps))
    if divisor == 1 and gaps.max() < 1000 and len(gaps) < 10:
        return 1
    if np.count_nonzero(gaps == divisor) >= len(gaps) / 10:
        return divisor
    sizes, counts = np.unique(gaps, return_counts=True)
    commonest = int(sizes[counts.argmax()])
    return DAY if divisor == DAY and commonest < 5 * DAY else commonest


def _through_jitter(counts: np.ndarray, zone: str | None) -> Calendar:
    """A logger that runs a little late, or a weekly figure moved by a holiday."""
    gap = float(np.quantile(np.diff(counts), 0.5, method="lower"))
    units = (DAY, HOUR, MINUTE, SECOND)
    unit = next((u for u in units if abs(gap - u * max(1, round(gap / u))) < 0.05 * gap), 1)
    step = round(gap / unit) * unit
    offsets = (counts - counts[-1] + step // 2) % step - step // 2
    origin = int(counts[-1] + np.quantile(offsets, 0.5, method="lower"))
    if abs(origin - round(origin / unit) * unit) < 0.02 * step < np.ptp(offsets) * 20:
        origin = round(origin / unit) * unit
    return Calendar("time", origin, step, zone=zone)


def _with_closures(calendar: Calendar, clock: np.ndarray) -> Calendar:
    """Leave out the weekdays or hours that never have a value, while the others mostly do."""
    ticks = np.rint((clock - clock[-1]) / calendar.step).astype(np.int64)
    span = 1 - int(ticks[0])
    for length in (WEEK, DAY):
        cycle, remainder = divmod(length, int(calendar.step))
        if remainder or not 1 < cycle <= 10_080 or span <= len(ticks):
            continue
        slots = np.unique(ticks % cycle)
        weekdays = set((clock // DAY + 3) % 7) if calendar.step == DAY else set()
        sure = span >= 3 * cycle or weekdays == {0, 1, 2, 3, 4}
        if sure and len(slots) < 0.9 * cycle and len(ticks) > 0.75 * span * len(slots) / cycle:
            origin = calendar.origin if calendar.zone is None else int(clock[-1])
            return replace(calendar, origin=origin, cycle=cycle, open=tuple(slots.tolist()))
    return calendar


def _microseconds(times: np.ndarray | pd.DatetimeIndex, elapsed: bool) -> np.ndarray:
    if isinstance(times, pd.DatetimeIndex) and times.tz is not None:
        times = times.tz_convert(None) if elapsed else times.tz_localize(None)
    return np.asarray(times, "M8[us]").astype(np.int64)


def _months(microseconds: np.ndarray) -> np.ndarray:
    return microseconds.astype("M8[us]").astype("M8[M]").astype(np.int64)


def _zone_name(times: np.ndarray | pd.DatetimeIndex) -> str | None:
    """A name that can be saved: the zone's own, or else its present offset."""
    zone = getattr(times, "tz", None)
    if zone is None:
        return None
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    return name or (times[-1].strftime("%z") if times[-1].utcoffset() else "UTC")
