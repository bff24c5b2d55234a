"""float16 autocast with a GradScaler, on a GPU if there is one. Run: python mixed_precision.py"""

import torch
from torch import nn

from ravine import optim

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def network():
    layers = [nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)]
    return nn.Sequential(*layers).to(DEVICE)


def train(model, optimizer, scaler, steps=100):
    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = nn.functional.mse_loss(model(x), x[:, :1].sin())
        scaler.scale(loss).backward()
        scaler.step(optimizer)  # skipped if a gradient has overflowed
        scaler.update()
    return loss.item()


if __name__ == "__main__":
    model = network()
    loss = train(model, optim.Adam(model.parameters(), lr=0.01), torch.amp.GradScaler(DEVICE))
    print(f"loss {loss:.4f}")
