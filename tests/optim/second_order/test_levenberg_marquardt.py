"""Levenberg-Marquardt on the fits that it is for."""

import copy
import math

import pytest
import scipy.optimize
import torch
from torch import nn
from torch.nn import functional as F

import ravine
from ravine.optim import LevenbergMarquardt
from tests.curvature.zoo import perceptron, supervised

X = torch.linspace(-1, 1, 60, dtype=torch.float64)[:, None]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def train(params, closure, steps, **options):
    optimizer = LevenbergMarquardt(params, **options)
    return [float(optimizer.step(closure)) for _ in range(steps)]


def slope(values, points):
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def test_an_inverse_problem_finds_its_constant_to_many_digits():
    net, x = perceptron(1, 12, 12, 1).double(), X.clone().requires_grad_()
    stiffness = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)

    def closure():
        u = net(x)
        equation = slope(slope(u, x), x) + stiffness * u
        return ravine.least_squares(equation, net(X[::10]) - (2 * X[::10]).sin())

    train([*net.parameters(), stiffness], closure, 50)
    assert stiffness.item() == pytest.approx(4, abs=1e-6)


def test_each_kind_of_correction_beats_the_one_before():
    start, ends = perceptron(1, 10, 10, 1).double(), []
    for corrections in 0, 1, 12:
        net = copy.deepcopy(start)
        closure = supervised(lambda net=net: net(X), F.mse_loss, (3 * X).sin())
        losses = train(net.parameters(), closure, 40, corrections=corrections)
        assert losses == sorted(losses, reverse=True)
        ends.append(losses[-1])
    assert ends[0] > 3 * ends[1] > 9 * ends[2]


def test_a_curve_fit_with_no_layers_matches_scipy():
    t = 500 * (X[:, 0] + 1)
    y = 2e4 * (-3e-3 * t).exp() + 50 + 10 * torch.randn_like(t)
    p = torch.tensor([1e3, 1e-2, 0], dtype=torch.float64, requires_grad=True)

    def residual(p):
        return p[0] * (-p[1] * t).exp() + p[2] - y

    expected = scipy.optimize.least_squares(
        lambda p: residual(p).numpy(), p.tolist(), method="lm", ftol=1e-14, xtol=1e-14
    )
    train([p], lambda: ravine.least_squares(residual(p)), 40)
    assert p.tolist() == pytest.approx(expected.x, rel=1e-6)


def test_a_fit_goes_past_the_precision_of_a_gram_matrix():
    powers = ((X + 1) / 2) ** torch.arange(15)  # its condition number is 2e10
    y, p = (6 * X[:, 0]).sin(), torch.zeros(15, dtype=torch.float64, requires_grad=True)
    best = (powers @ torch.linalg.lstsq(powers, y, driver="gels").solution - y).square().mean()
    assert train([p], lambda: ravine.least_squares(powers @ p - y), 40)[-1] < 1.01 * best


def test_cross_entropy_separates_a_spiral():
    labels, turn = torch.arange(90) % 3, torch.linspace(1, 6, 90)
    x = torch.view_as_real(torch.polar(turn / 6, turn + 2 * math.pi / 3 * labels))
    net = perceptron(2, 12, 12, 3)
    assert (
        train(net.parameters(), supervised(lambda: net(x), F.cross_entropy, labels), 30)[-1] < 1e-3
    )


def test_batches_take_the_same_path_as_their_join():
    net, y = perceptron(1, 6, 1).double(), (3 * X).sin()
    twin, batches = copy.deepcopy(net), [*zip(X.split([7, 53]), y.split([7, 53]), strict=True)]
    joined = train(net.parameters(), supervised(lambda: net(X), F.mse_loss, y), 12)
    apart = train(twin.parameters(), ravine.Objective(twin, F.mse_loss, batches), 12)
    assert apart == pytest.approx(joined, rel=1e-5)


def test_fresh_noisy_batches_are_not_memorised():
    net = perceptron(1, 16, 16, 1)

    def closure():
        x = 2 * torch.rand(64, 1) - 1
        return ravine.least_squares(net(x) - (3 * x).sin() - 0.3 * torch.randn_like(x))

    train(net.parameters(), closure, 80)
    assert F.mse_loss(net(X.float()), (3 * X.float()).sin()) < 0.03


def test_float32_is_named_once_when_it_is_the_limit():
    net, x = perceptron(1, 10, 1), X.float()
    with pytest.warns(RuntimeWarning, match=r"float32.*double\(\)") as caught:
        losses = train(net.parameters(), lambda: ravine.least_squares(net(x) - (3 * x).sin()), 120)
    assert len(caught) == 1 and losses[-1] < 1e-9


def test_a_plain_float32_fit_ends_in_silence():
    net, x = nn.Linear(4, 1), torch.randn(50, 4)
    y = x @ torch.randn(4, 1) + 0.3
    assert train(net.parameters(), supervised(lambda: net(x), F.mse_loss, y), 30)[-1] < 1e-11


def test_each_group_takes_its_share_of_the_step():
    p, q, r = (torch.zeros(1, dtype=torch.float64, requires_grad=True) for _ in range(3))
    groups = [{"params": p}, {"params": q, "lr": 0.5}, {"params": r, "lr": 0}]
    train(groups, lambda: ravine.least_squares(p - 1, q - 1, r - 1), 1, damping=1e-12)
    assert [p.item(), q.item(), r.item()] == pytest.approx([1, 0.5, 0])


@pytest.mark.parametrize("batches", [1, 2])
def test_a_problem_too_large_for_memory_is_refused(batches):
    net, x = nn.Linear(1, 500_000), torch.ones(2, 1)
    objective = ravine.Objective(
        net, lambda outputs, _: outputs.square().mean(), [(x, x)] * batches
    )
    with pytest.raises(ValueError, match=r"GB.*HessianFree"):
        LevenbergMarquardt(net.parameters()).step(objective)


@pytest.mark.parametrize("option", [{"damping": 0}, {"corrections": -1}, {"lr": -1}])
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        LevenbergMarquardt(nn.Linear(1, 1).parameters(), **option)


@pytest.mark.parametrize("unit", [1.0, 1e-7, 1e5])
def test_a_curve_fit_takes_any_units(unit):
    t = torch.linspace(0, 10 * unit, 100, dtype=torch.float64)

    def peak(p):
        return p[0] * (-(((t - p[1]) / p[2]) ** 2)).exp() + p[3]

    true = [5e3, 4 * unit, unit, 10]
    y, p = peak(true), t.new_tensor([1e3, 5 * unit, 2 * unit, 0]).requires_grad_()
    train([p], lambda: ravine.least_squares(peak(p) - y), 20)
    assert p.abs().tolist() == pytest.approx(true, rel=1e-8)
