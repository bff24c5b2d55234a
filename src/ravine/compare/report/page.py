"""The report: one HTML file that needs nothing else."""

import os

import jinja2

from ravine import storage
from ravine.compare.report import paths
from ravine.compare.report.charts import charts
from ravine.compare.report.style import data_url, pens, styled, svg
from ravine.compare.results import Results


def write_report(
    results: Results, path: str | os.PathLike[str], gif: str | os.PathLike[str] | None = None
) -> None:
    """Save the page. For two parameters it holds an animation, which `gif` saves beside it too."""
    with styled():
        drawn = [
            (title, caption, svg(figure), names)
            for title, caption, figure, names in charts(results)
        ]
        panels = list(paths.panels(results)) if results.surface else []
        animation = paths.animation(results) if results.surface else b""
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = environment.get_template("page.html").render(
        results=results,
        pens=pens(results),
        charts=drawn,
        panels=panels,
        animation=animation and data_url(animation, "image/gif"),
    )
    storage.write_atomically(path, page.encode(errors="replace"))
    if gif and animation:
        storage.write_atomically(gif, animation)
