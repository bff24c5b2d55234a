"""The deep autoencoder of Hinton and Salakhutdinov (2006), on MNIST test digits pooled to 14×14."""

import gzip
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks._harness import data_file

SIZES = 196, 200, 100, 50, 12, 50, 100, 200, 196
loss_fn = F.binary_cross_entropy_with_logits


def digits(data: Path | None) -> torch.Tensor:
    raw = gzip.decompress(data_file(data, "tables/t10k-images-idx3-ubyte.gz").read_bytes())
    pixels = torch.tensor(np.frombuffer(raw, np.uint8, offset=16)).view(-1, 1, 28, 28)
    return F.avg_pool2d(pixels / 255, 2).flatten(1)


def network(seed: int = 0) -> nn.Sequential:
    """Sigmoid units but for the code layer, each with 15 inputs drawn from N(0, 1)."""
    torch.manual_seed(seed)
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(SIZES):
        layer = nn.Linear(inputs, outputs)
        chosen = torch.rand(outputs, inputs).argsort(1) < 15
        layer.weight.data = torch.randn(outputs, inputs) * chosen
        layer.bias.data.zero_()
        layers += [layer] if outputs == min(SIZES) else [layer, nn.Sigmoid()]
    return nn.Sequential(*layers[:-1])


@torch.no_grad()
def error(model: nn.Module, x: torch.Tensor) -> float:
    """Squared error, summed over pixels."""
    return float((model(x).sigmoid() - x).square().sum(1).mean())
