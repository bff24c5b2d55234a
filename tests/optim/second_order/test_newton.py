"""Newton's method and its diagonal form, and all the direct methods through `fit`."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ravine
from ravine import optim
from tests.curvature.zoo import perceptron, supervised


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("rank", [3, 6])
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_one_step_solves_a_quadratic_even_a_singular_one(rank, scale):
    A, b = torch.randn(rank, 6).double(), torch.randn(rank).double()
    p = torch.zeros(6, dtype=torch.float64, requires_grad=True)
    optim.Newton([p]).step(lambda: scale * (A @ p - b).square().sum())
    torch.testing.assert_close(p.detach(), A.pinverse() @ b)


@pytest.mark.parametrize("start", [(0, 0), (1, 0)])
def test_a_saddle_is_left_where_the_gradient_does_not_point_away(start):
    p = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    optimizer = optim.Newton([p])
    losses = [optimizer.step(lambda: p[0] ** 2 - p[1] ** 2 + p[1] ** 4) for _ in range(20)]
    assert losses == sorted(losses, reverse=True)
    assert p.abs().tolist() == pytest.approx([0, 0.5**0.5], abs=1e-9)


def test_too_many_parameters_are_refused():
    p = torch.ones(50_000, requires_grad=True)
    with pytest.raises(ValueError, match="HessianFree"):
        optim.Newton([p]).step(lambda: p.square().sum())


def test_diagonal_rates_are_lr_over_curvature_plus_damping():
    net, x = nn.Linear(3, 1, bias=False), torch.randn(40, 3) * torch.tensor([0.1, 1, 10])
    closure, before = supervised(lambda: net(x), F.mse_loss, x[:, :1]), net.weight.detach().clone()
    (gradient,), h = torch.autograd.grad(closure()[0], net.weight), 2 * x.square().mean(0)
    optim.DiagonalNewton(net.parameters(), lr=0.1, damping=0.5).step(closure)
    torch.testing.assert_close(net.weight, before - 0.1 * gradient / (h + 0.5 * h.mean()))


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_diagonal_newton_has_no_absolute_scale(scale):
    x = torch.tensor([-2.0, 0, 5], requires_grad=True)
    optimizer = optim.DiagonalNewton([x])
    for _ in range(10):
        optimizer.step(lambda: (scale * (r := x - 1).square().sum(), r))
    assert x.tolist() == pytest.approx([1, 1, 1], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "steps"),
    [("lm", 15), ("lbfgs", 5), ("cg", 60), ("newton", 25), ("diagonal-newton", 300)],
)
@pytest.mark.parametrize("batched", [False, True])
def test_fit_takes_each_by_name(name, steps, batched):
    net, x = perceptron(2, 6, 1), torch.randn(200, 2) * torch.tensor([1, 0.3])
    y = x[:, :1].sin() + 3 * x[:, 1:]
    data = [*zip(x.split(100), y.split(100), strict=True)] if batched else (x, y)
    ravine.fit(net, F.mse_loss, data, optimizer=name, steps=steps)
    assert F.mse_loss(net(x), y) < 0.01
