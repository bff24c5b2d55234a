import numpy as np
import pandas as pd
import pytest

from ravine.tables import find_times, parse_dates

DAYS = pd.date_range("2023-12-20", periods=40)
HOURS = pd.date_range("2024-03-10 18:00", periods=80, freq="h")
MONTHS = pd.date_range("1998-01-01", periods=36, freq="MS")
QUARTERS = pd.date_range("2019-01-01", periods=12, freq="QS")
WEEKS = pd.date_range("2020-12-07", periods=8, freq="W-MON")


@pytest.mark.parametrize(
    ("dates", "form"),
    [
        *((DAYS, f) for f in ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y/%m/%d")),
        *((DAYS, f) for f in ("%d %b %Y", "%A, %B %d, %Y", "%d-%b-%y", "%Y年%m月%d日")),
        *((HOURS, f) for f in ("%Y-%m-%dT%H:%M:%S", "%d/%m/%Y %H.%M.%S", "%m/%d/%Y %I:%M %p")),
        *((MONTHS, f) for f in ("%Y-%m", "%b-%y", "%B %Y", "%m/%Y", "%YM%m")),
        *((MONTHS, f) for f in ("%d/%m/%Y", "%m/%d/%Y")),  # only one order is regular
        (WEEKS, "%G-W%V"),
    ],
)
def test_spellings(dates, form):
    assert list(parse_dates(dates.strftime(form))) == list(dates)


@pytest.mark.parametrize("form", ["{0.year}Q{0.quarter}", "Q{0.quarter} {0.year}"])
def test_quarters(form):
    assert list(parse_dates([form.format(date) for date in QUARTERS])) == list(QUARTERS)


def test_financial_years_are_not_months():
    assert parse_dates(["2009-10", "2010-11", "2011/2012"]).year.tolist() == [2009, 2010, 2011]


def test_dates_that_are_regular_either_way_need_the_option():
    cells = ["01/02/2024", "02/02/2024", "03/02/2024", "04/02/2024"]
    with pytest.raises(ValueError, match="--day-first or --month-first"):
        parse_dates(cells)
    assert parse_dates(cells, day_first=True)[-1] == pd.Timestamp("2024-02-04")
    assert parse_dates(cells, day_first=False)[-1] == pd.Timestamp("2024-04-02")


def test_offsets_through_a_change_of_the_clocks():
    hours = pd.date_range("2024-10-26 22:00", periods=8, freq="h", tz="Europe/Berlin")
    assert list(parse_dates([hour.isoformat() for hour in hours])) == list(hours)
    days = pd.date_range("2024-10-24", periods=8, tz="Europe/Berlin")
    assert list(parse_dates([day.isoformat() for day in days])) == list(days.tz_localize(None))


def serial(dates):
    return (dates - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)


@pytest.mark.parametrize(
    ("dates", "columns"),
    [
        (MONTHS, {"Year": MONTHS.year, "Month": MONTHS.month}),
        (MONTHS, {"Month": MONTHS.strftime("%b"), "Year": MONTHS.year}),
        (MONTHS, {"month": MONTHS.strftime("%Y%m").astype(int)}),
        (QUARTERS, {"year": QUARTERS.year, "quarter": "Q" + QUARTERS.quarter.astype(str)}),
        (WEEKS, {"year": WEEKS.strftime("%G").astype(int), "week": WEEKS.strftime("W%V")}),
        (DAYS, {"date": DAYS.strftime("%Y%m%d").astype(int)}),
        (DAYS, {"date": serial(DAYS)}),
        (HOURS, {"timestamp": serial(HOURS)}),
        (HOURS, {"timestamp": HOURS.as_unit("s").asi8}),
        (HOURS, {"timestamp": HOURS.as_unit("ms").asi8}),
        (HOURS, {"Date": HOURS.strftime("%d/%m/%Y"), "Time": HOURS.strftime("%H.%M.%S")}),
        (HOURS, {part: getattr(HOURS, part) for part in ("year", "month", "day", "hour")}),
    ],
)
def test_times_in_one_column_or_several(dates, columns):
    times = find_times(pd.DataFrame({"y": np.sin(np.arange(len(dates))), **columns}))
    assert list(times.values) == list(dates)
    assert set(times.columns) == set(columns)


def test_a_temperature_called_t_is_no_time():
    assert find_times(pd.DataFrame({"T": [13.6, 11.9, 15.2, 8.0, 11.0], "y": range(5)})) is None


def test_a_wrong_date_is_named():
    cells = ["2024-02-27", "2024-02-28", "2024-02-30"]
    with pytest.raises(ValueError, match="'2024-02-30' in column 'date', row 2, is not a date"):
        find_times(pd.DataFrame({"date": cells, "y": [1, 2, 3]}))
