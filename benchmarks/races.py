"""`ravine compare` from the command line: its overhead, its time, and who wins each problem."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks._harness import Result, data_file

SECONDS = {"pinn": 60, "digits": 30, "autoencoder": 60, "bag-of-words": 30}
SECONDS |= {"characters": 60, "temporal-order": 60}


def command(problem: str, seconds: float, *options: str) -> tuple[dict, float]:
    """The results, and the seconds from start to exit, with the report drawn."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = problem, "--seconds", str(seconds), "--json", "--out", f"{folder}/report.html"
        start = time.perf_counter()
        output = subprocess.check_output(
            [sys.executable, "-m", "ravine", "compare", *arguments, *options],
            stderr=subprocess.DEVNULL,
        )
    return json.loads(output), time.perf_counter() - start


def race(problem: str, seconds: float, *options: str) -> Iterator[Result]:
    results, whole = command(problem, seconds, *options)
    name = Path(problem).stem
    yield Result(f"{name}: start to exit", whole, "s", "--seconds", seconds)
    yield Result(f"{name}: overhead", 100 * results["overhead"], "%")
    for each in results["results"]:
        if each["loss"] is not None:
            yield Result(f"{name}: {each['optimizer']}", each["loss"], "loss")


def run(data: Path | None) -> Iterator[Result]:
    for problem, seconds in SECONDS.items():
        yield from race(problem, seconds)
    table = data_file(data, "tables/airfoil_self_noise.dat")
    yield from race(str(table), 30, "--target", "TARGET")
