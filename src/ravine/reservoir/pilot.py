"""Choose a driven reservoir's settings by trying small ones on the opening of the data."""

import numpy as np

from ravine.reservoir import checks
from ravine.reservoir.core import Reservoir
from ravine.reservoir.driven import Driven, Position
from ravine.reservoir.moments import Gram, best_strength
from ravine.reservoir.search import Search, Settings, smaller
from ravine.reservoir.streaming import Scaling

DEFAULTS = {
    "input_scale": 0.3,
    "spectral_radius": 0.9,
    "leak_rate": 1.0,
    "bias": 0.5,
    "feedback_scale": 0.0,
}
NEARLY_LINEAR, NONLINEAR = {"input_scale": 0.03}, {"input_scale": 1.5}
RECENT_PAST = {"spectral_radius": 0.4}
LONG_MEMORY = {"spectral_radius": 0.99, "input_scale": 0.03, "bias": 0.05}
SLOW, SLOWER = ({"spectral_radius": 1.0, "leak_rate": leak} for leak in (0.3, 0.06))
FEEDBACK = {"feedback_scale": 0.2}  # of the input scale: more would crowd out the inputs
CLEARLY = 0.9  # the share of the error to which a change must cut it
FEWEST_ROWS = 112

Sequences = list[np.ndarray]


def choose(
    given: Settings, xs: Sequences, ys: Sequences, scalings: tuple[Scaling, ...], washouts: list[int]
) -> Settings:
    """`Reservoir`'s arguments: those `given`, with a value for each one that is "auto"."""
    units = int(np.clip(given["units"] // 4, 100, 200))

    def complete(settings: Settings) -> Settings:
        if not checks.is_auto(given["feedback_scale"]):
            return settings
        inputs = float(np.mean(settings["input_scale"])) * np.sqrt(xs[0].shape[1] / ys[0].shape[1])
        return settings | {"feedback_scale": settings["feedback_scale"] * inputs}

    def error(settings: Settings) -> float:
        model = Driven(Reservoir(**smaller(complete(settings), units)), *scalings)
        return _held_out_error(model, xs, ys, washouts)

    search = Search(given, DEFAULTS, xs[0].shape[1], error)
    if sum(max(len(x) - skipped, 0) for x, skipped in zip(xs, washouts, strict=True)) >= FEWEST_ROWS:
        if not search.attempt(NEARLY_LINEAR, CLEARLY):
            search.attempt(NONLINEAR, CLEARLY)
        if search.attempt(SLOW, CLEARLY):
            search.attempt(SLOWER, CLEARLY)
        elif not search.attempt(RECENT_PAST, CLEARLY):
            search.attempt(LONG_MEMORY, CLEARLY)
        if len(xs) == 1:
            search.attempt(FEEDBACK, CLEARLY)
    return complete(search.best)


def _held_out_error(model: Driven, xs: Sequences, ys: Sequences, washouts: list[int]) -> float:
    """Fit three quarters of the rows and predict the rest, as `predict` would."""
    (table,) = model.tables(xs, ys, model.rest, washouts)  # the opening fits in one chunk
    units, outputs, cut = model.network.units, model.outputs, len(table) * 3 // 4
    train, held = (Gram(table.shape[1] - 1 - outputs, outputs) for _ in range(2))
    train.add(table[:cut])
    held.add(table[cut:])
    weights = train.solve(best_strength([(train, held)]))
    if not model.fed_back or len(xs) > 1:
        return held.error(weights)
    start = Position(table[cut - 1, :units], table[cut - 1, -outputs:])
    closed = model.follow(weights, table[cut:, units : units + xs[0].shape[1]], start)
    return float(np.square(closed - table[cut:, -outputs:]).sum())
