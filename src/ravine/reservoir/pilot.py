"""Choose a driven reservoir's settings by trying small ones on the opening of the data."""

import numpy as np

from ravine.reservoir import checks
from ravine.reservoir.core import Reservoir
from ravine.reservoir.driven import SETTLING_WINDOW, Driven, Position
from ravine.reservoir.moments import Gram, best_strength, leave_each_out
from ravine.reservoir.search import Search, Settings, smaller
from ravine.reservoir.streaming import Scaling, product

DEFAULTS = {
    "input_scale": 0.3,
    "spectral_radius": 0.9,
    "leak_rate": 1.0,
    "bias": 0.5,
    "feedback_scale": 0.0,
}
NEARLY_LINEAR, NONLINEAR = {"input_scale": 0.03}, {"input_scale": 1.5}
RECENT_PAST = {"spectral_radius": 0.4}
LONG_MEMORY = {"spectral_radius": 0.99, "leak_rate": 1.0, "input_scale": 0.03, "bias": 0.05}
SLOW, SLOWER = ({"spectral_radius": 1.0, "leak_rate": leak} for leak in (0.3, 0.06))
FEEDBACK = {"feedback_scale": 0.2}  # of the input scale: more would crowd out the inputs
LATCH = {"feedback_scale": 1.0, "input_scale": 1.5, "spectral_radius": 0.4, "leak_rate": 1.0}
CLEARLY = 0.9  # the share of the error to which a change must cut it
BY_FAR = 0.6  # the same for feedback, as a loop is less forgiving
NEGLIGIBLE, POOR = 1e-8, 0.5  # shares of the targets' variance
FEWEST_ROWS = 112

Sequences = list[np.ndarray]


def choose(
    given: Settings,
    xs: Sequences,
    ys: Sequences,
    scalings: tuple[Scaling, ...],
    washouts: list[int],
) -> Settings:
    """`Reservoir`'s arguments: those `given`, with a value for each one that is "auto"."""
    units = int(np.clip(given["units"] // 2, 100, 200))

    def complete(settings: Settings) -> Settings:
        if not checks.is_auto(given["feedback_scale"]):
            return settings
        inputs = float(np.mean(settings["input_scale"])) * np.sqrt(xs[0].shape[1] / ys[0].shape[1])
        return settings | {"feedback_scale": settings["feedback_scale"] * inputs}

    def error(settings: Settings) -> float:
        model = Driven(Reservoir(**smaller(complete(settings), units)), *scalings)
        return _held_out_error(model, xs, ys, washouts)

    search = Search(given, DEFAULTS, xs[0].shape[1], error)
    if (
        sum(max(len(x) - skipped, 0) for x, skipped in zip(xs, washouts, strict=True))
        >= FEWEST_ROWS
    ):
        _explore(search, may_feed_back=len(xs) == 1)
    return complete(search.best)


def _explore(search: Search, may_feed_back: bool) -> None:
    """Where one change has helped, its opposite is not tried."""
    if not search.attempt(NEARLY_LINEAR, CLEARLY):
        search.attempt(NONLINEAR, CLEARLY)
    if slow := search.attempt(SLOW, CLEARLY):
        search.attempt(SLOWER, CLEARLY)
    settled = slow or search.attempt(RECENT_PAST, CLEARLY)
    fed_back = may_feed_back and search.attempt(FEEDBACK, BY_FAR)
    may_need_memory = not (settled or fed_back) or search.least > POOR
    if may_need_memory and search.attempt(LONG_MEMORY, CLEARLY) and may_feed_back:
        search.attempt(FEEDBACK, BY_FAR)
    if slow and may_feed_back:  # perhaps the output holds a state for longer than any reservoir
        search.attempt(LATCH, BY_FAR)


def _held_out_error(model: Driven, xs: Sequences, ys: Sequences, washouts: list[int]) -> float:
    """Predict each quarter of the rows from the others, as `predict` would.

    The four mean squared errors are averaged geometrically, so that no one spike decides.
    """
    (table,) = model.tables(xs, ys, model.rest, washouts)  # the opening fits in one chunk
    features, y = table.shape[1] - 1 - model.outputs, table[:, -model.outputs :]
    quarters = [slice(len(table) * k // 4, len(table) * (k + 1) // 4) for k in range(4)]
    parts = [Gram(features, model.outputs) for _ in quarters]
    for part, rows in zip(parts, quarters, strict=True):
        part.add(table[rows])
    splits = leave_each_out(parts)
    strength, errors = best_strength(splits[-1:], within=1.25), []
    for (train, _), rows in zip(splits, quarters, strict=True):
        weights = train.solve(strength)
        if model.fed_back and len(xs) == 1:
            predicted = _closed(model, weights, table, rows)
        else:
            predicted = product(table[rows], np.vstack([weights, np.zeros((model.outputs,) * 2)]))
        errors.append(np.square(predicted - y[rows]).mean() + NEGLIGIBLE)
    return float(np.exp(np.log(errors).mean()))


def _closed(model: Driven, weights: np.ndarray, table: np.ndarray, rows: slice) -> np.ndarray:
    """From rest, some way back: a loop that cannot find its place from there is of no use."""
    units, early = model.network.units, max(rows.start - SETTLING_WINDOW, 0)
    start = model.rest if rows.start else Position(table[0, :units], table[0, -model.outputs :])
    x = table[early + (not rows.start) : rows.stop, units : units + len(model.x.mean)]
    y = np.vstack([start.output, model.follow(weights, x, start)])
    return y[rows.start - rows.stop :]
