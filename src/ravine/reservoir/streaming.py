"""Long or many sequences a chunk at a time: their scale, and a reservoir's states on them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import blas

from ravine.reservoir.network import Network

CHUNK_ROWS = 2048
CHUNK_VALUES = 250_000  # a narrow table takes more rows, up to this size
SETTLING_STEPS = 300


class Piece(NamedTuple):
    sequence: int
    start: int
    stop: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)


def chunks(lengths: Sequence[int], width: int) -> Iterator[list[Piece]]:
    """All the sequences in order, cut and grouped into chunks of equal size."""
    size = room = max(CHUNK_ROWS, CHUNK_VALUES // width)
    pieces = []
    for sequence, length in enumerate(lengths):
        start = 0
        while start < length:
            stop = min(length, start + room)
            pieces.append(Piece(sequence, start, stop))
            room, start = room - (stop - start), stop
            if not room:
                yield pieces
                pieces, room = [], size
    if pieces:
        yield pieces


def join(sequences: Sequence[np.ndarray], pieces: list[Piece]) -> np.ndarray:
    return np.concatenate([sequences[p.sequence][p.rows] for p in pieces], dtype=np.float64)


def steps(pieces: list[Piece]) -> np.ndarray:
    """Each row's position in its own sequence."""
    return np.concatenate([np.arange(piece.start, piece.stop) for piece in pieces])


def first(sequences: Sequence[np.ndarray], rows: int, shortest: int = 1) -> list[np.ndarray]:
    """A copy of the first rows of all, without cutting a sequence to less than `shortest`."""
    kept = []
    for sequence in sequences:
        if rows < shortest:
            break
        kept.append(np.array(sequence[:rows], np.float64))
        rows -= len(sequence)
    return kept


class Scaling(NamedTuple):
    """To mean 0 and standard deviation 1 in each channel."""

    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray]) -> Self:
        lengths = [len(each) for each in sequences]

        def parts() -> Iterator[np.ndarray]:
            return (join(sequences, each) for each in chunks(lengths, sequences[0].shape[1]))

        size = np.max([np.abs(part).max(axis=0) for part in parts()], axis=0)
        size[size == 0] = 1  # in these units the squares can neither overflow nor vanish
        mean = sum((part / size).sum(axis=0) for part in parts()) / sum(lengths)
        squares = sum(np.square(part / size - mean).sum(axis=0) for part in parts())
        deviation = np.sqrt(squares / sum(lengths))
        return cls(mean * size, np.where(deviation > 1e-14, deviation, 1) * size)

    def apply(self, values: np.ndarray) -> np.ndarray:
        return (values - self.mean) / self.deviation

    def undo(self, values: np.ndarray) -> np.ndarray:
        return values * self.deviation + self.mean


def settled(network: Network) -> np.ndarray:
    """The state under a steady mean input. With a bias, zero is far from any state in use."""
    state, out = network.rest(), np.empty((1, SETTLING_STEPS, network.units))
    network.drive(np.zeros((SETTLING_STEPS, network.channels)), [0, SETTLING_STEPS], state, out)
    return state[0, 0]


def tables(
    network: Network,
    lengths: Sequence[int],
    columns: Callable[[list[Piece]], np.ndarray],
    start: np.ndarray,
    noise: Callable[[int], np.ndarray] | None = None,
) -> Iterator[tuple[list[Piece], np.ndarray]]:
    """Each chunk's pieces and its table [states, columns], which the next chunk overwrites.

    The first of the `columns` drive the network. Each sequence begins in the state `start`, and
    `noise` gives the state noise for so many more rows.
    """
    buffer, carried = np.empty((0, 0)), None
    for pieces in chunks(lengths, network.units + network.channels):
        known = columns(pieces)
        if not len(buffer):
            buffer = np.empty((len(known), network.units + known.shape[1]))
        table = buffer[: len(known)]
        table[:, network.units :] = known
        firsts = [carried if piece.start else start for piece in pieces]
        state = np.array([firsts], network.dtype)
        edges = np.cumsum([0, *(piece.stop - piece.start for piece in pieces)])
        added = noise(len(known)) if noise else None
        network.drive(known[:, : network.channels], edges, state, table[None], added)
        carried = state[0, -1]
        yield pieces, table


def product(table: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """table @ weights through SciPy: NumPy's own BLAS threads would fight those of the solvers."""
    if weights.shape[1] == 1:
        return blas.dgemv(1.0, table.T, weights[:, 0], trans=1)[:, None]
    return blas.dgemm(1.0, weights, table.T, trans_a=1).T
