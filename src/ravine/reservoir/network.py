"""Drawn weights, laid out for the kernels, and the two ways to run them."""

import os
from typing import Any, NamedTuple

import numpy as np

from ravine.reservoir import kernels, sparse
from ravine.reservoir.lanes import LANES, aligned_zeros

THREADS_FROM = 200_000  # unit updates; less work than this is over before a second thread starts


class Weights(NamedTuple):
    """One reservoir. `inputs` is (units, channels), with the fed-back outputs last."""

    recurrent: sparse.Sparse
    leak: np.ndarray
    bias: np.ndarray
    inputs: np.ndarray

    def to_arrays(self) -> dict[str, np.ndarray]:
        fields = self._asdict()
        return fields.pop("recurrent")._asdict() | fields

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Weights":
        """The kernels check no bounds, so what comes from a file is checked here."""
        matrix = sparse.Sparse(arrays["values"], arrays["columns"])
        weights = cls(matrix, arrays["leak"], arrays["bias"], arrays["inputs"])
        units = len(matrix.values)
        lengths = {len(array) for array in weights.to_arrays().values()}
        inside = (matrix.columns >= 0) & (matrix.columns < units)
        if lengths != {units} or matrix.columns.shape != matrix.values.shape or not inside.all():
            raise ValueError("the saved reservoir's arrays do not fit each other")
        return weights


class Network:
    """Reservoirs of one size that run side by side. States are (members, sequences, units)."""

    def __init__(self, members: list[Weights], dtype: Any) -> None:
        self.members, self.dtype = members, np.dtype(dtype)
        self.units, self.channels = members[0].inputs.shape
        tables = [np.column_stack([each.leak, each.bias, each.inputs]) for each in members]
        recurrent = sparse.pack([each.recurrent for each in members], dtype)
        self.arrays = (sparse.blocks(tables, dtype), *recurrent)

    def rest(self, sequences: int = 1) -> np.ndarray:
        return np.zeros((len(self.members), sequences, self.units), self.dtype)

    def drive(
        self,
        inputs: np.ndarray,
        edges: Any,
        state: np.ndarray,
        out: np.ndarray,
        noise: np.ndarray | None = None,
    ) -> None:
        """Run the sequences inputs[edges[s]:edges[s + 1]], and advance `state` in place.

        The states go to the first columns of `out`, which is (members, steps, units or more).
        """
        self._check_channels(inputs.shape[1])
        self._check_state(state, len(edges) - 1)
        if out.shape[:2] != (len(state), len(inputs)) or out.shape[2] < self.units:
            raise ValueError(f"out of shape {out.shape} has no room for these states")
        if out.dtype.itemsize < self.dtype.itemsize or not out.flags.c_contiguous:
            raise ValueError(f"out must be contiguous, and at least as precise as {self.dtype}")
        if noise is not None:
            out[..., : self.units] = noise
        inputs = np.require(inputs, self.dtype, ["C", "W"])
        edges = np.asarray(edges, np.int64)
        threads = _threads(state, len(inputs) // state.shape[1])
        kernels.drive(threads, *self.arrays, inputs, edges, state, out, noise is not None)

    def read_out(
        self,
        readouts: np.ndarray,
        known: np.ndarray,
        edges: Any,
        state: np.ndarray,
        y: np.ndarray,
        last: np.ndarray | None = None,
        limits: np.ndarray | None = None,
    ) -> None:
        """As `drive`, into y (members, steps, outputs), within limits[0] and limits[1].

        A readout is (outputs, units + channels + 1). With `last`, the outputs are fed back.
        """
        outputs = y.shape[2]
        before = np.empty((*state.shape[:2], 0 if last is None else outputs))
        before[:] = 0 if last is None else last
        limits = np.repeat([[-np.inf], [np.inf]], outputs, axis=1) if limits is None else limits
        self._check_channels(known.shape[1] + before.shape[2])
        self._check_state(state, len(edges) - 1)
        wanted = (len(state), outputs, self.units + self.channels + 1), (2, outputs)
        if (readouts.shape, limits.shape) != wanted or y.shape[:2] != (len(state), len(known)):
            raise ValueError(f"readouts of shape {readouts.shape} do not fit these reservoirs")
        on_states = aligned_zeros((len(state), outputs, -(-self.units // LANES) * LANES), float)
        on_states[..., : self.units] = readouts[..., : self.units]
        arrays = [np.require(a, float, ["C", "W"]) for a in (readouts[..., self.units :], limits)]
        inputs = np.require(known, self.dtype, ["C", "W"]), np.asarray(edges, np.int64)
        threads = _threads(state, len(known) // state.shape[1])
        kernels.read_out(threads, *self.arrays, on_states, *arrays, *inputs, state, before, y)

    def close_loop(
        self, readouts: np.ndarray, limits: Any, known: np.ndarray, state: np.ndarray, last: Any
    ) -> np.ndarray:
        """Feed the outputs back from each start: (members, starts, steps, outputs)."""
        members, starts, steps, outputs = *state.shape[:2], len(known), readouts.shape[1]
        y, edges = np.empty((members, starts * steps, outputs)), np.arange(starts + 1) * steps
        self.read_out(readouts, np.tile(known, (starts, 1)), edges, state, y, last, limits)
        return y.reshape(members, starts, steps, outputs)

    def _check_state(self, state: np.ndarray, sequences: int) -> None:
        if state.shape != (wanted := (len(self.members), sequences, self.units)):
            raise ValueError(f"the state has shape {state.shape}, not {wanted}")

    def _check_channels(self, channels: int) -> None:
        if channels != self.channels:
            raise ValueError(f"this reservoir takes {self.channels} channels, not {channels}")


def _threads(state: np.ndarray, steps: int) -> int:
    if state.shape[0] * state.shape[1] == 1 or state.size * steps < THREADS_FROM:
        return 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(limit) if limit.isdecimal() else os.cpu_count() or 1
