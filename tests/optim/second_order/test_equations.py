"""The Jacobian and the damped equations of Levenberg-Marquardt, against dense algebra."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ravine
from ravine.curvature import GGN, matrix, rows
from ravine.curvature.normal_equations import ParameterSpace, ResidualSpace, normal_equations
from ravine.curvature.problem import Problem
from ravine.curvature.whitening import Squares
from tests.curvature.zoo import MODELS, Cube, perceptron, supervised


@pytest.fixture(autouse=True)
def float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def slope(values, points):
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def applied(net, residual, shape=(20, 2)):
    x = torch.randn(shape, requires_grad=True)
    return list(net.parameters()), lambda: residual(net, x)


def plain(residual, shape=(20, 2), outputs=1):
    return lambda: applied(perceptron(2, 7, 6, outputs), residual, shape)


def by_hand():
    weight, bias, gain, last = (
        torch.randn(s, requires_grad=True) for s in [(2, 15), 15, (1, 15), 15]
    )
    x = torch.randn(20, 2)
    return [weight, bias, gain, last], lambda: ((x @ weight + bias) * gain).tanh() @ last


def with_constant():
    log_rate = torch.tensor(0.3, requires_grad=True)
    params, residual = plain(lambda net, x: slope(net(x), x)[:, :1] - log_rate.exp() * net(x))()
    return [log_rate, *params], residual


def sandwich(*middle):
    net = nn.Sequential(nn.Linear(2, 8), *middle, nn.Tanh(), nn.Linear(8, 1))
    return applied(net, lambda net, x: net(x))


def convolutional():
    net = nn.Sequential(nn.Conv1d(2, 5, 3), nn.Tanh(), nn.Flatten(), nn.Linear(20, 2))
    return applied(net, lambda net, x: net(x), (15, 2, 6))


def tokens():
    net = nn.Sequential(nn.Embedding(6, 4), nn.Tanh(), nn.Flatten(), nn.Linear(12, 1))
    ids = torch.randint(6, (20, 3))
    return list(net.parameters()), lambda: net(ids)


def recurrent():
    layer, head, x = nn.RNN(2, 5), nn.Linear(5, 1), torch.randn(4, 20, 2)
    return [*layer.parameters(), *head.parameters()], lambda: head(layer(x)[0][-1])


INDEPENDENT = {
    "vector": plain(lambda net, x: net(x), outputs=3),
    "transposed": plain(lambda net, x: net(x).T, outputs=3),
    "flattened": plain(lambda net, x: net(x).flatten(), outputs=3),
    "grid": plain(lambda net, x: net(x)[..., 0], (5, 6, 2)),
    "laplacian": plain(lambda net, x: sum(slope(slope(net(x), x)[:, i], x)[:, i] for i in (0, 1))),
    "periodic": plain(lambda net, x: net(x) - net(x + 1)),
    "joined": plain(lambda net, x: torch.cat([slope(net(x), x)[:, 0], net(x[:7])[:, 0]])),
    "picked": plain(lambda net, x: net(x).flip(0)[3:]),
    "quadrature": plain(lambda net, x: net(x).sum(1), (20, 4, 2)),
    "layer norm": lambda: sandwich(nn.LayerNorm(8)),
    "by hand": by_hand,
    "constant": with_constant,
    "convolution": convolutional,
    "tokens": tokens,
    "recurrent": recurrent,
}
DEPENDENT = {
    "batch norm": lambda: sandwich(nn.BatchNorm1d(8)),
    "weight norm": lambda: sandwich(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))),
    "differences": plain(lambda net, x: net(x).diff(dim=0), (200, 2)),
    "rolled": plain(lambda net, x: (u := net(x)) - 0.01 * u.roll(1)),
    "centred": plain(lambda net, x: (u := net(x)) - u.mean()),
    "one number": plain(lambda net, x: net(x).mean()),
    "no second derivative": plain(lambda net, x: Cube.apply((u := net(x)) - u.mean()), (99, 2)),
}


@pytest.mark.parametrize("name", INDEPENDENT | DEPENDENT)
def test_the_jacobian_is_exact_and_takes_few_passes_where_rows_are_independent(name, monkeypatch):
    params, residual = (INDEPENDENT | DEPENDENT)[name]()
    values, slow, exact = residual().flatten(), [], rows.exact_jacobian
    monkeypatch.setattr(rows, "exact_jacobian", lambda b, p: slow.append(p.size) or exact(b, p))
    problem = Problem(lambda: ravine.least_squares(residual(), weights=[len(values) / 2]), params)
    expected = torch.stack([problem.params.join(problem.params.grad([each])) for each in values])
    blocks = Squares.find(problem.evaluate(), problem.params).blocks
    with torch.no_grad():
        J = matrix.JacobianMatrix(blocks, problem.params, torch.float64)
    torch.testing.assert_close(J.dense(), expected[J.order])
    by_columns = {"constant": 1, "recurrent": 5}  # a scalar, and the second of two summed biases
    assert name in DEPENDENT or sum(slow) <= by_columns.get(name, 0)


def assert_solves(problem, G, space=None):
    decay = problem.params.zeros() if problem.decay is None else problem.decay
    with torch.no_grad():
        equations = normal_equations(problem, torch.float64)
        assert space is None or isinstance(equations, space)
        damped = G + (0.01 * equations.metric + decay).diag()
        expected = -torch.linalg.solve(damped, problem.gradient)
        for by_qr in False, True:
            torch.testing.assert_close(equations.solve(0.01, by_qr).step, expected)


@pytest.mark.parametrize("name", MODELS)
def test_the_step_is_the_damped_gauss_newton_step(name):
    params, closure = MODELS[name]()
    params = [p for p in params if p.requires_grad]
    assert_solves(Problem(closure, params), GGN(closure, params).dense())


@pytest.mark.parametrize(("count", "space"), [(10, ResidualSpace), (200, ParameterSpace)])
@pytest.mark.parametrize("decays", [None, (0.1, 0.1), (0.3, 0.0)])
@pytest.mark.parametrize("loss_fn", [F.mse_loss, F.huber_loss, F.cross_entropy])
def test_both_spaces_take_weight_decay_and_other_losses(count, space, decays, loss_fn):
    net, x = perceptron(2, 6, 3), torch.randn(count, 2)
    closure = supervised(lambda: net(x), loss_fn, 3 * torch.rand(count, 3))
    params = list(net.parameters())
    decay = decays and torch.cat([torch.full((p.numel(),), decays[p.ndim == 1]) for p in params])
    assert_solves(Problem(closure, params, decay), GGN(closure, params).dense(), space)


def test_blocks_of_different_sizes_and_networks_with_a_wide_layer():
    wide, other, x = perceptron(1, 40, 40, 1), nn.Linear(1, 2), torch.randn(150, 1)
    params = [*wide.parameters(), *other.parameters()]

    def closure():
        blocks = wide(x) - x.sin(), other(x[:9]) + wide(x[:9]), other(x[:0]), other.weight
        return ravine.least_squares(*blocks, weights=[1, 5, 1, 0.1])

    problem = Problem(closure, params)
    with torch.no_grad():
        step = normal_equations(problem, torch.float64).solve(0.01).step
    torch.testing.assert_close(GGN(closure, params) @ step + 0.01 * step, -problem.gradient)


def test_a_tall_jacobian_is_formed_in_slices(monkeypatch):
    monkeypatch.setattr(matrix, "_MOST_FORMED", 100)
    net, x = perceptron(2, 5, 1), torch.randn(700, 2)
    closure = supervised(lambda: net(x), F.mse_loss, x[:, :1].sin())
    assert_solves(Problem(closure, net.parameters()), GGN(closure, net.parameters()).dense())
