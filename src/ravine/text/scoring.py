"""What a text costs a network, token by token."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ravine.text.network import Network

_AT_ONCE = 8192  # tokens in a call of the network
_STRETCHES, _SHORTEST_STRETCH, _WARM_UP = 16, 2048, 768
_SAME_STATE = 1e-4


@dataclass(frozen=True)
class Score:
    nats: float
    tokens: int
    unseen: int = 0  # of the tokens; each is charged as the unknown token

    @property
    def nats_per_token(self) -> float:
        return self.nats / self.tokens

    @property
    def bits_per_token(self) -> float:
        return self.nats_per_token / math.log(2)

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.nats_per_token, 700))

    def as_dict(self) -> dict[str, float]:
        names = "nats_per_token", "bits_per_token", "perplexity", "tokens", "unseen"
        return {name: getattr(self, name) for name in names}


@torch.no_grad()
def read(network: Network, ids: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The cost of each of `ids` (T, B) but the first row, and the state before the last row."""
    steps, costs = max(1, _AT_ONCE // ids.shape[1]), []
    for inputs, targets in zip(ids[:-1].split(steps), ids[1:].split(steps), strict=True):
        hidden, state = network(inputs, state)
        costs.append(network.costs(hidden, targets)[0])
    assert state is not None
    return torch.cat(costs), state


def sequence_costs(network: Network, sequences: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The cost of every token but the first in each sequence, read from the initial state."""
    costs: dict[int, np.ndarray] = {}
    for group in _alike([len(each) for each in sequences]):
        ids = pad_sequence([torch.from_numpy(sequences[i].astype(np.int64)) for i in group])
        found = read(network, ids)[0].double().numpy()
        costs |= {i: found[: len(sequences[i]) - 1, column] for column, i in enumerate(group)}
    return [costs[i] for i in range(len(sequences))]


def window_nats(network: Network, ids: np.ndarray, window: int) -> float:
    """Disjoint windows of targets, each read from the initial state. ids[0] is no target."""
    if window >= min(len(ids), _STRETCHES * _SHORTEST_STRETCH):
        starts = range(0, len(ids) - 1, window)
        return sum(stream_nats(network, ids[i : i + window + 1]) for i in starts)
    total = 0.0
    for block in _blocks(ids, window * max(64, _AT_ONCE // window)):
        starts = range(0, len(block) - 1, window)
        costs = sequence_costs(network, [block[i : i + window + 1] for i in starts])
        total += sum(map(np.sum, costs))
    return total


def stream_nats(network: Network, ids: np.ndarray) -> float:
    """All of `ids` as one stream. ids[0] is no target."""
    total, state = 0.0, network.initial_state(1)
    for block in _blocks(ids, 8 * _STRETCHES * _SHORTEST_STRETCH):
        nats, state = _side_by_side(network, torch.from_numpy(block.astype(np.int64)), state)
        total += nats
    return total


def _side_by_side(network: Network, ids: Tensor, state: Tensor) -> tuple[float, Tensor]:
    """One stream at the speed of a batch, since a network forgets.

    Each stretch starts from a guess, got by reading a little of the one before. Any whose guess
    proves not to be the state in which the one before ended is read again from that state.
    """
    count = min(_STRETCHES, (len(ids) - 1) // _SHORTEST_STRETCH)
    total = 0.0
    if count > 1:
        length = (len(ids) - 1) // count
        stretches = ids.unfold(0, length + 1, length).t()
        with torch.no_grad():
            starts = torch.cat([state, network(stretches[-1 - _WARM_UP : -1, :-1])[1]], 2)
        ends, nats, unsure = starts.clone(), torch.zeros(count).double(), torch.arange(count)
        while len(unsure):
            costs, ends[:, :, unsure] = read(network, stretches[:, unsure], starts[:, :, unsure])
            nats[unsure] = costs.double().sum(0)
            same = starts[:, :, 1:].isclose(ends[:, :, :-1], _SAME_STATE, _SAME_STATE, True)
            unsure = 1 + (~same.all((0, 1, 3))).nonzero()[:, 0]
            starts[:, :, unsure] = ends[:, :, unsure - 1]
        total, state, ids = float(nats.sum()), ends[:, :, -1:], ids[count * length :]
    if len(ids) > 1:
        costs, state = read(network, ids[:, None], state)
        total += float(costs.double().sum())
    return total, state


def _blocks(ids: np.ndarray, targets: int) -> Iterator[np.ndarray]:
    return (ids[i : i + targets + 1] for i in range(0, len(ids) - 1, targets))


def _alike(lengths: Sequence[int]) -> Iterable[list[int]]:
    """Batches of sequences, none under half as long as its longest."""
    group: list[int] = []
    for i in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if group and (len(group) == 512 or 2 * lengths[i] < lengths[group[0]]):
            yield group
            group = []
        group.append(i)
    if group:
        yield group
