"""How long forecasts take, from Python and from the command line, beside statsforecast's."""

import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks import _competitions
from benchmarks._competitions import Competition
from benchmarks._harness import Result, data_file
from ravine.forecast import Forecaster
from ravine.tables import read_table

STRIDES = {"M3 monthly": 12, "M3 quarterly": 4, "M4 hourly": 21}
PEER_SCRIPT = """
import sys, pandas as pd
from statsforecast.models import AutoETS
print(AutoETS(12).forecast(pd.read_csv(sys.argv[1]).iloc[:, 1].to_numpy(float), 12, level=[80, 95]))
"""


def run(data: Path | None) -> Iterator[Result]:
    for name, stride in STRIDES.items():
        with threadpool_limits(1):
            yield from _against_ets(name, _competitions.load(data, name).every(stride))
    yield _cold_start(data_file(data, "series/airline-passengers.csv"))
    with tempfile.TemporaryDirectory() as folder:
        yield from _large_files(Path(folder, "panel.csv"))


def _seconds(call: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def _against_ets(name: str, competition: Competition) -> Iterator[Result]:
    """On one core. Ravine's time includes its intervals; AutoETS is spared them."""
    from statsforecast.models import AutoETS

    pasts, season, horizon = competition.pasts, competition.seasons[0], competition.horizon

    def ours(data: object, season: int | str = season) -> None:
        Forecaster(season, n_jobs=1).fit(data).forecast(horizon)

    ours(pasts[0])
    AutoETS(season).forecast(pasts[0][: 3 * season], horizon)
    theirs = _seconds(lambda: [AutoETS(season).forecast(past, horizon) for past in pasts], 2)
    calls = {
        "in a panel": lambda: ours(pasts),
        "in a panel, finding the season": lambda: ours(pasts, "auto"),
        "a call each": lambda: [ours(past) for past in pasts],
    }
    for how, call in calls.items():
        each = [1e3 * seconds / len(pasts) for seconds in (_seconds(call, 2), theirs)]
        yield Result(f"{name}, a series {how}", each[0], "ms", "AutoETS", each[1])


def _cold_start(file: Path) -> Result:
    def process(*arguments: str) -> float:
        command = [sys.executable, "-c", *arguments, str(file)]
        return _seconds(partial(subprocess.run, command, check=True, capture_output=True), 2)

    ours = process("from ravine.cli import main; main()", "forecast")
    what = "ravine forecast on 144 values, start to exit"
    return Result(what, ours, "s", "AutoETS in a script", process(PEER_SCRIPT))


def _large_files(file: Path) -> Iterator[Result]:
    rng, months = np.random.default_rng(0), pd.date_range("2010-01-01", periods=100, freq="MS")
    for count in (300, 3000):
        y = 100 + rng.normal(size=(count, 100)).cumsum(1) + 5 * np.sin(np.arange(100) * np.pi / 6)
        names = np.repeat([f"item {number}" for number in range(count)], 100)
        frame = pd.DataFrame({"unique_id": names, "ds": np.tile(months, count), "y": y.ravel()})
        frame.round({"y": 3}).to_csv(file, index=False)
        ours, theirs = (_seconds(partial(read, file)) for read in (read_table, pd.read_csv))
        yield Result(f"reading {len(frame):,} rows", ours, "s", "pandas.read_csv", theirs)
        if count == 300:
            yield Result("  its peak memory", _peak_bytes(file) / file.stat().st_size, "× file")
    for n_jobs in (1, 2):
        forecaster = Forecaster(n_jobs=n_jobs)
        seconds = _seconds(lambda f=forecaster: f.fit(frame).forecast(12))
        yield Result(f"{count:,} monthly series with dates, n_jobs={n_jobs}", seconds, "s")


def _peak_bytes(file: Path) -> int:
    tracemalloc.start()
    read_table(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
