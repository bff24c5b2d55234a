"""Linear readouts that learn from a stream of rows: ridge regression, and its online form."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from ravine.reservoir import checks
from ravine.reservoir.moments import Gram, Moments, Triangle, best_strength, leave_each_out

MAX_FEATURES = 20_000  # a matrix of moments then takes 3.2 GB
FOLDS = 5
ALL_FOLDS_UP_TO = 600  # features; above, one fold is held out, for a fifth of the cost
ENOUGH_HELD_OUT = 1000  # rows; more would hardly change the choice of ridge
SHORTEST_BLOCK = 4


class Readout(ABC):
    """y = [features, 1] @ weights. The result does not depend on how the rows are chunked."""

    ridge_: float  # the penalty behind `weights`

    def __init__(self) -> None:
        self.rows = 0
        self.parts: list[Any] = []
        self._weights: np.ndarray | None = None
        self._origin: np.ndarray | None = None

    def fit(self, features: Any, targets: Any) -> Self:
        Readout.__init__(self)
        return self.partial_fit(features, targets)

    def partial_fit(self, features: Any, targets: Any) -> Self:
        """Learn from more rows: features (rows, features), targets (rows,) or (rows, outputs)."""
        (x,), (y,) = checks.paired(features, targets, many=False)
        self._flat = np.ndim(targets) == 1
        for start in range(0, len(x), 4096):
            rows = slice(start, start + 4096)
            table = np.hstack([x[rows], np.ones((len(x[rows]), 1)), y[rows]])
            self._check_shape(x.shape[1], y.shape[1])
            if self._origin is None:  # sums of squares would lose a small signal on a large offset
                self._origin = np.hstack([x[0], 0.0, y[0]])
            self.add(table - self._origin, y.shape[1])
        return self

    def predict(self, features: Any) -> np.ndarray:
        x, weights = checks.sequence("features", features), self.weights
        self._check_shape(x.shape[1], weights.shape[1])
        y = x @ weights[:-1] + weights[-1]
        return y[:, 0] if self._flat else y

    @property
    def weights(self) -> np.ndarray:
        """(features + 1, outputs), with the intercept last. Solved when first asked for."""
        if not self.rows:
            raise ValueError("this readout has seen no rows: call fit first")
        if self._weights is None:
            self._weights = weights = self._solve()
            if (origin := self._origin) is not None:
                weights[-1] += origin[len(weights) :] - origin[: len(weights)] @ weights
        return self._weights

    def add(self, table: np.ndarray, outputs: int) -> None:
        """Learn from float64 rows [features, 1, targets], unchecked."""
        if not self.parts:
            features = checks.integer("features", table.shape[1] - 1 - outputs, 1, MAX_FEATURES)
            self.parts = self._empty(features, outputs)
        self._add(table)
        self.rows, self._weights = self.rows + len(table), None

    def total(self) -> Moments:
        return self.parts[0].plus(self.parts[1:])

    def restore(self, matrices: np.ndarray, rows: int, outputs: int) -> None:
        """Go on from the `matrix` of each of `parts`, as they were after this many rows."""
        self.parts, self.rows = self._empty(matrices.shape[1] - 1 - outputs, outputs), rows
        for part, matrix in zip(self.parts, matrices, strict=True):
            part.matrix[:] = matrix

    def _check_shape(self, features: int, outputs: int) -> None:
        for part in self.parts[:1]:
            if (features, outputs) != (part.features, part.outputs):
                raise ValueError(
                    f"this readout has {part.features} features and {part.outputs} outputs, "
                    f"not {features} and {outputs}"
                )

    @abstractmethod
    def _empty(self, features: int, outputs: int) -> list[Any]: ...

    @abstractmethod
    def _add(self, table: np.ndarray) -> None: ...

    @abstractmethod
    def _solve(self) -> np.ndarray: ...


class Ridge(Readout):
    """Ridge regression in memory that does not grow with the rows.

    Args:
        ridge: The penalty on ‖weights‖² beside the sum of squared errors. "auto" cross-validates
            on blocks of consecutive rows, so that a row's neighbours in time do not give it away.
        solver: "gram", or "qr" for noise-free data: slower, but it resolves far smaller ridges.
    """

    def __init__(self, ridge: float | str = "auto", solver: str = "gram") -> None:
        super().__init__()
        self.ridge = None if checks.is_auto(ridge) else checks.number("ridge", ridge)
        self.solver = checks.choice("solver", solver, ("gram", "qr"))

    def _empty(self, features: int, outputs: int) -> list[Any]:
        count = 1 if self.ridge is not None else FOLDS if features <= ALL_FOLDS_UP_TO else 2
        form = Gram if self.solver == "gram" else Triangle
        return [form(features, outputs) for _ in range(count)]

    def _add(self, table: np.ndarray) -> None:
        if len(self.parts) == 1:
            self.parts[0].add(table)
            return
        for fold, rows in _blocks(self.rows, len(table)):
            self.parts[min(fold, len(self.parts) - 1)].add(table[rows])

    def _solve(self) -> np.ndarray:
        total = self.total()
        self.ridge_ = self._choose(total) if self.ridge is None else self.ridge
        return total.solve(self.ridge_)

    def _choose(self, total: Moments) -> float:
        if self.rows < 3 * SHORTEST_BLOCK:
            return 1e-3 * total.scale()
        wanted = -(-FOLDS * ENOUGH_HELD_OUT // self.rows)
        splits = leave_each_out(self.parts, wanted if len(self.parts) == FOLDS else 1)
        # With many rows to a weight the error's valley is wide, and a rough place in it will do.
        return best_strength(splits, within=1.25 if self.rows > 5 * total.features else 0.35)


def _blocks(first: int, count: int) -> Iterator[tuple[int, slice]]:
    """The fold of each stretch of `count` rows, from row `first` of the stream on.

    Blocks grow with their position, so they suit whatever length the stream turns out to have.
    """
    start = block = 0
    while start < first + count:
        stop = start + max(SHORTEST_BLOCK, start // 8)
        if stop > first:
            yield block % FOLDS, slice(max(start - first, 0), stop - first)
        start, block = stop, block + 1


class RLS(Readout):
    """Recursive least squares: O(features²) to learn a row and have the new weights.

    It updates a QR factor, which stays accurate where the textbook's inverse drifts.

    Args:
        ridge: As for `Ridge`. It is topped up as it is forgotten, so weights cannot wind up.
        forgetting: A row that is k rows old has weight forgetting^k.
    """

    def __init__(self, ridge: float = 1e-6, forgetting: float = 1.0) -> None:
        super().__init__()
        self.ridge_ = checks.number("ridge", ridge, positive=True)
        self.forgetting = checks.number("forgetting", forgetting, 1, positive=True)

    def _empty(self, features: int, outputs: int) -> list[Any]:
        return [Triangle(features, outputs).penalised(self.ridge_)]

    def _add(self, table: np.ndarray) -> None:
        (factor,) = self.parts
        if self.forgetting < 1:
            fading = np.sqrt(self.forgetting) ** np.arange(len(table))[::-1]
            factor.matrix *= np.sqrt(self.forgetting) ** len(table)
            table = np.vstack([table * fading[:, None], self._top_up(fading)])
        factor.add(table)

    def _top_up(self, fading: np.ndarray) -> np.ndarray:
        """Each row gives back to the next few weights, in turn, the ridge that they have lost."""
        features, width = self.parts[0].features, len(self.parts[0].matrix)
        period = int(np.clip(-5 / np.log(self.forgetting), 1, features))  # rows between turns
        turns = (self.rows + np.arange(len(fading))) % period
        due = np.bincount(turns, fading**2, period)[np.arange(features) % period]
        (weights,) = np.nonzero(due)
        rows = np.zeros((len(weights), width))
        lost = self.ridge_ * (1 - self.forgetting**period)
        rows[np.arange(len(weights)), weights] = np.sqrt(lost * due[weights])
        return rows

    def _solve(self) -> np.ndarray:
        return self.parts[0].back_substitute()
