"""Writing text: a network that reads one token at a time, and the draw of the next."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ravine import jit
from ravine.nn.live import Live
from ravine.text.network import EMBEDDING_GAIN, Network


@dataclass(frozen=True)
class Choice:
    """How a token is drawn. Temperature 0 takes the likeliest."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"top-k must be at least 1, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top-p must be above 0 and at most 1, not {self.top_p}")


class Reader:
    """`streams` copies of a network that has read `context`, as one compiled program."""

    def __init__(self, network: Network, context: np.ndarray, streams: int = 1) -> None:
        state, ids = network.initial_state(1), torch.from_numpy(context)
        with torch.no_grad():
            for part in ids[:-1, None].split(4096) if len(ids) > 1 else ():
                _, state = network(part, state)
            tokens = ids[-1:].repeat(1, streams)
            self._live, logits = _chain(network, tokens, state.expand(-1, -1, streams, -1))
        self._tokens, self._logits = tokens.numpy()[0], logits.numpy()[0]
        self._edges = np.array(network.output.edges)

    def log_probabilities(self) -> np.ndarray:
        """Of each token after the context."""
        self._live.step()
        scores = self._logits[0].astype(np.float64)
        _join_clusters(scores, self._edges)
        return torch.from_numpy(scores[: self._edges[-1]]).log_softmax(0).numpy()

    def write(self, choice: Choice, rng: np.random.Generator) -> Iterator[list[int]]:
        """A token for each stream, without end. The unknown token is never drawn."""
        options = float(choice.temperature), choice.top_k or 0, float(choice.top_p)
        while True:
            for chances in rng.random((256, len(self._tokens))):
                self._live.step()
                _draw(self._logits, self._edges, options, chances, self._tokens)
                yield self._tokens.tolist()


def _chain(network: Network, tokens: Tensor, state: Tensor) -> tuple[Live, Tensor]:
    live, x = Live(), tokens
    if network.projection is not None:
        x = live.linear(x, EMBEDDING_GAIN * network.output.tokens.weight.t())
    for layer, parts in zip(network.layers, state, strict=True):
        x = live.recurrent(x, layer, list(parts))
    if network.projection is not None:
        x = live.linear(x, network.projection.weight)
    return live, live.linear(x, *network.output.joined())


@jit.kernel
def _join_clusters(scores: np.ndarray, edges: np.ndarray) -> None:
    """Put each cluster's logits on the scale of the head's. The clusters' own come last."""
    for c in range(1, len(edges) - 1):
        members = scores[edges[c] : edges[c + 1]]
        top = members.max()
        members += scores[edges[-1] + c - 1] - top - np.log(np.exp(members - top).sum())


@jit.kernel
def _draw(
    logits: np.ndarray,
    edges: np.ndarray,
    options: tuple[float, int, float],
    chances: np.ndarray,
    tokens: np.ndarray,
) -> None:
    temperature, top_k, top_p = options
    for stream in range(len(tokens)):
        _join_clusters(logits[stream], edges)
        scores = logits[stream, 1 : edges[-1]]
        best = scores.argmax()
        if temperature > 1e-6 and top_k != 1:
            weights = np.exp((scores - scores[best]) * np.float32(1 / temperature))
            if top_k or top_p < 1:
                weights[weights < _lightest_kept(weights, top_k, top_p)] = 0
            best = _at_share(weights, chances[stream], best)
        tokens[stream] = 1 + best


@jit.kernel
def _at_share(weights: np.ndarray, share: float, otherwise: int) -> int:
    total = 0.0
    for weight in weights:
        total += weight
    left = share * total
    for i, weight in enumerate(weights):
        left -= weight
        if left < 0:
            return i
    return otherwise


@jit.kernel
def _lightest_kept(weights: np.ndarray, top_k: int, top_p: float) -> float:
    """Top-k first, then the fewest of those that hold top-p of their weight."""
    ranked = np.sort(weights)[::-1][: top_k or len(weights)]
    return ranked[_at_share(ranked, top_p, len(ranked) - 1)]
