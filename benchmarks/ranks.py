"""Hessian-free on two one-thread ranks against one, and what its messages predict for more."""

import copy
import subprocess
import sys
import time

import torch
import torch.distributed as dist

import ravine
from benchmarks import _autoencoder as autoencoder
from benchmarks._harness import Result
from ravine import ranks

STEPS, EXAMPLES = 10, 10_000
BANDWIDTH, LATENCY = 1.25e9, 50e-6  # of the network that the prediction assumes: 10 Gbit/s


def steps(model, x):
    """Seconds a step on a copy, at a fixed CG depth so that every run does the same work."""
    model = copy.deepcopy(model)
    optimizer = ravine.optim.HessianFree(model.parameters(), max_cg_iterations=5)
    objective = ravine.Objective(model, autoencoder.loss_fn, [(x, x)])
    start = time.perf_counter()
    for _ in range(STEPS):
        optimizer.step(objective)
    return (time.perf_counter() - start) / STEPS


def be_a_rank():
    ranks.join()
    model, x = autoencoder.network(), torch.rand(EXAMPLES, autoencoder.SIZES[0])
    own = x[ranks.index() :: 2].clone()
    steps(model, own)  # each size runs once untimed, to load the kernels and map the memory
    sizes, all_reduce = [], dist.all_reduce
    dist.all_reduce = lambda tensor: (sizes.append(tensor.nbytes), all_reduce(tensor))
    two = steps(model, own)
    if ranks.index() == 0:
        with ranks.alone():
            _, one, _, fixed = (steps(model, each) for each in (x, x, x[:16], x[:16]))
        print(one, two, fixed, sum(sizes) / STEPS, len(sizes) / STEPS)


def run(data):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    ]
    output = subprocess.check_output(
        [*launch, "--nproc-per-node", "2", "-m", __name__], stderr=subprocess.DEVNULL
    )
    one, two, fixed, sent, messages = map(float, output.split())
    yield Result("Hessian-free step on two ranks", two, "s", "one rank", one)
    yield Result("summed over ranks in a step", sent / 1e6, "MB")
    yield Result("messages in a step", messages, "")
    yield Result("work that every rank repeats", fixed, "s")
    for count in 8, 64:  # a ring all-reduce sends each byte about twice, in 2(n − 1) hops
        talk = 2 * (count - 1) * (sent / count / BANDWIDTH + messages * LATENCY)
        for scale in 1, 100:
            work = scale * (one - fixed)
            what = f"predicted step on {count} ranks, {scale * EXAMPLES:,} examples"
            yield Result(what, fixed + work / count + talk, "s", "one rank", fixed + work)


if __name__ == "__main__":
    be_a_rank()
