"""The paths of a problem with two parameters, over its contours."""

import io
import os
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from ravine import storage
from ravine.compare.report.style import data_url, pens, styled
from ravine.compare.results import Results, Standing

_FRAMES = 36


def write_animation(results: Results, path: str | os.PathLike[str]) -> None:
    """Save a GIF of all the optimizers moving at once."""
    if results.surface is None:
        raise ValueError(
            "only a problem with two parameters, such as rosenbrock, has paths to draw"
        )
    with styled():
        storage.write_atomically(path, animation(results))


def panels(results: Results) -> Iterator[tuple[str, str]]:
    """A small picture for each optimizer, since a dozen paths in one would hide each other."""
    figure = Figure((2.6, 2.6), dpi=150)
    ax = _contours(figure.add_axes((0, 0, 1, 1)), results)
    ax.set_axis_off()
    stage = _Stage(figure)
    for each in _travelled(results):
        points = np.array(each.runs[0].path)
        colour = pens(results)[each.optimizer].colour
        (line,) = ax.plot(*points.T, color=colour, marker=".", markersize=3.5, linewidth=1.1)
        (end,) = ax.plot(*points[-1], "o", color=colour, markeredgecolor="white", markersize=8)
        file = io.BytesIO()
        stage.showing([line, end]).save(file, "PNG", compress_level=3)
        yield each.optimizer, data_url(file.getvalue(), "image/png")


def animation(results: Results) -> bytes:
    figure, shown = Figure((6.4, 4.6), dpi=100), _travelled(results)
    ax = _contours(figure.add_axes((0.07, 0.07, 0.68, 0.85)), results)
    lines = [
        ax.plot(
            [],
            [],
            marker="o",
            markevery=[-1],
            label=each.optimizer[:18],
            **pens(results)[each.optimizer].options(),
        )[0]
        for each in shown
    ]
    figure.legend(handles=lines, loc="center left", bbox_to_anchor=(0.75, 0.5), frameon=False)
    stage, counter = _Stage(figure), ax.set_title("")
    longest = max(each.runs[0].path_steps[-1] for each in shown)
    frames = []
    for step in np.unique(np.geomspace(1, longest + 1, _FRAMES).round()).astype(int) - 1:
        for line, each in zip(lines, shown, strict=True):
            run = each.runs[0]
            line.set_data(*np.array(run.path)[: np.searchsorted(run.path_steps, step, "right")].T)
        counter.set_text(f"step {step:,}")
        frames.append(stage.showing([*reversed(lines), counter]))
    palette = frames[-1].quantize(128, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    file, pauses = io.BytesIO(), [160] * len(rest) + [2000]
    first.save(
        file, "GIF", save_all=True, append_images=rest, duration=pauses, loop=0, optimize=False
    )
    return file.getvalue()


class _Stage:
    """A figure that is drawn once, for many pictures to be laid over."""

    def __init__(self, figure: Figure) -> None:
        self.canvas = FigureCanvasAgg(figure)
        self.canvas.draw()
        self._background = self.canvas.copy_from_bbox(figure.bbox)

    def showing(self, artists: list) -> Image.Image:
        self.canvas.restore_region(self._background)
        for artist in artists:
            self.canvas.figure.draw_artist(artist)
        return Image.fromarray(np.asarray(self.canvas.buffer_rgba())).convert("RGB")


def _travelled(results: Results) -> list[Standing]:
    return [each for each in results.results if each.runs and each.runs[0].path]


def _contours(ax: Axes, results: Results) -> Axes:
    assert results.surface is not None
    x, y, loss = results.surface.x, results.surface.y, np.ma.masked_invalid(results.surface.loss)
    levels = np.unique(np.quantile(loss.compressed(), np.linspace(0, 1, 15) ** 1.7))
    if len(levels) > 1:
        greys = [str(shade) for shade in np.linspace(0.8, 1, len(levels) - 1)]
        ax.contourf(x, y, loss, levels, colors=greys)
        ax.contour(x, y, loss, levels, colors="0.72", linewidths=0.4, linestyles="-")
    ax.plot(*_travelled(results)[0].runs[0].path[0], "s", color="0.25", markersize=7)
    ax.set(xlim=(x[0], x[-1]), ylim=(y[0], y[-1]), autoscale_on=False)
    ax.grid(False)
    return ax
