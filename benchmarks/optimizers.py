"""First-order steps against torch's fastest mode, the memory's bandwidth, and a cold start.

With a GPU, the same steps are timed there too.
"""

import inspect
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks._harness import Result, race
from ravine import optim
from ravine.optim.first_order.newton_schulz import working_type

NAMES = ["SGD", "Adagrad", "Adadelta", "RMSprop", "Adam", "AdamW", "Adamax", "NAdam"]
MODELS = {
    "small model": [(128, 784), (128,), (64, 128), (64,), (10, 64), (10,)],
    "200 tensors": [(64, 64)] * 200,
    "25M": [(3072, 1024), (1024, 1024), (4096, 1024), (1024, 4096), (4096,), (1024,)] * 2,
}
MATRICES = [(2, 256, 256), (1, 1024, 256), (2, 512, 512), (4, 768, 3072), (1, 2048, 2048)]

COLD_START = """
import time, torch
params = [torch.ones(1000, 1000, requires_grad=True)]
params[0].grad = torch.ones(1000, 1000)
start = time.perf_counter()
from {library} import optim
optim.Adam(params).step()
print(time.perf_counter() - start)
"""

# Linux can reset the peak of resident memory, so the state and compilation are left out.
TEMPORARIES = """
import pathlib, torch
from benchmarks._harness import peak_megabytes
from {library} import optim

params = [torch.ones(25_000_000, requires_grad=True)]
params[0].grad = torch.ones(25_000_000)
optimizer = optim.NAdam(params)
optimizer.step()
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = peak_megabytes()
optimizer.step(), optimizer.step()
print(peak_megabytes() - before)
"""


def run(data: Path | None) -> Iterator[Result]:
    steps = []
    for model, shapes in MODELS.items():
        params = _parameters(shapes)
        for name in NAMES:
            step, *floor = _step(name, model, params)
            steps.append(step)
            yield from (step, *floor)
    ours = statistics.geometric_mean(step.ours for step in steps)
    theirs = statistics.geometric_mean(step.theirs for step in steps)
    yield Result("step, geometric mean of the 24", ours, "µs", "torch, fastest mode", theirs)
    yield from _muon()
    yield _sparse()
    yield _in_new_process("import and first Adam step", COLD_START, "s", repeats=3)
    if sys.platform == "linux":
        yield _in_new_process("NAdam's temporaries, 100 MB tensor", TEMPORARIES, "MB", repeats=1)
    if torch.cuda.is_available():
        yield from _on_gpu()


def _parameters(shapes: list[tuple[int, ...]], device: str = "cpu") -> list[torch.Tensor]:
    params = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def _peers(name: str, params: list[torch.Tensor]) -> dict[str, Callable[[], object]]:
    theirs = getattr(torch.optim, name)
    modes = [mode for mode in ("foreach", "fused") if mode in inspect.signature(theirs).parameters]
    peers = {f"torch, {mode}": theirs(params, **{mode: True}).step for mode in modes}
    return peers | {"torch, default": theirs(params).step}


def _step(name: str, model: str, params: list[torch.Tensor]) -> Iterator[Result]:
    ours, peers = getattr(optim, name)(params), _peers(name, params)
    ours.step()
    state = [value for each in ours.state.values() for value in each.values() if value.ndim]
    probes = _probes(params, state) if model == "25M" else {}
    times = race({"ours": ours.step} | peers | probes, seconds=0.15)
    best = min(peers, key=times.get)
    yield Result(f"{name} step, {model}", 1e6 * times["ours"], "µs", best, 1e6 * times[best])
    if probes:
        floor = min(times[probe] for probe in probes)
        yield Result("  the same", 1e6 * times["ours"], "µs", "memory floor", 1e6 * floor)


def _probes(params: list[torch.Tensor], state: list[torch.Tensor]) -> dict:
    """The step's traffic and no more: read g, and read and write θ and the state, once each."""
    weights, grads = [p.detach() for p in params], [p.grad for p in params]

    def together() -> None:
        for weight, grad in zip(weights, grads, strict=True):
            weight.add_(grad, alpha=1e-6)
        for tensor in state:
            tensor.mul_(1.0)

    def apart() -> None:
        for grad in grads:
            grad.sum()
        for tensor in weights + state:
            tensor.mul_(1.0)

    return {"together": together, "apart": apart}


def _muon() -> Iterator[Result]:
    square = torch.randn(1024, 1024).to(working_type(torch.empty(0)))
    rate = 2 * 1024**3 / race({"product": lambda: square @ square.T}, 0.3)["product"]
    for count, *shape in MATRICES:
        params = _parameters([tuple(shape)] * count)
        times = race({"ours": optim.Muon(params).step, "torch": torch.optim.Muon(params).step}, 0.3)
        what, ours = f"Muon step, {count} of {shape[0]} × {shape[1]}", 1e3 * times["ours"]
        yield Result(what, ours, "ms", "torch", 1e3 * times["torch"])
        floor = count * _newton_schulz_flops(*sorted(shape)) / rate
        yield Result("  the same", ours, "ms", f"FLOP floor, {rate / 1e9:.0f} GFLOP/s", 1e3 * floor)


def _newton_schulz_flops(short: int, long: int) -> int:
    """For five rounds, singly or in pairs, counting one triangle of each symmetric product."""
    one_round = 3 * short**2 * long + short**3
    return one_round + 2 * min(2 * one_round, one_round + 4 * short**3)


def _on_gpu() -> Iterator[Result]:
    def finished(step: Callable[[], object]) -> Callable[[], object]:
        return lambda: (step(), torch.cuda.synchronize())

    for model, shapes in MODELS.items():
        params = _parameters(shapes, "cuda")
        for name in NAMES:
            peers, kind = _peers(name, params), getattr(optim, name)
            ours = {"default": kind(params).step, "fused": kind(params, fused=True).step}
            times = race({key: finished(step) for key, step in (ours | peers).items()}, 0.3)
            best = min(peers, key=times.get)
            for mode in ours:
                what = f"{name} step on the GPU, {mode}, {model}"
                yield Result(what, 1e6 * times[mode], "µs", best, 1e6 * times[best])


def _sparse() -> Result:
    table = torch.nn.Embedding(500_000, 64, sparse=True)
    table(torch.randint(500_000, (4096,))).sum().backward()
    ours, theirs = optim.Adam(table.parameters()), torch.optim.SparseAdam(table.parameters())
    with torch.sparse.check_sparse_tensor_invariants(False):
        times = race({"ours": ours.step, "torch": theirs.step}, 0.3)
    what = "Adam step, 4,096 sparse rows of 500,000 × 64"
    return Result(what, 1e6 * times["ours"], "µs", "torch SparseAdam", 1e6 * times["torch"])


def _in_new_process(what: str, script: str, unit: str, repeats: int) -> Result:
    def measure(library: str) -> float:
        command = [sys.executable, "-c", script.format(library=library)]
        return statistics.median(float(subprocess.check_output(command)) for _ in range(repeats))

    return Result(what, measure("ravine"), unit, "torch", measure("torch"))
