"""Train a model under torch.compile. Run: python compiled.py

Compile the model and not the step, which is one fused kernel already.
"""

import torch
from torch import nn

from ravine import optim


def network():
    return nn.Sequential(
        nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)
    )


def train(model, optimizer, steps=100):
    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), x[:, :1] * x[:, 1:2])
        loss.backward()
        optimizer.step()
    return loss.item()


if __name__ == "__main__":
    model = torch.compile(network())
    print(f"loss {train(model, optim.Muon(model, lr=0.02)):.4f}")
