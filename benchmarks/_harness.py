"""Timing and reporting that the benchmarks share."""

import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Result:
    """One figure of ravine's beside a peer's. The ratio is above 1 where ravine is better."""

    what: str
    ours: float
    unit: str
    peer: str = ""
    theirs: float | None = None
    higher_is_better: bool = False

    @property
    def ratio(self) -> float | None:
        if not self.theirs or not self.ours:
            return None
        return self.ours / self.theirs if self.higher_is_better else self.theirs / self.ours

    def __str__(self) -> str:
        line = f"{self.what:<58} {self.ours:>10.4g} {self.unit:<9}"
        if self.theirs is not None:
            line += f" {self.peer:<28} {self.theirs:>10.4g}"
        return line if self.ratio is None else f"{line} {self.ratio:>9.2f}x"


def race(calls: dict[str, Callable[[], object]], seconds: float = 0.5) -> dict[str, float]:
    """Each call's median time. They take turns, so that drift in the machine hits all alike."""
    rounds = 3
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            deadline = time.perf_counter() + seconds / rounds
            while (start := time.perf_counter()) < deadline:
                call()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def peak_megabytes() -> float:
    """Of this process, on Linux. getrusage's peak would include its parent's."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def data_file(data: Path | None, name: str) -> Path:
    """A public data set under --data. Without it, the rest of the benchmark is skipped."""
    if data is None or not (data / name).exists():
        raise FileNotFoundError(f"needs {name} under --data")
    return data / name
