"""A forecaster's file: its settings, its series, and the weights of its reservoirs."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from ravine import storage
from ravine.forecast.calendar import Calendar
from ravine.forecast.series import Panel, Series
from ravine.reservoir import Reservoir

KIND, VERSION = "forecaster", 1


def save(
    path: str | os.PathLike[str],
    options: dict[str, Any],
    panel: Panel,
    reservoirs: Sequence[Reservoir],
) -> None:
    regressors = list(panel.series[0].regressors)
    tables = [np.column_stack([each.y, *each.regressors.values()]) for each in panel.series]
    arrays = {"values": np.concatenate(tables)}
    stored = [reservoir.to_stored() for reservoir in reservoirs]
    for index, (weights, _) in enumerate(stored):
        arrays |= {f"{index}.{name}": array for name, array in weights.items()}
    settings = {
        "options": options,
        "keys": panel.keys,
        "regressors": regressors,
        "reservoirs": [each for _, each in stored],
        "series": [
            [_plain(each.name), len(each.y), each.start, asdict(each.calendar)]
            for each in panel.series
        ],
    }
    storage.save(path, KIND, VERSION, arrays, settings)


def load(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Panel, list[Reservoir]]:
    arrays, settings, _ = storage.load(path, KIND, VERSION)
    panel, row = Panel([], settings["keys"]), 0
    for name, length, start, fields in settings["series"]:
        y, *columns = arrays["values"][row : row + length].T
        calendar = Calendar(**fields | {"open": tuple(fields["open"])})
        regressors = dict(zip(settings["regressors"], columns, strict=True))
        panel.series.append(Series(name, y, calendar, start, regressors))
        row += length
    reservoirs = []
    for index, each in enumerate(settings["reservoirs"]):
        prefix = f"{index}."
        weights = {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
        reservoirs.append(Reservoir.from_stored(weights, each))
    return settings["options"], panel, reservoirs


def _plain(name: Any) -> Any:
    name = name.item() if isinstance(name, np.number) else name
    return name if isinstance(name, str | int | float) else str(name)
