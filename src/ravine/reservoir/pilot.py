"""Choose a driven reservoir's settings by trying small ones on the opening of the data."""

from typing import Any

import numpy as np

from ravine.reservoir import checks
from ravine.reservoir.core import Reservoir
from ravine.reservoir.driven import Driven, Position
from ravine.reservoir.moments import Gram, best_strength
from ravine.reservoir.streaming import Scaling

DEFAULTS = {"input_scale": 0.3, "spectral_radius": 0.9, "leak_rate": 1.0, "feedback_scale": 0.0}
# Each change is tried on the best settings so far, and kept if it cuts the error to this share.
TRIALS: list[tuple[dict[str, float], float]] = [
    ({"input_scale": 0.03}, 0.9),  # nearly linear, with a long memory
    ({"input_scale": 1.5}, 0.9),  # strongly nonlinear
    ({"spectral_radius": 0.4}, 0.9),  # the recent past alone
    ({"spectral_radius": 1.0, "leak_rate": 0.3}, 0.9),  # slow signals
    ({"spectral_radius": 1.0, "leak_rate": 0.06}, 0.9),
    ({"feedback_scale": 1.0}, 0.5),  # outputs with dynamics of their own
]
FEWEST_ROWS = 256


def choose(
    settings: dict[str, Any],
    xs: list[np.ndarray],
    ys: list[np.ndarray],
    scalings: tuple[Scaling, Scaling],
    washouts: list[int],
) -> dict[str, Any]:
    """`Reservoir`'s arguments: `settings`, with a value for each one that is "auto"."""
    best = {name: value for name, value in DEFAULTS.items() if checks.is_auto(settings[name])}

    def complete(choices: dict[str, float]) -> dict[str, Any]:
        full = settings | choices
        if "input_scale" in choices:  # so that many channels drive a unit no harder than one
            full["input_scale"] /= np.sqrt(xs[0].shape[1])
        if "feedback_scale" in choices:
            full["feedback_scale"] *= choices.get("input_scale", 0.1) / np.sqrt(ys[0].shape[1])
        return full

    def error(choices: dict[str, float]) -> float:
        model = Driven(Reservoir(**smaller(complete(choices))), *scalings)
        return _held_out_error(model, xs, ys, washouts)

    rows = [max(len(x) - washout, 0) for x, washout in zip(xs, washouts, strict=True)]
    if not best or sum(rows) < FEWEST_ROWS * 7 // 8:
        return complete(best)
    least = error(best)
    for change, share in TRIALS:
        trial = best | {name: value for name, value in change.items() if name in best}
        if trial == best or (trial.get("feedback_scale") and len(xs) > 1):
            continue
        if (found := error(trial)) < share * least:
            best, least = trial, found
    return complete(best)


def smaller(settings: dict[str, Any]) -> dict[str, Any]:
    """A fifth of the units, within bounds. A fixed seed leaves the choice to the data alone."""
    if not isinstance(settings["topology"], str) or np.ndim(settings["leak_rate"]):
        return settings
    units = checks.integer("units", settings["units"], 1)
    return settings | {"units": min(units, int(np.clip(units // 5, 100, 200))), "random_state": 0}


def _held_out_error(
    model: Driven, xs: list[np.ndarray], ys: list[np.ndarray], washouts: list[int]
) -> float:
    """Fit three quarters of the rows and predict the rest, as `predict` would."""
    table = np.concatenate([each.copy() for each in model.tables(xs, ys, model.rest, washouts)])
    units, outputs, cut = model.network.units, model.outputs, len(table) * 3 // 4
    train, held = (Gram(table.shape[1] - 1 - outputs, outputs) for _ in range(2))
    train.add(table[:cut])
    held.add(table[cut:])
    weights = train.solve(best_strength([(train, held)]))
    if not model.fed_back or len(xs) > 1:
        return held.error(weights)
    start = Position(table[cut - 1, :units], table[cut - 1, -outputs:])
    closed = model.close_loop(weights, table[cut:, units : units + xs[0].shape[1]], start)
    return float(np.square(closed - table[cut:, -outputs:]).sum())
