"""Series whose future is known."""

import numpy as np
import pandas as pd
import pytest

from ravine.forecast import Forecaster

T = np.arange(320)
SINE = np.sin(0.3 * T)


def ahead(y, horizon, **options):
    return Forecaster(**options).fit(y).forecast(horizon)["forecast"].to_numpy()


def error(y, horizon=20, truth=None):
    truth = y if truth is None else truth
    return np.abs(ahead(y[:-horizon], horizon) - truth[-horizon:]).mean()


def noise(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape or len(T))


def test_a_line_goes_on():
    np.testing.assert_allclose(ahead(np.arange(100), 3), [100, 101, 102], atol=1e-3)
    np.testing.assert_allclose(ahead(np.arange(10, 0, -1), 3), [0, -1, -2], atol=0.2)


@pytest.mark.parametrize(
    "y",
    [SINE, SINE + 1000, SINE * 1e-9, SINE * 1e200, SINE**2, SINE + np.sin(0.71 * T), 1.02**T],
    ids=["sine", "offset", "tiny", "huge", "squared", "two waves", "exponential"],
)
def test_clean_signals_at_any_scale(y):
    assert error(y) < 1e-4 * np.ptp(y)


def test_small_integers_do_not_overflow():
    y = np.round(120 * SINE).astype(np.int8)
    np.testing.assert_array_equal(ahead(y, 20), ahead(y.astype(float), 20))
    assert error(y) < 1.5


@pytest.mark.parametrize("value", [0, 5, -1e-30])
def test_a_constant_stays(value):
    forecast = Forecaster().fit([value] * 50).forecast(4)
    assert (forecast.iloc[:, 2:] == value).all(axis=None)


def test_four_values():
    forecast = Forecaster().fit([10, 12, 11, 13]).forecast(3)
    assert forecast["forecast"].between(10, 16).all()
    assert (forecast["hi-80"] - forecast["lo-80"]).between(1, 20).all()


def test_a_season_that_grows_with_the_level():
    truth = np.exp(T[:60] / 16) * (1 + 0.3 * np.sin(T[:60] * np.pi / 6))
    y = truth * np.exp(0.03 * noise(0, 60))
    np.testing.assert_allclose(ahead(y[:48], 12), truth[48:], rtol=0.12)


def test_hours_have_a_day_and_a_week():
    hours = pd.date_range("2024-01-01", periods=24 * 7 * 6, freq="h")
    truth = (
        100
        + np.where(hours.day_of_week < 5, 30, 5) * np.sin(hours.hour.to_numpy() * np.pi / 24) ** 2
    )
    y = pd.Series(truth + noise(0, len(hours)), hours)
    assert np.abs(ahead(y[:-72], 72) - truth[-72:]).mean() < 1.5  # Friday to Sunday


def test_a_chaotic_map_needs_the_reservoirs():
    y = [0.3]
    for _ in range(1010):
        y.append(3.9 * y[-1] * (1 - y[-1]))
    forecasts = Forecaster().fit([y[:n] for n in range(1000, 1010)]).forecast(1)["forecast"]
    assert np.abs(forecasts - y[1000:1010]).mean() < 0.2 * np.std(y)


def test_gaps_are_forecast_through(caplog):
    truth = 20 + 0.05 * T + 5 * np.sin(T * np.pi / 6)
    y = truth + 0.3 * noise(1)
    y[[3, 50, 51, 290]] = y[200:230] = np.nan
    assert error(y, truth=truth) < 0.3
    assert "filled 34 missing values" in caplog.text


def test_a_typing_slip_does_no_harm():
    truth = 20 + 5 * np.sin(T[:72] * np.pi / 6)
    y = truth + 0.5 * noise(2, 72)
    y[[20, 57]] *= 100
    assert error(y, 12, truth) < 0.6


def test_a_peak_that_comes_every_year_is_kept():
    truth = 20 + 80 * (T[:72] % 12 == 11)
    assert error(truth + 0.5 * noise(3, 72), 12, truth) < 0.6


def test_a_yearly_peak_in_daily_data_is_kept():
    days = pd.date_range("2021-01-01", "2023-12-19")
    y = 50 + 5 * (days.day_of_week == 5) + 100 * (days.strftime("%m-%d") == "12-24")
    forecast = ahead(pd.Series(y + noise(0, len(days)), days), 10)
    assert forecast.argmax() == 4
    assert forecast[4] > 110


def test_a_new_level_is_followed():
    truth = 50.0 + 20 * (T[:160] >= 120)
    assert error(truth + noise(4, 160), 6, truth) < 1.5


def test_counts_stay_above_zero():
    sales = np.random.default_rng(0).poisson(0.4, 200)
    assert Forecaster().fit(sales).forecast(30)["lo-95"].min() == 0


@pytest.mark.parametrize("wanders", [False, True], ids=["noise", "random walk"])
def test_intervals_cover_their_share(wanders):
    y = noise(5, 108, 200).cumsum(0) if wanders else noise(5, 108, 200)
    scores = Forecaster(n_jobs=1).fit(y).backtest(8)
    # They are sized for real series, whose variance wanders, so on normal noise they run wide.
    assert 78 < scores["coverage-80"].mean() < 88
    assert 94 < scores["coverage-95"].mean() < 99.5


@pytest.mark.parametrize("period", [4, 5, 7, 12, 30])
def test_the_season_is_found_without_dates(period):
    y = 0.1 * T + 3 * noise(period, period)[T % period] + noise(6)
    assert Forecaster().fit(y).summary()["seasons"][0] == (period,)


def test_no_season_is_seen_in_random_walks():
    seasons = Forecaster().fit(noise(7, 120, 100).cumsum(0)).summary()["seasons"]
    assert seasons.map(len).sum() <= 3


def awkward(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.choice([1, 2, 3, 4, 5, 8, 12, 16, 17, 24, 25, 64, 65, 200]))
    shapes = [
        rng.normal(size=n),
        rng.standard_cauchy(n).cumsum(),
        rng.random(n) < 0.1,
        np.exp(rng.normal(0, 6, n)),
        np.arange(n) % 2,
        np.arange(n) > n // 2,
        np.arange(n) == n - 1,
        1e12 + rng.normal(size=n),
    ]
    y = shapes[seed % len(shapes)] * 10.0 ** rng.integers(-20, 20)
    y[:-1][rng.random(n - 1) < rng.choice([0, 0.2, 0.8])] = np.nan
    return y


@pytest.mark.parametrize("season", ["auto", 1, 2, 12, 100])
def test_any_series_gets_finite_and_nested_intervals(season):
    panel = [awkward(seed) for seed in range(160)]
    forecast = Forecaster(season, n_jobs=1).fit(panel).forecast(40)
    values = forecast[["lo-95", "lo-80", "forecast", "hi-80", "hi-95"]].to_numpy()
    assert np.isfinite(values).all()
    assert (np.diff(values) >= 0).all()
