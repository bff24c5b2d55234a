"""Inputs that break second-order optimizers, tried on every one of them."""

import copy
import io
import math
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

import ravine
from ravine import optim
from tests.curvature.zoo import MODELS, Cube, perceptron, supervised

OPTIMIZERS = {
    "hf": optim.HessianFree,
    "hf-diagonal": partial(optim.HessianFree, preconditioner="diagonal"),
    "hf-hessian": partial(optim.HessianFree, curvature="hessian"),
    "lm": optim.LevenbergMarquardt,
    "lbfgs": optim.LBFGS,
    "cg": optim.ConjugateGradient,
    "newton": optim.Newton,
    "diagonal-newton": optim.DiagonalNewton,
}
# What each kind can do, by name.
BARE_LOSS = {"hf-hessian", "lbfgs", "cg", "newton"}
EXACT_HESSIAN = {"hf-hessian", "newton"}
GAUSS_NEWTON = {"hf", "hf-diagonal", "lm", "diagonal-newton"}
CONVERGES = {*OPTIMIZERS} - {"diagonal-newton"}  # to the last digits, in a few dozen steps


def only(names):
    return pytest.mark.parametrize("make", [n for n in OPTIMIZERS if n in names], indirect=True)


@pytest.fixture(params=OPTIMIZERS)
def make(request):
    torch.manual_seed(0)
    return OPTIMIZERS[request.param]


def flat(params):
    return torch.cat([p.detach().flatten() for p in params])


def train(optimizer, closure, steps):
    return [float(optimizer.step(closure)) for _ in range(steps)]


def regression(*middle):
    net = nn.Sequential(nn.Linear(3, 6), *middle, nn.Tanh(), nn.Linear(6, 2)).double()
    x = torch.randn(16, 3, dtype=torch.float64)
    return net, x, supervised(lambda: net(x), F.mse_loss, x[:, :2].sin())


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_model_trains(make, name):
    params, closure = MODELS[name]()
    frozen = [p for p in params if not p.requires_grad]
    before = [p.clone() for p in frozen]
    losses = train(make(params), closure, 5)
    assert losses[-1] < 0.98 * losses[0]
    assert all(map(torch.equal, frozen, before))


def test_step_returns_the_loss_before_it(make):
    net, _, closure = regression()
    expected = closure()[0].detach()
    loss = make(net.parameters()).step(closure)
    assert torch.allclose(loss, expected) and not loss.requires_grad
    assert closure()[0] < expected


def test_dropout_keeps_one_mask_for_a_step(make):
    net, _, closure = regression(nn.Dropout(0.5))
    masks = []
    net[1].register_forward_hook(lambda module, x, y: masks.append(y == 0))
    optimizer = make(net.parameters())
    optimizer.step(closure)
    count = len(masks)
    optimizer.step(closure)
    assert all(torch.equal(mask, masks[0]) for mask in masks[:count])
    assert not torch.equal(masks[count], masks[0])


def test_batch_norm_statistics_move_once_a_step(make):
    net, x, closure = regression(nn.BatchNorm1d(6))
    twin = copy.deepcopy(net)
    twin(x)
    make(net.parameters()).step(closure)
    torch.testing.assert_close(dict(net.named_buffers()), dict(twin.named_buffers()))


@only(CONVERGES)
def test_uneven_batches_reach_the_minimum_of_the_joined_batch(make):
    x, y = torch.randn(40, 2, dtype=torch.float64), torch.randint(3, (40,))
    y[:7] = -100
    net, loss_fn = nn.Linear(2, 3).double(), nn.CrossEntropyLoss(x.new_tensor([1, 5, 0.3]))
    batches = [*zip(x.split([4, 6, 30]), y.split([4, 6, 30]), strict=True)]
    joined = float(loss_fn(net(x), y).detach())
    losses = train(make(net.parameters()), ravine.Objective(net, loss_fn, batches), 20)
    assert losses[0] == pytest.approx(joined)
    assert flat(torch.autograd.grad(loss_fn(net(x), y), [*net.parameters()])).norm() < 1e-4


def ridge_problem():
    x, y = torch.randn(20, 3, dtype=torch.float64), torch.randn(20, 1, dtype=torch.float64)
    design = F.pad(x, (0, 1), value=1.0)

    def solution(*decay):
        matrix = design.T @ design / 10 + x.new_tensor(decay).diag()
        return torch.linalg.solve(matrix, design.T @ y[:, 0] / 10)

    return nn.Linear(3, 1).double(), x, y, solution


@only(CONVERGES)
def test_a_penalty_inside_the_loss_counts(make):
    net, x, y, solution = ridge_problem()

    def closure():
        outputs = net(x)
        return F.mse_loss(outputs, y) + 5 * net.weight.square().sum(), outputs

    train(make(net.parameters()), closure, 15)
    torch.testing.assert_close(flat(net.parameters()), solution(10, 10, 10, 0), atol=1e-6, rtol=0)


@only(CONVERGES)
def test_each_group_has_its_weight_decay(make):
    net, x, y, solution = ridge_problem()
    groups = [{"params": net.weight, "weight_decay": 3}, {"params": net.bias, "weight_decay": 0.5}]
    train(make(groups), supervised(lambda: net(x), F.mse_loss, y), 15)
    torch.testing.assert_close(flat(net.parameters()), solution(3, 3, 3, 0.5), atol=1e-6, rtol=0)


def test_a_zero_gradient_changes_nothing(make):
    net, x, _ = regression()
    before, y = flat(net.parameters()), net(x).detach()
    assert train(make(net.parameters()), supervised(lambda: net(x), F.mse_loss, y), 2) == [0, 0]
    assert torch.equal(flat(net.parameters()), before)


def test_nan_in_the_data_is_an_error_and_changes_nothing(make):
    net, x, closure = regression(nn.BatchNorm1d(6))
    before = copy.deepcopy(net.state_dict())
    x[3, 2] = math.nan
    with pytest.raises(ValueError, match="NaN"):
        make(net.parameters()).step(closure)
    torch.testing.assert_close(net.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_failure_in_any_call_of_the_closure_undoes_the_step(make, failure):
    net, _, closure = regression(nn.BatchNorm1d(6))
    optimizer = make(net.parameters())
    optimizer.step(closure)
    before = copy.deepcopy([net.state_dict(), optimizer.state_dict()["state"]])

    def failing(calls_left):
        result = closure()
        if next(calls_left, None) is None:
            raise failure
        return result

    for calls in range(3):
        try:
            optimizer.step(partial(failing, iter(range(calls))))
        except failure:
            after = [net.state_dict(), optimizer.state_dict()["state"]]
            torch.testing.assert_close(after, before, atol=0, rtol=0)
        else:
            assert calls
            break


@only(CONVERGES)
def test_a_trial_point_that_gives_nan_is_a_step_too_long(make):
    x = torch.tensor([0.5], requires_grad=True)
    train(make([x]), lambda: ((10 * (u := x * 1) - u.log()).sum(), u), 25)
    assert x.item() == pytest.approx(0.1, rel=1e-3)


@only(CONVERGES)
@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_no_tolerance_is_absolute(make, scale, dtype):
    x = torch.tensor([-2, 0, 5], dtype=dtype, requires_grad=True)
    train(make([x]), lambda: (scale * (r := x - 1).square().sum(), r), 10)
    torch.testing.assert_close(x.detach(), torch.ones_like(x), atol=1e-5, rtol=0)


@only(BARE_LOSS)
@pytest.mark.parametrize("start", [(1, 1e-3), (1e-4, 1e-4), (0, -1e-6)])
def test_a_saddle_is_left_for_a_minimum(make, start):
    p = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    losses = train(make([p]), lambda: p[0] ** 2 - p[1] ** 2 + p[1] ** 4, 40)
    assert losses[-1] == pytest.approx(-0.25)


@only(GAUSS_NEWTON)
def test_outputs_that_the_loss_does_not_read_are_an_error(make):
    net, x, closure = regression()
    with pytest.raises(ValueError, match="does not depend on the outputs"):
        make(net.parameters()).step(lambda: (closure()[0], net(x)))


@only((GAUSS_NEWTON | EXACT_HESSIAN) - {"diagonal-newton", "lm"})
def test_an_operation_with_no_second_derivative_is_named(make):
    net, x, _ = regression()
    before = flat(net.parameters())
    closure = supervised(lambda: (h := net(x)) + Cube.apply(h), F.mse_loss, x[:, :2])
    with pytest.raises(ValueError, match=r"Cube.*no second derivative"):
        make(net.parameters()).step(closure)
    assert torch.equal(flat(net.parameters()), before)


def test_a_missing_closure_is_an_error(make):
    with pytest.raises((ValueError, TypeError), match="closure"):
        make(perceptron(1, 1).parameters()).step()


def test_a_saved_state_goes_on_along_the_same_path(make):
    net, x, closure = regression()
    optimizer = make(net.parameters())
    train(optimizer, closure, 9)
    twin, file = copy.deepcopy(net), io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    resumed = make(twin.parameters())
    resumed.load_state_dict(torch.load(file, weights_only=True))
    twin_closure = supervised(lambda: twin(x), F.mse_loss, x[:, :2].sin())
    assert train(resumed, twin_closure, 4) == train(optimizer, closure, 4)


def test_parameters_keep_their_own_storage(make, tmp_path):
    net, _, closure = regression()
    addresses = [p.data_ptr() for p in net.parameters()]
    make(net.parameters()).step(closure)
    safetensors.torch.save_model(net, tmp_path / "model.safetensors")
    assert [p.data_ptr() for p in net.parameters()] == addresses


def test_training_goes_on_after_a_layer_is_frozen_or_the_type_changes(make):
    net, x = perceptron(3, 6, 1), torch.randn(16, 3)
    optimizer = make(net.parameters())
    first = train(optimizer, supervised(lambda: net(x), F.mse_loss, x[:, :1].sin()), 2)
    net.double()
    closure = supervised(lambda: net(x.double()), F.mse_loss, x[:, :1].sin().double())
    train(optimizer, closure, 2)
    frozen = net[0].weight.requires_grad_(False).clone()
    assert train(optimizer, closure, 2)[-1] < first[-1]
    assert torch.equal(net[0].weight, frozen)
