"""A reservoir's settings, the weights drawn from them, and ensembles of reservoirs."""

import os
from collections.abc import Iterable
from functools import cached_property, lru_cache, partial
from typing import Any, Self

import numpy as np

from ravine import storage
from ravine.reservoir import checks, segments, sparse, topologies
from ravine.reservoir.network import Network, Weights

MAX_UNITS = 1_000_000
FORMAT_VERSION = 1
RECURRENT, BIAS, INPUT, FEEDBACK, NOISE = range(5)  # a random stream for each


class Reservoir:
    """A fixed random recurrent network, h ← (1 − a)h + a·tanh(Wh + W_in x + W_fb y + b) + noise.

    Args:
        units: The size of h. A matrix given as `topology` brings its own.
        spectral_radius: W is scaled to exactly this. None leaves a given matrix as it is.
        leak_rate: a, above 0 and at most 1: one number, or one for each unit.
        connections: How many units each unit reads.
        topology: "diagonals", "random", "ring", or a square matrix, dense or sparse.
        input_scale: W_in is uniform within ± this: one number, or one for each channel.
        input_connectivity: The share of units that each channel reaches.
        bias: b is uniform within ± this.
        feedback_scale: W_fb is uniform within ± this.
        noise: Added to each state of a driven run, uniform within ± this.
        dtype: "float32" or "float64".
        random_state: A seed. Changing one setting leaves the other matrices as they were.

    The first call fixes the number of channels. Every call starts from rest, or from `state`.

    >>> Reservoir(units=50, random_state=0).run(np.sin(np.arange(200))).shape
    (200, 50)
    """

    def __init__(
        self,
        units: int = 500,
        *,
        spectral_radius: float | None = 0.9,
        leak_rate: Any = 1.0,
        connections: int = 10,
        topology: Any = "diagonals",
        input_scale: Any = 1.0,
        input_connectivity: float = 1.0,
        bias: float = 0.2,
        feedback_scale: float = 1.0,
        noise: float = 0.0,
        dtype: Any = "float32",
        random_state: Any = None,
    ) -> None:
        self.units = checks.integer("units", units, 1, MAX_UNITS)
        if isinstance(topology, str):
            self.topology: Any = checks.choice("topology", topology, topologies.TOPOLOGIES)
        else:
            self.topology = topologies.given(topology)
            self.units = len(self.topology.values)
        if spectral_radius is not None or isinstance(topology, str):
            spectral_radius = checks.number("spectral_radius", spectral_radius)
        self.spectral_radius = spectral_radius
        self.leak_rate = checks.numbers("leak_rate", leak_rate, 1, positive=True)
        checks.one_or_each("leak_rate", self.leak_rate, self.units, "units")
        self.connections = min(checks.integer("connections", connections, 1), self.units)
        self.input_scale = checks.numbers("input_scale", input_scale)
        self.input_connectivity = checks.number(
            "input_connectivity", input_connectivity, 1, positive=True
        )
        self.bias = checks.number("bias", bias)
        self.feedback_scale = checks.number("feedback_scale", feedback_scale)
        self.noise = checks.number("noise", noise)
        self.dtype = checks.float_type(dtype)
        self.random_state = checks.seed(random_state)
        self._network: Network | None = None

    def run(self, x: Any, y: Any = None, *, state: Any = None) -> Any:
        """The states (steps, units) for x (steps, channels); a list for a list of sequences.

        With `y` the outputs are fed back by teacher forcing: step t sees y[t − 1], and the first
        step zeros. `x` may then be None. To continue a run, pass its last row as `state`.
        """
        states = Ensemble([self]).run(x, y, state=state)
        return [each[0] for each in states] if isinstance(states, list) else states[0]

    def generate(
        self, readout: Any, steps: int, *, last: Any, x: Any = None, state: Any = None
    ) -> np.ndarray:
        """Close the loop for (steps, outputs): y[t] = [h[t], x[t], y[t − 1], 1] @ readout.

        `last` is the output before the first step.
        """
        return Ensemble([self]).generate([readout], steps, last=last, x=x, state=state)[0]

    @property
    def matrix(self) -> Any:
        """A copy of W, as a SciPy sparse array."""
        return self._recurrent.to_scipy()

    def network(self, inputs: int, outputs: int = 0) -> Network:
        """The weights for this many input and fed-back channels, drawn on the first call."""
        if self._network is None:
            scale = checks.one_or_each("input_scale", self.input_scale, inputs, "channels")
            driven = self._draw_inputs(INPUT, inputs) * scale
            fed_back = self._draw_inputs(FEEDBACK, outputs) * self.feedback_scale
            bias = self._stream(BIAS).uniform(-self.bias, self.bias, self.units)
            leak = np.full(self.units, self.leak_rate)
            weights = Weights(self._recurrent, leak, bias, np.hstack([driven, fed_back]))
            self._network = Network([weights], self.dtype)
        return self._network

    def draw_noise(self, first: int, steps: int) -> np.ndarray:
        """The state noise from step `first` on, the same however a run is cut into chunks."""
        bits = np.random.PCG64([self.random_state, NOISE]).advance(first * self.units)
        return np.random.Generator(bits).uniform(-self.noise, self.noise, (steps, self.units))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings and the weights to one file, without pickle."""
        storage.save(path, "reservoir", FORMAT_VERSION, *self.to_stored())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls.from_stored(*storage.load(path, "reservoir", FORMAT_VERSION)[:2])

    def to_stored(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """The weights are kept, not just the seed: NumPy may change its random streams."""
        settings = {name: value for name, value in vars(self).items() if name[0] != "_"}
        settings["topology"] = self.topology if isinstance(self.topology, str) else None
        drawn = self._network.members[0].to_arrays() if self._network else {}
        return self._recurrent._asdict() | drawn, settings

    @classmethod
    def from_stored(cls, arrays: dict[str, np.ndarray], settings: dict[str, Any]) -> Self:
        matrix = sparse.Sparse(arrays["values"], arrays["columns"])
        reservoir = cls(**settings | {"topology": settings["topology"] or matrix.to_scipy()})
        reservoir._recurrent = matrix
        if "inputs" in arrays:
            reservoir._network = Network([Weights.from_arrays(arrays)], reservoir.dtype)
        return reservoir

    @cached_property
    def _recurrent(self) -> sparse.Sparse:
        if self.spectral_radius is None:
            return self.topology
        if isinstance(self.topology, str):
            matrix, radius = _draw(self.topology, self.units, self.connections, self.random_state)
        elif (radius := sparse.spectral_radius(matrix := self.topology)) == 0:
            raise ValueError("the topology matrix has spectral radius 0: pass spectral_radius=None")
        return matrix._replace(values=matrix.values * (self.spectral_radius / radius))

    def _stream(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.random_state, purpose])

    def _draw_inputs(self, purpose: int, channels: int) -> np.ndarray:
        rng = self._stream(purpose)
        weights = rng.uniform(-1, 1, (channels, self.units))
        if self.input_connectivity < 1:
            reached = np.arange(self.units) < max(1, round(self.input_connectivity * self.units))
            weights *= rng.permuted(np.broadcast_to(reached, weights.shape), axis=1)
        return weights.T


class Ensemble:
    """Reservoirs of one size and dtype, run in one parallel call.

    The calls are `Reservoir`'s, and every state, readout and result has the members in front.
    """

    def __init__(self, members: Iterable[Reservoir]) -> None:
        self.members = list(members)
        if len({(member.units, member.dtype) for member in self.members}) != 1:
            raise ValueError("an ensemble needs one or more reservoirs of the same units and dtype")
        self._network: Network | None = None

    def network(self, inputs: int, outputs: int = 0) -> Network:
        if self._network is None:
            each = [member.network(inputs, outputs) for member in self.members]
            if len({network.channels for network in each}) > 1:
                raise ValueError("the members have already run on different numbers of channels")
            joined = [network.members[0] for network in each]
            self._network = each[0] if len(each) == 1 else Network(joined, each[0].dtype)
        return self._network

    def run(self, x: Any, y: Any = None, *, state: Any = None) -> Any:
        """The states (members, steps, units); a list of those for a list of sequences."""
        many = checks.is_many(y if x is None else x)
        xs, ys = checks.paired(x, y, many)
        network = self.network(xs[0].shape[1], ys[0].shape[1])
        edges = np.cumsum([0, *map(len, xs)])
        inputs = np.concatenate(xs, dtype=network.dtype)
        if y is not None:
            inputs = np.hstack([inputs, np.concatenate([_delayed(each) for each in ys])])
        noisy = any(member.noise for member in self.members)
        noise = np.array([m.draw_noise(0, len(inputs)) for m in self.members]) if noisy else None
        out = np.empty((len(self.members), len(inputs), network.units), network.dtype)
        start = _start(network, state, len(xs))
        if noisy:
            network.drive(inputs, edges, start, out, noise)
        else:
            segments.run(network, inputs, edges, start, partial(network.drive, inputs, out=out))
        return np.split(out, edges[1:-1], axis=1) if many else out

    def generate(
        self, readouts: Any, steps: int, *, last: Any, x: Any = None, state: Any = None
    ) -> np.ndarray:
        """Each member's closed loop, (members, steps, outputs)."""
        steps = checks.integer("steps", steps, 0)
        known = np.empty((steps, 0)) if x is None else checks.sequence("x", x)
        if len(known) != steps:
            raise ValueError(f"x has {len(known)} rows for {steps} steps")
        readouts = np.array(checks.sequences("readout", readouts)).swapaxes(1, 2)
        members, outputs, rows = readouts.shape
        network = self.network(known.shape[1], outputs)
        if members != len(self.members) or rows != network.units + network.channels + 1:
            wanted = network.units + network.channels + 1
            raise ValueError(f"each reservoir needs a readout of {wanted} rows, for [h, x, y, 1]")
        last = checks.spread("last", last, (members, outputs))[:, None]
        return network.close_loop(readouts, None, known, _start(network, state, 1), last)[:, 0]


@lru_cache(maxsize=4)  # a search over settings asks for the same few matrices many times
def _draw(topology: str, units: int, connections: int, seed: int) -> tuple[sparse.Sparse, float]:
    rng = np.random.default_rng([seed, RECURRENT])
    matrix = topologies.TOPOLOGIES[topology](units, connections, rng)
    return matrix, sparse.spectral_radius(matrix)


def _delayed(y: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros_like(y[:1]), y[:-1]])


def _start(network: Network, state: Any, sequences: int) -> np.ndarray:
    """One state for all, or one for each member, or one for each member and sequence."""
    start = network.rest(sequences)
    if state is not None:
        by_member = np.ndim(state) == 2 and len(start) > 1
        start[:] = checks.spread(
            "state", np.array(state)[:, None] if by_member else state, start.shape
        )
    return start
