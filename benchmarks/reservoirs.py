"""Echo state networks: speed beside ReservoirPy and rclib, memory, and accuracy by default."""

import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import _reservoir_peers as peers
from benchmarks._harness import Result, data_file
from benchmarks._series import LORENZ_EXPONENT, lorenz, mackey_glass, narma10
from ravine.reservoir import ESNClassifier, ESNGenerator, ESNRegressor, Reservoir

SIZES, STEPS = (100, 200, 500, 1000, 2000), 20_000
SEEDS = range(100, 105)  # none of these was used in choosing the defaults
GIVEN = {
    "spectral_radius": peers.RADIUS,
    "input_scale": peers.INPUT_SCALE,
    "bias": peers.BIAS,
    "leak_rate": 1.0,
    "feedback_scale": 0.0,
    "ridge": peers.RIDGE,
    "washout": peers.WASHOUT,
}

Calls = dict[str, Callable[[], object]]


def run(data: Path | None) -> Iterator[Result]:
    yield from speed()
    yield from memory()
    yield from narma()
    yield from chaos()
    yield from vowels(data)


def speed() -> Iterator[Result]:
    u, y = narma10(STEPS + 5000, SEEDS[0])
    x, y = (u - u.mean()) / u.std(), y[:, None]
    for fit in (*peers.FITS.values(), _fit):
        fit(100, x[:3000], y[:3000])  # imports and compilation
    results: dict[str, list[Result]] = {}
    for units in SIZES:
        for what, result in [*_runs(units, x[:STEPS]), *_fits(units, x, y)]:
            results.setdefault(what, []).append(result)
            yield result
    for what, each in results.items():
        ratio = statistics.geometric_mean(result.ratio for result in each)
        yield Result(f"{what}: geometric mean of the ratios", ratio, "x")


def _fit(units: int, x: np.ndarray, y: np.ndarray, **settings) -> peers.Predict:
    return ESNRegressor(units, **settings).fit(x, y).predict


def _runs(units: int, x: np.ndarray) -> Iterator[tuple[str, Result]]:
    ours = {
        "run": partial(Reservoir(units).run, x),
        "run, random topology": partial(Reservoir(units, topology="random").run, x),
        "predict": partial(_fit(units, x[:500], x[:500], **GIVEN), x),
    }
    for call in ours.values():
        call()
    peer, times = _beside_fastest(ours, peers.runs(units, x))
    for what in ours:
        yield what, Result(f"{what}, {units} units", times[what], "ms", peer, times[peer])


def _fits(units: int, x: np.ndarray, y: np.ndarray) -> Iterator[tuple[str, Result]]:
    """A fit includes drawing the reservoir. Each is scored on the steps that follow."""
    ours = {"fit, settings given": partial(_fit, **GIVEN), "fit, settings searched": _fit}
    models = {}

    def calls(fits: dict) -> Calls:
        def call(name: str) -> None:
            models[name] = fits[name](units, x[:STEPS], y[:STEPS])

        return {name: partial(call, name) for name in fits}

    peer, times = _beside_fastest(calls(ours), calls(peers.FITS))
    errors = {name: _nmse(models[name](x[STEPS:]), y[STEPS:]) for name in [*ours, peer]}
    for what in ours:
        label = f"{what}, {units} units"
        yield what, Result(label, times[what], "ms", peer, times[peer])
        yield f"NMSE of {what}", Result(label, errors[what], "NMSE", peer, errors[peer])


def _beside_fastest(ours: Calls, theirs: Calls) -> tuple[str, dict[str, float]]:
    """The fastest peer, and median milliseconds. Calls take seconds, so slow peers run once."""
    times = {name: [_milliseconds(call)] for name, call in theirs.items()}
    close = {name: theirs[name] for name in theirs if times[name][0] < 1.3 * min(times.values())[0]}
    for calls in ours, close | ours, close | ours:
        for name, call in calls.items():
            times.setdefault(name, []).append(_milliseconds(call))
    medians = {name: statistics.median(each) for name, each in times.items()}
    return min(close, key=medians.get), medians


def _milliseconds(call: Callable[[], object]) -> float:
    time.sleep(0.1)  # the last library's threads spin for a while
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def _nmse(predicted: np.ndarray, y: np.ndarray) -> float:
    return float(np.mean((predicted - y) ** 2) / y.var())


def memory() -> Iterator[Result]:
    x = np.random.default_rng(0).uniform(-1, 1, (10_000_000, 1))
    y = x[:, 0] * np.roll(x[:, 0], 2)
    ESNRegressor(100, random_state=0).fit(x[:3000], y[:3000])
    for steps in 1_000_000, 10_000_000:
        tracemalloc.start()
        ESNRegressor(100, random_state=0).fit(x[:steps], y[:steps])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield Result(f"peak memory of a fit, 100 units, {steps:,} steps", peak / 1e6, "MB")


def _median_and_worst(what: str, unit: str, ours: list, *peer, higher=False) -> Iterator[Result]:
    yield Result(f"{what}, median", statistics.median(ours), unit, *peer, higher_is_better=higher)
    yield Result(f"{what}, worst seed", min(ours) if higher else max(ours), unit)


def narma() -> Iterator[Result]:
    ours, open_loop, theirs = [], [], []
    for seed in SEEDS:
        u, y = narma10(8000, seed)
        x, y = (u - u.mean()) / u.std(), y[:, None]
        for errors, fit, inputs in (
            (ours, partial(_fit, random_state=seed), u),
            (open_loop, partial(_fit, random_state=seed, feedback_scale=0), u),
            (theirs, peers.fit_reservoirpy, x),
        ):
            errors.append(_nmse(fit(400, inputs[:4000], y[:4000])(inputs[4000:]), y[4000:]))
    peer = "ReservoirPy, tuned", statistics.median(theirs)
    yield from _median_and_worst("NARMA10, 400 units", "NMSE", ours, *peer)
    yield Result("NARMA10 without feedback, median", statistics.median(open_loop), "NMSE", *peer)


def chaos() -> Iterator[Result]:
    """Each model goes on from many later histories, which it was not trained on."""
    errors, valid, peer_valid = [], [], []
    for seed in SEEDS:
        series = mackey_glass(9000, seed)
        model, origins = ESNGenerator(1000, random_state=seed).fit(series[:3000]), range(50)
        ends = [4000 + 95 * origin for origin in origins]
        misses = [
            model.generate(84, history=series[e - 1000 : e])[-1] - series[e + 83] for e in ends
        ]
        errors.append(np.log10(np.mean(np.square(misses)) / series.var()) / 2)

        series = lorenz(12_000, seed)
        valid.append(
            _valid_time(ESNGenerator(random_state=seed).fit(series[:5000]).generate, series)
        )
        peer_valid.append(_valid_time(peers.generator_resdag(series[:5000], seed), series))
    yield from _median_and_worst("Mackey-Glass 17, NRMSE at step 84", "log10", errors)
    peer = "resdag", statistics.median(peer_valid)
    yield from _median_and_worst("Lorenz, valid time", "Lyapunov", valid, *peer, higher=True)


def _valid_time(generate: Callable, series: np.ndarray, steps: int = 2000) -> float:
    """The median time until the error passes 0.4 of the attractor's root mean square radius."""
    times = []
    for end in range(5000, 10_000, 1000):
        path = generate(steps, history=series[end - 500 : end])
        errors = np.square(path - series[end : end + steps]).sum(axis=1) / series.var(axis=0).sum()
        times.append(np.argmax(np.append(errors > 0.4**2, True)) * 0.02 * LORENZ_EXPONENT)
    return statistics.median(times)


def vowels(data: Path | None) -> Iterator[Result]:
    train, test = (_utterances(data_file(data, f"series/ae.{part}")) for part in ("train", "test"))
    labels, truth = (np.repeat(range(9), n) for n in (30, [31, 35, 88, 44, 29, 24, 40, 50, 29]))
    models = (ESNClassifier(random_state=seed).fit(train, labels) for seed in range(100, 120))
    ours = [100 * model.score(test, truth) for model in models]
    guesses = (peers.classify_reservoirpy(train, labels, test, seed) for seed in SEEDS)
    theirs = statistics.median(100 * np.mean(each == truth) for each in guesses)
    yield from _median_and_worst("Japanese vowels", "%", ours, "ReservoirPy", theirs, higher=True)


def _utterances(path: Path) -> list[np.ndarray]:
    rows = np.loadtxt(path)
    ends = np.flatnonzero((rows == 1).all(axis=1))
    return [each[:-1] for each in np.split(rows, ends + 1)[:-1]]
