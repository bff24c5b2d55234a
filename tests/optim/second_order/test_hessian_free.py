import copy
import gc
import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ravine
from ravine.compare.long_lag import TASKS, Network
from ravine.optim import HessianFree
from tests.curvature import oracles
from tests.curvature.zoo import MODELS, perceptron, supervised


def reports(optimizer, closure, steps):
    return [(optimizer.step(closure), optimizer.last_step)[1] for _ in range(steps)]


@pytest.mark.parametrize("preconditioner", ["kronecker", "diagonal", None])
@pytest.mark.parametrize("curvature", ["ggn", "hessian"])
def test_the_direction_solves_the_damped_system(curvature, preconditioner):
    params, closure = MODELS["regression"]()
    matrix = (oracles.gauss_newton if curvature == "ggn" else oracles.hessian)(closure, params)
    g = oracles.gradient(closure()[0], params) + 0.5 * oracles.flat(params)
    optimizer = HessianFree(params, curvature, preconditioner, 0.5, damping=2, max_cg_iterations=50)
    expected = -torch.linalg.solve(matrix + 2.5 * torch.eye(len(g)), g)
    torch.testing.assert_close(optimizer.direction(closure), expected, atol=1e-5, rtol=0)


def test_the_direction_is_the_next_step_and_changes_nothing():
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)), torch.randn(9, 3)
    closure, optimizer = supervised(lambda: net(x), F.mse_loss, x), HessianFree(net.parameters())
    optimizer.step(closure)
    before = copy.deepcopy([net.state_dict(), optimizer.state_dict()["state"]])
    direction, start = optimizer.direction(closure), oracles.flat(net.parameters())
    after = [net.state_dict(), optimizer.state_dict()["state"]]
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    optimizer.step(closure)
    assert torch.equal(oracles.flat(net.parameters()), start + direction)


def test_lr_scales_each_groups_share_of_the_step():
    params, closure = MODELS["regression"]()
    whole = HessianFree(params).direction(closure)
    groups = [{"params": params[:1], "lr": 0.25}, {"params": params[1:]}]
    whole[: params[0].numel()] /= 4
    torch.testing.assert_close(HessianFree(groups).direction(closure), whole)


def test_damping_follows_rho_and_the_loss_never_rises():
    p = torch.tensor([-1.2, 1.0], dtype=torch.float64, requires_grad=True)
    steps = reports(
        HessianFree([p]), lambda: ravine.least_squares(10 * (p[1] - p[0] ** 2), 1 - p[0]), 50
    )
    factors = set()
    for step, following in itertools.pairwise(steps[:21]):
        factor = 1.5 if step.rho < 0.25 else 1 if step.rho <= 0.75 else 2 / 3
        factors.add(factor)
        assert following.damping == pytest.approx(
            step.damping * factor ** (2 - (0 <= step.rho <= 0.95))
        )
        assert following.loss <= step.loss and step.noise == 0
    assert len(factors) > 1 and steps[-1].loss < 1e-20
    assert {step.stop_reason for step in steps} <= {"converged", "iteration limit"}


def test_a_step_far_too_long_is_cut_back():
    x = torch.tensor([4.0], requires_grad=True)
    optimizer = HessianFree([x], damping=1e-9)
    first, second = reports(optimizer, lambda: ravine.least_squares(x.atan()), 2)
    assert first.rho < 0 < first.step_length < 1
    assert second.loss < first.loss and second.damping > first.damping


@pytest.mark.parametrize("fresh", [False, True])
def test_the_path_is_the_same_at_any_scale_of_the_loss(fresh):
    def path(scale):
        torch.manual_seed(0)
        net, data = perceptron(2, 8, 1).double(), torch.randn(12, 20, 2, dtype=torch.float64)
        optimizer = HessianFree(net.parameters())
        for x in data if fresh else data[[0] * 12]:
            optimizer.step(lambda x=x: (scale * (r := net(x) - x.prod(1, True)).square().mean(), r))
        return oracles.flat(net.parameters())

    for scale in 2.0**-40, 2.0**40:
        torch.testing.assert_close(path(scale), path(1.0), atol=1e-4, rtol=0)


def test_a_full_batch_is_fitted_far_past_what_first_order_steps_reach():
    torch.manual_seed(0)
    net, x = perceptron(1, 16, 16, 1).double(), torch.linspace(-1, 1, 60).double()[:, None]
    closure = supervised(lambda: net(x), F.mse_loss, (4 * x).sin())
    assert reports(HessianFree(net.parameters()), closure, 60)[-1].loss < 1e-8


def test_fresh_noisy_batches_are_not_overfitted():
    torch.manual_seed(0)
    net, optimizer_steps = perceptron(4, 64, 64, 1), 150
    optimizer = HessianFree(net.parameters())

    def truth(x):
        return (x[:, :1] * x[:, 1:2]).tanh() + x[:, 2:3]

    for _ in range(optimizer_steps):
        x = torch.randn(128, 4)
        y = truth(x) + 0.3 * torch.randn(128, 1)
        optimizer.step(supervised(lambda x=x: net(x), F.mse_loss, y))
    x = torch.randn(4000, 4)
    assert F.mse_loss(net(x), truth(x)) < 0.5 * 0.3**2
    assert optimizer.last_step.noise > 0.5 and optimizer.last_step.damping > 1e-6


def test_a_smaller_curvature_batch_serves_only_the_products():
    torch.manual_seed(0)
    net, x = nn.Linear(3, 1).double(), torch.randn(40, 3, dtype=torch.float64)
    params, y = list(net.parameters()), x.sum(1, keepdim=True)
    whole = ravine.Objective(net, F.mse_loss, list(zip(x.split(10), y.split(10), strict=True)))
    part = supervised(lambda: net(x[:20]), F.mse_loss, y[:20])
    g = oracles.gradient(F.mse_loss(net(x), y), params)
    expected = -torch.linalg.solve(oracles.gauss_newton(part, params) + 9 * torch.eye(4), g)
    optimizer = HessianFree(params, damping=9, max_cg_iterations=9)
    torch.testing.assert_close(optimizer.direction(whole, curvature=part), expected)


def test_structural_damping_holds_the_hidden_states_still():
    def moved(strength):
        torch.manual_seed(0)
        model, batch = Network(TASKS["addition"], 12), TASKS["addition"].sample(20, 32)
        before = model(batch[0])[1].detach()
        optimizer = HessianFree(model.parameters(), damping=1e-3, structural_damping=strength)
        loss = optimizer.step(lambda: model.evaluate(batch))
        assert model.evaluate(batch)[0] < loss
        return (model(batch[0])[1] - before).norm()

    assert moved(1e5) < 0.2 * moved(0)


def test_it_learns_a_long_lag_in_a_plain_loop():
    torch.manual_seed(0)
    task = TASKS["temporal-order"]
    model = Network(task, 32)
    optimizer = HessianFree(model.parameters())
    for _ in range(80):
        batch = task.sample(30, 128)
        optimizer.step(lambda batch=batch: model.evaluate(batch))
    assert model.share_wrong(30, 1000) < 0.01


def test_steps_leave_no_tensor_behind_even_without_the_garbage_collector():
    params, closure = MODELS["lstm"]()
    optimizer = HessianFree(params, max_cg_iterations=2)

    def tensors_after(steps):
        reports(optimizer, closure, steps)
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        assert tensors_after(3) == tensors_after(8)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "option",
    [
        {"curvature": "fisher"},
        {"preconditioner": "kfac"},
        {"damping": 0},
        {"structural_damping": math.nan},
        {"max_cg_iterations": 0},
        {"weight_decay": -1},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        HessianFree(perceptron(1, 1).parameters(), **option)
