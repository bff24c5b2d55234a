"""The eight optimizers against torch's own, with `foreach=False`."""

import copy
import inspect
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from ravine import optim

NAMES = ["SGD", "Adagrad", "Adadelta", "RMSprop", "Adam", "AdamW", "Adamax", "NAdam"]
# With every kind of state in use. Large rates magnify mistakes.
FULL = {name: {"lr": 0.1} for name in NAMES} | {
    "SGD": {"lr": 0.1, "momentum": 0.9},
    "RMSprop": {"lr": 0.1, "momentum": 0.5, "centered": True},
    "Adam": {"lr": 0.1, "amsgrad": True},
}
VARIANTS = [
    *((name, {}) for name in NAMES),
    *((name, FULL[name] | {"weight_decay": 0.2, "maximize": True}) for name in NAMES),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "lr": 1}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.1}),
    ("Adadelta", {"rho": 0.5, "eps": 0.1}),
    ("RMSprop", {"alpha": 0.5, "eps": 0.1}),
    ("Adam", {"betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 3, "decoupled_weight_decay": True}),
    ("Adamax", {"betas": (0.5, 0.6), "eps": 0.1}),
    ("NAdam", {"momentum_decay": 0.5, "weight_decay": 3, "decoupled_weight_decay": True}),
]
every_rule = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(autouse=True)
def seed_and_two_threads():
    torch.manual_seed(0)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def parameters(*shapes, dtype=torch.float32):
    return [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes or [(5, 7), (3,)]]


class Pair:
    """Ours and torch's, on equal parameters."""

    def __init__(self, name, params=None, **options):
        options = options or FULL[name]
        self.params = params or parameters()
        self.twins = [nn.Parameter(p.detach().clone()) for p in self.params]
        self.ours = getattr(optim, name)(self.params, **options)
        plain = {k: v for k, v in options.items() if k not in ("fused", "foreach", "capturable")}
        self.theirs = getattr(torch.optim, name)(self.twins, **plain, foreach=False)

    def step(self, count=1, gradient=lambda p: torch.randn(p.shape, dtype=p.dtype)):
        for _ in range(count):
            for p, twin in zip(self.params, self.twins, strict=True):
                p.grad = gradient(p)
                twin.grad = None if p.grad is None else p.grad.clone()
            self.ours.step()
            self.theirs.step()
        return self

    def check(self, **tolerances):
        if not tolerances and self.params[0].dtype == torch.float64:
            tolerances = {"rtol": 1e-11, "atol": 1e-12}
        assert_close(self.params, self.twins, **tolerances)
        ours, theirs = self.ours.state_dict()["state"], self.theirs.state_dict()["state"]
        assert_close(ours, theirs, **tolerances)


@every_rule
def test_signature_defaults_and_groups_are_torchs(name):
    ours, theirs = getattr(optim, name), getattr(torch.optim, name)
    *shared, extra = inspect.signature(ours).parameters.values()
    assert shared == list(inspect.signature(theirs).parameters.values())
    assert extra.name == "textbook"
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


def test_the_state_follows_a_change_of_type():
    pair = Pair("Adam").step(3)
    for p in pair.params + pair.twins:
        p.data = p.data.double()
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


def _sparse_gradient(rows):
    def gradient(p):
        if p.shape[0] != 6:
            return torch.randn_like(p)
        values = torch.randn(len(rows), *p.shape[1:], dtype=p.dtype)
        index = torch.tensor([rows], dtype=torch.long)
        return torch.sparse_coo_tensor(index, values, p.shape, check_invariants=True)

    return gradient


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {}), ("SGD", {"momentum": 0.9, "nesterov": True}), ("Adagrad", {"lr_decay": 0.1})],
)
def test_sparse_gradients_that_torch_accepts(name, options):
    pair = Pair(name, parameters((6, 4), (3, 4)), lr=0.1, **options)
    for rows in ([1, 1, 3], [0, 3], [], [5, 1]):
        pair.step(1, _sparse_gradient(rows))
    assert_close(pair.params, pair.twins)


@every_rule
def test_sparse_gradients_move_only_their_rows(name):
    model = nn.Sequential(nn.Embedding(6, 4, sparse=True), nn.Linear(4, 2))
    dense = copy.deepcopy(model)
    dense[0].sparse = False
    start, options = model[0].weight.clone(), FULL[name] | {"weight_decay": 0.1}
    for each, module in [(model, optim), (dense, torch.optim)]:
        optimizer = getattr(module, name)(each.parameters(), **options)
        for _ in range(4):
            optimizer.zero_grad()
            each(torch.tensor([1, 1, 3])).square().sum().backward()
            optimizer.step()
    assert_close(model[0].weight[[1, 3]], dense[0].weight[[1, 3]])
    assert_close(model[1].state_dict(), dense[1].state_dict())
    assert torch.equal(model[0].weight[[0, 2, 4, 5]], start[[0, 2, 4, 5]])


def test_a_gradient_that_is_sparse_in_every_axis():
    p = nn.Parameter(torch.zeros(3, 3))
    optimizer = optim.Adam([p], lr=1)
    for grad in (torch.eye(3), torch.zeros(3, 3)):
        p.grad = grad.to_sparse()
        optimizer.step()
    assert_close(p, -torch.eye(3))
