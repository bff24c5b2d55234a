"""The kernel works by address: odd layouts, and tensors that change between steps."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ravine import optim
from ravine.optim.first_order import snapshot
from tests.optim.first_order.pairs import Pair, every_rule, parameters


@every_rule
def test_odd_layouts(name):
    base = torch.randn(6, 8)
    outside = base[:, 1::2].clone()
    filters = torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)
    params = [nn.Parameter(t) for t in (filters, base[:, ::2], torch.randn(4, 5))]
    pair = Pair(name, params).step(3)
    pair.step(2, lambda p: torch.randn(p.mT.shape).mT)
    pair.step(1, lambda p: torch.tensor(0.5).expand(p.shape)).step(1, torch.randn_like).check()
    assert torch.equal(base[:, 1::2], outside)
    assert torch.equal(base[:, ::2], params[1])


def test_a_lazily_conjugated_gradient():
    pair = Pair("SGD", parameters(5, dtype=torch.complex64)).step(3)
    pair.step(2, lambda p: torch.randn_like(p).conj()).check()


def test_parameters_that_share_memory_take_turns():
    first = nn.Parameter(torch.zeros(200_000))
    params = [first, nn.Parameter(first.detach())]
    optimizer = optim.SGD(params, lr=1)
    for p in params:
        p.grad = torch.ones_like(p)
    for _ in range(20):
        optimizer.step()
    assert (first == -40).all()


@every_rule
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_state_moves_to_and_from_torch(name, layout):
    pair = Pair(name, parameters((4, 3, 2, 2), (4, 2, 3, 3))).step(3)
    ours, theirs = copy.deepcopy((pair.ours.state_dict(), pair.theirs.state_dict()))
    for p in pair.params:
        p.data = p.data.contiguous(memory_format=layout)
    pair.ours.load_state_dict(theirs)
    pair.theirs.load_state_dict(ours)
    pair.step(3).check()


def test_state_of_another_shape_is_refused():
    small, large = Pair("Adam", parameters(3)).step(), Pair("Adam", parameters(3000))
    large.ours.load_state_dict(small.ours.state_dict())
    with pytest.raises(ValueError, match=r"'exp_avg' has shape \(3,\)"):
        large.step()


@every_rule
def test_a_late_parameter_has_its_own_count(name):
    pair = Pair(name)
    pair.step(2, lambda p: torch.randn_like(p) if p.ndim == 2 else None).check()
    pair.step(3).check()


def _replace_data(params, optimizer):
    for p in params:
        p.data = p.data + 1


def _transpose_in_place(params, optimizer):
    params[0].data = params[0].data.t()


def _replace_state(params, optimizer):
    optimizer.state[params[0]]["exp_avg"] = torch.ones(6, 6)
    optimizer.state[params[1]]["exp_avg_sq"].data = torch.ones(3)
    optimizer.state[params[1]]["step"].fill_(50)


def _swap_a_parameter(params, optimizer):
    del optimizer.state[params[1]]
    params[1] = optimizer.param_groups[0]["params"][1] = nn.Parameter(torch.ones(9))


def _add_a_group(params, optimizer):
    params.append(nn.Parameter(torch.ones(9)))
    optimizer.add_param_group({"params": params[-1], "lr": 0.5, "amsgrad": False})


@pytest.mark.parametrize(
    "change",
    [
        _replace_data,
        _transpose_in_place,
        _replace_state,
        _swap_a_parameter,
        _add_a_group,
        lambda params, optimizer: optimizer.state.clear(),
        lambda params, optimizer: optimizer.param_groups[0].update(amsgrad=False),
        lambda params, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    ],
)
def test_no_stale_address_is_used(change):
    pair = Pair("Adam", parameters((6, 6), 3)).step(3)
    change(pair.params, pair.ours)
    change(pair.twins, pair.theirs)
    pair.step(3).check()


@every_rule
def test_a_torch_whose_records_cannot_be_read(name, monkeypatch):
    monkeypatch.setattr(snapshot, "_places", tuple)
    pair = Pair(name).step(3)
    _replace_data(pair.params + pair.twins, None)
    pair.step(2).check()


def test_replaced_state_is_freed_at_once():
    pair = Pair("Adam").step(3)
    old = weakref.ref(pair.ours.state[pair.params[0]]["exp_avg"])
    pair.ours.load_state_dict(copy.deepcopy(pair.ours.state_dict()))
    assert old() is None


def test_a_model_made_double_between_steps():
    model = nn.Linear(3, 2)
    pair = Pair("Adam", list(model.parameters())).step(3)
    model.double()
    for twin in pair.twins:
        twin.data = twin.data.double()
    pair.theirs.load_state_dict(pair.theirs.state_dict())  # which casts; torch would fail without
    pair.step(3).check(rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_leaves_the_original_alone(duplicate):
    pair = Pair("NAdam").step(3)
    originals, before = pair.params, copy.deepcopy(pair.params)
    pair.params, pair.ours = duplicate((pair.params, pair.ours))
    pair.step(3).check()
    assert_close(originals, before, rtol=0, atol=0)


@pytest.mark.parametrize("steps_before", [0, 3])
def test_backward_through_a_stale_graph_raises(steps_before):
    pair = Pair("Adam").step(steps_before)
    loss = pair.params[0].square().sum()
    pair.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
