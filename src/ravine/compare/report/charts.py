"""Curves of the loss, of its sensitivity to the rate, and of Hessian-free's inner workings."""

from collections.abc import Iterator

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from ravine.compare.report.style import Pen, pens
from ravine.compare.results import Results, Standing

_DEEPEST = 1e-14


def charts(results: Results) -> Iterator[tuple[str, str, Figure, list[str]]]:
    """Each chart's title, its caption, its picture and the optimizers in it."""
    ran = [each for each in results.results if each.loss is not None]
    tuned = [each for each in results.results if any(loss is not None for _, loss in each.trials)]
    damped = [each for each in ran if each.runs[0].damping]
    band = "Lowest so far: the median start, and their range."
    kinds = [
        ("Loss against time", band, ran, lambda ax: draw_curves(ax, results, ran, "seconds")),
        (
            "Loss against steps",
            "The same runs. Steps differ in cost.",
            ran,
            lambda ax: draw_curves(ax, results, ran, "steps"),
        ),
        (
            "Sensitivity to the learning rate",
            "Short tuning runs. Crosses mark rates that diverged, or failed a whole run.",
            tuned,
            lambda ax: _draw_rates(ax, results, tuned),
        ),
        (
            "Hessian-free: damping",
            "λ at each step from the first start.",
            damped,
            lambda ax: _draw_steps(ax, results, damped, "damping"),
        ),
        (
            "Hessian-free: CG iterations",
            "Curvature products at each step.",
            damped,
            lambda ax: _draw_steps(ax, results, damped, "cg_iterations"),
        ),
    ]
    for title, caption, shown, draw in kinds:
        if shown:
            figure = Figure((4.8, 3.6))
            draw(figure.add_axes((0.18, 0.14, 0.77, 0.83)))
            yield title, caption, figure, [each.optimizer for each in shown]


def draw_curves(ax: Axes, results: Results, shown: list[Standing], along: str) -> None:
    styles, levels = pens(results), []
    for each in reversed(shown):
        runs = [run for run in each.runs if not run.failure]
        x = np.unique(np.concatenate([getattr(run, along)[1:] for run in runs]))
        losses = [
            np.minimum.accumulate(run.losses)[np.searchsorted(getattr(run, along), x, "right") - 1]
            for run in runs
        ]
        low, middle, high = np.quantile(
            _floored(losses, results), [0, 0.5, 1], axis=0, method="higher"
        )
        ax.fill_between(x, low, high, color=styles[each.optimizer].colour, alpha=0.1, linewidth=0)
        ax.plot(x, middle, label=each.optimizer, **styles[each.optimizer].options())
        levels += [low[-1], high[0]]
    ax.set(xlabel=along, ylabel=results.metric)
    _scale(ax.yaxis, levels)
    if 0 < min(levels) < _DEEPEST * max(levels):  # exact solutions would flatten all the rest
        ax.set_ylim(_DEEPEST * max(levels), 3 * max(levels))
    early = (
        np.median([each.seconds_to_target or np.inf for each in shown[:3]])
        < results.run_seconds / 20
    )
    if along == "steps" or early:
        _scale(ax.xaxis, [1, 100])


def _draw_rates(ax: Axes, results: Results, shown: list[Standing]) -> None:
    styles, levels = pens(results), []
    for each in reversed(shown):
        pen: Pen = styles[each.optimizer]
        rates, losses = zip(
            *((lr, loss) for lr, loss in each.trials if loss is not None), strict=True
        )
        ax.plot(rates, _floored(losses, results), marker="o", markersize=3.5, **pen.options())
        failed = [lr for lr, loss in each.trials if loss is None]
        ax.plot(
            failed, [0.98] * len(failed), "x", color=pen.colour, transform=ax.get_xaxis_transform()
        )
        levels += list(_floored(losses, results))
    ax.set(xlabel="learning rate", ylabel=results.metric)
    _scale(ax.xaxis, [1, 100])
    _scale(ax.yaxis, levels)


def _draw_steps(ax: Axes, results: Results, shown: list[Standing], what: str) -> None:
    for each in shown:
        values = getattr(each.runs[0], what)
        ax.plot(range(1, len(values) + 1), values, **pens(results)[each.optimizer].options())
    ax.set(xlabel="step", ylabel="λ" if what == "damping" else "iterations")
    ax.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    if what == "damping":
        _scale(ax.yaxis, [1, 100])
    else:
        ax.set_ylim(bottom=0)
        ax.yaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))


def _floored(losses: object, results: Results) -> np.ndarray:
    values = np.asarray(losses)
    return np.where(np.abs(values) < results.floor, results.floor, values)


def _scale(axis: Axis, values: list[float]) -> None:
    """Logarithmic, where the values are positive and far apart. Plain labels are quick to draw."""
    if min(values) > 0 and max(values) > 4 * min(values):
        axis.axes.set(**{f"{axis.axis_name}scale": "log"})  # type: ignore[attr-defined]
        narrow = max(values) < 50 * min(values)
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if narrow else (1,), numticks=7))
        axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(ticker.FormatStrFormatter("%g"))
