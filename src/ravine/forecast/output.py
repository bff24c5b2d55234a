"""Forecasts as CSV and as a picture."""

import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ravine import storage
from ravine.forecast.series import Series

MOST_PLOTTED = 12
BLUE = "#1f66b3"


def to_csv(frame: pd.DataFrame) -> str:
    """A forecast or a backtest as CSV. A name that a spreadsheet would run gets a leading '."""

    def inert(name: Any) -> Any:
        formula = isinstance(name, str) and name.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{name}" if formula else name

    frame = frame.assign(unique_id=frame["unique_id"].map(inert))
    if "ds" in frame and frame["ds"].dtype.kind == "M" and frame["ds"].dt.year.min() < 1000:
        frame["ds"] = frame["ds"].map(lambda date: str(date).removesuffix(" 00:00:00"))
    return frame.to_csv(index=False, float_format="%.12g", lineterminator="\n")


def plot(
    series: Sequence[Series], forecast: pd.DataFrame, path: str | os.PathLike[str] | None
) -> Any:
    from matplotlib.figure import Figure  # slow to import, and needs no display

    futures = dict(iter(forecast.groupby("unique_id", sort=False)))
    shown = [each for each in series if each.name in futures]
    if not shown:
        raise ValueError("the forecast holds none of this forecaster's series")
    count = min(len(shown), MOST_PLOTTED)
    columns = 1 if count < 4 else 2
    rows = -(-count // columns)
    figure = Figure(figsize=(6 + 3 * columns, 1.6 + 2.2 * rows), layout="constrained")
    for index, each in enumerate(shown[:count], 1):
        _draw(figure.add_subplot(rows, columns, index), each, futures[each.name])
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=6, frameon=False)
    if len(shown) > count:
        figure.suptitle(f"The first {count} of {len(shown)} series")
    if path is not None:
        picture = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(picture, format=Path(path).suffix[1:].lower() or "png", dpi=130)
        storage.write_atomically(path, picture.getvalue())
    return figure


def _draw(axes: Any, series: Series, future: pd.DataFrame) -> None:
    from matplotlib import dates

    count = min(len(series.y), max(6 * len(future), 150))
    past = pd.Index(series.times(len(series.y) - count, count))
    times = past[-1:].append(pd.Index(future["ds"]))

    def joined(column: str) -> np.ndarray:
        return np.append(series.y[-1], future[column])

    gaps = np.pad(np.isnan(y := series.y[-count:]), 1, constant_values=True)
    lone = gaps[:-2] & gaps[2:]  # a line would not show these
    axes.plot(past, y, ".-", color="0.2", linewidth=1, markersize=3, markevery=lone, label="data")
    axes.plot(times, joined("forecast"), BLUE, linewidth=1.6, label="forecast")
    levels = sorted((name[3:] for name in future if name.startswith("lo-")), key=float)
    for rank, level in enumerate(levels):
        low, high, alpha = joined(f"lo-{level}"), joined(f"hi-{level}"), 0.25 / (1 + rank)
        axes.fill_between(times, low, high, color=BLUE, alpha=alpha, linewidth=0, label=f"{level}%")
    if isinstance(past, pd.DatetimeIndex):
        locator = dates.AutoDateLocator(tz=past.tz)
        axes.xaxis.set(
            major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator, past.tz)
        )
    axes.set_title(str(series.name)[:80], loc="left", parse_math=False)
    axes.margins(x=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
