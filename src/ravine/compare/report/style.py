"""How each optimizer is drawn, the same in every picture."""

import base64
import io
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

from ravine.compare.results import Results

_COLOURS = ["#0055cc", "#e8590c", "#0a8f4f", "#d6196f", "#111111", "#7b3fe4"]
_COLOURS += ["#00a5b8", "#b58900", "#8c4a2f", "#7f8c99", "#86b300", "#ff7fb0"]
_DASHES = (), (5, 2), (1.5, 1.5), (6, 2, 1.5, 2), (9, 3)


class Pen(NamedTuple):
    colour: str
    dashes: tuple[float, ...]

    def options(self) -> dict[str, Any]:
        return {"color": self.colour, "linestyle": (0, self.dashes) if self.dashes else "-"}


def pens(results: Results) -> dict[str, Pen]:
    """The leaders get solid lines. Dashes tell apart the colours that are near each other."""
    return {
        each.optimizer: Pen(_COLOURS[i % len(_COLOURS)], _DASHES[i // 5 % len(_DASHES)])
        for i, each in enumerate(results.results)
    }


def styled() -> AbstractContextManager[None]:
    return matplotlib.rc_context(
        {
            "text.parse_math": False,  # a name with dollar signs is still a name
            "svg.fonttype": "none",
            "font.size": 10.5,
            "font.family": "sans-serif",
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.grid": True,
            "grid.color": "#e6e8eb",
            "lines.linewidth": 1.7,
            "xtick.minor.size": 0,
            "ytick.minor.size": 0,
        }
    )


def svg(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return data_url(file.getvalue(), "image/svg+xml")


def data_url(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
