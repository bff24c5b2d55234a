"""A table as a problem: predict one column from the others."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from ravine.compare.built_in import mlp
from ravine.compare.problem import Problem, Setup
from ravine.tables import find_column, read_table

FEWEST_ROWS = 20
MOST_VALUES = 200_000_000  # rows × inputs
MOST_CLASSES = 1000
_FEW = 20  # whole numbers of no more kinds than this are classes
_MOST_LEVELS = 100  # of an input that is text
_MOST_VALIDATED = 5000
_IDENTIFIER = re.compile(r"(?i)id|index|row|unnamed.*|.*[ _]id|.*(?-i:[a-z]I)d")


def table_problem(
    path: str | os.PathLike[str], target: str | None, task: str | None = None, **reading: Any
) -> Problem:
    """A small tanh net on standardised columns, validated on a fifth of the rows.

    `task` is "regression" or "classification". By default a target of text, or of a few whole
    numbers, is classes. Other keywords go to `read_table`.
    """
    if task not in (None, "regression", "classification"):
        raise ValueError(f"task must be regression or classification, not {task!r}")
    table = read_table(path, **reading)
    frame, notes = table.frame, table.notes()
    if target is None:
        names = ", ".join(map(repr, frame.columns[:30]))
        raise ValueError(f"name the column to predict with --target; {path} has {names}")
    name = find_column(frame, target)
    known = frame[name].replace([np.inf, -np.inf], np.nan).notna()
    if known.sum() < FEWEST_ROWS:
        raise ValueError(f"column {name!r} has {known.sum()} values; a race needs {FEWEST_ROWS}")
    if not known.all():
        notes.append(f"left out {(~known).sum()} rows with no value for {name!r}")
    frame = frame[known].iloc[np.random.default_rng(0).permutation(known.sum())]
    held = min(len(frame) // 5, _MOST_VALIDATED)
    y, classes = _target(frame[name], task, held)
    x = _inputs(frame.drop(columns=name), held, notes)

    def build() -> Setup:
        loss = nn.CrossEntropyLoss() if classes else nn.MSELoss()
        model = mlp(x.shape[1], 32, 32, classes or 1)
        return Setup(model, loss, (x[held:], y[held:]), (x[:held], y[:held]))

    kind = f"{classes} classes, cross-entropy" if classes else "squared error over its variance"
    description = f"Predicts {name!r} ({kind}) from {x.shape[1]} inputs, on {len(x):,} rows."
    return Problem(Path(path).name, build, description, notes=tuple(notes))


def _target(column: pd.Series, task: str | None, held: int) -> tuple[torch.Tensor, int]:
    """The values, and how many classes they have: 0 for regression."""
    numeric = column.dtype.kind == "f"
    codes, kinds = pd.factorize(column if numeric else column.str.casefold(), sort=True)
    if len(kinds) < 2:
        raise ValueError(f"column {column.name!r} is the same in every row: nothing to predict")
    few = numeric and (len(kinds) == 2 or (len(kinds) <= _FEW and (kinds % 1 == 0).all()))
    if task == "regression" or (task is None and numeric and not few):
        if not numeric:
            raise ValueError(
                f"column {column.name!r} holds text, such as {column.iloc[0]!r}, "
                "so it cannot be regressed"
            )
        return torch.tensor(_standardised(column.to_numpy(), held)[:, None], dtype=torch.float32), 0
    if len(kinds) > min(MOST_CLASSES, len(column) // 2):
        raise ValueError(
            f"column {column.name!r} has {len(kinds)} different values in {len(column)} rows, "
            "which is too many to be classes"
        )
    return torch.tensor(codes), len(kinds)


def _inputs(frame: pd.DataFrame, held: int, notes: list[str]) -> torch.Tensor:
    blocks: list[np.ndarray] = []
    reasons, width = [], 0
    for name, column in frame.replace([np.inf, -np.inf], np.nan).items():
        numeric = column.dtype.kind == "f"
        column = column if numeric else column.str.casefold()
        if reason := _useless(column, numeric):
            reasons.append(f"left out column {name!r}: {reason}")
            continue
        width += 1 if numeric else column.nunique()
        if width * len(frame) > MOST_VALUES:
            raise ValueError(
                f"the inputs have more than {MOST_VALUES:,} values: race on fewer rows"
            )
        if not numeric:
            blocks.append(pd.get_dummies(column).to_numpy(np.float32))
            continue
        if gaps := column.isna().sum():
            notes.append(f"filled {gaps} gaps in column {name!r} with its median")
        values = column.fillna(column.median()).to_numpy()
        blocks.append(_standardised(values, held)[:, None].astype(np.float32))
    if not blocks:
        raise ValueError("; ".join(["no column is left to predict from", *reasons[:5]]))
    notes += reasons
    return torch.from_numpy(np.hstack(blocks))


def _useless(column: pd.Series, numeric: bool) -> str:
    kinds = column.nunique()
    if kinds < 2:
        return "it never varies" if kinds else "it is empty"
    if kinds == len(column) and _IDENTIFIER.fullmatch(str(column.name)):
        return "it only identifies the row"
    if not numeric and kinds > min(_MOST_LEVELS, len(column) // 2):
        return f"it is text with {kinds} different values"
    return ""


def _standardised(values: np.ndarray, held: int) -> np.ndarray:
    """By the training rows, which come after the `held` ones."""
    values = values / np.abs(values).max()  # or the squares could overflow
    return (values - values[held:].mean()) / (values[held:].std() or values.std() or 1.0)
