"""What least squares needs to know of any number of rows [features, 1, targets].

Both forms take memory that does not depend on the rows, and solve
min ‖[features, 1]·w − targets‖² + strength·‖w‖², with the intercept left out of the penalty.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from scipy.linalg import blas, lapack

EPSILON = float(np.finfo(np.float64).eps)
STRONGEST = 4  # the highest power of ten of strength / `scale` that is tried
FLAT = 5e-4  # a slope of log error over log strength; below it, lean to the stronger ridge

Solver = Callable[[np.ndarray], np.ndarray]
Split = tuple["Moments", "Moments"]  # to train on, and held out


class Moments(ABC):
    WEAKEST: int  # the lowest power of ten of strength / `scale` that the form can resolve
    PROBES: int  # strengths that a search opens with: a wide range has more than one valley

    def __init__(self, features: int, outputs: int) -> None:
        self.features, self.outputs = features, outputs
        self.matrix = np.zeros((features + 1 + outputs,) * 2, order="F")

    @abstractmethod
    def add(self, table: np.ndarray) -> None: ...

    @abstractmethod
    def merge(self, other: Self) -> None: ...

    @abstractmethod
    def factorise(self, strength: float) -> tuple[np.ndarray, Solver]:
        """The weights, and a function that solves their normal equations for other right sides."""

    @abstractmethod
    def squares(self, vectors: np.ndarray) -> np.ndarray:
        """‖table·v‖² for each column v."""

    @abstractmethod
    def diagonal(self) -> np.ndarray:
        """The sum of squares of each column."""

    def solve(self, strength: float) -> np.ndarray:
        """The weights (features + 1, outputs), with the intercept last."""
        return self.factorise(strength)[0]

    def scale(self) -> float:
        """A typical feature's sum of squares, which strengths are measured against."""
        return float(self.diagonal()[: self.features].mean()) or 1.0

    def error(self, weights: np.ndarray) -> float:
        """The sum of squared residuals."""
        return float(self.squares(np.vstack([weights, -np.eye(self.outputs)])).sum())

    def plus(self, others: Sequence[Self]) -> Self:
        total = copy.copy(self)
        total.matrix = self.matrix.copy(order="F")
        for other in others:
            total.merge(other)
        return total


class Gram(Moments):
    """The lower triangle of tableᵀ·table. The fastest form, but it squares the condition number."""

    WEAKEST, PROBES = -14, 1

    def add(self, table: np.ndarray) -> None:
        self.matrix = blas.dsyrk(1.0, table.T, 1.0, self.matrix, lower=True, overwrite_c=True)

    def merge(self, other: Self) -> None:
        self.matrix += other.matrix

    def factorise(self, strength: float) -> tuple[np.ndarray, Solver]:
        size, penalised = self.features + 1, np.arange(self.features)
        strength = max(strength, EPSILON * self.scale())
        while np.isfinite(strength):
            system = self.matrix[:size, :size].copy(order="F")
            system[penalised, penalised] += strength
            system[-1, -1] = max(system[-1, -1], 1.0)  # with no rows, the intercept is zero
            factor, failed = lapack.dpotrf(system, lower=True, clean=False, overwrite_a=True)
            if not failed:
                solver = _solver(factor, lower=True)
                return solver(self.matrix[size:, :size].T), solver
            strength *= 10  # it was below the rounding error of the sums
        raise ValueError("the features are too large to square in float64")

    def squares(self, vectors: np.ndarray) -> np.ndarray:
        products = [blas.dsymv(1.0, self.matrix, v, lower=True) @ v for v in vectors.T]
        # Large weights cancel here, so count the rounding error against them.
        return np.abs(products) + EPSILON * (self.diagonal()[:, None] * vectors**2).sum(axis=0)

    def diagonal(self) -> np.ndarray:
        return self.matrix.diagonal()


class Triangle(Moments):
    """R of the table's QR factorisation. It resolves the tiny ridges that noise-free data wants."""

    WEAKEST, PROBES = -29, 10

    def add(self, table: np.ndarray) -> None:
        self._append(table, triangular=False)

    def merge(self, other: Self) -> None:
        self._append(other.matrix, triangular=True)

    def factorise(self, strength: float) -> tuple[np.ndarray, Solver]:
        result, size = self.penalised(max(strength, EPSILON**2 * self.scale())), self.features + 1
        return result.back_substitute(), _solver(result.matrix[:size, :size], lower=False)

    def penalised(self, strength: float) -> Self:
        """A copy with the rows √strength·I added."""
        result = self.plus([])
        rows = np.eye(self.features, len(self.matrix), order="F") * np.sqrt(strength)
        result._append(rows, triangular=True)
        return result

    def back_substitute(self) -> np.ndarray:
        size = self.features + 1
        if self.matrix[size - 1, size - 1] == 0:  # no rows yet
            return np.zeros((size, self.outputs))
        return lapack.dtrtrs(self.matrix[:, :size], self.matrix[:size, size:])[0]

    def squares(self, vectors: np.ndarray) -> np.ndarray:
        return np.square(blas.dtrmm(1.0, self.matrix, vectors)).sum(axis=0)

    def diagonal(self) -> np.ndarray:
        return np.einsum("ij,ij->j", self.matrix, self.matrix)

    def _append(self, rows: np.ndarray, triangular: bool) -> None:
        if len(rows):
            block = min(32, len(self.matrix), len(rows) + 3)
            trapezoid = len(rows) if triangular else 0
            self.matrix = lapack.dtpqrt(trapezoid, block, self.matrix, rows, overwrite_a=True)[0]


def leave_each_out(parts: Sequence[Moments], count: int | None = None) -> list[Split]:
    """For each of the first `count` parts, the sum of the others and that part."""
    splits = []
    for held in parts[:count]:
        first, *others = (part for part in parts if part is not held)
        splits.append((first.plus(others) if others else first, held))
    return splits


def best_strength(splits: Sequence[Split], within: float) -> float:
    """The strength with the least error on each split's second part, to `within` powers of ten.

    It bisects on the error's slope, which takes one factorisation; comparing errors takes two.
    """
    form, scale = splits[0][0], splits[0][0].scale()
    tried: dict[float, tuple[float, float]] = {}
    low, high, count = float(form.WEAKEST), float(STRONGEST), form.PROBES
    while high - low > 2 * within:
        width = (high - low) / (count + 1)
        powers = [low + width * (k + 1) for k in range(count)]
        for power in powers:
            tried[power] = np.sum([_error_and_slope(*s, scale * 10**power) for s in splits], axis=0)
        middle, best = (min(each, key=lambda power: tried[power][0]) for each in (powers, tried))
        error, slope = tried[middle]
        # A slope may lead into a shallow valley, so turn back to a point that was clearly lower.
        weaker = best < middle if error > 1.1 * tried[best][0] else slope > FLAT * error
        low, high = (middle - width, middle) if weaker else (middle, middle + width)
        count = 1
    return scale * 10 ** ((low + high) / 2)


def _error_and_slope(train: Moments, held: Moments, strength: float) -> tuple[float, float]:
    """The slope is over log strength. A central difference is exact: the error is quadratic."""
    weights, solver = train.factorise(strength)
    step = -0.1 * strength * solver(np.vstack([weights[:-1], np.zeros(train.outputs)]))
    stronger, weaker = held.error(weights + step), held.error(weights - step)
    return (stronger + weaker) / 2, (stronger - weaker) / 0.2


def _solver(factor: np.ndarray, lower: bool) -> Solver:
    return lambda sides: lapack.dpotrs(factor, sides, lower=lower)[0]
