"""An output layer whose cost hardly grows with the vocabulary."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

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
        if self.clusters is None:
            logits = self.tokens(x)
            return F.cross_entropy(logits, y, reduction="none").view(targets.shape), [logits]

        weights, biases = self.tokens.weight.split(self.sizes), self.tokens.bias.split(self.sizes)
        cluster = torch.bucketize(y, y.new_tensor(self.edges[1:]), right=True)
        head = F.linear(
            x,
            torch.cat([weights[0], self.clusters.weight]),
            torch.cat([biases[0], self.clusters.bias]),
        )
        costs = F.cross_entropy(head, y.where(y < HEAD, HEAD - 1 + cluster), reduction="none")

        common, *counts = torch.bincount(cluster, minlength=len(self.sizes)).tolist()
        rare = cluster.argsort(stable=True)[common:]
        groups = zip(x.index_select(0, rare).split(counts), y[rare].split(counts), strict=True)
        every, within = [head], []
        for i, (inputs, ids) in enumerate(groups, 1):
            if len(ids):
                every.append(F.linear(inputs, weights[i], biases[i]))
                within.append(F.cross_entropy(every[-1], ids - self.edges[i], reduction="none"))
        if within:
            costs = costs.index_add(0, rare, torch.cat(within))
        return costs.view(targets.shape), every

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
