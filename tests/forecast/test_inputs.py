"""The shapes that data comes in, and the dates that forecasts go out with."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from ravine.forecast import Forecaster, example_series

VISITORS = example_series()
LONG = pd.DataFrame({"unique_id": "park", "ds": VISITORS.index, "y": VISITORS.to_numpy()})
PARTS = pd.DataFrame({"Year": LONG["ds"].dt.year, "Month": LONG["ds"].dt.month, "n": LONG["y"]})
YEAR_A_ROW = pd.DataFrame(
    VISITORS.to_numpy().reshape(12, 12), columns=VISITORS.index[:12].strftime("%b")
).assign(Year=range(2013, 2025))


def forecast(data, horizon=3, **options):
    return Forecaster().fit(data, **options).forecast(horizon)


DATED = {
    "series": VISITORS,
    "periods": VISITORS.to_period("M"),
    "nullable": VISITORS.astype("Int64"),
    "decimals": VISITORS.map(Decimal),
    "dict of series": {"park": VISITORS},
    "dict of columns": LONG.to_dict("list"),
    "two-level columns": pd.DataFrame({("park", "visitors"): VISITORS}),
    "newest first": VISITORS[::-1],
    "long": LONG,
    "shuffled": LONG.sample(frac=1, random_state=0),
    "repeated rows": pd.concat([LONG, LONG[:5]]),
    "two-level index": LONG.set_index(["unique_id", "ds"]),
    "dates as text": LONG.assign(ds=LONG["ds"].dt.strftime("%d/%m/%Y")),
    "year and month": PARTS,
    "a year a row": YEAR_A_ROW,
    "a series a row": pd.DataFrame([VISITORS.to_numpy()], columns=VISITORS.index.strftime("%Y-%m")),
}


@pytest.mark.parametrize("form", DATED)
def test_every_layout_gives_one_forecast(form):
    result = forecast(DATED[form])
    assert list(result["ds"]) == list(pd.date_range("2025-01-01", periods=3, freq="MS"))
    pd.testing.assert_frame_equal(result.iloc[:, 2:], forecast(VISITORS).iloc[:, 2:])


@pytest.mark.parametrize("wrap", [list, np.array, pd.Series, lambda y: np.array(y)[:, None]])
def test_bare_values_are_numbered_from_zero(wrap):
    result = forecast(wrap(VISITORS.tolist()))
    assert list(result) == ["unique_id", "ds", "forecast", "lo-80", "hi-80", "lo-95", "hi-95"]
    assert result["ds"].tolist() == [144, 145, 146]
    np.testing.assert_array_equal(result["forecast"], forecast(VISITORS)["forecast"])


def test_each_series_of_a_panel_is_forecast_as_if_alone():
    a, b = LONG[:74].assign(unique_id="a"), LONG[100:105].assign(unique_id="b")
    alone = pd.concat([forecast(a), forecast(b)], ignore_index=True)
    wide = pd.concat([a, b]).pivot(index="ds", columns="unique_id", values="y")
    assert alone["unique_id"].tolist() == [*"aaabbb"]
    pd.testing.assert_frame_equal(forecast(pd.concat([a, b])), alone)
    pd.testing.assert_frame_equal(forecast(wide), alone)


@pytest.mark.parametrize(
    "frequency",
    ["s", "15min", "h", "bh", "D", "B", "W-WED", "2W", "MS", "ME", "QS", "QE", "YS", "YE"],
)
def test_future_dates_are_pandas_own(frequency, caplog):
    dates = pd.date_range("2020-01-06 09:00", periods=170, freq=frequency)
    y = pd.Series(np.sin(np.arange(150)), dates[:150]).drop(dates[[40, 41, 99]])
    assert list(forecast(y, 20)["ds"]) == list(dates[150:])
    assert "filled 3 missing values" in caplog.text


@pytest.mark.parametrize("frequency", ["h", "D"])
def test_dates_cross_a_change_of_the_clocks(frequency):
    dates = pd.date_range(end="2024-10-28", periods=200, freq=frequency, tz="Europe/Berlin")
    y = pd.Series(np.sin(np.arange(160)), dates[:160])
    assert list(forecast(y, 40)["ds"]) == list(dates[160:])


def test_a_logger_that_runs_a_little_late():
    hours = pd.date_range("2024-01-01", periods=101, freq="h")
    late = pd.to_timedelta(np.random.default_rng(0).integers(0, 40, 100), "s")
    assert forecast(pd.Series(np.arange(100.0), hours[:100] + late))["ds"][0] == hours[100]


def test_years_and_other_numbered_steps():
    frame = pd.DataFrame({"Year": range(1950, 2021, 5), "people": np.arange(15.0)})
    assert forecast(frame, 2)["ds"].tolist() == [2025, 2030]


def test_labels_tell_series_apart_and_a_column_can_be_chosen():
    days = pd.date_range("2024-01-01", periods=20)
    rows = [(d, s, i, 10 * i + len(s), 1.0) for d in days for s in ("N", "SW") for i in (1, 2)]
    frame = pd.DataFrame(rows, columns=["date", "region", "item", "units", "price"])
    result = forecast(frame, 1, column="Units").set_index("unique_id")["forecast"]
    assert result.to_dict() == {"N/1": 11, "N/2": 21, "SW/1": 12, "SW/2": 22}


def test_the_data_is_neither_changed_nor_kept():
    y = np.array([1.0, np.nan, 3, 4, 5, 6])
    forecaster = Forecaster().fit(y)
    before = forecaster.forecast(2)
    assert np.isnan(y[1])
    y[:] = 0
    pd.testing.assert_frame_equal(forecaster.forecast(2), before)


REFUSED = {
    "no values": [],
    "there are no values": [np.nan, np.nan],
    "no values to forecast": pd.DataFrame(),
    "they are datetime64": VISITORS.index.to_numpy(),
    "infinite at 1": [1, np.inf, 3],
    "must hold real numbers": ["a", "b"],
    "complex": np.array([1j, 2]),
    "conflicting rows for 2013-03-01 in series 'park'": pd.concat([LONG, LONG[2:3].assign(y=1)]),
    "'park' and 'PARK' seem to be one": LONG.assign(unique_id=["park"] * 143 + ["PARK"]),
    "row 5 has a value but no date": LONG.assign(ds=LONG["ds"].mask(LONG.index == 5)),
    "and 2224-01-01: is one of those mistyped": pd.Series(
        1.0, pd.date_range("2024-01-01", periods=30).insert(30, pd.Timestamp("2224-01-01"))
    ),
    "not evenly spaced": pd.Series(
        1.0, pd.to_datetime(np.random.default_rng(0).integers(0, 10**6, 50), unit="s")
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_cause(message):
    with pytest.raises(ValueError, match=message):
        Forecaster().fit(REFUSED[message])
