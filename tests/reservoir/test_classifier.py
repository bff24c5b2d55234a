import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from ravine.reservoir import ESNClassifier, Reservoir, classifier, pooling
from ravine.reservoir.driven import Driven
from ravine.reservoir.streaming import Scaling


def small(**settings):
    return ESNClassifier(**{"units": 50, "random_state": 0} | settings)


def tones(count, seed=0, noise=0.3):
    """Three pitches, at any phase and length, sorted by class."""
    rng, labels = np.random.default_rng(seed), np.arange(count) * 3 // count
    phases = [np.arange(rng.integers(20, 60)) * (0.4 + 0.3 * k) + rng.uniform(0, 7) for k in labels]
    return [np.sin(each) + noise * rng.standard_normal(len(each)) for each in phases], labels


@pytest.mark.parametrize("change", [lambda s: s, lambda s: s + 1000, lambda s: s * 1e-9])
def test_sequences_of_unequal_length_at_any_scale(change):
    (train, labels), (test, truth) = tones(90), tones(90, 1)
    assert (
        small().fit(list(map(change, train)), labels).score(list(map(change, test)), truth) > 0.96
    )


def test_the_order_of_two_events():
    rng, labels = np.random.default_rng(0), np.arange(160) % 2
    xs = [0.1 * rng.standard_normal((rng.integers(30, 80), 2)) for _ in labels]
    for x, first in zip(xs, labels, strict=True):
        x[rng.integers(len(x) - 8) + np.array([0, 7]), [first, 1 - first]] = 3
    assert small().fit(xs[:100], labels[:100]).score(xs[100:], labels[100:]) > 0.96


def test_every_container_gives_the_same_model():
    xs, labels = tones(30)
    table = np.array([x[:20] for x in xs])
    forms = [table, table.tolist(), list(table), table[:, :, None], pd.Series(list(table))]
    expected = small().fit(table, labels).predict_proba(table)
    for form in forms:
        model = small().fit(form, labels)
        for other in forms:
            np.testing.assert_allclose(model.predict_proba(other), expected, atol=1e-9)


def test_a_model_fitted_to_a_table_takes_other_lengths_as_a_list():
    xs, labels = tones(90)
    model, (test, truth) = small().fit(np.array([x[:20] for x in xs]), labels), tones(60, 1)
    assert model.score([x[:22] for x in test], truth) > 0.9


@pytest.mark.parametrize("batch", [1500, 100])
def test_probabilities_are_calibrated_whether_or_not_the_fit_streams(batch, monkeypatch):
    monkeypatch.setattr(classifier, "BATCH", batch)
    monkeypatch.setattr(classifier, "TRIAL_SEQUENCES", 100)
    model, (test, truth) = small(units=30).fit(*tones(450, noise=1.2)), tones(900, 1, noise=1.2)
    assert 0.7 < (right := model.score(test, truth)) < 0.95
    assert model.predict_proba(test).max(axis=1).mean() == pytest.approx(right, abs=0.07)


def test_summaries_match_the_states_across_chunks():
    xs = [np.random.default_rng(n).standard_normal((n, 1)) for n in (1, 2, 7, 30_000, 9)]
    model = Driven(Reservoir(20, feedback_scale=0), *[Scaling(np.zeros(1), np.ones(1))] * 2)
    found = pooling.summaries(model, xs)
    for row, states in enumerate(model.reservoir.run(xs, state=model.rest.state)):
        h = states.astype(float)
        thirds = np.repeat(h, 3, axis=0).reshape(3, len(h), -1).mean(axis=1).ravel() / np.sqrt(3)
        expected = [h.mean(axis=0), thirds, h.std(axis=0), h.max(axis=0) / 2, h[-1] / 2]
        for name, values in zip(pooling.POOLINGS, expected, strict=True):
            np.testing.assert_allclose(found[name][row], values, atol=1e-7)


def test_state_noise_reaches_training_alone():
    xs, labels = tones(30)
    noisy = small(noise=0.1).fit(xs, labels)
    np.testing.assert_array_equal(noisy.predict_proba(xs), noisy.predict_proba(xs))
    assert not np.allclose(noisy.predict_proba(xs), small().fit(xs, labels).predict_proba(xs))


def test_in_a_pipeline_and_a_grid_search_with_text_labels():
    xs, labels = tones(60)
    names, grid = (
        np.array(["low", "mid", "high"])[labels],
        {"esnclassifier__pooling": ["last", "auto"]},
    )
    search = GridSearchCV(make_pipeline(small()), grid, cv=2).fit(xs, names)
    assert search.best_params_ == {"esnclassifier__pooling": "auto"}
    assert list(search.predict(xs[::20])) == ["low", "mid", "high"]


def test_mistakes_are_named():
    xs = [np.ones((5, 2)), np.zeros((7, 2))]
    model = small().fit(xs, [0, 1])
    for call, message in [
        (lambda: model.predict(xs[0]), r"pass a single one as \[x\]"),
        (lambda: model.predict([np.ones((5, 3))]), "3 channels, and the model has 2"),
        (lambda: model.fit(xs, [0, 1, 1]), "2 sequences and y holds 3 labels"),
        (lambda: model.fit(xs, ["a", "a"]), "only one class, 'a'"),
        (lambda: model.fit([xs[0], xs[1][:0]], [0, 1]), r"X\[1\] is empty"),
        (lambda: model.fit([xs[0], xs[1] * np.nan], [0, 1]), r"X\[1\] holds NaN"),
        (lambda: small(pooling="median").fit(xs, [0, 1]), "pooling must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert list(model.predict(xs)) == [0, 1]
