"""Which units feed which. Each topology draws a recurrent matrix at any scale."""

from typing import Any

import numpy as np

from ravine.reservoir.sparse import Sparse


def diagonals(units: int, connections: int, rng: np.random.Generator) -> Sparse:
    """Weights on a few cyclic diagonals: as rich as `random`, and its product needs no gather."""
    offsets = np.sort(rng.choice(units, connections, replace=False))
    return Sparse.from_diagonals(rng.standard_normal((units, connections)), offsets)


def random(units: int, connections: int, rng: np.random.Generator) -> Sparse:
    """Each unit reads its own choice of units."""
    columns = [rng.choice(units, connections, replace=False) for _ in range(units)]
    return Sparse(rng.standard_normal((units, connections)), np.sort(columns))


def ring(units: int, connections: int, rng: np.random.Generator) -> Sparse:
    """Each unit reads the one before it, with equal weights (Rodan and Tiňo's simple cycle)."""
    return Sparse.from_diagonals(np.ones((units, 1)), np.array([-1]))


TOPOLOGIES = {"diagonals": diagonals, "random": random, "ring": ring}


def given(matrix: Any) -> Sparse:
    """The user's own matrix, dense or sparse."""
    from scipy.sparse import csr_array, issparse

    matrix = matrix if issparse(matrix) else np.asarray(matrix)
    if matrix.ndim != 2 or not 0 < matrix.shape[0] == matrix.shape[1]:
        names = ", ".join(map(repr, TOPOLOGIES))
        raise ValueError(f"topology must be {names} or a square matrix, not shape {matrix.shape}")
    if matrix.dtype.kind not in "biuf":
        raise ValueError(f"the topology matrix must hold real numbers, not {matrix.dtype}")
    matrix = csr_array(matrix, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    if not np.isfinite(matrix.data).all():
        raise ValueError("the topology matrix holds NaN or infinite weights")
    return Sparse.from_matrix(matrix)
