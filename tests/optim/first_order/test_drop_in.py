"""The eight optimizers' arguments, results and state against torch's."""

import copy
import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from ravine import optim
from tests.optim.first_order.pairs import FULL, VARIANTS, Pair, every_rule, parameters


@every_rule
def test_signature_defaults_and_groups_are_torchs(name):
    ours, theirs = getattr(optim, name), getattr(torch.optim, name)
    expected = list(inspect.signature(theirs).parameters.values())
    given = list(inspect.signature(ours).parameters.values())
    assert given[: len(expected)] == expected
    assert [each.name for each in given[len(expected) :]] in (["textbook"], ["fused", "textbook"])
    named = list(nn.Linear(2, 2).named_parameters())
    assert ours(named).state_dict()["param_groups"] == theirs(named).state_dict()["param_groups"]
    assert isinstance(ours(named), theirs)
    with pytest.raises(ValueError, match="learning rate"):
        ours(named, lr=-1)


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_results_and_state(name, options):
    shapes = [(), (0,), (7, 3), (40_001,)]  # two threads divide the last
    pair = Pair(name, parameters(*shapes, dtype=torch.float64), **options or {"maximize": False})
    pair.step(6).check()


@every_rule
def test_mixed_types_in_one_group(name):
    types = [torch.float32, torch.complex64, torch.float64, torch.complex128]
    params = [parameters((3, 11), dtype=dtype)[0] for dtype in types]
    Pair(name, params).step(4).check(rtol=1e-4, atol=1e-5)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(sizes=st.lists(st.integers(0, 200) | st.integers(0, 30_000), min_size=1, max_size=6))
def test_any_sizes_with_gradients_that_come_and_go(sizes):
    torch.manual_seed(len(sizes))
    pair = Pair("NAdam", parameters(*sizes, dtype=torch.float64))
    pair.step(5, lambda p: torch.randn_like(p) if torch.rand(()) < 0.7 else None).check()


def test_the_thread_count_changes_no_bit():
    start, grads, results = parameters(70_001, 33), parameters(70_001, 33), []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        optimizer = optim.Adam(params := copy.deepcopy(start))
        for p, g in zip(params, grads, strict=True):
            p.grad = g.detach()
        for _ in range(3):
            optimizer.step()
        assert torch.get_num_threads() == threads
        results.append(params)
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"foreach": True},
        {"fused": True},
        {"capturable": True},
        {"lr": torch.tensor([0.1]), "betas": (torch.tensor(0.5), torch.tensor(0.75))},
    ],
)
def test_torchs_other_arguments(options):
    Pair("Adam", **options).step(3).check()


def test_a_tensor_rate_changed_in_place():
    pair = Pair("Adam", lr=(lr := torch.tensor(0.1))).step(3)
    lr.mul_(5)
    pair.step(2).check()


@every_rule
@pytest.mark.parametrize("textbook", [False, True])
def test_differentiable(name, textbook):
    def descend(start, grad):
        p = start.clone()
        options = FULL[name] if textbook else {"lr": 0.1}
        optimizer = getattr(optim, name)([p], **options, differentiable=True, textbook=textbook)
        for _ in range(2 if textbook else 1):  # torch's own in-place code allows only one
            p.grad = grad * 2
            optimizer.step()
        return p

    assert torch.autograd.gradcheck(descend, parameters(3, 3, dtype=torch.float64))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sgd_in_16_bits(dtype):
    params = [nn.Parameter(torch.ones(size, dtype=dtype)) for size in (8, 9, 64, 65)]
    pair = Pair("SGD", params, lr=0.1).step(1, torch.ones_like)
    assert all((p == torch.tensor(0.9, dtype=dtype)).all() for p in params)
    pair.step(2, torch.ones_like).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_results_are_float32_results_rounded_once(dtype):
    p = nn.Parameter(torch.randn(1001, dtype=dtype))
    p.grad = torch.randn_like(p)
    p.grad[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    expected = (p.float() - 0.3 * p.grad.float()).to(dtype)
    optim.SGD([p], lr=0.3).step()
    assert_close(p, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["Adam", "RMSprop"])
def test_float16_survives_zero_and_small_gradients(name):
    p = nn.Parameter(torch.ones(70, dtype=torch.float16))
    optimizer = getattr(optim, name)([p], lr=0.01)
    p.grad = torch.zeros_like(p)
    optimizer.step()
    assert (p == 1).all()
    for value in (1e-4, 0, 0):  # its square underflows
        p.grad.fill_(value)
        optimizer.step()
    assert ((p > 0.85) & (p < 1)).all()


@every_rule
def test_nan_is_not_hidden(name):
    pair = Pair(name).step(2).step(1, lambda p: torch.full_like(p, torch.nan)).step(1)
    assert all(p.isnan().all() for p in pair.params)
    pair.check(equal_nan=True)
