import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ravine import least_squares
from ravine.curvature import GGN, conjugate_gradient, kronecker
from ravine.curvature.kronecker import Kronecker
from ravine.curvature.layers import find_uses, matrix_shape
from ravine.curvature.preconditioners import Diagonal, sampled_diagonal
from tests.curvature.zoo import MODELS, perceptron, supervised


def build(kind, G, damping):
    generator = torch.Generator().manual_seed(0)
    factors = G.average(lambda batch: kind.measure(batch, generator, 0.0))
    return kind(kind.invert(factors, G.params.zeros() + damping, G.params), G.params), factors


@pytest.mark.parametrize("name", MODELS)
def test_the_uses_of_each_weight_add_up_to_its_gradient(name):
    params, closure = MODELS[name]()
    G = GGN(closure, params)
    loss = G.problem.evaluate().loss
    uses, others = find_uses([loss], [torch.ones_like(loss)], G.params)
    total = G.params.join([others.get(i) for i in range(len(params))])
    parts = G.params.split(total)
    for use in uses:
        matrix = parts[use.weight].view(matrix_shape(params[use.weight]))
        matrix = matrix.T if use.transposed else matrix
        rows = F.one_hot(use.inputs, matrix.shape[1]) if use.inputs.ndim == 1 else use.inputs
        matrix += use.deltas.T @ rows.double()
        if use.bias is not None:
            parts[use.bias] += use.deltas.sum(0)
    assert uses
    torch.testing.assert_close(total, G.problem.gradient)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kind", [Kronecker, Diagonal])
def test_a_preconditioner_is_symmetric_and_positive_definite(name, kind):
    G = GGN(*MODELS[name]()[::-1])
    inverse, _ = build(kind, G, 1e-3)
    matrix = torch.stack([inverse(v) for v in torch.eye(G.shape[0], dtype=torch.float64)])
    torch.testing.assert_close(matrix, matrix.T)
    assert torch.linalg.eigvalsh(matrix)[0] > 0


@pytest.mark.parametrize("name", ["regression", "classifier", "autoencoder", "custom_loss"])
def test_the_sampled_diagonal_averages_to_the_true_one(name):
    G, generator = GGN(*MODELS[name]()[::-1]), torch.Generator().manual_seed(0)
    samples = [G.average(lambda b: [sampled_diagonal(b, generator)])[0] for _ in range(100)]
    assert (sum(samples) / 100 - G.diagonal()).norm() < 0.1 * G.diagonal().norm()


def test_kronecker_factors_are_exact_for_linear_regression():
    torch.manual_seed(0)
    net, x = nn.Linear(5, 1).double(), (torch.randn(30, 5).cumsum(1) + 2).double()
    G = GGN(lambda: least_squares(net(x)), net.parameters())
    v = torch.randn(6, dtype=torch.float64)
    torch.testing.assert_close(build(Kronecker, G, 1e-30)[0](G @ v), v)


def badly_scaled(name):
    torch.manual_seed(0)
    x = (torch.randn(100, 12, 8).cumsum(2) + 3) * torch.logspace(-2, 0, 8)
    layer, forward = {
        "linear": (perceptron(8, 10, 4), lambda: layer(x)),
        "convolution": (nn.Conv1d(8, 4, 3), lambda: layer(x.mT)),
        "recurrent": (nn.GRU(8, 6), lambda: layer(x)[0]),
        "embedding": (nn.Embedding(60, 4), lambda: layer(x.exp().clamp_max(59).long())),
    }[name]
    y = forward().detach() + 0.1 * (forward().detach() * 5).sin()
    return GGN(supervised(forward, F.mse_loss, y), layer.parameters())


@pytest.mark.parametrize("name", ["linear", "convolution", "recurrent", "embedding"])
def test_kronecker_factors_get_further_in_a_few_iterations_than_none(name):
    G = badly_scaled(name)
    b, damping = -G.problem.gradient, 1e-6
    ours, plain = (
        conjugate_gradient(lambda v: G @ v + damping * v, b, precondition=each, max_iterations=3)
        for each in (build(Kronecker, G, damping)[0], None)
    )
    best = -b @ torch.linalg.solve(G.dense() + damping * torch.eye(len(b)), b) / 2
    assert ours.iterates[-1].value - best < 0.7 * (plain.iterates[-1].value - best)


def test_a_very_wide_layer_keeps_only_the_diagonal_of_its_wide_side():
    width = kronecker.MAX_WIDTH + 1
    net, x = nn.Linear(width, 3), torch.randn(4, width)
    _, factors = build(Kronecker, GGN(lambda: least_squares(net(x)), net.parameters()), 1.0)
    assert [factor.shape for factor in factors.values()] == [(3, 3), (width + 1,)]
