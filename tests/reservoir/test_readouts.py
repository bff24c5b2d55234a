import numpy as np
import pytest

from ravine.reservoir import RLS, Ridge
from ravine.reservoir.leave_one_out import best_ridge, inner_products


def problem(rows=300, features=12, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, features))
    y = x @ rng.standard_normal((features, 2)) + [3, -1]
    return x, y + noise * rng.standard_normal(y.shape)


def exact(x, y, ridge, weights=1.0):
    """Least squares by SVD on the rows stacked over the penalty."""
    root = np.sqrt(weights * np.ones(len(x)))[:, None]
    penalty = np.sqrt(ridge) * np.eye(x.shape[1], x.shape[1] + 1)
    design = np.vstack([root * np.column_stack([x, np.ones(len(x))]), penalty])
    return np.linalg.lstsq(design, np.vstack([root * y, np.zeros((len(penalty), y.shape[1]))]))[0]


@pytest.mark.parametrize("make", [Ridge, lambda ridge: Ridge(ridge, "qr"), RLS])
@pytest.mark.parametrize("rows", [5, 300, 9000])
def test_the_weights_are_the_ridge_solution(make, rows):
    x, y = problem(rows)
    np.testing.assert_allclose(make(2.0).fit(x, y).weights, exact(x, y, 2.0), atol=1e-10)


@pytest.mark.parametrize("make", [Ridge, lambda: Ridge(solver="qr"), lambda: RLS(0.1, 0.98)])
def test_chunks_give_the_same_weights(make):
    (x, y), chunked = problem(noise=3), make()
    for rows in np.split(np.arange(300), [1, 2, 50, 51, 170]):
        chunked.partial_fit(x[rows], y[rows])
    np.testing.assert_allclose(chunked.weights, make().fit(x, y).weights, atol=1e-10)


@pytest.mark.parametrize("solver", ["gram", "qr"])
@pytest.mark.parametrize(("rows", "noise"), [(80, 0.01), (80, 3), (80, 20), (2000, 20)])
def test_the_automatic_ridge_is_nearly_the_best_in_hindsight(solver, rows, noise):
    x, y = problem(rows + 3000, 40, noise)

    def error(ridge):
        model = Ridge(ridge, solver).fit(x[:rows], y[:rows])
        return np.square(model.predict(x[rows:]) - y[rows:]).mean()

    assert error("auto") < 1.15 * min(error(ridge) for ridge in np.logspace(-6, 5, 12))


def test_qr_resolves_what_the_gram_matrix_cannot():
    t = np.linspace(-1, 1, 500)
    x, y = t[:, None] ** np.arange(1, 40), np.sin(9 * t)
    gram, qr = (np.abs(Ridge(solver=s).fit(x, y).predict(x) - y).max() for s in ("gram", "qr"))
    assert qr < 1e-10 < 1e-8 < gram


def test_a_small_signal_on_a_large_offset():
    x, y = problem(noise=0)
    np.testing.assert_allclose(Ridge().fit(x + 1e8, y).predict(x + 1e8), y, atol=1e-5)


def test_forgetting_weights_rows_by_their_age():
    x, y = problem(noise=1)
    expected = exact(x, y, 0, 0.95 ** np.arange(300)[::-1])
    np.testing.assert_allclose(RLS(1e-10, 0.95).fit(x, y).weights, expected, atol=1e-8)


def test_forgetting_does_not_wind_up_while_the_input_is_still():
    model = RLS(1e-2, 0.9).fit(*problem())
    model.partial_fit(np.ones((20_000, 12)), np.ones((20_000, 2)))
    model.partial_fit(np.ones((1, 12)) + 1e-6, [[2, 2]])
    assert np.abs(model.weights).max() < 2


def test_leave_one_out_matches_refitting():
    x, y = problem(20, 30)
    found = best_ridge(inner_products(x), y, 0.5)
    refits = [exact(np.delete(x, i, 0), np.delete(y, i, 0), 0.5) for i in range(20)]
    expected = [row @ w[:-1] + w[-1] for row, w in zip(x, refits, strict=True)]
    np.testing.assert_allclose(found.predictions, expected, atol=1e-10)
    np.testing.assert_allclose(found.weights(x, y), exact(x, y, 0.5), atol=1e-10)


def test_mistakes_are_named():
    x, y = problem()
    with pytest.raises(ValueError, match="ridge must be"):
        Ridge(-1)
    with pytest.raises(ValueError, match="call fit first"):
        Ridge().predict(x)
    with pytest.raises(ValueError, match="12 features and 2 outputs, not 3 and 2"):
        Ridge().fit(x, y).partial_fit(x[:, :3], y)
