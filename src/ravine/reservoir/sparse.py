"""A square sparse matrix with as many entries in every row, and its exact spectral radius."""

from typing import Any, NamedTuple, Self

import numpy as np

from ravine.reservoir import kernels
from ravine.reservoir.lanes import LANES, aligned_zeros

DENSE_EIGENVALUES_UP_TO = 80  # units; above this, Arnoldi iteration is the faster
GATHER_COST = 4  # an entry at a scattered position takes about as long as this many on a diagonal


class Sparse(NamedTuple):
    """W[i, columns[i, k]] is values[i, k]. Entries at the same position add."""

    values: np.ndarray
    columns: np.ndarray

    @classmethod
    def from_diagonals(cls, values: np.ndarray, offsets: np.ndarray) -> Self:
        return cls(values, (np.arange(len(values))[:, None] + offsets) % len(values))

    @classmethod
    def from_matrix(cls, matrix: Any) -> Self:
        """From a SciPy CSR array: by diagonals where its entries lie on few of them."""
        units, counts = matrix.shape[0], np.diff(matrix.indptr)
        rows = np.repeat(np.arange(units), counts)
        offsets, slots = np.unique((matrix.indices - rows) % units, return_inverse=True)
        if len(offsets) <= GATHER_COST * counts.max():
            result = cls.from_diagonals(np.zeros((units, len(offsets))), offsets)
        else:
            slots = np.arange(len(rows)) - matrix.indptr[rows]
            result = cls(np.zeros((units, counts.max())), np.zeros((units, counts.max()), int))
            result.columns[rows, slots] = matrix.indices
        result.values[rows, slots] = matrix.data
        return result

    def to_scipy(self) -> Any:
        from scipy.sparse import csr_array

        rows = np.indices(self.values.shape)[0]
        entries = self.values.ravel(), (rows.ravel(), self.columns.ravel())
        matrix = csr_array(entries, shape=(len(rows), len(rows)))
        matrix.eliminate_zeros()
        return matrix

    def dense(self) -> np.ndarray:
        matrix = np.zeros((len(self.values),) * 2)
        np.add.at(matrix, (np.indices(self.values.shape)[0], self.columns), self.values)
        return matrix

    def is_diagonals(self) -> bool:
        return np.array_equal(self.from_diagonals(self.values, self.columns[0])[1], self.columns)


def pack(matrices: list[Sparse], dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """The kernels' `values` and `sources`, with one member along the first axis."""
    values = blocks([matrix.values for matrix in matrices], dtype)
    if not all(matrix.is_diagonals() for matrix in matrices):
        return values, blocks([matrix.columns for matrix in matrices], np.uint32)
    offsets = blocks([matrix.columns[:1] for matrix in matrices], np.int64)
    return values, offsets[:, 0, :, 0].copy()


def blocks(tables: list[np.ndarray], dtype: Any) -> np.ndarray:
    """Tables (units, k) as (table, block of units, k, lane), filled out with zeros."""
    count, width = -(-len(tables[0]) // LANES), max(table.shape[1] for table in tables)
    padded = np.zeros((len(tables), count * LANES, width), dtype)
    for target, table in zip(padded, tables, strict=True):
        target[: len(table), : table.shape[1]] = table
    result = aligned_zeros((len(tables), count, width, LANES), dtype)
    result[:] = padded.reshape(len(tables), count, LANES, width).swapaxes(2, 3)
    return result


def spectral_radius(matrix: Sparse) -> float:
    """The largest modulus of an eigenvalue: that of the strongest group of units that loop."""
    if len(matrix.values) <= DENSE_EIGENVALUES_UP_TO:
        return _dense_radius(matrix)
    from scipy.sparse.csgraph import connected_components

    whole = matrix.to_scipy()
    count, group = connected_components(whole, connection="strong")
    if count == 1:
        return _connected_radius(matrix)
    sizes = np.bincount(group)
    loops = (np.flatnonzero(group == label) for label in np.flatnonzero(sizes > 1))
    radii = [_connected_radius(Sparse.from_matrix(whole[each][:, each])) for each in loops]
    return float(max([*radii, np.abs(whole.diagonal()[sizes[group] == 1]).max(initial=0)]))


def _dense_radius(matrix: Sparse) -> float:
    return float(np.abs(np.linalg.eigvals(matrix.dense())).max())


def _connected_radius(matrix: Sparse) -> float:
    units, entries = len(matrix.values), matrix.values[matrix.values != 0]
    if len(entries) == units:  # one cycle: every eigenvalue has the weights' geometric mean
        return float(np.exp(np.log(np.abs(entries)).mean()))
    return _dense_radius(matrix) if units <= DENSE_EIGENVALUES_UP_TO else _arnoldi_radius(matrix)


def _arnoldi_radius(matrix: Sparse) -> float:
    """Arnoldi iteration on a high power of W.

    The eigenvalues of a random matrix crowd the rim of a disc. On W itself the iteration is slow
    and may settle on the wrong one; the power spreads their moduli apart.
    """
    from scipy.sparse.linalg import ArpackError, LinearOperator, eigs

    units = len(matrix.values)
    exponent = int(np.clip(units // 8, 16, 256))
    (values,), (sources,) = pack([matrix], np.float64)
    start = np.random.default_rng(0).standard_normal(units)
    scale = 1 / np.sqrt(np.square(matrix.values).sum() / units)
    for steps in 16, exponent:  # bring the radius near 1, so that the power cannot overflow
        start = kernels.power(values, sources, start / np.abs(start).max(), steps, scale)
        if not 0 < (growth := np.abs(start).max()) < np.inf:
            return _dense_radius(matrix)
        scale /= growth ** (1 / steps)

    def product(vector: np.ndarray) -> np.ndarray:
        return kernels.power(values, sources, vector, exponent, scale)

    operator = LinearOperator((units, units), product, dtype=np.float64)
    try:
        top = eigs(operator, 2, v0=start, tol=1e-9, maxiter=30, return_eigenvectors=False)
    except ArpackError:
        return _dense_radius(matrix)
    return float(np.abs(top).max() ** (1 / exponent) / scale)
