"""Problems of Moré, Garbow and Hillstrom (1981), each as residuals, a start and the least Σr²."""

import math

import pytest
import scipy.optimize
import torch

import ravine
from ravine import optim


def vector(*parts):
    return torch.stack(parts)


def series(count):
    return torch.arange(1, count + 1, dtype=torch.float64)


def helical_valley(x):
    turn = torch.atan(x[1] / x[0]) / (2 * math.pi) + 0.5 * (x[0] < 0)
    return vector(10 * (x[2] - 10 * turn), 10 * (x[:2].norm() - 1), x[2])


def box(x):
    t = series(10) / 10
    return (-t * x[0]).exp() - (-t * x[1]).exp() - x[2] * ((-t).exp() - (-10 * t).exp())


def powell_singular(x):
    a, b, c, d = x
    return vector(a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2)


def wood(x):
    a, b, c, d = x
    valleys = 10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c
    return vector(*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5)


def brown_dennis(x):
    t = series(20) / 5
    return (x[0] + t * x[1] - t.exp()) ** 2 + (x[2] + x[3] * t.sin() - t.cos()) ** 2


def jennrich_sampson(x):
    return 2 + 2 * series(10) - (series(10)[:, None] * x).exp().sum(1)


def meyer(x):
    y = [34780, 28610, 23650, 19630, 16370, 13720, 11540, 9744]
    y += [8261, 7030, 6005, 5147, 4427, 3820, 3307, 2872]
    return x[0] * (x[1] / (45 + 5 * series(16) + x[2])).exp() - torch.tensor(y)


def powell_badly_scaled(x):
    return vector(1e4 * x[0] * x[1] - 1, (-x).exp().sum() - 1.0001)


PROBLEMS = {
    "rosenbrock": (lambda x: vector(10 * (x[1] - x[0] ** 2), 1 - x[0]), [-1.2, 1], 0),
    "beale": (
        lambda x: x.new_tensor([1.5, 2.25, 2.625]) - x[0] * (1 - x[1] ** series(3)),
        [1, 1],
        0,
    ),
    "helical valley": (helical_valley, [-1, 0, 0], 0),
    "box": (box, [0, 10, 20], 0),
    "powell singular": (powell_singular, [3, -1, 0, 1], 0),
    "wood": (wood, [-3, -1, -3, -1], 0),
    "brown and dennis": (brown_dennis, [25, 5, -5, -1], 85822.2),
    "jennrich and sampson": (jennrich_sampson, [0.3, 0.4], 124.362),
    "brown badly scaled": (lambda x: vector(x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2), [1, 1], 0),
    "powell badly scaled": (powell_badly_scaled, [0, 1], 0),
    "meyer": (meyer, [0.02, 4000, 250], 87.9458),
}
BEYOND_CG = {"powell badly scaled", "meyer"}


def minimise(name, problem):
    residuals, start, least = PROBLEMS[problem]
    x = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    optimizer = optim.create(name, [x])
    for _ in range(400):
        loss = optimizer.step(lambda: ravine.least_squares(r := residuals(x), weights=[len(r)]))
        if loss <= least * (1 + 1e-5) + 1e-12:
            return x, optimizer
    pytest.fail(f"stopped at {loss}, above {least}")


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        (name, problem)
        for name in ("lm", "lbfgs", "newton", "cg")
        for problem in PROBLEMS
        if name != "cg" or problem not in BEYOND_CG
    ],
)
def test_the_known_minimum_is_reached(name, problem):
    x, _ = minimise(name, problem)
    residuals, _, least = PROBLEMS[problem]
    assert residuals(x).square().sum().item() == pytest.approx(least, rel=2e-5, abs=1e-12)


@pytest.mark.parametrize("name", ["lm", "lbfgs", "newton", "cg"])
@pytest.mark.parametrize("problem", ["brown and dennis", "jennrich and sampson"])
def test_the_point_is_the_one_that_scipy_finds(name, problem):
    residuals, start, _ = PROBLEMS[problem]
    expected = scipy.optimize.least_squares(
        lambda x: residuals(torch.tensor(x)).numpy(), start, ftol=1e-15, xtol=1e-15, max_nfev=5000
    )
    x, optimizer = minimise(name, problem)
    for _ in range(30):
        optimizer.step(lambda: ravine.least_squares(r := residuals(x), weights=[len(r)]))
    assert x.tolist() == pytest.approx(expected.x, rel=1e-4)
