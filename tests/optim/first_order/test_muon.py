import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ravine import optim
from tests.optim.first_order.pairs import by_svd


def language_model(sparse=False):
    layers = [nn.Linear(16, 40), nn.Tanh(), nn.Linear(40, 16), nn.LayerNorm(16)]
    return nn.Sequential(nn.Embedding(9, 16, sparse=sparse), *layers, nn.Linear(16, 9))


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(torch.arange(8)), torch.arange(1, 9))
        loss.backward()
        optimizer.step()
    return loss.item()


def muon_names(model):
    groups = optim.Muon(model).param_groups
    hidden = {p for group in groups if group["use_muon"] for p in group["params"]}
    assert sum(len(group["params"]) for group in groups) == len(list(model.parameters()))
    return [name for name, p in model.named_parameters() if p in hidden]


@pytest.mark.parametrize("nesterov", [True, False])
def test_matrices_follow_the_formula(nesterov):
    shapes = [(6, 6), (6, 6), (5, 8), (8, 5), (4, 30), (30, 4), (4, 3, 2, 2)]
    params = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    params[-1] = params[-1].contiguous(memory_format=torch.channels_last)
    expected, velocities = copy.deepcopy(params), [torch.zeros_like(p) for p in params]
    optimizer = optim.Muon(params, lr=0.1, weight_decay=0.3, momentum=0.8, nesterov=nesterov)
    for _ in range(3):
        for p, theta, v in zip(params, expected, velocities, strict=True):
            p.grad = torch.randn_like(p)
            v.mul_(0.8).add_(p.grad)
            x = by_svd((p.grad + 0.8 * v if nesterov else v).flatten(1))
            theta.mul_(1 - 0.1 * 0.3).sub_(0.1 * 0.2 * max(x.shape) ** 0.5 * x.view(p.shape))
        optimizer.step()
    assert_close(params, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_lower_precision_and_odd_layouts(dtype, scale):
    base = torch.zeros(40, 140, dtype=dtype)
    filters = torch.zeros(40, 8, 3, 3, dtype=dtype).contiguous(memory_format=torch.channels_last)
    params = [base[:, ::2], torch.zeros(70, 40, dtype=dtype).T, filters]
    for p in params:
        p.grad = scale * torch.randn(p.shape, dtype=dtype)
    optim.Muon(params, lr=1, adjust_lr_fn="original").step()
    for p in params:
        assert (p.flatten(1) + by_svd(p.grad.flatten(1))).norm() < 0.1 * p.norm()
    assert (base[:, 1::2] == 0).all()


def test_backward_through_a_stale_graph_raises():
    p = torch.randn(4, 4, requires_grad=True)
    loss, p.grad = p.square().sum(), torch.randn(4, 4)
    optim.Muon([p]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_it_agrees_with_torchs_muon_and_loads_its_state():
    ours, theirs = torch.zeros(30, 20), torch.zeros(30, 20)
    reference = torch.optim.Muon([theirs], lr=0.1)
    optimizer = optim.Muon([ours])
    optimizer.load_state_dict(reference.state_dict())
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(30, 20)
        optimizer.step()
        reference.step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_the_rest_is_adamw():
    params = [torch.randn(4, 4), torch.randn(5), torch.randn(1, 5)]
    twins = copy.deepcopy(params)
    groups = [{"params": params[:1], "use_muon": False}, {"params": params[1:]}]
    optimizers = optim.Muon(groups, lr=0.1), torch.optim.AdamW(twins, lr=0.1, weight_decay=0.1)
    for _ in range(3):
        for p, twin in zip(params, twins, strict=True):
            p.grad = twin.grad = torch.randn_like(p)
        for optimizer in optimizers:
            optimizer.step()
    assert_close(params, twins)


def test_embeddings_and_the_output_layer_are_spared():
    assert muon_names(language_model()) == ["1.weight", "3.weight"]
    head_first = nn.ModuleDict({"head": nn.Linear(4, 2), "body": nn.Linear(4, 4)})
    assert muon_names(head_first) == ["body.weight"]
    assert muon_names(nn.ModuleDict({"module": head_first})) == ["module.body.weight"]
    assert muon_names(nn.GRU(3, 4)) == ["weight_ih_l0", "weight_hh_l0"]
    assert muon_names(nn.Linear(3, 4)) == []


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_it_trains(sparse, whole):
    model = language_model(sparse)
    assert train(model, optim.Muon(model if whole else model.parameters(), lr=0.03), 40) < 0.05


def test_it_resumes_exactly():
    model = language_model()
    train(model, optimizer := optim.Muon(model, lr=0.03), 3)
    torch.save(optimizer.state_dict(), saved := io.BytesIO())
    resumed = optim.Muon(twin := copy.deepcopy(model))
    resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    train(model, optimizer, 3)
    train(twin, resumed, 3)
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_zero_gradient_changes_nothing(dtype):
    p = torch.ones(4, 4, dtype=dtype)
    p.grad = torch.zeros_like(p)
    optim.Muon([p], weight_decay=0).step()
    assert (p == 1).all()


@pytest.mark.parametrize("bad", [{"lr": -1}, {"momentum": 1}, {"adjust_lr_fn": "rms"}])
def test_a_bad_argument_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        optim.Muon(nn.Linear(2, 2), **bad)
