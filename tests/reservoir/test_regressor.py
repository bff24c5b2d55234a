import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks._series import mackey_glass, narma10
from ravine.reservoir import ESNRegressor

SINE = np.sin(np.arange(1001) / 7)[:, None]


def small(**settings):
    return ESNRegressor(**{"units": 60, "random_state": 0} | settings)


def delayed_product(steps, seed=0):
    x = np.random.default_rng(seed).uniform(-1, 1, (steps, 1))
    return x, np.append([0, 0], x[2:, 0] * x[:-2, 0])


def nmse(model, x, y, cut):
    return 1 - model.fit(x[:cut], y[:cut]).score(x[cut:], y[cut:])


@pytest.mark.parametrize("change", [lambda s: s, lambda s: s + 1000, lambda s: s * 1e-9])
def test_offset_and_scale_do_not_matter(change):
    assert nmse(small(), change(SINE[:-1]), change(SINE[1:, 0]), 800) < 1e-9


def test_an_even_function_of_a_sine():
    assert nmse(small(), SINE, SINE[:, 0] ** 2, 800) < 1e-8


def test_int8_gives_what_floats_give():
    x = (120 * SINE).astype(np.int8)
    found, plain = (small().fit(a[:-1], a[1:]).predict(a) for a in (x, x.astype(float)))
    np.testing.assert_array_equal(found, plain)


@pytest.mark.parametrize("values", [[5.0] * 300, [0] * 300, [10, 12, 11, 13], [7, 8]])
def test_flat_and_tiny_data(values):
    x = np.array(values)[:, None]
    predicted = small().fit(x[:-1], values[1:]).predict(x)
    assert np.abs(predicted - np.mean(values)).max() <= 2 * np.ptp(values) + 1e-12


def test_narma10_by_default():
    assert nmse(ESNRegressor(400, random_state=0), *narma10(4000, 7), 3000) < 0.005


def test_a_slow_signal_by_default():
    series = mackey_glass(2510, 7)
    assert nmse(small(units=200), series[:-10, None], series[10:], 2000) < 1e-5


def test_a_long_memory_by_default():
    x, _ = delayed_product(2500)
    assert nmse(small(units=200), x, np.roll(x, 18), 2000) < 0.02


def test_given_settings_are_kept():
    model = small(spectral_radius=0.7, input_scale=0.2, ridge=0.01).fit(*delayed_product(500))
    found = model.reservoir_.spectral_radius, model.reservoir_.input_scale, model.ridge_
    assert found == (0.7, 0.2, 0.01)


def test_predict_changes_nothing_and_knows_where_to_start():
    x, y = delayed_product(900)
    model = small().fit(x[:600], y[:600])
    whole = model.predict(x)
    np.testing.assert_array_equal(model.predict(x), whole)
    np.testing.assert_array_equal(model.predict(x, start="rest"), whole)
    np.testing.assert_allclose(model.predict(x[600:]), whole[600:], atol=1e-9)


def test_a_long_prediction_matches_a_short_one_where_they_overlap():
    x, y = delayed_product(40_000)
    model = small(feedback_scale=0, ridge=1e-4).fit(x[:900], y[:900])
    whole, part = model.predict(x), model.predict(x[19_000:21_000])
    np.testing.assert_allclose(whole[19_500:21_000], part[500:], atol=1e-3)


def test_a_continuation_that_opens_as_the_training_data_did():
    x, y = delayed_product(900)
    x[:50] = x[600:650] = 0
    model = small().fit(x[:600], y[:600])
    np.testing.assert_array_equal(model.predict(x[600:]), model.predict(x[600:], start="end"))


def test_an_unrelated_start_is_not_wild():
    series = mackey_glass(3000, 0)
    model = small(units=200).fit(series[:2000, None], series[10:2010])
    errors = model.predict(series[2500:2900, None]) - series[2510:2910]
    assert np.abs(errors).max() < 2 * np.ptp(series)
    assert np.abs(errors[200:]).max() < 0.01


def test_several_sequences_with_several_outputs():
    xs, ys = zip(*(delayed_product(n, n) for n in range(60, 160, 5)), strict=True)
    ys = [np.column_stack([y, 1000 * x]) for x, y in zip(xs, ys, strict=True)]
    model = small(units=100).fit(xs[1:], ys[1:])
    assert [each.shape for each in model.predict(xs[:2])] == [(60, 2), (65, 2)]
    assert model.score(xs[:1], ys[:1]) > 0.98


def test_feedback_holds_a_state_that_the_reservoir_would_forget():
    rng = np.random.default_rng(0)
    pulses = (rng.random(5000) < 0.03) * rng.choice([-1.0, 1.0], 5000)
    held = pd.Series(pulses).replace(0, np.nan).ffill().fillna(1).to_numpy()
    settings = {"input_scale": 1.0, "leak_rate": 1.0, "spectral_radius": 0.4, "noise": 1e-3}
    assert nmse(small(feedback_scale=1.0, **settings), pulses[:, None], held, 4000) < 0.01
    assert nmse(small(), pulses[:, None], held, 4000) < 0.01
    assert nmse(small(feedback_scale=0.0, **settings), pulses[:, None], held, 4000) > 0.3


@pytest.mark.parametrize("steps", [400, 6000])
@pytest.mark.parametrize(
    "settings",
    [{}, {"solver": "qr"}, {"solver": "rls"}, {"feedback_scale": 0.1, "noise": 0.01}],
    ids=str,
)
def test_ten_chunks_equal_one_fit_with_the_same_scaling(steps, settings):
    x, y = (np.split(each, 10) for each in delayed_product(steps))
    x, y = ([(each - each.mean()) / each.std() for each in chunks] for chunks in (x, y))
    chunked = small(**settings)
    for chunk in zip(x, y, strict=True):
        chunked.partial_fit(*chunk)
    whole, new = small(**settings).fit(np.vstack(x), np.hstack(y)), delayed_product(50, 1)[0]
    rounding = 1e-8 if "solver" in settings else 2e-4  # a Gram matrix squares the conditioning
    np.testing.assert_allclose(chunked.predict(new), whole.predict(new), atol=rounding)


def test_online_learning_follows_a_change():
    x, _ = delayed_product(500)
    y = np.roll(x[:, 0], 1) * np.where(np.arange(500) < 250, 1, -1)
    model = small(units=20, solver="rls", forgetting=0.95).partial_fit(x[:1], y[:1])
    errors = []
    for t in range(1, 500):
        errors.append(model.predict(x[t : t + 1])[0] - y[t])
        model.partial_fit(x[t : t + 1], y[t : t + 1])
    assert np.std(errors[200:245]) < 0.1
    assert np.std(errors[450:]) < 0.1


def test_memory_does_not_grow_with_the_series():
    (x, y), peaks = delayed_product(1_500_000), []
    for steps in 3000, 500_000, 1_500_000:
        tracemalloc.start()
        small(units=8).fit(x[:steps], y[:steps])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.02 * peaks[1]


def test_in_a_pipeline_and_a_grid_search():
    x, y = delayed_product(900)
    pipeline, grid = make_pipeline(StandardScaler(), small()), {"esnregressor__units": [3, 60]}
    search = GridSearchCV(pipeline, grid, cv=TimeSeriesSplit(2)).fit(x, y)
    assert search.best_params_ == {"esnregressor__units": 60}
    assert search.best_score_ > 0.9


def test_a_failed_fit_leaves_the_model_as_it_was():
    x, y = delayed_product(300)
    model = small().fit(x, y)
    before = model.predict(x)
    with pytest.raises(ValueError, match="washout=500 leaves no steps"):
        model.set_params(washout=500).fit(np.hstack([x, x]), y)
    np.testing.assert_array_equal(model.predict(x), before)


def test_mistakes_in_the_data_are_named():
    x, y = delayed_product(50)
    with pytest.raises(ValueError, match="x has 50 steps and y has 49 in sequence 1"):
        small().fit([x, x], [y, y[1:]])
    with pytest.raises(ValueError, match="y has 2 columns, and had 1"):
        small().fit(x, y).partial_fit(x, np.hstack([x, x]))
    with pytest.raises(ValueError, match="feature names"):
        small().fit(pd.DataFrame({"a": y}), y).predict([pd.DataFrame({"b": y})])
