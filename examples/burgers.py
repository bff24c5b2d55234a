"""Solve Burgers' equation, u_t + u·u_x = ν·u_xx, as a shock forms from u = −sin πx."""

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn, pi

import ravine

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
VISCOSITY = 0.01 / pi

hidden = [part for _ in range(2) for part in (nn.Linear(20, 20), nn.Tanh())]
net = nn.Sequential(nn.Linear(2, 20), nn.Tanh(), *hidden, nn.Linear(20, 1))

inside = torch.stack([2 * torch.rand(2500) - 1, torch.rand(2500)], 1)  # rows of (x, t)
inside[:500, 0] *= 0.05  # more points where the shock forms
inside.requires_grad_()
start = torch.cartesian_prod(torch.linspace(-1, 1, 100), torch.zeros(1))
walls = torch.cartesian_prod(torch.tensor([-1.0, 1.0]), torch.linspace(0, 1, 50))


def slopes(values):
    return torch.autograd.grad(values.sum(), inside, create_graph=True)[0].unbind(1)


def closure():
    u = net(inside)[:, 0]
    u_x, u_t = slopes(u)
    equation = u_t + u * u_x - VISCOSITY * slopes(u_x)[0]
    return ravine.least_squares(equation, net(start) + (pi * start[:, :1]).sin(), net(walls))


def exact(x, t):
    """By the Cole-Hopf transformation and Gauss-Hermite quadrature."""
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite.hermgauss(200))
    y = pi * (x[:, None] - 2 * (VISCOSITY * t) ** 0.5 * nodes)
    return -((weights.log() - y.cos() / (2 * pi * VISCOSITY)).softmax(1) * y.sin()).sum(1)


optimizer = ravine.optim.LevenbergMarquardt(net.parameters())
for _ in range(120):
    optimizer.step(closure)

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
x = torch.linspace(-1, 1, 1000)
for t in 0.0, 0.25, 0.5, 1.0:
    u = net(torch.stack([x, torch.full_like(x, t)], 1)).detach()[:, 0]
    error = (u - exact(x, t)).abs()
    print(f"t = {t:.2f}: relative error {error.norm() / u.norm():.1e}")
    left.plot(x, u, label=f"t = {t}")
    right.semilogy(x, error)
left.set(xlabel="x", ylabel="u")
left.legend()
right.set(xlabel="x", ylabel="error")
figure.savefig("burgers.png")
print("drew burgers.png")
