"""Checks on settings and data, with messages that name the argument."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np


def integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise ValueError(f"{name} must be an integer {bounds}, not {value!r}")
    return int(value)


def number(name: str, value: Any, high: float = math.inf, *, positive: bool = False) -> float:
    """A finite number from 0 to `high`."""
    valid = isinstance(value, Real) and math.isfinite(value) and 0 <= float(value) <= high
    if not valid or (positive and value == 0):
        bounds = "above 0" if positive else "of at least 0"
        bounds += "" if high == math.inf else f" and at most {high:g}"
        raise ValueError(f"{name} must be a number {bounds}, not {value!r}")
    return float(value)


def numbers(name: str, value: Any, high: float = math.inf, *, positive: bool = False) -> Any:
    """One such number, or a list of them."""
    if np.ndim(value) == 0:
        return number(name, value, high, positive=positive)
    return [number(name, each, high, positive=positive) for each in value]


def one_or_each(name: str, value: Any, count: int, things: str) -> Any:
    if np.ndim(value) and len(value) != count:
        raise ValueError(f"{name} has {len(value)} values for {count} {things}")
    return value


def float_type(dtype: Any) -> str:
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
    return choice("dtype", name, ("float32", "float64"))


def seed(random_state: Any) -> int:
    """The integer itself, or one drawn from a NumPy generator, or a fresh one for None."""
    if random_state is None:
        random_state = np.random.default_rng()
    if isinstance(random_state, np.random.Generator | np.random.RandomState):
        return int.from_bytes(random_state.bytes(6))
    return integer("random_state", random_state, 0)


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def choice(name: str, value: Any, options: Any) -> Any:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value


def sequence(name: str, values: Any) -> np.ndarray:
    """Finite numbers as (steps, channels), not copied where they already are."""
    try:
        array = np.asarray(values)
        array = array if array.dtype.kind in "biufc" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None
    if array.ndim not in (1, 2) or array.dtype.kind == "c":
        found = f"{array.dtype} of shape {array.shape}"
        raise ValueError(
            f"{name} must be real, of shape (steps,) or (steps, channels), not {found}"
        )
    array = array[:, None] if array.ndim == 1 else array
    if array.size and not np.isfinite([array.min(), array.max()]).all():
        step = np.flatnonzero(~np.isfinite(array).all(axis=1))[0]
        raise ValueError(f"{name} holds NaN or infinity, first at step {step}")
    return array


def is_many(values: Any) -> bool:
    """Whether these are several sequences: a list of arrays, or of lists that make no table."""
    if isinstance(values, list | tuple) and values and np.ndim(values[0]) > 0:
        if not isinstance(values[0], list | tuple) or np.ndim(values[0]) > 1:
            return True
        return len({np.shape(each) for each in values}) > 1
    if getattr(values, "dtype", None) == np.dtype(object) and values.ndim == 1:
        return len(values) > 0 and np.ndim(next(iter(values))) > 0
    return getattr(values, "ndim", 0) == 3


def sequences(name: str, values: Any) -> list[np.ndarray]:
    """Several sequences with the same channels."""
    arrays = [sequence(f"{name}[{index}]", each) for index, each in enumerate(values)]
    if not arrays:
        raise ValueError(f"{name} holds no sequences")
    if len(widths := {array.shape[1] for array in arrays}) > 1:
        raise ValueError(f"the sequences of {name} differ in their channels: {sorted(widths)}")
    return arrays


def paired(x: Any, y: Any, many: bool) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Inputs and outputs as lists of sequences of matching lengths. None has no channels."""
    if x is None and y is None:
        raise ValueError("x is None: pass inputs, or outputs y to feed back")
    xs, ys = (
        None if values is None else sequences(name, values) if many else [sequence(name, values)]
        for name, values in (("x", x), ("y", y))
    )
    blank = [np.empty((len(each), 0)) for each in xs or ys or []]
    xs, ys = xs or blank, ys or blank
    if len(xs) != len(ys):
        raise ValueError(f"x holds {len(xs)} sequences and y holds {len(ys)}")
    for index, (inputs, outputs) in enumerate(zip(xs, ys, strict=True)):
        if len(inputs) != len(outputs):
            where = f" in sequence {index}" if many else ""
            raise ValueError(f"x has {len(inputs)} steps and y has {len(outputs)}{where}")
    return xs, ys


def spread(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Finite numbers, broadcast to `shape`."""
    sequence(name, np.ravel(values))
    try:
        return np.broadcast_to(values, shape)
    except ValueError:
        raise ValueError(f"{name} has shape {np.shape(values)}, not (..., {shape[-1]})") from None
