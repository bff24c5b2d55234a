"""Beside the rest of torch: scalers, schedulers, hooks, subclasses, threads and workers."""

import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

from ravine import optim
from tests.optim.first_order.pairs import FULL, Pair, every_rule, parameters


@pytest.mark.parametrize(("name", "fused"), [("SGD", True), ("Adam", True), ("Adam", None)])
def test_grad_scaler_skips_an_infinite_first_step(name, fused):
    pair = Pair(name, **FULL[name], fused=fused)
    for params, optimizer in [(pair.params, pair.ours), (pair.twins, pair.theirs)]:
        scaler = torch.amp.GradScaler("cpu")
        for factor in (torch.inf, 1, 2):
            optimizer.zero_grad()
            scaler.scale(sum(factor * p.square().sum() for p in params)).backward()
            scaler.step(optimizer)
            scaler.update()
            assert bool(optimizer.state) == (factor != torch.inf)
    pair.check()


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_schedulers(name):
    pair, schedulers = Pair(name), optim.lr_scheduler
    both = (pair.ours, pair.theirs)
    cycles = [schedulers.OneCycleLR(each, max_lr=0.5, total_steps=10) for each in both]
    plateaus = [schedulers.ReduceLROnPlateau(each, patience=0) for each in both]
    for _ in range(8):
        pair.step()
        for cycle, plateau in zip(cycles, plateaus, strict=True):
            cycle.step()
            plateau.step(1.0)
    pair.check()


def test_hooks_closures_and_subclasses():
    class Subclass(optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    def calls_and_value(kind):
        p, calls = nn.Parameter(torch.ones(())), []
        optimizer = kind([p], lr=0.25)
        optimizer.register_step_pre_hook(lambda *_: calls.append(p.item()))
        optimizer.register_step_post_hook(lambda *_: calls.append(p.item()))
        with torch.no_grad():
            calls.append(optimizer.step(lambda: (p * p).backward() or "loss"))
        return calls

    assert calls_and_value(optim.SGD) == calls_and_value(Subclass) == [1, 0.5, "loss"]


def test_zero_grad():
    pair = Pair("SGD").step()
    pair.ours.zero_grad(set_to_none=False)
    assert all((p.grad == 0).all() for p in pair.params)
    pair.ours.zero_grad()
    assert all(p.grad is None for p in pair.params)


class NoAddress(torch.Tensor):
    def data_ptr(self):
        raise AssertionError("a subclass was touched by address")


@every_rule
def test_tensor_subclasses_and_other_devices(name):
    pair = Pair(name, [nn.Parameter(torch.randn(4, 5).as_subclass(NoAddress)), *parameters()])
    pair.step(3, torch.randn_like).check()
    elsewhere = nn.Parameter(torch.empty(3, device="meta"))
    elsewhere.grad = torch.empty_like(elsewhere)
    getattr(optim, name)([elsewhere], **FULL[name]).step()
    assert elsewhere._version > 0


def test_a_compiled_step():
    pair = Pair("Adam")
    pair.ours.step = torch.compile(pair.ours.step, backend="eager")
    pair.step(3).check()


def test_two_threads_each_step_an_optimizer():
    pairs = [Pair("Adam", parameters(60_000, dtype=torch.float64)) for _ in range(2)]
    threads = [threading.Thread(target=pair.step, args=(20,)) for pair in pairs]
    for thread in threads:
        thread.start()
    for thread, pair in zip(threads, pairs, strict=True):
        thread.join()
        assert pair.ours.state[pair.params[0]]["step"] == 20
        pair.check()


WORKERS = """
import sys, torch
from ravine import optim

def descend(_=None):
    p = torch.zeros(300_000, requires_grad=True)
    p.grad = torch.ones_like(p)
    optimizer = optim.SGD([p], lr=1)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.zero_grad()
    return p.mean().item()

torch.set_num_threads(2)
assert descend() == -1 and "torch._dynamo" not in sys.modules
loader = torch.utils.data.DataLoader(
    range(4), num_workers=2, collate_fn=descend, multiprocessing_context="fork"
)
assert [value + descend() for value in loader] == [-2] * 4
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_steps_beside_and_inside_loader_workers():
    done = subprocess.run([sys.executable, "-c", WORKERS], capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
