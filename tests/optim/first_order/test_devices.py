"""The routes that an accelerator takes: on CUDA if there is a GPU, and rehearsed on the CPU."""

import copy
import importlib.util

import pytest
import torch
from torch.testing import assert_close

from ravine import optim
from ravine.optim.first_order import codegen, devices, generated, lists
from tests.optim.first_order.pairs import FULL, VARIANTS, Pair, by_svd, every_rule, parameters

UNFUSED = ["Adadelta", "RMSprop", "Adamax", "NAdam"]
LOOSE = {"rtol": 2e-4, "atol": 2e-5}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    """The CPU loses its kernel and passes for an accelerator, with Triton's interpreter."""
    if request.param == "cpu":
        monkeypatch.setattr(codegen, "supports", lambda dtype: False)
        monkeypatch.setattr(devices, "KINDS", ("cpu",))
        monkeypatch.setattr(generated, "supports", lambda theta: True)
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    generated.kernel.cache_clear()
    return request.param


@pytest.fixture
def engines(monkeypatch):
    """Those chosen so far."""
    chosen, choose = [], devices.engine
    monkeypatch.setattr(devices, "engine", lambda *a: chosen.append(choose(*a)) or chosen[-1])
    return chosen


def sometimes(p):
    return torch.randn_like(p) if torch.rand(()) < 0.7 else None


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_the_default_is_torchs_fastest_mode(name, options, device, engines):
    params = parameters((), (7, 3), 100, device=device)
    Pair(name, params, **options or {"maximize": False}).step(3).step(5, sometimes).check(**LOOSE)
    fuses = name not in UNFUSED and devices._fuses(name.lower().rstrip("w"), params[0].device)
    assert fuses or name not in ("SGD", "Adam", "AdamW")
    assert set(engines) == {devices.fused if fuses else devices.foreach}


@pytest.mark.parametrize(
    ("mode", "engine"),
    [({"foreach": False}, None), ({"fused": False}, None), ({"foreach": True}, devices.foreach)],
)
def test_a_chosen_mode_is_kept(mode, engine, device, engines):
    Pair("Adam", parameters(5, device=device), **mode).step(4).check(**LOOSE)
    assert set(engines) == {engine}


@every_rule
def test_odd_gradients_and_state_from_torch(name, device):
    pair = Pair(name, parameters((4, 5), (3, 3), device=device)).step(3)
    pair.step(2, lambda p: torch.randn(p.mT.shape, device=device).mT).step(2).check(**LOOSE)
    ours, theirs = copy.deepcopy((pair.ours.state_dict(), pair.theirs.state_dict()))
    pair.ours.load_state_dict(theirs)
    pair.theirs.load_state_dict(ours)
    pair.step(3).check(**LOOSE)


def descend(make, device, dtype=torch.float32):
    torch.manual_seed(1)
    params = [torch.randn(size).to(device, dtype) for size in (3, 40, 2500)]
    optimizer = make(params)
    for _ in range(6):
        for p in params:
            grad = sometimes(torch.empty(p.shape))
            p.grad = None if grad is None else (grad * (grad > -1)).to(p)
        optimizer.step()
    return torch.cat(params).cpu()


OTHER_FORMS = {
    **{n: lambda p, n=n: getattr(optim, n)(p, **FULL[n], textbook=True) for n in FULL},
    **{
        f"keras.{n}": lambda p, n=n: getattr(optim.keras, n)(p, lr=0.1, clipnorm=9, clipvalue=0.2)
        for n in optim.keras.__all__
    },
}


@pytest.mark.parametrize("name", [name for name in OTHER_FORMS if name != "Adadelta"])
def test_forms_that_torch_lacks_run_on_lists(name, device, engines, monkeypatch):
    monkeypatch.setattr(lists, "_ELEMENTS", 1000)
    result = descend(OTHER_FORMS[name], device)
    assert set(engines) == {lists.run}
    monkeypatch.undo()
    assert_close(result, descend(OTHER_FORMS[name], "cpu"), **LOOSE)


def test_float16_survives_a_zero_gradient(device):
    p = torch.ones(70, dtype=torch.float16, device=device)
    optimizer, p.grad = optim.Adam([p]), torch.zeros_like(p)
    for _ in range(3):
        optimizer.step()
    assert (p == 1).all()


def test_muon(device, engines):
    params = [torch.zeros(shape, device=device) for shape in [(40, 70), (40, 70), (9,)]]
    optimizer = optim.Muon(params, lr=1, weight_decay=0, adjust_lr_fn="original")
    for p in params:
        p.grad = torch.randn_like(p)
    for _ in range(3):
        optimizer.step()
    for p in params[:2]:
        assert (p + 3 * by_svd(p.grad)).norm() < 0.1 * p.norm()
    assert_close(params[2], -3 * params[2].grad.sign(), **LOOSE)
    assert set(engines) == {devices.fused}


@needs_triton
@pytest.mark.parametrize(("name", "options"), [each for each in VARIANTS if each[0] in UNFUSED])
def test_the_generated_kernel(name, options, device, engines):
    pair = Pair(name, parameters((), (7, 3), 2049, device=device), **options, fused=True)
    pair.step(3).step(3, sometimes).check(**LOOSE)
    assert set(engines) == {generated.run}
    assert generated.kernel.cache_info().currsize == 1


@needs_triton
@pytest.mark.filterwarnings("ignore:invalid value")  # the interpreter's 0/0, which is then dropped
@pytest.mark.parametrize("textbook", [False, True])
def test_the_generated_kernel_in_float16(textbook, device, monkeypatch):
    def make(params):
        return optim.Adamax(params, lr=0.1, fused=True, textbook=textbook)

    result = descend(make, device, torch.float16)
    monkeypatch.undo()
    assert_close(result, descend(make, "cpu", torch.float16), rtol=0, atol=5e-3)


@needs_triton
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*zip(UNFUSED, [torch.bfloat16, torch.float16] + [torch.float32] * 2, strict=True)],
)
def test_the_generated_kernel_compiles_for_a_gpu(name, dtype, monkeypatch, tmp_path):
    import triton
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    pair = Pair(name, parameters(3, dtype=dtype)).step()
    recipe, (p,) = pair.ours._recipe(pair.ours.param_groups[0]), pair.params
    columns = [[p], [p.grad], *([pair.ours.state[p][key]] for key in recipe.state)]
    kernel = generated.kernel.__wrapped__(generated.write(recipe, columns)[0])
    types = dict.fromkeys(kernel.arg_names, "fp32")
    types |= {"chunks": "*i64", "addresses": "*i64", "tensors": "i32"}
    source, target = triton.compiler.ASTSource(kernel, types), GPUTarget("cuda", 80, 32)
    binary = triton.compile(source, target, {"enable_fp_fusion": True})
    assert binary.asm["cubin"]


@needs_gpu
@pytest.mark.filterwarnings("ignore")
def test_a_cuda_graph_needs_capturable():
    pair = Pair("RMSprop", parameters(5, device="cuda")).step(3)
    with pytest.raises(RuntimeError, match="capturable"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        pair.ours.step()
