import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ravine.forecast import Forecaster, example_series, to_csv

VISITORS = example_series()


@pytest.fixture
def fitted():
    return Forecaster().fit(VISITORS)


@pytest.fixture
def shop():
    """Sales that a promotion lifts by 30 and each unit of price lowers by 8."""
    rng = np.random.default_rng(0)
    promotion, price = rng.random(214) < 0.2, rng.uniform(4, 6, 214)
    days = pd.date_range("2024-01-01", periods=214)
    y = 100 + 30 * promotion - 8 * price + 5 * (days.day_of_week == 5) + rng.normal(size=214)
    return pd.DataFrame({"ds": days, "y": y, "promotion": promotion, "price": price})


def test_a_longer_forecast_begins_with_the_shorter_one(fitted):
    pd.testing.assert_frame_equal(fitted.forecast(5), fitted.forecast(5), check_exact=True)
    pd.testing.assert_frame_equal(fitted.forecast(500)[:5], fitted.forecast(5))


def test_levels(fitted):
    assert list(fitted.forecast(1, None)) == ["unique_id", "ds", "forecast"]
    assert list(fitted.forecast(1, 99.5))[3:] == ["lo-99.5", "hi-99.5"]


def test_a_given_season_comes_first_and_longer_ones_are_still_found():
    y = np.sin(np.arange(800) * np.pi / 12)
    assert Forecaster(24).fit(y).summary()["seasons"][0] == (24, 168)
    assert Forecaster(1).fit(y).summary()["seasons"][0] == ()


def test_known_regressors_are_used_and_matched_by_date(shop):
    forecaster = Forecaster().fit(shop[:200])
    future = shop.drop(columns="y").sample(frac=1, random_state=0)
    informed, blind = forecaster.forecast(14, future=future), forecaster.forecast(14)
    truth = shop["y"][200:].to_numpy()
    assert np.abs(informed["forecast"] - truth).mean() < 1.5
    assert np.abs(blind["forecast"] - truth).mean() > 5
    assert forecaster.backtest(14, regressors=["promotion", "price"])["mae"][0] < 1.5


def test_each_series_takes_its_own_regressors(shop):
    other = shop.assign(unique_id="b", promotion=~shop["promotion"])
    panel = pd.concat([shop.assign(unique_id="a"), other])
    past, future = panel[panel.index < 200], panel[panel.index >= 200].drop(columns="y")
    a, b = Forecaster().fit(past).forecast(14, future=future)["forecast"].to_numpy().reshape(2, 14)
    np.testing.assert_allclose(a, b, atol=0.5)


def test_a_future_that_falls_short_is_refused(shop):
    forecaster = Forecaster().fit(shop[:200])
    with pytest.raises(ValueError, match="no 'promotion' for 'y' at 2024-08-02"):
        forecaster.forecast(15, future=shop[200:])
    with pytest.raises(ValueError, match=r"none of the regressors \(promotion, price\)"):
        forecaster.forecast(1, future=pd.DataFrame({"rain": [1.0]}))


def test_a_backtest_is_a_forecast_from_the_past_alone(fitted):
    past, truth = VISITORS.to_numpy()[:-12], VISITORS.to_numpy()[-12:]
    forecast = Forecaster().fit(VISITORS[:-12]).forecast(12)
    scale = np.abs(past[12:] - past[:-12]).mean()
    scores = fitted.backtest(12).iloc[0]
    assert scores["mase"] == pytest.approx(np.abs(forecast["forecast"] - truth).mean() / scale)
    assert scores["naive_mase"] == pytest.approx(np.abs(past[-12:] - truth).mean() / scale)
    inside = (forecast["lo-80"] <= truth) & (truth <= forecast["hi-80"])
    assert scores["coverage-80"] == pytest.approx(100 * inside.mean())
    several = fitted.backtest(12, windows=4).iloc[0]
    assert several["mase"] < several["naive_mase"]


def test_a_backtest_names_the_series_that_are_too_short(caplog):
    forecaster = Forecaster().fit({"long": VISITORS.tolist(), "short": [1, 2, 3]})
    assert forecaster.backtest(12)["unique_id"].tolist() == ["long"]
    assert "too short for this backtest: 'short'" in caplog.text


def test_another_process_agrees_after_a_fit_or_a_load_and_imports_no_torch(fitted, tmp_path):
    fitted.save(path := tmp_path / "park.safetensors")
    script = (
        "import sys; from ravine.forecast import *\n"
        "for each in Forecaster().fit(example_series()), Forecaster.load(sys.argv[1]):\n"
        "    print(each.forecast(12).to_csv())\n"
        "assert not {'torch', 'sklearn', 'matplotlib'} & sys.modules.keys()"
    )
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert output.split() == 2 * fitted.forecast(12).to_csv().split()


def test_zones_closures_and_regressors_survive_saving(shop, tmp_path):
    shop = shop.assign(ds=pd.bdate_range("2024-01-01", periods=214, tz="America/New_York"))
    forecaster = Forecaster(units=20, random_state=3).fit(shop[:200].drop(index=50))
    forecaster.save(path := tmp_path / "shop.safetensors")
    expected = forecaster.forecast(14, future=shop[200:])
    for copy in (Forecaster.load(path), pickle.loads(pickle.dumps(forecaster))):
        pd.testing.assert_frame_equal(copy.forecast(14, future=shop[200:]), expected)


def test_format_1_still_opens():
    forecaster = Forecaster.load(Path(__file__).with_name("forecaster-v1.safetensors"))
    forecast = forecaster.forecast(2)
    assert forecast["unique_id"].tolist() == ["line", "line"]
    assert forecast["ds"].astype(str).tolist() == ["2022-01-31", "2022-02-28"]
    np.testing.assert_allclose(forecast["forecast"], [24, 25], atol=0.01)


def test_a_pickle_is_not_opened(fitted, tmp_path):
    (path := tmp_path / "model.pkl").write_bytes(pickle.dumps(fitted))
    with pytest.raises(ValueError, match="not a saved forecaster"):
        Forecaster.load(path)


def test_the_plot_shows_the_data_the_forecast_and_the_bands(tmp_path):
    forecaster = Forecaster().fit(VISITORS.rename("$ in $"))
    forecast = forecaster.forecast(12)
    (axes,) = forecaster.plot(forecast, path := tmp_path / "plot.svg").axes
    np.testing.assert_array_equal(axes.lines[0].get_ydata(), VISITORS)
    np.testing.assert_array_equal(axes.lines[1].get_ydata()[1:], forecast["forecast"])
    assert [band.get_label() for band in axes.collections] == ["80%", "95%"]
    assert "<svg" in path.read_text(encoding="utf-8")


def test_a_name_is_never_a_formula():
    text = to_csv(Forecaster().fit({"=1+1": [-3, -3]}).forecast(1, None))
    assert text == "unique_id,ds,forecast\n'=1+1,2,-3\n"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: Forecaster(season_lenght=12), "season_lenght"),
        (lambda f: Forecaster("monthly"), "season_length must be"),
        (lambda f: Forecaster(units=0), "units must be"),
        (lambda f: Forecaster(n_jobs=0), "n_jobs must be"),
        (lambda f: Forecaster().forecast(1), "call fit first"),
        (lambda f: f.forecast(0), "horizon must be"),
        (lambda f: f.forecast(10**9), "horizon must be an integer from 1 to 100,000"),
        (lambda f: f.forecast(1, 0.8), "a level is a percentage"),
        (lambda f: f.backtest(143), "needs at least 145 values"),
    ],
)
def test_a_wrong_argument_is_named(fitted, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(fitted)
