"""L-BFGS, conjugate gradient and their line search."""

import copy
import inspect
import math

import pytest
import torch
from torch.nn import functional as F

from ravine import optim
from ravine.optim.second_order import pairs
from ravine.optim.second_order.line_search import Trial, line_search
from tests.curvature.zoo import perceptron


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def quadratic(size):
    root, best = torch.randn(2 * size, size).double(), torch.randn(size).double()
    p = torch.zeros(size, dtype=torch.float64, requires_grad=True)
    return p, best, lambda: (root @ (p - best)).square().sum()


def test_lbfgs_takes_the_arguments_of_torchs():
    theirs = list(inspect.signature(torch.optim.LBFGS).parameters)
    assert list(inspect.signature(optim.LBFGS).parameters)[: len(theirs)] == theirs


@pytest.mark.parametrize("returned", [lambda loss: loss, torch.Tensor.item])
def test_a_closure_that_calls_backward_takes_the_same_path(returned):
    net, x = perceptron(2, 8, 1).double(), torch.randn(30, 2).double()
    twin, y = copy.deepcopy(net), x.prod(1, keepdim=True)
    optimizer = optim.LBFGS(net.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := F.mse_loss(net(x), y)).backward()
        return returned(loss)

    first = optim.LBFGS(twin.parameters()).step(lambda: F.mse_loss(twin(x), y))
    assert optimizer.step(closure) == first
    torch.testing.assert_close(net.state_dict(), twin.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("chunk", [1, 1 << 22])
def test_the_compact_form_equals_the_bfgs_updates(chunk, monkeypatch):
    monkeypatch.setattr(pairs, "_CHUNK", chunk)
    root, g, eye = torch.randn(20, 9).double(), torch.randn(9).double(), torch.eye(9).double()
    memory, kept = pairs.Pairs({}, 6, g), []
    for _ in range(16):
        memory.direction(g)
        s = torch.randn(9).double()
        y = root.T @ root @ s + torch.randn(9)
        memory.update(s, g, g := g + y)
        memory, kept = pairs.Pairs(memory.state(), 6, g), [*kept, (s, y)][-6:]
        H = s.dot(y) / y.dot(y) * eye
        for s, y in kept:
            V = eye - y.outer(s) / s.dot(y)
            H = V.T @ H @ V + s.outer(s) / s.dot(y)
        torch.testing.assert_close(memory.direction(g), -H @ g)
        g = torch.randn(9).double()  # as from another batch


def test_an_interrupted_step_leaves_a_full_history_as_it_was():
    p, _, closure = quadratic(30)
    optimizer, calls = optim.LBFGS([p], max_iter=8, history_size=3), iter(range(6))
    optimizer.step(closure)
    before = copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises(IndexError):
        optimizer.step(lambda: [closure()][next(calls) // 5])
    torch.testing.assert_close(optimizer.state_dict()["state"], before, atol=0, rtol=0)


def test_max_iter_and_max_eval_end_a_step():
    def evaluations(**options):
        p, _, closure = quadratic(50)
        calls = []
        optim.LBFGS([p], **options).step(lambda: calls.append(1) or closure() + 1)
        return len(calls)

    assert 6 <= evaluations(max_iter=5, max_eval=100) <= 9
    assert 7 <= evaluations(max_iter=100, max_eval=7) <= 9
    assert evaluations(max_iter=1000, tolerance_change=1e-2) < evaluations(max_iter=1000) < 300


def test_without_a_search_a_step_into_nan_is_still_taken_back():
    x = torch.tensor([0.5], dtype=torch.float64, requires_grad=True)
    optim.LBFGS([x], line_search_fn=None, max_iter=100).step(lambda: (10 * x - x.log()).sum())
    assert x.item() == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize("kind", [optim.LBFGS, optim.ConjugateGradient])
def test_groups_may_differ_in_rate(kind):
    p, q, r = (torch.zeros(1, dtype=torch.float64, requires_grad=True) for _ in range(3))
    groups = [{"params": p}, {"params": q, "lr": 0.1}, {"params": r, "lr": 0}]
    kind(groups, max_iter=20).step(lambda: (p - 1) ** 2 + (q - p - 1) ** 2 + (r - 1) ** 2)
    assert [p.item(), q.item(), r.item()] == pytest.approx([1, 2, 0], abs=1e-6)


def test_conjugate_gradient_ends_in_n_steps_on_a_quadratic():
    p, best, closure = quadratic(8)
    optimizer = optim.ConjugateGradient([p])
    for _ in range(8):
        assert (p - best).norm() > 1e-6
        optimizer.step(closure)
    assert (p - best).norm() < 1e-9


@pytest.mark.parametrize("first", [1e-6, 1e-2, 1, 1e4])
@pytest.mark.parametrize("flatness", [0.9, 0.1, 0.001])
def test_the_search_meets_the_strong_wolfe_conditions(first, flatness):
    def line(t):
        if t > 50:
            return Trial(t, math.inf, math.nan)
        return Trial(t, -t / (t * t + 2), (t * t - 2) / (t * t + 2) ** 2)

    found = line_search(line, line(0), line(first), flatness=flatness)
    assert found.value <= 1e-4 * found.length * line(0).slope
    assert abs(found.slope) <= -flatness * line(0).slope


@pytest.mark.parametrize("option", [{"max_iter": 0}, {"history_size": 0}, {"line_search_fn": "x"}])
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        optim.LBFGS([torch.ones(1, requires_grad=True)], **option)
