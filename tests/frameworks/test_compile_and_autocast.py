import copy

import pytest
import torch
from torch.testing import assert_close

import ravine
from examples.frameworks import compiled, mixed_precision
from ravine import optim


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_a_compiled_model_trains_as_the_plain_one_and_compiles_once():
    plain = compiled.network()
    # The same tracing and guards as with the default back end, whose C++ takes half a minute.
    model = torch.compile(copy.deepcopy(plain), backend="aot_eager", fullgraph=True)
    compiled.train(model, ours := optim.NAdam(model.parameters()), 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled.train(model, ours, 4)
        compiled.train(plain, torch.optim.NAdam(plain.parameters()), 5)
        assert_close([*model.parameters()], [*plain.parameters()])
        assert compiled.train(model, optim.Muon(model, lr=0.02)) < 0.02


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_a_step_inside_a_compiled_function(name):
    model, plain = (copy.deepcopy(each) for each in [compiled.network()] * 2)
    optimizer = optim.create(name, model)
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    compiled.train(model, optimizer, 3)
    compiled.train(plain, optim.create(name, plain), 3)
    assert_close(model.state_dict(), plain.state_dict())


def overflowing_scaler():
    return torch.amp.GradScaler(mixed_precision.DEVICE, init_scale=2.0**22)


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop"])
def test_autocast_and_a_scaler_skip_the_steps_that_torch_does(name):
    models = [copy.deepcopy(each) for each in [mixed_precision.network()] * 2]
    scalers = [overflowing_scaler(), overflowing_scaler()]
    for library, model, scaler in zip((optim, torch.optim), models, scalers, strict=True):
        mixed_precision.train(model, getattr(library, name)(model.parameters(), 1e-3), scaler, 12)
    assert 2.0**12 < scalers[0].get_scale() == scalers[1].get_scale() < 2.0**22
    assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=2e-4)


def test_muon_learns_under_a_scaler():
    model = mixed_precision.network()
    assert mixed_precision.train(model, optim.Muon(model, lr=0.01), overflowing_scaler()) < 0.01


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_autocast_around_the_step_changes_nothing(name):
    results = []
    for enabled in (False, True):
        p = torch.ones(8, 8)
        p.grad = torch.arange(64.0).view(8, 8).square().sin()
        with torch.autocast("cpu", torch.float16, enabled=enabled):
            optim.create(name, [p]).step()
        results.append(p)
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["hf", "lm", "lbfgs"])
def test_second_order_steps_on_a_compiled_model(name):
    plain = torch.nn.Sequential(torch.nn.Linear(2, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
    model, x = torch.compile(copy.deepcopy(plain.double()), backend="aot_eager"), torch.randn(30, 2)
    for each in model, plain:
        ravine.fit(
            each, torch.nn.MSELoss(), (x.double(), x[:, :1].double().sin()), optimizer=name, steps=2
        )
    assert_close([*model.parameters()], [*plain.parameters()], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["hf", "lm"])
def test_second_order_steps_under_autocast(name):
    model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    x = torch.randn(64, 2)

    def forward(_):
        with torch.autocast("cpu", torch.bfloat16):
            outputs = model(x).float()
        return torch.nn.functional.mse_loss(outputs, x[:, :1].sin()), outputs

    history = ravine.fit(model, forward=forward, optimizer=name, steps=15)
    assert history.loss[-1] < 0.05 * history.loss[0]
