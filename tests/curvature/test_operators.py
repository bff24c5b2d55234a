import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ravine import least_squares
from ravine.curvature import GGN, Hessian
from tests.curvature import oracles
from tests.curvature.zoo import MODELS, Cube, perceptron, supervised

# Finite differences move an embedding's padding row, which torch holds still.
PADDING = {"padding_index": slice(0, 3), "sparse_embedding": slice(6, 9)}


def close(ours, expected, tolerance=1e-7):
    torch.testing.assert_close(ours, expected, atol=tolerance * float(expected.abs().max()), rtol=0)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("operator", "oracle"), [(GGN, oracles.gauss_newton), (Hessian, oracles.hessian)]
)
def test_products_match_finite_differences_on_every_call(name, operator, oracle):
    params, closure = MODELS[name]()
    expected = oracle(closure, params)
    held = PADDING.get(name, slice(0))
    expected[held] = expected[:, held] = 0
    matrix = operator(closure, params)
    vectors = torch.randn(3, len(expected), dtype=torch.float64)
    products = [matrix @ v for v in vectors]
    close(torch.stack(products), vectors @ expected)
    assert torch.equal(matrix @ vectors[0], products[0])
    assert float(vectors[0] @ products[1]) == pytest.approx(float(vectors[1] @ products[0]))
    assert matrix.quadratic(vectors[2]) == pytest.approx(float(vectors[2] @ products[2]))


@pytest.mark.parametrize("operator", [GGN, Hessian])
def test_the_other_views_of_the_matrix_agree_with_the_dense_one(operator):
    params, closure = MODELS["regression"]()
    expected = (oracles.gauss_newton if operator is GGN else oracles.hessian)(closure, params)
    matrix = operator(closure, params)
    close(matrix.dense(), expected)
    close(matrix.diagonal(), expected.diagonal())
    close(matrix.diagonal(samples=400), expected.diagonal(), 0.15)
    close(matrix.eigenvalues(3), torch.linalg.eigvalsh(expected).flip(0)[:3])
    columns = np.random.default_rng(0).normal(size=(len(expected), 2))
    np.testing.assert_allclose(matrix.to_scipy() @ columns, expected.numpy() @ columns, atol=1e-6)


@pytest.mark.parametrize("operator", [GGN, Hessian])
@pytest.mark.parametrize("steps", [slice(-1, None), ...])
def test_structural_damping_adds_the_mean_square_change_of_the_hidden_states(operator, steps):
    torch.manual_seed(0)
    net = nn.ModuleList([nn.RNN(2, 3), nn.Linear(3, 1)]).double()
    params, x = list(net.parameters()), torch.randn(5, 4, 2, dtype=torch.float64)

    def closure():
        states = net[0](x)[0]
        outputs = net[1](states if steps is ... else states[steps])
        return F.mse_loss(outputs, x[steps][..., :1]), outputs, states

    J = oracles.differences(lambda: closure()[2].detach().flatten(), params)
    matrix, v = operator(closure, params), torch.randn(J.shape[1], dtype=torch.float64)
    oracle = oracles.gauss_newton if operator is GGN else oracles.hessian
    expected = oracle(closure, params) @ v + 7 * J.T @ J @ v / len(J)
    close(matrix.product(v, structural=7), expected)
    assert matrix.quadratic(v, structural=7) == pytest.approx(float(v @ expected))


def test_a_penalty_on_the_weights_adds_its_exact_hessian():
    params, closure = MODELS["classifier"]()

    def penalised():
        loss, outputs = closure()
        return loss + params[0].pow(4).sum(), outputs

    extra = F.pad(12 * params[0].detach().flatten() ** 2, (0, 44)).diag()
    close(GGN(penalised, params).dense(), oracles.gauss_newton(closure, params) + extra)


def test_float32_products_of_a_wide_network_match_float64():
    torch.manual_seed(0)
    net, x = perceptron(150, 200, 130), torch.randn(200, 150)
    v, y = torch.randn(sum(p.numel() for p in net.parameters())), torch.randint(130, (200,))
    single = GGN(supervised(lambda: net(x), F.cross_entropy, y), net.parameters()) @ v
    net.double()  # the extra factor hides the plain stack, so this takes the general path
    double = GGN(supervised(lambda: 1 * net(x.double()), F.cross_entropy, y), net.parameters())
    close(single.double(), double @ v, 1e-5)


def test_dropout_keeps_its_mask_and_gradients_are_left_alone():
    net, x = nn.Sequential(nn.Linear(3, 9), nn.Dropout(), nn.Linear(9, 1)), torch.randn(5, 3)
    G = GGN(lambda: least_squares(net(x)), net.parameters())
    assert torch.equal(G.dense(), G.dense())
    assert all(p.grad is None for p in net.parameters())


def test_least_squares_is_a_weighted_sum_of_mean_squares():
    a, b = torch.tensor([1.0, 3.0]), torch.tensor([[2.0]])
    loss, residuals = least_squares(a, b, weights=[2, 10])
    assert loss == 2 * 5 + 10 * 4 and residuals == (a, b)
    for weights, message in ([1], "1 weights for 2"), ([1, -1], "negative"):
        with pytest.raises(ValueError, match=message):
            least_squares(a, b, weights=weights)


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(2 * gradient.detach().numpy())


@pytest.mark.parametrize("operator", [GGN, Hessian])
@pytest.mark.parametrize(
    ("function", "named"),
    [
        (Cube.apply, "Cube"),
        (ThroughNumpy.apply, "ThroughNumpy"),
        (lambda h: torch.cdist(h, h.detach()[:2] + 1, p=1.5), "cdist"),
    ],
)
def test_an_operation_with_no_second_derivative_is_named(operator, function, named):
    net, x = perceptron(3, 4, 2), torch.randn(5, 3)
    with pytest.raises(ValueError, match=named):
        operator(lambda: least_squares((h := net(x)) + function(h)), net.parameters()).dense()


def test_mistakes_get_a_message_that_names_them():
    params, closure = MODELS["regression"]()
    with pytest.raises(ValueError, match="needs the model's outputs"):
        GGN(lambda: closure()[0], params)
    with pytest.raises(ValueError, match="does not depend on the outputs"):
        GGN(lambda: (closure()[0], closure()[1]), params)
    with pytest.raises(ValueError, match="one number"):
        Hessian(lambda: closure()[1], params)
    G = GGN(closure, params)
    with pytest.raises(ValueError, match="flat vector of 71"):
        G @ torch.ones(3)
    with torch.no_grad():
        params[0].add_(1)
    with pytest.raises(ValueError, match="have changed"):
        G @ torch.ones(71)
    wide = torch.zeros(40_000, requires_grad=True)
    with pytest.raises(ValueError, match="too many for a dense matrix"):
        Hessian(lambda: wide.square().sum(), [wide]).dense()
