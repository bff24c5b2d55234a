"""An output layer whose cost hardly grows with the vocabulary."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from ravine import linalg

HEAD = 512  # the commonest tokens, which are predicted directly
_WIDEST = 2048


def cluster_edges(tokens: int) -> list[int]:
    """The id at which the head and each cluster start, and then `tokens`."""
    edges = [0]
    while edges[-1] < tokens:
        edges.append(min(tokens, edges[-1] + min(max(edges[-1], HEAD), _WIDEST)))
    return edges


class ClusteredSoftmax(nn.Module):
    """p(token) = p(its cluster) · p(token | cluster), after Goodman (2001).

    The head chooses among the common tokens and the clusters of rarer ones, so a target costs the
    head and at most one cluster. With no more than `HEAD` tokens this is a plain softmax.
    """

    def __init__(self, features: int, tokens: int) -> None:
        super().__init__()
        self.edges = cluster_edges(tokens)
        self.sizes = [stop - start for start, stop in itertools.pairwise(self.edges)]
        self.tokens = nn.Linear(features, tokens)
        self.clusters = nn.Linear(features, len(self.sizes) - 1) if tokens > HEAD else None

    def forward(self, features: Tensor, targets: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Each target's cost in nats, and the logits that were needed."""
        x, y = features.flatten(0, -2), targets.flatten()
        costs, every = x.new_zeros(len(y)), []
        weights, biases = (self.blocks(*each) for each in self._parameters_by_kind())
        for block, rows, choices in self.choices(y):
            every.append(F.linear(x[rows] if block else x, weights[block], biases[block]))
            costs = costs.index_add(0, rows, F.cross_entropy(every[-1], choices, reduction="none"))
        return costs.view(targets.shape), every

    def mean_cost(self, features: Tensor, targets: Tensor) -> Tensor:
        """The mean of `forward`'s costs in about half the time, with a first derivative only."""
        weights, biases = self._parameters_by_kind()
        return _MeanCost.apply(self, features.flatten(0, -2), targets.flatten(), *weights, *biases)

    def choices(self, y: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """For the head and each cluster in use: its number, its targets, and their places."""
        everyone = torch.arange(len(y), device=y.device)
        if self.clusters is None:
            yield 0, everyone, y
            return
        block = torch.bucketize(y, y.new_tensor(self.edges[1:]), right=True)
        yield 0, everyone, y.where(y < HEAD, HEAD - 1 + block)
        counts = torch.bincount(block, minlength=len(self.sizes)).tolist()
        for i, rows in enumerate(block.argsort(stable=True).split(counts)):
            if i and len(rows):
                yield i, rows, y[rows] - self.edges[i]

    def blocks(self, of_tokens: Tensor, of_clusters: Tensor | None) -> list[Tensor]:
        """Weights or biases, as those of the head and then those of each cluster."""
        if of_clusters is None:
            return [of_tokens]
        common, *rare = of_tokens.split(self.sizes)
        return [torch.cat([common, of_clusters]), *rare]

    def _parameters_by_kind(self) -> list[tuple[Any, Any]]:
        tokens, clusters = self.tokens, self.clusters
        return [
            (getattr(tokens, name), getattr(clusters, name, None)) for name in ("weight", "bias")
        ]

    def joined(self) -> tuple[Tensor, Tensor]:
        """The weight and bias that give every token's logit, and then every cluster's."""
        layers = [layer for layer in (self.tokens, self.clusters) if layer is not None]
        return torch.cat([each.weight for each in layers]), torch.cat([e.bias for e in layers])

    @torch.no_grad()
    def start_from(self, counts: Tensor) -> None:
        """Set the biases so that the first prediction is each token's frequency."""
        counts = counts + 0.5
        parts = [part.log() for part in counts.split(self.sizes)]
        centre = parts[0].mean()
        self.tokens.bias.copy_(torch.cat([part - part.mean() for part in parts]))
        if self.clusters is not None:
            self.clusters.bias.copy_(torch.stack([p.logsumexp(0) for p in parts[1:]]) - centre)


class _MeanCost(torch.autograd.Function):
    """The logits turn into their own gradient, p − onehot, in place and while still in cache."""

    @staticmethod
    def forward(ctx: Any, layer: ClusteredSoftmax, x: Tensor, y: Tensor, *params: Any) -> Tensor:
        weights, biases = layer.blocks(*params[:2]), layer.blocks(*params[2:])
        d_weight, d_bias = (linalg.empty(each.shape, each).zero_() for each in params[::2])
        d_clusters: list[Tensor | None] = [None, None]
        nats, d_x = x.new_zeros(()), x
        for block, rows, choices in layer.choices(y):
            inputs, places = x[rows] if block else x, choices[:, None]
            p = linalg.matmul(inputs, weights[block].t()).add_(biases[block])
            chances = torch.softmax(p, 1, out=p).gather(1, places)
            nats -= chances.clamp(min=torch.finfo(p.dtype).tiny).log().sum()
            delta = p.scatter_(1, places, chances - 1)
            own, size = slice(*layer.edges[block : block + 2]), layer.sizes[block]
            found = linalg.matmul(delta.t(), inputs), delta.sum(0)
            d_weight[own], d_bias[own] = (each[:size] for each in found)
            d_inputs = linalg.matmul(delta, weights[block])
            if block:
                d_x.index_add_(0, rows, d_inputs)
            else:  # the head comes first
                d_x = d_inputs
                if layer.clusters is not None:
                    d_clusters = [each[size:] for each in found]
        ctx.grads, ctx.count = (d_x, d_weight, d_clusters[0], d_bias, d_clusters[1]), len(y)
        return nats / len(y)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        d_x, *rest = (each if each is None else each.mul_(grad / ctx.count) for each in grads)
        return None, d_x, None, *rest
