"""Sampling, start-up, and a 500 MB corpus."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks._harness import Result, race
from ravine import text

_MEASURED_RUN = """
import sys, time
from benchmarks._harness import peak_megabytes
start = time.perf_counter()
from ravine import text
text.train(sys.argv[1], sys.argv[2], steps=1, size=96)
print(time.perf_counter() - start, peak_megabytes())
"""


@torch.inference_mode()
def torch_loop(model, length):
    """The same weights in the leanest loop that torch allows: no module calls, no one-hot."""
    layer, output = model.network.layers[0], model.network.output.tokens
    table, recurrent = layer.hx.weight + layer.hh.bias, layer.hh.weight
    h = c = torch.zeros(layer.hidden_size)
    token, tokens = model.vocabulary.start, []
    for _ in range(length):
        i, f, g, o = torch.addmv(table[token], recurrent, h).chunk(4)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        token = torch.multinomial(torch.addmv(output.bias, output.weight, h).softmax(0), 1).item()
        tokens.append(token)
    return model.vocabulary.decode(tokens)


def sampling(folder):
    for size in 144, 288, 480:
        model = text.train(out=folder / str(size), steps=2, size=size)
        calls = {"ours": lambda m=model: m.sample(length=2000)}
        times = race(calls | {"torch": lambda m=model: torch_loop(m, 2000)}, 0.6)
        ours, theirs = (1e6 * times[name] / 2000 for name in ("ours", "torch"))
        yield Result(f"sampling, LSTM of {size}", ours, "µs/token", "torch loop", theirs)


def large_corpus(folder):
    from pydoc_data.topics import topics

    page = "".join(topics.values()).encode()

    def measure(copies):
        with (folder / "corpus.txt").open("wb") as file:
            file.writelines([page] * copies)
        command = [
            sys.executable,
            "-c",
            _MEASURED_RUN,
            folder / "corpus.txt",
            folder / f"x{copies}",
        ]
        return map(float, subprocess.check_output(command).split())

    (_, usual), (seconds, peak) = measure(1), measure(500_000_000 // len(page) + 1)
    yield Result("500 MB corpus: import, read and first step", seconds, "s")
    yield Result("500 MB corpus: memory beyond a 0.5 MB one's", peak - usual, "MB", "the file", 500)


def start_up(folder):
    def seconds(*arguments):
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "ravine", *arguments], capture_output=True, check=True
        )
        return time.perf_counter() - start

    yield Result("ravine --help", min(seconds("--help") for _ in range(3)), "s")
    yield Result("ravine text sample", seconds("text", "sample", folder / "144"), "s")


def run(data):
    with tempfile.TemporaryDirectory() as folder:
        for part in sampling, start_up, large_corpus:
            yield from part(Path(folder))
