"""`ravine compare`: which optimizer should I use?"""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ravine import compare as races

_DRAWING_SECONDS = 2.0  # of the budget, kept for the pictures


def compare(
    problem: Annotated[
        str,
        Argument(
            help="A table, file.py:function, or a built-in: valley, rosenbrock, beale, saddle, "
            "plateau, digits, autoencoder, bag-of-words, pinn, characters, addition, "
            "multiplication, xor, temporal-order, 3-bit-order, random-permutation, memorisation."
        ),
    ] = "pinn",
    target: Annotated[
        str | None, Option(metavar="NAME", help="The table's column to predict.")
    ] = None,
    optimizers: Annotated[
        str | None, Option(metavar="A,B", help="Names such as adam,hf,lm, or torch's, as RAdam.")
    ] = None,
    seconds: Annotated[float, Option(help="For the whole race.")] = 60,
    seeds: Annotated[int, Option(help="How many starts.")] = 3,
    batch_sizes: Annotated[str, Option(metavar="A,B", help="Race these too, as 1,64,full.")] = "",
    schedules: Annotated[str, Option(metavar="A,B", help="Race these too, as constant,step.")] = "",
    target_loss: Annotated[float | None, Option(help="The loss to time the runs to.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write an HTML report.")] = None,
    gif: Annotated[
        Path | None, Option(metavar="FILE", help="Animate two-dimensional paths.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
    task: Annotated[str | None, Option(help="For a table: regression or classification.")] = None,
    missing: Annotated[
        list[str] | None, Option(metavar="VALUE", help="Marks a gap in the table.")
    ] = None,
    decimal: Annotated[str | None, Option(metavar="MARK", help="The table's decimal mark.")] = None,
    sheet: Annotated[str | None, Option(metavar="NAME", help="The workbook's sheet.")] = None,
    encoding: Annotated[str, Option(metavar="NAME", help="The table's encoding.")] = "utf-8",
) -> None:
    """Race optimizers on a problem, fairly, and recommend one."""
    for path in filter(None, (out, gif)):
        if path.is_dir() or not path.parent.is_dir() or path.resolve() == Path(problem).resolve():
            raise ValueError(f"cannot write {path}: name a new file in a folder that exists")
    chosen: Any = problem
    if target is not None or (Path(problem).suffix[1:].isalnum() and not problem.endswith(".py")):
        reading = {
            "missing": missing or (),
            "decimal": decimal,
            "sheet": sheet,
            "encoding": encoding,
        }
        chosen = races.table_problem(problem, target, task, **reading)
    if out or gif:
        seconds -= min(_DRAWING_SECONDS, seconds / 4) * (seconds > 0)
    with contextlib.redirect_stdout(sys.stderr):  # a user's problem may print
        results = races.race(
            chosen,
            optimizers,
            seconds=seconds,
            seeds=seeds,
            batch_sizes=[int(each) if each.isdecimal() else each for each in _items(batch_sizes)],
            schedules=_items(schedules),
            target_loss=target_loss,
        )
    print(results.to_json() if as_json else results)
    if out:
        races.write_report(results, out, gif)
    if gif and not (out and results.surface):
        races.write_animation(results, gif)


def _items(text: str) -> list[str]:
    return [each.strip() for each in text.split(",") if each.strip()]
