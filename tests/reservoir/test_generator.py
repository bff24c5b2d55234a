import numpy as np
import pandas as pd
import pytest

from benchmarks._series import LORENZ_EXPONENT, lorenz, mackey_glass
from ravine.reservoir import ESNGenerator

T = np.arange(500)
SINE = np.sin(T / 5)


def small(**settings):
    return ESNGenerator(**{"units": 40, "random_state": 0} | settings)


def miss(series, steps=100):
    """The largest error over the last steps, in standard deviations."""
    generated = small().fit(series[:-steps]).generate(steps)
    return np.abs(generated - series[-steps:]).max() / np.std(series)


@pytest.fixture(scope="module")
def delay_model():
    series = mackey_glass(6000, 7)
    return ESNGenerator(1000, random_state=0).fit(series[:3000]), series


def test_a_straight_line_goes_on():
    np.testing.assert_allclose(small().fit(np.arange(100)).generate(900), np.arange(100, 1000))


@pytest.mark.parametrize(
    "series",
    [SINE, SINE + 1000, SINE * 1e-9, SINE**2, SINE + T / 50, T // 5 % 2],
    ids=["plain", "offset", "tiny", "squared", "trend", "square wave"],
)
def test_clean_series_are_continued_exactly(series):
    assert miss(series) < 1e-6


def test_int8_steps_do_not_overflow():
    series = np.tile(np.array([-120, 120, 0], np.int8), 30)
    np.testing.assert_allclose(
        small(difference=True).fit(series).generate(3), series[:3], atol=1e-6
    )


def test_noise_is_not_continued():
    noisy = SINE + 0.1 * np.random.default_rng(0).standard_normal(len(T))
    assert np.abs(small().fit(noisy[:450]).generate(50) - SINE[450:]).max() < 0.2


@pytest.mark.parametrize("values", [[5.0] * 50, [0] * 50, [10, 12, 11, 13], [1, 3, 2]])
def test_flat_and_tiny_series(values):
    generated = small().fit(values).generate(20)
    assert np.abs(generated - np.mean(values)).max() <= 2 * np.ptp(values) + 1e-12


def test_mackey_glass_84_steps_ahead(delay_model):
    model, series = delay_model
    ends = np.arange(3000, 5900, 100)
    errors = [model.generate(84, history=series[:end])[-1] - series[end + 83] for end in ends]
    assert np.sqrt(np.mean(np.square(errors))) / series.std() < 10**-4.5


def test_a_long_run_stays_on_the_attractor(delay_model):
    model, series = delay_model
    late = model.generate(10_000)[5000:]
    np.testing.assert_allclose(
        *np.quantile([late, series[:5000]], [0, 0.5, 1], axis=1).T, atol=0.03
    )


@pytest.mark.parametrize(("length", "tolerance"), [(1, 1.0), (30, 0.05), (100, 1e-3)])
def test_a_short_history_is_not_wild(delay_model, length, tolerance):
    model, series = delay_model
    generated = model.generate(10, history=series[4000 - length : 4000])
    assert np.abs(generated - series[4000:4010]).max() < tolerance


def test_lorenz_for_twenty_lyapunov_times():
    series, steps = lorenz(6200, 7), round(20 / LORENZ_EXPONENT / 0.02)
    generated = ESNGenerator(random_state=0).fit(series[:5000]).generate(steps)
    assert np.abs((generated - series[5000 : 5000 + steps]) / series.std(axis=0)).max() < 0.4


@pytest.mark.parametrize("difference", [False, True])
def test_generate_changes_nothing_and_the_training_series_is_the_default_history(difference):
    model = small(difference=difference).fit(SINE)
    first = model.generate(30)
    np.testing.assert_allclose(model.generate(30, history=SINE), first, atol=1e-12)
    np.testing.assert_array_equal(model.generate(30), first)
    assert model.generate(0).shape == (0,)


def test_several_series_of_equal_length():
    waves = [size * np.sin(T[:160] / 5 + size) for size in (1, 2, 3, 4)]
    model = small().fit([wave[:150] for wave in waves])
    np.testing.assert_allclose(model.generate(10), waves[-1][150:], atol=1e-4)
    np.testing.assert_allclose(
        model.generate(10, history=waves[0][:150]), waves[0][150:], atol=1e-4
    )


def test_a_short_last_series_is_treated_as_a_short_history():
    model = small().fit([SINE, SINE[:4]])
    np.testing.assert_allclose(model.generate(5), model.generate(5, history=SINE[:4]), atol=1e-9)


def test_given_settings_are_kept():
    settings = {"leak_rate": 0.5, "input_scale": 0.2, "dtype": "float32", "noise": 1e-4}
    model = small(ridge=1e-6, washout=50, **settings).fit(SINE[:450])
    assert {name: getattr(model.reservoir_, name) for name in settings} == settings
    assert model.ridge_ == 1e-6
    np.testing.assert_allclose(model.generate(50), SINE[450:], atol=0.01)


def test_mistakes_are_named():
    frame = pd.DataFrame({"a": SINE[:50], "b": SINE[5:55]})
    model = small().fit(frame)
    for call, message in [
        (lambda: model.generate(-1), "steps must be"),
        (lambda: model.generate(5, history=SINE), "history has 1 channels, and the model has 2"),
        (lambda: model.generate(5, history=frame[["b", "a"]]), "feature names"),
        (lambda: model.fit([1, 2]), "at least 3 steps"),
        (lambda: model.fit([1, 2, np.nan, 4]), "NaN or infinity, first at step 2"),
        (lambda: model.fit(SINE, SINE), "ESNRegressor takes targets"),
        (lambda: small(washout=99).fit(frame), "washout=99 leaves no steps"),
        (lambda: small(difference=2).fit(frame), "difference must be"),
        (lambda: small().generate(5), "not fitted"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert model.generate(5).shape == (5, 2)


def test_a_readout_that_runs_away_hands_over_to_a_stiffer_one():
    series = np.sin(np.arange(600) / 5)
    model = ESNGenerator(50, difference=False, random_state=0).fit(series)
    model._readouts[0, -2] += 0.5  # more of the last value: the loop now grows
    path = model.generate(500)
    assert np.abs(path).max() < 1.2 and path[-200:].std() == pytest.approx(0.7, abs=0.1)
